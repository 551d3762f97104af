"""Probes that predict the label from an attribute."""

import numpy as np
import pytest

from pneumo.metrics.shortcuts import fit_category_probe, fit_feature_probe


@pytest.mark.parametrize(("sites", "images_per_patient"), [(2, 1), (30, 1), (100, 1), (30, 5)])
def test_category_probe_is_at_chance_on_random_labels(sites, images_per_patient):
    rng, probes = np.random.default_rng(0), []
    for _ in range(40):
        columns = rng.integers(sites, size=150), rng.integers(2, size=150), np.arange(150)
        probes.append(fit_category_probe(*(column.repeat(images_per_patient) for column in columns)))
    assert not any(probe.is_shortcut for probe in probes)
    assert np.mean([probe.auroc for probe in probes]) == pytest.approx(0.5, abs=0.03)


def test_category_probe_detects_many_small_sites():
    rng, sites = np.random.default_rng(0), np.arange(300) % 30
    labels = (rng.random(300) < np.where(sites % 2, 0.9, 0.1)).astype(int)
    probe = fit_category_probe(sites, labels, np.arange(300))
    assert probe.is_shortcut and probe.auroc == pytest.approx(0.9, abs=0.05)


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ([(20, 20), (20, 20)], 0.5),
        ([(10, 30), (25, 75)], 0.5),
        ([(3, 3)] * 40, 0.5),
        ([(1, 0)] * 10 + [(0, 1)] * 490 + [(10, 490)], 0.5),
        ([(40, 10), (10, 40)], (40 * 40 + (40 * 10 + 10 * 40) / 2) / (50 * 50)),
        ([(50, 50), (50, 50), (100, 0)], (100 * 100 + 100 * 100 / 2) / (200 * 100)),
        ([(9, 1), (1, 9)] * 15, (135 * 135 + (135 * 15 + 15 * 135) / 2) / (150 * 150)),
    ],
    ids=["balanced", "equal_rates", "many_balanced", "unique_values", "two", "two_balanced_of_three", "many"],
)
@pytest.mark.parametrize("images_per_patient", [1, 3])
def test_category_probe_matches_hand_calculation(counts, expected, images_per_patient):
    """`counts` has the positive and the negative patients of each category."""
    categories = np.repeat(np.arange(len(counts)), np.sum(counts, axis=1))
    labels = np.concatenate([np.repeat([1, 0], count) for count in counts])
    columns = (column.repeat(images_per_patient) for column in (categories, labels, np.arange(len(labels))))
    assert fit_category_probe(*columns).auroc == pytest.approx(expected)


@pytest.mark.parametrize("value_count", [2, 20])
def test_regression_probe_of_balanced_feature_is_at_chance(value_count):
    indices = np.arange(80)
    features = np.eye(value_count)[indices // 2 % value_count]
    assert fit_feature_probe(features, indices % 2, indices).auroc == 0.5
