"""The threshold reaches its target at every site, with a safety margin if there are few positives."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit
from scipy.stats import norm
from sklearn.metrics import balanced_accuracy_score, f1_score

from pneumo.metrics.thresholds import choose_f1_threshold, choose_sensitivity_threshold, choose_youden_threshold

SEEDS = st.integers(0, 10_000)


def sample_probabilities(rng, positive_count, negative_count=100, mean=3.0, std=1.0):
    """Return labels and probabilities. The negatives' logits are standard normal."""
    logits = np.r_[rng.normal(mean, std, positive_count), rng.normal(size=negative_count)]
    return np.repeat([1, 0], [positive_count, negative_count]), expit(logits)


def choose_threshold(labels, probabilities, target=0.95, patients=None, sites=None):
    patients = np.arange(len(labels)) if patients is None else patients
    return choose_sensitivity_threshold(labels, probabilities, target, patients, labels * 0 if sites is None else sites)


@given(SEEDS, st.sampled_from([0.5, 0.95, 1.0]))
def test_many_positives_give_the_highest_threshold_that_reaches_the_target(seed, target):
    labels, probabilities = sample_probabilities(np.random.default_rng(seed), 200)
    probabilities = probabilities.round(2)  # so that some are tied
    predicted = probabilities >= choose_threshold(labels, probabilities, target)
    assert predicted[labels == 1].mean() >= target
    assert (probabilities > probabilities[predicted].min())[labels == 1].mean() < target


@given(SEEDS)
def test_f1_threshold_maximizes_f1(seed):
    labels, probabilities = sample_probabilities(np.random.default_rng(seed), 15, 15, mean=1.5)
    best = max(f1_score(labels, probabilities >= cutoff) for cutoff in probabilities)
    assert f1_score(labels, probabilities >= choose_f1_threshold(labels, probabilities)) == pytest.approx(best)


@pytest.mark.parametrize(("mean", "std"), [(3.3, 1), (1.5, 1), (5, 2)])
@pytest.mark.parametrize("positive_count", [1, 3, 8, 20])
def test_few_positives_rarely_give_sensitivity_below_80_percent(positive_count, mean, std):
    rng = np.random.default_rng(0)
    cutoffs = logit(
        [choose_threshold(*sample_probabilities(rng, positive_count, mean=mean, std=std)) for _ in range(200)]
    )
    assert np.mean(norm.cdf(cutoffs, mean, std) > 0.2) <= 0.07
    specificity = np.median(norm.cdf(cutoffs))
    if positive_count <= 3:  # the extrapolation must not misclassify most negatives
        assert specificity > 0.45
    if positive_count >= 3 and mean > 3:  # a good model must keep a useful specificity
        assert specificity > 0.75


def test_repeated_images_do_not_change_the_threshold():
    labels, probabilities = sample_probabilities(np.random.default_rng(0), 3)
    repeated = choose_threshold(labels.repeat(30), probabilities.repeat(30), patients=np.arange(len(labels)).repeat(30))
    assert repeated == pytest.approx(choose_threshold(labels, probabilities))


def test_target_is_reached_at_a_small_site():
    rng = np.random.default_rng(0)
    labels, probabilities = np.c_[sample_probabilities(rng, 1000, mean=6), sample_probabilities(rng, 40, mean=2)]
    sites = np.repeat(["large", "small"], [1100, 140])
    small_positives = probabilities[(sites == "small") & (labels == 1)]
    assert np.mean(small_positives >= choose_threshold(labels, probabilities)) < 0.5
    assert np.mean(small_positives >= choose_threshold(labels, probabilities, sites=sites)) == 0.95


def test_wrong_label_at_a_tiny_site_does_not_change_the_threshold():
    labels, probabilities = sample_probabilities(np.random.default_rng(0), 300)
    probabilities[0] = 0.001
    sites = np.arange(len(labels)) == 0
    assert choose_threshold(labels, probabilities, sites=sites) == choose_threshold(labels, probabilities)


@given(SEEDS)
def test_youden_threshold_maximizes_balanced_accuracy(seed):
    labels, probabilities = sample_probabilities(np.random.default_rng(seed), 10, 15, mean=1.0)
    probabilities = probabilities.round(1)
    best = max(balanced_accuracy_score(labels, probabilities >= cutoff) for cutoff in set(probabilities))
    threshold = choose_youden_threshold(labels, probabilities)
    assert balanced_accuracy_score(labels, probabilities >= threshold) == pytest.approx(best)


@pytest.mark.parametrize(("hard_count", "is_reached"), [(40, True), (9, False)])
def test_target_is_reached_in_each_view_with_enough_positives(hard_count, is_reached):
    labels, probabilities = sample_probabilities(np.random.default_rng(0), 1000)
    views = np.where(np.arange(len(labels)) < hard_count, "PA", "AP")
    probabilities[:hard_count] = expit(logit(probabilities[:hard_count]) - 2)
    threshold = choose_sensitivity_threshold(labels, probabilities, 0.9, np.arange(len(labels)), labels * 0, views)
    assert (np.mean(probabilities[:hard_count] >= threshold) >= 0.9) == is_reached
