"""`pneumo train-builtin`, on synthetic images with the file names of the two public datasets."""

import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from image_factory import draw_image, save_image
from pneumo import load
from pneumo.cli import hydra_app
from support import get_error_message, read_csv, run_cli

SMALL_NETWORK = ["model.network.pretrained=false", "model.network.depth=1", "data.size=48", "trainer.max_epochs=8"]
FAST_TRAINING = ["augment=none", "data.crop=none", "data.early_size=null", "data.batch_size=8", "optim.lr=3e-3"]
ADULTS = "adults/findings.csv"
QUIET = ["report.images=false", "logger=none", "test=false"]


@pytest.fixture(scope="module")
def directory(tmp_path_factory, cache_directory):
    """Holds the two datasets, a run on them, and packed.ckpt."""
    directory = tmp_path_factory.mktemp("packing")
    for index in range(30):
        is_positive = index % 2 == 1
        label = "PNEUMONIA" if is_positive else "NORMAL"
        name = f"person{index}_virus_1" if is_positive else f"NORMAL2-IM-{index:04d}-0001"
        save_image(directory / f"children/{label}/{name}.png", draw_image(index, is_positive))
    indices = np.arange(60)
    for index in indices:
        pixels = np.array(draw_image(100 + index, False))
        if index % 2:  # stripes, which a tiny network learns at once
            pixels[np.arange(len(pixels)) * 12 // len(pixels) % 2 == 1] = 0
        save_image(directory / f"adults/images/{index}.png", pixels)
    findings = {"Pneumonia": indices % 2, "Noise": indices // 2 % 2, "Consolidation": indices % 2, "Mass": indices % 2}
    table = pd.DataFrame({"path": [f"images/{index}.png" for index in indices], **findings})
    table.assign(split=np.repeat(["train", "val", "test"], [32, 24, 4])).to_csv(directory / ADULTS, index=False)
    launch = hydra_app.train
    with pytest.MonkeyPatch.context() as patch:
        overrides = [*SMALL_NETWORK, *FAST_TRAINING, *QUIET, f"hydra.run.dir={directory}/run"]
        patch.setattr(hydra_app, "train", lambda arguments: launch([*arguments, *overrides]))
        run_cli("train-builtin", directory / "children", directory / ADULTS, "-o", directory / "packed.ckpt")
    return directory


def test_packed_model_matches_run(directory):
    run, packed = load(directory / "run"), load(directory / "packed.ckpt")
    expected, actual = (model.predict(directory / "adults/images") for model in (run, packed))
    for column in ("probability", "probability_Consolidation"):
        assert actual[column].to_numpy() == pytest.approx(expected[column], abs=expected[column].std() / 20)
    assert packed.threshold == run.threshold
    assert [record.keys for record in packed.metadata.training_fingerprints] == [
        record.keys for record in run.metadata.training_fingerprints
    ]
    counts = read_csv(directory / "run/split.csv").query("split == 'train'").site.value_counts()
    assert packed.metadata.trained_on.startswith(f"{counts['children']} chest X-rays of children")
    assert f"and {counts['adults']} mostly of adults" in packed.metadata.trained_on


def test_only_findings_with_a_high_validation_auroc_are_packed(directory):
    val = read_csv(directory / "run/predictions.csv").query("split == 'val' and site == 'adults'")
    assert roc_auc_score(val.label_Noise == "NOISE", val.probability_Noise.astype(float)) < 0.8
    assert roc_auc_score(val.label_Mass == "MASS", val.probability_Mass.astype(float)) > 0.8  # excluded by name
    assert load(directory / "packed.ckpt").metadata.findings == ("Pneumonia", "Consolidation")


def test_packed_model_contains_no_path(directory):
    assert directory.name.encode() in (directory / "run/checkpoints/best.ckpt").read_bytes()
    assert directory.name.encode() not in (directory / "packed.ckpt").read_bytes()


def test_packing_requires_the_runs_original_data(directory, svm_run, tmp_path):
    for name in ("children", "adults"):
        shutil.copytree(directory / name, tmp_path / name)
    moved = [tmp_path / "children", tmp_path / ADULTS]
    command = ["train-builtin", *moved, "--run", directory / "run", "-o"]
    run_cli(*command, tmp_path / "a.ckpt")
    assert (tmp_path / "a.ckpt").read_bytes() == (directory / "packed.ckpt").read_bytes()
    assert "exists" in get_error_message(*command, tmp_path / "a.ckpt")
    assert "one network" in get_error_message("train-builtin", *moved, "--run", svm_run, "-o", tmp_path / "b.ckpt")
    for file in list(tmp_path.glob("children/*/*.png"))[::2]:
        file.unlink()
    assert "data has changed" in get_error_message(*command, tmp_path / "b.ckpt")
