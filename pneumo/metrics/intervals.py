"""95% confidence intervals that account for clustering by patient.

Array arguments have one value per image. `patients` holds the patient ID of each image.
"""

import math
from collections.abc import Callable
from dataclasses import astuple

import numpy as np
import pandas as pd
from scipy.special import betaincinv, stdtrit

from pneumo.metrics.classification import (
    compute_ratio,
    compute_site_weight,
    compute_stratified_auroc,
    list_site_contrasts,
)
from pneumo.metrics.estimates import Estimate

# The weight of the conservative prior variance, in patients. Chosen by simulating coverage.
PRIOR_WEIGHT = 2
EPSILON = 1e-12
# The jackknife excludes one block of patients at a time, so its cost does not grow with their number.
MAX_BLOCKS = 100
SIGNIFICANCE_LEVEL = 0.05


def compute_proportion_interval(hits: np.ndarray, patients: np.ndarray) -> list[float]:
    """Return the Clopper–Pearson interval of the mean of boolean `hits`.

    The effective sample size lies between the number of `patients` and the number of images.
    """
    hits = np.asarray(hits, float)
    if not len(hits):
        return [0.0, 1.0]
    return _compute_beta_interval(hits.mean(), min(_estimate_effective_size(hits, patients), len(hits)))


def compute_f1_interval(labels: np.ndarray, predictions: np.ndarray, patients: np.ndarray) -> list[float]:
    """Return the interval of the F1 score of `predictions` for `labels`.

    F1 is 2J/(1+J), where J is the proportion of true positives among all images but the true negatives.
    """
    labels, predictions = np.asarray(labels, bool), np.asarray(predictions, bool)
    is_included = labels | predictions
    bounds = compute_proportion_interval((labels & predictions)[is_included], np.asarray(patients)[is_included])
    return [2 * bound / (1 + bound) for bound in bounds]


def compute_mean_interval(values: np.ndarray, patients: np.ndarray) -> list[float]:
    """Return the interval of the mean of `values`, which lie between 0 and 1.

    It is wide for a few equal values, because they do not rule out a rare value at either extreme.
    """
    values = np.asarray(values, float)
    if not len(values):
        return [0.0, 1.0]
    mean = float(values.mean())
    low, high = _compute_beta_interval(mean, _estimate_effective_size(values, patients))
    # The rule of three: this fraction of patients could be at an extreme and still be absent from the sample.
    unobserved_fraction = 1 - 0.05 ** (1 / _compute_kish_size(_encode_ids(patients)))
    return [min(low, mean * (1 - unobserved_fraction)), max(high, mean + (1 - mean) * unobserved_fraction)]


def compute_auroc_interval(
    labels: np.ndarray, scores: np.ndarray, patients: np.ndarray, sites: np.ndarray | None = None
) -> list[float]:
    """Return the interval of the AUROC of `scores` for `labels`, from DeLong's variance clustered by patient.

    With `sites`, the interval is that of `compute_stratified_auroc`.
    """
    clusters = _encode_ids(patients)
    components = _list_placements(labels, scores, clusters, np.zeros(len(labels)) if sites is None else sites)
    if not components:
        return [0.0, 1.0]
    area = float(sum(weight * placements.mean() for weight, placements, _ in components) / 2)
    area = min(area, 1.0)  # the weights may sum to more than 1 by a rounding error
    max_variance = max(area * (1 - area), EPSILON)

    variance, influences = 0.0, []
    for weight, placements, class_clusters in components:
        # Hanley and McNeil's model gives a class about a third of the binomial variance. Real scores have outliers, so
        # the prior is one half.
        variance += weight**2 * _estimate_variance_of_mean(placements, class_clusters, max_variance / 2)
        influences.append(weight * _compute_influences(placements, class_clusters, clusters.max() + 1))
    # Patients who also occur in the other class, or at another site, add covariance.
    variance += max(np.square(sum(influences)).sum() - np.square(influences).sum(), 0)
    return _compute_beta_interval(area, max_variance / variance)


def estimate_proportion(hits: np.ndarray, patients: np.ndarray) -> Estimate:
    """Estimate the mean of boolean `hits`. It is undefined for an empty array."""
    return Estimate(compute_ratio(hits.sum(), len(hits)), *compute_proportion_interval(hits, patients))


