"""Augmentation of whole batches."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from image_factory import draw_image
from pneumo.cli.hydra_app import load_config
from pneumo.config.schema import AugmentConfig
from pneumo.transforms.augmentation import augment, blur, split_augment, to_input

V2 = "torchvision.transforms.v2."
CPU = torch.device("cpu")


def test_edge_augmentation_has_configured_probability_and_keeps_center():
    torch.manual_seed(0)
    images, _ = augment(AugmentConfig(edges=0.4), torch.full((4000, 40, 40), 255, dtype=torch.uint8), 40)
    assert (images < 0.999).flatten(1).any(1).float().mean() == pytest.approx(0.4, abs=0.05)
    assert (images[..., 4:-4, 4:-4] > 0.999).all()


def test_augmentation_differs_per_image():
    pixels = torch.from_numpy(np.stack([draw_image(0)] * 8))
    images, _ = augment(load_config().augment, pixels, 32)
    assert len(images.flatten(1).unique(dim=0)) == 8
    assert 0 <= images.min() < images.max() <= 1


def test_flip_returns_original_or_flipped_image():
    torch.manual_seed(0)
    pixels = torch.from_numpy(np.stack([draw_image(0)] * 16))
    original, (images, _) = to_input(pixels, 128)[0], augment(AugmentConfig(flip=True), pixels, 128)
    outcomes = {
        (torch.allclose(image, original, atol=1e-4), torch.allclose(image, original.flip(-1), atol=1e-4))
        for image in images
    }
    assert outcomes == {(True, False), (False, True)}


def test_masks_are_transformed_with_their_images():
    masks = torch.from_numpy(np.stack([draw_image(seed) > 100 for seed in range(4)])).byte()
    images, augmented_masks = augment(
        AugmentConfig(min_area=0.3, max_aspect=1.5, flip=True, rotation=30), masks * 255, 64, masks
    )
    torch.testing.assert_close(images, augmented_masks)
    assert not torch.allclose(augmented_masks, to_input(masks * 255, 64), atol=0.5)


def test_blur_is_a_box_filter():
    images = torch.rand(2, 1, 9, 9)
    torch.testing.assert_close(blur(images)[..., 1:-1, 1:-1], F.avg_pool2d(images, 3, 1))


def test_ambiguous_key_goes_to_custom_transform():
    built_in, custom = split_augment(AugmentConfig(_target_=V2 + "ColorJitter", brightness=0.25, flip=True), CPU)
    assert (built_in, custom.transform.brightness) == (AugmentConfig(flip=True), (0.75, 1.25))


def test_glare_brightens_a_spot_in_the_configured_fraction_of_images():
    torch.manual_seed(0)
    images, _ = augment(AugmentConfig(glare=0.25), torch.zeros(400, 32, 32, dtype=torch.uint8), 32)
    peaks = images.amax((1, 2, 3))
    assert 0.2 < (peaks > 0).float().mean() < 0.3
    assert (images.mean((1, 2, 3)) <= 0.3 * peaks).all()
