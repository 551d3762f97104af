"""File signatures and size limits, which are checked before any pixel is decoded."""

import re

MAX_PIXELS = 64_000_000
# For a deflated DICOM file: MAX_PIXELS of 64 bits, and a header.
MAX_INFLATED_BYTES = 8 * MAX_PIXELS + 8_000_000
# The length of the header that identifies a file's format.
HEADER_BYTES = 132
IMAGE_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|II[*+]\0|MM\0[*+]|BM.{4}\0{4}|RIFF.{4}WEBP|\xff\x4f\xff\x51|\0\0\0\x0cjP  "
    rb"|P[1-6]\s+(#|\d+\s+\d+\s)|.{4}ftyp(avif|heic|mif1)",
    re.DOTALL,
)
DAMAGED_MESSAGE = "the file is damaged or incomplete: copy or export it again"


class UnreadableImage(Exception):
    """An image cannot be decoded. The message is safe to display: of the file's header, it quotes only sizes."""


def check_limits(width: int, height: int, frame_count: int) -> None:
    """Raise UnreadableImage unless `width`×`height` is 1 to MAX_PIXELS, and `frame_count` is at most 1."""
    if width * height > MAX_PIXELS:
        raise UnreadableImage(f"{width}×{height} pixels is past the limit of {MAX_PIXELS:,}")
    if not width * height:
        raise UnreadableImage("it has no pixels")
    if frame_count > 1:
        raise UnreadableImage(f"it has {frame_count} frames; the limit is one")


def has_dicom_signature(header: bytes) -> bool:
    """Return whether `header` starts a DICOM file. A file without a preamble starts with a tag of group 2 or 8."""
    return header[128:132] == b"DICM" or header[:2] in (b"\x02\x00", b"\x08\x00")


def has_image_signature(header: bytes) -> bool:
    """Return whether `header` starts a file in a known image format other than DICOM."""
    return bool(IMAGE_SIGNATURE.match(header))