def estimate_ratio(numerator: Estimate, denominator: Estimate) -> Estimate:
    """Estimate the ratio of two independent proportions from their intervals (Donner and Zou's MOVER-R).

    If `denominator` is 0, the ratio and its upper bound are undefined.
    """

    def compute_lower_bound(top: Estimate, bottom: Estimate) -> float:
        product = top.value * bottom.value
        top_term, bottom_term = top.low * (2 * top.value - top.low), bottom.high * (2 * bottom.value - bottom.high)
        return top_term / (product + math.sqrt(max(product**2 - top_term * bottom_term, 0))) if top_term else 0.0

    if not (numerator.defined and denominator.defined):
        return Estimate()
    return Estimate(
        compute_ratio(numerator.value, denominator.value),
        compute_lower_bound(numerator, denominator),
        compute_ratio(1, compute_lower_bound(denominator, numerator)),
    )


def estimate_auprc(labels: np.ndarray, scores: np.ndarray, patients: np.ndarray) -> Estimate:
    """Estimate the average precision of `scores` for `labels`. It is undefined if a class is missing.

    The variance is that of the infinitesimal jackknife, clustered by patient.
    """
    if labels.min() == labels.max():
        return Estimate()
    ranks = _encode_ids(-scores)  # 0 for the highest score; tied scores share a threshold
    positive_counts, predicted_counts = np.bincount(ranks, labels), np.bincount(ranks).cumsum()
    precisions = positive_counts.cumsum() / predicted_counts
    area = float(precisions[ranks[labels == 1]].mean())

    def sum_over_lower_thresholds(values: np.ndarray) -> np.ndarray:
        return (values * positive_counts / predicted_counts)[::-1].cumsum()[::-1][ranks]

    # An image changes the precision at each threshold below its score, and a positive also adds a term to the mean.
    influences = labels * (precisions[ranks] - area + sum_over_lower_thresholds(np.ones_like(precisions)))
    influences -= sum_over_lower_thresholds(precisions)
    clusters, max_variance = _encode_ids(patients), max(area * (1 - area), EPSILON)
    # The prior is the variance of a proportion among the patients of the smaller class.
    class_size = min(_compute_kish_size(clusters[labels == label]) for label in (0, 1))
    prior_variance = max_variance * _compute_kish_size(clusters) / class_size
    variance = _estimate_variance_of_mean(influences / labels.mean(), clusters, prior_variance)
    return Estimate(area, *_compute_beta_interval(area, max_variance / variance))


def estimate_balanced_accuracy(
    labels: np.ndarray, predictions: np.ndarray, patients: np.ndarray, sites: np.ndarray
) -> tuple[Estimate, float]:
    """Estimate the mean per-class recall of `predictions` for `labels` within `sites`, for any number of classes.

    It depends neither on the prevalence nor on recognizing the site. The interval combines the per-class margins in
    quadrature (Zou and Donner's method).

    Returns:
        The estimate and its chance level. Both are undefined if no site has two classes.
    """
    weights, recalls, chance_levels = [], [], []
    for site in np.unique(sites):
        classes, counts = np.unique(labels[sites == site], return_counts=True)
        for label in classes:
            members = (sites == site) & (labels == label)
            weights.append(compute_site_weight(counts) / len(classes))
            recalls.append(astuple(estimate_proportion(predictions[members] == label, patients[members])))
            chance_levels.append(1 / len(classes))
    if not any(weights):
        return Estimate(), math.nan
    values, lows, highs = np.array(recalls).T
    fractions = np.array(weights) / sum(weights)
    value = float(np.average(values, weights=weights))
    lower_margin = float(np.linalg.norm(fractions * (values - lows)))
    upper_margin = float(np.linalg.norm(fractions * (highs - values)))
    chance_level = float(np.average(chance_levels, weights=weights))
    return Estimate(value, value - lower_margin, value + upper_margin), chance_level


def _encode_ids(ids: np.ndarray) -> np.ndarray:
    return np.unique(ids, return_inverse=True)[1]


def _compute_kish_size(clusters: np.ndarray) -> float:
    """Return the effective sample size if the images of each patient are perfectly correlated (Kish)."""
    return float(len(clusters) ** 2 / np.square(np.bincount(clusters)).sum())


