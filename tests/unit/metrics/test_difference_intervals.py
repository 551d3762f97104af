import numpy as np
import pytest
from scipy import stats

from pneumo.metrics.intervals import assign_patient_blocks, compute_jackknife_replicates, estimate_difference

PATIENT_COUNT = 30


def compute_jackknife_means(values):
    """Return the leave-one-patient-out jackknife of the mean along the last axis."""
    total = values.sum(-1, keepdims=True)
    return np.concatenate([total / PATIENT_COUNT, (total - values) / (PATIENT_COUNT - 1)], -1)


def sample_scores(rng, true_means):
    """Return configurations × seeds × patients. The sampling error of a mean is about 1.4."""
    noise = rng.normal(size=(len(true_means), 1, PATIENT_COUNT)) + rng.normal(size=(*true_means.shape, PATIENT_COUNT))
    return true_means[..., None] + np.sqrt(PATIENT_COUNT) * noise


def simulate_claim_rate(deviations, seed_count, advantage=0.0, with_baseline=True):
    """Compare the validation leader with configuration 0 as the baseline, or with the second best."""
    rng, claims = np.random.default_rng(0), []
    for _ in range(1500):
        true_means = rng.normal(size=(len(deviations), seed_count)) * np.array(deviations)[:, None]
        true_means[1] += advantage
        first, second, *_ = np.argsort(-sample_scores(rng, true_means).mean((1, 2)))
        test = compute_jackknife_means(sample_scores(rng, true_means))
        other = 0 if with_baseline and first != 0 else second
        claims.append(not estimate_difference(test[first], test[other], len(deviations) - 1).includes_zero)
    return np.mean(claims)


@pytest.mark.parametrize("seed_count", [2, 3, 5])
@pytest.mark.parametrize("deviations", [(0.2, 0.2), (4, 6)], ids=["small", "large"])
def test_false_claim_rate_of_two_equal_configurations_is_near_5_percent(seed_count, deviations):
    assert 0.015 < simulate_claim_rate(deviations, seed_count) < 0.07


@pytest.mark.parametrize("with_baseline", [False, True])
@pytest.mark.parametrize("seed_count", [2, 5])
@pytest.mark.parametrize("configuration_count", [4, 10])
def test_false_claim_rate_of_best_of_several_is_below_5_percent(configuration_count, seed_count, with_baseline):
    assert simulate_claim_rate((5,) * configuration_count, seed_count, with_baseline=with_baseline) < 0.05


@pytest.mark.parametrize(("configuration_count", "seed_count", "min_power"), [(2, 3, 0.9), (4, 5, 0.9), (10, 5, 0.8)])
def test_real_difference_is_detected(configuration_count, seed_count, min_power):
    assert simulate_claim_rate((1,) * configuration_count, seed_count, advantage=8, with_baseline=False) > min_power


def test_single_seed_matches_paired_t_interval():
    values, reference_values = np.random.default_rng(0).normal(size=(2, PATIENT_COUNT))
    blocks = assign_patient_blocks(np.arange(PATIENT_COUNT))
    difference = estimate_difference(
        compute_jackknife_replicates(lambda mask: values[mask].mean(), blocks, PATIENT_COUNT)[None],
        compute_jackknife_replicates(lambda mask: reference_values[mask].mean(), blocks, PATIENT_COUNT)[None],
    )
    assert (difference.low, difference.high) == pytest.approx(
        stats.ttest_rel(values, reference_values).confidence_interval()
    )


@pytest.mark.parametrize("comparison_count", [1, 3])
def test_zero_sampling_variance_matches_welch_interval(comparison_count):
    values, reference_values = np.array([0.90, 0.94, 0.86]), np.array([0.80, 0.91, 0.85, 0.79])
    difference = estimate_difference(
        np.tile(values[:, None], 11), np.tile(reference_values[:, None], 11), comparison_count
    )
    expected = stats.ttest_ind(values, reference_values, equal_var=False).confidence_interval(
        1 - 0.05 / comparison_count
    )
    assert (difference.low, difference.high) == pytest.approx(expected)


def test_images_of_one_patient_are_in_one_block():
    blocks = assign_patient_blocks(np.repeat(np.arange(250), 3)).reshape(250, 3)
    assert (blocks == blocks[:, :1]).all()
    assert set(np.bincount(blocks[:, 0])) == {2, 3}
