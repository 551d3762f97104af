"""Sweeps and searches in one process."""

import gc
import json
import shutil
from collections import Counter

import pytest
import yaml
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams.hparams_plugin import HParamsPlugin
from werkzeug.test import Client

from pneumo.models.factory import Model
from support import TINY, disable_plots, get_error_message, read_csv, read_metrics, run_cli, run_sweep

pytestmark = pytest.mark.usefixtures("no_plots")
ONE_EPOCH = (*TINY, "trainer.max_epochs=1")


@pytest.fixture(scope="module")
def sweep_directory(tmp_path_factory):
    """Six jobs, of which the two with data.size=4 fail."""
    directory = tmp_path_factory.mktemp("sweep_directory") / "sweep"
    assert "minimum is 8" in get_error_message(
        "train", "-m", *ONE_EPOCH[:2], *ONE_EPOCH[3:], "data.size=4,16,32", "seed=0,1", f"hydra.sweep.dir={directory}"
    )
    return directory


def test_failed_job_does_not_affect_other_jobs(sweep_directory):
    assert [(sweep_directory / f"{job}/metrics.json").exists() for job in range(6)] == [False] * 2 + [True] * 4


def test_jobs_release_their_models(tmp_path):
    def count_models():
        gc.collect()
        return sum(type(instance) is Model for instance in gc.get_objects())

    before = count_models()
    run_sweep(tmp_path / "sweep", *ONE_EPOCH, "test=false", "seed=0,1")
    assert count_models() <= before


def query_hparams(log_directory, route, request):
    """Return the response of TensorBoard's HParams plugin to the `request` that its dashboard would send."""
    multiplexer = EventMultiplexer().AddRunsFromDirectory(str(log_directory)).Reload()
    plugin = HParamsPlugin(TBContext(data_provider=MultiplexerDataProvider(multiplexer, str(log_directory))))
    return Client(plugin.get_plugin_apps()[route]).post(data=json.dumps(request)).json


def test_tensorboard_names_jobs_by_swept_values(sweep_directory):
    experiment = query_hparams(sweep_directory / "3/data.size=16,seed=1", "/experiment", {})
    assert "verdict/objective" in {info["name"]["tag"] for info in experiment["metricInfos"]}


def test_hparams_starts_with_the_swept_keys_of_all_sweeps(sweep_directory, tmp_path):
    shutil.copytree(sweep_directory, tmp_path / "first")
    with disable_plots():
        run_sweep(tmp_path / "second", *TINY[:3], "data.crop=none", "model=knn", "test=false", "threshold=f1,0.4")
    experiment = query_hparams(tmp_path, "/experiment", {})
    columns = [info["name"] for info in experiment["hparamInfos"]]
    assert columns[:3] == ["(sweep) data.size", "(sweep) seed", "(sweep) threshold"]
    assert {"optim.lr", "features.name"} <= set(columns)  # each is a key of one sweep's runs
    objective = experiment["metricInfos"][0]["name"]
    assert objective["tag"] == "(sweep) objective"

    request = {"sliceSize": 100, "allowedStatuses": ["STATUS_SUCCESS"], "colParams": [{"metric": objective}]}
    rows = query_hparams(tmp_path, "/session_groups", request)["sessionGroups"]
    assert Counter(tuple(map(row["hparams"].get, columns[:3])) for row in rows) == Counter(
        [(16, 0, None), (16, 1, None), (32, 0, None), (32, 1, None), (None, None, "f1"), (None, None, 0.4)]
    )
    for row in rows:
        expected = read_metrics((tmp_path / row["name"]).parent)["objective"]
        assert row["metricValues"][0]["value"] == pytest.approx(expected)


def test_fold_sweep_is_one_configuration(tmp_path):
    directory = run_sweep(tmp_path / "sweep", *TINY[:2], "model=knn", "data.fold=0,1")
    first, second = (set(read_csv(directory / f"{job}/split.csv").query("split == 'val'").patient) for job in "01")
    run_cli("compare", directory, "-o", tmp_path / "out")
    assert not first & second
    assert read_csv(tmp_path / "out/comparison.csv").runs.tolist() == [2]


def test_optuna_maximizes_validation_without_testing(tmp_path):
    directory = tmp_path / "sweep"
    run_cli(
        "train",
        *ONE_EPOCH,
        "search=optuna",
        f"hydra.sweep.dir={directory}",
        "hydra.sweeper.n_trials=3",
        f"hydra.sweeper.storage=sqlite:///{tmp_path}/study.db",
    )
    jobs = [read_metrics(directory / job) for job in "012"]
    best = yaml.safe_load((directory / "optimization_results.yaml").read_text())["best_value"]
    assert best == max(job["val"]["hard_auroc"] for job in jobs)
    assert not any("test" in job for job in jobs)


def test_multirun_flag_may_be_between_overrides(tmp_path, capsys):
    run_cli("train", *TINY, "seed=0,1", "-m", "trainer.max_epochs=1", "test=false", f"hydra.sweep.dir={tmp_path}/s")
    assert len(list(tmp_path.glob("s/*/metrics.json"))) == 2
    assert capsys.readouterr().out.count("Epoch 1/1") == 2
    assert [log.read_text().count("Epoch 1/1") for log in tmp_path.glob("s/*/train.log")] == [1, 1]
