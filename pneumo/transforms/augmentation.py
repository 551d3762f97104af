"""Convert batches of cached pixels to network input, with optional augmentation that is sampled per image."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pneumo.config.instantiate import has_parameter, instantiate_component, locate
from pneumo.config.schema import AugmentConfig
from pneumo.utils.errors import PneumoError

MAX_BORDER_WIDTH = 0.1  # as a fraction of the image size
BIN_COUNT = 32


def resize(images: Tensor, size: int) -> Tensor:
    """Resize N×C×H×W `images` to `size`×`size`, with antialiasing."""
    if images.shape[-2:] == (size, size):
        return images
    return F.interpolate(images, (size, size), mode="bilinear", antialias=True)


def to_input(pixels: Tensor, size: int) -> Tensor:
    """Convert uint8 N×S×S `pixels` to float N×1×`size`×`size` in [0, 1]."""
    return resize(pixels.unsqueeze(1).float(), size) / 255


def blur(images: Tensor) -> Tensor:
    """Apply a 3×3 mean filter to `images`. On one channel, summing slices is several times as fast as pooling."""
    padded = F.pad(images, (1, 1, 1, 1), mode="replicate")
    row_sums = padded[..., :-2] + padded[..., 1:-1] + padded[..., 2:]
    return (row_sums[..., :-2, :] + row_sums[..., 1:-1, :] + row_sums[..., 2:, :]) / 9


def augment(
    config: AugmentConfig, pixels: Tensor, size: int, masks: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Augment a batch on the device of `pixels`.

    Args:
        config: The strength of each built-in augmentation.
        pixels: uint8 N×S×S images.
        size: The output size.
        masks: Binary N×S×S masks, which get the same geometric transform as their images.

    Returns:
        The images and the masks, as N×1×size×size floats in [0, 1].
    """
    if config == AugmentConfig():
        return to_input(pixels, size), None if masks is None else to_input(masks * 255, size)
    grid = _sample_affine_grid(config, len(pixels), size, pixels.device)
    images = _augment_intensity(config, _resample(pixels, grid) / 255)
    masks = None if masks is None else _resample(masks, grid)
    if config.edges:
        is_border, fill_value = _sample_borders(config.edges, len(pixels), size, pixels.device)
        images, masks = torch.where(is_border, fill_value, images), None if masks is None else masks * ~is_border
    return images, masks


def _sample_symmetric(shape: tuple[int, ...], device: torch.device, limit: float | Tensor) -> Tensor:
    """Sample uniformly from [-limit, limit)."""
    return (torch.rand(shape, device=device) * 2 - 1) * limit


def _make_pixel_centers(size: int, device: torch.device) -> Tensor:
    """Return the centers of `size` pixels in the coordinates of `grid_sample`, from -1 to 1."""
    return (torch.arange(size, device=device) * 2 + 1) / size - 1


def _sample_affine_grid(config: AugmentConfig, count: int, size: int, device: torch.device) -> Tensor:
    sample_symmetric = partial(_sample_symmetric, (count,), device)
    area = config.min_area + torch.rand(count, device=device) * (config.max_area - config.min_area)
    aspect = sample_symmetric(math.log(config.max_aspect)).exp()
    width, height = (area * aspect).sqrt(), (area / aspect).sqrt()
    width, height = width.clamp(max=config.max_area), height.clamp(max=config.max_area)
    left, top = sample_symmetric(1 - width), sample_symmetric(1 - height)
    angle = sample_symmetric(math.radians(config.rotation))
    if config.flip:
        width = width * sample_symmetric(1).sign()
    # F.affine_grid computes the same grid with a much slower matrix product.
    per_column = torch.stack([width * angle.cos(), width * angle.sin()], 1)[:, None, None]
    per_row = torch.stack([-height * angle.sin(), height * angle.cos()], 1)[:, None, None]
    center = torch.stack([left, top], 1)[:, None, None]
    positions = _make_pixel_centers(size, device)
    return (center + per_row * positions[:, None, None]) + per_column * positions[:, None]


