"""Damaged and newer checkpoints are rejected."""

import shutil

import pytest
import torch

from support import TINY, get_error_message, has_same_weights, read_checkpoint, train

pytestmark = pytest.mark.usefixtures("no_plots")


@pytest.fixture
def finished_run(tmp_path):
    return train(tmp_path / "finished", *TINY, "trainer.max_epochs=1", "test=false", "report.images=false")


def test_truncated_and_newer_checkpoints_are_rejected(tmp_path, finished_run, synthetic_data):
    run = shutil.copytree(finished_run, tmp_path / "run")
    (run / "metrics.json").unlink()
    last = run / "checkpoints/last.ckpt"
    last.write_bytes(last.read_bytes()[:5000])
    assert "last.ckpt is damaged" in get_error_message("train", f"resume={run}")
    assert has_same_weights(read_checkpoint(run), read_checkpoint(finished_run))
    torch.save({**read_checkpoint(run), "format": 99}, tmp_path / "newer.ckpt")
    assert "upgrade pneumo" in get_error_message(
        "predict", tmp_path / "newer.ckpt", synthetic_data / "images", "-o", tmp_path / "o.csv"
    )


def test_checkpoint_with_zeroed_bytes_is_rejected(tmp_path, cnn_run, synthetic_data):
    contents = bytearray((cnn_run / "checkpoints/best.ckpt").read_bytes())
    contents[2**21 : 2**21 + 100] = bytes(100)
    (tmp_path / "a.ckpt").write_bytes(contents)
    assert "is damaged" in get_error_message(
        "predict", tmp_path / "a.ckpt", synthetic_data / "images", "-o", tmp_path / "o.csv"
    )
