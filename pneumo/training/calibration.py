"""The calibration stage: fit a trained model's post-processing on the validation set."""

import logging
import math
from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from scipy.special import logit

from pneumo.checkpoints.checkpoint import Checkpoint
from pneumo.checkpoints.metadata import Calibration, ModelMetadata
from pneumo.data.io.decode import DecodedImage
from pneumo.data.samplers import assign_strata, mask_views
from pneumo.data.samples import Samples, select_finding_rows
from pneumo.inference.classifiers import Classifier
from pneumo.inference.loading import build_predictor
from pneumo.inference.outputs import ModelOutputs
from pneumo.inference.pixelwise import Segmenter
from pneumo.inference.postprocessing import Postprocessor
from pneumo.inference.predictor import Predictor
from pneumo.metrics.calibration import compute_balanced_weights, compute_positive_logit, fit_platt, fit_softmax_scaling
from pneumo.metrics.thresholds import choose_f1_threshold, choose_sensitivity_threshold, choose_youden_threshold
from pneumo.training.ood_detector import fit_feature_detector
from pneumo.utils.errors import format_list

log = logging.getLogger(__name__)


def calibrate_model(
    metadata: ModelMetadata,
    checkpoint: Checkpoint,
    samples: Samples,
    perturbed: dict[int, DecodedImage],
    device: torch.device,
) -> tuple[Predictor, ModelOutputs]:
    """Fit the OOD detector, and a classifier's probabilities and threshold or a U-Net's minimum mask area.

    Args:
        metadata: The uncalibrated metadata.
        checkpoint: The trained weights.
        samples: The split data.
        perturbed: The result of `make_perturbed_images`.
        device: Where the model runs.

    Returns:
        The calibrated model, and its outputs for the validation set.
    """
    # Fitting a pipeline on an autoencoder's features adds the autoencoder's fingerprints.
    metadata = metadata.replace(training_fingerprints=checkpoint.metadata.training_fingerprints)
    model = build_predictor(Checkpoint(metadata, checkpoint.contents), device)
    model, outputs = fit_feature_detector(model, samples, perturbed)
    val = samples.rows("val")
    if isinstance(model, Classifier):
        model = model.replace_metadata(**dict(calibrate_classifier(model.metadata, val, outputs.scores)))
    elif isinstance(model, Segmenter) and metadata.config.false_alarms is not None:
        areas = outputs.scores[~samples.has_target(val), 0]
        if len(areas):
            largest_dropped = float(np.quantile(areas, 1 - metadata.config.false_alarms, method="higher"))
            model = model.replace_metadata(min_area=largest_dropped + 0.5 / metadata.preprocessing.image_size**2)
    return model, outputs


def keep_previous_threshold(model: Predictor, previous: Checkpoint | None) -> tuple[Predictor, list[str]]:
    """Keep the calibration and thresholds of a finished run whose weights are unchanged, so its predictions hold."""
    if previous is None or previous.metadata.internal_metrics is None:
        return model, []
    if len(previous.contents.get("history", [])) != len(model.checkpoint.contents.get("history", [])):
        return model, []
    threshold, warnings = previous.metadata.threshold, []
    if not math.isclose(model.threshold, threshold, abs_tol=1e-3):
        warnings.append(
            f"The model keeps its threshold of {threshold:.3f}. A new run would choose {model.threshold:.3f}: "
            "init=RUN trainer.max_epochs=0 with the same data does that."
        )
        log.warning(warnings[0])
    calibration, other_findings = previous.metadata.calibration, previous.metadata.other_findings
    return model.replace_metadata(calibration=calibration, threshold=threshold, other_findings=other_findings), warnings


def describe_uncalibrated_findings(findings: tuple[str, ...], validation_sets: list[pd.DataFrame]) -> list[str]:
    """Return a warning if any of `validation_sets` lacks the positives or the negatives of one of `findings`."""
    names = [
        name
        for name in findings
        if any(select_finding_rows(rows, name).target.nunique() < 2 for rows in validation_sets)
    ]
    if not names:
        return []
    subject = "A fold's validation set" if len(validation_sets) > 1 else "The validation set"
    return [f"{subject} lacks a class of {format_list(names)}, which then stays uncalibrated, at a threshold of 0.5."]


