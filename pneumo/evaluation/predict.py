"""The prediction stage: run a calibrated model on the splits to evaluate."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from pneumo.checkpoints.metadata import ModelMetadata
from pneumo.config.problem import UNKNOWN_TARGET
from pneumo.data.class_mapping import find_model_finding, has_model_classes
from pneumo.data.samples import Samples
from pneumo.data.sources.columns import FINDING_PREFIX
from pneumo.evaluation.examples import draw_confident_errors, draw_crops
from pneumo.evaluation.localization import find_box_hits, predict_with_lungs_masked
from pneumo.evaluation.predictions import Predictions
from pneumo.evaluation.reconstruction import predict_reconstructions
from pneumo.evaluation.robustness import score_perturbations
from pneumo.evaluation.run_predictions import ClassifierPredictions, RunInfo, RunPredictions
from pneumo.evaluation.segmentation import predict_masks
from pneumo.inference.classifiers import Classifier
from pneumo.inference.outputs import ModelOutputs
from pneumo.inference.pixelwise import Segmenter
from pneumo.inference.predictor import Predictor
from pneumo.transforms.perturbations import PERTURBATIONS


def predict_splits(
    model: Predictor,
    samples: Samples,
    splits: Mapping[str, pd.DataFrame],
    info: RunInfo,
    *,
    outputs: Mapping[str, ModelOutputs] | None = None,
    draw_examples: bool = False,
    lung_model: Segmenter | None = None,
    init_model: Predictor | None = None,
    fold_count: int = 1,
) -> RunPredictions:
    """Compute everything for which metrics and reports need the model.

    Args:
        model: The calibrated model.
        samples: The pixels and targets. For a multi-label `model`, their findings are some or all of the model's.
        splits: The rows of the sample table to evaluate, by split name. The last split gets the additional tests.
        info: The description of the model and the data.
        outputs: The model's outputs for any of `splits` that are scored already.
        draw_examples: Whether to draw the images of the report's galleries.
        lung_model: A U-Net that replaces the shipped lung segmenter in the lung-masking test.
        init_model: The model that training started from, to evaluate on the last split too.
        fold_count: The number of folds, of which `model` is one. They divide the tests' subsamples among them.
    """
    outputs, tables = dict(outputs or {}), {}
    for split, rows in splits.items():
        if split not in outputs:
            outputs[split] = model.score_pixels(samples.pixels, rows.index.to_numpy())
        tables[split] = rows.assign(split=split, unfamiliar=model.detect_ood(outputs[split], rows))
    if isinstance(model, Segmenter):
        return predict_masks(model, samples, tables, info, draw_examples)
    if not isinstance(model, Classifier):
        tables = {split: rows.assign(error=outputs[split].scores[:, 0]) for split, rows in tables.items()}
        return predict_reconstructions(model, samples, tables, info, draw_examples)

    scores = {split: outputs[split].scores for split in splits}
    finding_outputs = {}
    if findings := model.metadata.findings:
        first = samples.findings[0]
        for finding in dict.fromkeys([first, *findings]):
            finding_outputs[finding] = {
                split: _predict_finding(model, finding, rows, scores[split]) for split, rows in tables.items()
            }
        # The remaining steps are those of a binary classifier for the first finding.
        for split, rows in tables.items():
            is_labeled = (rows.target != UNKNOWN_TARGET).to_numpy()
            tables[split], scores[split] = rows[is_labeled], scores[split][is_labeled][:, [findings.index(first)]]
        model, samples = model.select_finding(first), samples.select_finding(first)

    final_split = list(splits)[-1]
    predictions, perturbed = {}, {}
    for split, rows in tables.items():
        table = Predictions.from_scores(model, rows, scores[split])
        predictions[split] = replace(table, label_classes=samples.classes)
        perturbed[split] = _predict_perturbed(model, rows, split == final_split, fold_count)
    final_rows, examples = tables[final_split], {}
    if draw_examples:
        examples["errors"] = draw_confident_errors(model, samples, predictions[final_split], scores[final_split])
        examples["crops"] = draw_crops(samples, final_rows)
    return ClassifierPredictions(
        info=replace(info, has_heatmaps=model.has_heatmaps, has_patch_heatmaps=model.has_patch_heatmaps),
        splits=predictions,
        finding_outputs=finding_outputs,
        perturbed=perturbed,
        lungs_masked=predict_with_lungs_masked(model, samples, final_rows, lung_model, fold_count),
        box_hits=find_box_hits(model, samples, final_rows),
        init_model=_predict_with_init_model(init_model, model, samples, final_rows),
        examples=examples,
    )


def describe_evaluation(
    metadata: ModelMetadata, samples: Samples, cohort: pd.DataFrame, exclusion_reasons: pd.Series
) -> RunInfo:
    """Return the fields of RunInfo that are common to training runs and external validations.

    Args:
        metadata: Of the calibrated model.
        samples: The data. Its sources count the rows that were excluded while they were read.
        cohort: The included rows of the sample table, under their reported splits.
        exclusion_reasons: The reason for each other row of the sample table.
    """
    exclusions = sum((source.listing.exclusions for source in samples.sources), Counter[tuple[str, str]]())
    source_splits = pd.concat([source.listing.table.split for source in samples.sources], ignore_index=True)
    exclusions.update(zip(exclusion_reasons, source_splits[exclusion_reasons.index], strict=True))
    config = metadata.config
    return RunInfo(
        data_name=samples.name,
        sites=tuple(samples.sites),
        classes=samples.classes,
        warnings=samples.warnings,
        cohort=cohort,
        exclusions=exclusions,
        trained_on=metadata.trained_on,
        synthetic=metadata.synthetic,
        builtin=metadata.builtin,
        prevalence=metadata.calibration.prevalence,
        threshold=metadata.threshold if metadata.problem_type.has_negative_class else None,
        threshold_rule=config.threshold if isinstance(config.threshold, str) else None,
        balances_views=config.data.balance_views,
        target_sensitivity=config.target_sensitivity if config.threshold == "sensitivity" else None,
    )


def _predict_finding(model: Classifier, finding: str, rows: pd.DataFrame, scores: np.ndarray) -> Predictions:
    """Return the binary predictions of `finding` for all `rows`, from their N×K `scores`. The data may lack it."""
    targets = rows.get(FINDING_PREFIX + finding, pd.Series(np.nan, rows.index)).fillna(UNKNOWN_TARGET).astype(int)
    finding_scores = scores[:, [model.metadata.findings.index(finding)]]
    return Predictions.from_scores(model.select_finding(finding), rows.assign(target=targets), finding_scores)


def _predict_perturbed(
    model: Classifier, rows: pd.DataFrame, include_ood: bool, fold_count: int
) -> dict[str, Predictions]:
    perturbations = {name: value for name, value in PERTURBATIONS.items() if include_ood or value.is_label_preserving}
    return {
        name: Predictions.from_scores(model, subsample, scores)
        for name, subsample, scores in score_perturbations(model, rows, perturbations, fold_count)
    }


def _predict_with_init_model(
    init_model: Predictor | None, model: Classifier, samples: Samples, rows: pd.DataFrame
) -> Predictions | None:
    """Return None unless the init model's classes correspond to those of the data."""
    if not isinstance(init_model, Classifier):
        return None
    if finding := find_model_finding(samples, init_model.metadata.findings):
        init_model = init_model.select_finding(finding)
    elif init_model.metadata.findings:
        return None
    both_thresholded = all(each.metadata.problem_type.has_negative_class for each in (init_model, model))
    if init_model.classes != model.classes and not both_thresholded:
        return None
    if not has_model_classes(samples, init_model.classes, init_model.metadata.problem_type):
        return None
    pixels, _ = samples.decode_with(init_model.metadata.preprocessing)
    return Predictions.from_scores(init_model, rows, init_model.score_pixels(pixels, rows.index.to_numpy()).scores)
