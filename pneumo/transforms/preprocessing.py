"""Per-image preprocessing: margin trimming, intensity normalization and resizing.

The functions that take N×H×W batches accept NumPy arrays for decoding, and tensors for ONNX export. They therefore use
only operations whose output shapes do not depend on the pixel values.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from pneumo.config.preprocessing import Step

Array = Any  # an ndarray or a Tensor
CropBox = tuple[int, int, int, int]  # left, top, right, bottom

# Intensity levels are estimated from GRID_SIZE×GRID_SIZE pixels, of which CLIP_FRACTION is clipped at each end.
GRID_SIZE = 96
CLIP_FRACTION = 0.01
# The central range excludes TAIL_FRACTION at each end. Values over OUTLIER_FENCE ranges outside it are not anatomy.
TAIL_FRACTION = 0.05
OUTLIER_FENCE = 0.5
# A smaller range, relative to the white level, is only rounding error.
MIN_RELATIVE_RANGE = 1e-5
# Replaces excluded pixels, so that they sort last.
SENTINEL = float(np.finfo(np.float32).max) / 4

# A line (a row or a column) is represented by SAMPLES_PER_LINE pixels, without its outliers and marker pixels.
SAMPLES_PER_LINE = 64
MAX_OUTLIERS = 2
MAX_MARKER_PIXELS = 16
# A margin line deviates from its median by at most this fraction of the image's contrast.
FLAT_TOLERANCE = 0.02
# JPEG ringing extends up to one block from an edge. So a line may deviate by RINGING_TOLERANCE if the line one block
# further inward deviates EDGE_RATIO times as much.
JPEG_BLOCK_SIZE = 8
RINGING_TOLERANCE = 0.06
EDGE_RATIO = 4
# Most margins are thin, so decoding first examines this many rows at each end. An ONNX graph examines all rows.
EDGE_ROW_COUNT = 3 * JPEG_BLOCK_SIZE
# Each iteration removes one or two nested margins.
MAX_ITERATIONS = 5
# No margin is trimmed if fewer lines would remain.
MIN_CONTENT_SIZE = 16


class Span(NamedTuple):
    """A half-open index range for each image of a batch. Both ends are N×1 integers."""

    start: Array
    stop: Array


class Levels(NamedTuple):
    """The black and the white level of each image of a batch, both N×1."""

    low: Array
    high: Array


def apply_steps(
    pixels: np.ndarray, steps: Iterable[Step], image_size: int, is_quantized: bool
) -> tuple[np.ndarray, CropBox]:
    """Apply the per-image preprocessing steps. The DICOM reader applies blacken_padding and apply_shutter.

    Args:
        pixels: An H×W image, uint8 or float32.
        steps: The steps, in order.
        image_size: The output size of the step "squash".
        is_quantized: Whether `pixels` already has 8-bit rounding error, as after downscaled JPEG decoding. Such an
            image is resized in uint8, which is faster. Others are resized in float32, so that bit depth has no effect.

    Returns:
        The preprocessed image, and the region of `pixels` that it shows.
    """
    crop_box, levels = (0, 0, pixels.shape[1], pixels.shape[0]), None
    for step in steps:
        batch = pixels[None]
        if step == "trim_margins":
            rows, columns, levels = find_content_region(batch)
            left, top, right, bottom = (end.item() for end in (columns.start, rows.start, columns.stop, rows.stop))
            pixels, crop_box = pixels[top:bottom, left:right], (left, top, right, bottom)
        elif step == "stretch_levels":  # precedes resizing, which would spread a marker far above the white level
            levels = levels or find_levels(batch, get_full_span(batch, 1), get_full_span(batch, 2))
            pixels, is_quantized = normalize_to_uint8(pixels, levels), True
        elif step == "squash":
            image = Image.fromarray(pixels if is_quantized else pixels.astype(np.float32))
            pixels = np.array(image.resize((image_size, image_size), Image.Resampling.BILINEAR))
        elif step == "stretch_range":
            batch = batch.astype(np.float32)
            extremes = Levels(batch.min((1, 2))[:, None], batch.max((1, 2))[:, None])
            pixels, is_quantized = normalize_to_uint8(batch[0], extremes), True
    return pixels, crop_box


def normalize_to_uint8(pixels: np.ndarray, levels: Levels) -> np.ndarray:
    """Map the `levels` of the H×W image `pixels` to 0 and 255."""
    if pixels.dtype != np.uint8:
        return stretch_intensity(pixels[None], levels)[0].astype(np.uint8)
    # A lookup table is faster than arithmetic on every pixel.
    table = stretch_intensity(np.arange(256, dtype=np.float32).reshape(1, 1, -1), levels).astype(np.uint8).tobytes()
    return np.frombuffer(pixels.tobytes().translate(table), np.uint8).reshape(pixels.shape)


def stretch_intensity(images: Array, levels: Levels) -> Array:
    """Map the `levels` of N×H×W `images` to 0 and 255, as rounded floats. A constant image becomes black."""
    xp = _get_namespace(images)
    low, high = levels.low[:, None], levels.high[:, None]
    is_constant = high - low <= MIN_RELATIVE_RANGE * abs(high)
    gain = xp.where(is_constant, 0, 255 / xp.where(is_constant, 1, high - low))
    return xp.floor((images - low) * gain + 0.5).clip(0, 255)


def find_levels(images: Array, rows: Span, columns: Span) -> Levels:
    """Estimate the levels of N×H×W `images` within `rows` and `columns`, ignoring markers, padding and outliers."""
    xp = _get_namespace(images)
    grid = _sample_pixels(images, _sample_indices(rows, GRID_SIZE), _sample_indices(columns, GRID_SIZE))
    ordered = _sort_last_axis(grid.reshape(-1, GRID_SIZE**2))
    minimum, median, maximum = ordered[:, :1], ordered[:, GRID_SIZE**2 // 2, None], ordered[:, -1:]

    # Markers, padding and wide margins each have a single value: the maximum, the minimum or the median.
    # A marker's neighbors are excluded too, because compression and resizing blur its edge.
    is_marker = _dilate(_dilate(grid == maximum[:, None]).mT).mT
    is_excluded = is_marker | (grid == minimum[:, None]) | (grid == median[:, None])
    ordered = _sort_last_axis(xp.where(is_excluded, SENTINEL, grid).reshape(-1, GRID_SIZE**2))

    pixel_count = _count_true(ordered < SENTINEL)
    central = _get_quantiles(ordered, Span(pixel_count * 0, pixel_count), TAIL_FRACTION)
    fence = OUTLIER_FENCE * (central.high - central.low)
    inliers = Span(_count_true(ordered < central.low - fence), _count_true(ordered <= central.high + fence))
    low, high = _get_quantiles(ordered, inliers, CLIP_FRACTION)
    return Levels(xp.where(low < high, low, minimum), xp.where(low < high, high, maximum))


def find_content_region(images: Array) -> tuple[Span, Span, Levels]:
    """Return the rows and the columns inside the uniform margins of N×H×W `images`, and the levels of that region."""
    rows, columns = get_full_span(images, 1), get_full_span(images, 2)
    levels = find_levels(images, rows, columns)
    # Each iteration restarts from the edges, which reverts a trim that was caused by a margin's contrast.
    for _ in range(MAX_ITERATIONS):
        previous = (*rows, *columns)
        rows = _find_content_rows(images, columns, levels)
        columns = _find_content_rows(images.mT, rows, levels)
        if isinstance(images, np.ndarray) and np.array_equal(previous, (*rows, *columns)):
            break  # an ONNX graph runs all iterations, with the same result
        levels = find_levels(images, rows, columns)
    return rows, columns, levels


def get_full_span(images: Array, axis: int) -> Span:
    """Return the span that covers `axis` of N×H×W `images`."""
    xp = _get_namespace(images)
    zero = xp.zeros_like(images[:, 0, :1], dtype=xp.int64)
    return Span(zero, zero + images.shape[axis])


def _find_content_rows(images: Array, columns: Span, levels: Levels) -> Span:
    xp, height = _get_namespace(images), images.shape[1]
    column_indices, zero = _sample_indices(columns, SAMPLES_PER_LINE), columns.start * 0

    def measure_rows(row_indices: Array) -> Array:
        return _compute_deviations(_sample_pixels(images, zero + row_indices, column_indices), levels)

    counts = None
    if xp is np and height > EDGE_ROW_COUNT:
        offsets = np.arange(EDGE_ROW_COUNT)
        deviations = measure_rows(np.concatenate([offsets, height - 1 - offsets]))
        counts = _count_margin_lines(deviations.reshape(-1, 2, EDGE_ROW_COUNT), levels)
    if counts is None or counts.max() >= EDGE_ROW_COUNT - JPEG_BLOCK_SIZE:
        deviations = measure_rows(xp.arange(height))
        counts = _count_margin_lines(xp.stack([deviations, xp.flip(deviations, (1,))], 1), levels)
    top, bottom = counts[:, :1], counts[:, 1:]
    is_valid = (height - top - bottom >= MIN_CONTENT_SIZE) & (xp.maximum(top, bottom) < height - JPEG_BLOCK_SIZE)
    return Span(xp.where(is_valid, top, zero), height - xp.where(is_valid, bottom, zero))


def _compute_deviations(lines: Array, levels: Levels) -> Array:
    """Compute each line's maximum absolute deviation from its median, ignoring markers and MAX_OUTLIERS pixels."""
    low, high = levels.low[:, None], levels.high[:, None]
    deviations = abs(lines - _sort_last_axis(lines)[..., SAMPLES_PER_LINE // 2, None])
    is_extreme = _dilate((lines > high) | (lines < low - OUTLIER_FENCE * (high - low)))
    is_marker = is_extreme & (is_extreme.sum(2)[..., None] <= MAX_MARKER_PIXELS)
    return _sort_last_axis(_get_namespace(lines).where(is_marker, 0, deviations))[..., -1 - MAX_OUTLIERS]


def _count_margin_lines(deviations: Array, levels: Levels) -> Array:
    """Count the lines before the first that exceeds the tolerance. `deviations` is N×2×L: inward from both ends."""
    xp = _get_namespace(deviations)
    padding = xp.zeros((deviations.shape[0], 2, JPEG_BLOCK_SIZE), dtype=xp.float32)
    next_block = xp.concatenate([deviations, padding], axis=2)[..., JPEG_BLOCK_SIZE:]
    contrast = (levels.high - levels.low)[:, None]
    tolerance = xp.minimum(xp.maximum(next_block / EDGE_RATIO, FLAT_TOLERANCE * contrast), RINGING_TOLERANCE * contrast)
    return ((deviations > tolerance).cumsum(2) == 0).sum(2)


def _get_quantiles(ordered: Array, span: Span, fraction: float) -> Levels:
    """Return the quantiles `fraction` and 1 - `fraction` of `span` in the sorted values `ordered`."""
    offset = (span.stop - span.start) // round(1 / fraction)
    image_indices = _get_namespace(ordered).arange(ordered.shape[0])[:, None]
    high_indices = (span.stop - 1 - offset).clip(0)
    return Levels(ordered[image_indices, span.start + offset], ordered[image_indices, high_indices])


def _sample_indices(span: Span, count: int) -> Array:
    """Return N×count indices: the centers of `count` equal parts of `span`."""
    odd_numbers = _get_namespace(span.start).arange(1, 2 * count, 2)
    return span.start + odd_numbers * (span.stop - span.start) // (2 * count)


def _sample_pixels(images: Array, rows: Array, columns: Array) -> Array:
    """Return the float pixels at the outer product of each image's `rows` and `columns`."""
    if isinstance(images, np.ndarray):
        return np.array([image[y].take(x, 1) for image, y, x in zip(images, rows, columns, strict=True)], np.float32)
    # Columns are gathered first, because an ONNX graph selects few columns and all rows.
    selected = images.gather(2, columns[:, None, :].expand(-1, images.shape[1], -1))
    return selected.gather(1, rows[:, :, None].expand(-1, -1, columns.shape[1]))


def _dilate(mask: Array) -> Array:
    """Dilate the boolean `mask` by one element along the last axis."""
    padded = _get_namespace(mask).concatenate([mask[..., :1], mask, mask[..., -1:]], axis=-1)
    return padded[..., :-2] | mask | padded[..., 2:]


def _count_true(mask: Array) -> Array:
    return mask.sum(1)[:, None]


def _sort_last_axis(values: Array) -> Array:
    return np.sort(values) if isinstance(values, np.ndarray) else values.sort().values


def _get_namespace(values: Array) -> Any:
    """Return the array library of `values`: numpy or torch."""
    if isinstance(values, np.ndarray):
        return np
    import torch

    return torch
