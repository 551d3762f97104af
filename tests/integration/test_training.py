"""Single training runs and their outputs."""

import shutil

import numpy as np
import pytest
from PIL import Image
from sklearn import metrics as reference
from sklearn.metrics import accuracy_score, recall_score, roc_auc_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

from image_factory import draw_image, save_image
from support import (
    TINY,
    has_same_weights,
    limit_perturbed_images,
    read_checkpoint,
    read_csv,
    read_metrics,
    run_cli,
    train,
)

pytestmark = pytest.mark.usefixtures("no_plots")


def test_objective_is_auroc_of_changed_csv(cnn_run):
    changed = read_csv(cnn_run / "changed.csv").query("split == 'val'")
    assert changed.change.nunique() == 14
    expected = reference.roc_auc_score(changed.label, changed.probability)
    assert read_metrics(cnn_run)["objective"] == pytest.approx(expected)


def test_demo_is_learnable_but_not_trivial(cnn_run):
    assert 0.8 < read_metrics(cnn_run)["test"]["auroc"] < 1


def test_run_directory_contents(cnn_run):
    split, predictions = read_csv(cnn_run / "split.csv"), read_csv(cnn_run / "predictions.csv")
    assert list(split) == ["path", "split", "label", "patient", "digest", "group"]
    assert list(predictions) == ["path", "split", "label", "probability", "prediction", "unfamiliar", "threshold"]
    assert set(predictions.path) == set(split.path[split.split != "train"])
    assert {"config.yaml", "overrides.yaml", "hydra.yaml"} <= {file.name for file in (cnn_run / ".hydra").iterdir()}
    assert all(
        word in (cnn_run / "train.log").read_text()
        for word in ("torch 2.", "device", "precision", "[1, 64, 16, 16]", "Epoch 1/")
    )
    for name in ("best", "last"):
        stored = read_checkpoint(cnn_run, name)
        assert (stored["format"], stored["metadata"]["classes"]) == (4, ("NORMAL", "PNEUMONIA"))
    assert read_checkpoint(cnn_run)["metadata"]["threshold"] == read_metrics(cnn_run)["threshold"]


def test_metrics_match_predictions_csv(cnn_run):
    metrics = read_metrics(cnn_run)
    for split, rows in read_csv(cnn_run / "predictions.csv").groupby("split"):
        assert ((rows.probability >= metrics["threshold"]) == (rows.prediction == "PNEUMONIA")).all()
        assert metrics[split]["accuracy"] == pytest.approx(accuracy_score(rows.label, rows.prediction))
        assert metrics[split]["specificity"] == pytest.approx(
            recall_score(rows.label, rows.prediction, pos_label="NORMAL")
        )
        assert metrics[split]["auroc"] == pytest.approx(roc_auc_score(rows.label, rows.probability))
    assert 0.95 <= metrics["val"]["sensitivity"] < 0.97
    assert metrics["best_epoch"] == 1 + np.argmin([epoch["val/loss"] for epoch in metrics["history"]])


def test_tensorboard_events_and_synthetic_warning(cnn_run):
    events = EventAccumulator(str(cnn_run)).Reload()
    assert [event.step for event in events.Scalars("val/auroc")] == list(
        range(1, len(read_metrics(cnn_run)["history"]) + 1)
    )
    assert {"train/loss", "train/accuracy", "val/f1", "train/lr"} <= set(events.Tags()["scalars"])
    assert min(events.Tags()["scalars"] + events.Tags()["images"]).startswith("train/")  # it opens on the curves
    assert {"visuals/augmented", "visuals/roc", "visuals/confusion_test"} <= set(events.Tags()["images"])
    session = parse_session_start_info_plugin_data(events.PluginTagToContent("hparams")["_hparams_/session_start_info"])
    assert session.hparams["model.name"].string_value == "cnn2"
    assert events.Scalars("verdict/test_auroc")[-1].value == pytest.approx(read_metrics(cnn_run)["test"]["auroc"])
    assert read_metrics(cnn_run)["synthetic"]
    assert "SYNTHETIC" in (cnn_run / "report.html").read_text()


