"""The metrics stage: from a run's predictions to the contents of metrics.json and of its CSV files."""

import math
import re
from typing import Any

import numpy as np
import pandas as pd

from pneumo.data.splits import OUT_OF_FOLD
from pneumo.evaluation.classification import (
    compare_predictions,
    compute_classification_metrics,
    compute_finding_metrics,
    compute_point_metrics,
    compute_split_metrics,
)
from pneumo.evaluation.folds import inflate_intervals
from pneumo.evaluation.localization import compute_box_metrics, compute_lung_metrics
from pneumo.evaluation.predictions import Predictions
from pneumo.evaluation.reconstruction import ERROR_KEYS, compute_autoencoder_metrics
from pneumo.evaluation.robustness import (
    compute_perturbation_metrics,
    compute_robust_auroc,
    count_flagged,
    pool_label_preserving,
)
from pneumo.evaluation.run_predictions import (
    AutoencoderPredictions,
    ClassifierPredictions,
    RunPredictions,
    SegmenterPredictions,
)
from pneumo.evaluation.schema import ClassificationMetrics, RunMetrics
from pneumo.evaluation.segmentation import compute_segmenter_metrics
from pneumo.evaluation.subgroups import describe_cohort
from pneumo.metrics.estimates import Estimate
from pneumo.utils.log import INTENDED_USE

# Those that apply to a run are shown in the terminal and sent to the loggers.
KEY_METRICS = ("accuracy", "precision", "sensitivity", "specificity", "f1", "auroc", "dice", "iou", *ERROR_KEYS)
# The one that applies to a run is maximized by a sweep.
OBJECTIVES = ("hard_auroc", "dice", "explained")
# A config hint at the end of an exclusion reason is for the terminal, not for a paper.
CONFIG_HINT = re.compile(r" \((as )?data\..*\)$")


def compute_metrics(predictions: RunPredictions) -> RunMetrics[Any]:
    """Compute the metrics of a run, a cross-validation or an external validation."""
    metrics: RunMetrics[Any]
    match predictions:
        case ClassifierPredictions():
            metrics = _compute_classifier_metrics(predictions)
        case SegmenterPredictions():
            metrics = compute_segmenter_metrics(predictions)
        case AutoencoderPredictions():
            metrics = compute_autoencoder_metrics(predictions)
        case _:
            raise TypeError(f"unsupported predictions: {type(predictions).__name__}")

    info = predictions.info
    values: dict[str, Any] = {"data": info.data_name, "synthetic": info.synthetic, "use": INTENDED_USE}
    values["notes"] = list(info.warnings)
    if metrics.val is not None:
        objectives = map(metrics.val.get_value, filter(metrics.val.has, OBJECTIVES))
        values["objective"] = next(objectives, math.nan)
    if info.history:
        values |= {"history": info.history, "best_epoch": info.best_epoch}
    if info.search:
        values["search"] = info.search
    if info.cohort is not None:
        values["cohort"] = describe_cohort(info.cohort, info.classes)
        values["left_out"] = [
            {"reason": CONFIG_HINT.sub("", reason), "split": split, "images": count}
            for (reason, split), count in info.exclusions.items()
        ]
    return metrics.replace(**values)


def list_key_metrics(metrics: RunMetrics[Any]) -> list[str]:
    return [key for key in KEY_METRICS if metrics.final.has(key)]


def make_csv_tables(predictions: RunPredictions) -> dict[str, pd.DataFrame]:
    """Return the per-image CSV files of a run or an external validation, by file name."""
    info = predictions.info
    site = ["site"] if info.is_multisite else []
    group = ["group"] if info.is_external else []  # a run has its groups in split.csv
    tables = {}
    match predictions:
        case SegmenterPredictions():
            columns = ["path", "key", "split", "dice", "iou", "area", "true_area", *site, *group]
            table = pd.concat(predictions.splits.values()).filter(columns)
        case AutoencoderPredictions():
            table = pd.concat(predictions.splits.values()).filter(["path", "key", "split", "label", "error", *site])
        case ClassifierPredictions():
            splits = next(iter(predictions.finding_outputs.values()), predictions.splits)
            pooled = Predictions.concatenate(list(splits.values()))
            table = pooled.to_csv_table(info.is_multisite, *group).assign(**_build_finding_columns(predictions))
            if predictions.perturbed and not info.is_external:
                perturbed = Predictions.concatenate(list(map(pool_label_preserving, predictions.perturbed.values())))
                tables["changed.csv"] = perturbed.to_csv_table(info.is_multisite, "change")
            if predictions.suspects is not None:  # a cross-validation, whose predictions.csv has each image once
                folds = pooled.rows.fold.astype("Int64")
                table = table.assign(fold=folds.mask(folds < 0).array)
                tables["validation.csv"], table = table[table.split == "val"], table[table.split != "val"]
                columns = ["path", "key", "label", "label_probability", "other", "unfamiliar", "patient", "fold", *site]
                tables["suspects.csv"] = predictions.suspects.filter(columns)
    return {"predictions.csv": table.assign(use=INTENDED_USE) if info.builtin else table, **tables}


