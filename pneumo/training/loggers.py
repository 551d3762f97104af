"""The config's loggers, and the logging of a run's results."""

import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger
from PIL import Image
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from pneumo.checkpoints.run_directory import RunDirectory
from pneumo.config.instantiate import instantiate_component
from pneumo.config.keys import JsonDict, get_set_values
from pneumo.config.schema import Config
from pneumo.evaluation.metrics import list_key_metrics
from pneumo.evaluation.run_predictions import RunPredictions
from pneumo.evaluation.schema import RunMetrics
from pneumo.reporting.page import Report
from pneumo.training.run_lock import Sweep
from pneumo.training.trackers import Wandb
from pneumo.utils.log import SYNTHETIC_WARNING

# In optimizer steps.
LR_LOG_INTERVAL = 10
# HParams sorts its columns by name, and selects the first five. Names with this prefix precede all others.
SWEEP_PREFIX = "(sweep) "


class TensorBoard(TensorBoardLogger):
    """Writes to `save_dir`/`run_name`. Tags sort by name, so the others are named to follow train/ and val/."""

    def __init__(self, save_dir: str, run_name: str = "") -> None:
        # The HParams tab shows only the first record of a run, so omit Lightning's default record.
        super().__init__(save_dir, name=run_name, version="", default_hp_metric=False)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        super().log_metrics({key: value for key, value in metrics.items() if key != "epoch"}, step)

    def log_summary(self, hyperparameters: JsonDict, results: dict[str, float], swept: JsonDict) -> None:
        """Log `hyperparameters` and `results` for the HParams tab, with the `swept` keys as its first columns."""
        self.log_hyperparams(hyperparameters)
        self.log_metrics(results)
        if swept:
            self.log_metrics({f"{SWEEP_PREFIX}objective": results["verdict/objective"]})
        columns = hyperparameters | {SWEEP_PREFIX + key: value for key, value in swept.items()}
        # The first summary lists the columns. TensorBoard would apply one run's list to all, so it is left out.
        _, *session = hparams(self._sanitize_params(columns), results)
        for summary in session:
            self.experiment.file_writer.add_summary(summary)


class Csv(CSVLogger):
    """Lightning's CSVLogger, which writes to `save_dir`/csv."""

    def __init__(self, save_dir: str) -> None:
        super().__init__(save_dir, name="csv")


@contextmanager
def open_loggers(config: Config, directory: RunDirectory, sweep: Sweep | None) -> Iterator[list[Logger]]:
    """Instantiate the loggers of `config` in `directory`, named by the values of `sweep`, and finalize them on exit."""
    defaults = _get_default_arguments(config, directory, sweep)
    loggers, status = [], "failed"
    try:
        for spec in config.logger.get_specs():
            key = next((f"logger.{name}" for name, value in config.logger.arguments.items() if value == spec), "logger")
            loggers.append(logger := instantiate_component(spec, key, Logger, **defaults))
            if not isinstance(logger, TensorBoardLogger):  # which needs them together with the results
                logger.log_hyperparams(_collect_hyperparameters(config, sweep))
        yield loggers
        status = "success"
    finally:
        for logger in loggers:
            logger.finalize(status)
            if isinstance(logger, Wandb):
                logger.finish_run(status)


def _get_default_arguments(config: Config, directory: RunDirectory, sweep: Sweep | None) -> JsonDict:
    """Return the arguments that a logger receives if it declares them, and its config does not set them."""
    swept_name = ",".join(f"{key}={value}" for key, value in sweep.swept.items()) if sweep else ""
    is_fold = config.folds and directory.path.parent.name == "folds"
    run_path = directory.path.parent.parent if is_fold else directory.path
    return {
        "save_dir": str(directory.path),
        "run_name": re.sub(r"[^\w.=,+-]", "_", swept_name)[:120],
        "default_name": (swept_name or run_path.name) + (f" fold {directory.path.name}" if is_fold else ""),
        "default_group": sweep.directory.name if sweep else run_path.name if config.folds else None,
        # Without this, Lightning's MLFlowLogger would use `save_dir` as its store.
        "tracking_uri": os.environ.get("MLFLOW_TRACKING_URI") or "sqlite:///mlflow.db",
    }


def _collect_hyperparameters(config: Config, sweep: Sweep | None) -> JsonDict:
    swept = sweep.swept if sweep else {}
    unswept = {key: value for key, value in get_set_values(config).items() if key not in swept}
    return {**swept, **unswept, "synthetic": config.data.demo is not None}


def _get_tensorboard_writers(loggers: Iterable[Logger]) -> list[SummaryWriter]:
    """Return the SummaryWriter of each TensorBoard logger in `loggers`."""
    return [logger.experiment for logger in loggers if isinstance(logger, TensorBoardLogger)]


def log_results(
    loggers: list[Logger],
    config: Config,
    metrics: RunMetrics[Any],
    predictions: RunPredictions,
    report: Report,
    sweep: Sweep | None,
) -> None:
    """Log the key `metrics` to `loggers`. Only TensorBoard gets `report` and the example images."""
    results = {"verdict/objective": metrics.objective}
    for name, values in metrics.list_evaluated_sets().items():
        for key in list_key_metrics(metrics):
            results[f"verdict/{name.replace('/', '_')}_{key}"] = values.get_value(key)
    hyperparameters = _collect_hyperparameters(config, sweep)
    for logger in loggers:
        if isinstance(logger, TensorBoard):
            logger.log_summary(hyperparameters, results, sweep.swept if sweep else {})
        elif isinstance(logger, TensorBoardLogger):
            logger.log_hyperparams(hyperparameters, results)
        else:
            logger.log_metrics(results, 0)
    for writer in _get_tensorboard_writers(loggers):
        _log_report(writer, report, predictions, hyperparameters["synthetic"])


def _log_report(writer: SummaryWriter, report: Report, predictions: RunPredictions, is_synthetic: bool) -> None:
    """Log the report's plots, example images and summary."""
    for figure in report.figures:
        _log_images(writer, figure.name, [Image.open(io.BytesIO(figure.png))])
    for name in predictions.examples.keys() & {"overlays", "reconstructions"}:
        _log_images(writer, name, [example.image for example in predictions.examples[name]])
    sentences = [report.summary.headline, *report.findings]
    if is_synthetic:
        sentences.insert(0, SYNTHETIC_WARNING)
    writer.add_text("verdict/summary", "\n\n".join(sentences))


def _log_images(writer: SummaryWriter, name: str, images: list[Image.Image]) -> None:
    pixels = np.stack([np.asarray(image.convert("RGB")) for image in images])
    writer.add_images(f"visuals/{name}", pixels, dataformats="NHWC")


class LogTraining(Callback):
    """Logs the learning rate and, with `log_images`, the first augmented batch."""

    def __init__(self, log_images: bool) -> None:
        self.log_images = log_images

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if trainer.global_step % LR_LOG_INTERVAL == 0:
            for logger in trainer.loggers:
                logger.log_metrics({"train/lr": trainer.optimizers[0].param_groups[0]["lr"]}, trainer.global_step)
        if trainer.global_step == 0 and self.log_images:
            for writer in _get_tensorboard_writers(trainer.loggers):
                writer.add_images("visuals/augmented", batch[0][:16].float().cpu(), 0)
