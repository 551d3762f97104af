"""logger=wandb and logger=mlflow with the real libraries: W&B offline, and MLflow with a local database."""

import json
import os
import struct
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import yaml

from pneumo.checkpoints.run_directory import RunDirectory
from pneumo.cli.hydra_app import load_config
from pneumo.training.loggers import open_loggers
from support import TINY, get_error_message, read_csv, read_metrics, run_cli, run_sweep, train

BOTH_TRACKERS = "logger=[wandb,mlflow]"
FINDINGS = ("Pneumonia", "Effusion")
ONE_EPOCH = (*TINY, "data.crop=none", "trainer.max_epochs=1")
# A .wandb file is a LevelDB log: blocks of fragments, each with a checksum, a length and a type.
BLOCK_SIZE, FRAGMENT_HEADER, LAST_FRAGMENT_TYPES = 32768, struct.Struct("<IHB"), (1, 4)


@pytest.fixture(scope="module", autouse=True)
def working_directory(tmp_path_factory, no_plots, cache_directory):
    directory = tmp_path_factory.mktemp("trackers")
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB_", "MLFLOW_"))}
    variables |= {f"WANDB_{name}_DIR": str(directory / name.lower()) for name in ("CONFIG", "CACHE", "DATA")}
    variables |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    variables |= {"WANDB_X_DISABLE_STATS": "true", "WANDB_X_DISABLE_META": "true"}
    with mock.patch.dict(os.environ, variables, clear=True), pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        yield directory
        import wandb

        wandb.teardown()


def iter_wandb_records(file):
    from wandb.proto.wandb_internal_pb2 import Record

    contents, offset, message = file.read_bytes(), FRAGMENT_HEADER.size, b""
    while offset < len(contents):
        if (remaining := -offset % BLOCK_SIZE) < FRAGMENT_HEADER.size:
            offset += remaining
        _, length, fragment_type = FRAGMENT_HEADER.unpack_from(contents, offset)
        offset += FRAGMENT_HEADER.size + length
        message += contents[offset - length : offset]
        if fragment_type in LAST_FRAGMENT_TYPES:
            yield Record.FromString(message)
            message = b""


def read_wandb_runs(directory):
    """Return what `wandb sync` would upload, for each attempt of the run in `directory`."""
    runs = []
    for file in sorted(directory.glob("wandb/offline-run-*/*.wandb"), key=os.path.getmtime):
        records = list(iter_wandb_records(file))

        def parse_items(items):
            return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

        runs.append(
            SimpleNamespace(
                info=next(record.run for record in records if record.HasField("run")),
                config=parse_items(item for record in records for item in record.config.update),
                metrics=parse_items(item for record in records for item in record.history.item),
                exit_code=next(record.exit.exit_code for record in records if record.HasField("exit")),
                record_types={record.WhichOneof("record_type") for record in records},
                files={entry.path for record in records for entry in record.files.files},
            )
        )
    return runs


def create_mlflow_client():
    from mlflow import MlflowClient

    return MlflowClient(f"sqlite:///{os.getcwd()}/mlflow.db")  # noqa: PTH109


def read_mlflow_runs(experiment_name):
    client = create_mlflow_client()
    runs = client.search_runs([client.get_experiment_by_name(experiment_name).experiment_id])
    assert len({run.info.run_name for run in runs}) == len(runs)
    return {run.info.run_name: run for run in runs}


@pytest.fixture(scope="module")
def resumed_run(working_directory, synthetic_data):
    """A multi-label model: one epoch, and then a second one through `resume`."""
    table = read_csv(synthetic_data / "lungs.csv")
    table["path"] = [str(synthetic_data / path) for path in table.path]
    table = table.assign(Pneumonia=(table.label != "NORMAL").astype(int), Effusion=table.index % 2)
    table[["path", "patient", "split", *FINDINGS]].to_csv(working_directory / "findings.csv", index=False)
    data = [f"data.root={working_directory}/findings.csv", f"data.findings=[{','.join(FINDINGS)}]"]
    tags = ["logger.wandb.tags=[baseline,2]", "+logger.mlflow.tags.stage=baseline"]
    run = train(working_directory / "single", *data, *ONE_EPOCH[2:], BOTH_TRACKERS, *tags)
    run_cli("train", f"resume={run}", "trainer.max_epochs=2")
    return run


def test_wandb_receives_both_attempts_under_one_id(resumed_run):
    first, second = read_wandb_runs(resumed_run)
    metrics = read_metrics(resumed_run)
    assert first.info.run_id == second.info.run_id
    assert (second.info.project, second.info.display_name, second.info.tags) == ("pneumo", "single", ["baseline", "2"])
    assert [(run.config["trainer.max_epochs"], run.exit_code) for run in (first, second)] == [(1, 0), (2, 0)]
    losses = [epoch["val/loss"] for epoch in metrics["history"]]
    assert [run.metrics["val/loss"] for run in (first, second)] == pytest.approx(losses)
    assert second.metrics["verdict/test_auroc"] == pytest.approx(metrics["test"]["auroc"])


def test_mlflow_continues_one_run(resumed_run):
    (run,), metrics = read_mlflow_runs("pneumo").values(), read_metrics(resumed_run)
    assert (run.info.run_name, run.info.status, run.data.tags["stage"]) == ("single", "FINISHED", "baseline")
    assert (run.data.params["trainer.max_epochs"], run.data.tags["resume.trainer.max_epochs"]) == ("1", "2")
    losses = create_mlflow_client().get_metric_history(run.info.run_id, "val/loss")
    assert [loss.step for loss in losses] == [1, 2]
    assert [loss.value for loss in losses] == pytest.approx([epoch["val/loss"] for epoch in metrics["history"]])
    assert run.data.metrics["verdict/test_auroc"] == pytest.approx(metrics["test"]["auroc"])


