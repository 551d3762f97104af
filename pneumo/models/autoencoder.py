"""The dense autoencoder."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from pydantic import validate_call
from torch import Tensor, nn

from pneumo.config.schema import Count


class Encoder(nn.Module):
    """Maps `size`×`size` images to `latent` values, through dense layers of the widths in `hidden`."""

    mean: Tensor

    def __init__(self, size: int, hidden: Sequence[int], latent: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size * size))
        self.layers = nn.Sequential(*_build_dense_layers([size * size, *hidden, latent]))
        # Adam moves every weight by about the learning rate. With 65,536 correlated inputs and no scaling,
        # one step would deactivate most ReLUs permanently.
        self.scale = 16 / size

    def forward(self, images: Tensor) -> Tensor:
        return self.layers((images.flatten(1) - self.mean) * self.scale)


class Autoencoder(nn.Module):
    """An `Encoder`, and a decoder with the same widths in reverse order and a sigmoid output."""

    @validate_call
    def __init__(self, size: int, hidden: Sequence[Count], latent: Count) -> None:
        super().__init__()
        self.encoder = Encoder(size, hidden, latent)
        widths = [latent, *reversed(hidden)]
        self.decoder = nn.Sequential(*_build_dense_layers(widths))
        self.output = nn.Linear(widths[-1], size * size)

    def forward(self, images: Tensor) -> Tensor:
        return self.output(self.decoder(self.encoder(images))).float().sigmoid().view_as(images)

    @torch.no_grad()
    def initialize_from_mean(self, mean_image: Tensor) -> None:
        """Initialize the weights so that every output is approximately `mean_image`, the mean of the training set."""
        self.encoder.mean.copy_(mean_image.flatten())
        self.output.bias.copy_(mean_image.flatten().logit(1e-3))
        self.output.weight.mul_(0.1)


def _build_dense_layers(widths: Sequence[int]) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        linear = nn.Linear(inputs, outputs)
        nn.init.kaiming_uniform_(linear.weight, nonlinearity="relu")
        nn.init.constant_(linear.bias, 0.1)
        layers += [linear, nn.ReLU()]
    return layers
