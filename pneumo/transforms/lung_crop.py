"""The lung segmenter, a small U-Net, and the lung crop. `pneumo train-finder` trains the packaged weights."""

from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

PACKAGED_WEIGHTS = Path(__file__).parents[1] / "weights" / "lung_segmenter.pt"
INPUT_SIZE = 64
WIDTHS = (16, 32, 48, 64)

# Stored models depend on the following values, so a change requires a new preprocessing step.
# A bounding box excludes this fraction of the mask at each end, so that isolated pixels do not move it.
OUTLIER_FRACTION = 0.02
# The margin at each edge, as a fraction of the bounding box: for the second pass, and for the final crop.
COARSE_MARGIN, CROP_MARGIN = 0.3, 0.14
# Lungs are detected if the pixels above MIN_PROBABILITY cover these fractions of the crop and of the image.
MIN_CROP_COVERAGE, MIN_IMAGE_COVERAGE = 0.25, 0.01
MIN_PROBABILITY = 0.9
# Smaller images, such as MedMNIST's of 28 pixels, have too little detail to be cropped.
MIN_IMAGE_SIZE = 40
# The crop's levels are estimated from GRID_SIZE×GRID_SIZE central pixels, with CLIP_FRACTION at each end.
GRID_SIZE, CLIP_FRACTION = 32, 0.01

# The lungs are incomplete if the crop's first or last row holds this fraction of their maximum width,
MAX_EDGE_WIDTH = 0.75
# or if this fraction of their height has no mediastinum within CENTRAL_COLUMNS of the 32×32 mask: it is a single lung.
MAX_UNDIVIDED_HEIGHT = 0.4
CENTRAL_COLUMNS = slice(10, 22)


class LungSegmenter(nn.Module):
    """Map N×1×H×W grayscale images of any intensity scale to N×1×32×32 lung logits.

    It is trained with `batch_norm`, which is then folded into the convolutions. Checkpoints store its weights, so a
    change to its layers needs a migration.
    """

    def __init__(self, batch_norm: bool = False) -> None:
        super().__init__()
        build_block = partial(_build_conv_block, batch_norm=batch_norm)
        self.down = nn.ModuleList(
            nn.Sequential(*build_block(in_channels, out_channels, stride=2), *build_block(out_channels, out_channels))
            for in_channels, out_channels in pairwise((1, *WIDTHS))
        )
        self.narrow = nn.ModuleList(
            nn.Conv2d(in_channels, out_channels, 1) for in_channels, out_channels in pairwise(WIDTHS[::-1])
        )
        self.up = nn.ModuleList(nn.Sequential(*build_block(width, width)) for width in WIDTHS[-2::-1])
        self.output = nn.Conv2d(WIDTHS[0], 1, 1)

    def forward(self, images: Tensor) -> Tensor:
        values = F.interpolate(images, (INPUT_SIZE, INPUT_SIZE), mode="bilinear", antialias=True)
        values = values - values.mean((2, 3), keepdim=True)
        values = values / (values.square().mean((2, 3), keepdim=True) + 1e-5).sqrt()
        skip_connections = []
        for stage in self.down:
            values = stage(values)
            skip_connections.append(values)
        for narrow, stage, skip in zip(self.narrow, self.up, skip_connections[-2::-1], strict=True):
            values = stage(F.interpolate(narrow(values), scale_factor=2.0) + skip)
        return self.output(values).float()


def read_packaged_weights() -> dict[str, Tensor]:
    """Read the state dict of the packaged segmenter."""
    return torch.load(PACKAGED_WEIGHTS, weights_only=True)


def load_lung_segmenter(weights: dict[str, Tensor]) -> LungSegmenter:
    """Build a frozen segmenter from the state dict `weights`."""
    with torch.random.fork_rng([]):  # initialization must not advance the caller's random state
        segmenter = LungSegmenter()
    segmenter.load_state_dict(weights)
    return segmenter.eval().requires_grad_(False).to(memory_format=torch.channels_last)


def _build_conv_block(in_channels: int, out_channels: int, batch_norm: bool, stride: int = 1) -> list[nn.Module]:
    norm = nn.BatchNorm2d(out_channels) if batch_norm else nn.Identity()
    conv = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=not batch_norm)
    return [conv, norm, nn.ReLU(inplace=True)]


class Crops(NamedTuple):
    images: Tensor  # N×1×S×S in [0, 1]
    boxes: Tensor  # N×4: left, top, right, bottom, as fractions of the uncropped image
    has_lungs: Tensor  # N booleans. An image in which no lungs are detected stays uncropped.


