"""What a run logs and writes before and after its training."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from pneumo.checkpoints.checkpoint import Checkpoint, load_checkpoint
from pneumo.checkpoints.metadata import ModelMetadata
from pneumo.checkpoints.migrations import FORMAT
from pneumo.checkpoints.run_directory import RunDirectory
from pneumo.checkpoints.run_ids import RunIds, get_compared_values, get_masks_name, hash_test_files
from pneumo.config.schema import Config
from pneumo.data.samples import Samples
from pneumo.data.splits import NO_FOLD, OUT_OF_FOLD, SPLITS
from pneumo.data.stored_split import write_split
from pneumo.evaluation.internal_metrics import attach_internal_metrics
from pneumo.evaluation.predict import describe_evaluation
from pneumo.evaluation.run_predictions import RunInfo, RunPredictions
from pneumo.evaluation.schema import RunMetrics
from pneumo.inference.predictor import Predictor
from pneumo.reporting.page import Report
from pneumo.reporting.run_report import write_results
from pneumo.training.context import RunState
from pneumo.training.loggers import log_results
from pneumo.training.processes import is_main_process
from pneumo.training.run_config import restore_default_epochs
from pneumo.utils.errors import PneumoError, format_list
from pneumo.utils.files import compute_fingerprint

log = logging.getLogger(__name__)


def log_split(samples: Samples, metadata: ModelMetadata) -> None:
    """Log the size of each split of `samples`, and their classes or findings."""
    counts = ", ".join(f"{len(samples.rows(split))} {split}" for split in SPLITS if not samples.rows(split).empty)
    log.info(f"{counts} images (SYNTHETIC)" if metadata.synthetic else f"{counts} images")
    if samples.findings:
        log.info(f"Findings: {', '.join(samples.findings)}")
    elif len(samples.classes) > 2:
        log.info(f"Classes: {format_list(samples.classes)}")


def save_inputs(directory: RunDirectory, config: Config, samples: Samples) -> None:
    """Write the config and the split, and mark the run as unfinished."""
    if is_main_process():
        directory.write_config(config)
        directory.metrics.unlink(missing_ok=True)
        write_split(directory, samples)


def describe_run(directory: RunDirectory, model: Predictor, samples: Samples, warnings: Sequence[str]) -> RunInfo:
    """Describe a trained `model` and its data. `warnings` are added to those of `samples`."""
    config, contents, cohort = model.config, model.checkpoint.contents, samples.table
    if "fold" in cohort:
        cohort = cohort.assign(split=cohort.split.where(cohort.fold == NO_FOLD, OUT_OF_FOLD))
    unused_rows = pd.RangeIndex(len(samples.pixels)).difference(cohort.index)
    reasons = samples.excluded.reason.reindex(unused_rows, fill_value="it is not in the subsample of this run")
    has_history = "history" in contents
    title = f"{config.model.name} on {config.features.name} features" if config.features else config.model.name
    if config.init:
        title += ", recalibrated" if config.recalibrates else ", fine-tuned"
    return replace(
        describe_evaluation(model.metadata, samples, cohort, reasons),
        title=title,
        warnings=(*samples.warnings, *warnings),
        config=config,
        environment=model.metadata.environment,
        history=load_checkpoint(directory.last).contents["history"] if has_history else [],
        best_epoch=len(contents["history"]) if has_history else None,
        search=contents.get("search", {}),
        held_out_site=config.data.test_site,
    )


def save_results(
    run: RunState, model: Predictor, metrics: RunMetrics[Any], predictions: RunPredictions, report: Report
) -> None:
    """Write the calibrated checkpoint, the loggers' results and the run's files, which marks it as finished."""
    metadata = attach_internal_metrics(model.metadata, metrics, predictions)
    checkpoint = Checkpoint(metadata, model.checkpoint.contents)
    run.save(checkpoint, run.directory.best)
    if "history" not in checkpoint.contents and not metadata.config.folds:  # it was not trained in epochs
        run.save(checkpoint, run.directory.last)
    log_results(run.loggers, metadata.config, metrics, predictions, report, run.context.sweep)
    ids = _compute_run_ids(metadata, run.data.samples, run.directory)
    write_results(run.directory, metrics.replace(ids=ids, seconds=round(run.seconds, 1)), predictions, report)
    log.info(f"Run: {run.directory.path}")


def _compute_run_ids(metadata: ModelMetadata, samples: Samples, directory: RunDirectory) -> RunIds:
    config = metadata.config
    data_id = compute_fingerprint([samples.fingerprint, get_masks_name(config)])
    values = get_compared_values(restore_default_epochs(config))
    configuration_id = compute_fingerprint([FORMAT, values, metadata.preprocessing.compute_key(), data_id])
    if config.data.split_from and config.model.task != "segment":  # other masks are another task
        # It takes that run's data IDs, even with corrected labels, so that `compare` pairs the two.
        with suppress(OSError, PneumoError):  # that run may be unfinished, or deleted when this one resumes
            source_ids = RunIds(**RunDirectory(Path(config.data.split_from)).read_metrics()["ids"])
            return replace(source_ids, format=FORMAT, recipe=configuration_id)
    return RunIds(FORMAT, data_id, hash_test_files(directory.read_split(), config), configuration_id)
