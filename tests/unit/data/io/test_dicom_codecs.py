"""Compressed DICOM transfer syntaxes: decoded values, and codestreams that are invalid or too large."""

import io
import subprocess
import sys

import imagecodecs
import numpy as np
import pytest
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate

from image_factory import (
    JPEG_XL_LOSSLESS,
    draw_image,
    encode_lossless,
    make_compressed_dicom,
    make_dicom,
    save_image,
    serialize_dicom,
)
from pneumo.config.preprocessing import Preprocessing
from pneumo.data.io.decode import decode_image, decode_images
from pneumo.data.io.limits import UnreadableImage
from pneumo.data.io.reader import read_image

LOSSLESS = [
    uid.JPEGLossless,
    uid.JPEGLosslessSV1,
    uid.JPEGLSLossless,
    uid.JPEG2000Lossless,
    uid.HTJ2KLossless,
    JPEG_XL_LOSSLESS,
]
GRAY = draw_image(0)[:96, :80].copy()
GRAY_16 = GRAY.astype(np.uint16) * 16
COLOR = np.stack([GRAY, 255 - GRAY, GRAY // 2], -1)


def read_pixels(dataset):
    return np.asarray(read_image(serialize_dicom(dataset)).image, float)


def assert_rejected(dataset, reason="damaged"):
    with pytest.raises(UnreadableImage, match=reason):
        read_pixels(dataset)


@pytest.mark.parametrize("syntax", LOSSLESS)
@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("bits_stored", [8, 10, 12, 15, 16])
def test_lossless_values_are_exact(syntax, signed, bits_stored):
    minimum = -(2 ** (bits_stored - 1)) if signed else 0
    dtype = f"{'i' if signed else 'u'}{1 if bits_stored == 8 else 2}"
    pixels = np.linspace(minimum, minimum + 2**bits_stored - 1, 48 * 40).astype(dtype).reshape(48, 40)
    np.testing.assert_array_equal(read_pixels(make_compressed_dicom(pixels, syntax, BitsStored=bits_stored)), pixels)
    inverted = make_compressed_dicom(pixels, syntax, photometric="MONOCHROME1", BitsStored=bits_stored)
    np.testing.assert_array_equal(read_pixels(inverted), -pixels.astype(float))


@pytest.mark.parametrize("syntax", LOSSLESS)
@pytest.mark.parametrize("precision", [12, 16])
def test_sign_is_restored_from_an_unsigned_codestream(syntax, precision):
    pixels = GRAY_16.astype(np.int16) - 2048
    codestream = encode_lossless(pixels.view(np.uint16) & 0xFFF, syntax, precision)
    np.testing.assert_array_equal(read_pixels(make_compressed_dicom(pixels, syntax, codestream, BitsStored=12)), pixels)


@pytest.mark.parametrize("syntax", LOSSLESS)
def test_8_bit_codestream_in_16_bits_allocated(syntax):
    dataset = make_compressed_dicom(GRAY, syntax, BitsAllocated=16)
    np.testing.assert_array_equal(read_pixels(dataset), GRAY)


@pytest.mark.parametrize(
    "syntax, pixels, encode",
    [
        (uid.JPEGBaseline8Bit, GRAY, lambda pixels: imagecodecs.jpeg_encode(pixels, 98)),
        (uid.JPEGExtended12Bit, GRAY_16, lambda pixels: imagecodecs.jpeg_encode(pixels, 95, bitspersample=12)),
        (uid.JPEGLSNearLossless, GRAY_16, lambda pixels: imagecodecs.jpegls_encode(pixels, 2)),
        (uid.JPEG2000, GRAY, lambda pixels: imagecodecs.jpeg2k_encode(pixels, 50, codecformat="jp2")),
        (uid.HTJ2K, GRAY_16, lambda pixels: imagecodecs.htj2k_encode(pixels, 0.0001, reversible=False)),
        ("1.2.840.10008.1.2.4.112", GRAY, lambda pixels: imagecodecs.jpegxl_encode(pixels, distance=0.1)),
    ],
)
def test_lossy_values_are_close(syntax, pixels, encode):
    assert np.abs(read_pixels(make_compressed_dicom(pixels, syntax, encode(pixels))) - pixels).mean() < 3


@pytest.mark.parametrize("syntax", LOSSLESS)
@pytest.mark.parametrize("planar_configuration", [0, 1])
def test_lossless_color_is_exact(syntax, planar_configuration):
    dataset = make_compressed_dicom(COLOR, syntax, photometric="RGB", PlanarConfiguration=planar_configuration)
    np.testing.assert_array_equal(read_pixels(dataset), COLOR)


@pytest.mark.filterwarnings("ignore:.*Photometric Interpretation:UserWarning")
@pytest.mark.parametrize("photometric", ["YBR_FULL_422", "YBR_FULL", "RGB"])
@pytest.mark.parametrize("options", [{"subsampling": "4:2:2"}, {"keep_rgb": True}])
def test_color_jpeg_matches_pillow(photometric, options):
    Image.fromarray(COLOR).save(file := io.BytesIO(), "JPEG", **options)
    dataset = make_compressed_dicom(
        COLOR, uid.JPEGBaseline8Bit, file.getvalue(), "RGB", PhotometricInterpretation=photometric
    )
    assert np.abs(read_pixels(dataset) - np.asarray(Image.open(file))).max() <= 1


@pytest.mark.parametrize("syntax", [uid.JPEGLSLossless, uid.JPEG2000Lossless])
def test_ybr_is_converted_once(syntax):
    if syntax == uid.JPEG2000Lossless:  # the codec reverses its own transform
        pixels, photometric = COLOR, "YBR_RCT"
    else:
        pixels, photometric = np.array(Image.fromarray(COLOR).convert("YCbCr")), "YBR_FULL"
    dataset = make_compressed_dicom(pixels, syntax, photometric="RGB", PhotometricInterpretation=photometric)
    assert np.abs(read_pixels(dataset) - COLOR).max() <= 3


@pytest.mark.parametrize("syntax", LOSSLESS)
@pytest.mark.parametrize(
    "tags",
    [
        {"Rows": 104},
        {"Rows": 88},
        {"Rows": 80, "Columns": 96},
        {"SamplesPerPixel": 3, "PlanarConfiguration": 0},
        {"BitsAllocated": 8, "BitsStored": 8},
    ],
)
def test_header_that_contradicts_the_codestream_is_damaged(syntax, tags):
    assert_rejected(make_compressed_dicom(GRAY_16, syntax, encode_lossless(GRAY_16, syntax, 16), **tags))


@pytest.mark.parametrize("syntax", LOSSLESS)
def test_truncated_codestream_is_damaged(syntax):
    codestream = encode_lossless(GRAY_16, syntax, 16)
    for length in (2, 12, 60, len(codestream) // 2, len(codestream) * 9 // 10):
        assert_rejected(make_compressed_dicom(GRAY_16, syntax, codestream[:length]))


def test_malformed_jp2_container_is_damaged():
    assert_rejected(make_compressed_dicom(GRAY_16, uid.JPEG2000, b"\0\0\0\x0cjP  \r\n\x87\n" + bytes(64)))


@pytest.mark.parametrize("syntax", LOSSLESS)
@pytest.mark.parametrize("has_offset_table", [False, True])
def test_fragments_are_joined_and_undeclared_frames_are_rejected(syntax, has_offset_table):
    dataset, codestream = make_compressed_dicom(GRAY_16, syntax), bytes(encode_lossless(GRAY_16, syntax, 16))
    dataset.PixelData = encapsulate([codestream], 3, has_offset_table)
    np.testing.assert_array_equal(read_pixels(dataset), GRAY_16)
    dataset.PixelData = encapsulate([codestream] * 2, 3, has_offset_table)
    assert_rejected(dataset, "2 frames")


@pytest.mark.parametrize("syntax", LOSSLESS)
def test_sizes_are_validated_before_decoding(syntax, monkeypatch):
    invocations = []
    monkeypatch.setattr("pneumo.data.io.dicom_codecs.decode_frame", lambda *arguments: invocations.append(arguments))
    assert_rejected(make_compressed_dicom(GRAY_16, syntax, Rows=9000, Columns=9000), "past the limit")
    assert_rejected(make_compressed_dicom(GRAY_16, syntax, Rows=8, Columns=8))
    assert_rejected(make_compressed_dicom(GRAY_16, syntax, NumberOfFrames=500), "500 frames")
    assert not invocations


def test_deflated_file_has_a_size_limit(monkeypatch):
    dataset = make_dicom(GRAY_16)
    dataset.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    np.testing.assert_array_equal(read_pixels(dataset), GRAY_16)
    monkeypatch.setattr("pneumo.data.io.dicom.MAX_INFLATED_BYTES", GRAY_16.nbytes)
    assert_rejected(dataset, "inflated size")


@pytest.mark.parametrize("syntax, name", [(uid.MPEG2MPML, "MPEG2"), ("1.2.3.4", "an unknown transfer syntax")])
def test_unsupported_syntax_is_named(syntax, name):
    assert_rejected(make_compressed_dicom(GRAY_16, syntax, b"00"), f"no decoder exists for {name}")


def test_threads_keep_the_order_and_isolate_errors():
    images = [np.roll(GRAY_16, shift, 0) for shift in range(4)]
    cases = [(pixels, syntax, row_count) for pixels in images for syntax in LOSSLESS for row_count in (96, 104)]
    files = [serialize_dicom(make_compressed_dicom(pixels, syntax, Rows=rows)) for pixels, syntax, rows in cases]
    for (pixels, _, row_count), image in zip(cases, decode_images(files, Preprocessing(32)), strict=True):
        if row_count == 96:
            np.testing.assert_array_equal(image.pixels, decode_image(pixels, Preprocessing(32)).pixels)
        else:
            assert "damaged" in image.error


def test_reading_a_jpeg_imports_no_dicom_library(tmp_path):
    script = (
        "import sys; from pneumo.data.io.decode import read_display_pixels; read_display_pixels(sys.argv[1]); "
        "print(sorted({'pydicom', 'imagecodecs'} & sys.modules.keys()))"
    )
    command = [sys.executable, "-c", script, save_image(tmp_path / "a.jpg", GRAY)]
    assert subprocess.check_output(command, text=True).strip() == "[]"
