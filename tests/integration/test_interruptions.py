"""An interrupted run resumes to the same result as an uninterrupted one."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from image_factory import draw_image, save_image
from interruption import run_before_epoch
from pneumo import load
from pneumo.modules.classification import Classify
from support import (
    TINY,
    get_error_message,
    has_same_weights,
    make_train_command,
    read_checkpoint,
    read_metrics,
    run_cli,
    run_process,
    train,
)

pytestmark = pytest.mark.usefixtures("no_plots")
TWELVE_EPOCHS = (*TINY, "trainer.max_epochs=12", "test=false")

# Kills itself while it writes its sixth checkpoint.
KILL_DURING_WRITE = """
import itertools, os, torch
from pneumo.cli.hydra_app import main
save, count = torch.save, itertools.count(1)
def save_or_kill(contents, file):
    if next(count) == 6:
        file.write(b"half a checkpoint")
        file.flush()
        os.kill(os.getpid(), 9)
    save(contents, file)
torch.save = save_or_kill
main()
"""

requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")


@pytest.fixture(scope="module")
def uninterrupted_run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("uninterrupted_run") / "run", *TWELVE_EPOCHS)


def assert_resumes_to(run, uninterrupted_run):
    assert not (run / "metrics.json").exists()
    run_cli("train", f"resume={run}")
    assert all(
        has_same_weights(read_checkpoint(run, name), read_checkpoint(uninterrupted_run, name))
        for name in ("best", "last")
    )
    assert all(
        read_metrics(run)[key] == read_metrics(uninterrupted_run)[key]
        for key in ("history", "best_epoch", "val", "threshold")
    )


@requires_posix
def test_resume_after_kill_during_checkpoint_write_and_move(tmp_path, uninterrupted_run):
    killed = run_process([sys.executable, "-c", KILL_DURING_WRITE, *TWELVE_EPOCHS, f"hydra.run.dir={tmp_path}/run"])
    assert killed.returncode == -9
    assert 0 < load(tmp_path / "run").threshold < 1
    assert_resumes_to((tmp_path / "run").rename(tmp_path / "moved here"), uninterrupted_run)


@requires_posix
def test_resume_after_ctrl_c(tmp_path, uninterrupted_run):
    run, output = tmp_path / "run", {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    default_handler = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731 (background jobs ignore it)
    with subprocess.Popen(
        make_train_command(*TWELVE_EPOCHS, f"hydra.run.dir={run}"), **output, preexec_fn=default_handler
    ) as process:
        while not (run / "checkpoints/last.ckpt").exists() and process.poll() is None:
            time.sleep(0.005)
        process.send_signal(signal.SIGINT)
        text = process.communicate(timeout=120)[0]
    assert process.returncode == 130
    assert f"resume={run}" in text
    assert "Traceback" not in text
    assert "Warning" not in text
    assert_resumes_to(run, uninterrupted_run)


@requires_posix
def test_resume_after_full_disk(tmp_path, uninterrupted_run, monkeypatch):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with monkeypatch.context() as patch:
        run_before_epoch(patch, 3, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1])))
        try:
            message = get_error_message("train", *TWELVE_EPOCHS, f"hydra.run.dir={tmp_path}/run")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot write" in message
    assert len(read_checkpoint(tmp_path / "run", "last")["history"]) == 3
    assert_resumes_to(tmp_path / "run", uninterrupted_run)


def test_resume_keeps_the_early_stopping_count(tmp_path, monkeypatch):
    options = [*TWELVE_EPOCHS, "optim.lr=1e-30", "callbacks.patience=3"]  # the loss never improves
    uninterrupted_run = train(tmp_path / "uninterrupted_run", *options)
    assert len(read_metrics(uninterrupted_run)["history"]) == 4
    with monkeypatch.context() as patch:
        run_before_epoch(patch, 3, lambda: Path("/absent/file").read_text())
        get_error_message("train", *options, f"hydra.run.dir={tmp_path}/run")
    assert_resumes_to(tmp_path / "run", uninterrupted_run)
    (uninterrupted_run / "metrics.json").unlink()  # as if killed while it was being scored
    assert_resumes_to(uninterrupted_run, tmp_path / "run")


def test_nan_loss_keeps_the_last_good_checkpoint(tmp_path, monkeypatch):
    loss = Classify._compute_loss
    run_before_epoch(
        monkeypatch, 2, lambda: monkeypatch.setattr(Classify, "_compute_loss", lambda *a: loss(*a) * torch.nan)
    )
    assert "became nan in epoch 3" in get_error_message("train", *TWELVE_EPOCHS, f"hydra.run.dir={tmp_path}/run")
    last = read_checkpoint(tmp_path / "run", "last")
    assert len(last["history"]) == 2
    assert all(weights.isfinite().all() for weights in last["state_dict"].values())


def test_resume_rejects_changed_data_and_config(tmp_path, synthetic_data):
    data = shutil.copytree(synthetic_data / "images", tmp_path / "data")
    run = train(tmp_path / "run", f"data.root={data}", *TINY[2:], "trainer.max_epochs=1")
    assert "but not optim.lr" in get_error_message("train", f"resume={run}", "optim.lr=1")
    save_image(next(data.glob("train/NORMAL/*")), draw_image(999))
    assert "data has changed" in get_error_message("train", f"resume={run}", "trainer.max_epochs=2")
    assert read_metrics(run)["best_epoch"] == 1
