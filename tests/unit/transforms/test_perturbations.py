"""Perturbations, their metrics, and the local contrast augmentation."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageOps

from image_factory import draw_image
from pneumo.config.schema import AugmentConfig
from pneumo.evaluation.predictions import Predictions
from pneumo.evaluation.robustness import compute_perturbation_metrics
from pneumo.transforms.augmentation import augment
from pneumo.transforms.perturbations import PERTURBATIONS, apply_clahe


def make_predictions(predicted, ood_reasons):
    rows = {
        "target": [0, 0, 1, 1, 1],
        "predicted": predicted,
        "probability": predicted,
        "unfamiliar": ood_reasons,
        "site": "",
        "group": range(5),
    }
    return Predictions(pd.DataFrame(rows), ("NORMAL", "PNEUMONIA"))


def test_changed_and_abstained_predictions_are_counted_separately():
    originals = make_predictions([0, 0, 1, 1, 1], [""] * 5)
    darker = make_predictions([1, 0, 0, 1, 1], ["", "", "blank", "blank", ""])
    metrics = compute_perturbation_metrics(originals, {"darker": darker})["darker"]
    assert (metrics.n, metrics.changed_calls, metrics.withheld, metrics.more_errors) == (5, 1, 2, [1, 1])


def test_clahe_with_one_tile_and_no_limit_matches_pillow():
    image = Image.fromarray(draw_image(0))
    difference = np.asarray(apply_clahe(image, 1, 256), int) - np.asarray(ImageOps.equalize(image))
    assert np.abs(difference).mean() < 3


def test_clahe_contrast_gain_matches_clip_limit():
    low_contrast = np.random.default_rng(0).integers(120, 136, (256, 256), np.uint8)
    assert np.asarray(apply_clahe(Image.fromarray(low_contrast), 4, 2.0)).std() == pytest.approx(
        2.875 * low_contrast.std(), rel=0.05
    )


@pytest.mark.parametrize("name", PERTURBATIONS)
@pytest.mark.parametrize("size", [2, 28, 128])
def test_perturbation_changes_image_of_any_size(name, size):
    image = Image.fromarray(draw_image(0)).resize((size, size))
    changed = np.asarray(PERTURBATIONS[name].apply(image))
    assert changed.ndim == 2 and changed.size
    assert size < 128 or not np.array_equal(changed, image)


def test_local_contrast_applies_to_configured_fraction():
    pixels = torch.from_numpy(np.stack([draw_image(seed) // 3 + 80 for seed in range(20)]))
    torch.manual_seed(0)
    images, _ = augment(AugmentConfig(local_contrast=0.5), pixels, 128)
    gains = images.flatten(1).std(1) / (pixels / 255).flatten(1).std(1)
    assert ((gains - 1).abs() < 1e-3).sum() == 10
    slopes = images.diff().abs().mean((1, 2, 3)) / (pixels / 255).diff().abs().mean((1, 2))
    assert (slopes > 1.1).sum() == 10
