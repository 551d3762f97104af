"""Winograd's F(4×4, 3×3) convolution (Lavin and Gray 2016), for training on a CPU in float32.

It needs a quarter of the multiplications of a direct convolution, which is all that oneDNN offers on x86.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# An input tile of 6×6 pixels gives an output tile of 4×4. These are the transforms along one axis.
TILE_SIZE, INPUT_TILE_SIZE = 4, 6
INPUT_TRANSFORM = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
KERNEL_TRANSFORM = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]  # times 24
OUTPUT_TRANSFORM = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]

# Below these, the transforms and the padding of partial tiles cost more than the multiplications that they save.
MIN_CHANNELS, MIN_TILE_COUNT, MIN_TILE_COVERAGE = 64, 96, 0.55
# The intermediate results of this many tiles stay in the CPU's cache.
CHUNK_TILE_COUNT = 512


class WinogradMode(TorchFunctionMode):
    """Within this context, `convolve_winograd` replaces each convolution for which it is faster."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # nn.Conv2d passes all seven arguments by position.
        if (
            func is torch.conv2d
            and len(args) == 7
            and not torch.compiler.is_compiling()
            and _should_use_winograd(*args)
        ):
            return convolve_winograd(*args[:3])
        return func(*args, **(kwargs or {}))


def _should_use_winograd(images: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> bool:
    if options != ((1, 1), (1, 1), (1, 1), 1) or weight.shape[2:] != (3, 3):  # stride, padding, dilation and groups
        return False
    if type(images) is not Tensor or type(weight) not in (Tensor, nn.Parameter):  # a subclass has its own conv2d
        return False
    if images.ndim != 4 or not images.is_cpu or images.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
        return False
    # Activation checkpointing recomputes outside the mode, and `vmap` has no rule for `_ExtractTiles`.
    if torch._C._autograd._top_saved_tensors_default_hooks(True) or torch._C._are_functorch_transforms_active():
        return False
    tile_count = len(images) * math.prod(_count_tiles(images))
    return (
        weight.requires_grad  # most of the gain is in the backward pass
        and images.shape[1] == weight.shape[1]
        and min(weight.shape[:2]) >= MIN_CHANNELS
        and tile_count >= MIN_TILE_COUNT
        and images[:, 0].numel() >= MIN_TILE_COVERAGE * tile_count * TILE_SIZE**2
    )


def convolve_winograd(images: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `F.conv2d(images, weight, bias, padding=1)` for a 3×3 kernel, up to rounding."""
    (height, width), (row_count, column_count) = images.shape[2:], _count_tiles(images)
    padded_height, padded_width = TILE_SIZE * row_count, TILE_SIZE * column_count
    kernels = _transform_tiles(KERNEL_TRANSFORM, weight.permute(2, 3, 1, 0) / 24**2)
    outputs = []
    for chunk in images.permute(0, 2, 3, 1).split(max(1, CHUNK_TILE_COUNT // (row_count * column_count))):
        padded = F.pad(chunk, (0, 0, 1, padded_width + 1 - width, 1, padded_height + 1 - height))
        tiles = _transform_tiles(INPUT_TRANSFORM, _ExtractTiles.apply(padded))
        products = (tiles.flatten(2, 4) @ kernels).unflatten(2, tiles.shape[2:5])
        outputs.append(_transform_tiles(OUTPUT_TRANSFORM, products).permute(2, 3, 0, 4, 1, 5))
    output = torch.cat(outputs).view(len(images), padded_height, padded_width, -1)
    if (padded_height, padded_width) != (height, width):
        output = output[:, :height, :width].contiguous()
    output = (output if bias is None else output + bias).permute(0, 3, 1, 2)
    # The memory format is that of F.conv2d, since a network may call `view` on the result.
    return output.contiguous() if images.is_contiguous() and weight.is_contiguous() else output


def _count_tiles(images: Tensor) -> tuple[int, int]:
    return math.ceil(images.shape[2] / TILE_SIZE), math.ceil(images.shape[3] / TILE_SIZE)


def _transform_tiles(transform: Sequence[Sequence[int]], tiles: Tensor) -> Tensor:
    """Apply the matrix `transform` to each of the first two axes of `tiles`."""
    matrix, size = tiles.new_tensor(transform), len(transform)
    rows = (matrix @ tiles.reshape(len(tiles), -1)).view(size, len(tiles), -1)
    return torch.bmm(matrix.expand(size, -1, -1), rows).view(size, size, *tiles.shape[2:])


class _ExtractTiles(torch.autograd.Function):
    """Map N×H×W×C to overlapping tiles, 6×6×N×rows×columns×C. The backward pass of `unfold` itself is slow."""

    @staticmethod
    def forward(ctx: Any, padded: Tensor) -> Tensor:
        tiles = padded.unfold(1, INPUT_TILE_SIZE, TILE_SIZE).unfold(2, INPUT_TILE_SIZE, TILE_SIZE)
        return tiles.permute(4, 5, 0, 1, 2, 3).contiguous()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        tiles = gradients[0].permute(2, 3, 0, 4, 1, 5)
        image_count, row_count, _, column_count, _, channel_count = tiles.shape
        # The last two rows and columns of a tile overlap the first two of the next.
        total = tiles.new_zeros(image_count, row_count + 1, TILE_SIZE, column_count + 1, TILE_SIZE, channel_count)
        total[:, :-1, :, :-1] = tiles[:, :, :TILE_SIZE, :, :TILE_SIZE]
        total[:, 1:, :2, :-1].add_(tiles[:, :, TILE_SIZE:, :, :TILE_SIZE])
        total[:, :-1, :, 1:, :2].add_(tiles[:, :, :TILE_SIZE, :, TILE_SIZE:])
        total[:, 1:, :2, 1:, :2].add_(tiles[:, :, TILE_SIZE:, :, TILE_SIZE:])
        return total.flatten(3, 4).flatten(1, 2)[:, :-2, :-2]
