"""Render DICOM pixel data: modality and VOI transforms, padding, presentation shape and display shutter."""

import warnings
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, BinaryIO, cast

import numpy as np
import pydicom
from PIL import Image, ImageDraw
from pydicom import Dataset, uid
from pydicom.filereader import read_dataset, read_preamble
from pydicom.pixels import apply_color_lut, apply_windowing

from pneumo.data.io.dicom_codecs import SYNTAXES, decode_compressed
from pneumo.data.io.dicom_tags import is_non_image, read_safe_tags
from pneumo.data.io.limits import (
    DAMAGED_MESSAGE,
    HEADER_BYTES,
    MAX_INFLATED_BYTES,
    UnreadableImage,
    check_limits,
    has_dicom_signature,
)

# pydicom's warnings quote tag values, which may name the patient.
warnings.filterwarnings("ignore", module="pydicom")

PIXEL_KEYWORDS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
# Deflate expands its input at most 1,032-fold, so a chunk inflates to at most 68 MB.
DEFLATE_CHUNK_BYTES = 2**16
MAX_P_VALUE = 0xFFFF

PixelTransform = Callable[[np.ndarray, Dataset], np.ndarray]


def read_dicom(file: IO[bytes], blacken_padding: bool, apply_shutter: bool) -> tuple[np.ndarray, dict[str, Any]]:
    """Return the displayed image, as grayscale floats or RGB bytes, and the tags that are safe to keep.

    Args:
        file: A seekable DICOM file, with or without a preamble.
        blacken_padding: Set declared padding to black.
        apply_shutter: Set the pixels outside the display shutter to its presentation value.
    """
    try:
        _check_inflated_size(file)
        dataset = pydicom.dcmread(file, force=True, defer_size="1 MB")
        pixels = _render_pixels(_decode_pixels(dataset), dataset, blacken_padding, apply_shutter)
        return pixels, read_safe_tags(dataset, str(getattr(file, "name", "")))
    except UnreadableImage:
        raise
    except Exception:  # pydicom raises many exception types, and its messages may quote a tag
        raise UnreadableImage(DAMAGED_MESSAGE) from None


def read_dicom_header(path: Path) -> Dataset | None:
    """Return the tags before the pixel data of `path`, or None if it is not a DICOM image or they are unreadable."""
    with suppress(Exception), path.open("rb") as file:  # pydicom raises many exception types
        if has_dicom_signature(file.read(HEADER_BYTES)):
            file.seek(0)
            _check_inflated_size(file)
            dataset = pydicom.dcmread(file, force=True, stop_before_pixels=True)
            return None if is_non_image(dataset) else dataset
    return None


def _check_inflated_size(file: IO[bytes]) -> None:
    """Enforce MAX_INFLATED_BYTES, because pydicom inflates a file before Rows and Columns can be checked."""
    read_preamble(cast(BinaryIO, file), force=True)
    file_meta = read_dataset(cast(BinaryIO, file), False, True, stop_when=lambda tag, *_: tag.group != 2)
    if file_meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian:
        inflater, byte_count = zlib.decompressobj(-zlib.MAX_WBITS), 0
        while not inflater.eof and (chunk := file.read(DEFLATE_CHUNK_BYTES)):
            byte_count += len(inflater.decompress(chunk))
            if byte_count > MAX_INFLATED_BYTES:
                raise UnreadableImage(f"its inflated size is past the limit of {MAX_INFLATED_BYTES:,} bytes")
    file.seek(0)


def _decode_pixels(dataset: pydicom.FileDataset) -> np.ndarray:
    if "Rows" not in dataset or not any(keyword in dataset for keyword in PIXEL_KEYWORDS):
        # pydicom reads a truncated file as far as it goes, without an error.
        raise UnreadableImage("DICOM without an image" if is_non_image(dataset) else DAMAGED_MESSAGE)
    check_limits(dataset.Columns, dataset.Rows, int(dataset.get("NumberOfFrames") or 1))
    if dataset.SamplesPerPixel not in (1, 3):
        raise UnreadableImage(DAMAGED_MESSAGE)
    if "TransferSyntaxUID" not in dataset.file_meta:
        implicit = dataset.original_encoding[0]
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else uid.ExplicitVRLittleEndian
    syntax = dataset.file_meta.TransferSyntaxUID
    if syntax in SYNTAXES:
        return decode_compressed(dataset)
    if syntax not in (*uid.UncompressedTransferSyntaxes, uid.RLELossless):
        name = "an unknown transfer syntax" if syntax.name == syntax else syntax.name
        raise UnreadableImage(f"no decoder exists for {name}: export the image uncompressed")
    pixels = dataset.pixel_array
    dimensions = 2 if dataset.SamplesPerPixel == 1 else 3
    if pixels.ndim > dimensions:
        raise UnreadableImage(f"it holds {len(pixels)} frames, but declares one; the limit is one")
    return pixels