def test_trackers_receive_the_auroc_of_each_finding(resumed_run):
    findings, (mlflow_run,) = read_metrics(resumed_run)["test"]["findings"], read_mlflow_runs("pneumo").values()
    expected = [findings[name]["auroc"] for name in FINDINGS]
    for logged in (read_wandb_runs(resumed_run)[-1].metrics, mlflow_run.data.metrics):
        assert [logged[f"verdict/test_{name}_auroc"] for name in FINDINGS] == pytest.approx(expected)


def test_trackers_receive_no_image_checkpoint_or_console_output(resumed_run):
    for run in read_wandb_runs(resumed_run):
        assert run.config["report.images"]
        assert all(isinstance(value, int | float) for value in run.metrics.values())
        assert run.files <= {"requirements.txt"}
        assert not run.record_types & {"artifact", "output", "output_raw", "tbrecord"}
    (run,) = read_mlflow_runs("pneumo").values()
    assert create_mlflow_client().list_artifacts(run.info.run_id) == []


def test_each_job_and_fold_of_a_sweep_is_a_run(working_directory):
    options = ["test=false", "folds=2", "seed=0,1", "logger.mlflow.experiment_name=folds"]
    sweep = run_sweep(working_directory / "sweep", *ONE_EPOCH, BOTH_TRACKERS, *options)
    mlflow_runs, wandb_ids = read_mlflow_runs("folds"), set()
    for seed in (0, 1):
        for subdirectory, suffix in {".": "", "folds/0": " fold 0", "folds/1": " fold 1"}.items():
            name = f"seed={seed}{suffix}"
            (wandb_run,), mlflow_run = read_wandb_runs(sweep / str(seed) / subdirectory), mlflow_runs[name]
            wandb_ids.add(wandb_run.info.run_id)
            assert (wandb_run.info.display_name, wandb_run.info.run_group) == (name, "sweep")
            assert (mlflow_run.info.status, mlflow_run.data.tags["group"]) == ("FINISHED", "sweep")
            assert wandb_run.config["seed"] == int(mlflow_run.data.params["seed"]) == seed
            key = "val/loss" if suffix else "verdict/objective"
            assert wandb_run.metrics[key] == pytest.approx(mlflow_run.data.metrics[key])
    assert len(wandb_ids) == len(mlflow_runs) == 6


def test_nested_wandb_runs_stay_separate(tmp_path):
    """features=autoencoder trains a run inside another."""
    config = load_config("data=demo", "logger=wandb")
    with open_loggers(config, RunDirectory(tmp_path), None) as (outer,):
        with open_loggers(config, RunDirectory(tmp_path / "inner"), None) as (inner,):
            inner.log_metrics({"score": 1})
        outer.log_metrics({"score": 2})
    assert [read_wandb_runs(path)[0].metrics["score"] for path in (tmp_path / "inner", tmp_path)] == [1, 2]


@pytest.mark.filterwarnings("ignore:MLFlow only allows")
def test_failed_run_is_marked_and_keeps_non_ascii_names_apart(tmp_path):
    config = load_config("data=demo", BOTH_TRACKERS, "logger.mlflow.experiment_name=failed", "data.labels.a (b)=NORMAL")
    with pytest.raises(ZeroDivisionError), open_loggers(config, RunDirectory(tmp_path), None) as loggers:
        loggers[1].log_metrics({"auroc_Москва": 0.25, "auroc_Казань": 0.75})
        raise ZeroDivisionError
    (run,) = read_mlflow_runs("failed").values()
    assert (run.info.status, sorted(run.data.metrics.values())) == ("FAILED", [0.25, 0.75])
    assert [run.exit_code for run in read_wandb_runs(tmp_path)] == [1]


def test_lightning_mlflow_logger_does_not_use_the_run_directory_as_its_store(tmp_path):
    (tmp_path / ".hydra").mkdir()
    config = load_config("data=demo", "logger=none", "logger._target_=lightning.pytorch.loggers.MLFlowLogger")
    with open_loggers(config, RunDirectory(tmp_path), None) as (logger,):
        logger.log_metrics({"score": 0.5})
    assert [run.data.metrics for run in read_mlflow_runs("lightning_logs").values()] == [{"score": 0.5}]


@pytest.mark.parametrize(("tracker", "key"), [("mlflow", "tracking_uri"), ("wandb", "entity")])
def test_stored_config_cannot_select_the_destination(resumed_run, tmp_path, tracker, key):
    config = yaml.safe_load((resumed_run / ".hydra/config.yaml").read_text())
    config["logger"] = {tracker: {**config["logger"][tracker], key: "elsewhere"}}
    (tmp_path / "stored/.hydra").mkdir(parents=True)
    (tmp_path / "stored/.hydra/config.yaml").write_text(yaml.safe_dump(config))
    message = get_error_message("train", f"resume={tmp_path}/stored")
    assert message.endswith(f"logger.{tracker}.{key}; set the environment variable {tracker.upper()}_{key.upper()}")


@pytest.mark.parametrize("tracker", ["wandb", "mlflow"])
def test_missing_library_names_its_extra(tmp_path, tracker):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, tracker, None)
        message = get_error_message("train", *ONE_EPOCH, f"logger={tracker}", f"hydra.run.dir={tmp_path}")
    assert message == f'error: {tracker} is not installed: run pip install -e ".[{tracker}]" in the pneumo checkout'
