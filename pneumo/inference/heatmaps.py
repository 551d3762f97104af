"""Compute Grad-CAM heatmaps, and draw heatmaps, contours and banners on images."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor, nn

from pneumo.models.layers import as_grid, find_grid_layers

POSITIVE_COLOR, NEGATIVE_COLOR = (255, 60, 0), (0, 130, 255)
TARGET_COLOR, CONTOUR_COLOR = (0, 220, 120), (255, 150, 0)
BANNER_COLOR = (255, 215, 0)


@torch.inference_mode(False)
@torch.enable_grad()
def _compute_contributions(
    target: Callable[[Tensor], Tensor], layers: list[nn.Module], images: Tensor
) -> list[list[Tensor]]:
    """Return each grid cell's contribution to `target(images)`, for each call of each of `layers`.

    Gradients are kept per position (HiResCAM). Under an average-pooling head that equals Grad-CAM; under
    a dense head, as in cnn2 and cnn4, Grad-CAM's average over positions would highlight the wrong regions.
    """
    activations: dict[nn.Module, list[Tensor]] = {layer: [] for layer in layers}

    def store_output(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        activations[layer].append(output.detach().requires_grad_())  # also if the network is frozen
        return activations[layer][-1].clone()  # the next layer may modify its input

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(store_output))
        total = target(images.clone()).sum()
    contributions = []
    for outputs in activations.values():
        gradients = torch.autograd.grad(total, outputs, retain_graph=True)
        pairs = zip(gradients, outputs, strict=True)
        contributions.append([_sum_channels(gradient * output.detach()) for gradient, output in pairs])
    return contributions


def compute_grad_cam(
    target: Callable[[Tensor], Tensor], layers: dict[nn.Module, nn.Module], images: Tensor, size: int
) -> Tensor:
    """Compute N×`size`×`size` heatmaps in [0, 1] of the regions of `images` that increase `target`.

    `layers` maps each member network to its heatmap layer. The members' heatmaps are summed.
    """
    total = images.new_zeros(len(images), size, size)
    for network, grids in zip(layers, _compute_contributions(target, list(layers.values()), images), strict=True):
        heatmaps = [_upsample_grid(grid, size, getattr(network, "heatmap_extent", 1.0)) for grid in grids]
        # A model that averages over a horizontal flip runs the layer twice.
        total += heatmaps[0] + sum(flipped.flip(-1) for flipped in heatmaps[1:])
    total = total.relu()
    return total / total.amax((1, 2), keepdim=True).clamp(min=1e-20)


def average_heatmaps(heatmaps: list[Tensor]) -> Tensor:
    """Average the `heatmaps` of several models, and rescale each result to a maximum of 1."""
    total = torch.stack(heatmaps).sum(0)
    return total / total.amax((-2, -1), keepdim=True).clamp(min=1e-20)


def find_heatmap_layer(network: Any, images: Tensor) -> nn.Module | None:
    """Return the layer that `network` names, its last convolution, or the last grid that its output on `images` uses.

    Return None if there is no such layer.
    """
    if hasattr(network, "heatmap_layer"):
        return network.heatmap_layer()
    layers = [network.get_submodule(name) for name in reversed(find_grid_layers(network, images))]
    convolutions = [layer for layer in layers if isinstance(layer, nn.Conv2d)]
    if convolutions and not hasattr(network, "backbone"):  # in a timm model, attention may follow the last convolution
        return convolutions[0]
    for layer in layers:
        with suppress(RuntimeError):  # its output is not used
            # After a transformer's last attention, only the class token reaches the output.
            if _compute_contributions(network, [layer], images)[0][0].any():
                return layer
    return None


def _sum_channels(values: Tensor) -> Tensor:
    grid = as_grid(values)
    return (values if grid is None else grid).sum(1)


def _upsample_grid(grid: Tensor, size: int, extent: float) -> Tensor:
    grid = grid * grid[0].numel()  # per area, so that a coarse grid weighs as much as a fine one
    covered_size = round(size * extent)
    upsampled = F.interpolate(grid[:, None], (covered_size, covered_size), mode="bicubic")[:, 0]
    return F.pad(upsampled, (0, size - covered_size, 0, size - covered_size))


def draw_heatmap(pixels: np.ndarray, heatmap: np.ndarray, is_positive: bool) -> Image.Image:
    """Return `pixels` under `heatmap`, in red if `is_positive` and otherwise in blue."""
    overlay = Image.fromarray(pixels).convert("RGB")
    alpha = (heatmap.clip(0, 1) * 150).astype(np.uint8)
    overlay.paste(POSITIVE_COLOR if is_positive else NEGATIVE_COLOR, mask=Image.fromarray(alpha))
    return overlay


def add_banner(image: Image.Image, text: str) -> Image.Image:
    """Return an RGB copy of `image`, of the same size, with `text` on a yellow bar along its top edge."""
    annotated = image.convert("RGB")
    font_size = max(1.0, min(1.8 * image.width / max(len(text), 30), image.height / 8))
    draw = ImageDraw.Draw(annotated)
    draw.rectangle((0, 0, image.width, 2 * font_size), BANNER_COLOR)
    draw.text((image.width / 2, font_size), text, "black", ImageFont.load_default(font_size), anchor="mm")
    return annotated


def draw_contours(pixels: np.ndarray, prediction: np.ndarray, target: np.ndarray | None = None) -> Image.Image:
    """Return `pixels` with the contours of the `prediction` mask and of the `target` mask."""
    overlay = Image.fromarray(pixels).convert("RGB")
    width = max(2, min(pixels.shape) // 200)
    for mask, color in ((target, TARGET_COLOR), (prediction, CONTOUR_COLOR)):
        if mask is not None:
            eroded = np.logical_and.reduce([np.roll(mask, step, axis) for step in (-width, width) for axis in (0, 1)])
            overlay.paste(color, mask=Image.fromarray(mask & ~eroded))
    return overlay
