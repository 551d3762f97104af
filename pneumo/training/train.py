"""One run from start to end: split → fit → calibrate → predict → compute metrics → render the report."""

import logging

from pneumo.checkpoints.checkpoint import load_checkpoint
from pneumo.checkpoints.run_directory import RunDirectory
from pneumo.config.schema import Config
from pneumo.data.samples import Samples
from pneumo.evaluation.metrics import compute_metrics
from pneumo.evaluation.predict import predict_splits
from pneumo.reporting.run_report import render_report
from pneumo.training.calibration import calibrate_model, keep_previous_threshold
from pneumo.training.context import RunState, create_context
from pneumo.training.dataset import build_datamodule
from pneumo.training.fit import fit_model
from pneumo.training.loggers import open_loggers
from pneumo.training.metadata import build_metadata
from pneumo.training.ood_detector import make_perturbed_images
from pneumo.training.reproducibility import load_original_checkpoint
from pneumo.training.results import describe_run, log_split, save_inputs, save_results
from pneumo.training.run_config import extend_epochs
from pneumo.training.run_lock import Sweep
from pneumo.training.trainer import validate_trainer_config

log = logging.getLogger(__name__)


def train(directory: RunDirectory, config: Config, sweep: Sweep | None = None, samples: Samples | None = None) -> float:
    """Start or resume the run in `directory`.

    Args:
        directory: The run directory, which the caller has locked.
        config: The run's validated config.
        sweep: The sweep of which this run is a job.
        samples: Data that is loaded and split already, for the autoencoder of one fold.

    Returns:
        The validation objective, which a sweeper maximizes.
    """
    validate_trainer_config(config)
    context = create_context(directory, config, sweep)
    resume_checkpoint = load_checkpoint(directory.last) if directory.last.exists() else None
    start_time = context.start_time - (resume_checkpoint.contents["seconds"] if resume_checkpoint else 0)
    previous_best = load_checkpoint(directory.best) if directory.best.exists() else None
    # A resumed or repeated run keeps its preprocessing and its split.
    reference = resume_checkpoint or (load_original_checkpoint(directory, config) if samples is None else None)

    datamodule = build_datamodule(config, directory, context.init_model, reference, samples)
    samples = datamodule.samples
    config = extend_epochs(config, len(samples.rows("train")))
    metadata = build_metadata(config, samples, context.environment, context.init_model, reference)
    log_split(samples, metadata)
    for warning in samples.warnings:
        log.warning(warning)
    save_inputs(directory, config, samples)

    with open_loggers(config, directory, sweep) as loggers:
        run = RunState(context, directory, metadata, datamodule, loggers, start_time)
        checkpoint = fit_model(run, resume_checkpoint, train_autoencoder=train)
        if checkpoint is None:  # only the main process evaluates, so that each image counts once
            return 0.0

        perturbed = make_perturbed_images(config, [samples])
        model, val_outputs = calibrate_model(metadata, checkpoint, samples, perturbed, context.device)
        model, warnings = keep_previous_threshold(model, previous_best)

        # The test images are scored only now, when nothing is left to fit.
        has_test = config.test and not samples.rows("test").empty
        splits = {split: samples.rows(split) for split in (["val", "test"] if has_test else ["val"])}
        predictions = predict_splits(
            model,
            samples,
            splits,
            describe_run(directory, model, samples, warnings),
            outputs={"val": val_outputs},
            draw_examples=config.report.images,
            lung_model=context.lung_model,
            init_model=context.init_model,
        )
        metrics = compute_metrics(predictions)
        report = render_report(metrics, predictions)
        save_results(run, model, metrics, predictions, report)
    return metrics.objective