def _render_pixels(stored: np.ndarray, dataset: Dataset, blacken_padding: bool, apply_shutter: bool) -> np.ndarray:
    shutter = _compute_shutter_mask(dataset) if apply_shutter and "ShutterShape" in dataset else np.False_
    brightness = _get_shutter_brightness(dataset)
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        stored = apply_color_lut(stored, dataset)
    if stored.ndim == 3:
        colors = (stored[..., :3] * (255 / max(stored.max(), 255))).round().astype(np.uint8)
        colors[shutter] = round(255 * brightness)
        return colors
    is_float = stored.dtype.kind == "f"
    padding = _find_padding(stored, dataset) if blacken_padding else np.False_
    if is_float:
        padding = padding | ~np.isfinite(stored)
    is_visible = ~(padding | shutter)
    if not is_visible.any():
        raise UnreadableImage("every pixel is padding, outside the shutter or not finite")
    values = stored
    for transforms in ((_apply_modality_lut, _apply_rescale), (_apply_voi_lut, _apply_window)):
        values = _apply_first_valid(transforms, values, dataset, is_visible)
    if is_float:  # later steps compute in float32, which these values may overflow or underflow
        values = np.where(is_visible, values, 0)
        values = values / (np.abs(values).max() or 1)
    values = values.astype(np.float32)
    # MONOCHROME1 comes with INVERSE, and the two mean one inversion.
    if dataset.PhotometricInterpretation == "MONOCHROME1" or dataset.get("PresentationLUTShape") == "INVERSE":
        values = -values
    if not is_visible.all():
        black, white = values.min(where=is_visible, initial=np.inf), values.max(where=is_visible, initial=-np.inf)
        values[padding] = black
        values[shutter] = black + brightness * (white - black)
    return values


def _apply_first_valid(
    transforms: tuple[PixelTransform, ...], values: np.ndarray, dataset: Dataset, is_visible: np.ndarray | np.bool_
) -> np.ndarray:
    """Apply the first of `transforms` whose tags are present and valid, and whose visible output is not constant."""
    for transform in transforms:
        with suppress(Exception), np.errstate(all="ignore"):  # malformed tags raise many exception types
            result = transform(values, dataset).astype(np.float64, copy=False)
            if 0 < result.max(where=is_visible, initial=-np.inf) - result.min(where=is_visible, initial=np.inf) < 1e30:
                return result
    return values


def _apply_modality_lut(values: np.ndarray, dataset: Dataset) -> np.ndarray:
    return _apply_lut(values, dataset.ModalityLUTSequence[0], dataset)


def _apply_rescale(values: np.ndarray, dataset: Dataset) -> np.ndarray:
    return values * float(dataset.RescaleSlope) + float(dataset.get("RescaleIntercept") or 0)


def _apply_voi_lut(values: np.ndarray, dataset: Dataset) -> np.ndarray:
    return _apply_lut(values, dataset.VOILUTSequence[0], dataset)


def _apply_window(values: np.ndarray, dataset: Dataset) -> np.ndarray:
    # pydicom takes the output's range from the rescale, and so inverts the image if the slope is negative.
    tags = ["PhotometricInterpretation", "WindowCenter", "WindowWidth"]
    with suppress(AttributeError, TypeError, ValueError):
        if 0 < float(dataset.RescaleSlope) < np.inf and np.isfinite(float(dataset.RescaleIntercept)):
            tags += ["RescaleSlope", "RescaleIntercept"]
    with suppress(AttributeError, TypeError, IndexError):
        if dataset.ModalityLUTSequence[0].LUTDescriptor[2]:
            tags.append("ModalityLUTSequence")
    parameters = Dataset({dataset[name].tag: dataset[name] for name in tags})
    if "PixelData" in dataset:
        parameters.BitsStored, parameters.PixelRepresentation = dataset.BitsStored, dataset.PixelRepresentation
    else:  # LINEAR assumes integers: it would binarize floats from 0 to 1 under a WindowWidth of 1
        parameters.BitsStored, parameters.PixelRepresentation, parameters.VOILUTFunction = 16, 0, "LINEAR_EXACT"
    if str(dataset.get("VOILUTFunction")).upper() in ("LINEAR_EXACT", "SIGMOID"):
        parameters.VOILUTFunction = dataset.VOILUTFunction
    return apply_windowing(values, parameters)


