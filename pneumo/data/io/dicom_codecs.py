"""Decode the JPEG family of DICOM transfer syntaxes with imagecodecs. This module is a pydicom decoder plugin."""

import io
import struct
from functools import partial

import numpy as np
from imagecodecs import jpeg2k_decode, jpeg_decode, jpegls_decode, jpegxl_decode
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate, generate_fragments, parse_basic_offsets
from pydicom.pixels import as_pixel_options, get_decoder
from pydicom.pixels.decoders.base import Decoder, DecodeRunner

from pneumo.data.io.limits import DAMAGED_MESSAGE, UnreadableImage, check_limits

JPEG = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1)
JPEG_LS = (uid.JPEGLSLossless, uid.JPEGLSNearLossless)
JPEG_2000 = (uid.JPEG2000Lossless, uid.JPEG2000, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K)
# Lossless, JPEG recompression and general. pydicom 3.0 does not define these UIDs.
JPEG_XL = ("1.2.840.10008.1.2.4.110", "1.2.840.10008.1.2.4.111", "1.2.840.10008.1.2.4.112")
SYNTAXES = (*JPEG, *JPEG_LS, *JPEG_2000, *JPEG_XL)

# SOF0 to SOF15 share their range with DHT, JPG and DAC. 0xF7 starts a JPEG-LS frame.
START_OF_FRAME = {*range(0xC0, 0xD0), 0xF7} - {0xC4, 0xC8, 0xCC}
START_OF_JPEG_2000 = b"\xff\x4f\xff\x51"
END_OF_IMAGE = b"\xff\xd9"


def decode_compressed(dataset: Dataset) -> np.ndarray:
    """Validate the codestream's header against the dataset, then decode it.

    Args:
        dataset: Has a transfer syntax in `SYNTAXES`, and Rows and Columns that passed `check_limits`.

    Returns:
        The stored values, H×W or H×W×3 in RGB.
    """
    syntax = dataset.file_meta.TransferSyntaxUID
    codestream = _join_fragments(dataset)
    if syntax in JPEG_XL:
        return _decode_jpeg_xl(codestream, dataset)
    if syntax in JPEG_2000:
        # DICOM forbids the JP2 container, which some writers add. pydicom never returns from a malformed one.
        codestream = codestream[codestream.index(START_OF_JPEG_2000) :]
        *shape, precision = _parse_jpeg_2000_header(codestream)
    else:
        *shape, precision = _parse_jpeg_header(codestream)
    if shape != [dataset.Rows, dataset.Columns, dataset.SamplesPerPixel] or precision > dataset.BitsAllocated:
        raise UnreadableImage(DAMAGED_MESSAGE)
    # A separate instance leaves pydicom's global decoders unchanged for the calling program.
    decoder = Decoder(syntax)
    decoder.add_plugin("imagecodecs", (__name__, "decode_frame"))
    options = as_pixel_options(dataset, extended_offsets=None, planar_configuration=0)
    return decoder.as_array(encapsulate([codestream]), **options)[0]


def is_available(syntax: str) -> bool:
    """Return whether the plugin decodes `syntax`. `Decoder.add_plugin` requires this name."""
    return syntax in (*JPEG, *JPEG_LS, *JPEG_2000)


def decode_frame(codestream: bytes, runner: DecodeRunner) -> bytes:
    """Decode `codestream` to interleaved samples. `runner` then corrects their sign and color space."""
    is_color = runner.samples_per_pixel == 3
    if runner.transfer_syntax in JPEG_2000:
        pixels = jpeg2k_decode(codestream, planar=False, numthreads=1)
    elif runner.transfer_syntax in JPEG_LS:
        pixels = jpegls_decode(codestream, planar=False)
    elif is_color and b"Adobe" in codestream[: _find_frame_header(codestream)]:  # this marker names the color space
        pixels = jpeg_decode(codestream, outcolorspace="RGB")
        runner.set_option("photometric_interpretation", "RGB")
    else:  # equal color spaces disable libjpeg's conversion, so that PhotometricInterpretation decides
        color_space = "YCbCr" if is_color else None
        pixels = jpeg_decode(codestream, colorspace=color_space, outcolorspace=color_space)
    # The sign bit is at BitsStored, even if the codestream has a higher precision.
    for option in ("j2k_precision", "jls_precision"):
        runner.set_option(option, min(runner.get_option(option, runner.bits_stored), runner.bits_stored))
    return pixels.astype(runner.pixel_dtype, copy=False).tobytes()


def _join_fragments(dataset: Dataset) -> bytes:
    """Return the single frame's codestream. A fragment that repeats the first signature starts another frame."""
    buffer = io.BytesIO(dataset.PixelData)
    parse_basic_offsets(buffer)
    fragments = [fragment for fragment in generate_fragments(buffer) if fragment]
    check_limits(dataset.Columns, dataset.Rows, sum(fragment[:6] == fragments[0][:6] for fragment in fragments))
    return b"".join(fragments)


def _find_frame_header(codestream: bytes) -> int:
    """Return the offset of the start-of-frame marker in a JPEG or JPEG-LS codestream."""
    offset = 2
    while (marker := codestream[offset + 1]) not in START_OF_FRAME:
        if codestream[offset] != 0xFF:
            raise UnreadableImage(DAMAGED_MESSAGE)
        offset += 1 if marker == 0xFF else 2 + int.from_bytes(codestream[offset + 2 : offset + 4])  # 0xFF is fill
    return offset


def _parse_jpeg_header(codestream: bytes) -> tuple[int, int, int, int]:
    """Return the row count, column count, component count and precision."""
    offset = _find_frame_header(codestream)
    if codestream.rfind(END_OF_IMAGE) < offset:  # libjpeg fills a truncated image without an error
        raise UnreadableImage(DAMAGED_MESSAGE)
    precision, row_count, column_count, component_count = struct.unpack_from(">BHHB", codestream, offset + 4)
    return row_count, column_count, component_count, precision


def _parse_jpeg_2000_header(codestream: bytes) -> tuple[int, int, int, int]:
    """Return the row count, column count, component count and precision from the SIZ segment."""
    right, bottom, left, top, component_count, depth = struct.unpack_from(">4I16xHB", codestream, 8)
    return bottom - top, right - left, component_count, (depth & 0x7F) + 1


def _decode_jpeg_xl(codestream: bytes, dataset: Dataset) -> np.ndarray:
    """Decode JPEG XL, for which pydicom accepts no plugin, and pass the samples on as uncompressed pixel data."""
    options = as_pixel_options(dataset, extended_offsets=None, planar_configuration=0, pixel_keyword="PixelData")
    shape = [dataset.Rows, dataset.Columns]
    if dataset.SamplesPerPixel == 3:
        shape.append(3)
        options["photometric_interpretation"] = "RGB"  # libjxl reverses every color transform
    dtype = f"<u{dataset.BitsAllocated // 8}"
    # imagecodecs compares `out` with the codestream's header before it decodes, and raises ValueError.
    decode = partial(jpegxl_decode, codestream, keeporientation=True, numthreads=1)
    try:
        pixels = decode(out=np.empty(shape, dtype))
    except ValueError:  # the precision may be 8 bits or less, although BitsAllocated is 16
        pixels = decode(out=np.empty(shape, np.uint8)).astype(dtype)
    return get_decoder(uid.ExplicitVRLittleEndian).as_array(pixels.tobytes(), **options)[0]
