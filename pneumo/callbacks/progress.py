"""Training progress: a bar for terminals, and one log line per epoch."""

import logging
import time
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.callbacks.progress.tqdm_progress import Tqdm

log = logging.getLogger(__name__)

METRIC_FORMATS = {"train/loss": ".4f", "val/loss": ".4f", "val/auroc": ".3f", "val/dice": ".3f"}
# In batches. On a GPU, redrawing after each batch takes a measurable fraction of the step time.
REFRESH_RATE = 5


class TransientProgressBar(TQDMProgressBar):
    """Lightning's bar, with epochs counted from 1. It is erased when training ends."""

    def __init__(self) -> None:
        super().__init__(refresh_rate=REFRESH_RATE)

    def on_train_epoch_start(self, trainer: Trainer, *args: Any) -> None:
        super().on_train_epoch_start(trainer, *args)
        self.train_progress_bar.leave = False
        self.train_progress_bar.set_description(_format_epoch(trainer))

    def on_exception(self, *args: Any, **kwargs: Any) -> None:
        for bar in (self._val_progress_bar, self._train_progress_bar):
            if bar is not None:
                bar.close()


class EpochLogger(Callback):
    """Logs each epoch's main metrics and duration."""

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.start_time = time.monotonic()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        metrics = pl_module.history[-1]
        values = [f"{key} {metrics[key]:{spec}}" for key, spec in METRIC_FORMATS.items() if key in metrics]
        with Tqdm.external_write_mode(nolock=True):  # clears the progress bar, and redraws it below the line
            log.info("  ".join([_format_epoch(trainer), *values, f"{time.monotonic() - self.start_time:.1f} s"]))


def _format_epoch(trainer: Trainer) -> str:
    return f"Epoch {trainer.current_epoch + 1}/{trainer.max_epochs}"
