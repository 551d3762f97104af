"""Callbacks with which a resumed or repeated run reproduces the original one."""

import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from pneumo.checkpoints.checkpoint import load_checkpoint
from pneumo.checkpoints.run_directory import RunDirectory
from pneumo.config.schema import Config
from pneumo.utils.threads import get_thread_limiter


def seed_generators(seed: int) -> None:
    """Seed torch, Python and NumPy with `seed`. pneumo uses only torch's generator; custom code may use the others."""
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


class SeedEachEpoch(Callback):
    """Seeds each epoch from `seed`, the epoch and the rank, so that a resumed run equals an uninterrupted one."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        entropy = np.random.SeedSequence([self.seed, trainer.current_epoch, trainer.global_rank])
        seed_generators(int(entropy.generate_state(1)[0]))


class CatchUpPlateau(Callback):
    """Steps a resumed ReduceLROnPlateau. Lightning saves an epoch's checkpoint before the scheduler's step."""

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        for config in trainer.lr_scheduler_configs:
            if isinstance(config.scheduler, ReduceLROnPlateau) and config.scheduler.last_epoch < len(pl_module.history):
                config.scheduler.step(pl_module.history[-1][config.monitor])


class ThreadRecord(Callback):
    """Records each training batch's thread count, which determines rounding, so that `rerun=` can repeat it.

    Args:
        config: The run's config. With `rerun`, the original run's counts limit the threads.
        directory: The directory of the run, or of one of its folds.
    """

    def __init__(self, config: Config, directory: RunDirectory) -> None:
        self.counts: list[int] = []
        self.original_counts = _load_original_counts(config, directory)

    def on_train_start(self, *args: Any) -> None:
        self._limit_next_batch()

    def on_train_batch_start(self, *args: Any) -> None:
        self.counts.append(torch.get_num_threads())

    def on_train_batch_end(self, *args: Any) -> None:
        self._limit_next_batch()

    def on_train_end(self, *args: Any) -> None:
        get_thread_limiter().ceiling = None

    def _limit_next_batch(self) -> None:
        """Set only an upper limit: on a busy machine, a rerun loses exactness instead of speed."""
        batch_index = len(self.counts)
        get_thread_limiter().ceiling = (
            self.original_counts[batch_index] if batch_index < len(self.original_counts) else None
        )

    def state_dict(self) -> dict[str, Any]:
        return {"counts": self.counts}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.counts = list(state_dict["counts"])


def _load_original_counts(config: Config, directory: RunDirectory) -> list[int]:
    """Return the thread counts of the run in `config.rerun`, or none if there is no such run with the same seed."""
    if config.rerun is None:
        return []
    original = RunDirectory(Path(config.rerun))
    if config.folds and directory.path.name.isdigit():
        original = original.get_fold_directory(int(directory.path.name))
    if not original.last.exists():
        return []
    last = load_checkpoint(original.last)
    if last.metadata.config.seed != config.seed:
        return []
    return last.contents.get("callbacks", {}).get(ThreadRecord.__name__, {}).get("counts", [])
