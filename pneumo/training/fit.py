"""The fit stage of a run: a network with Lightning, or a scikit-learn pipeline."""

import gc
import logging
from collections.abc import Callable
from pathlib import Path

import torch
from filelock import FileLock

from pneumo.callbacks.reproducibility import seed_generators
from pneumo.checkpoints.checkpoint import Checkpoint, load_checkpoint
from pneumo.checkpoints.run_directory import RunDirectory
from pneumo.training.context import RunState
from pneumo.training.estimators import fit_pipeline
from pneumo.training.init_weights import select_init_state
from pneumo.training.module import MODULES, build_module, write_model_summary
from pneumo.training.processes import is_main_process
from pneumo.training.run_config import create_autoencoder_config
from pneumo.training.run_lock import lock_run_directory
from pneumo.training.trainer import build_trainer
from pneumo.utils.files import compute_fingerprint

log = logging.getLogger(__name__)


def fit_model(
    run: RunState, resume_checkpoint: Checkpoint | None, train_autoencoder: Callable[..., float]
) -> Checkpoint | None:
    """Train a network or an estimator, or copy the init model's weights if the run only recalibrates.

    Args:
        run: The data, the directory and the context of the model.
        resume_checkpoint: The last checkpoint of an earlier attempt.
        train_autoencoder: `train`, for the nested run of features=autoencoder.

    Returns:
        The best checkpoint, or None in any process but the main one.
    """
    config, init_model = run.metadata.config, run.context.init_model
    if init_model is not None and config.recalibrates:
        state = select_init_state(init_model.checkpoint, run.data.samples)
        run.save(Checkpoint(run.metadata, state), run.directory.best)
    elif config.model.task in MODULES:
        _fit_network(run, resume_checkpoint)
        gc.collect()  # the Trainer's reference cycles hold the optimizer's state
    elif resume_checkpoint is None:
        autoencoder = _get_autoencoder(run, train_autoencoder)
        run.save(fit_pipeline(run.metadata, run.data.samples, autoencoder), run.directory.best)
    if not is_main_process():
        return None
    best = load_checkpoint(run.directory.best)
    if history := best.contents.get("history"):
        log.info(f"Keeping the weights of epoch {len(history)}, the best by {config.callbacks.monitor}")
    return best


def _fit_network(run: RunState, resume_checkpoint: Checkpoint | None) -> None:
    """Train the network of `run` with Lightning, from scratch, from its init model or from `resume_checkpoint`."""
    config, is_resumed = run.metadata.config, resume_checkpoint is not None
    if resume_checkpoint is not None:
        completed_epochs = len(resume_checkpoint.contents["history"])
        log.info(f"Resuming after epoch {completed_epochs}")
        if completed_epochs >= config.trainer.max_epochs or resume_checkpoint.contents["stopped_early"]:
            return

    seed_generators(config.seed)
    module = build_module(config, run.data.samples, run.context.init_model, is_resumed)
    write_model_summary(module, config.data.size, run.directory.model_summary)
    trainer = build_trainer(run, module)
    trainer.fit(module, datamodule=run.data, ckpt_path=run.directory.last if is_resumed else None)

    if len(module.history) < config.trainer.max_epochs:
        log.info(f"Stopped early, after epoch {len(module.history)}")
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        trainer.strategy.barrier()
        torch.distributed.destroy_process_group()


def _get_autoencoder(run: RunState, train: Callable[..., float]) -> Checkpoint | None:
    """For features=autoencoder, load the run that the config names, or else train one, once per sweep."""
    features, sweep = run.metadata.config.features, run.context.sweep
    if features is None or features.name != "autoencoder":
        return None
    if features.run:
        return load_checkpoint(Path(features.run))
    config = create_autoencoder_config(run.metadata.config)
    parent_directory = sweep.directory if sweep else run.directory.path
    name = f"autoencoder-{compute_fingerprint([config.model_dump(), run.metadata.splits])[:8]}"
    directory, seconds_before = RunDirectory(parent_directory / name), run.seconds
    with FileLock(parent_directory / f".{name}.lock"):
        if not directory.is_finished:
            with lock_run_directory(directory):
                train(directory, config, samples=run.data.samples if run.metadata.config.folds else None)
    run.start_time += run.seconds - seconds_before  # the autoencoder's run records that time
    return load_checkpoint(directory.path)
