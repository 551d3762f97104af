"""DICOM rendering, display shutters and header metadata."""

import io
import math

import numpy as np
import pydicom
import pytest

from image_factory import draw_image, make_dicom, save_dicom, serialize_dicom
from pneumo.config.preprocessing import Preprocessing
from pneumo.data.io.decode import decode_images, decode_mask
from pneumo.data.io.limits import UnreadableImage
from pneumo.data.io.reader import read_image

RANDOM_ID = "0004cfab-14fd-4e49-80ba-63a80b6bddd6"
RAMP = np.arange(1024, dtype=np.uint16).reshape(32, 32)
X = RAMP.astype(float)
CURVE = (np.sqrt(np.arange(512) / 511) * 255).astype(np.uint8)


def decode_dataset(dataset, preprocessing=None):
    dataset.save_as(file := io.BytesIO(), enforce_file_format=True)
    return next(decode_images([file.getvalue()], preprocessing or Preprocessing(32, ("squash", "stretch_range"))))


def make_lut(descriptor, vr, data):
    item = pydicom.Dataset()
    item.add_new("LUTDescriptor", "US", descriptor)
    item.add_new("LUTData", vr, data)
    return [item]


def make_window_tags(center, width, **tags):
    return {"WindowCenter": center, "WindowWidth": width, **tags}


def make_view_code(value):
    item = pydicom.Dataset()
    item.CodeValue = value
    return [item]


