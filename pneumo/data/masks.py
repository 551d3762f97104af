"""Segmentation targets, from mask files or from boxes."""

from pathlib import Path

import numpy as np
import pandas as pd

from pneumo.config.preprocessing import Preprocessing
from pneumo.data.cache import load_cached_masks
from pneumo.utils.errors import PneumoError, format_list


class BoxMasks:
    """Masks that are rasterized from boxes on demand, and indexed like an array.

    Args:
        table: Sample rows with `boxes`.
        image_size: The width and height of a mask.
    """

    def __init__(self, table: pd.DataFrame, image_size: int) -> None:
        self.image_size = image_size
        self.corners: dict[int, list[np.ndarray]] = {row: [] for row in table.index}
        for image in table[table.width > 0].itertuples():  # an unreadable image has no size
            start, stop = np.reshape(image.crop_box, (2, 2))
            for x, y, width, height in image.boxes:
                box = np.array([[x, y], [x + width, y + height]]).clip(0, [image.width, image.height])
                if (box[1] <= box[0]).any():
                    raise PneumoError(
                        f"a box of {image.path} lies outside its {image.width}×{image.height} pixels, or has no area. "
                        "Fix it; or, for a classifier, add \"data.columns.x=''\" to ignore the boxes"
                    )
                scaled = ((box - start) * (image_size / (stop - start))).clip(0, image_size)
                if (scaled[1] > scaled[0]).all():  # otherwise it is outside the crop box
                    top_left, bottom_right = scaled.round().astype(int)
                    top_left = np.minimum(top_left, image_size - 1)
                    bottom_right = np.maximum(bottom_right, top_left + 1)  # a small box keeps one pixel
                    self.corners[image.Index].append(np.concatenate([top_left, bottom_right]))

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        masks = np.zeros((len(rows), self.image_size, self.image_size), np.uint8)
        for mask, row in zip(masks, rows, strict=True):
            for left, top, right, bottom in self.corners[row]:
                mask[top:bottom, left:right] = 1
        return masks


def load_masks(source: Path, root: Path, table: pd.DataFrame, preprocessing: Preprocessing) -> np.ndarray | BoxMasks:
    """Return the mask of each row of `table`, from mask files or else from boxes.

    Args:
        source: The label table or the directory, which identifies the cache.
        root: The directory that mask paths are relative to.
        table: The sample rows of `source`.
        preprocessing: The preprocessing of the images.
    """
    if "mask" not in table:
        if "boxes" not in table:
            raise PneumoError(f"{source} needs a mask column, or x, y, width and height, for a U-Net")
        paths_without_box = table.path[(table.target > 0) & (table.boxes.map(len) == 0)]
        if len(paths_without_box):
            raise PneumoError(f"{source} has no box for the positive {format_list(paths_without_box)}")
        return BoxMasks(table, preprocessing.image_size)
    crop_boxes = [crop_box if any(crop_box) else None for crop_box in table.crop_box]  # an unreadable image has none
    masks, mask_metadata = load_cached_masks(source, [root / path for path in table["mask"]], crop_boxes, preprocessing)
    errors = [
        f"{image['mask']} ({mask['error']})"
        if mask["error"]
        else f"{image['mask']} is {mask['width']}×{mask['height']}, its image {image['width']}×{image['height']}"
        for image, mask in zip(table.to_dict("records"), mask_metadata.to_dict("records"), strict=True)
        if not image["error"] and (image["width"], image["height"]) != (mask["width"], mask["height"])
    ]
    if errors:
        raise PneumoError(f"unusable masks in {root}: {format_list(errors, 50)}")
    return masks
