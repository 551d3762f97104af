"""The jobs that a command starts, and its errors, without training."""

import logging
import sys
from collections import Counter

import pytest
import yaml

from pneumo.cli import hydra_app
from pneumo.training.launch import LaunchResult
from support import get_error_message, run_cli, run_process


@pytest.mark.parametrize("has_storage", [False, True])
def test_search_without_a_completed_trial_exits_with_one_line(tmp_path, has_storage):
    storage = f"sqlite:///{tmp_path}/study.db" if has_storage else "null"
    search = ["search=optuna", "hydra.sweeper.n_trials=2", f"hydra.sweeper.storage={storage}"]
    message = get_error_message("train", *search, "data=demo", "data.size=0", f"hydra.sweep.dir={tmp_path}/sweep")
    assert message.startswith("error: all 2 trials failed. The error of the first: data.size must be")
    assert "\n" not in message


@pytest.fixture
def started_jobs(tmp_path, monkeypatch):
    """Record (config, fold index) for each job instead of training. joblib runs the jobs in this process."""
    jobs = []

    def record_job(directory, config, hydra_files, sweep):
        jobs.append((config, None))
        return LaunchResult(directory.path, 0.5)

    monkeypatch.setattr(hydra_app, "launch_run", record_job)
    monkeypatch.setattr(hydra_app, "launch_fold", lambda directory, config, files, fold: jobs.append((config, fold)))
    monkeypatch.setattr(logging.root, "handlers", [])  # Hydra adds one for this test's stdout
    monkeypatch.chdir(tmp_path)
    return jobs


def write_experiment(directory, text):
    (directory / "experiment").mkdir()
    (directory / "experiment/mine.yaml").write_text(f"# @package _global_\n{text}\n")
    return ["--config-dir", directory, "experiment=mine"]


def test_study_starts_ten_jobs_without_the_multirun_flag(started_jobs):
    run_cli("train", "experiment=study", "data=demo")
    assert Counter(config.model.name for config, _ in started_jobs) == {
        **dict.fromkeys(["logistic", "knn", "svm", "forest"], 2),
        **dict.fromkeys(["cnn2", "cnn4"], 1),
    }


def test_experiment_file_can_select_a_search(tmp_path, started_jobs):
    experiment = write_experiment(tmp_path, "defaults:\n  - override /search: optuna")
    run_cli("train", *experiment, "hydra.sweeper.n_trials=3", "optim.weight_decay=0.1", "seed=choice(4,5)")
    assert len({config.optim.lr for config, _ in started_jobs}) == 3
    assert {(config.optim.weight_decay, config.test) for config, _ in started_jobs} == {(0.1, False)}
    assert {config.seed for config, _ in started_jobs} <= {4, 5}


@pytest.mark.parametrize(("overrides", "expected_folds"), [([], [0, 1, 2]), (["seed=0,1"], [None, None])])
def test_experiment_file_can_select_a_launcher(tmp_path, started_jobs, overrides, expected_folds):
    experiment = write_experiment(tmp_path, "defaults:\n  - override /launcher: joblib\nfolds: 3")
    run_cli("train", *experiment, *overrides, "hydra.launcher.n_jobs=1")
    assert [fold for _, fold in started_jobs] == expected_folds


def test_gpu_launcher_inherits_the_requeue_limit(capsys):
    run_cli("train", "launcher=slurm_gpu", "--cfg", "hydra", "-p", "hydra.launcher")
    launcher = yaml.safe_load(capsys.readouterr().out)
    assert launcher["_target_"].endswith("SlurmLauncher")
    assert launcher["gpus_per_node"] == 1
    assert launcher["max_num_timeout"] > 0


@pytest.mark.parametrize(
    ("arguments", "expected_suffix"),
    [
        (["seed=0,1"], "add -m to sweep over them, or write a list as [a,b]"),
        (["--epochs", "2"], "KEY=VALUE, as in trainer.max_epochs=2"),
        (["trainer.max_epoch=2"], "the nearest is trainer.max_epochs"),
        (["trainer.max_steps=2"], "write +trainer.max_steps"),
        (["-m", "seed=0,1", "optimm.lr=1"], "there is no config key optimm.lr; the nearest is optim.lr"),
        (["data=mine"], "choose one of demo, kermany. For your own data, use data.root=DIR"),
        (["--config-name", "-m"], "expected one argument"),
        (["--config-name=absent"], "cannot find the config file absent in conf/ or --config-dir"),
    ],
)
def test_invalid_override_suggests_correction(tmp_path, arguments, expected_suffix):
    assert get_error_message("train", "data=demo", *arguments, f"hydra.run.dir={tmp_path}").endswith(expected_suffix)


def test_automatic_device_count_is_accepted_in_a_sweep(started_jobs):
    run_cli("train", "-m", "data=demo", "trainer.accelerator=cpu", "trainer.devices=auto", "seed=0,1")
    assert [(config.trainer.devices, config.seed) for config, _ in started_jobs] == [("auto", 0), ("auto", 1)]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("--help", "Usage: pneumo"),
        ("train --help", "Train a model"),
        ("train data.sise=64", "there is no config key"),
        ("train data.size=0", "data.size must be"),
        ("train -m folds=2 model=svm loss=focal data.size=0,-1", "data.size must be"),
    ],
)
def test_help_and_config_errors_do_not_import_torch(tmp_path, command, expected):
    result = run_process([sys.executable, "-X", "importtime", "-m", "pneumo", *command.split()], cwd=tmp_path)
    assert expected in result.stdout + result.stderr
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "pneumo.cli.app" in imported
    assert "torch" not in imported
