import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pneumo.data.loader import RowBatchSampler
from pneumo.data.samplers import compute_sampling_weights


@given(st.integers(3, 70), st.integers(1, 9), st.integers(1, 3))
def test_ranks_partition_the_rows(count, batch_size, world_size):
    def list_batches(seed):
        return [
            list(RowBatchSampler(np.arange(count), batch_size, rank, world_size, seed)) for rank in range(world_size)
        ]

    assert sorted(np.concatenate([batch for rank in list_batches(None) for batch in rank])) == list(range(count))
    trained = np.concatenate([batch for rank in list_batches(0) for batch in rank])
    assert len(set(trained)) == len(trained) > count - batch_size * world_size
    assert len({len(rank) for rank in list_batches(0)}) == 1


def test_sampling_balances_classes_within_sites_and_covers_all_images():
    rows = pd.DataFrame({"site": ["a"] * 300 + ["b"] * 100, "target": [0] * 30 + [1] * 270 + [0] * 80 + [1] * 20})
    rows["view"] = ""
    sampler, sampled = RowBatchSampler(rows.index.to_numpy(), 8, seed=0, strata=compute_sampling_weights(rows)), []
    for epoch in range(3):
        sampler.set_epoch(epoch)
        sampled += np.concatenate(list(sampler)).tolist()
    assert rows.loc[sampled].groupby(["site", "target"]).size().tolist() == [300] * 4
    assert set(sampled) == set(rows.index)


def sum_probabilities(counts):
    """Return the sampling probability of each (view, target) of one site, given their image `counts`."""
    cells = [cell for cell, count in counts.items() for _ in range(count)]
    rows = pd.DataFrame(cells, columns=["view", "target"]).assign(site="a", probability=0.0)
    for members, fraction in compute_sampling_weights(rows):
        rows.loc[members, "probability"] += fraction / len(members)
    return rows.groupby(["view", "target"]).probability.sum().to_dict()


def test_sampling_makes_the_class_independent_of_the_view():
    probabilities = sum_probabilities({("AP", 0): 20, ("AP", 1): 80, ("PA", 0): 240, ("PA", 1): 60})
    assert probabilities == pytest.approx({("AP", 0): 1 / 8, ("AP", 1): 1 / 8, ("PA", 0): 3 / 8, ("PA", 1): 3 / 8})


def test_view_with_one_class_is_still_sampled():
    probabilities = sum_probabilities({("AP", 1): 30, ("PA", 0): 60, ("PA", 1): 10})
    assert probabilities == pytest.approx({("AP", 1): 3 / 8, ("PA", 0): 1 / 2, ("PA", 1): 1 / 8})


def test_rare_class_of_a_view_is_not_repeated_without_limit():
    counts = {("AP", 0): 5, ("AP", 1): 995, ("PA", 0): 480, ("PA", 1): 480}
    assert sum_probabilities(counts)["AP", 0] == pytest.approx(4 * 5 / (2 * 4 * 5 + 960))


def test_rows_without_the_first_finding_keep_their_fraction():
    probabilities = sum_probabilities({("PA", -1): 20, ("PA", 0): 70, ("PA", 1): 10})
    assert probabilities == pytest.approx({("PA", -1): 0.2, ("PA", 0): 0.4, ("PA", 1): 0.4})
