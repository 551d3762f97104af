"""Generate synthetic chest radiographs, for trying the pipeline without data."""

from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from scipy.special import expit

from pneumo.utils.files import get_cached_directory

SYNTHETIC_IMAGE_SIZE = 128
# Part of the cache key: increment it whenever the pixels change.
GENERATOR_VERSION = 1
# Site → (positives per 20 patients, gamma, standard deviation of the noise).
SITES = {"north": (10, 1.0, 0), "south": (15, 0.6, 5), "east": (5, 1.5, 2), "west": (12, 1.2, 8)}


def draw_synthetic_image(rng: np.random.Generator, is_positive: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a uint8 image drawn from `rng`, its lung mask and its opacity mask. It has an opacity if `is_positive`."""
    rows, columns = np.mgrid[-1 : 1 : SYNTHETIC_IMAGE_SIZE * 1j, -1 : 1 : SYNTHETIC_IMAGE_SIZE * 1j]
    tilt, (zoom_x, zoom_y) = rng.normal(0, 0.05), rng.uniform(0.88, 1.12, 2)
    x = (columns + tilt * rows) * zoom_x + rng.normal(0, 0.04)
    y = (rows - tilt * columns) * zoom_y + rng.normal(0, 0.04)

    def draw_ellipse(cx: float, cy: float, rx: float, ry: float, edge: float = 0.04) -> np.ndarray:
        return expit((1 - np.hypot((x - cx) / rx, (y - cy) / ry)) / edge)

    heart = draw_ellipse(0.1, 0.3, rng.uniform(0.22, 0.3), 0.27)
    height = rng.uniform(0.55, 0.66)
    lungs = np.maximum(draw_ellipse(-0.4, -0.03, 0.3, height), draw_ellipse(0.4, -0.03, 0.3, height)) * (1 - heart)
    ribs = np.sin((y - 0.5 * x**2) * rng.uniform(24, 30) + rng.uniform(0, 6))
    image = 0.65 * draw_ellipse(0, 0.2, 0.88, 1.2) + 0.2 * np.exp(-((x / 0.08) ** 2)) + 0.1 * heart
    image += lungs * (0.045 * ribs - 0.42)

    opacity = np.zeros_like(image)
    if is_positive:
        center = rng.choice([-0.43, 0.45]) + rng.normal(0, 0.04), rng.uniform(-0.35, 0.25)
        opacity = draw_ellipse(*center, rng.uniform(0.12, 0.24), rng.uniform(0.12, 0.24), edge=0.2) * lungs
        image += rng.uniform(0.08, 0.4) * opacity
    texture = Image.fromarray(rng.normal(0, 0.025, (10, 10)).astype(np.float32)).resize(
        (SYNTHETIC_IMAGE_SIZE, SYNTHETIC_IMAGE_SIZE)
    )
    image += np.asarray(texture) + rng.normal(0, 0.015, image.shape)
    image = image.clip(0, 1) ** rng.uniform(0.8, 1.25)
    return (image * 255).astype(np.uint8), lungs > 0.5, opacity > 0.5


def write_synthetic_dataset(directory: Path, patients: int, seed: int, sites: int = 1) -> None:
    """Write images/SPLIT/CLASS/, and lungs.csv and opacities.csv, which give each image a label and a mask.

    Args:
        directory: The output directory.
        patients: The number of patients. Every third one has two images.
        seed: Determines the pixels and the patient IDs.
        sites: The number of SITES to use.
    """
    rng = np.random.default_rng(seed)
    rows = []
    for patient in range(patients):
        site_index = patient // sites
        site = list(SITES)[patient % sites]
        positives_per_20, gamma, noise = SITES[site]
        is_positive = site_index * positives_per_20 % 20 + positives_per_20 >= 20  # distributes the positives evenly
        split = "test" if site_index % 10 >= 8 else "train"
        label = "PNEUMONIA" if is_positive else "NORMAL"
        name = f"synthetic{patient:04d}"
        patient_id = name if seed == 0 else f"{name}-{seed}"  # IDs are unique across seeds
        image_count = 2 if patient % 3 == 0 else 1
        for image_index in range(image_count):
            image, lungs, opacity = draw_synthetic_image(rng, is_positive)
            if noise:
                adjusted = 255 * (image / 255) ** gamma + rng.normal(0, noise, image.shape)
                image = adjusted.clip(0, 255).astype(np.uint8)
            path = f"{split}/{label}/{name}_{image_index}.png"
            for kind, pixels in {"images": image, "lungs": lungs, "opacities": opacity}.items():
                (directory / kind / path).parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(directory / kind / path, compress_level=1)
            rows.append((path, label, patient_id, split, site))
    table = pd.DataFrame(rows, columns=["path", "label", "patient", "split", "site"])
    if sites == 1:
        table = table.drop(columns="site")
    for kind in ("lungs", "opacities"):
        mask_table = table.assign(path="images/" + table.path, mask=f"{kind}/" + table.path)
        mask_table.to_csv(directory / f"{kind}.csv", index=False)


def demo_table(patients: int, seed: int, masks: str, sites: int = 1) -> Path:
    """Return the label table of a cached `write_synthetic_dataset`. `masks` is "lungs" or "opacities"."""
    name = f"synthetic/v{GENERATOR_VERSION}-{patients}-{seed}"
    if sites > 1:
        name += f"-{sites}"
    root = get_cached_directory(name, lambda directory: write_synthetic_dataset(directory, patients, seed, sites))
    return root / f"{masks}.csv"