def _build_finding_columns(predictions: ClassifierPredictions) -> dict[str, np.ndarray]:
    columns: dict[str, np.ndarray] = {}
    for finding, splits in predictions.finding_outputs.items():
        table = Predictions.concatenate(list(splits.values())).to_csv_table(include_site=False)
        columns |= {f"{key}_{finding}": table[key].to_numpy() for key in ("label", "probability", "prediction")}
    return columns


def _compute_classifier_metrics(predictions: ClassifierPredictions) -> RunMetrics[ClassificationMetrics]:
    info, final = predictions.info, predictions.final
    splits = {split: _compute_classifier_split(predictions, split) for split in predictions.splits}
    metrics = RunMetrics[ClassificationMetrics](
        classes=list(final.classes),
        has_normal=final.is_thresholded,
        threshold=final.threshold if info.threshold is None else info.threshold,
        prevalence=math.nan if info.prevalence is None else info.prevalence,
    ).replace(**splits)

    values: dict[str, Any] = {}
    if "val" in splits and "test" in splits:
        keys = list_key_metrics(metrics)
        values["gap"] = {key: splits["val"].get_value(key) - splits["test"].get_value(key) for key in keys}
    if perturbed := predictions.perturbed.get(metrics.final_split):
        values["foreign"] = count_flagged({name: table.rows for name, table in perturbed.items()})
    if predictions.init_model is not None:
        values["before"] = compute_classification_metrics(predictions.init_model)
        values["difference"] = compare_predictions(final, predictions.init_model)
        if info.recalibrates and values["difference"].auroc.value == 0:  # equal weights rank any images equally
            values["difference"] = values["difference"].replace(auroc=Estimate(0.0, 0.0, 0.0))
        if metrics.final_split == OUT_OF_FOLD:
            values["difference"] = inflate_intervals(values["difference"], minimum=-1)
    if predictions.folds:
        values["folds"] = [
            compute_point_metrics(fold).replace(n=len(fold), threshold=fold.threshold) for fold in predictions.folds
        ]
    return metrics.replace(**values)


def _compute_classifier_split(predictions: ClassifierPredictions, split: str) -> ClassificationMetrics:
    table, info = predictions.splits[split], predictions.info
    metrics = compute_split_metrics(table, info.is_multisite)
    if findings := {name: splits[split] for name, splits in predictions.findings.items() if split in splits}:
        metrics = metrics.replace(
            findings={name: compute_finding_metrics(part, info.is_multisite) for name, part in findings.items()}
        )
    if split == OUT_OF_FOLD:
        metrics = inflate_intervals(metrics)

    values: dict[str, Any] = {}
    if perturbed := predictions.perturbed.get(split):
        checks = compute_perturbation_metrics(table, perturbed)
        values |= {"hard_auroc": compute_robust_auroc(perturbed), "checked_images": checks["unchanged"].n}
        values["checks"] = checks
    if table is predictions.final and predictions.lungs_masked is not None:
        values["lungs"] = compute_lung_metrics(predictions.lungs_masked, table)
    if table is predictions.final and predictions.box_hits is not None:
        values["boxes"] = compute_box_metrics(predictions.box_hits)
    if info.is_external and len(set(table.labels[~table.abstained])) > 1:
        values["called"] = compute_split_metrics(table.select(~table.abstained), info.is_multisite)
    return metrics.replace(**values)