CURVED = CURVE[(RAMP.astype(int) - 100).clip(0, 511)]
TRANSFORMS = {
    "linear": (make_window_tags([500, 9], [201, 9]), X.clip(399.5, 599.5)),
    "exact": (make_window_tags(500, 4, VOILUTFunction="LINEAR_EXACT"), X.clip(498, 502)),
    "sigmoid": (make_window_tags(500, 200, VOILUTFunction="SIGMOID"), 1 / (1 + np.exp(-4 * (X - 500) / 200))),
    "empty function": (make_window_tags(500, 201, VOILUTFunction=""), X.clip(399.5, 599.5)),
    "negative slope": (make_window_tags(500, 201, RescaleSlope=-1, RescaleIntercept=900), (900 - X).clip(399.5, 599.5)),
    "empty slope": (make_window_tags(500, 201, RescaleSlope=None, RescaleIntercept=None), X.clip(399.5, 599.5)),
    "zero slope": ({"RescaleSlope": 0, "RescaleIntercept": 0}, X),
    "zero window": (make_window_tags(500, 0), X),
    "window outside the value range": (make_window_tags(9000, 10), X),
    "8 bits in words": ({"VOILUTSequence": make_lut([512, 100, 8], "US", CURVE.tolist())}, CURVED),
    "8 bits packed": ({"VOILUTSequence": make_lut([512, 100, 8], "OW", CURVE.tobytes())}, CURVED),
    "9 bits": ({"VOILUTSequence": make_lut([512, 100, 9], "OW", (CURVE.astype("<u2") * 2).tobytes())}, CURVED),
    "table from below zero": (
        {
            "RescaleSlope": 1,
            "RescaleIntercept": -200,
            "VOILUTSequence": make_lut([512, 65436, 8], "OW", CURVE.tobytes()),
        },
        CURVED,
    ),
    "short table": (
        make_window_tags(500, 201, VOILUTSequence=make_lut([512, 0, 16], "US", [1, 2])),
        X.clip(399.5, 599.5),
    ),
    "modality table": (
        make_window_tags(100, 51, ModalityLUTSequence=make_lut([512, 100, 8], "OW", CURVE.tobytes())),
        CURVED.clip(74.5, 124.5),
    ),
    "inverse": ({"PresentationLUTShape": "INVERSE"}, -X),
    "inverse once": ({"PresentationLUTShape": "INVERSE", "photometric": "MONOCHROME1"}, -X),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_modality_and_voi_transforms_follow_the_standard(name):
    tags, expected = TRANSFORMS[name]
    image = decode_dataset(make_dicom(RAMP, **tags))
    assert not image.error
    assert np.abs(image.pixels - (expected - expected.min()) / np.ptp(expected) * 255).max() < 0.51


@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
@pytest.mark.parametrize("limits", [(4000,), (4095, 3000)])
def test_padding_is_black_and_excluded_from_normalization(photometric, limits):
    clean = draw_image(0)[30:105, 20:108].astype(np.uint16) * 4
    corner = np.add.outer(np.arange(75), np.arange(88)) < 25
    padding = np.random.default_rng(0).integers(min(limits), max(limits) + 1, clean.shape, np.uint16)
    padded = make_dicom(np.where(corner, padding, clean), photometric)
    for name, limit in zip(["PixelPaddingValue", "PixelPaddingRangeLimit"], limits, strict=False):
        padded.add_new(name, "US", limit)
    pixels, expected = (
        decode_dataset(dataset, Preprocessing(64)).pixels for dataset in (padded, make_dicom(clean, photometric))
    )
    assert not pixels[:6, :6].any()
    assert np.abs(pixels[30:].astype(int) - expected[30:]).mean() < 1.5


def make_float_dicom(pixels, photometric="MONOCHROME2", **tags):
    dataset = make_dicom(np.zeros(pixels.shape, np.uint8), photometric, BitsAllocated=8 * pixels.itemsize, **tags)
    del dataset.PixelData, dataset.BitsStored, dataset.HighBit, dataset.PixelRepresentation
    setattr(dataset, "FloatPixelData" if pixels.itemsize == 4 else "DoubleFloatPixelData", pixels.tobytes())
    return dataset


def assert_displayed_as(dataset, expected):
    image = decode_dataset(dataset, Preprocessing(32, ("blacken_padding", "apply_shutter", "squash", "stretch_range")))
    assert not image.error
    assert np.abs(image.pixels - (expected - expected.min()) / np.ptp(expected) * 255).max() < 0.51


@pytest.mark.parametrize("dtype, scale", [("f4", 1e-3), ("f4", 1e35), ("f8", 1e-3), ("f8", 1e300), ("f8", 1e-300)])
def test_float_pixels_of_any_magnitude(dtype, scale):
    assert_displayed_as(make_float_dicom(((X - 300) * scale).astype(dtype)), X)


def test_float_window_is_exact():
    assert_displayed_as(make_float_dicom(X / 500, **make_window_tags(0.5, 1)), X.clip(0, 500))


@pytest.mark.parametrize("photometric, sign", [("MONOCHROME2", 1), ("MONOCHROME1", -1)])
@pytest.mark.parametrize("dtype, prefix", [("f4", "Float"), ("f8", "DoubleFloat")])
@pytest.mark.parametrize("tags", [{}, make_window_tags(512, 2048)])
def test_float_padding_and_nan_are_black(dtype, prefix, photometric, sign, tags):
    pixels, expected = X.astype(dtype), sign * X
    pixels[9, :5] = [np.nan, np.inf, -np.inf, 5000.5, 6000.5]
    expected[9, :5] = expected.min()
    padding = {f"{prefix}PixelPaddingValue": 6000.5, f"{prefix}PixelPaddingRangeLimit": 5000.5}
    assert_displayed_as(make_float_dicom(pixels, photometric, **padding, **tags), expected)


def test_float_image_without_finite_pixels_is_rejected():
    assert "not finite" in decode_dataset(make_float_dicom(X * np.nan)).error


def make_rectangle_tags(top, bottom, left, right):
    return {
        "ShutterShape": "RECTANGULAR",
        "ShutterUpperHorizontalEdge": top,
        "ShutterLowerHorizontalEdge": bottom,
        "ShutterLeftVerticalEdge": left,
        "ShutterRightVerticalEdge": right,
    }


ROW, COLUMN = np.mgrid[1:33, 1:33]
RECTANGLE = make_rectangle_tags(3, 20, 7, 30)
IN_RECTANGLE = np.pad(np.ones((18, 24), bool), ((2, 12), (6, 2)))
CIRCLE = {"ShutterShape": "CIRCULAR", "CenterOfCircularShutter": [12, 18], "RadiusOfCircularShutter": 10}
IN_CIRCLE = np.hypot(ROW - 12, COLUMN - 18) <= 10
SHUTTERS = {
    "rectangle": (RECTANGLE, IN_RECTANGLE),
    "rectangle beyond the image": (make_rectangle_tags(-5, 20, 0, 99), ROW <= 20),
    "circle": (CIRCLE, IN_CIRCLE),
    "non-square pixels": (CIRCLE | {"PixelAspectRatio": [2, 1]}, np.hypot(2 * (ROW - 12), COLUMN - 18) <= 10),
    "polygon": (
        {"ShutterShape": "POLYGONAL", "VerticesOfThePolygonalShutter": [2, 5, 2, 25, 22, 5]},
        (ROW >= 2) & (COLUMN >= 5) & (ROW + COLUMN <= 27),
    ),
    "intersection": (RECTANGLE | CIRCLE | {"ShutterShape": ["CIRCULAR", "RECTANGULAR"]}, IN_RECTANGLE & IN_CIRCLE),
    "one malformed shape": (CIRCLE | {"ShutterShape": ["RECTANGULAR", "CIRCULAR"]}, IN_CIRCLE),
    "empty rectangle": (make_rectangle_tags(0, 0, 0, 0), ROW > 0),
    "empty shape": (RECTANGLE | {"ShutterShape": None}, ROW > 0),
}


@pytest.mark.parametrize("name", SHUTTERS)
@pytest.mark.parametrize("photometric, sign", [("MONOCHROME2", 1), ("MONOCHROME1", -1)])
@pytest.mark.parametrize("p_value, brightness", [(None, 0), (0x3333, 0.2), (0xFFFF, 1)])
def test_shutter_follows_the_standard(name, photometric, sign, p_value, brightness):
    tags, visible = SHUTTERS[name]
    values = sign * X
    expected = np.where(visible, values, values[visible].min() + brightness * np.ptp(values[visible]))
    assert_displayed_as(make_dicom(RAMP, photometric, ShutterPresentationValue=p_value, **tags), expected)


def test_shutter_applies_to_color():
    pixels = np.random.default_rng(0).integers(1, 256, (32, 32, 3), np.uint8)
    image = read_image(serialize_dicom(make_dicom(pixels, "RGB", **CIRCLE))).image
    np.testing.assert_array_equal(image, pixels * IN_CIRCLE[..., None])


def test_shutter_does_not_apply_to_masks():
    dataset = make_dicom(IN_CIRCLE.astype(np.uint8), ShutterPresentationValue=0xFFFF, **RECTANGLE)
    np.testing.assert_array_equal(decode_mask(serialize_dicom(dataset), 32).pixels, IN_CIRCLE)


@pytest.mark.parametrize("p_value", [0, 0xFFFF])
def test_rectangular_shutter_equals_cropping(p_value):
    inner = draw_image(0)[30:105, 20:108].astype(np.uint16) * 16
    pixels = np.random.default_rng(0).integers(0, 4096, (115, 128), np.uint16)
    pixels[20:95, 20:108] = inner
    dataset = make_dicom(pixels, ShutterPresentationValue=p_value, **make_rectangle_tags(21, 95, 21, 108))
    np.testing.assert_array_equal(
        decode_dataset(dataset, Preprocessing()).pixels, decode_dataset(make_dicom(inner), Preprocessing()).pixels
    )


def test_preprocessing_without_the_shutter_step_ignores_shutters():
    """A stored run identifies its images by the digest of the pixels that its recorded steps produce."""
    recorded = Preprocessing(64, ("blacken_padding", "trim_margins", "stretch_levels", "squash"))
    np.testing.assert_array_equal(
        decode_dataset(make_dicom(RAMP, **CIRCLE), recorded).pixels, decode_dataset(make_dicom(RAMP), recorded).pixels
    )


def test_patient_ids_are_normalized():
    def read_patient(name):
        return decode_dataset(make_dicom(RAMP, PatientID=name)).dicom_patient

    assert read_patient("007") == read_patient(" 7") != read_patient("70")
    assert read_patient("Ab 012") == read_patient("ab12") != ""
    assert {read_patient(name) for name in ["", "ANONYMOUS", "Anon", "unknown", "none", "0", "000"]} == {""}


@pytest.mark.parametrize(
    "tags, field, expected",
    [
        ({"ViewPosition": "AP"}, "view", "AP"),
        ({"ViewPosition": "RL"}, "view", "LATERAL"),
        ({"ViewPosition": "LLD"}, "view", ""),
        ({"ViewPosition": "JANE DOE"}, "view", ""),
        ({"ViewCodeSequence": make_view_code("399173006")}, "view", "LATERAL"),
        ({"PatientOrientation": ["A", "F"]}, "view", "LATERAL"),
        ({"PatientOrientation": ["L", "F"]}, "view", ""),
        ({"PatientSex": "M"}, "sex", "M"),
        ({"PatientSex": "O"}, "sex", ""),
        ({"PatientAge": "018M"}, "age", 1.5),
        ({"PatientBirthDate": "19800101", "StudyDate": "20200101"}, "age", 40),
        ({"PatientAge": "999Y"}, "age", math.nan),
    ],
)
def test_metadata_is_read_from_tags(tags, field, expected):
    np.testing.assert_equal(getattr(decode_dataset(make_dicom(RAMP, **tags)), field), expected)


@pytest.mark.parametrize("frame_count", [2, 3])
def test_undeclared_frames_are_rejected(tmp_path, frame_count):
    dataset = make_dicom(draw_image(0))
    dataset.PixelData = np.stack([draw_image(0)] * frame_count).tobytes()
    with pytest.raises(UnreadableImage, match=f"{frame_count} frames"):
        read_image(save_dicom(tmp_path / "a.dcm", dataset))


def test_image_id_is_not_a_patient_id(tmp_path):
    def read_patient(name, **tags):
        return read_image(save_dicom(tmp_path / name, make_dicom(draw_image(0), **tags))).tags["dicom_patient"]

    assert not read_patient(f"{RANDOM_ID}.dcm", PatientID=RANDOM_ID)
    assert not read_patient("renamed.dcm", PatientID=RANDOM_ID, SeriesDescription="view: PA")
    assert read_patient("first_visit.dcm", PatientID=RANDOM_ID)
    assert read_patient("4711.dcm", PatientID="4711")


@pytest.mark.parametrize(("tags", "view"), [({"ViewPosition": "AP SUPINE"}, "AP"), ({"Modality": "CT"}, "CT")])
def test_view_is_read_from_tags(tmp_path, tags, view):
    assert read_image(save_dicom(tmp_path / "a.dcm", make_dicom(draw_image(0), **tags))).tags["view"] == view