def _augment_intensity(config: AugmentConfig, images: Tensor) -> Tensor:
    sample_symmetric = partial(_sample_symmetric, (len(images), 1, 1, 1), images.device)
    if config.gamma:
        images = (images.clamp(min=1e-4).log() * sample_symmetric(config.gamma).exp()).exp()
    if config.local_contrast:
        images = _augment_local_contrast(images, config.local_contrast)
    if config.uneven_light:
        regions = torch.randn(len(images), 1, 3, 3, device=images.device) * sample_symmetric(config.uneven_light)
        images = images + F.interpolate(regions, images.shape[2:], mode="bilinear", align_corners=True)
    if config.glare:
        images = images + _sample_glare(config.glare, len(images), images.shape[-1], images.device)
    if config.sharpness:
        images = images + sample_symmetric(config.sharpness) * (images - blur(images))
    mean = images.mean((1, 2, 3), keepdim=True)
    images = (images - mean) * (1 + sample_symmetric(config.contrast)) + mean
    images = images * (1 + sample_symmetric(config.brightness))
    if config.noise:
        images = images + torch.randn_like(images) * sample_symmetric(config.noise)
    return images.clamp(0, 1)


def _augment_local_contrast(images: Tensor, fraction: float) -> Tensor:
    """Equalize the first `fraction` of a shuffled batch, partly per tile (CLAHE) and partly per image."""
    count = int(fraction * len(images) + torch.rand(()))
    clahe_count = round(count * 0.6)
    tile_count = int(torch.randint(3, 9, ()))
    limits = 1 + 3 * torch.rand(clahe_count, 1, 1, 1, device=images.device)
    per_tile = _equalize_tiles(images[:clahe_count], tile_count, limits)
    return torch.cat([per_tile, _equalize_tiles(images[clahe_count:count], 1, 4.0), images[count:]])


def _equalize_tiles(images: Tensor, tile_count: int, limit: Tensor | float) -> Tensor:
    """Equalize the histogram of each of `tile_count`×`tile_count` tiles, with a slope of at most `limit`."""
    if not len(images):
        return images
    count, size, gray = len(images), images.shape[-1], images[:, 0].clamp(0, 1)
    tile = torch.arange(size, device=images.device) * tile_count // size
    bins = ((tile[:, None] * tile_count + tile) * BIN_COUNT + (gray * (BIN_COUNT - 1e-3)).long()).flatten(1)
    counts = gray.new_zeros(count, tile_count * tile_count * BIN_COUNT).scatter_add_(1, bins, gray.new_ones(bins.shape))
    counts = counts.view(count, tile_count, tile_count, BIN_COUNT)
    frequencies = (counts / counts.sum(-1, keepdim=True).clamp(min=1)).clamp(max=limit / BIN_COUNT)
    curves = F.pad((frequencies + (1 - frequencies.sum(-1, keepdim=True)) / BIN_COUNT).cumsum(-1), (1, 0))

    # Trilinear sampling interpolates the curves between gray levels and between the tile centers.
    positions = _make_pixel_centers(size, images.device).clamp(1 / tile_count - 1, 1 - 1 / tile_count)
    level = (gray * 2 * BIN_COUNT + 1) / (BIN_COUNT + 1) - 1
    grid = torch.stack([level, positions.expand_as(gray), positions[:, None].expand_as(gray)], -1)
    return F.grid_sample(curves[:, None], grid[:, None], align_corners=False)[:, 0]


def _sample_glare(fraction: float, count: int, size: int, device: torch.device) -> Tensor:
    """Sample a Gaussian spot to add to `fraction` of the images."""
    x, y, radius, brightness, chance = torch.rand(5, count, 1, 1, 1, device=device)
    positions, std = (torch.arange(size, device=device) + 0.5) / size, 0.05 + 0.15 * radius
    columns, rows = (
        ((offsets / std).square() / -2).clamp(min=-20).exp() for offsets in (positions - x, positions[:, None] - y)
    )
    return (0.15 + 0.45 * brightness) * (chance < fraction) * columns * rows


