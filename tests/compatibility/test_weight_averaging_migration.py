"""Migration of the stored weight average."""

import shutil

import pandas as pd
import pytest
import torch

from pneumo.checkpoints.checkpoint import load_checkpoint
from support import STORED_RUNS, read_checkpoint, read_metrics, run_cli

FORMAT_3 = STORED_RUNS / "format3"


def test_migration_keeps_averaged_and_current_weights():
    stored = read_checkpoint(FORMAT_3 / "interrupted", "last")["state_dict"]
    migrated = load_checkpoint(FORMAT_3 / "interrupted/checkpoints/last.ckpt").contents
    restored = migrated["state_dict"] | {
        f"learner.{key.removeprefix('model.')}": value for key, value in migrated["current_model_state"].items()
    }
    torch.testing.assert_close(restored, stored, atol=0, rtol=0)


@pytest.mark.usefixtures("no_plots")
def test_interrupted_format_3_run_resumes_to_the_uninterrupted_history(tmp_path):
    run_directory = shutil.copytree(FORMAT_3 / "interrupted", tmp_path / "run")
    run_cli("train", f"resume={run_directory}")
    history = pd.DataFrame(read_metrics(run_directory)["history"])
    expected = pd.read_csv(FORMAT_3 / "uninterrupted_history.csv")
    losses = ["train/loss", "val/loss"]
    pd.testing.assert_frame_equal(history[losses], expected[losses], atol=2e-4, rtol=0)
    # With other rounding, a logit near 0 can change its sign, which changes the metrics of one of ten images.
    pd.testing.assert_frame_equal(history, expected, atol=0.15, rtol=0)
