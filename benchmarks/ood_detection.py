"""Count the images that the OOD detector flags: python benchmarks/ood_detection.py RUN [FILE_OR_DIR…]"""

import sys
from typing import Any

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

import pneumo


def crop_sample_photos() -> list[Image.Image]:
    """Return 100 crops of scikit-learn's two sample photographs."""
    corners = np.random.default_rng(0).integers((170, 380), size=(50, 2))
    photos = load_sample_images().images
    return [Image.fromarray(photo[y : y + 256, x : x + 256]) for photo in photos for y, x in corners]


def main(run: str, *paths: str) -> None:
    model = pneumo.load(run)

    def print_flagged_count(name: str, inputs: Any) -> None:
        flagged = model.predict(inputs).unfamiliar != ""
        print(f"{name}: {flagged.sum()} of {len(flagged)} flagged")

    for path in paths:
        print_flagged_count(path, path)
    print_flagged_count("color photographs", crop_sample_photos())
    print_flagged_count("grayscale photographs", (crop.convert("L") for crop in crop_sample_photos()))


if __name__ == "__main__":
    main(*sys.argv[1:])