def _list_placements(
    labels: np.ndarray, scores: np.ndarray, clusters: np.ndarray, sites: np.ndarray
) -> list[tuple[float, np.ndarray, np.ndarray]]:
    """Return the weight, the placements and the clusters of each class of each site's contrast.

    An image's placement is the fraction of the other class that it is concordant with. Their mean is the AUROC.
    """
    contrasts = list_site_contrasts(sites, labels, scores)
    total_weight = sum(contrast.weight for contrast in contrasts)
    components = []
    for contrast in contrasts:
        positive = contrast.labels == 1
        positives, negatives = contrast.scores[positive], contrast.scores[~positive]
        weight = contrast.weight / total_weight
        components.append((weight, _compute_placements(positives, negatives), clusters[contrast.rows[positive]]))
        components.append((weight, 1 - _compute_placements(negatives, positives), clusters[contrast.rows[~positive]]))
    return components


def _compute_placements(scores: np.ndarray, other_scores: np.ndarray) -> np.ndarray:
    other_scores = np.sort(other_scores)
    lower_counts, lower_or_tied_counts = other_scores.searchsorted(scores), other_scores.searchsorted(scores, "right")
    return (lower_counts + lower_or_tied_counts) / (2 * len(other_scores))


def _compute_influences(values: np.ndarray, clusters: np.ndarray, cluster_count: int = 0) -> np.ndarray:
    """Return each patient's contribution to the error of the mean."""
    return np.bincount(clusters, values - values.mean(), cluster_count) / len(values)


def _estimate_variance_of_mean(values: np.ndarray, clusters: np.ndarray, prior_variance: float) -> float:
    """Shrink the observed variance of the mean toward a prior, because a few errors estimate it poorly.

    The prior assumes that `values` have `prior_variance`, and are perfectly correlated within each patient.
    """
    prior = prior_variance / _compute_kish_size(clusters)
    squares = _compute_influences(values, clusters) ** 2
    if squares.sum() < EPSILON * prior or np.ptp(clusters) == 0:
        return float(prior)
    effective_count = squares.sum() ** 2 / np.square(squares).sum()  # the number of patients behind the variance
    observed = squares.sum() / (1 - 1 / len(np.unique(clusters)))
    return float((effective_count * observed + PRIOR_WEIGHT * prior) / (effective_count + PRIOR_WEIGHT))


def _estimate_effective_size(values: np.ndarray, patients: np.ndarray) -> float:
    clusters = _encode_ids(patients)
    max_variance = max(values.mean() * (1 - values.mean()), EPSILON)
    return max(max_variance / _estimate_variance_of_mean(values, clusters, max_variance), _compute_kish_size(clusters))


def _compute_beta_interval(proportion: float, size: float) -> list[float]:
    hits, misses = proportion * size, (1 - proportion) * size
    low = betaincinv(hits, misses + 1, 0.025) if hits > 0 else 0
    high = betaincinv(hits + 1, misses, 0.975) if misses > 0 else 1
    return [float(low), float(high)]


def estimate_paired_difference(hits: np.ndarray, other_hits: np.ndarray, patients: np.ndarray) -> Estimate:
    """Estimate the mean of `hits` minus that of `other_hits`, for the same images (Newcombe's method)."""
    if not len(hits):
        return Estimate()
    first, second = estimate_proportion(hits, patients), estimate_proportion(other_hits, patients)
    return _subtract_estimates(first, second, _estimate_correlation(hits, other_hits, patients))


def estimate_auroc_difference(
    labels: np.ndarray, scores: np.ndarray, other_scores: np.ndarray, patients: np.ndarray, sites: np.ndarray
) -> Estimate:
    """Estimate the stratified AUROC of `scores` minus that of `other_scores`, for the same `labels` and `sites`.

    This is Newcombe's method with DeLong's correlation. A jackknife interval is too narrow with few positive patients.
    """
    clusters, estimates, influences = _encode_ids(patients), [], []
    for values in (scores, other_scores):
        interval = compute_auroc_interval(labels, values, patients, sites)
        estimates.append(Estimate(compute_stratified_auroc(sites, labels, values), *interval))
        influences.append(np.zeros(clusters.max() + 1))
        for weight, placements, class_clusters in _list_placements(labels, values, clusters, sites):
            influences[-1] += weight * _compute_influences(placements, class_clusters, clusters.max() + 1)
    norm_product = float(np.linalg.norm(influences, axis=1).prod())
    correlation = min(influences[0] @ influences[1] / norm_product, 1) if norm_product else 0.0
    return _subtract_estimates(estimates[0], estimates[1], correlation)


