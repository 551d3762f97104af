"""The two small reference CNNs.

Both pool before the activation. For a monotonic activation the result is the same, and faster to compute.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, Literal

from pydantic import Field, validate_call
from torch import Tensor, nn

from pneumo.config.schema import Count
from pneumo.utils.errors import PneumoError

ACTIVATIONS = {"relu": nn.ReLU, "leaky_relu": nn.LeakyReLU, "elu": nn.ELU}
Activation = Literal["relu", "leaky_relu", "elu"]
Blocks = Annotated[int, Field(ge=1, le=8)]


class _Cnn(nn.Sequential):
    def familiarity_layers(self) -> list[str]:
        """Return the first block, for OOD detection. Later blocks discard the features that distinguish sites."""
        return ["2"]


class Cnn2(_Cnn):
    """A stride-2 convolution, then 3×3 convolutions, each with 2×2 pooling. See conf/model/cnn2.yaml."""

    @validate_call
    def __init__(
        self,
        size: int,
        blocks: Blocks = 2,
        width: Count = 32,
        hidden: Sequence[Count] = (512,),
        activation: Activation = "relu",
        outputs: int = 1,
    ) -> None:
        total_stride = 2 ** (blocks + 1)
        _check_size(size, total_stride, blocks)
        widths = [width * 2**block for block in range(blocks)]
        convolutions = [nn.Conv2d(1, width, 2, stride=2), *_build_convolutions(widths)]
        super().__init__(
            *_build_blocks(convolutions, 2, activation),
            *_build_head(widths[-1] * (size // total_stride) ** 2, hidden, activation, outputs),
        )


class Cnn4(_Cnn):
    """Blocks of 3×3 convolution and 3×3 pooling, then dense layers. See conf/model/cnn4.yaml."""

    @validate_call
    def __init__(
        self,
        size: int,
        blocks: Blocks = 4,
        width: Count = 64,
        hidden: Sequence[Count] = (512, 128),
        activation: Activation = "relu",
        outputs: int = 1,
    ) -> None:
        total_stride = 3**blocks
        _check_size(size, total_stride, blocks)
        widths = [width * 2**block for block in range(blocks)]
        grid_size = size // total_stride
        super().__init__(
            *_build_blocks(_build_convolutions([1, *widths]), 3, activation),
            *_build_head(widths[-1] * grid_size**2, hidden, activation, outputs),
        )
        # Pooling drops the remainders, so no pixel past this row or column reaches the output
        # (202 of 240). Not computing them gives the same result.
        self.used_size = min(size, grid_size * total_stride + total_stride // 2)
        self.heatmap_extent = (self.used_size // (total_stride // 3)) * (total_stride // 3) / size

    def forward(self, images: Tensor) -> Tensor:
        return super().forward(images[..., : self.used_size, : self.used_size])


def _check_size(size: int, min_size: int, blocks: int) -> None:
    if size < min_size:
        raise PneumoError(f"data.size={size} is too small for {blocks} blocks: the minimum is {min_size}")


def _build_convolutions(widths: Sequence[int]) -> list[nn.Conv2d]:
    return [nn.Conv2d(inputs, outputs, 3, padding=1) for inputs, outputs in pairwise(widths)]


def _build_blocks(convolutions: list[nn.Conv2d], pool_size: int, activation: str) -> list[nn.Module]:
    return [layer for conv in convolutions for layer in (conv, nn.MaxPool2d(pool_size), ACTIVATIONS[activation]())]


def _build_head(feature_count: int, hidden: Sequence[int], activation: str, logit_count: int) -> list[nn.Module]:
    widths = [feature_count, *hidden]
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), ACTIVATIONS[activation]()]
    return [*layers, nn.Linear(widths[-1], logit_count)]
