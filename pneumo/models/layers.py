"""Operations on any network: forward hooks, spatial feature maps, batch-norm folding and input normalization."""

import copy
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

# Class, distillation and register tokens precede a transformer's patches.
MAX_EXTRA_TOKENS = 8


@contextmanager
def register_hooks(
    model: nn.Module, names: Iterable[str], hook: Callable[[str, nn.Module, Any, Any], Any]
) -> Iterator[None]:
    """Within the context, call `hook(name, layer, inputs, output)` after each of `model`'s layers in `names`."""
    with ExitStack() as hooks:
        for name in names:
            hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(hook, name)))
        yield


def as_grid(output: Any) -> Tensor | None:
    """Convert a layer's `output` (channels first, channels last or tokens) to N×C×size×size, or else return None."""
    if not isinstance(output, Tensor) or not output.is_floating_point():
        return None
    if output.ndim == 3:
        grid_size = math.isqrt(output.shape[1])
        if grid_size < 2 or output.shape[1] - grid_size**2 > MAX_EXTRA_TOKENS:
            return None
        return output[:, -(grid_size**2) :].transpose(1, 2).unflatten(2, (grid_size, grid_size))
    if output.ndim == 4 and output.shape[2] == output.shape[3]:
        return output
    if output.ndim == 4 and output.shape[1] == output.shape[2]:
        return output.permute(0, 3, 1, 2)
    return None


@torch.no_grad()
def find_grid_layers(network: nn.Module, images: Tensor) -> dict[str, int]:
    """Run `network` on `images`, and return the grid size of each spatial layer that runs once, in execution order."""
    grid_sizes: dict[str, int] = {}
    forward_counts: Counter[str] = Counter()

    def record_output(name: str, layer: nn.Module, inputs: Any, output: Any) -> None:
        forward_counts[name] += 1
        if (grid := as_grid(output)) is not None and len(grid) == len(images) and grid.shape[-1] > 1:
            grid_sizes[name] = grid.shape[-1]

    with register_hooks(network, [name for name, _ in network.named_modules() if name], record_output):
        network(images)
    return {name: grid_size for name, grid_size in grid_sizes.items() if forward_counts[name] == 1}


@torch.no_grad()
def fold_batch_norm(model: nn.Module, images: Tensor) -> nn.Module:
    """Return a copy of `model` with batch norms fused into convolutions, or `model` if outputs on `images` differ."""
    norms = [
        name for name, layer in model.named_modules() if type(layer) is nn.BatchNorm2d and layer.track_running_stats
    ]
    if not norms:
        return model
    convolutions = [name for name, layer in model.named_modules() if type(layer) is nn.Conv2d]
    pairs: dict[str, str] = {}  # a batch norm → the convolution whose output it takes
    last_convolution = ""
    last_output: Tensor | None = None

    def record_output(name: str, layer: nn.Module, inputs: Any, output: Tensor) -> None:
        nonlocal last_convolution, last_output
        if isinstance(layer, nn.Conv2d):
            last_convolution, last_output = name, output
        elif inputs[0] is last_output:
            pairs[name] = last_convolution

    with register_hooks(model, norms + convolutions, record_output):
        expected = model(images)
    folded: Any = copy.deepcopy(model)
    for norm, convolution in pairs.items():
        fused = fuse_conv_bn_eval(folded.get_submodule(convolution), folded.get_submodule(norm))
        folded.set_submodule(convolution, fused)
        folded.set_submodule(norm, nn.Identity())
    # The convolution's output may be used elsewhere too, as in a DenseNet.
    is_equivalent = torch.allclose(folded(images), expected, rtol=1e-3, atol=1e-3)
    return folded.to(memory_format=torch.channels_last) if is_equivalent else model


# Stored models depend on these values.
WINDOW_SIGMA = 0.08  # the standard deviation of the Gaussian window, as a fraction of the image size
MIN_CONTRAST = 0.15  # limits the amplification of regions with less contrast than this
RESIDUAL_WEIGHT = 0.5  # of the input image, so that a large, uniform opacity stays visible


def standardize(images: Tensor) -> Tensor:
    """Normalize each of the N×1×H×W `images` to mean 0 and variance 1."""
    centered = images - images.mean((1, 2, 3), keepdim=True)
    return centered / (centered.square().mean((1, 2, 3), keepdim=True) + 1e-6).sqrt()


def normalize_locally(images: Tensor) -> Tensor:
    """Normalize the local mean and contrast of standardized `images`. Both vary between X-ray machines."""
    with torch.autocast(images.device.type, enabled=False):
        coordinates = torch.arange(images.shape[-1], device=images.device) / (WINDOW_SIGMA * images.shape[-1])
        distances = (coordinates[:, None] - coordinates).abs().clamp(max=6)  # denormal weights would slow some CPUs
        weights = (-0.5 * distances.square()).softmax(1)
        detail = images - weights @ images @ weights.T
        contrast = (weights @ detail.square() @ weights.T + MIN_CONTRAST**2).sqrt()
        return standardize(detail / contrast + RESIDUAL_WEIGHT * images)
