"""Classification and overlap metrics."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn import metrics as reference

from pneumo.evaluation.segmentation import compute_overlap_metrics
from pneumo.metrics.classification import (
    compute_auroc,
    compute_calibration_error,
    compute_f1,
    compute_predictive_values,
    compute_stratified_auroc,
)
from pneumo.metrics.segmentation import compute_overlaps

SEEDS = st.integers(0, 10_000)


def draw_scores(seed, count=80):
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % 3 // 2 ^ 1
    return labels, (rng.normal(size=count) + 2 * labels).round(1)


@given(SEEDS)
def test_auroc_matches_scikit_learn(seed):
    labels, scores = draw_scores(seed)
    assert compute_auroc(labels, scores) == pytest.approx(reference.roc_auc_score(labels, scores))


def test_predictive_values_match_hand_calculation():
    assert compute_predictive_values(0.9, 0.8, 0.01) == pytest.approx((9 / 207, 792 / 793))


def test_stratified_auroc_ignores_site_shortcut():
    sites, labels = np.repeat([0, 1], 10), np.array([0] * 9 + [1] + [0] + [1] * 9)
    assert reference.roc_auc_score(labels, sites) == pytest.approx(0.9)
    assert compute_stratified_auroc(sites, labels, sites * 1.0) == 0.5


@given(SEEDS)
def test_multiclass_metrics_match_scikit_learn(seed):
    labels = np.arange(60) % 3
    probabilities = softmax(np.random.default_rng(seed).normal(size=(60, 3)) + np.eye(3)[labels], axis=1)
    assert compute_stratified_auroc(labels * 0, labels, probabilities) == pytest.approx(
        reference.roc_auc_score(labels, probabilities, multi_class="ovr")
    )
    assert compute_f1(labels, probabilities.argmax(1), 3) == pytest.approx(
        reference.f1_score(labels, probabilities.argmax(1), average="macro")
    )


def test_calibration_error_matches_hand_calculation():
    assert compute_calibration_error(np.array([0, 1, 1, 1]), np.array([0.25, 0.25, 0.9, 1])) == pytest.approx(
        (0.5 + 0.1) / 4
    )


def test_overlap_matches_hand_calculation():
    truth = np.array([[[1, 1, 0, 0]], [[0, 0, 0, 0]], [[0, 0, 0, 0]], [[1, 0, 0, 0]]], bool)
    actual = np.array([[[0, 1, 1, 0]], [[1, 0, 0, 0]], [[0, 0, 0, 0]], [[1, 0, 0, 0]]], bool)
    metrics = compute_overlap_metrics(compute_overlaps(actual, truth).assign(group=np.arange(4)))
    assert [metrics.get_value(key) for key in ("dice", "iou", "empty_targets", "false_alarms")] == pytest.approx(
        [0.75, 2 / 3, 2, 1]
    )
