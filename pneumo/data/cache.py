"""Cache decoded images in a memory-mapped uint8 array, with a JSON index of their metadata."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from filelock import FileLock

from pneumo.config.preprocessing import Preprocessing
from pneumo.data.io.decode import DECODING_VERSION, DecodedImage, decode_images, decode_masks, read_display_pixels
from pneumo.data.io.pipeline import crop_images, preprocess_images
from pneumo.transforms.perturbations import PERTURBATION_VERSION, SOURCE_IMAGE_SIZE, perturb_pixels
from pneumo.transforms.preprocessing import CropBox
from pneumo.utils.files import (
    compute_file_stamp,
    compute_fingerprint,
    get_cache_directory,
    write_atomically,
    write_text,
)
from pneumo.utils.log import iter_with_progress
from pneumo.utils.parallel import map_in_parallel

# Metadata columns, mapped to the fields of `DecodedImage`.
FIELDS = {name: name for name in ("width", "height", "crop_box", "colorfulness", "no_lungs", "incomplete_lungs")}
FIELDS |= {"dicom_patient": "dicom_patient", "dicom_view": "view", "dicom_sex": "sex", "dicom_age": "age"}
FIELDS |= {"error": "error"}
INDEX_COLUMNS = ["stamp", "digest", "bytes", *FIELDS]
# The index file stores one list per image, so a change to INDEX_COLUMNS requires a new DECODING_VERSION.
STAMP_INDEX = INDEX_COLUMNS.index("stamp")
ERROR_INDEX = INDEX_COLUMNS.index("error")
# Each split has other perturbed images, 260 MB for a typical run. The least recently used are deleted above this size.
MAX_PERTURBED_BYTES = 2 * 10**9

# Yields the images with these row indices, in order.
Decoder = Callable[[list[int]], Iterator[DecodedImage]]


@dataclass(frozen=True)
class CacheSpec:
    """The expected contents of a cache directory. A row is decoded again when its stamp changes."""

    paths: Sequence[Path]
    stamps: list[str]
    image_size: int
    decode: Decoder
    description: str | None = "Decoding"  # of the progress bar, if there is one


def load_cached_pixels(
    source: Path, paths: Sequence[Path], preprocessing: Preprocessing
) -> tuple[np.ndarray, pd.DataFrame]:
    """Return the pixels of `paths` after `preprocessing`, and a row of metadata for each.

    Each `source` has a separate cache. Only new or changed files are decoded and cropped.
    """
    uncropped = preprocessing.drop_lung_crop()
    stamps = [compute_file_stamp(path) for path in paths]
    image_size = preprocessing.image_size

    def decode(rows: list[int]) -> Iterator[DecodedImage]:
        return decode_images([paths[row] for row in rows], uncropped)

    pixels, metadata = _load_or_rebuild(
        [str(source), uncropped.compute_key()], CacheSpec(paths, stamps, image_size, decode)
    )
    step = preprocessing.lung_crop
    if step is None:
        return pixels, metadata

    def crop(rows: list[int]) -> Iterator[DecodedImage]:
        return crop_images([paths[row] for row in rows], _iter_images(pixels, metadata.iloc[rows]), step)

    return _load_or_rebuild(
        [str(source), preprocessing.compute_key()], CacheSpec(paths, stamps, image_size, crop, "Finding the lungs")
    )


def load_cached_masks(
    source: Path, paths: Sequence[Path], crop_boxes: Sequence[CropBox | None], preprocessing: Preprocessing
) -> tuple[np.ndarray, pd.DataFrame]:
    """Return the mask files `paths`, cropped to their images' `crop_boxes`, as `load_cached_pixels` does."""
    stamps = [f"{compute_file_stamp(path)} {crop_box}" for path, crop_box in zip(paths, crop_boxes, strict=True)]
    image_size = preprocessing.image_size

    def decode(rows: list[int]) -> Iterator[DecodedImage]:
        return decode_masks([(paths[row], crop_boxes[row]) for row in rows], image_size)

    return _load_or_rebuild(
        [str(source), preprocessing.compute_key(), "masks"], CacheSpec(paths, stamps, image_size, decode)
    )


def iter_perturbed_images(
    files_by_name: Mapping[str, Collection[str]], preprocessing: Preprocessing
) -> Iterator[list[DecodedImage]]:
    """Perturb images, and preprocess the results like new files. Runs that test the same files share the results.

    Args:
        files_by_name: For some keys of PERTURBATIONS, the files to perturb.
        preprocessing: The model's preprocessing.

    Yields:
        The images of each perturbation, in order.
    """
    root = get_cache_directory() / "perturbed"
    _evict_least_recently_used(root, MAX_PERTURBED_BYTES)
    total_count = sum(map(len, files_by_name.values()))
    read_original = partial(read_display_pixels, max_size=SOURCE_IMAGE_SIZE)
    originals: dict[Path, np.ndarray] = {}

    def perturb(name: str, paths: Sequence[Path], rows: list[int]) -> Iterator[DecodedImage]:
        unread = [paths[row] for row in rows if paths[row] not in originals]
        originals.update(zip(unread, map_in_parallel(read_original, unread, total_count), strict=True))
        images = map_in_parallel(partial(perturb_pixels, name), [originals[paths[row]] for row in rows], total_count)
        return iter(preprocess_images(list(images), preprocessing, total_count))

    for name, files in files_by_name.items():
        paths = list(map(Path, files))
        stamps = [compute_file_stamp(path) for path in paths]
        key = [DECODING_VERSION, PERTURBATION_VERSION, name, preprocessing.compute_key(), stamps]
        directory = root / compute_fingerprint(key)
        spec = CacheSpec(paths, stamps, preprocessing.image_size, partial(perturb, name, paths), description=None)
        with _get_entry_lock(directory):
            pixels, metadata = _refresh_cache(directory, spec)
            with suppress(OSError):  # an empty entry has no directory
                os.utime(directory)
        yield list(_iter_images(pixels, metadata))


