"""Convert a user's inputs (files, directories, bytes, PIL images, arrays) to image sources, and pixels to tensors."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pneumo.data.io.decode import ImageSource
from pneumo.data.sources.files import describe_skipped_files, iter_image_files
from pneumo.utils.errors import PneumoError, format_list
from pneumo.utils.threads import iter_batches

log = logging.getLogger(__name__)

Inputs = ImageSource | Iterable[ImageSource]


def is_single_input(inputs: Inputs) -> bool:
    """Return whether `inputs` is one image or one path, and not a collection of them."""
    if isinstance(inputs, np.ndarray):  # H×W or H×W×channels; any other array is a stack of images
        return inputs.ndim < 3 or (inputs.ndim == 3 and inputs.shape[2] <= 4)
    return isinstance(inputs, str | os.PathLike | bytes | Image.Image) or not isinstance(inputs, Iterable)


def find_inputs(inputs: Inputs) -> tuple[list[str], list[ImageSource]]:
    """Return the name and the source of each image of `inputs`, in order and with repeats.

    Directories are searched. A missing file is kept, so that it gets a row with an error.
    """
    items: list[ImageSource] = [inputs] if is_single_input(inputs) else list(inputs)  # type: ignore[list-item, arg-type]
    paths = [Path(item) for item in items if isinstance(item, str | os.PathLike)]
    if len(paths) == len(items) and not any(path.exists() for path in paths):
        raise PneumoError(f"there is no file or directory {format_list(paths)}" if paths else "no image was given")
    if len(items) == len(paths) == 1 and paths[0].suffix.lower() in (".csv", ".xlsx"):
        raise PneumoError(f"{paths[0]} is a label table: use pneumo evaluate, or pass images or directories")
    named_sources: list[tuple[str, ImageSource]] = []
    skipped_counts: Counter[str] = Counter()
    for index, item in enumerate(items):
        if isinstance(item, bytes | Image.Image | np.ndarray):
            named_sources.append((f"<image {index}>", item))
        elif not isinstance(item, str | os.PathLike):
            raise PneumoError(
                f"an image must be a path, bytes, a PIL image or a NumPy array, got {type(item).__name__}"
            )
        else:
            path = Path(item)
            files = list(iter_image_files(path, skipped_counts)) if path.is_dir() else [path]
            if not files:
                raise PneumoError(f"{item} contains no images")
            named_sources += [(str(file), str(file)) for file in files]
    if skipped_counts:
        log.info(describe_skipped_files(skipped_counts))
    return [name for name, _ in named_sources], [source for _, source in named_sources]


def to_images(pixels: np.ndarray, device: torch.device | None = None) -> Tensor:
    """Convert uint8 N×S×S `pixels` to float N×1×S×S in [0, 1]. They move to `device` as bytes, which is faster."""
    return torch.from_numpy(pixels).to(device)[:, None].float().div_(255)


def map_images(function: Callable[[Tensor], np.ndarray], pixels: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Apply `function`, which returns one result per image, to these `rows` of `pixels` in batches."""
    results = None
    for indices in iter_batches(np.arange(len(rows)), 32):
        batch = function(to_images(pixels[rows[indices]]))
        if results is None:  # preallocated: concatenating the batches would take twice the memory
            results = np.empty((len(rows), *batch.shape[1:]), batch.dtype)
        results[indices] = batch
    assert results is not None
    return results
