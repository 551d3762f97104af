"""Read a file, encoded bytes, a PIL image or an array, and apply its orientation."""

import io
import struct
import threading
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from pneumo.data.io.limits import (
    DAMAGED_MESSAGE,
    HEADER_BYTES,
    MAX_PIXELS,
    UnreadableImage,
    check_limits,
    has_dicom_signature,
    has_image_signature,
)

ImageSource = str | Path | bytes | Image.Image | np.ndarray

HIGH_BIT_DEPTH_MODES = ("I", "F", "I;16", "I;16B", "I;16L", "I;16N")
FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF", "JPEG2000", "PPM", "AVIF")

# These warnings concern damaged files, which raise UnreadableImage.
warnings.filterwarnings("ignore", category=UserWarning, module="PIL.TiffImagePlugin")
# check_limits is stricter than Pillow's warning.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
# A caller's PIL image may load lazily, and may be passed to several threads at once.
_caller_image_lock = threading.Lock()


@dataclass
class RawImage:
    """An image before preprocessing."""

    image: Image.Image  # in mode L, F or RGB
    size: tuple[int, int]  # (width, height) before any downscaling by the JPEG decoder
    is_jpeg: bool = False
    tags: dict[str, Any] = field(default_factory=dict)  # the result of read_safe_tags, for a DICOM file

    @property
    def is_downscaled(self) -> bool:
        return self.image.size != self.size

    def to_grayscale(self) -> np.ndarray:
        """Return the H×W pixels, as uint8 or float32."""
        return np.asarray(self.image.convert("L") if self.image.mode == "RGB" else self.image)


def read_image(
    source: ImageSource, min_size: int | None = None, blacken_padding: bool = True, apply_shutter: bool = True
) -> RawImage:
    """Decode an image, and apply its EXIF orientation.

    Args:
        source: A path, encoded bytes, a PIL image or an array.
        min_size: Downscale a JPEG while decoding, by up to 8, as long as both dimensions stay at least this large.
        blacken_padding: Set a DICOM image's declared padding to black.
        apply_shutter: Apply a DICOM image's display shutter.
    """
    if isinstance(source, np.ndarray):
        return _convert_array(source)
    if isinstance(source, Image.Image):
        with _caller_image_lock:
            return _convert_pil_image(source, None)
    if not isinstance(source, str | Path | bytes):
        raise UnreadableImage(f"{type(source).__name__} is not a path, bytes, a PIL image or an array")
    # With a path, Pillow memory-maps an uncompressed TIFF, and corrupts the pixels of a rotated one.
    with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file:
        header = file.read(HEADER_BYTES)
        file.seek(0)
        if has_dicom_signature(header):
            from pneumo.data.io.dicom import read_dicom  # slow to import

            pixels, tags = read_dicom(file, blacken_padding, apply_shutter)
            image = Image.fromarray(pixels)
            return RawImage(image, image.size, tags=tags)
        try:
            with Image.open(file) as image:
                if image.format not in (*FORMATS, "MPO"):
                    raise UnreadableImage(f"{image.format} is not a supported format")
                return _convert_pil_image(image, min_size)
        except UnidentifiedImageError:
            if has_image_signature(header) and b"ftyp" not in header:  # Pillow cannot open even a valid HEIC file
                raise UnreadableImage(DAMAGED_MESSAGE) from None
            raise UnreadableImage("not an image in a supported format") from None
        except Image.DecompressionBombError:
            raise UnreadableImage(f"past the limit of {MAX_PIXELS:,} pixels") from None
        except (OSError, SyntaxError, ValueError, EOFError, TypeError, struct.error):  # Pillow raises all of these
            raise UnreadableImage(DAMAGED_MESSAGE) from None


def _convert_pil_image(image: Image.Image, min_size: int | None) -> RawImage:
    # The additional frames of a camera's JPEG (MPO) are previews.
    check_limits(*image.size, 1 if image.format == "MPO" else getattr(image, "n_frames", 1))
    width, height = image.size
    if min_size is not None:
        image.draft(None, (min_size, min_size))
    is_downscaled = image.size != (width, height)
    is_jpeg = image.format == "JPEG"
    has_high_bit_depth = image.mode in HIGH_BIT_DEPTH_MODES
    # Pillow keeps only the high bytes of 16-bit color. This check precedes getexif, which empties a PNG's `tile`.
    is_truncated_to_8_bits = not has_high_bit_depth and any(
        ";16" in str(tile.args) for tile in getattr(image, "tile", ())
    )
    tags = image.getexif()
    # Pillow inverts white-is-zero TIFFs itself only up to 8 bits.
    is_inverted = has_high_bit_depth and tags.get(ExifTags.Base.PhotometricInterpretation) == 0
    orientation = tags.get(ExifTags.Base.Orientation, 1)
    if orientation in (5, 6, 7, 8):
        width, height = height, width
    image.load()
    if orientation != 1:
        image = ImageOps.exif_transpose(image)
    if is_truncated_to_8_bits and np.asarray(image.convert("L")).max() < 64:
        raise UnreadableImage("16-bit color with few bits in use loses precision: save it as 16-bit grayscale")
    if has_high_bit_depth:  # convert("L") would clip it to white
        values = np.asarray(image, np.float32)
        return _convert_array(-values if is_inverted else values)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    if image.mode not in ("L", "RGB"):
        image = image.convert("RGB")
    return RawImage(image, (width, height) if is_downscaled else image.size, is_jpeg)


def _convert_array(values: np.ndarray) -> RawImage:
    if values.ndim == 3 and values.shape[2] == 1:
        values = values[..., 0]
    if values.ndim < 2 or values.shape[2:] not in ((), (3,), (4,)) or values.dtype.kind not in "buif":
        raise UnreadableImage(f"an array must be H×W or H×W×1, 3 or 4 numbers, not {values.shape} of {values.dtype}")
    check_limits(values.shape[1], values.shape[0], 1)
    if values.dtype == np.uint8:
        return _convert_pil_image(Image.fromarray(values), None)
    values = values.astype(np.float32, copy=False)
    if not np.isfinite(values).all():
        raise UnreadableImage("it holds values that are not finite")
    if values.ndim == 3:
        colors = values[..., :3] - values[..., :3].min()
        alpha = values[..., 3:]
        if alpha.size:
            colors *= alpha / (alpha.max() or 1)
        # Three identical channels are grayscale, which keeps its bit depth.
        is_grayscale = (colors == colors[..., :1]).all()
        values = colors[..., 0] if is_grayscale else (colors * (255 / colors.max())).round().astype(np.uint8)
    image = Image.fromarray(values)
    return RawImage(image, image.size)
