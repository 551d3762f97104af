"""Checkpoint selection and stopping. The class names are the keys of the callback states in stored checkpoints."""

import math
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch import callbacks
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor

from pneumo.utils.errors import PneumoError, format_list


class MovableCheckpoint(ModelCheckpoint):
    """Saves to `path`, and stores no paths: ModelCheckpoint discards its best score if its directory has moved."""

    def __init__(self, path: Path, **options: Any) -> None:
        super().__init__(path.parent, path.stem, enable_version_counter=False, save_on_train_epoch_end=True, **options)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best_model_score}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if (best := state_dict["best"]) is not None:
            self.best_model_path = self.kth_best_model_path = self.format_checkpoint_name({})
            self.best_model_score = self.kth_value = best
            self.best_k_models = {self.best_model_path: best}


class LatestAsGood(MovableCheckpoint):
    """Keeps the latest epoch whose score is within `tolerance` of the highest so far."""

    def __init__(self, path: Path, tolerance: float, **options: Any) -> None:
        super().__init__(path, **options)
        self.tolerance = tolerance
        self.highest = -math.inf

    def check_monitor_top_k(self, trainer: Trainer, current: Tensor | None = None) -> bool:
        if current is None or current.isnan():
            return super().check_monitor_top_k(trainer, current)
        self.highest = max(self.highest, float(current))
        return float(current) >= self.highest - self.tolerance

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "highest": self.highest}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.highest = state_dict["highest"]


class ValidateAtMaxSteps(Callback):
    """Requests a stop at `max_steps`, so that Lightning validates the last, partial epoch."""

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        if 0 < trainer.max_steps <= trainer.global_step:
            trainer.should_stop = True


class EarlyStopping(callbacks.EarlyStopping):
    """Lightning's EarlyStopping, with a one-line error if the monitored metric is missing."""

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.monitor not in trainer.callback_metrics:
            logged = format_list(sorted(trainer.callback_metrics.keys() - {"step"}), 30)
            raise PneumoError(f"callbacks.monitor={self.monitor} was not logged; the logged metrics are {logged}")
        super().on_train_epoch_end(trainer, pl_module)
