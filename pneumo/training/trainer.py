"""Build a Lightning Trainer from the config's `trainer`, `callbacks` and `debug`."""

import inspect
import logging
import os
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer
from lightning.fabric.plugins.environments import LightningEnvironment, SLURMEnvironment
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.profilers import Profiler, SimpleProfiler
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from pneumo.callbacks.checkpoint import EarlyStopping, LatestAsGood, MovableCheckpoint, ValidateAtMaxSteps
from pneumo.callbacks.cuda_graph import CudaGraphReplay
from pneumo.callbacks.progress import EpochLogger, TransientProgressBar
from pneumo.callbacks.reproducibility import CatchUpPlateau, SeedEachEpoch, ThreadRecord
from pneumo.checkpoints.checkpoint import Checkpoint, load_checkpoint
from pneumo.checkpoints.metadata import ModelMetadata
from pneumo.config.instantiate import instantiate_component, iter_targets
from pneumo.config.keys import format_unknown_key
from pneumo.config.schema import Config
from pneumo.data.samples import select_labeled_rows
from pneumo.modules.base import BaseModule
from pneumo.modules.classification import Classify
from pneumo.modules.optimizers import infer_monitor_mode
from pneumo.training.calibration import calibrate_classifier
from pneumo.training.context import RunState
from pneumo.training.loggers import LogTraining
from pneumo.training.processes import is_srun_task
from pneumo.utils.errors import PneumoError
from pneumo.utils.log import get_progress_handler

log = logging.getLogger(__name__)

FULL_VALIDATION_REASON = "every epoch is validated in full, since its checkpoint is chosen and calibrated on that"
# The only allowed value of each of these Trainer options, and the reason.
FIXED_OPTIONS: dict[str, tuple[Any, str]] = {
    "check_val_every_n_epoch": (1, FULL_VALIDATION_REASON),
    "val_check_interval": (1.0, FULL_VALIDATION_REASON),
    "limit_val_batches": (1.0, FULL_VALIDATION_REASON),
    "fast_dev_run": (False, "use debug=fast"),
    "overfit_batches": (0, "use debug=overfit"),
    "limit_test_batches": (None, "test images do not pass through the Trainer"),
    "limit_predict_batches": (None, "test images do not pass through the Trainer"),
    "logger": (None, "use logger=csv, logger=none or logger._target_"),
    "callbacks": (None, "use +callbacks.extra.NAME._target_"),
    "plugins": (None, "pneumo sets the plugins"),
    "default_root_dir": (None, "use hydra.run.dir"),
    "enable_checkpointing": (True, "a run is scored from its checkpoint"),
    "barebones": (False, "a run is scored from its checkpoint"),
}
# With fewer validation images of the rarest class, AUROC is too noisy to select an epoch.
MIN_RAREST_CLASS_COUNT = 50
STRATEGIES = ("auto", "ddp", "ddp_find_unused_parameters_true", "ddp_find_unused_parameters_false")


def validate_trainer_config(config: Config) -> None:
    """Reject the `trainer` options in `config` that Lightning lacks or that a run cannot support."""
    parameter_names = list(inspect.signature(Trainer).parameters)
    for key, value in (config.trainer.model_extra or {}).items():
        if key not in parameter_names:
            raise PneumoError(format_unknown_key(f"trainer.{key}", [f"trainer.{name}" for name in parameter_names]))
        if key in FIXED_OPTIONS and repr(value) != repr(FIXED_OPTIONS[key][0]):
            raise PneumoError(f"trainer.{key} cannot be {value}: {FIXED_OPTIONS[key][1]}")
        if key == "limit_train_batches" and not value:
            raise PneumoError("trainer.limit_train_batches must be above 0")
    if config.trainer.strategy not in STRATEGIES:
        raise PneumoError(f"trainer.strategy={config.trainer.strategy} is not supported: use trainer=ddp")


def build_trainer(run: RunState, module: BaseModule) -> Trainer:
    """Instantiate the callbacks, the profiler and the Trainer with which `run` fits `module`."""
    config, directory = run.metadata.config, run.directory
    custom_callbacks = [
        instantiate_component(spec.model_dump(), f"callbacks.extra.{name}", Callback)
        for name, spec in config.callbacks.extra.items()
    ]
    profiler, debug_callbacks = _build_debug_tools(config, directory.path)
    callbacks = _build_callbacks(run, [*custom_callbacks, *debug_callbacks])
    options: dict[str, Any] = {
        "num_sanity_val_steps": 0,
        "enable_progress_bar": any(isinstance(callback, ProgressBar) for callback in callbacks),
        "enable_model_summary": False,
        **config.trainer.model_dump(exclude={"min_samples"}),
        "accelerator": run.context.device.type,
        "precision": run.context.precision,
        "callbacks": callbacks,
        "logger": run.loggers or False,
        "default_root_dir": directory.best.parent,  # under SLURM, Lightning looks for checkpoints here
        "plugins": [RunCheckpointIO(run, module), *_choose_cluster_environment(config)],
    }
    if profiler is not None:
        options["profiler"] = profiler
    try:
        trainer = Trainer(**options)
    except (MisconfigurationException, TypeError, ValueError, RuntimeError) as error:
        raise PneumoError(f"trainer: {' '.join(str(error).split())}") from None
    if config.trainer.is_distributed:
        count = trainer.num_devices * trainer.num_nodes
        log.info(f"Training in {count} processes" if count > 1 else "Only one device was found: set trainer.devices=N")
    if options.get("profiler"):
        profile_path = directory.path / "fit-profile.txt" if config.debug.profiler else directory.path
        log.info(f"Writing the profile to {profile_path}")
    return trainer