def _subtract_estimates(first: Estimate, second: Estimate, correlation: float) -> Estimate:
    def combine_margins(one_margin: float, other_margin: float) -> float:
        return math.sqrt((one_margin - other_margin) ** 2 + 2 * (1 - correlation) * one_margin * other_margin)

    value = first.value - second.value
    lower_margin = combine_margins(first.value - first.low, second.high - second.value)
    upper_margin = combine_margins(first.high - first.value, second.value - second.low)
    return Estimate(value, value - lower_margin, value + upper_margin)


def _estimate_correlation(hits: np.ndarray, other_hits: np.ndarray, patients: np.ndarray) -> float:
    """Correlate by patient. A positive covariance is reduced by one patient, since samples can agree by chance."""
    clusters = _encode_ids(patients)
    residuals = np.bincount(clusters, hits - hits.mean())
    other_residuals = np.bincount(clusters, other_hits - other_hits.mean())
    covariance = float(residuals @ other_residuals)
    if covariance > 0:
        covariance = max(covariance - np.square(np.bincount(clusters)).mean(), 0)
    norm_product = math.sqrt((residuals @ residuals) * (other_residuals @ other_residuals))
    return covariance / norm_product if norm_product else 0.0


def assign_patient_blocks(groups: np.ndarray) -> np.ndarray:
    """Return each image's block index. Images with the same ID in `groups` share a block."""
    indices, ids = pd.factorize(groups)
    return np.random.default_rng(0).permutation(len(ids))[indices] % MAX_BLOCKS


def compute_jackknife_replicates(
    metric: Callable[[np.ndarray], float], blocks: np.ndarray, block_count: int
) -> np.ndarray:
    """Return the metric on all images, followed by its value without each block.

    Args:
        metric: Computes the metric on the images that a boolean mask selects.
        blocks: Each image's block index.
        block_count: The number of blocks.
    """
    masks = [np.ones(len(blocks), bool), *(blocks != block for block in range(block_count))]
    return np.array([metric(mask) for mask in masks])


def estimate_difference(values: np.ndarray, reference_values: np.ndarray, comparison_count: int = 1) -> Estimate:
    """Return the mean of `values` minus that of `reference_values`. A single seed adds no seed variance.

    Args:
        values: A row per seed, as `compute_jackknife_replicates` returns it.
        reference_values: The same for the reference configuration, with the same blocks.
        comparison_count: The number of configurations, minus one. The interval has a Bonferroni correction for it,
            since the configuration that ranks first of several tends to have the most favorable seeds.
    """
    quantile = 1 - SIGNIFICANCE_LEVEL / (2 * comparison_count)
    differences = values.mean(0) - reference_values.mean(0)
    block_count = len(differences) - 1
    patient_margin = stdtrit(block_count - 1, quantile) * math.sqrt(_compute_jackknife_variance(differences[1:]))

    replicated = [rows for rows in (values, reference_values) if len(rows) > 1]
    seed_counts = np.array([len(rows) for rows in replicated])
    variances = np.array([_compute_seed_variance(rows) for rows in replicated]) / seed_counts
    seed_margin = 0.0
    if variances.sum() > 0:
        degrees_of_freedom = 1 / np.sum((variances / variances.sum()) ** 2 / (seed_counts - 1))  # Welch–Satterthwaite
        seed_margin = stdtrit(degrees_of_freedom, quantile) * math.sqrt(variances.sum())

    difference, margin = float(differences[0]), math.hypot(patient_margin, seed_margin)
    return Estimate(difference, difference - margin, difference + margin)


def _compute_jackknife_variance(replicates: np.ndarray) -> float:
    return float((len(replicates) - 1) * replicates.var())


def _compute_seed_variance(values: np.ndarray) -> float:
    """Subtract the seed × patient interaction, which the sampling variance already contains."""
    deviations = values - values.mean(0)
    interaction = sum(_compute_jackknife_variance(row[1:]) for row in deviations) / (len(values) - 1)
    return max(float(values[:, 0].var(ddof=1)) - interaction, 0.0)