def calibrate_classifier(metadata: ModelMetadata, rows: pd.DataFrame, scores: np.ndarray) -> ModelMetadata:
    """Return `metadata` with the calibration and the threshold that its config asks for, for each finding.

    Args:
        metadata: Of a classifier.
        rows: Validation rows of the sample table.
        scores: The classifier's raw scores for `rows`.
    """
    rows = mask_views(rows, metadata.config.data)
    if not metadata.findings:
        metadata = metadata.replace(calibration=_fit_calibration(metadata, rows, scores))
        if not metadata.problem_type.has_negative_class:  # the most probable class is predicted
            return metadata
        return metadata.replace(threshold=_choose_threshold(metadata, rows, scores))
    for finding, finding_rows, finding_scores in _iter_findings(metadata.findings, rows, scores):
        if finding_rows.target.nunique() < 2:
            continue
        fitted = calibrate_classifier(metadata.select_finding(finding), finding_rows, finding_scores)
        metadata = metadata.replace_finding(finding, calibration=fitted.calibration, threshold=fitted.threshold)
    return metadata


def fit_logit_scaling(
    metadata: ModelMetadata, rows: pd.DataFrame, scores: np.ndarray
) -> tuple[float | list[float], list[float]]:
    """Fit a scale (one per finding of `metadata`) and a shift per column that balance a fold's `scores`."""
    if not metadata.config.calibrate or metadata.config.recalibrates:
        return [1.0] * scores.shape[1], [0.0] * scores.shape[1]
    rows = mask_views(rows, metadata.config.data)
    if findings := metadata.findings:
        slopes, intercepts = zip(
            *(_fit_balanced_platt(*task) for _, *task in _iter_findings(findings, rows, scores)), strict=True
        )
        return list(slopes), list(intercepts)
    if scores.shape[1] > 1:
        return fit_softmax_scaling(rows.target.to_numpy(), scores)
    slope, intercept = _fit_balanced_platt(rows, scores)
    return slope, [intercept]


def _iter_findings(
    findings: tuple[str, ...], rows: pd.DataFrame, scores: np.ndarray
) -> Iterator[tuple[str, pd.DataFrame, np.ndarray]]:
    """Yield each finding with the rows where it is known, and their N×1 scores."""
    rows = rows.reset_index(drop=True)
    for index, finding in enumerate(findings):
        known_rows = select_finding_rows(rows, finding)
        yield finding, known_rows, scores[known_rows.index, index, None]


def _fit_balanced_platt(rows: pd.DataFrame, scores: np.ndarray) -> tuple[float, float]:
    labels = (rows.target > 0).to_numpy(int)
    if len(set(labels)) < 2:
        return 1.0, 0.0
    weights = compute_balanced_weights(labels, assign_strata(rows.assign(target=labels)))
    return fit_platt(labels, compute_positive_logit(scores), weights)


def _fit_calibration(metadata: ModelMetadata, rows: pd.DataFrame, scores: np.ndarray) -> Calibration:
    config, targets = metadata.config, rows.target.to_numpy()
    if not config.calibrate:
        return Calibration()
    if not metadata.problem_type.has_negative_class:
        scale, shifts = fit_softmax_scaling(targets, scores)
        return Calibration(class_scale=scale, class_shifts=shifts)

    is_positive = targets > 0
    if isinstance(config.prevalence, str):  # "validation"
        prevalence = float(is_positive.mean())
        slope, intercept = fit_platt(is_positive.astype(int), compute_positive_logit(scores))
    else:
        prevalence = config.prevalence
        slope, intercept = _fit_balanced_platt(rows, scores)
        intercept += float(logit(prevalence))
    calibration = Calibration(slope=slope, intercept=intercept, prevalence=prevalence)
    if scores.shape[1] > 1:  # the probability of "not negative" is divided among the diseases
        scale, shifts = fit_softmax_scaling(targets[is_positive] - 1, scores[is_positive, 1:])
        calibration = calibration.replace(class_scale=scale, class_shifts=shifts)
    return calibration


def _choose_threshold(metadata: ModelMetadata, rows: pd.DataFrame, scores: np.ndarray) -> float:
    config, labels = metadata.config, (rows.target > 0).to_numpy(int)
    probabilities = Postprocessor(metadata).compute_probabilities(torch.from_numpy(scores).double())[0].numpy()
    match config.threshold:
        case "f1":
            return choose_f1_threshold(labels, probabilities)
        case "youden":
            return choose_youden_threshold(labels, probabilities)
        case "sensitivity":
            patients, sites, views = rows.group.to_numpy(), rows.site.to_numpy(str), rows.view.to_numpy(str)
            return choose_sensitivity_threshold(
                labels, probabilities, config.target_sensitivity, patients, sites, views
            )
    return config.threshold
