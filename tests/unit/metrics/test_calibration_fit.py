"""Calibration, and the calibration slope and intercept."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from sklearn import metrics as reference
from sklearn.calibration import _sigmoid_calibration

from pneumo.metrics.calibration import (
    compute_balanced_weights,
    estimate_calibration_intercept,
    estimate_calibration_slope,
    fit_platt,
    fit_softmax_scaling,
)

SEEDS = st.integers(0, 10_000)


def draw_scores(seed, count=80):
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % 3 // 2 ^ 1
    return labels, (rng.normal(size=count) + 2 * labels).round(1)


def calibrate(labels, scores):
    slope, intercept = fit_platt(labels, scores.astype(float))
    return expit(slope * scores.astype(float) + intercept)


def test_calibration_slope_is_undefined_for_separated_classes():
    labels, probabilities = np.array([0, 0, 1, 1]), np.array([0, 0.2, 0.7, 1])
    assert not estimate_calibration_slope(labels, probabilities, np.arange(4)).defined
    assert estimate_calibration_intercept(labels, probabilities, np.arange(4)).defined


@pytest.mark.parametrize("duplicate_count", [1, 4])
def test_calibration_interval_coverage(duplicate_count):
    rng, covered = np.random.default_rng(0), []
    for _ in range(300):
        true_log_odds = rng.normal(0, 2, 100)
        labels = (rng.random(100) < expit(true_log_odds)).astype(int).repeat(duplicate_count)
        patients, true_log_odds = np.arange(100).repeat(duplicate_count), true_log_odds.repeat(duplicate_count)
        slope = estimate_calibration_slope(labels, expit(2 * true_log_odds), patients)
        intercept = estimate_calibration_intercept(labels, expit(true_log_odds + 1), patients)
        covered.append([slope.low < 0.5 < slope.high, intercept.low < -1 < intercept.high])
    assert np.all((np.mean(covered, 0) > 0.92) & (np.mean(covered, 0) < 0.995))


@given(SEEDS)
def test_platt_matches_scikit_learn(seed):
    labels, scores = draw_scores(seed)
    assert fit_platt(labels, scores) == pytest.approx(-np.array(_sigmoid_calibration(scores, labels)), abs=1e-3)


def test_calibration_preserves_ranking():
    labels, scores = draw_scores(0)
    probabilities = calibrate(labels, -scores)
    assert reference.roc_auc_score(labels, probabilities) == pytest.approx(reference.roc_auc_score(labels, -scores))


def test_balanced_weights_recover_likelihood_ratio():
    """Two unit Gaussians 2 apart have the log ratio 2x - 2, whatever each site's prevalence."""
    rng, sites = np.random.default_rng(0), np.arange(40_000) % 2
    labels = (rng.random(len(sites)) < np.where(sites, 0.9, 0.6)) * 1
    line = fit_platt(labels, rng.normal(size=len(sites)) + 2 * labels, compute_balanced_weights(labels, sites))
    assert line == pytest.approx((2, -2), abs=0.08)


def test_softmax_scaling_inverts_scale_and_shift():
    rng = np.random.default_rng(0)
    labels = rng.choice(3, 20_000, p=[0.7, 0.2, 0.1])
    true = rng.normal(size=(len(labels), 3)) + np.eye(3)[labels]  # the log likelihoods, but for a constant
    scale, shifts = fit_softmax_scaling(labels, 4 * true + [0, 2, 0])
    assert (scale, shifts[1] - shifts[0]) == pytest.approx((0.25, -0.5), abs=0.05)
