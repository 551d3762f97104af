"""The interval of a paired difference of proportions."""

import numpy as np
import pytest

from pneumo.metrics.intervals import estimate_paired_difference


@pytest.mark.parametrize("duplicate_count", [1, 3])
@pytest.mark.parametrize("patients", [20, 150])
@pytest.mark.parametrize("chances", [(0.8, 0.1, 0.05, 0.05), (0.5, 0.02, 0, 0.48), (0.4, 0.3, 0.2, 0.1)])
def test_interval_coverage(chances, patients, duplicate_count):
    """The chances are that both are right, only the first, only the second, and neither."""
    rng, covered = np.random.default_rng(0), []
    for _ in range(200):
        cells = rng.choice(4, patients, p=chances).repeat(duplicate_count)
        actual = estimate_paired_difference(
            np.isin(cells, [0, 1]), np.isin(cells, [0, 2]), np.arange(patients).repeat(duplicate_count)
        )
        covered.append(actual.low <= chances[1] - chances[2] <= actual.high)
    assert np.mean(covered) >= 0.93


def test_interval_matches_wald_on_large_sample():
    cells = np.repeat([0, 1, 2, 3], [1400, 120, 80, 400])
    actual = estimate_paired_difference(np.isin(cells, [0, 1]), np.isin(cells, [0, 2]), np.arange(2000))
    margin = 1.96 * np.sqrt(120 + 80 - (120 - 80) ** 2 / 2000) / 2000
    assert (actual.low, actual.value, actual.high) == pytest.approx((0.02 - margin, 0.02, 0.02 + margin), abs=5e-4)
