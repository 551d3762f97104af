"""Decoding of every supported format, and errors for invalid input."""

import struct
import zlib

import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import uid

from image_factory import draw_image, make_compressed_dicom, make_dicom, save_dicom, save_image
from pneumo.config.preprocessing import Preprocessing
from pneumo.data.io.decode import decode_image, decode_images, decode_mask
from pneumo.data.io.limits import UnreadableImage
from pneumo.data.io.reader import read_image
from pneumo.data.sources.files import iter_image_files

PIXELS = np.asarray(Image.fromarray(draw_image(0)).resize((640, 560), Image.Resampling.BICUBIC))
PIXELS_16 = PIXELS.astype(np.uint16)


def save_with_exif_rotation(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    return save_image(path, np.rot90(PIXELS).copy(), exif=exif, quality=95)


def save_with_shuffled_palette(path):
    order = np.random.default_rng(0).permutation(256).astype(np.uint8)
    image = Image.fromarray(np.argsort(order).astype(np.uint8)[PIXELS])
    image.putpalette(np.repeat(order, 3).tobytes())
    return save_image(path, image)


def save_white_is_zero(path):
    save_image(path, 65535 - PIXELS_16 * 257)
    black_is_zero = b"\x06\x01\x03\x00\x01\x00\x00\x00\x01\x00"
    assert black_is_zero in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(black_is_zero, black_is_zero[:-2] + b"\0\0"))
    return path


def save_without_preamble(path):
    dataset = make_dicom(PIXELS_16 * 16)
    del dataset.file_meta
    pydicom.dcmwrite(path, dataset, implicit_vr=True, little_endian=True)
    return path


def make_inverting_lut():
    table = pydicom.Dataset()
    table.LUTDescriptor = [256, 0, 16]
    table.add_new("LUTData", "US", list(range(255 * 200, -1, -200)))
    return [table]


WRITERS = {
    "8.JPEG": lambda path: save_image(path, PIXELS, quality=95),
    "8.tif": lambda path: save_image(path, PIXELS),
    "8.bmp": lambda path: save_image(path, PIXELS),
    "8.webp": lambda path: save_image(path, PIXELS, lossless=True),
    "16.png": lambda path: save_image(path, PIXELS_16 * 257),
    "12in16.png": lambda path: save_image(path, PIXELS_16 * 16),
    "16.tif": lambda path: save_image(path, PIXELS_16 * 257),
    "big_endian.tif": lambda path: save_image(path, (PIXELS_16 * 16).astype(">u2")),
    "white_is_zero.tif": save_white_is_zero,
    "float.tif": lambda path: save_image(path, PIXELS.astype(np.float32) / 255),
    "rgb.png": lambda path: save_image(path, Image.fromarray(PIXELS).convert("RGB")),
    "rgba.png": lambda path: save_image(path, Image.fromarray(PIXELS).convert("RGBA")),
    "palette.png": save_with_shuffled_palette,
    "rotated.jpg": save_with_exif_rotation,
    "rotated.png": save_with_exif_rotation,
    "rotated.tif": lambda path: save_image(path, np.rot90(PIXELS).copy(), tiffinfo={0x0112: 6}),
    "1.2.840.99": lambda path: save_dicom(path, make_dicom(PIXELS_16 * 16)),
    "old": save_without_preamble,
    "mono1.dcm": lambda path: save_dicom(path, make_dicom(4095 - PIXELS_16 * 16, "MONOCHROME1")),
    "rescaled.dcm": lambda path: save_dicom(
        path, make_dicom(4095 - PIXELS_16 * 16, RescaleSlope=-2, RescaleIntercept=100)
    ),
    "modality.dcm": lambda path: save_dicom(path, make_dicom(255 - PIXELS, ModalityLUTSequence=make_inverting_lut())),
    "voi.dcm": lambda path: save_dicom(
        path, make_dicom(255 - PIXELS, VOILUTSequence=make_inverting_lut(), RescaleSlope=1, RescaleIntercept=0)
    ),
    "lossless.dcm": lambda path: save_dicom(path, make_compressed_dicom(PIXELS_16 * 16, uid.JPEGLosslessSV1)),
    "j2k.dcm": lambda path: save_dicom(path, make_compressed_dicom(PIXELS_16 * 16, uid.JPEG2000Lossless)),
}


@pytest.mark.parametrize("name", WRITERS)
def test_decoding_is_independent_of_file_format(tmp_path, name):
    expected = np.asarray(Image.fromarray(PIXELS).resize((256, 256), Image.Resampling.BILINEAR), float)
    expected = (expected - expected.min()) / np.ptp(expected) * 255
    path = WRITERS[name](tmp_path / name)
    image = decode_image(path, Preprocessing(256, ("squash", "stretch_range")))
    assert np.abs(image.pixels - expected).mean() < 1.5
    assert (image.width, image.height) == (640, 560)
    default = decode_image(path, Preprocessing())
    assert np.abs(default.pixels.astype(int) - decode_image(PIXELS, Preprocessing()).pixels).mean() < 3
    assert np.array_equal(decode_image(path.read_bytes(), Preprocessing()).pixels, default.pixels)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, ">u2", np.int64, np.float16, np.float32, np.float64])
