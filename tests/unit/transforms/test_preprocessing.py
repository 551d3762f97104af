"""Margin trimming and intensity normalization."""

import io

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from image_factory import draw_image
from pneumo.config.preprocessing import Preprocessing
from pneumo.data.io.decode import decode_image, map_to_original, read_display_pixels

# The chest alone, so that anatomy reaches every edge.
CHEST = np.asarray(Image.fromarray(draw_image(0)[30:105, 20:108]).resize((240, 200), Image.Resampling.BICUBIC))


def decode_default(source):
    return decode_image(source, Preprocessing())


def compute_mean_difference(first, second):
    return np.abs(decode_default(first).pixels.astype(int) - decode_default(second).pixels).mean()


def encode_jpeg(pixels, quality=75):
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=quality)
    return file.getvalue()


@pytest.mark.parametrize("fill_value", [0, 110, 255])
@pytest.mark.parametrize("widths", [(1, 1, 1, 1), (0, 0, 7, 0), (60, 0, 60, 0), (500, 300, 400, 600)])
def test_margin_does_not_change_pixels(fill_value, widths):
    left, top, right, bottom = widths
    framed = np.pad(CHEST, ((top, bottom), (left, right)), constant_values=fill_value)
    assert decode_default(framed).crop_box == (left, top, left + 240, top + 200)
    assert compute_mean_difference(framed, CHEST) == 0


@pytest.mark.parametrize("seed", range(4))
def test_nested_margins_are_trimmed_around_image_with_background(seed):
    framed = image = draw_image(seed) // 2 + 40
    for width, fill_value in [(4, 0), (30, 255), (11, 90)]:
        framed = np.pad(framed, width, constant_values=fill_value)
    assert compute_mean_difference(framed, image) == 0


@pytest.mark.parametrize("fill_value", [0, 255])
@pytest.mark.parametrize("width", [3, 21])
def test_margins_are_trimmed_after_compression_and_resizing(fill_value, width):
    framed = np.pad(CHEST, width, constant_values=fill_value)
    expected = np.array([width, width, width + 240, width + 200])
    assert np.abs(decode_default(encode_jpeg(framed)).crop_box - expected).max() <= 1
    halved = Image.fromarray(framed).resize((framed.shape[1] // 2, framed.shape[0] // 2))
    assert np.abs(decode_default(halved).crop_box - expected / 2).max() <= 1.5


def test_wide_margins_do_not_reduce_jpeg_resolution():
    detailed = CHEST // 2 + np.random.default_rng(0).integers(0, 100, CHEST.shape, np.uint8)
    assert compute_mean_difference(encode_jpeg(np.pad(detailed, 800), 98), detailed) < 3


@pytest.mark.parametrize("seed", range(10))
def test_trimming_keeps_the_body(seed):
    image = draw_image(seed, True)
    left, top, right, bottom = decode_default(image // 3 + 80).crop_box
    image[top:bottom, left:right] = 0
    assert (image > 70).sum() < 10


@pytest.mark.parametrize("gain, marker_value", [(16, 65535), (4, 65535), (0.5, 255), (16, -30000)])
@pytest.mark.parametrize("corner", [(0, 0), (100, 100)], ids=["on_the_margin", "on_the_image"])
def test_markers_and_hot_pixels_do_not_change_crop_or_levels(gain, marker_value, corner):
    clean = np.pad(CHEST, 40) * float(gain)
    letter = Image.new("1", clean.shape[::-1])
    ImageDraw.Draw(letter).text(corner, "R", 1, ImageFont.load_default(56), anchor="lt", stroke_width=2)
    is_marker = np.asarray(letter) | (np.random.default_rng(0).random(clean.shape) < 0.0005)
    assert is_marker.mean() > 0.01
    before, after = decode_default(clean), decode_default(np.where(is_marker, marker_value, clean))
    assert after.crop_box == before.crop_box
    assert np.percentile(np.abs(after.pixels.astype(int) - before.pixels), 90) <= 2


@pytest.mark.parametrize("image", [np.full((50, 40), 9), np.ones((1, 1)), np.tile(np.arange(90), (60, 1))])
def test_uniform_image_is_not_trimmed(image):
    assert decode_default(image).crop_box == (0, 0, *image.shape[::-1])


@pytest.mark.parametrize("size", [None, (170, 115)])
def test_map_to_original_aligns_with_display_pixels(size):
    framed = np.pad(CHEST, ((30, 0), (20, 80)))
    decoded = decode_default(framed)
    displayed = read_display_pixels(framed, size and max(size))
    assert displayed.shape == (size or (340, 230))[::-1]
    assert np.abs(map_to_original(decoded.pixels, decoded, size) - displayed).mean() < 1
