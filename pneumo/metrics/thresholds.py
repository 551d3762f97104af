"""Choose the decision threshold on the validation set. Labels are 0 and 1, with one array element per image."""

import math

import numpy as np
from scipy.special import expit
from scipy.stats import binom, nct, norm
from sklearn.metrics import precision_recall_curve, roc_curve

from pneumo.metrics.calibration import compute_clipped_logit

# The sensitivity on new patients is more than TOLERANCE below the target for only a fraction RISK of validation sets.
# With a target of 95%, that is a sensitivity below 80%.
TOLERANCE, RISK = 0.15, 0.05
# In the variance of a few positives' logits, the negatives' variance has the weight of this many patients.
PRIOR_PATIENTS = 4
# A site with fewer positive patients has no separate target, or one wrong label could determine the threshold.
MIN_SITE_POSITIVES = 5
# The same for a view at one site. There are more of those, and the lowest determines the threshold.
MIN_VIEW_POSITIVES = 10


def choose_f1_threshold(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """Return the highest threshold on `probabilities` that maximizes the F1 score for `labels`."""
    precision, recall, cutoffs = precision_recall_curve(labels, probabilities)
    f1 = (2 * precision * recall / np.maximum(precision + recall, 1e-12))[:-1]
    best = np.isclose(f1, f1.max(), rtol=0, atol=1e-12)
    return _compute_lower_midpoint(cutoffs[best].max(), probabilities)


def choose_youden_threshold(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """Return the highest threshold on `probabilities` that maximizes sensitivity + specificity for `labels`."""
    false_positive_rates, sensitivities, cutoffs = roc_curve(labels, probabilities)
    youden = (sensitivities - false_positive_rates)[1:]  # the first cutoff is infinite
    best = np.isclose(youden, youden.max(), rtol=0, atol=1e-12)
    return _compute_lower_midpoint(cutoffs[1:][best].max(), probabilities)


def choose_sensitivity_threshold(
    labels: np.ndarray,
    probabilities: np.ndarray,
    target: float,
    patients: np.ndarray,
    sites: np.ndarray,
    views: np.ndarray | None = None,
) -> float:
    """Return the highest threshold on `probabilities` that reaches the `target` sensitivity for `labels`.

    The target applies overall, at each of `sites`, and in each of a site's known `views`. The threshold has a safety
    margin if few `patients` are positive.
    """
    positive = labels == 1
    patient_count = len(np.unique(patients[positive]))
    safe_cutoff = _compute_safe_cutoff(probabilities[positive], probabilities[~positive], target, patient_count)
    target_cutoff = compute_target_cutoff(labels, probabilities, target, patients, sites, views)
    return _compute_lower_midpoint(min(safe_cutoff, target_cutoff), probabilities)


def compute_target_cutoff(
    labels: np.ndarray,
    probabilities: np.ndarray,
    target: float,
    patients: np.ndarray,
    sites: np.ndarray,
    views: np.ndarray | None = None,
) -> float:
    """Return the highest cutoff that reaches the `target` sensitivity in each site and view, without a margin.

    `labels` (0 or 1), `probabilities`, `patients`, `sites` and `views` ("" if unknown) have one value per image.
    """
    positive = labels == 1
    by_site = [positive & (sites == site) for site in np.unique(sites)]
    masks = [positive, *(mask for mask in by_site if len(np.unique(patients[mask])) >= MIN_SITE_POSITIVES)]
    if views is not None:
        by_view = [mask & (views == view) for mask in by_site for view in np.unique(views) if view]
        masks += [mask for mask in by_view if len(np.unique(patients[mask])) >= MIN_VIEW_POSITIVES]
    return float(min(np.sort(probabilities[mask])[_count_allowed_misses(mask.sum(), target)] for mask in masks))


def _count_allowed_misses(positive_count: int, target: float) -> int:
    return positive_count - math.ceil(target * positive_count - 1e-9)


def _compute_safe_cutoff(positives: np.ndarray, negatives: np.ndarray, target: float, patient_count: int) -> float:
    """Return the highest cutoff whose true sensitivity misses `target` by over TOLERANCE with probability RISK."""
    min_sensitivity = max(target - TOLERANCE, target / 2)
    positives = np.sort(positives)
    # A distribution-free bound on the number of missed patients. It is -1 if even zero misses is insufficient evidence:
    # for a target of 95%, with fewer than 14 patients.
    safe_misses = int(binom.ppf(RISK, patient_count, 1 - min_sensitivity)) - 1
    if safe_misses >= 0:
        misses = min(_count_allowed_misses(len(positives), target), safe_misses * len(positives) // patient_count)
        return float(positives[misses])
    bound = _compute_tolerance_bound(positives, negatives, min_sensitivity, patient_count)
    # An extrapolation to unobserved positives does not justify a specificity below 50%.
    return min(float(positives[0]), max(bound, float(np.median(negatives))))


def _compute_tolerance_bound(
    positives: np.ndarray, negatives: np.ndarray, coverage: float, patient_count: int
) -> float:
    """Return the probability that a fraction `coverage` of positives exceeds, at RISK, assuming Gaussian logits."""
    positives, negatives = compute_clipped_logit(positives), compute_clipped_logit(negatives)
    degrees_of_freedom = patient_count - 1 + PRIOR_PATIENTS
    std = math.sqrt((patient_count * positives.var() + PRIOR_PATIENTS * negatives.var()) / degrees_of_freedom)
    noncentrality = norm.ppf(coverage) * math.sqrt(patient_count)
    tolerance_factor = nct.ppf(1 - RISK, degrees_of_freedom, noncentrality) / math.sqrt(patient_count)
    return float(expit(positives.mean() - tolerance_factor * std))


def _compute_lower_midpoint(cutoff: float, probabilities: np.ndarray) -> float:
    """Return the midpoint to the next lower probability, so that rounding on another machine changes no prediction."""
    next_lower = probabilities[probabilities < cutoff].max(initial=0)
    midpoint = (cutoff + next_lower) / 2
    return float(midpoint if midpoint > next_lower else cutoff)
