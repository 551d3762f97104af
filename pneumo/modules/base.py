"""The base class of the LightningModules: optimizer, weight averaging and epoch metrics."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, cast

import torch
from lightning import Callback, LightningModule
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor, nn
from torchmetrics import CatMetric

from pneumo.callbacks.weight_averaging import PolynomialWeightAveraging, store_averaged_weights
from pneumo.config.keys import validate_config
from pneumo.config.schema import OptimConfig
from pneumo.data.datamodule import XrayDataModule
from pneumo.data.samples import Samples
from pneumo.models.winograd import WinogradMode
from pneumo.modules.optimizers import configure_optimizer
from pneumo.utils.errors import PneumoError

STAGES = ("train", "val", "test")


class BaseModule(LightningModule):
    """Logs each epoch's metrics, and appends them to `history`, which checkpoints store.

    Args:
        model: The network to train.
        loss: Maps (outputs, targets) to a scalar. The default is `default_loss()`.
        **optim: Settings of `optim`.
    """

    default_loss: type[nn.Module]
    metric_names: tuple[str, ...] = ("loss",)
    needs_masks = False

    def __init__(self, model: nn.Module, loss: nn.Module | None = None, **optim: Any) -> None:
        super().__init__()
        self.model = model
        self.loss = self.default_loss() if loss is None else loss
        self.optim = validate_config(OptimConfig, optim, "optim.")
        # A check for NaN would synchronize with the GPU at each step.
        self.accumulators = nn.ModuleDict(
            {f"{stage}_{name}": CatMetric(nan_strategy="disable") for stage in STAGES for name in ("losses", "outputs")}
        )
        self.history: list[dict[str, float]] = []
        self.validation = torch.empty(0)  # the per-image outputs of the last validation epoch

    def step(self, batch: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the loss of `batch`, and a matrix of outputs for `compute_epoch_metrics` with one row per image."""
        raise NotImplementedError

    def compute_epoch_metrics(self, stage: str, outputs: Tensor) -> dict[str, float]:
        """Compute the metrics other than the loss.

        Args:
            stage: "train", "val" or "test".
            outputs: The rows that `step` returned in this epoch, from all processes, on the CPU.
        """
        return {}

    def count_outputs(self, size: int, logit_count: int) -> int:
        """Return how many values the network must output, given the input `size` and a classifier's `logit_count`."""
        return size * size

    def initialize_weights(self, samples: Samples, size: int) -> None:
        """Initialize weights from the statistics of the training set in `samples`, for images of `size` pixels."""

    @property
    def needs_boxes(self) -> bool:
        """Whether training batches should include the label table's bounding boxes."""
        return False

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images)

    def training_step(self, batch: Sequence[Tensor]) -> Tensor:
        with WinogradMode() if self.device.type == "cpu" else nullcontext():
            return self._run_step("train", batch)

    def validation_step(self, batch: Sequence[Tensor]) -> None:
        self._run_step("val", batch)

    def test_step(self, batch: Sequence[Tensor]) -> None:
        self._run_step("test", batch)

    def on_validation_epoch_end(self) -> None:
        metrics = self._compute_metrics("val")
        if self.trainer.state.fn != TrainerFn.FITTING:
            self.log_dict(metrics)
        elif not self.trainer.sanity_checking:
            self._log_epoch(metrics)  # before the callbacks that monitor metrics and save checkpoints

    def on_train_epoch_end(self) -> None:
        if self._get_accumulator("train_losses").update_called:  # the epoch had no validation
            self._log_epoch({})

    def on_test_epoch_end(self) -> None:
        self.log_dict(self._compute_metrics("test"))

    def configure_optimizers(self) -> Any:
        # Lightning cannot clip gradients that a fused optimizer unscales itself.
        fused = not self.trainer.gradient_clip_val
        return configure_optimizer(
            self.optim, self.model, self.trainer.estimated_stepping_batches, fused, self.loss, self.trainer.max_epochs
        )

    def configure_callbacks(self) -> Sequence[Callback] | Callback:
        """Average the weights, unless `average_weights` is false or the Trainer has a custom `WeightAveraging`."""
        # This is the only hook that runs on every rank before the DataModule loads its data.
        if isinstance(datamodule := self.trainer.datamodule, XrayDataModule):  # type: ignore[attr-defined]
            datamodule.request_targets(masks=self.needs_masks, boxes=self.needs_boxes)
        has_custom_averaging = any(
            isinstance(callback, WeightAveraging) and type(callback) is not PolynomialWeightAveraging
            for callback in self.trainer.callbacks  # type: ignore[attr-defined]
        )
        return [PolynomialWeightAveraging()] if self.optim.average_weights and not has_custom_averaging else []

    def setup(self, stage: str) -> None:
        """Run the averaging first, so that other callbacks see the average in validation and in `on_train_end`."""
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        callbacks.sort(key=lambda callback: not isinstance(callback, PolynomialWeightAveraging))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if "optimizer_states" not in checkpoint:
            store_averaged_weights(self.trainer, checkpoint)
        checkpoint["history"] = self.history
        early_stopping = self.trainer.early_stopping_callback
        checkpoint["stopped_early"] = bool(early_stopping and early_stopping.wait_count >= early_stopping.patience)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.history = checkpoint["history"]

    def _get_accumulator(self, name: str) -> CatMetric:
        return cast(CatMetric, self.accumulators[name])

    def _drain_accumulator(self, name: str) -> Tensor:
        accumulator = self._get_accumulator(name)
        values = accumulator.compute()
        accumulator.reset()
        return values.float().cpu()

    def _run_step(self, stage: str, batch: Sequence[Tensor]) -> Tensor:
        loss, outputs = self.step(batch)
        if loss.ndim:
            raise PneumoError(f"the loss must return a scalar, not {list(loss.shape)}")
        self._get_accumulator(f"{stage}_losses").update(loss.detach().reshape(1))
        self._get_accumulator(f"{stage}_outputs").update(outputs.detach())
        return loss

    def _compute_metrics(self, stage: str) -> dict[str, float]:
        metrics = {"loss": float(self._drain_accumulator(f"{stage}_losses").mean())}
        outputs = self._drain_accumulator(f"{stage}_outputs")
        if stage == "val":
            self.validation = outputs
        if math.isfinite(metrics["loss"]):
            metrics |= self.compute_epoch_metrics(stage, outputs)
        return {f"{stage}/{key}": value for key, value in metrics.items()}

    def _log_epoch(self, val_metrics: dict[str, float]) -> None:
        has_trained = self._get_accumulator("train_losses").update_called
        metrics = (self._compute_metrics("train") if has_trained else {}) | val_metrics
        for key, value in metrics.items():
            if key.endswith("loss") and not math.isfinite(value):
                raise PneumoError(
                    f"the loss became {value} in epoch {self.current_epoch + 1}: lower optim.lr. "
                    "Checkpoints of earlier epochs are kept"
                )
        self.history.append(metrics)
        self.log_dict({**metrics, "step": float(self.current_epoch + 1)})
