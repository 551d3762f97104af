"""Perturbations of an image before preprocessing, for the robustness test and the OOD detector."""

import io
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageOps

# Increment this whenever a perturbation gives other pixels. The cache stores it.
PERTURBATION_VERSION = 1
# Images are reduced to this size before they are perturbed.
SOURCE_IMAGE_SIZE = 400
BILINEAR = Image.Resampling.BILINEAR
# Framing and intensity perturbations preserve the label. A model should abstain on out-of-distribution images and on
# the border alone, whose scores also reveal shortcut features.
Group = Literal["framing", "intensity", "ood", "border"]


@dataclass(frozen=True)
class Perturbation:
    title: str  # completes "images that are …"
    group: Group
    apply: Callable[[Image.Image], Image.Image]  # takes an 8-bit grayscale image

    @property
    def is_label_preserving(self) -> bool:
        return self.group in ("framing", "intensity")


def _crop_fraction(image: Image.Image, box: tuple[float, float, float, float]) -> Image.Image:
    left, top, right, bottom = box
    width, height = image.size
    return image.crop((int(left * width), int(top * height), math.ceil(right * width), math.ceil(bottom * height)))


def _add_margins(image: Image.Image) -> Image.Image:
    """Add a thin white border, and black bars on the left and right."""
    framed = ImageOps.expand(image, max(image.width // 50, 1), 255)
    return ImageOps.expand(framed, (image.width // 3, 0), 0)


def _add_textured_background(image: Image.Image) -> Image.Image:
    width, height = image.size
    texture = np.random.default_rng(0).integers(20, 110, (12, 12), dtype=np.uint8)
    background = Image.fromarray(texture).resize((round(1.3 * width), round(1.3 * height)), BILINEAR)
    background.paste(image, (round(0.18 * width), round(0.12 * height)))
    return background


def _embed_in_screenshot(image: Image.Image) -> Image.Image:
    """Embed `image` in a viewer's window, with a toolbar, a strip of thumbnails and a panel of text."""
    width, height = image.size
    bar, strip = max(height // 9, 1), max(width // 4, 1)
    screen = Image.new("L", (round(1.9 * width), height + 2 * bar), 35)
    screen.paste(image, (strip + width // 12, bar + bar // 2))
    draw = ImageDraw.Draw(screen)
    draw.rectangle((0, 0, screen.width, bar), 205)
    draw.rectangle((round(1.45 * width), bar, screen.width, screen.height), 235)
    for index in range(8):
        draw.rectangle(((2 * index + 0.4) * bar, 0.2 * bar, (2 * index + 1.4) * bar, 0.8 * bar), 90)
        for line in range(12):  # simulated report text
            left, top = (1.48 + 0.05 * index) * width, (1.4 + 0.7 * line) * bar
            draw.rectangle((left, top, left + 0.01 * width * (2 + (index + line) % 3), top + 0.2 * bar), 60)
    screen.paste(image.resize((strip, strip)), (0, 2 * bar))
    return screen


def _add_marker(image: Image.Image) -> Image.Image:
    """Convert `image` to 12 bits, and add an L-shaped marker at the 16-bit maximum."""
    pixels = np.asarray(image).astype(np.uint16) * 16
    unit_y, unit_x = (max(length // 100, 1) for length in pixels.shape)
    pixels[8 * unit_y : 14 * unit_y, 8 * unit_x : 9 * unit_x] = 65535
    pixels[13 * unit_y : 14 * unit_y, 8 * unit_x : 12 * unit_x] = 65535
    return Image.fromarray(pixels)


def _apply_gamma(image: Image.Image, gamma: float) -> Image.Image:
    return image.point([round(255 * (level / 255) ** gamma) for level in range(256)])


def apply_clahe(image: Image.Image, tile_count: int = 8, clip_limit: float = 2.0) -> Image.Image:
    """Apply contrast-limited adaptive histogram equalization (CLAHE).

    Args:
        image: An 8-bit grayscale image.
        tile_count: Tiles per axis. Their intensity curves are interpolated between the tile centers.
        clip_limit: The maximum count of a histogram bin, relative to the mean.
    """
    pixels = np.asarray(image)
    rows, columns = ((np.arange(length) + 0.5) * tile_count / length for length in pixels.shape)
    tile_of_pixel = rows.astype(int)[:, None] * tile_count + columns.astype(int)
    counts = np.bincount((tile_of_pixel * 256 + pixels).ravel(), minlength=tile_count**2 * 256).reshape(-1, 256)
    frequencies = (counts / np.maximum(counts.sum(1, keepdims=True), 1)).clip(max=clip_limit / 256)
    frequencies += (1 - frequencies.sum(1, keepdims=True)) / 256
    curves = (255 * frequencies.cumsum(1)).astype(np.float32).ravel()

    blended = np.zeros(pixels.shape, np.float32)
    for tile_row, row_weight in _find_neighboring_tiles(rows, tile_count):
        for tile_column, column_weight in _find_neighboring_tiles(columns, tile_count):
            indices = (tile_row[:, None] * tile_count + tile_column) * 256 + pixels
            blended += curves[indices] * row_weight[:, None] * column_weight
    return Image.fromarray(blended.round().astype(np.uint8))


def _find_neighboring_tiles(positions: np.ndarray, tile_count: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the indices and interpolation weights of the tile centers before and after each of `positions`."""
    before, weight = np.divmod(positions.astype(np.float32) - 0.5, 1)
    return [
        (before.astype(int).clip(0, tile_count - 1), 1 - weight),
        ((before.astype(int) + 1).clip(0, tile_count - 1), weight),
    ]


def _add_noise(image: Image.Image, sigma: float) -> Image.Image:
    pixels = np.asarray(image)
    noise = np.random.default_rng(int(pixels.sum())).standard_normal(pixels.shape, np.float32)
    return Image.fromarray((pixels + sigma * noise).round().clip(0, 255).astype(np.uint8))


def _apply_blur(image: Image.Image) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(min(image.size) / 200))


def _apply_unsharp_mask(image: Image.Image) -> Image.Image:
    return image.filter(ImageFilter.UnsharpMask(min(image.size) / 200, percent=120, threshold=0))


def _apply_jpeg_compression(image: Image.Image) -> Image.Image:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=40)
    return Image.open(file)


def _mask_center(image: Image.Image) -> Image.Image:
    """Fill all but the outer eighth at each edge with gray."""
    width, height = image.size
    masked = image.copy()
    masked.paste(128, (width // 8, height // 8, width - width // 8, height - height // 8))
    return masked


BORDER_ONLY = "border_only"
PERTURBATIONS = {
    "zoomed": Perturbation("cropped tighter", "framing", partial(_crop_fraction, box=(0.06, 0.04, 0.95, 0.9))),
    "loose": Perturbation("on a textured background", "framing", _add_textured_background),
    "turned": Perturbation("rotated by 6°", "framing", lambda image: image.rotate(6, BILINEAR)),
    "margin": Perturbation("in a white border, between black bars", "framing", _add_margins),
    "marker": Perturbation("stamped with a bright marker", "framing", _add_marker),
    "screenshot": Perturbation("in a screenshot", "framing", _embed_in_screenshot),
    "darker": Perturbation("darker (gamma 1.6)", "intensity", partial(_apply_gamma, gamma=1.6)),
    "brighter": Perturbation("brighter (gamma 0.6)", "intensity", partial(_apply_gamma, gamma=0.6)),
    "equalised": Perturbation("histogram-equalized", "intensity", ImageOps.equalize),
    "clahe": Perturbation("enhanced by CLAHE", "intensity", apply_clahe),
    "noisy": Perturbation("noisy", "intensity", partial(_add_noise, sigma=8)),
    "blurred": Perturbation("blurred", "intensity", _apply_blur),
    "sharpened": Perturbation("sharpened", "intensity", _apply_unsharp_mask),
    "jpeg": Perturbation("saved as a low-quality JPEG", "intensity", _apply_jpeg_compression),
    "upside_down": Perturbation("upside down", "ood", lambda image: image.rotate(180)),
    "on_its_side": Perturbation("rotated by 90°", "ood", lambda image: image.rotate(90, expand=True)),
    "inverted": Perturbation("inverted", "ood", ImageOps.invert),
    "close_up": Perturbation("a close-up", "ood", partial(_crop_fraction, box=(0.12, 0.12, 0.52, 0.52))),
    BORDER_ONLY: Perturbation("masked except for the border", "border", _mask_center),
}


def perturb_pixels(name: str, pixels: np.ndarray) -> np.ndarray:
    """Apply the entry `name` of PERTURBATIONS to the uint8 H×W image `pixels`."""
    return np.asarray(PERTURBATIONS[name].apply(Image.fromarray(pixels)))
