"""Simulate how often a threshold from few positives gives a sensitivity below 80%: python benchmarks/threshold.py"""

import numpy as np
from scipy.special import expit, logit
from scipy.stats import norm

from pneumo.metrics.thresholds import choose_sensitivity_threshold

TRIAL_COUNT, NEGATIVE_COUNT, TARGET_SENSITIVITY = 1000, 100, 0.95


def simulate_thresholds(auroc: float, positive_count: int) -> tuple[float, float]:
    """Return the fraction of thresholds with a sensitivity below 80%, and the median specificity."""
    rng = np.random.default_rng(0)
    distance = norm.ppf(auroc) * 2**0.5
    labels = np.repeat([1, 0], [positive_count, NEGATIVE_COUNT])
    patients, sites = np.arange(len(labels)), np.zeros(len(labels))
    thresholds = []
    for _ in range(TRIAL_COUNT):
        probabilities = expit(rng.normal(size=len(labels)) + distance * labels)
        thresholds.append(
            logit(choose_sensitivity_threshold(labels, probabilities, TARGET_SENSITIVITY, patients, sites))
        )
    return float(np.mean(norm.cdf(thresholds, distance) > 0.2)), float(np.median(norm.cdf(thresholds)))


if __name__ == "__main__":
    for auroc in (0.99, 0.85, 0.7):
        for positive_count in (1, 3, 10, 20, 300):
            failure_rate, specificity = simulate_thresholds(auroc, positive_count)
            result = f"sensitivity below 80% in {failure_rate:.1%}; specificity {specificity:.0%}"
            print(f"AUROC {auroc}, {positive_count} positives: {result}")