def _sample_borders(fraction: float, count: int, size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Sample a mask and a fill value, usually black, that simulate untrimmed margins in `fraction` of the images."""
    uniform = torch.rand(7, count, 1, 1, 1, device=device)
    widths = (uniform[:4] * 3 - 1) * MAX_BORDER_WIDTH / 2  # a third are negative, which means no border
    left, right, top, bottom = widths * (uniform[4] < fraction)
    positions = (torch.arange(size, device=device) + 0.5) / size
    x, y = positions, positions[:, None]
    is_border = ((x < left) | (x > 1 - right)) | ((y < top) | (y > 1 - bottom))
    return is_border, uniform[5] * (uniform[6] < 0.3)


def _resample(pixels: Tensor, grid: Tensor) -> Tensor:
    images = pixels.unsqueeze(1).float()
    # Bilinear sampling reads 2×2 pixels, so finer detail is averaged first to prevent aliasing.
    while images.shape[-1] >= 4 * grid.shape[1] and images.shape[-1] % 2 == 0:
        rows = images[..., ::2, :] + images[..., 1::2, :]
        images = (rows[..., ::2] + rows[..., 1::2]) / 4
    edge = 1 - 1 / images.shape[-1]  # clamping replicates the border, on every device type
    return F.grid_sample(images, grid.clamp(-edge, edge), align_corners=False)


class CustomTransform:
    """A user's transform, invoked as `transform(images)` or `transform(images, masks)`, with validated output."""

    def __init__(self, target: str, arguments: dict[str, object], device: torch.device) -> None:
        self.target = target
        self.transform = instantiate_component({"_target_": target, **arguments}, "augment", Callable)  # type: ignore[arg-type]
        if isinstance(self.transform, nn.Module):
            self.transform.to(device)

    def __call__(self, images: Tensor, masks: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if masks is None:
            return self._validate_output(self._apply(images), images), None
        from torchvision.tv_tensors import Mask  # torchvision applies only geometric transforms to this type

        result = self._apply(images, Mask(masks))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise PneumoError(f"augment: with masks or boxes, {self.target} must return (images, masks)")
        new_images, new_masks = self._validate_output(result[0], images), self._validate_output(result[1], masks)
        if new_masks.min() < 0 or new_masks.max() > 1 + 1e-5:
            raise PneumoError(f"augment: {self.target} must keep the masks between 0 and 1")
        return new_images, new_masks

    def _apply(self, *inputs: Tensor) -> object:
        try:
            with torch.no_grad():
                return self.transform(*inputs)
        except (TypeError, ValueError, RuntimeError, IndexError) as error:
            description = "a batch of images" if len(inputs) == 1 else "(images, masks)"
            shape, reason = list(inputs[0].shape), " ".join(str(error).split())
            raise PneumoError(f"augment: {self.target} cannot take {description} of shape {shape}: {reason}") from error

    def _validate_output(self, result: object, batch: Tensor) -> Tensor:
        if not isinstance(result, Tensor) or result.shape != batch.shape or not result.is_floating_point():
            actual = type(result).__name__
            if isinstance(result, Tensor):
                actual = f"{result.dtype} of shape {list(result.shape)}"
            raise PneumoError(f"augment: {self.target} must return floats of shape {list(batch.shape)}, not {actual}")
        return result.as_subclass(Tensor).to(batch.dtype)


def split_augment(config: AugmentConfig, device: torch.device) -> tuple[AugmentConfig, CustomTransform | None]:
    """Split `config` into the built-in augmentation and the custom transform, which is built on `device`.

    A key that is also a parameter of the transform, as `brightness` is of ColorJitter, goes to the transform.
    """
    if config.target is None:
        return config, None
    factory, defaults = locate(config.target, "augment"), AugmentConfig()
    built_in, arguments = {}, config.arguments
    for name in AugmentConfig.model_fields.keys() - {"target"}:
        value = getattr(config, name)
        if has_parameter(factory, name) and value != getattr(defaults, name):
            arguments[name] = value
        else:
            built_in[name] = value
    return AugmentConfig(**built_in), CustomTransform(config.target, arguments, device)
