"""An exponential moving average (EMA) of the weights, with a decay that grows with the step count."""

from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor, nn

# The average spans about the last 1 / AVERAGING_POWER of the steps so far.
AVERAGING_POWER = 10


class PolynomialWeightAveraging(WeightAveraging):
    """Averages parameters and floating-point buffers after each training batch.

    The base class validates with the average, stores it as a checkpoint's `state_dict`, and copies it into the module
    when training ends. All of that happens in place, so a captured CUDA graph stays valid.
    """

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._average_model is not None
        # `setup` copied the module before the strategy moved it to its device and converted its dtype.
        average_module = trainer.precision_plugin.convert_module(self._average_model.module).to(pl_module.device)
        self._average_tensors = _get_float_tensors(average_module)
        self._current_tensors = _get_float_tensors(pl_module)

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        """Replaces `AveragedModel.update_parameters`, which synchronizes with the GPU and traverses both modules."""
        update_weight = AVERAGING_POWER / (AVERAGING_POWER + max(trainer.global_step - 1, 0))
        torch._foreach_lerp_(self._average_tensors, self._current_tensors, update_weight)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Keep the average in the module, for the `on_validation_epoch_end` hooks that run after this one."""

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_validation_epoch_end(trainer, pl_module)  # restores the current weights

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Release the average, so that it cannot replace weights that are loaded after `fit`."""
        self._average_model = None
        self._average_tensors = self._current_tensors = []

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._average_model is not None:  # outside `fit`, the checkpoint's `state_dict` is sufficient
            super().on_load_checkpoint(trainer, pl_module, checkpoint)


def store_averaged_weights(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Put the average into a weights-only checkpoint, for which Lightning calls no callback.

    Args:
        trainer: The Trainer that is saving. Without a `WeightAveraging` callback, `checkpoint` is left unchanged.
        checkpoint: The checkpoint, whose `state_dict` is replaced.
    """
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, WeightAveraging):
            full_checkpoint = dict(checkpoint)
            callback.on_save_checkpoint(trainer, trainer.lightning_module, full_checkpoint)
            checkpoint["state_dict"] = full_checkpoint["state_dict"]


def _get_float_tensors(module: nn.Module) -> list[Tensor]:
    return [tensor for tensor in module.state_dict().values() if tensor.is_floating_point()]