def _apply_lut(values: np.ndarray, item: Dataset, dataset: Dataset) -> np.ndarray:
    """Apply the lookup table `item`. pydicom's function overflows on an 8-bit table, and cannot read a packed one."""
    entry_count, first_value, bit_count = item.LUTDescriptor
    entry_count = entry_count % 65536 or 65536
    if first_value >= 32768 and (dataset.get("PixelRepresentation") or values.min() < 0):
        first_value -= 65536
    if isinstance(item.LUTData, bytes):
        table = np.frombuffer(item.LUTData, ">u2" if dataset.original_encoding[1] is False else "<u2")
    else:
        table = np.array(item.LUTData).astype(np.uint16)
    if bit_count <= 8 and len(table) == (entry_count + 1) // 2:  # two entries per word
        table = table.astype("<u2").view(np.uint8)
    if len(table) < entry_count:
        raise ValueError("LUTData is shorter than LUTDescriptor declares")
    return table[(values.round().astype(np.int32) - first_value).clip(0, entry_count - 1)]


def _find_padding(stored: np.ndarray, dataset: Dataset) -> np.ndarray | np.bool_:
    """Return a mask of the declared padding, or False if there is none or it covers the image."""
    prefix = next(keyword for keyword in PIXEL_KEYWORDS if keyword in dataset).removesuffix("PixelData")
    with suppress(Exception):  # malformed tags raise many exception types
        declared = [dataset[f"{prefix}PixelPaddingValue"].value, dataset.get(f"{prefix}PixelPaddingRangeLimit")]
        limits = np.array([limit for limit in declared if limit is not None], float if prefix else int)
        if not prefix:  # writers confuse signed and unsigned here, so the 16 bits are interpreted like the pixels
            limits = limits.astype(np.int16 if dataset.PixelRepresentation else np.uint16)
        padding = (stored >= limits.min()) & (stored <= limits.max())
        if padding.any() and not padding.all():
            return padding
    return np.False_


def _compute_shutter_mask(dataset: Dataset) -> np.ndarray:
    """Return an H×W mask of the pixels that are outside any of the shutter shapes of `dataset`.

    See DICOM PS3.3 C.7.6.11: coordinates are (row, column), and the first pixel is (1, 1).
    A shape is skipped if its tags are malformed, or if it would leave no pixel visible.
    """
    hidden = np.zeros((dataset.Rows, dataset.Columns), bool)
    shapes = {"RECTANGULAR": _rasterize_rectangle, "CIRCULAR": _rasterize_circle, "POLYGONAL": _rasterize_polygon}
    for name, rasterize in shapes.items():
        with suppress(Exception):  # malformed tags raise many exception types
            if name in dataset.ShutterShape and not (combined := hidden | ~rasterize(dataset)).all():
                hidden = combined
    return hidden


def _get_shutter_brightness(dataset: Dataset) -> float:
    """Return the ShutterPresentationValue of `dataset`, from 0 (black, the default) to 1 (white)."""
    with suppress(Exception):  # the tag is absent or malformed
        return min(max(int(dataset.ShutterPresentationValue) / MAX_P_VALUE, 0), 1)
    return 0


def _make_coordinates(dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
    return np.arange(1.0, dataset.Rows + 1)[:, None], np.arange(1.0, dataset.Columns + 1)


def _rasterize_rectangle(dataset: Dataset) -> np.ndarray:
    rows, columns = _make_coordinates(dataset)
    top, bottom = int(dataset.ShutterUpperHorizontalEdge), int(dataset.ShutterLowerHorizontalEdge)
    left, right = int(dataset.ShutterLeftVerticalEdge), int(dataset.ShutterRightVerticalEdge)
    return ((rows >= top) & (rows <= bottom)) & ((columns >= left) & (columns <= right))


def _rasterize_circle(dataset: Dataset) -> np.ndarray:
    """The radius counts pixels along a row, so non-square pixels give an ellipse in the pixel grid."""
    rows, columns = _make_coordinates(dataset)
    center_row, center_column = map(int, dataset.CenterOfCircularShutter)
    vertical_distance = (rows - center_row) * _get_aspect_ratio(dataset)
    return (columns - center_column) ** 2 <= int(dataset.RadiusOfCircularShutter) ** 2 - vertical_distance**2


def _rasterize_polygon(dataset: Dataset) -> np.ndarray:
    vertices = np.array(dataset.VerticesOfThePolygonalShutter, int).reshape(-1, 2)
    mask = Image.new("1", (dataset.Columns, dataset.Rows))
    if len(vertices) >= 3:
        ImageDraw.Draw(mask).polygon((vertices[:, ::-1] - 1).ravel().tolist(), fill=1)
    return np.asarray(mask)


def _get_aspect_ratio(dataset: Dataset) -> float:
    """Return a pixel's height divided by its width."""
    for keyword in ("PixelAspectRatio", "PixelSpacing", "ImagerPixelSpacing"):
        with suppress(Exception):  # the tag is absent or malformed
            height, width = map(float, dataset[keyword].value)
            if height > 0 and width > 0:
                return height / width
    return 1
