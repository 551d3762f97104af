"""A model's preprocessing steps as a module that can be exported to ONNX.

Intensity levels, margins and the lung crop share their code with decoding. Only Pillow's resize is reimplemented.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from pneumo.config.preprocessing import CropToLungs, Preprocessing
from pneumo.data.io.pipeline import load_crop_module
from pneumo.transforms.lung_crop import compose_crop_boxes
from pneumo.transforms.preprocessing import (
    Levels,
    Span,
    find_content_region,
    find_levels,
    get_full_span,
    stretch_intensity,
)


class PreprocessedBatch(NamedTuple):
    images: Tensor  # N×1×S×S in [0, 1]
    rows: Span  # the crop box in the original images
    columns: Span
    no_lungs: Tensor  # N booleans: the lungs were not found, or are incomplete

    def map_to_originals(self, maps: Tensor, originals: Tensor) -> Tensor:
        """Resample N×1×S×S `maps` to the size of `originals`, with 0 outside the crop box."""
        row_weights = _compute_inverse_weights(self.rows, originals.shape[2], maps.shape[2])
        column_weights = _compute_inverse_weights(self.columns, originals.shape[3], maps.shape[3])
        return (row_weights @ maps[:, 0] @ column_weights.mT)[:, None]


class OnnxPreprocessor(nn.Module):
    """Preprocess N×1×H×W grayscale of any size and range. Shapes cannot depend on pixels, so spans replace cropping."""

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.preprocessing = preprocessing
        self.crop = load_crop_module(preprocessing.lung_crop) if preprocessing.lung_crop else None

    def forward(self, images: Tensor) -> PreprocessedBatch:
        values, size = images[:, 0], self.preprocessing.image_size
        rows, columns = get_full_span(values, 1), get_full_span(values, 2)
        levels, is_uint8 = None, False
        no_lungs = torch.zeros_like(values[:, 0, 0], dtype=torch.bool)
        for step in self.preprocessing.steps:
            if step == "trim_margins":
                rows, columns, levels = find_content_region(values)
            elif step == "stretch_levels":
                values, is_uint8 = stretch_intensity(values, levels or find_levels(values, rows, columns)), True
            elif step == "squash":
                values = _resize_region(values, rows, columns, size, is_uint8)
            elif step == "stretch_range":
                values = stretch_intensity(values, Levels(values.amin((1, 2))[:, None], values.amax((1, 2))[:, None]))
            elif isinstance(step, CropToLungs):
                assert self.crop is not None
                min_sizes = torch.minimum(rows.stop - rows.start, columns.stop - columns.start)[:, 0]
                crops = self.crop(values[:, None] / 255, min_sizes)
                values = crops.images[:, 0] * 255
                no_lungs = ~crops.has_lungs | self.crop.detect_incomplete_lungs(crops.images)
                content_boxes = torch.cat([columns.start, rows.start, columns.stop, rows.stop], 1)
                left, top, right, bottom = compose_crop_boxes(content_boxes, crops.boxes).split(1, 1)
                rows, columns = Span(top, bottom), Span(left, right)
        return PreprocessedBatch(values[:, None] / 255, rows, columns, no_lungs)


def _resize_region(values: Tensor, rows: Span, columns: Span, size: int, is_uint8: bool) -> Tensor:
    row_weights, column_weights = (
        _compute_resize_weights(rows, values.shape[1], size),
        _compute_resize_weights(columns, values.shape[2], size),
    )
    if not is_uint8:
        return row_weights @ (values @ column_weights.mT)
    # For uint8, Pillow rounds half up after each of the two directions.
    return (row_weights @ (values @ column_weights.mT + 0.5).floor() + 0.5).floor()


def _compute_resize_weights(span: Span, length: int, size: int) -> Tensor:
    """Return the N×size×length weights of Pillow's bilinear resize from `span` to `size`."""
    weights = _compute_kernel(span, length, size)
    return weights / weights.sum(2, keepdim=True)


def _compute_inverse_weights(span: Span, length: int, size: int) -> Tensor:
    """Return the N×length×size weights of the resize from `size` back to `span`."""
    weights = _compute_kernel(span, length, size).mT
    return weights / weights.sum(2, keepdim=True).clamp(min=1e-9)


def _compute_kernel(span: Span, length: int, size: int) -> Tensor:
    """Return N×size×length triangular weights between the `size` cells of `span` and the pixels; 0 outside `span`."""
    start, stop, positions = span.start[:, None], span.stop[:, None], torch.arange(length)
    cell_size = (stop - start).float() / size
    centers = (torch.arange(size)[:, None] + 0.5) * cell_size
    weights = (1 - (positions - start + 0.5 - centers).abs() / cell_size.clamp(min=1)).relu()
    return weights * ((positions >= start) & (positions < stop))
