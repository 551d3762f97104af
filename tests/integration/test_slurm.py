"""Ranks and requeues in a SLURM job, with mock commands."""

import os
import shutil
import signal
import time
from pathlib import Path

import pytest

from interruption import run_before_epoch
from support import (
    TINY,
    get_error_message,
    has_same_weights,
    make_train_command,
    read_checkpoint,
    read_csv,
    read_metrics,
    run_cli,
    run_process,
    train,
)

ONE_EPOCH = (*TINY, "trainer.max_epochs=1", "test=false")


TWELVE_EPOCHS = (*TINY, "trainer.max_epochs=12", "test=false")

requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")


@pytest.fixture(scope="module")
def uninterrupted_run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("uninterrupted_run") / "run", *TWELVE_EPOCHS)


@pytest.fixture
def slurm(monkeypatch, tmp_path):
    """The environment of sbatch, and a mock scontrol that records its arguments."""
    for name, value in {
        "JOB_ID": "77",
        "NTASKS": "1",
        "JOB_NAME": "x",
        "PROCID": "0",
        "LOCALID": "0",
        "NODEID": "0",
    }.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    (tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" > {tmp_path}/requests\n')
    (tmp_path / "scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)


@requires_posix
def test_requeued_job_resumes_without_hpc_checkpoints(tmp_path, uninterrupted_run, slurm, monkeypatch):
    def simulate_preemption():
        os.kill(os.getpid(), signal.SIGUSR1)
        time.sleep(0.1)
        raise OSError("out of time")

    shutil.copy(uninterrupted_run / "checkpoints/last.ckpt", tmp_path / "hpc_ckpt_1.ckpt")
    with monkeypatch.context() as patch:
        run_before_epoch(patch, 3, simulate_preemption)
        assert "out of time" in get_error_message("train", *TWELVE_EPOCHS)
    assert (tmp_path / "requests").read_text() == "requeue 77\n"
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    run_cli("train", *TWELVE_EPOCHS)
    (run,) = (tmp_path / "outputs").iterdir()
    assert "Resuming after epoch 3" in (run / "train.log").read_text()
    assert has_same_weights(read_checkpoint(run, "last"), read_checkpoint(uninterrupted_run, "last"))
    assert [file.name for file in tmp_path.rglob("hpc_ckpt*")] == ["hpc_ckpt_1.ckpt"]


@requires_posix
def test_requeued_srun_tasks_resume_separate_runs(tmp_path, slurm, monkeypatch):
    command = ["train", *TINY, "trainer.max_epochs=2", "test=false"]
    monkeypatch.setenv("SLURM_NTASKS", "2")
    monkeypatch.setenv("SLURM_STEP_ID", "0")
    with monkeypatch.context() as patch:
        run_before_epoch(patch, 1, lambda: Path("/absent/file").read_text())
        for task_index in "01":
            patch.setenv("SLURM_PROCID", task_index)
            get_error_message(*command)
    runs = sorted((tmp_path / "outputs").iterdir())
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    monkeypatch.setenv("SLURM_PROCID", "1")
    run_cli(*command)
    assert sorted((tmp_path / "outputs").iterdir()) == runs
    assert [(run / "metrics.json").exists() for run in runs] == [False, True]


def test_single_device_run_is_rank_zero_in_any_slurm_task(tmp_path):
    task = {"JOB_ID": "7", "JOB_NAME": "x", "STEP_ID": "0", "NTASKS": "4", "PROCID": "1", "LOCALID": "1", "NODEID": "0"}
    environment = os.environ | {f"SLURM_{name}": value for name, value in task.items()}
    result = run_process(make_train_command(*ONE_EPOCH, "logger=csv", f"hydra.run.dir={tmp_path}"), env=environment)
    assert result.returncode == 0, result.stderr
    assert read_metrics(tmp_path)["best_epoch"] == 1
    assert "val/loss" in (tmp_path / "csv/version_0/metrics.csv").read_text()  # Lightning logs only on rank 0


@requires_posix
def test_ddp_in_a_slurm_job_without_srun_starts_processes(tmp_path, slurm):
    options = ["trainer=ddp", "trainer.accelerator=cpu", "trainer.devices=2", "trainer.max_epochs=1", "test=false"]
    result = run_process(
        make_train_command(*TINY, *options, "hydra.run.dir=run"), env={**os.environ, "OMP_NUM_THREADS": "1"}
    )
    assert result.returncode == 0, result.stderr
    train_count = (read_csv(tmp_path / "run/split.csv").split == "train").sum()
    assert read_checkpoint(tmp_path / "run", "last")["global_step"] == train_count // (2 * 8)


pytestmark = pytest.mark.usefixtures("no_plots")

# Sends submitit's timeout signal once, before the second epoch.
TIMEOUT_CALLBACK = """
import os, signal
from pathlib import Path
from lightning import Callback

class Timeout(Callback):
    def on_train_epoch_start(self, trainer, task):
        if trainer.current_epoch == 1 and not Path("signalled").exists():
            Path("signalled").touch()
            os.kill(os.getpid(), signal.SIGUSR2)
"""

# sbatch runs the script in the background, and once more if scontrol was called.
SLURM_COMMANDS = {
    "sbatch": """
        cp "$1" job.sh
        (bash job.sh; [ -f requests ] && SLURM_RESTART_COUNT=1 bash job.sh; touch ended) >job.log 2>&1 </dev/null &
        echo "Submitted batch job 77"
    """,
    "srun": 'while [ "$1" != --error ]; do shift; done; shift 2; exec "$@"',
    "sacct": 'echo "JobID|State|NodeList"; [ -f ended ] && echo "77|COMPLETED|node" || echo "77|RUNNING|node"',
}


@requires_posix
@pytest.mark.parametrize("launcher", ["slurm", "submitit_local"])
def test_launcher_requeues_and_resumes_after_a_timeout(tmp_path, slurm, monkeypatch, launcher):
    (tmp_path / "timeout.py").write_text(TIMEOUT_CALLBACK)
    for name, script in SLURM_COMMANDS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    if launcher == "submitit_local":
        for name in [name for name in os.environ if name.startswith("SLURM_")]:
            monkeypatch.delenv(name)
    # submitit treats the signal as a timeout, and not a preemption, within 10 minutes of the limit.
    launcher_overrides = [f"launcher={launcher}", "hydra.launcher.timeout_min=9", "hydra.sweep.dir=sweep"]
    callback = "+callbacks.extra.timeout._target_=timeout.Timeout"
    run_cli("train", *TINY, "trainer.max_epochs=2", "test=false", callback, *launcher_overrides)
    assert "Resuming after epoch 1" in (tmp_path / "sweep/0/train.log").read_text()
    assert len(read_metrics(tmp_path / "sweep/0")["history"]) == 2
    if launcher == "slurm":
        assert (tmp_path / "requests").read_text() == "requeue 77\n"
        assert "#SBATCH --requeue\n" in (tmp_path / "job.sh").read_text()
