"""Classification metrics. Labels are 0 and 1, unless a function documents that it accepts any number of classes."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.stats import rankdata

BIN_COUNT = 10
# In a mean over sites, all sites with this many images of each class have equal weight.
MIN_CLASS_SIZE = 20


def compute_ratio(numerator: float, denominator: float) -> float:
    """Return `numerator / denominator`, or NaN if `denominator` is 0."""
    return float(numerator / denominator) if denominator else math.nan


def compute_auroc(labels: np.ndarray, scores: np.ndarray) -> float:
    """Return the AUROC of `scores` for `labels`, or NaN if a class is missing. Ties count as one half.

    It equals scikit-learn's `roc_auc_score`, whose input validation is too slow for the thousands of calls in
    `compare`.
    """
    positive_count = int(labels.sum())
    concordant_pairs = rankdata(scores)[labels == 1].sum() - positive_count * (positive_count + 1) / 2
    return compute_ratio(concordant_pairs, positive_count * (len(labels) - positive_count))


def compute_site_weight(class_counts: np.ndarray) -> float:
    """Return the weight of a site with these `class_counts` in a mean over sites.

    It is 0 with a single class, and 1 with `MIN_CLASS_SIZE` images of two classes. In between it is proportional to the
    number of comparable pairs, so that two images cannot dominate the mean.
    """
    two_largest = np.sort(class_counts)[-2:]
    if len(two_largest) < 2:
        return 0.0
    return float(np.minimum(two_largest / MIN_CLASS_SIZE, 1).prod())


@dataclass(frozen=True)
class Contrast:
    """One class versus the rest, at one site."""

    rows: np.ndarray
    labels: np.ndarray
    scores: np.ndarray
    weight: float


def list_site_contrasts(
    sites: np.ndarray, labels: np.ndarray, scores: np.ndarray, originals: np.ndarray | None = None
) -> list[Contrast]:
    """Return the contrasts that `compute_stratified_auroc` averages for the same arguments.

    The weights of each class's contrasts sum to 1.
    """
    if scores.ndim == 2:
        by_class = [
            list_site_contrasts(sites, labels == index, column, originals) for index, column in enumerate(scores.T)
        ]
        return [contrast for contrasts in by_class for contrast in contrasts]
    labels = labels.astype(int)
    contrasts = []
    for site in np.unique(sites):
        rows = np.flatnonzero(sites == site)
        distinct = rows if originals is None else rows[np.unique(originals[rows], return_index=True)[1]]
        weight = compute_site_weight(np.bincount(labels[distinct]))
        if weight > 0:
            contrasts.append(Contrast(rows, labels[rows], scores[rows], weight))
    total = sum(contrast.weight for contrast in contrasts)
    return [replace(contrast, weight=contrast.weight / total) for contrast in contrasts]


def compute_stratified_auroc(
    sites: np.ndarray, labels: np.ndarray, scores: np.ndarray, originals: np.ndarray | None = None
) -> float:
    """Return the mean within-site AUROC, to which recognizing the site adds nothing. NaN if no site has two classes.

    Args:
        sites: The site of each image. Sites are weighted by `compute_site_weight`.
        labels: 0 or 1, or class indices if `scores` has one column per class.
        scores: One per image, or one column per class for a one-versus-rest macro average.
        originals: For perturbed images, the ID of each one's original. Perturbations do not add to a site's weight.
    """
    contrasts = list_site_contrasts(sites, labels, scores, originals)
    if not contrasts:
        return math.nan
    areas = [compute_auroc(contrast.labels, contrast.scores) for contrast in contrasts]
    return float(np.average(areas, weights=[contrast.weight for contrast in contrasts]))


def compute_null_auroc_error(positive_count: int, negative_count: int) -> float:
    """Return the AUROC's standard error for uninformative scores and these class sizes (Mann–Whitney)."""
    return math.sqrt((positive_count + negative_count + 1) / (12 * positive_count * negative_count))


def compute_confusion_matrix(labels: np.ndarray, predictions: np.ndarray, classes: int = 2) -> np.ndarray:
    """Count `labels` (rows) by `predictions` (columns), for `classes` classes. It is faster than scikit-learn's."""
    return np.bincount(classes * labels + predictions, minlength=classes**2).reshape(classes, classes)


def compute_class_f1(confusion_matrix: np.ndarray) -> np.ndarray:
    """Return the F1 score of each class of `confusion_matrix`."""
    return 2 * confusion_matrix.diagonal() / np.maximum(confusion_matrix.sum(0) + confusion_matrix.sum(1), 1)


def compute_f1(labels: np.ndarray, predictions: np.ndarray, classes: int = 2) -> float:
    """Return the F1 score of `predictions` for the positive class, or NaN if it is absent from `labels`.

    If `classes` is above 2, return the macro average over the classes that occur in `labels`.
    """
    counts = compute_confusion_matrix(labels, predictions, classes=classes)
    is_included = counts.sum(1) > 0
    if classes == 2:
        is_included[0] = False
    return float(compute_class_f1(counts)[is_included].mean()) if is_included.any() else math.nan


def assign_probability_bins(probabilities: np.ndarray) -> np.ndarray:
    """Return the index of the equal-width bin of each of `probabilities`."""
    return np.minimum(probabilities * BIN_COUNT, BIN_COUNT - 1).astype(int)


def compute_calibration_error(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """Return the expected calibration error of `probabilities` for `labels`, over equal-width bins."""
    residual_sums = np.bincount(assign_probability_bins(probabilities), probabilities - labels)
    return float(np.abs(residual_sums).sum() / len(labels))


def simulate_calibration_error(probabilities: np.ndarray) -> float:
    """Return the 95th percentile of the calibration error if `probabilities` were perfectly calibrated."""
    rng = np.random.default_rng(0)
    errors = [
        compute_calibration_error(rng.random(len(probabilities)) < probabilities, probabilities) for _ in range(200)
    ]
    return float(np.quantile(errors, 0.95))


def compute_predictive_values(sensitivity: float, specificity: float, prevalence: float) -> tuple[float, float]:
    """Return the PPV and the NPV that `sensitivity` and `specificity` give at `prevalence`."""
    true_positives = sensitivity * prevalence
    true_negatives = specificity * (1 - prevalence)
    false_negatives = prevalence - true_positives
    false_positives = 1 - prevalence - true_negatives
    return (
        compute_ratio(true_positives, true_positives + false_positives),
        compute_ratio(true_negatives, true_negatives + false_negatives),
    )


def compute_net_benefit(labels: np.ndarray, predictions: np.ndarray, threshold: float) -> float:
    """Return the net benefit of boolean `predictions` for `labels`. A false positive costs the odds of `threshold`."""
    true_positives = np.sum(predictions & (labels == 1))
    false_positives = np.sum(predictions & (labels == 0))
    return float((true_positives - false_positives * threshold / (1 - threshold)) / len(labels))