def _get_entry_lock(directory: Path) -> FileLock:
    """Return the lock of an evictable `directory`. Lock files outlive their entries, so entries share 256 of them."""
    return FileLock(directory.parent / "locks" / directory.name[:2])


def _evict_least_recently_used(root: Path, max_bytes: int) -> None:
    entries = []
    for directory in root.glob("?" * 16):
        with suppress(FileNotFoundError):  # another job is writing or evicting it
            size = sum(file.stat().st_size for file in directory.iterdir())
            entries.append((directory.stat().st_mtime_ns, size, directory))
    total_bytes = 0
    for _, size, directory in sorted(entries, reverse=True):
        total_bytes += size
        if total_bytes > max_bytes:
            with _get_entry_lock(directory):
                shutil.rmtree(directory, ignore_errors=True)  # Windows cannot delete a mapped file


def _iter_images(pixels: np.ndarray, metadata: pd.DataFrame) -> Iterator[DecodedImage]:
    """Yield an image for each row of `metadata`, whose index refers to `pixels`."""
    for row, fields in metadata[list(FIELDS)].rename(columns=FIELDS).to_dict("index").items():
        yield DecodedImage(pixels[row], **fields)


def _load_or_rebuild(key: list[object], spec: CacheSpec) -> tuple[np.ndarray, pd.DataFrame]:
    directory = get_cache_directory() / "pixels" / compute_fingerprint([DECODING_VERSION, *key])
    with FileLock(directory / "lock"):
        return _refresh_cache(directory, spec)


def _refresh_cache(directory: Path, spec: CacheSpec) -> tuple[np.ndarray, pd.DataFrame]:
    """Update the locked `directory` to `spec`, and return its pixels and metadata."""
    pixels, metadata = _read_cache(directory)
    if [row[STAMP_INDEX] for row in metadata] != spec.stamps or _can_decode_failed_rows(metadata, spec.decode):
        _write_cache(directory, spec, pixels, metadata)
        pixels, metadata = _read_cache(directory)
    table = pd.DataFrame(metadata, columns=INDEX_COLUMNS).drop(columns="stamp")
    return pixels, table.assign(crop_box=table.crop_box.map(tuple))


def _can_decode_failed_rows(metadata: list[list[Any]], decode: Decoder) -> bool:
    """Retry the failed rows, because the cause may be external to the file, such as a missing decoder."""
    failed = [index for index, row in enumerate(metadata) if row[ERROR_INDEX]]
    return any(not image.error for image in decode(failed))


def _read_cache(directory: Path) -> tuple[np.ndarray, list[list[Any]]]:
    try:
        index = json.loads((directory / "index.json").read_bytes())
        return np.load(directory / index["array"], mmap_mode="r"), index["facts"]
    except (FileNotFoundError, ValueError, EOFError):  # absent or truncated
        return np.empty(0, np.uint8), []


def _write_cache(directory: Path, spec: CacheSpec, old_pixels: np.ndarray, old_metadata: list[list[Any]]) -> None:
    paths, stamps, image_size = spec.paths, spec.stamps, spec.image_size
    reusable = {row[STAMP_INDEX]: index for index, row in enumerate(old_metadata) if not row[ERROR_INDEX]}
    new_images = spec.decode([row for row, stamp in enumerate(stamps) if stamp not in reusable])
    # The index names its array file and is replaced last, so the two are always consistent.
    array_file = directory / f"{compute_fingerprint([stamps, len(reusable)])}.npy"
    metadata = []
    # Avoid a memory map: on a full disk, writing through one kills the process.
    with write_atomically(array_file) as partial_file, partial_file.open("wb") as file:
        header = {"descr": "|u1", "fortran_order": False, "shape": (len(paths), image_size, image_size)}
        np.lib.format.write_array_header_1_0(file, header)
        pairs = zip(paths, stamps, strict=True)
        for path, stamp in iter_with_progress(pairs, spec.description, len(stamps)) if spec.description else pairs:
            if stamp in reusable:
                file.write(old_pixels[reusable[stamp]].tobytes())
                metadata.append(old_metadata[reusable[stamp]])
                continue
            image = next(new_images)
            data = image.pixels.tobytes()
            file.write(data)
            digest = hashlib.sha256(data).hexdigest()[:16]
            size = 0 if image.error else path.stat().st_size
            metadata.append([stamp, digest, size, *(getattr(image, name) for name in FIELDS.values())])
    write_text(directory / "index.json", json.dumps({"array": array_file.name, "facts": metadata}))
    for stale in {*directory.glob("*.npy"), *directory.glob(".*.partial")} - {array_file}:
        with suppress(PermissionError):  # Windows cannot delete a mapped file
            stale.unlink()
