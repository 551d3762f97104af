"""Measure time and memory at 300 and 58,000 images: python benchmarks/scaling.py [COUNT...]

It requires Linux and 9 GB of disk space.
"""

import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from measurement import measure_command
from PIL import Image

from pneumo.data.sources.phantoms import SYNTHETIC_IMAGE_SIZE, draw_synthetic_image

COUNTS = (300, 58_000)
# Low-frequency noise of this deviation, on a grid of this size, keeps variants of an image from being duplicates.
NOISE_SIGMA, NOISE_GRID_SIZE = 10, 24

PNEUMO = [sys.executable, "-m", "pneumo"]
TRAIN = [sys.executable, "-c", "import sys, pneumo; pneumo.train(*sys.argv[1:])"]
SETUP_SCRIPT = """
import sys, pneumo
data = pneumo.XrayDataModule(sys.argv[1], crop=sys.argv[2])
data.setup()
table = data.samples.table
print(f"{len(table) - table.duplicate_group.nunique()} detected as duplicates, {table.no_lungs.sum()} without lungs")
"""


def write_images(directory: Path, count: int) -> Path:
    """Write `count` noisy variants of a pool of synthetic images, which is much faster than drawing each one."""
    rng = np.random.default_rng(0)
    for label, name in enumerate(["NORMAL", "PNEUMONIA"]):
        (directory / name).mkdir(parents=True)
        pool = [draw_synthetic_image(rng, bool(label))[0] for _ in range(min(count // 2, 2000))]
        for index in range(count // 2):
            noise = Image.fromarray(
                rng.normal(0, NOISE_SIGMA, (NOISE_GRID_SIZE, NOISE_GRID_SIZE)).astype(np.float32)
            ).resize((SYNTHETIC_IMAGE_SIZE, SYNTHETIC_IMAGE_SIZE))
            image = (pool[index % len(pool)] + np.asarray(noise)).clip(0, 255).astype(np.uint8)
            Image.fromarray(image).save(directory / name / f"{name}-{index}-0001.jpeg")
    return directory


def iter_commands(scratch_directory: Path, count: int) -> Iterator[tuple[str, list[object]]]:
    """Yield named commands. Run each before requesting the next, because it fills the cache for the next."""
    data, pixel_cache = scratch_directory / "images", scratch_directory / "cache" / "pixels"

    def make_overrides(name: str) -> list[object]:
        return [f"data.root={data}", "trainer.max_epochs=1", f"hydra.run.dir={scratch_directory / name}"]

    yield "XrayDataModule: decoding and duplicate detection", [sys.executable, "-c", SETUP_SCRIPT, data, "none"]
    uncropped = set(pixel_cache.iterdir())
    yield "XrayDataModule: the crop", [sys.executable, "-c", SETUP_SCRIPT, data, "lungs"]
    (cropped,) = set(pixel_cache.iterdir()) - uncropped
    shutil.rmtree(cropped)
    yield "pneumo train: the crop, and a run", [*PNEUMO, "train", *make_overrides("command")]
    yield "pneumo train folds=5", [*PNEUMO, "train", "folds=5", *make_overrides("command_folds")]
    yield "pneumo.train folds=5", [*TRAIN, "folds=5", *make_overrides("python_folds")]
    if len(pd.read_csv(scratch_directory / "python_folds" / "suspects.csv")) != count:
        raise SystemExit("the folds did not test every image")
    yield "pneumo audit", [*PNEUMO, "audit", data, "-o", scratch_directory / "audit"]
    yield (
        "pneumo predict",
        [*PNEUMO, "predict", scratch_directory / "command", data, "-o", scratch_directory / "out.csv"],
    )


def iter_measurements(scratch_directory: Path, count: int) -> Iterator[str]:
    write_images(scratch_directory / "images", count)
    for name, command in iter_commands(scratch_directory, count):
        measurement = measure_command(command, PNEUMO_CACHE=str(scratch_directory / "cache"))
        if "data.crop=none" in measurement.output:
            raise SystemExit("the run disabled the crop")
        details = f" ({measurement.output.strip()})" if SETUP_SCRIPT in command else ""
        yield f"{count} images, {name}: {measurement.seconds:.1f} s, {measurement.peak_mb:.0f} MB{details}"


if __name__ == "__main__":
    for count in list(map(int, sys.argv[1:])) or COUNTS:
        with tempfile.TemporaryDirectory() as directory:
            for line in iter_measurements(Path(directory), count):
                print(line, flush=True)
