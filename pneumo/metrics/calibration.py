"""Fit the mapping from scores to probabilities on the validation set, and estimate how well it is calibrated."""

from collections.abc import Callable

import numpy as np
from scipy.special import expit, log_softmax, logit, stdtrit

from pneumo.metrics.estimates import Estimate

# A positive slope preserves the model's ranking, even if the validation set would reverse it.
MIN_SLOPE = 1e-3
# A probability of exactly 0 or 1 has no finite logit.
MIN_PROBABILITY = 1e-15


def compute_positive_logit(scores: np.ndarray) -> np.ndarray:
    """Return the logit of "not negative" from `scores`: one column, or a logit per class with the negative first."""
    scores = scores.astype(np.float64)  # in float64, a sigmoid saturates only above a logit of 36
    if scores.shape[1] == 1:
        return scores[:, 0]
    return np.logaddexp.reduce(scores[:, 1:], 1) - scores[:, 0]


def compute_balanced_weights(labels: np.ndarray, sites: np.ndarray) -> np.ndarray:
    """Return sample weights with mean 1 that balance the classes in `labels` within each of `sites`.

    A site's total weight is proportional to its size, or 0 if it has a single class.
    """
    weights = np.zeros(len(labels))
    for site in np.unique(sites):
        _, class_indices, counts = np.unique(labels[sites == site], return_inverse=True, return_counts=True)
        if len(counts) > 1:
            weights[sites == site] = (counts.sum() / len(counts) / counts)[class_indices]
    if weights.any():
        return weights / weights.mean()
    if len(np.unique(labels)) == 1:
        return np.ones(len(labels))
    return compute_balanced_weights(labels, np.zeros(len(labels)))  # no site has two classes, so pool the sites


def fit_platt(labels: np.ndarray, scores: np.ndarray, weights: np.ndarray | float = 1.0) -> tuple[float, float]:
    """Return the slope and the intercept of Platt scaling.

    Smoothed targets keep the slope finite if the classes are perfectly separated.

    Args:
        labels: 0 or 1 for each image.
        scores: The raw score of each image.
        weights: Sample weights.
    """
    positives, negatives = (weights * labels).sum(), (weights * (1 - labels)).sum()
    targets = np.where(labels == 1, (positives + 1) / (positives + 2), 1 / (negatives + 2))
    mean = scores.mean()
    std = scores.std() or 1.0
    standardized = (scores - mean) / std

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        logits = parameters[0] * standardized + parameters[1]
        errors = weights * (expit(logits) - targets)
        loss = weights * (np.logaddexp(0, logits) - targets * logits)
        return loss.sum(), np.array([errors @ standardized, errors.sum()])

    slope, intercept = _fit_scale_and_shifts(compute_loss_and_gradient, 1)
    return float(slope / std), float(intercept - slope * mean / std)


def fit_softmax_scaling(labels: np.ndarray, scores: np.ndarray) -> tuple[float, list[float]]:
    """Return a scale and per-class shifts for `scores` (images × classes), fitted to `labels` with a uniform prior."""
    class_count = scores.shape[1]
    weights = compute_balanced_weights(labels, np.zeros(len(labels)))[:, None]
    targets = (np.eye(class_count)[labels] * len(labels) + 1) / (len(labels) + class_count)
    std = (scores - scores.mean(1, keepdims=True)).std() or 1.0
    standardized = scores.astype(np.float64) / std

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        log_probabilities = log_softmax(parameters[0] * standardized + parameters[1:], axis=1)
        errors = weights * (np.exp(log_probabilities) - targets)
        loss = -weights * targets * log_probabilities
        return loss.sum(), np.array([(errors * standardized).sum(), *errors.sum(0)])

    scale, *shifts = _fit_scale_and_shifts(compute_loss_and_gradient, class_count).tolist()
    return float(scale / std), shifts


def _fit_scale_and_shifts(
    compute_loss_and_gradient: Callable[[np.ndarray], tuple[float, np.ndarray]], shift_count: int
) -> np.ndarray:
    """Return the scale that minimizes the loss, followed by the shifts."""
    from scipy.optimize import minimize  # slow to import, and not needed for inference

    start = [1.0] + [0.0] * shift_count
    bounds = [(MIN_SLOPE, None)] + [(None, None)] * shift_count
    return minimize(compute_loss_and_gradient, start, jac=True, bounds=bounds, tol=1e-12).x


def estimate_calibration_slope(labels: np.ndarray, probabilities: np.ndarray, patients: np.ndarray) -> Estimate:
    """Estimate the slope of `labels` on the logits of `probabilities`, clustered by `patients`.

    The ideal value is 1, and a lower one means overconfidence. It is undefined if the classes do not overlap.
    """
    log_odds = compute_clipped_logit(probabilities)
    positives, negatives = log_odds[labels == 1], log_odds[labels == 0]
    if len(positives) == 0 or len(negatives) == 0:
        return Estimate()
    if positives.min() >= negatives.max() or negatives.min() >= positives.max():
        return Estimate()
    design = np.column_stack([log_odds - log_odds.mean(), np.ones(len(labels))])
    return _estimate_first_coefficient(labels, design, np.zeros(len(labels)), patients)


def estimate_calibration_intercept(labels: np.ndarray, probabilities: np.ndarray, patients: np.ndarray) -> Estimate:
    """Estimate calibration-in-the-large of `probabilities` against `labels`, clustered by `patients`.

    It is the intercept with the slope fixed at 1. The ideal value is 0, and a lower one means overestimated risk.
    """
    if len(set(labels)) < 2:
        return Estimate()
    return _estimate_first_coefficient(
        labels, np.ones((len(labels), 1)), compute_clipped_logit(probabilities), patients
    )


def compute_clipped_logit(probabilities: np.ndarray) -> np.ndarray:
    """Return the logits of `probabilities`, clipped so that they are finite."""
    return logit(probabilities.astype(np.float64).clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY))


def _estimate_first_coefficient(
    labels: np.ndarray, design: np.ndarray, offset: np.ndarray, patients: np.ndarray
) -> Estimate:
    """Fit a logistic regression with a Wald interval. scikit-learn supports neither offsets nor standard errors."""
    from scipy.optimize import minimize  # slow to import, and not needed for inference

    def compute_loss_and_gradient(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        logits = design @ coefficients + offset
        return np.sum(np.logaddexp(0, logits) - labels * logits), (expit(logits) - labels) @ design

    coefficients = minimize(compute_loss_and_gradient, np.zeros(design.shape[1]), jac=True).x
    value = float(coefficients[0])
    clusters = np.unique(patients, return_inverse=True)[1]
    patient_count = clusters.max() + 1
    if patient_count < 2:
        return Estimate(value)

    fitted = expit(design @ coefficients + offset)
    covariance = np.linalg.pinv((design.T * fitted * (1 - fitted)) @ design)
    # The sandwich variance accounts for clustering by patient, but is biased low in small samples.
    influences = np.bincount(clusters, (labels - fitted) * (design @ covariance[0]))
    sandwich = np.square(influences).sum() * patient_count / (patient_count - 1)
    margin = float(stdtrit(patient_count - 1, 0.975) * np.sqrt(max(sandwich, covariance[0, 0])))
    return Estimate(value, value - margin, value + margin)
