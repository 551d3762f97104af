"""Launchers and DDP, with real processes."""

import os
import sys

import pytest
import torch

from support import TINY, get_error_message, make_train_command, read_checkpoint, read_csv, read_metrics, run_process

ONE_EPOCH = (*TINY, "trainer.max_epochs=1")


@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_parallel_jobs_share_one_cache(tmp_path, launcher):
    command = make_train_command(
        *ONE_EPOCH, "test=false", f"launcher={launcher}", "seed=0,1", f"hydra.sweep.dir={tmp_path}/sweep"
    )
    result = run_process(command, env={**os.environ, "PNEUMO_CACHE": str(tmp_path / "cache")})
    assert result.returncode == 0, result.stderr
    assert read_metrics(tmp_path / "sweep/0")["val"] != read_metrics(tmp_path / "sweep/1")["val"]
    for job in "01":
        assert "Epoch 1/1" in (tmp_path / f"sweep/{job}/train.log").read_text()
    if launcher == "joblib":  # submitit redirects a job's output to a file
        assert result.stdout.count("Epoch 1/1") == 2
    assert len(list((tmp_path / "cache/pixels").rglob("*.npy"))) == 2  # the images, and their crops
    # 19 perturbations of validation images, and 6 of training images for the OOD detector.
    assert len(list((tmp_path / "cache/perturbed").rglob("*.npy"))) == 19 + 6


RECORDER = """
import torch
from lightning import Callback

class Recorder(Callback):
    def on_train_batch_start(self, trainer, task, batch, index):
        if trainer.global_step == 0:
            torch.save(torch.get_rng_state(), f"random{trainer.global_rank}.pt")

    def on_train_end(self, trainer, task):
        torch.save((task.model.state_dict(), len(task.validation)), f"end{trainer.global_rank}.pt")
"""


def test_ddp_on_two_processes(tmp_path):
    (tmp_path / "recorder.py").write_text(RECORDER)
    options = [
        "data.demo.patients=59",
        "trainer=ddp",
        "trainer.accelerator=cpu",
        "trainer.devices=2",
        "trainer.max_epochs=2",
    ]
    command = [
        sys.executable,
        "-m",
        "pneumo",
        "train",
        *TINY,
        *options,
        "+callbacks.extra.r._target_=recorder.Recorder",
    ]
    environment = {**os.environ, "PNEUMO_CACHE": str(tmp_path / "cache"), "OMP_NUM_THREADS": "1"}
    result = run_process(command, cwd=tmp_path, env=environment)
    assert result.returncode == 0, result.stderr
    (run,) = (tmp_path / "outputs").iterdir()
    split, metrics = read_csv(run / "split.csv"), read_metrics(run)
    assert result.stdout.count("Decoding") == 1
    assert sorted(read_csv(run / "predictions.csv").path) == sorted(split.path[split.split != "train"])
    assert metrics["test"]["n"] == 15
    assert not torch.equal(*(torch.load(tmp_path / f"random{rank}.pt") for rank in (0, 1)))
    for weights, validation_count in (torch.load(tmp_path / f"end{rank}.pt") for rank in (0, 1)):
        assert validation_count == metrics["val"]["n"]
        assert all(read_checkpoint(run, "last")["state_dict"][f"model.{key}"].equal(w) for key, w in weights.items())


def test_ddp_in_a_sweep_is_rejected_before_any_job(tmp_path):
    assert "launcher=slurm_gpu" in get_error_message(
        "train", "-m", *ONE_EPOCH, "trainer=ddp", "seed=0,1", f"hydra.sweep.dir={tmp_path}/s"
    )
    assert not (tmp_path / "s").exists()
