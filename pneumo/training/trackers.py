"""Loggers for experiment trackers: Weights & Biases and MLflow.

They send the config and the metrics, and never an image or a checkpoint. The server and the account come from the
environment only, because `resume` and `rerun` instantiate these classes from a stored config of unknown origin.
"""

import os
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from anyascii import anyascii
from filelock import FileLock
from lightning.pytorch.loggers import MLFlowLogger, WandbLogger
from lightning.pytorch.utilities import rank_zero_only
from pydantic import validate_call

from pneumo.checkpoints.run_directory import RunDirectory
from pneumo.config.schema import Name
from pneumo.training.processes import is_main_process
from pneumo.utils.errors import PneumoError, require_extra
from pneumo.utils.files import compute_fingerprint, get_cache_directory, write_text

# MLflow generates its own run IDs, so a resumed run is found by this tag.
MLFLOW_ID_TAG = "pneumo.id"


class Wandb(WandbLogger):
    """One W&B run for each run directory. conf/logger/wandb.yaml documents the arguments."""

    @validate_call
    def __init__(
        self,
        save_dir: str,
        default_name: str,
        default_group: str | None,
        project: Name = "pneumo",
        name: Name | None = None,
        group: Name | None = None,
        tags: list[Name] | None = None,
        notes: Name | None = None,
        job_type: Name | None = None,
        offline: bool = False,
    ) -> None:
        require_extra("wandb", "wandb")
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        super().__init__(name=name or default_name, save_dir=save_dir, project=project)
        if not is_main_process():
            return
        with _convert_tracker_errors("wandb", wandb.Error):
            self._experiment = wandb.init(
                dir=save_dir,
                id=_get_tracking_id(save_dir, "wandb"),
                project=project,
                name=name or default_name,
                group=group or default_group,
                tags=tags or None,
                notes=notes,
                job_type=job_type,
                mode="offline" if offline else None,
                resume="allow",
                reinit="create_new",  # Lightning would reuse an active run, such as that of the caller
                settings={"console": "off", "quiet": True},  # the console output may name patients' files
            )
        self.experiment.define_metric("*", step_metric="trainer/global_step")

    @rank_zero_only
    def finish_run(self, status: str) -> None:
        """End the run with `status`. `finalize` cannot, because the Trainer calls it before the results are logged."""
        self.experiment.finish(exit_code=int(status != "success"))


class Mlflow(MLFlowLogger):
    """One MLflow run for each run directory. conf/logger/mlflow.yaml documents the arguments."""

    @validate_call
    def __init__(
        self,
        save_dir: str,
        default_name: str,
        default_group: str | None,
        experiment_name: Name = "pneumo",
        run_name: Name | None = None,
        tags: dict[str, Any] | None = None,
    ) -> None:
        require_extra("mlflow", "mlflow")
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        tracking_id = _get_tracking_id(save_dir, "mlflow")
        tags = {**({"group": default_group} if default_group else {}), **(tags or {}), MLFLOW_ID_TAG: tracking_id}
        get_cache_directory().mkdir(parents=True, exist_ok=True)
        # Parallel jobs would each create the database's tables and the experiment.
        with FileLock(get_cache_directory() / "mlflow.lock"), _convert_tracker_errors("mlflow", mlflow.MlflowException):
            tracking_uri = mlflow.get_tracking_uri()
            client = mlflow.MlflowClient(tracking_uri)
            experiment = client.get_experiment_by_name(experiment_name)
            query = f"tags.`{MLFLOW_ID_TAG}` = '{tracking_id}'"
            runs = client.search_runs([experiment.experiment_id], query) if experiment else []
            run_id = runs[0].info.run_id if runs else None
            text_tags = {key: str(value) for key, value in tags.items()}
            super().__init__(experiment_name, run_name or default_name, tracking_uri, text_tags, run_id=run_id)
            self.experiment.update_run(self.run_id, status="RUNNING")

    @rank_zero_only
    def log_hyperparams(self, params: Any) -> None:
        """Log `params`. MLflow's parameters are immutable, so a value that `resume` has changed becomes a tag."""
        values = {re.sub(r"[^\w.-]", "_", key): str(value)[:250] for key, value in params.items()}  # Lightning's limit
        logged_values = self.experiment.get_run(self.run_id).data.params
        for key in values.keys() & logged_values.keys():
            if values[key] != logged_values[key]:
                self.experiment.set_tag(self.run_id, f"resume.{key}", values[key])
        super().log_hyperparams({key: value for key, value in values.items() if key not in logged_values})

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        # Lightning deletes non-ASCII characters, which would merge the metrics of different sites or findings.
        super().log_metrics({anyascii(key): value for key, value in metrics.items()}, step)


def _get_tracking_id(save_dir: str, tracker: str) -> str:
    """Return the ID under which `tracker` knows the run in `save_dir`. A resumed run keeps its ID."""
    directory = RunDirectory(Path(save_dir))
    file = directory.hydra_directory / f"{tracker}_id"
    if not is_main_process():
        return ""
    if not (directory.is_started and file.is_file()):
        write_text(file, secrets.token_hex(8))
    return compute_fingerprint(file.read_bytes().hex())  # a stored file may hold any text


@contextmanager
def _convert_tracker_errors(tracker: str, error_type: type[Exception]) -> Iterator[None]:
    try:
        yield
    except error_type as error:
        raise PneumoError(f"logger={tracker} cannot start: {' '.join(str(error).split())}") from None
