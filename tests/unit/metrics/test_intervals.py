import numpy as np
import pytest
from scipy.special import expit, ndtri
from scipy.stats import binomtest

from pneumo.metrics.classification import compute_auroc
from pneumo.metrics.intervals import (
    compute_auroc_interval,
    compute_f1_interval,
    compute_mean_interval,
    compute_proportion_interval,
    estimate_balanced_accuracy,
)

SIMULATION_COUNT = 200


def sample_normal_values(rng, count, clustered):
    """Return standard normal values and their patients. If `clustered`, about three each, with correlation 0.9."""
    patients = np.repeat(np.arange(count), rng.geometric(0.3, count))[:count] if clustered else np.arange(count)
    return 0.9**0.5 * rng.normal(size=count)[patients] + 0.1**0.5 * rng.normal(size=count), patients


def sample_scores(rng, count, area, prevalence=0.5, clustered=False):
    labels = np.arange(count) < count * prevalence
    (positives, first), (negatives, second) = (
        sample_normal_values(rng, labels.sum(), clustered),
        sample_normal_values(rng, (~labels).sum(), clustered),
    )
    return labels.astype(int), np.r_[positives + ndtri(area) * 2**0.5, negatives], np.r_[first, second + count]


def simulate_coverage(draw, true_value):
    rng = np.random.default_rng(0)
    low, high = np.array([draw(rng) for _ in range(SIMULATION_COUNT)]).T
    return np.mean((low <= true_value) & (true_value <= high))


@pytest.mark.parametrize(("hits", "count"), [(24, 24), (0, 5), (1, 1), (7, 10), (590, 624)])
def test_independent_proportion_matches_clopper_pearson(hits, count):
    assert compute_proportion_interval(np.arange(count) < hits, np.arange(count)) == pytest.approx(
        list(binomtest(hits, count).proportion_ci())
    )


@pytest.mark.parametrize("hit_count", [24, 20])
def test_repeated_images_do_not_narrow_the_interval(hit_count):
    hits, patients = np.arange(24) < hit_count, np.array([f"p{i}" for i in range(24)], object)
    assert compute_proportion_interval(hits.repeat(5), patients.repeat(5)) == pytest.approx(
        compute_proportion_interval(hits, patients)
    )
    arrays = sample_scores(np.random.default_rng(hit_count), 40, 0.8)
    assert compute_auroc_interval(*(array.repeat(5) for array in arrays)) == pytest.approx(
        compute_auroc_interval(*arrays)
    )


def test_undefined_metric_has_the_full_range():
    empty = np.array([])
    assert compute_proportion_interval(empty, empty) == compute_mean_interval(empty, empty) == [0, 1]
    assert (
        compute_auroc_interval(empty, empty, empty)
        == compute_auroc_interval(np.ones(3), np.arange(3), np.arange(3))
        == [0, 1]
    )
    assert compute_f1_interval(np.zeros(3), np.zeros(3), np.arange(3)) == [0, 1]


def test_f1_ignores_true_negatives():
    labels, predictions = np.repeat([[1, 1, 0, 0], [1, 0, 1, 0]], [8, 1, 3, 50], axis=1)
    expected = [2 * bound / (1 + bound) for bound in binomtest(8, 12).proportion_ci()]
    assert compute_f1_interval(labels, predictions, np.arange(62)) == pytest.approx(expected)


def test_auroc_interval_has_positive_width_at_the_extremes():
    labels, patients = np.arange(24) >= 12, np.arange(24)
    low, high = compute_auroc_interval(labels, patients, patients)
    assert 0.7 < low < 0.9 and high == 1
    assert compute_auroc_interval(labels, -patients, patients) == pytest.approx([0, 1 - low])
    low, high = compute_auroc_interval(labels, np.zeros(24), patients)
    assert low < 0.4 and high == pytest.approx(1 - low)


def test_large_samples_agree_with_the_bootstrap():
    labels, scores, patients = sample_scores(np.random.default_rng(0), 600, 0.85)
    values = expit(scores)
    draws = np.random.default_rng(0).integers(600, size=(1000, 600))
    areas, means = [compute_auroc(labels[draw], scores[draw]) for draw in draws], values[draws].mean(1)
    assert compute_auroc_interval(labels, scores, patients) == pytest.approx(
        np.percentile(areas, [2.5, 97.5]), abs=0.007
    )
    assert compute_mean_interval(values, patients) == pytest.approx(np.percentile(means, [2.5, 97.5]), abs=0.004)


def test_sites_have_equal_weight_and_require_both_classes():
    def draw(rng):
        parts = sample_scores(rng, 200, 0.95), sample_scores(rng, 40, 0.65), sample_scores(rng, 10, 0.5, prevalence=1)
        labels, scores, _ = map(np.concatenate, zip(*parts, strict=True))
        site = np.repeat([0, 1, 2], [200, 40, 10])
        low, high = compute_auroc_interval(labels, scores + 5 * site, np.arange(250), site.astype(str))
        assert high - low < 0.27
        return low, high

    assert simulate_coverage(draw, 0.8) >= 0.93


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("value", [0, 0.9, 1])
def test_few_equal_values_give_a_wide_interval(count, value):
    low, high = compute_mean_interval(np.full(count, value), np.arange(count))
    assert 0 <= low <= value <= high <= 1 and high - low > 0.2


@pytest.mark.parametrize("clustered", [False, True])
@pytest.mark.parametrize("count", [10, 60, 600])
def test_coverage_is_near_95_percent(count, clustered):
    def simulate_mean_coverage(interval, transform):
        def draw(rng):
            values, patients = sample_normal_values(rng, count, clustered)
            return interval(transform(values), patients)

        return simulate_coverage(draw, transform(ndtri(np.arange(0.5, 10_000) / 10_000)).mean())

    coverages = [
        simulate_mean_coverage(compute_proportion_interval, lambda z, p=p: z < ndtri(p)) for p in (0.5, 0.9, 0.99)
    ]
    coverages.append(
        simulate_mean_coverage(compute_mean_interval, lambda z: expit(3 + z / 2) * (z > -1.8))
    )  # Dice, with a few complete misses
    for case in (0.6, 0.5), (0.9, 0.15), (0.995, 0.5):
        coverages.append(
            simulate_coverage(
                lambda rng, case=case: compute_auroc_interval(*sample_scores(rng, count, *case, clustered)), case[0]
            )
        )
    # The standard error of one coverage is 1.5 percentage points.
    assert min(coverages) >= 0.91 and np.mean(coverages) >= 0.94
    if count == 600:  # intervals may be conservative only for small samples and near the ceiling
        half, nine_tenths, _, _, weak_auroc, good_auroc, _ = coverages
        assert np.mean([half, nine_tenths, weak_auroc, good_auroc]) <= 0.975


@pytest.mark.parametrize(("positives", "max_coverage"), [(3, 1), (20, 0.995), (300, 0.975)])
def test_coverage_of_balanced_accuracy(positives, max_coverage):
    labels = np.repeat([1, 0], [positives, 300])

    def draw(rng):
        predictions = rng.random(len(labels)) < np.where(labels, 0.7, 0.1)
        estimate, _ = estimate_balanced_accuracy(labels, predictions, np.arange(len(labels)), np.zeros(len(labels)))
        return estimate.low, estimate.high

    assert 0.93 <= simulate_coverage(draw, 0.8) <= max_coverage
