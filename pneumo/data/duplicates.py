"""Find exact and near-duplicate images, using a perceptual hash called the signature.

A signature's bits are the signs of band-pass DCT coefficients of the edge orientations. Orientations are invariant to
intensity transforms, and reveal neither brightness nor edge polarity. Checkpoints store signatures, so the result of
`compute_signatures` must not change.
"""

import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd
from filelock import FileLock
from scipy.sparse import csr_array
from threadpoolctl import threadpool_limits

from pneumo.data.patients import find_equal_pairs, get_file_names
from pneumo.utils.files import compute_fingerprint, get_cache_directory, write_atomically
from pneumo.utils.log import iter_with_progress
from pneumo.utils.threads import POOL_SIZE

BITS = 512
THUMBNAIL_SIZE = 64
# Gradients in this range, in image standard deviations per pixel, have the highest weight. Weaker ones are noise, and
# stronger ones are contours that all chests have in common.
MIN_GRADIENT, MAX_GRADIENT = 0.007, 0.13
# The weight of a row or column rises from 0 to 1 between these fractions of the image's standard deviation.
MIN_LINE_STD, FULL_LINE_STD = 0.02, 0.22
# An image with a smaller standard deviation, in gray levels, is blank.
BLANK_STD = 0.01
FREQUENCIES = np.arange(20, dtype=np.float32)
# The indices of the 20×20 coefficients that are used. The lowest 20 are similar in all chests.
BAND = np.argsort(np.add.outer(FREQUENCIES**2, FREQUENCIES**2), axis=None, kind="stable")[20 : 20 + BITS // 2]
BATCH_SIZE = 32

# Part of the cache key. Increment it whenever the same images would give different pairs.
SEARCH_VERSION = 1
# The Hamming distance. Most duplicates are below 90; the closest two of 9,300 distinct radiographs are at 117.
MAX_DISTANCE = 105
MAX_CROP = 0.05
ROTATIONS = (-6, -4, -2, 2, 4, 6)
TABLE_COUNT = 96
# Bounds the cost of a query whose bucket is large.
MAX_BUCKET_COMPARISONS = 16
# The number of images whose transformed signatures each thread holds in memory.
CHUNK_SIZE = 1024
# Roboflow exports the image NAME, and each augmented version of it, as NAME.rf.HASH.
ROBOFLOW_NAME = r"^(.+)\.rf\.[0-9A-Za-z]{20,}\.\w+$"

Crop = tuple[float, float]  # the fractions removed at the two ends of an axis; a negative one pads
NO_CROP = (0.0, 0.0)


class Pixels(Protocol):
    """N×S×S grayscale images, of which only the indexed rows are read."""

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray: ...


class Geometry(NamedTuple):
    """A rotation in degrees, followed by a crop along each axis."""

    degrees: float = 0.0
    vertical: Crop = NO_CROP
    horizontal: Crop = NO_CROP


def compute_signatures(pixels: Pixels, rows: np.ndarray) -> np.ndarray:
    """Return a 64-byte signature for each of `rows` of `pixels`. That of a blank image is all zeros."""
    return _compute_transformed_signatures(pixels, rows, [Geometry()])[:, 0]


def _compute_transformed_signatures(pixels: Pixels, rows: np.ndarray, geometries: list[Geometry]) -> np.ndarray:
    """Return rows × geometries × 64 bytes: the approximate signatures of the images after each transform."""
    packed = np.zeros((len(rows), len(geometries), BITS // 8), np.uint8)
    # These products are too small to benefit from threads, which contend on a loaded machine.
    with threadpool_limits(1, "blas"):
        for start in range(0, len(rows), BATCH_SIZE):
            batch = slice(start, start + BATCH_SIZE)
            thumbnails = _make_thumbnails(pixels[rows[batch]])
            for degrees in {geometry.degrees for geometry in geometries}:
                indices = [index for index, geometry in enumerate(geometries) if geometry.degrees == degrees]
                rotated = _rotate_thumbnails(thumbnails, degrees)
                packed[batch, indices] = _hash_thumbnails(rotated, [geometries[index] for index in indices])
    return packed


def flip_signatures(packed: np.ndarray) -> np.ndarray:
    """Return the signatures of the horizontally flipped images, from their signatures `packed`."""
    # Odd horizontal frequencies change sign, and so does the sine of the edge angle.
    odd = BAND % len(FREQUENCIES) % 2 == 1
    flipped_bits = np.packbits(np.concatenate([odd, ~odd]))
    return np.where(packed.any(-1, keepdims=True), packed ^ flipped_bits, packed)


def _make_thumbnails(images: np.ndarray) -> np.ndarray:
    """Resize `images`, and scale each to a standard deviation of 1. A blank image becomes zeros."""
    weights = _build_resize_matrix(images.shape[-1])
    thumbnails = weights @ images.astype(np.float32) @ weights.T
    std = thumbnails.std((1, 2), keepdims=True)
    return np.where(std > BLANK_STD, thumbnails / np.maximum(std, BLANK_STD), 0)


def _hash_thumbnails(thumbnails: np.ndarray, geometries: list[Geometry]) -> np.ndarray:
    """Hash each crop in `geometries`. A crop only changes the DCT basis, so orientations are computed once."""
    dy, dx = np.gradient(thumbnails, axis=(1, 2))
    magnitude = np.sqrt(dy**2 + dx**2) + 1e-6
    weight = 1 / (magnitude * (magnitude + MIN_GRADIENT) * (magnitude + MAX_GRADIENT))
    # The cosine and sine of twice the angle, which are equal for opposite gradients.
    orientations = np.stack([(dx**2 - dy**2) * weight, dx * dy * weight], 1)
    row_stds, column_stds = thumbnails.std(2), thumbnails.std(1)
    vertical_crops = {geometry.vertical for geometry in geometries}
    horizontal_crops = {geometry.horizontal for geometry in geometries}
    projections = {crop: _build_dct_basis(row_stds, crop) @ orientations for crop in vertical_crops}
    bases = {crop: _build_dct_basis(column_stds, crop).mT.copy() for crop in horizontal_crops}
    positive = np.stack([projections[geometry.vertical] @ bases[geometry.horizontal] > 0 for geometry in geometries], 1)
    bits = positive.reshape(len(thumbnails), len(geometries), 2, -1).take(BAND, -1)
    return np.packbits(bits.reshape(len(thumbnails), len(geometries), BITS), axis=-1)


def _build_dct_basis(line_stds: np.ndarray, crop: Crop) -> np.ndarray:
    """Return each image's DCT basis along one axis, tapered at the ends.

    Constant lines have almost no width in it, so the signature is insensitive to margins.
    """
    widths = np.clip((line_stds - MIN_LINE_STD) / (FULL_LINE_STD - MIN_LINE_STD), 1e-3, 1)[:, None, None]
    coordinates = (widths.cumsum(-1) - widths / 2) / widths.sum(-1, keepdims=True)
    angles = np.pi * ((coordinates - crop[0]) / (1 - sum(crop))).clip(0, 1)
    return np.cos(FREQUENCIES[:, None] * angles) * (widths * np.abs(np.sin(angles)) ** 0.3)


def _rotate_thumbnails(thumbnails: np.ndarray, degrees: float) -> np.ndarray:
    if degrees == 0:
        return thumbnails
    flat = _build_rotation_matrix(degrees) @ thumbnails.reshape(len(thumbnails), -1).T
    return np.ascontiguousarray(flat.T).reshape(thumbnails.shape)


@cache
def _build_rotation_matrix(degrees: float) -> csr_array:
    """Return bilinear weights that rotate a flattened thumbnail about its center, with edge padding."""
    size = THUMBNAIL_SIZE
    center, angle = (size - 1) / 2, np.radians(degrees)
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    sources = (rotation @ (np.indices((size, size)).reshape(2, -1) - center) + center).clip(0, size - 1.001)
    weights = csr_array((size**2, size**2), dtype=np.float32)
    for step in product((0, 1), repeat=2):
        neighbors = sources.astype(int) + np.array(step)[:, None]
        corner_weights = (1 - np.abs(sources - neighbors)).prod(0).astype(np.float32)
        weights += csr_array((corner_weights, (np.arange(size**2), neighbors[0] * size + neighbors[1])), weights.shape)
    return weights


@cache
def _build_resize_matrix(image_size: int) -> np.ndarray:
    """Return THUMBNAIL_SIZE×`image_size` weights, in relative coordinates so that all sizes give the same result."""
    distances = (np.arange(THUMBNAIL_SIZE)[:, None] + 0.5) - (np.arange(image_size) + 0.5) * THUMBNAIL_SIZE / image_size
    weights = np.exp(-(distances**2)) * (np.abs(distances) < 4)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


def _list_geometries() -> list[Geometry]:
    """List the transforms to search. A signature tolerates about half a step, and either image may be cropped."""
    geometries = []
    for crop in (MAX_CROP, -MAX_CROP):
        crops = [NO_CROP, (crop, 0.0), (0.0, crop), (crop, crop), (crop / 2, crop / 2)]
        geometries += [Geometry(0, vertical, horizontal) for vertical, horizontal in product(crops, crops)]
    # A rotation is often combined with a zoom: in to hide the empty corners, or out to keep the image's corners.
    for degrees, crop in product(ROTATIONS, (0.0, MAX_CROP * 0.7, -MAX_CROP * 0.7)):
        geometries.append(Geometry(degrees, (crop, crop), (crop, crop)))
    return list(dict.fromkeys(geometries))


GEOMETRIES = _list_geometries()


def find_near_duplicates(
    pixels: Pixels, rows: np.ndarray, known: np.ndarray, is_self_search: bool = False
) -> np.ndarray:
    """Find the images that are near-duplicates of those with the signatures `known`.

    Args:
        pixels: Grayscale images.
        rows: The indices of the images to search for.
        known: A result of `compute_signatures`.
        is_self_search: Whether `known` belongs to `rows`, so that an image must not match itself.

    Returns:
        Sorted pairs of an index into `rows` and an index into `known`. For many duplicates of one image, the pairs are
        not exhaustive, but suffice to connect them.
    """
    no_pairs = np.empty((0, 2), np.int64)
    if not len(known):
        return no_pairs
    index = SignatureIndex(known)

    def search_chunk(start: int) -> np.ndarray:
        signatures = _compute_transformed_signatures(pixels, rows[start : start + CHUNK_SIZE], GEOMETRIES)
        queries = signatures.reshape(-1, BITS // 8)
        row_indices = start + np.arange(len(queries)) // len(GEOMETRIES)
        matches = index.search(queries, excluded=row_indices if is_self_search else None)
        return np.column_stack([row_indices[matches[:, 0]], matches[:, 1]])

    starts = range(0, len(rows), CHUNK_SIZE)
    description = "Finding duplicates" if is_self_search else "Matching training images"
    # The BLAS limit is process-wide, so it is also set here: the threads would otherwise reset each other's.
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(POOL_SIZE) as pool:
        pairs = [no_pairs, *iter_with_progress(pool.map(search_chunk, starts), description, len(starts))]
    joined = np.concatenate(pairs)
    return np.unique(np.sort(joined, axis=1) if is_self_search else joined, axis=0)


class SignatureIndex:
    """Locality-sensitive hashing of the signatures `known` and their horizontal flips.

    Each table buckets them by a few of their bytes, and a query is compared only within its bucket. There are more
    buckets than signatures, so a query takes constant time.
    """

    def __init__(self, known: np.ndarray) -> None:
        not_blank = np.flatnonzero(known.any(1))
        self.signature_indices = np.tile(not_blank, 2)
        self.entries = np.concatenate([known[not_blank], flip_signatures(known[not_blank])])
        self.key_bits = max(len(self.entries).bit_length() + 1, 12)
        rng, columns = np.random.default_rng(0), self.entries.T.copy()
        self.tables = []
        for _ in range(TABLE_COUNT):
            byte_indices = rng.choice(BITS // 8, -(-self.key_bits // 8), replace=False)
            keys = self._compute_keys(columns, byte_indices)
            bounds = np.r_[0, np.bincount(keys, minlength=2**self.key_bits).cumsum()]
            order = np.argsort(keys, kind="stable")
            self.tables.append((byte_indices, order.astype(np.int32), bounds.astype(np.int32)))

    def search(self, queries: np.ndarray, excluded: np.ndarray | None = None) -> np.ndarray:
        """Return index pairs of one of `queries` and a close signature. `excluded` has one index to skip per query."""
        columns, is_nonblank = queries.T.copy(), queries.any(1)
        query_words, entry_words = queries.view(np.uint64), self.entries.view(np.uint64)
        matches = [np.empty(0, np.int64)]
        for byte_indices, order, bounds in self.tables:
            keys = self._compute_keys(columns, byte_indices)
            starts, ends = bounds[keys], bounds[keys + 1]
            active = np.flatnonzero((starts < ends) & is_nonblank)
            for step in range(MAX_BUCKET_COMPARISONS):
                if not len(active):
                    break
                entries = order[starts[active] + step]
                differences = query_words.take(active, 0) ^ entry_words.take(entries, 0)
                close = np.einsum("ij->i", np.bitwise_count(differences), dtype=np.int16) <= MAX_DISTANCE
                if excluded is not None:
                    close &= self.signature_indices[entries] != excluded[active]
                matches.append(active[close] << 32 | self.signature_indices[entries[close]])
                active = active[~close & (starts[active] + step + 1 < ends[active])]
        return np.column_stack(np.divmod(np.unique(np.concatenate(matches)), 2**32))

    def _compute_keys(self, columns: np.ndarray, byte_indices: np.ndarray) -> np.ndarray:
        keys = np.zeros(columns.shape[1], np.int64)
        for byte in byte_indices:
            keys = keys << 8 | columns[byte]
        return keys & (2**self.key_bits - 1)


@dataclass(frozen=True)
class Duplicates:
    """Pairs of rows of the sample table. For many duplicates of one image, the pairs suffice to connect them."""

    exact: np.ndarray  # pairs with equal pixels
    near: np.ndarray  # pairs that differ by re-encoding or a small transform
    signatures: np.ndarray  # one for each row


def find_duplicates(table: pd.DataFrame, pixels: Pixels) -> Duplicates:
    """Find the duplicates in `table`, which has one row for each of the uncropped `pixels`, in the same order."""
    readable = table[table.error == ""]
    distinct = readable.drop_duplicates("digest")
    row_signatures, similar_pairs = _search_with_cache(table.digest, distinct.index.to_numpy(), pixels)

    names = get_file_names(distinct).str.extract(ROBOFLOW_NAME)[0].dropna()
    # Original names such as 1.jpg are unique only within a class.
    siblings = find_equal_pairs(distinct.loc[names.index, ["source", "label"]].assign(name=names))
    near = np.unique(np.concatenate([similar_pairs, siblings]), axis=0)
    return Duplicates(find_equal_pairs(readable[["digest"]]), near, row_signatures)


def _search_with_cache(digests: pd.Series, distinct: np.ndarray, pixels: Pixels) -> tuple[np.ndarray, np.ndarray]:
    """Return the signatures of all rows, and the near-duplicate pairs among the `distinct` rows."""
    key = compute_fingerprint([SEARCH_VERSION, digests.tolist(), distinct.tolist()])
    file = get_cache_directory() / "copies" / f"{key}.npz"
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(file.with_suffix(".lock")):
        with suppress(FileNotFoundError, ValueError, EOFError, zipfile.BadZipFile), np.load(file) as stored:
            return stored["signatures"], stored["pairs"]
        row_signatures = compute_signatures(pixels, np.arange(len(digests)))
        pairs = distinct[find_near_duplicates(pixels, distinct, row_signatures[distinct], is_self_search=True)]
        with write_atomically(file) as partial, partial.open("wb") as stream:
            np.savez(stream, signatures=row_signatures, pairs=pairs)
    return row_signatures, pairs
