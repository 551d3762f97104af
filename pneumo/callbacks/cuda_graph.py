"""Training steps as CUDA graphs. On a GPU, launching a small network's kernels takes longer than running them."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from lightning import Callback, Trainer
from torch import Tensor, nn

from pneumo.data.loader import Batch

# The first steps of each input shape run eagerly, so that cuDNN has selected its kernels before the capture.
WARM_UP_STEPS = 3


class CudaGraphReplay(Callback):
    """Replaces the module's `step` and `backward` with a `GraphedStep` during training.

    It requires one GPU, no gradient accumulation, and a `step` that launches the same kernels for every batch.
    """

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        eager_step = pl_module.step
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        graphed_step = GraphedStep(eager_step, pl_module.parameters(), scaler)
        pl_module.step = lambda batch: graphed_step(batch) if trainer.training else eager_step(batch)
        pl_module.backward = lambda *args, **kwargs: graphed_step.set_gradients()

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        del pl_module.step, pl_module.backward


class GraphedStep:
    """Captures and replays the forward and backward pass. The optimizer, scheduler and clipping run eagerly.

    Args:
        step: Maps a batch to its loss and its per-image outputs.
        parameters: The parameters that `step` uses. The graph holds their addresses, so update them only in place.
        scaler: The GradScaler of float16 training.
    """

    def __init__(
        self,
        step: Callable[[Any], tuple[Tensor, Tensor]],
        parameters: Iterable[nn.Parameter],
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        self.step = step
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self.scaler = scaler
        self.stream = torch.cuda.Stream(self.parameters[0].device)
        self.loss_scale = torch.ones((), device=self.stream.device)
        self.shape: torch.Size | None = None
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the loss and the per-image outputs of `batch`, both detached."""
        if batch.images.shape != self.shape:
            self._reset_graph(batch)
        for static_tensor, tensor in zip(self.static_batch, batch, strict=True):
            if static_tensor is not None and tensor is not None:
                static_tensor.copy_(tensor)
        if self.scaler is not None:
            self.loss_scale.copy_(self.scaler.scale(torch.ones_like(self.loss_scale)))

        if self.graph is None and self.step_count == WARM_UP_STEPS and not self.synchronizes:
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph, stream=self.stream):
                self._run_forward_backward()
        if self.graph is not None:
            self.graph.replay()
        else:
            self._run_eagerly()
        self.step_count += 1
        return self.loss.clone(), self.outputs.clone()

    def set_gradients(self) -> None:
        """Assign the gradients of the last call. This replaces `loss.backward()`."""
        for parameter, gradient in zip(self.parameters, self.gradients, strict=True):
            parameter.grad = gradient

    def _reset_graph(self, batch: Batch) -> None:
        self.shape, self.graph = batch.images.shape, None
        self.step_count, self.synchronizes = 0, False
        self.static_batch = Batch._make(None if tensor is None else tensor.clone() for tensor in batch)

    def _run_eagerly(self) -> None:
        """Also detects whether the step synchronizes with the host, which a graph cannot capture."""
        main_stream = torch.cuda.current_stream()
        self.stream.wait_stream(main_stream)
        previous_mode = torch.cuda.get_sync_debug_mode()
        with torch.cuda.stream(self.stream), warnings.catch_warnings(record=True) as caught_warnings:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                self._run_forward_backward()
            finally:
                torch.cuda.set_sync_debug_mode(previous_mode)
        main_stream.wait_stream(self.stream)
        self.synchronizes = False
        for warning in caught_warnings:
            if "called a synchronizing" in str(warning.message):
                self.synchronizes = True
            else:
                warnings.warn(warning.message, stacklevel=1)

    def _run_forward_backward(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None
        loss, outputs = self.step(self.static_batch)
        with torch.autocast("cuda", enabled=False):
            loss.backward(self.loss_scale)
        self.loss, self.outputs = loss.detach(), outputs.detach()
        self.gradients = [parameter.grad for parameter in self.parameters]
