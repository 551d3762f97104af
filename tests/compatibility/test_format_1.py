"""Release 0.2.0 or an earlier one wrote the runs in format1/. Never regenerate them."""

import shutil

import pytest
import torch

from pneumo import load
from pneumo.data.sources.phantoms import demo_table
from support import STORED_RUNS, read_checkpoint, read_csv, read_metrics, run_cli, train

pytestmark = pytest.mark.usefixtures("no_plots")
STORED = STORED_RUNS / "format1"
CLASSIFIERS = ["cnn2", "cnn4", "timm", "ensemble", "logistic", "logistic_gd", "knn_autoencoder"]


@pytest.mark.parametrize("name", [*CLASSIFIERS, "unet"])
def test_scores_are_unchanged(name):
    stored, column = read_csv(STORED / name / "predictions.csv"), "area" if name == "unet" else "probability"
    again = load(STORED / name).predict([demo_table(40, 0, "lungs").parent / path for path in stored.path])
    assert again[column].to_numpy() == pytest.approx(stored[column].to_numpy(), abs=stored[column].std() / 100)


@pytest.mark.parametrize("name", [*CLASSIFIERS, "unet", "autoencoder"])
def test_reevaluation_keeps_split_and_metrics(tmp_path, name):
    run = shutil.copytree(STORED / name, tmp_path / "run")
    run_cli("train", f"resume={run}", "report.images=false")
    assert read_csv(run / "split.csv").drop(columns=["digest", "group"]).equals(read_csv(STORED / name / "split.csv"))
    before, after = read_metrics(STORED / name), read_metrics(run)
    for key in before["test"].keys() & {"accuracy", "auroc", "brier", "dice", "error"}:
        assert after["test"][key] == pytest.approx(before["test"][key], abs=1e-3)
    assert after.get("threshold") == pytest.approx(before.get("threshold"), abs=1e-3)


@pytest.mark.parametrize("name", ["cnn2", "timm", "ensemble", "unet", "autoencoder"])
def test_training_resumes(tmp_path, name):
    run = shutil.copytree(STORED / name, tmp_path / "run")
    before = read_checkpoint(run, "last")
    epochs = len(before["history"])
    run_cli("train", f"resume={run}", f"trainer.max_epochs={epochs + 1}", "test=false")
    assert read_checkpoint(run, "last")["history"][:-1] == before["history"]
    assert "trim_margins" not in read_checkpoint(run)["metadata"]["preprocessing"]["steps"]


def test_init_updates_preprocessing_and_excludes_training_images(tmp_path):
    options = [
        "data=demo",
        "data.demo.patients=100",
        "data.split_seed=1",
        "trainer.max_epochs=0",
    ]  # the first 40 are the run's own
    run = train(tmp_path / "run", f"init={STORED / 'cnn2'}", *options)
    trained = set(read_csv(STORED / "cnn2/split.csv").query("split == 'train'").path)
    assert "trim_margins" in read_checkpoint(run)["metadata"]["preprocessing"]["steps"]
    assert set(read_csv(run / "left_out.csv").path) <= trained
    assert not trained & set(read_csv(run / "predictions.csv").path)


def test_prevalence_is_that_of_validation():
    labels = read_csv(STORED / "cnn2/predictions.csv").query("split == 'val'").label
    assert load(STORED / "cnn2").metadata.calibration.prevalence == (labels == "PNEUMONIA").mean()


def test_unused_stored_keys_are_dropped(tmp_path):
    stored = read_checkpoint(STORED / "logistic")
    config = stored["card"]["config"]
    config["loss"], config["features"]["whiten"], config["model"]["loss"] = "focal", True, {"_target_": "mine.Focal"}
    torch.save(stored, tmp_path / "a.ckpt")
    assert load(tmp_path / "a.ckpt").config == load(STORED / "logistic").config