@pytest.mark.parametrize("channels", [(), (1,), (3,), (4,)])
def test_decoding_is_independent_of_dtype_and_channels(dtype, channels):
    layers = np.stack([PIXELS] * 3 + [np.full_like(PIXELS, 255)], -1)
    array = (layers[..., : channels[0]] if channels else PIXELS).astype(dtype)
    array.flags.writeable = False
    assert np.array_equal(decode_image(array, Preprocessing()).pixels, decode_image(PIXELS, Preprocessing()).pixels)


def test_pil_input_is_not_modified(tmp_path):
    with Image.open(save_with_exif_rotation(tmp_path / "rotated.jpg")) as image:
        assert {(item.width, item.height) for item in decode_images([image] * 4, Preprocessing(64))} == {(640, 560)}
        assert (image.size, image.getexif()[0x0112]) == ((560, 640), 6)


def test_invalid_arrays_report_errors():
    arrays = {"H×W": np.zeros((3, 9, 9)), "finite": np.full((9, 9), np.nan), "no pixels": np.zeros((0, 9)), "path": 7}
    for reason, image in zip(arrays, decode_images(arrays.values(), Preprocessing(64)), strict=True):
        assert reason in image.error


def test_colorfulness_excludes_margins():
    framed = Image.new("RGB", (800, 700), "blue")
    framed.paste(Image.fromarray(PIXELS), (80, 70))
    assert decode_image(framed, Preprocessing()).colorfulness == 0
    assert decode_image(np.random.default_rng(0).random((64, 64, 3)), Preprocessing()).colorfulness > 0.1


def encode_16_bit_rgb_png(gray):
    rows = b"".join(b"\0" + row.repeat(3).astype(">u2").tobytes() for row in gray)
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", *gray.shape[::-1], 16, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(rows),
        b"IEND",
    ]
    body = b"".join(struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + body


def test_invalid_files_report_errors(tmp_path):
    (tmp_path / "text.png").write_text("hello")
    (tmp_path / "empty.jpg").touch()
    truncated = save_image(tmp_path / "truncated.jpg", PIXELS)
    truncated.write_bytes(truncated.read_bytes()[:3000])
    save_image(tmp_path / "huge.png", Image.new("1", (9000, 9000)))
    save_image(tmp_path / "pages.tif", PIXELS, save_all=True, append_images=[Image.fromarray(PIXELS)])
    save_dicom(tmp_path / "multiframe.dcm", make_dicom(np.stack([PIXELS] * 3)))
    save_dicom(tmp_path / "oversized.dcm", make_dicom(PIXELS, Rows=60000, Columns=60000))
    (tmp_path / "10_bits.png").write_bytes(encode_16_bit_rgb_png(PIXELS_16 * 4))
    reasons = {
        "10_bits.png": "16-bit color",
        "text.png": "not an image",
        "empty.jpg": "not an image",
        "truncated.jpg": "damaged or incomplete",
        "huge.png": "past the limit",
        "pages.tif": "2 frames",
        "multiframe.dcm": "3 frames",
        "oversized.dcm": "past the limit",
        "absent.png": "No such file",
    }
    for reason, image in zip(
        reasons.values(), decode_images([tmp_path / n for n in reasons], Preprocessing(64)), strict=True
    ):
        assert reason in image.error


@pytest.mark.parametrize(
    "convert",
    [
        lambda mask: mask,
        lambda mask: mask * 255,
        lambda mask: Image.fromarray(mask * 255).quantize(2),
        lambda mask: np.stack([np.full_like(mask, 255), mask * 255], -1),
    ],
)
def test_mask_foreground_is_nonblack_pixels(tmp_path, convert):
    mask = np.zeros((128, 64), np.uint8)
    mask[:32] = 1
    assert decode_mask(save_image(tmp_path / "m.png", convert(mask)), 32).pixels.mean(1).tolist() == [1] * 8 + [0] * 24


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "bmp", "webp", "gif", "jp2", "dcm"])
def test_truncated_file_is_reported_as_damaged(tmp_path, suffix):
    file = tmp_path / f"a.{suffix}"
    if suffix == "dcm":
        save_dicom(file, make_dicom(draw_image(0)))
    else:
        save_image(file, draw_image(0))
    contents = file.read_bytes()
    for length in [*range(140, 600, 23), len(contents) // 2, len(contents) * 9 // 10]:
        file.write_bytes(contents[:length])
        assert list(iter_image_files(tmp_path)) == [file]
        with pytest.raises(UnreadableImage, match="damaged or incomplete"):
            read_image(file)
