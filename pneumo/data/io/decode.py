"""Decode an image source to a preprocessed uint8 grayscale image. Training and prediction use the same functions."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from PIL import Image

from pneumo.config.preprocessing import Preprocessing
from pneumo.data.io.reader import ImageSource as ImageSource
from pneumo.data.io.reader import read_image
from pneumo.transforms.preprocessing import CropBox, apply_steps, find_content_region, normalize_to_uint8
from pneumo.utils.parallel import map_in_parallel

# Increment this whenever a file decodes to other pixels or metadata under the same preprocessing. Caches store it.
DECODING_VERSION = 5
BILINEAR = Image.Resampling.BILINEAR


@dataclass
class DecodedImage:
    """A preprocessed image and its metadata."""

    pixels: np.ndarray
    width: int = 0  # of the original, after EXIF orientation
    height: int = 0
    crop_box: CropBox = (0, 0, 0, 0)  # in the original's pixels
    colorfulness: float = 0.0  # inside the crop box
    dicom_patient: str = ""
    view: str = ""
    sex: str = ""
    age: float = math.nan
    no_lungs: bool = False  # the lung crop ran, and detected no lungs
    incomplete_lungs: bool = False  # much of the lungs is outside the image
    error: str = ""


def decode_image(source: ImageSource, preprocessing: Preprocessing) -> DecodedImage:
    """Read `source` and apply the per-image steps of `preprocessing`. `preprocess_images` adds the lung crop."""
    image_size, steps = preprocessing.image_size, preprocessing.steps
    # A JPEG decodes directly at scale 1/2, 1/4 or 1/8. Accepting 7/8 of `image_size` often allows the next scale.
    min_size = image_size - image_size // 8
    raw = read_image(source, min_size, "blacken_padding" in steps, "apply_shutter" in steps)
    pixels, crop_box = apply_steps(raw.to_grayscale(), steps, image_size, raw.is_downscaled)
    left, top, right, bottom = crop_box
    content_size = min(right - left, bottom - top)
    if raw.is_downscaled and content_size < image_size - image_size // 4:  # wide margins left too low a resolution
        raw = read_image(source, math.ceil(min_size * min(raw.image.size) / content_size))
        pixels, crop_box = apply_steps(raw.to_grayscale(), steps, image_size, raw.is_downscaled)
    original_box = _scale_box(crop_box, raw.image.size, raw.size)
    return DecodedImage(pixels, *raw.size, original_box, _compute_colorfulness(raw.image, crop_box), **raw.tags)


def decode_mask(source: ImageSource, image_size: int, crop_box: CropBox | None = None) -> DecodedImage:
    """Read the mask `source`, crop it to its image's `crop_box` and resize it to `image_size`. Non-black is 1."""
    raw = read_image(source, apply_shutter=False)  # a white shutter would count as foreground
    crop_box = crop_box or (0, 0, *raw.size)
    threshold = 127 if raw.is_jpeg else 0  # JPEG has ringing around edges
    foreground = np.atleast_3d(np.asarray(raw.image.crop(crop_box))).max(2) > threshold
    coverage = Image.fromarray(foreground.astype(np.float32)).resize((image_size, image_size), BILINEAR)
    return DecodedImage((np.asarray(coverage) >= 0.5).astype(np.uint8), *raw.size, crop_box)


def decode_images(
    sources: Sequence[ImageSource], preprocessing: Preprocessing, total_count: int | None = None
) -> Iterator[DecodedImage]:
    """Yield `decode_image` of each of `sources`, in order. A failure yields a black image with its `error`.

    `total_count` is the image count of the whole job, if `sources` is one part of it.
    """
    if any(isinstance(source, Image.Image) for source in sources):  # pickling would load it, and drop its format
        total_count = 0
    decode = partial(decode_image, preprocessing=preprocessing.drop_lung_crop())
    return map_in_parallel(partial(_try_decode, decode, preprocessing.image_size), sources, total_count)


def decode_masks(sources: Sequence[tuple[ImageSource, CropBox | None]], image_size: int) -> Iterator[DecodedImage]:
    """Yield `decode_mask` of each source and crop box in `sources`, as `decode_images` does."""
    return map_in_parallel(
        partial(_try_decode, lambda pair: decode_mask(pair[0], image_size, pair[1]), image_size), sources
    )


def _try_decode[Item](decode: Callable[[Item], DecodedImage], image_size: int, item: Item) -> DecodedImage:
    try:
        return decode(item)
    except Exception as error:  # image libraries raise many exception types on damaged files
        reason = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
        return DecodedImage(np.zeros((image_size, image_size), np.uint8), error=reason.splitlines()[0])


def read_display_pixels(source: ImageSource, max_size: int | None = None) -> np.ndarray:
    """Read all of `source` as uint8 grayscale of at most `max_size` pixels, with the levels inside its margins."""
    raw = read_image(source, max_size)
    pixels = raw.to_grayscale()
    _, _, levels = find_content_region(pixels[None])
    scale = min(1, (max_size or math.inf) / max(raw.size))
    width, height = (max(1, round(length * scale)) for length in raw.size)
    image = Image.fromarray(normalize_to_uint8(pixels, levels))
    return np.array(image.resize((width, height), BILINEAR, reducing_gap=2))


def map_to_original(values: np.ndarray, decoded: DecodedImage, size: tuple[int, int] | None = None) -> np.ndarray:
    """Project a heatmap or mask onto the original image, with 0 outside the crop box.

    Args:
        values: A 2D array that covers `decoded.pixels`, at any resolution.
        decoded: The preprocessed image.
        size: The output's (width, height). The default is the original's size.
    """
    original_size = (decoded.width, decoded.height)
    size = size or original_size
    left, top, right, bottom = _scale_box(decoded.crop_box, original_size, size)
    crop_size = (max(1, right - left), max(1, bottom - top))
    canvas = Image.new("F", size)
    canvas.paste(Image.fromarray(np.asarray(values, np.float32)).resize(crop_size, BILINEAR), (left, top))
    return np.array(canvas)


def measure_colorfulness(source: ImageSource, crop_box: CropBox) -> float:
    """Compute `DecodedImage.colorfulness` of `source` inside `crop_box`, which is in the original's pixels."""
    raw = read_image(source, 256)
    return _compute_colorfulness(raw.image, _scale_box(crop_box, raw.size, raw.image.size))


def _compute_colorfulness(image: Image.Image, crop_box: CropBox) -> float:
    """Compute the standard deviation along the colors' second principal axis. It is about 0 for a tinted radiograph."""
    if image.mode != "RGB":
        return 0.0
    colors = np.asarray(image.resize((24, 24), Image.Resampling.NEAREST, crop_box)).reshape(-1, 3)
    if (colors == colors[:, :1]).all():
        return 0.0
    _, second_variance, _ = np.linalg.eigvalsh(np.cov(colors.T / 255))
    return float(np.sqrt(max(second_variance, 0)))


def _scale_box(box: CropBox, source_size: tuple[int, int], target_size: tuple[int, int]) -> CropBox:
    """Convert `box` from an image of `source_size` to one of `target_size`. Both are (width, height)."""
    sizes = zip(box, target_size * 2, source_size * 2, strict=True)
    left, top, right, bottom = (round(coordinate * target / source) for coordinate, target, source in sizes)
    return left, top, right, bottom
