"""The lung segmenter, and the crop as a preprocessing step."""

import numpy as np
import pytest

from image_factory import draw_image, save_image
from lung_support import CROPPING, detect_incomplete_lungs, draw_lines, embed_in_screenshot
from pneumo.config.preprocessing import Preprocessing
from pneumo.data.cache import load_cached_pixels
from pneumo.data.io.pipeline import predict_lung_masks, preprocess_images
from pneumo.data.sources.phantoms import draw_synthetic_image

HALVES = {"top": np.s_[:64], "bottom": np.s_[64:], "left": np.s_[:, :64], "right": np.s_[:, 64:]}


@pytest.mark.parametrize("is_positive", [False, True])
def test_segmenter_matches_synthetic_lung_masks(is_positive):
    images, masks, _ = map(
        np.array,
        zip(*(draw_synthetic_image(np.random.default_rng(index), is_positive) for index in range(8)), strict=True),
    )
    predicted = predict_lung_masks(images)
    assert (2 * (predicted & masks).sum((1, 2)) / (predicted.sum((1, 2)) + masks.sum((1, 2)))).min() > 0.9


@pytest.mark.parametrize("seed", range(4))
def test_crop_contains_lungs_and_is_invariant_to_screenshot(seed):
    image, lungs, _ = draw_synthetic_image(np.random.default_rng(seed), True)
    original, framed = preprocess_images([image, embed_in_screenshot(image)], CROPPING)
    left, top, right, bottom = original.crop_box
    assert lungs[top:bottom, left:right].sum() > 0.99 * lungs.sum()
    assert (right - left) * (bottom - top) < 2.6 * lungs.sum()
    assert np.abs(np.array(framed.crop_box) - [150, 30, 150, 30] - original.crop_box).max() <= 4


def test_crop_is_bitwise_independent_of_batch():
    images = [draw_image(seed, seed % 2) for seed in range(20)]
    expected = [image.pixels for image in preprocess_images(images, CROPPING)]
    for batch_size in (1, 7):
        parts = [preprocess_images(images[start : start + batch_size], CROPPING) for start in range(0, 20, batch_size)]
        assert np.array_equal([image.pixels for part in parts for image in part], expected)


@pytest.mark.parametrize("half", HALVES)
def test_half_chest_has_incomplete_lungs(half):
    assert detect_incomplete_lungs([draw_image(seed, seed % 2)[HALVES[half]] for seed in range(8)]).all()


def test_tightly_collimated_chest_has_complete_lungs():
    images = []
    for seed in range(8):
        image, lungs, _ = draw_synthetic_image(np.random.default_rng(seed), seed % 2)
        images += [image, image[lungs.any(1)][:, lungs.any(0)]]
    assert not detect_incomplete_lungs(images).any()


def test_colorfulness_excludes_pixels_outside_crop():
    screen = np.repeat(embed_in_screenshot(draw_image(0))[..., None], 3, 2)
    screen[20:100, 60:120], screen[110:180, 60:120] = (255, 0, 0), (0, 0, 255)
    assert preprocess_images([screen], Preprocessing())[0].colorfulness > 0.02
    assert preprocess_images([screen], CROPPING)[0].colorfulness == 0


def test_cache_matches_prediction_preprocessing(tmp_path):
    files = [
        save_image(tmp_path / f"{index}.png", image)
        for index, image in enumerate([draw_image(0), draw_lines(0), draw_image(1)])
    ]
    (tmp_path / "broken.png").write_bytes(b"not an image")
    files.append(tmp_path / "broken.png")
    pixels, metadata = load_cached_pixels(tmp_path, files, CROPPING)
    images = preprocess_images(files, CROPPING)
    assert np.array_equal(pixels, [image.pixels for image in images])
    assert list(metadata.crop_box) == [image.crop_box for image in images]
    assert list(metadata.no_lungs[:3]) == [False, True, False] and metadata.error[3]
