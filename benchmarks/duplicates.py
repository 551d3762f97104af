"""Measure the recall, false matches and time of duplicate detection: python benchmarks/duplicates.py DIRECTORY..."""

import io
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from pneumo.config.preprocessing import Preprocessing
from pneumo.data.duplicates import compute_signatures, find_near_duplicates
from pneumo.data.io.decode import decode_image
from pneumo.data.sources.files import iter_image_files

DUPLICATE_COUNT = 200
Transform = Callable[[Image.Image], Image.Image]


def make_crop(left: float, top: float, right: float, bottom: float) -> Transform:
    def crop(image: Image.Image) -> Image.Image:
        box = np.array([left, top, 1 - right, 1 - bottom]) * (image.size * 2)
        return image.crop(tuple(box.round()))

    return crop


def make_rotation(degrees: float) -> Transform:
    return lambda image: image.rotate(degrees, Image.Resampling.BILINEAR)


TRANSFORMS: dict[str, Transform] = {
    "half the size": lambda image: image.reduce(2),
    "mirrored": ImageOps.mirror,
    "5% cropped at the left": make_crop(0.05, 0, 0, 0),
    "5% cropped at the bottom": make_crop(0, 0, 0, 0.05),
    "2.5% cropped at each edge": make_crop(0.025, 0.025, 0.025, 0.025),
    "5% cropped at each edge": make_crop(0.05, 0.05, 0.05, 0.05),
    "rotated by 3°": make_rotation(3),
    "rotated by 5°": make_rotation(-5),
    "rotated by 3°, 5% cropped at each edge": lambda image: make_crop(0.05, 0.05, 0.05, 0.05)(make_rotation(3)(image)),
    "10% cropped at each edge": make_crop(0.1, 0.1, 0.1, 0.1),
    "rotated by 10°": make_rotation(10),
}


def make_duplicate(file: Path, transform: Transform) -> np.ndarray:
    saved = io.BytesIO()
    transform(Image.open(file).convert("L")).save(saved, "JPEG", quality=85)
    return decode_image(saved.getvalue(), Preprocessing()).pixels


def main(directories: list[str]) -> None:
    files = [file for directory in directories for file in iter_image_files(Path(directory))]
    pixels = np.stack([decode_image(file, Preprocessing()).pixels for file in files])
    rows = np.arange(len(files))
    for count in (len(rows) // 4, len(rows) // 2, len(rows)):
        start_time = time.process_time()
        signatures = compute_signatures(pixels, rows[:count])
        pairs = find_near_duplicates(pixels, rows[:count], signatures, is_self_search=True)
        print(f"{count} images: {time.process_time() - start_time:.1f} s")
    for first, second in pairs:
        if not np.array_equal(pixels[first], pixels[second]):
            print(f"Near duplicates: {files[first]} and {files[second]}")

    chosen = np.random.default_rng(1).choice(rows, DUPLICATE_COUNT, replace=False)
    mixed_rows = np.arange(2 * DUPLICATE_COUNT)
    print("Transform: recall within one set; recall against the fingerprints of all originals")
    for name, transform in TRANSFORMS.items():
        duplicates = np.stack([make_duplicate(files[row], transform) for row in chosen])
        mixed = np.concatenate([pixels[chosen], duplicates])
        within = find_near_duplicates(mixed, mixed_rows, compute_signatures(mixed, mixed_rows), is_self_search=True)
        across = find_near_duplicates(duplicates, np.arange(DUPLICATE_COUNT), signatures)
        within_count = (within[:, 1] - within[:, 0] == DUPLICATE_COUNT).sum()
        is_original = [np.array_equal(pixels[chosen[duplicate]], pixels[row]) for duplicate, row in across]
        across_count = len(set(across[is_original, 0]))
        recalls = f"{within_count / DUPLICATE_COUNT:.1%}; {across_count / DUPLICATE_COUNT:.1%}"
        print(f"{name}: {recalls}; {is_original.count(False)} false matches")


if __name__ == "__main__":
    main(sys.argv[1:])