def test_seed_changes_weights_but_not_split(tmp_path):
    runs = [
        train(tmp_path / str(n), *TINY, "trainer.max_epochs=1", "test=false", f"seed={s}")
        for n, s in enumerate([0, 0, 1])
    ]
    assert has_same_weights(read_checkpoint(runs[0]), read_checkpoint(runs[1]))
    assert not has_same_weights(read_checkpoint(runs[0]), read_checkpoint(runs[2]))
    assert (runs[0] / "split.csv").read_text() == (runs[2] / "split.csv").read_text()


@pytest.mark.parametrize("model", [("model=cnn2", "data.size=32", "trainer.max_epochs=2"), ("model=logistic",)])
def test_test_images_do_not_affect_fitting(tmp_path, synthetic_data, model):
    data = shutil.copytree(synthetic_data / "images", tmp_path / "data")
    first = train(tmp_path / "first", *model, f"data.root={data}")
    for n, file in enumerate(data.glob("test/*/*")):
        save_image(file, 255 - draw_image(1000 + n))
    second = train(tmp_path / "second", *model, f"data.root={data}")
    assert all(read_metrics(first)[key] == read_metrics(second)[key] for key in ("val", "threshold", "objective"))
    assert read_metrics(first)["test"]["brier"] != read_metrics(second)["test"]["brier"]


def test_test_set_is_scored_only_on_request(tmp_path):
    run = train(tmp_path / "run", *TINY, "trainer.max_epochs=1", "test=false", "threshold=0.4")
    before = read_metrics(run)
    assert "test" not in before
    assert set(read_csv(run / "predictions.csv").split) == {"val"}
    run_cli("train", f"resume={run}", "test=true")
    # These are for the last scored split.
    del before["val"]["lungs"]
    for name in before["foreign"]:
        del before["val"]["checks"][name]
    assert (read_metrics(run)["val"], read_metrics(run)["test"]["n"], before["threshold"]) == (before["val"], 16, 0.4)


def test_zero_epochs_refit_only_calibration(tmp_path, cnn_run, synthetic_data):
    run = train(tmp_path / "run", f"init={cnn_run}", f"data.root={synthetic_data}/lungs.csv", "trainer.max_epochs=0")
    assert has_same_weights(read_checkpoint(run), read_checkpoint(cnn_run))
    assert read_checkpoint(run)["metadata"]["calibration"] != read_checkpoint(cnn_run)["metadata"]["calibration"]
    assert read_metrics(run)["val"]["sensitivity"] >= 0.95
    assert read_metrics(run)["before"]["auroc"] == pytest.approx(read_metrics(run)["test"]["auroc"])


@limit_perturbed_images()
def test_fine_tuning_excludes_init_training_images(tmp_path, cnn_run):
    run = train(tmp_path / "run", f"init={cnn_run}", "data=demo", "data.split_seed=1", "trainer.max_epochs=1")
    assert not has_same_weights(read_checkpoint(run), read_checkpoint(cnn_run))
    assert read_metrics(run)["test"]["auroc"] > 0.8
    trained = read_csv(cnn_run / "split.csv").query("split == 'train'")
    assert not set(read_csv(run / "predictions.csv").path) & set(trained.path)


def test_report_exports_plots_and_tables(cnn_run):
    assert (cnn_run / "plots/roc.pdf").read_bytes().startswith(b"%PDF")
    assert Image.open(cnn_run / "plots/reliability.png").width > 600
    accuracy = f"{read_metrics(cnn_run)['test']['accuracy']:.1%}"
    assert f"| {accuracy} (" in (cnn_run / "table.md").read_text()
    assert f"& {accuracy[:-1]}\\% (" in (cnn_run / "table.tex").read_text()
    checks = read_metrics(cnn_run)["test"]["checks"]
    # Margins are cut off again. A marker stays in the picture, and moves a few calls, by the luck of the weights.
    assert checks["marker"]["changed_calls"] <= checks["marker"]["n"] / 10
    assert checks["margin"]["changed_calls"] <= checks["margin"]["n"] / 100


@limit_perturbed_images()
def test_short_training_on_real_radiographs(tmp_path, real_data):
    run = train(tmp_path / "run", f"data.root='{real_data}'", "trainer.max_epochs=4", "augment=light", "test=false")
    split = read_csv(run / "split.csv")
    assert (len(split), (split.split == "test").sum()) == (5856, 624)
    assert split.groupby("patient").split.nunique().max() == 1
    assert read_metrics(run)["val"]["auroc"] > 0.95
