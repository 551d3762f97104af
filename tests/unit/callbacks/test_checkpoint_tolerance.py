"""The choice of the best checkpoint on a small validation set."""

import pytest
import torch

from pneumo.callbacks.checkpoint import LatestAsGood

pytestmark = pytest.mark.usefixtures("no_plots")


def test_latest_epoch_within_tolerance_is_kept(tmp_path):
    def make_callback():
        return LatestAsGood(tmp_path / "best.ckpt", tolerance=0.05, monitor="val/auroc", mode="max")

    first = make_callback()
    assert [first.check_monitor_top_k(None, torch.tensor(score)) for score in (0.9, 1.0, 0.97)] == [True] * 3
    resumed = make_callback()
    resumed.load_state_dict(first.state_dict())
    assert not resumed.check_monitor_top_k(None, torch.tensor(0.94))
