"""Inputs and helpers for the tests of the lung crop."""

import numpy as np
import torch
from PIL import Image, ImageDraw

from pneumo.config.preprocessing import Preprocessing
from pneumo.data.io.pipeline import get_default_lung_crop, load_crop_module, preprocess_images

CROPPING = Preprocessing().append_step(get_default_lung_crop())


def draw_lines(seed):
    """Draw random lines, which contain no lungs."""
    rng = np.random.default_rng(seed)
    image = Image.fromarray(rng.integers(20, 50, (96, 96), np.uint8))
    for _ in range(3):
        ImageDraw.Draw(image).line(rng.integers(96, size=4).tolist(), int(rng.integers(150, 255)), 9)
    return np.asarray(image)


def embed_in_screenshot(image, left=150, top=30):
    screen = np.random.default_rng(0).integers(20, 60, (190, 300), np.uint8)
    screen[:15], screen[:, :50] = 200, 120
    screen[top : top + len(image), left : left + len(image)] = image
    return screen


def detect_incomplete_lungs(images):
    crops = np.stack([image.pixels for image in preprocess_images(images, CROPPING)])
    return load_crop_module(get_default_lung_crop()).detect_incomplete_lungs(torch.from_numpy(crops)[:, None] / 255)
