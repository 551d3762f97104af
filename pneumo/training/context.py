"""What the stages of a run share: its hardware, the models that it builds on, and the state of each fit."""

import logging
import platform
import time
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import torch
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from pneumo.checkpoints.checkpoint import Checkpoint
from pneumo.checkpoints.metadata import ModelMetadata
from pneumo.checkpoints.run_directory import RunDirectory
from pneumo.config.schema import Config, TrainerConfig
from pneumo.data.datamodule import XrayDataModule
from pneumo.inference.loading import load_lung_predictor, load_predictor
from pneumo.inference.pixelwise import Segmenter
from pneumo.inference.predictor import Predictor
from pneumo.inference.reference_outputs import add_reference_outputs
from pneumo.training.processes import is_main_process
from pneumo.training.run_lock import Sweep
from pneumo.utils import VERSION
from pneumo.utils.errors import PneumoError
from pneumo.utils.hardware import choose_device, choose_precision
from pneumo.utils.memory import enable_memory_reuse
from pneumo.utils.threads import get_thread_limiter

log = logging.getLogger(__name__)

LIBRARIES = ("torch", "lightning", "hydra-core", "timm", "scikit-learn")
# A GPU that supports one of these supports those before it.
PRECISIONS = ("32-true", "16-mixed", "bf16-mixed")


@dataclass(frozen=True)
class RunContext:
    """The values that are the same for all folds of a run."""

    start_time: float  # of time.monotonic
    device: torch.device
    precision: str
    environment: str  # versions and hardware, as text
    init_model: Predictor | None  # of init=RUN
    lung_model: Segmenter | None  # of lungs=RUN
    sweep: Sweep | None


@dataclass
class RunState:
    """One model's training: of a run, or of one of its folds."""

    context: RunContext
    directory: RunDirectory
    metadata: ModelMetadata
    data: XrayDataModule
    loggers: list[Logger]
    start_time: float  # of time.monotonic, moved back by the duration of earlier attempts

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.start_time

    def save(self, checkpoint: Checkpoint, path: Path) -> None:
        """Write `checkpoint` with the elapsed time, on the main process only."""
        if is_main_process():
            timed = Checkpoint(checkpoint.metadata, {**checkpoint.contents, "seconds": self.seconds})
            add_reference_outputs(timed).save(path)


def create_context(directory: RunDirectory, config: Config, sweep: Sweep | None) -> RunContext:
    """Choose the hardware, and load the models that `config` names."""
    start_time = time.monotonic()
    enable_memory_reuse()
    device, precision = choose_hardware(config.trainer)
    if config.model.task == "classical":  # scikit-learn has no mixed precision
        precision = "32-true"
    environment = _describe_environment(device, precision)
    log.debug(environment)
    log.info(f"{config.model.name} on {device.type} ({precision}) → {directory.path}")
    init_model = load_predictor(Path(config.init), str(device), config.trust) if config.init else None
    lung_model = load_lung_predictor(Path(config.lungs), str(device), config.trust) if config.lungs else None
    return RunContext(start_time, device, precision, environment, init_model, lung_model, sweep)


def choose_hardware(config: TrainerConfig) -> tuple[torch.device, str]:
    """Return the evaluation device of `config`, and a precision that all of its devices support."""
    first_gpu = config.devices[0] if isinstance(config.devices, list) and config.devices else 0
    device = choose_device(config.accelerator, gpu=first_gpu)
    devices = [device]
    if device.type == "cuda":
        count = torch.cuda.device_count()
        try:
            indices = CUDAAccelerator.parse_devices(count if config.devices == "auto" else config.devices)
        except (MisconfigurationException, TypeError, ValueError):
            indices = None
        if not indices:
            raise PneumoError(f"trainer.devices={config.devices} does not match the {count} GPUs that PyTorch finds")
        devices = [choose_device("cuda", index) for index in indices]
    if config.precision != "auto":
        return devices[0], str(config.precision)
    return devices[0], min(map(choose_precision, devices), key=PRECISIONS.index)


def _describe_environment(device: torch.device, precision: str) -> str:
    versions = ", ".join(f"{name} {version(name)}" for name in LIBRARIES)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else get_thread_limiter()
    return (
        f"pneumo {VERSION}, Python {platform.python_version()}, {versions}; "
        f"device {device.type} ({hardware}), precision {precision}"
    )
