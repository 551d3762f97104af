"""Runs of model=evidence on images with a known lesion."""

import numpy as np
import pandas as pd
import pytest

from image_factory import save_image
from pneumo import load
from pneumo.data.sources.phantoms import draw_synthetic_image
from support import read_metrics, run_cli, train

SMALL_EVIDENCE = [
    "model=evidence",
    "model.network.pretrained=false",
    "model.network.depth=2",
    "data.size=64",
    "optim.lr=3e-3",
]


def draw_spotted_image(seed):
    """Return a padded, off-center synthetic image with a bright spot in one lung, and the spot's box."""
    rng = np.random.default_rng(seed)
    image, lungs, _ = draw_synthetic_image(rng, False)
    rows, columns = np.nonzero(
        lungs & np.roll(lungs, 9, 0) & np.roll(lungs, -9, 0) & np.roll(lungs, 9, 1) & np.roll(lungs, -9, 1)
    )
    index = rng.integers(len(rows))
    y, x = np.mgrid[:128, :128]
    spot = 110 * np.exp(-((y - rows[index]) ** 2 + (x - columns[index]) ** 2) / 72)
    padded = np.pad((image + spot).clip(0, 255).astype(np.uint8), ((10, 0), (70, 5)))
    return padded, (columns[index] + 70 - 10, rows[index] + 10 - 10, 20, 20)


@pytest.fixture(scope="module")
def evidence_run(tmp_path_factory, cache_directory):
    directory, rows = tmp_path_factory.mktemp("boxes"), []
    for seed in range(120):
        image, box = draw_spotted_image(seed)
        if seed % 2:
            image, box = draw_synthetic_image(np.random.default_rng(seed), False)[0], [""] * 4
        elif seed % 10 == 0:  # a positive whose box is not known
            box = [""] * 4
        save_image(directory / f"{seed}.png", image)
        rows.append([f"{seed}.png", "NO_PNEUMONIA" if seed % 2 else "PNEUMONIA", *box])
    pd.DataFrame(rows, columns=["path", "label", "x", "y", "width", "height"]).to_csv(
        directory / "labels.csv", index=False
    )
    overrides = [f"data.root={directory}/labels.csv", "data.batch_size=8", "trainer.max_epochs=12", "augment=light"]
    return train(directory / "run", *SMALL_EVIDENCE, *overrides)


def test_heatmap_peaks_on_spot_in_original_coordinates(evidence_run):
    model, hit_count = load(evidence_run), 0
    for seed in range(1000, 1020):
        image, (x, y, width, height) = draw_spotted_image(seed)
        heatmap = model.explain(image).heatmap
        assert heatmap.shape == image.shape and not heatmap[:, :70].any()
        row, column = np.unravel_index(heatmap.argmax(), heatmap.shape)
        hit_count += x <= column < x + width and y <= row < y + height
    assert hit_count >= 18


def test_report_compares_peak_with_location_baseline(evidence_run):
    boxes = read_metrics(evidence_run)["test"]["boxes"]
    assert boxes["peak_in_box"] >= 0.8 > 0.6 > boxes["commonest_place"] >= 1 / boxes["n"]
    html = (evidence_run / "report.html").read_text()
    assert "best constant coordinate" in html and "The crop to the lungs" in html and "NORMAL" not in html


def test_onnx_model_crops_and_returns_heatmap(tmp_path, evidence_run):
    onnxruntime = pytest.importorskip("onnxruntime")
    run_cli("export", evidence_run, "-o", tmp_path / "model.onnx")
    session, model = onnxruntime.InferenceSession(tmp_path / "model.onnx"), load(evidence_run)
    images = np.array([draw_spotted_image(seed)[0] for seed in range(1000, 1004)], np.float32)
    probabilities, heatmaps = session.run(["probability", "heatmap"], {"image": images[:, None]})
    for image, probability, heatmap in zip(images, probabilities, heatmaps, strict=True):
        actual = model.explain(image)
        assert probability == pytest.approx(actual.result["probability"], abs=5e-3)
        assert np.abs(heatmap[0] - actual.heatmap).max() < 0.05
    stripes = np.tile(np.arange(200, dtype=np.float32) % 40, (1, 1, 150, 1))
    assert session.run(["unfamiliar"], {"image": stripes})[0].all()
