"""Find the layer of a network that gives an image's embedding, and reduce its activations to a vector."""

import torch
from torch import Tensor, nn

from pneumo.models.autoencoder import Autoencoder
from pneumo.models.layers import as_grid, find_grid_layers, register_hooks
from pneumo.utils.errors import PneumoError


def find_head_layer(network: nn.Module, images: Tensor) -> str:
    """Return the last linear or convolutional layer that `network` runs on `images`. Its input is the embedding."""
    return list(_measure_output_sizes(network, images))[-1]


def find_bottleneck_layer(network: nn.Module, images: Tensor) -> str:
    """Return the layer at which the encoder of `network` ends for `images`. Its output is the embedding."""
    if isinstance(network, Autoencoder):
        return "encoder"
    sizes = find_grid_layers(network, images) or _measure_output_sizes(network, images)
    return min(reversed(sizes), key=sizes.__getitem__)


@torch.no_grad()
def _measure_output_sizes(network: nn.Module, images: Tensor) -> dict[str, int]:
    """Return the element count of each linear or convolutional layer's output, in execution order."""
    sizes: dict[str, int] = {}
    names = [name for name, layer in network.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    with register_hooks(network, names, lambda name, layer, inputs, output: sizes.update({name: output.numel()})):
        network(images)
    if not sizes:
        raise PneumoError("embeddings require a network with an nn.Linear or nn.Conv2d layer")
    return sizes


def pool_activations(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor, is_head: bool) -> Tensor:
    """Average the `inputs` of `layer` if it `is_head`, or else its `output`, over any positions, to N×channels."""
    if is_head:
        values = inputs[0] if isinstance(layer, nn.Linear) else inputs[0].movedim(1, -1)
    else:
        values = output if (grid := as_grid(output)) is None else grid.movedim(1, -1)
    return values.reshape(len(values), -1, values.shape[-1]).mean(1)