def _build_callbacks(run: RunState, custom_callbacks: list[Callback]) -> list[Callback]:
    config = run.metadata.config
    monitor = config.callbacks.monitor
    mode = config.callbacks.mode or infer_monitor_mode(monitor)
    callbacks = [
        SeedEachEpoch(config.seed),
        ThreadRecord(config, run.directory),
        EpochLogger(),
        LogTraining(config.report.images),
        ValidateAtMaxSteps(),
        CatchUpPlateau(),
        EarlyStopping(monitor, mode=mode, patience=config.callbacks.patience, check_on_train_epoch_end=True),
        *custom_callbacks,
    ]
    if run.context.device.type == "cuda" and _can_capture_step(config):
        callbacks.insert(0, CudaGraphReplay())
    has_custom_bar = any(isinstance(callback, ProgressBar) for callback in custom_callbacks)
    if not has_custom_bar and (config.trainer.model_extra or {}).get("enable_progress_bar", _is_terminal_output()):
        callbacks.append(TransientProgressBar())
    # Save best before last: an interruption between the two only repeats the epoch.
    return [*callbacks, _build_best_checkpoint(run, monitor, mode), MovableCheckpoint(run.directory.last)]


def _build_debug_tools(config: Config, output_directory: Path) -> tuple[Profiler | None, list[Callback]]:
    """Return the profiler and the callbacks of `debug`, whose `_target_` may be either."""
    location: dict[str, Any] = {"dirpath": str(output_directory), "filename": "profile"}
    profiler = SimpleProfiler(**location) if config.debug.profiler else None
    if not config.debug.target:
        return profiler, []
    tool = instantiate_component(
        {"_target_": config.debug.target, **config.debug.arguments}, "debug", (Profiler, Callback), **location
    )
    if isinstance(tool, Callback):
        return profiler, [tool]
    if profiler is not None:
        raise PneumoError("a run has one profiler: omit debug=profiler or debug._target_")
    return tool, []


def _can_capture_step(config: Config) -> bool:
    """Return whether a CUDA graph can replay the step. Custom code may run different operations at each step."""
    targets = iter_targets(config.model_dump(include={"model", "loss", "task", "callbacks", "debug"}))
    if not all(target.startswith("pneumo.") for _, target in targets):
        return False
    # A custom optimizer may zero the gradients in place, or move the weights from the memory that the graph reads.
    if config.optim.target and not config.optim.target.startswith("torch.optim."):
        return False
    options = config.trainer.model_dump()
    accumulates_gradients = options.get("accumulate_grad_batches", 1) != 1
    return not (config.trainer.is_distributed or accumulates_gradients or options.get("detect_anomaly"))


def _is_terminal_output() -> bool:
    console = getattr(get_progress_handler(), "console", None)
    return console is not None and console.is_terminal


def _build_best_checkpoint(run: RunState, monitor: str, mode: str) -> MovableCheckpoint:
    """On a small validation set, prefer later epochs: an early one often leads by one image, and generalizes worse."""
    options = {"monitor": monitor, "mode": mode, "save_weights_only": True}
    rarest_count = select_labeled_rows(run.data.samples.rows("val")).target.value_counts().min()
    if (
        run.metadata.config.trainer.min_samples
        and (monitor, mode) == ("val/auroc", "max")
        and rarest_count < MIN_RAREST_CLASS_COUNT
    ):
        return LatestAsGood(run.directory.best, tolerance=1 / rarest_count, **options)  # the effect of one image
    return MovableCheckpoint(run.directory.best, **options)


def _choose_cluster_environment(config: Config) -> list[Any]:
    """In a SLURM job without srun, make Lightning start the processes instead of waiting for them."""
    is_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
    if not (config.trainer.is_distributed and SLURMEnvironment.detect()) or is_srun_task() or is_torchrun:
        return []
    if config.trainer.num_nodes > 1:
        raise PneumoError(f"trainer.num_nodes={config.trainer.num_nodes} needs srun, with one task per device")
    return [LightningEnvironment()]


class RunCheckpointIO(CheckpointIO):
    """Adds metadata and calibration to each checkpoint of `module`, so that an interrupted `run` can predict."""

    def __init__(self, run: RunState, module: BaseModule) -> None:
        self.run, self.module = run, module

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        # Before it requeues a SLURM job, Lightning saves in mid-epoch. The job resumes from last.ckpt instead.
        if not Path(path).name.startswith("hpc_ckpt_"):
            self.run.save(Checkpoint(self._calibrate(), checkpoint), Path(path))

    def _calibrate(self) -> ModelMetadata:
        """Calibrate a classifier on the last validation epoch."""
        if not (isinstance(self.module, Classify) and len(self.module.validation)):
            return self.run.metadata
        rows, _, scores = self.module.split_outputs(self.module.validation)
        return calibrate_classifier(self.run.metadata, self.run.data.samples.table.loc[rows], scores)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: Any = None) -> dict[str, Any]:
        return load_checkpoint(Path(path)).contents

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)