class LungCrop(nn.Module):
    """Crop images to the lungs that `segmenter` detects, and normalize their intensity."""

    def __init__(self, segmenter: LungSegmenter) -> None:
        super().__init__()
        self.segmenter = segmenter

    def forward(self, images: Tensor, original_sizes: Tensor) -> Crops:
        """Crop N×1×S×S `images` in [0, 1]. `original_sizes` is the shorter dimension of each before resizing."""
        full_boxes = torch.cat([torch.zeros_like(images[:, 0, 0, :2]), torch.ones_like(images[:, 0, 0, :2])], 1)
        # In a screenshot, the lungs are only a few mask pixels wide, so a second pass segments a coarse crop.
        coarse_boxes = _find_bounding_boxes(self.segmenter(images).sigmoid(), full_boxes, COARSE_MARGIN)
        lungs = self.segmenter(_resample_boxes(images, coarse_boxes, 2 * INPUT_SIZE)).sigmoid()
        boxes = _find_bounding_boxes(lungs, coarse_boxes, CROP_MARGIN)

        lung_area = (lungs > MIN_PROBABILITY).float().mean((1, 2, 3)) * _compute_area(coarse_boxes)
        has_lungs = (lung_area > MIN_CROP_COVERAGE * _compute_area(boxes)) & (lung_area > MIN_IMAGE_COVERAGE)
        has_lungs = has_lungs & (original_sizes >= MIN_IMAGE_SIZE)
        crops = _normalize_intensity(_resample_boxes(images, boxes, images.shape[-1]))
        crops = torch.where(has_lungs[:, None, None, None], crops, images)
        return Crops(crops, torch.where(has_lungs[:, None], boxes, full_boxes), has_lungs)

    def detect_incomplete_lungs(self, crops: Tensor) -> Tensor:
        """Return whether much of the lungs is outside the image, for each of the N×1×S×S `crops` from `forward`.

        Complete lungs taper at the apex and the base, so they pass even where they touch the edge of the image.
        """
        lungs = self.segmenter(crops).sigmoid()[:, 0]
        widths, heights = lungs.sum(2), lungs.sum(1)
        edge_width = torch.maximum(widths[:, 0], widths[:, -1])
        undivided_height = lungs[:, :, CENTRAL_COLUMNS].amin(2).sum(1)
        is_truncated = edge_width > MAX_EDGE_WIDTH * widths.amax(1)
        return is_truncated | (undivided_height > MAX_UNDIVIDED_HEIGHT * heights.amax(1))


def _resample_boxes(images: Tensor, boxes: Tensor, size: int) -> Tensor:
    """Resample the fractional `boxes` of `images` to `size`×`size`."""
    positions = (torch.arange(size, device=images.device) + 0.5) / size
    start, stop = boxes[:, :2, None], boxes[:, 2:, None]
    edge = 1 - 1 / images.shape[-1]  # the centers of the outermost pixels
    x, y = (2 * (start + positions * (stop - start)) - 1).clamp(-edge, edge).unbind(1)
    # Two planes are written faster than pairs of x and y.
    planes = torch.stack([x[:, None, :].expand(-1, size, -1), y[:, :, None].expand(-1, -1, size)], 1)
    return F.grid_sample(images, planes.permute(0, 2, 3, 1), align_corners=False)


def compose_crop_boxes(outer_boxes: Tensor, boxes: Tensor) -> Tensor:
    """Convert fractional boxes to the original's pixels, with a width and height of at least 1.

    Args:
        outer_boxes: N×4 integers, the region of each original that its uncropped image shows.
        boxes: N×4 fractions of `outer_boxes`.
    """
    origin, size = outer_boxes[:, :2], outer_boxes[:, 2:] - outer_boxes[:, :2]
    start = origin + (boxes[:, :2] * size).round().long()
    stop = origin + (boxes[:, 2:] * size).round().long()
    return torch.cat([start, stop.maximum(start + 1)], 1)


def _find_bounding_boxes(lungs: Tensor, region: Tensor, margin: float) -> Tensor:
    """Bound the probabilities `lungs`, which cover `region` of each image. Add `margin`, and clip to the image."""
    weights = (lungs[:, 0] - 0.3).relu() + 1e-6
    profiles = torch.stack([weights.sum(1), weights.sum(2)], 1)  # along x and along y
    start, stop = _compute_quantile(profiles, OUTLIER_FRACTION), _compute_quantile(profiles, 1 - OUTLIER_FRACTION)
    padding = margin * (stop - start)
    origin, size = region[:, :2], region[:, 2:] - region[:, :2]
    return torch.cat([origin + (start - padding) * size, origin + (stop + padding) * size], 1).clamp(0, 1)


def _compute_quantile(profiles: Tensor, fraction: float) -> Tensor:
    """Return the coordinate in [0, 1] before which `fraction` of each profile lies, interpolated between pixels."""
    remaining = fraction * profiles.sum(-1, keepdim=True) - (profiles.cumsum(-1) - profiles)
    return (remaining / profiles).clamp(0, 1).mean(-1)


def _compute_area(boxes: Tensor) -> Tensor:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def _normalize_intensity(crops: Tensor) -> Tensor:
    """Normalize `crops` to 8-bit levels in [0, 1]. Only the center sets the levels, not markers or the background."""
    size = crops.shape[-1]
    indices = torch.linspace(0.12 * size, 0.88 * size, GRID_SIZE, device=crops.device).long()
    values = crops.index_select(2, indices).index_select(3, indices).flatten(2)
    clip_count = round(CLIP_FRACTION * GRID_SIZE**2)
    low = values.topk(clip_count, largest=False).values.mean(2)[..., None, None]
    high = values.topk(clip_count).values.mean(2)[..., None, None]
    padding = 0.05 * (high - low)
    gain = 255 / (high - low + 2 * padding).clamp(min=1e-3)
    return (crops - low).add_(padding).mul_(gain).round_().clamp_(0, 255).div_(255)  # in place, as these are large
