"""Cross-validation of a network, and the folds' ensemble."""

import re
import shutil
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy.special import logit
from sklearn.metrics import roc_auc_score

from pneumo import load
from pneumo.data.sources.phantoms import write_synthetic_dataset
from pneumo.metrics.intervals import compute_auroc_interval
from pneumo.modules.base import BaseModule
from support import (
    get_error_message,
    limit_perturbed_images,
    read_checkpoint,
    read_csv,
    read_metrics,
    run_cli,
    train,
    train_with_plots,
)

pytestmark = pytest.mark.usefixtures("no_plots")
SMALL = ("folds=3", "data.crop=none", "logger=none")
NETWORK = (*SMALL, "data.size=32", "data.batch_size=8", "model.network.hidden=[16]", "trainer.max_epochs=3")


@pytest.fixture(scope="module")
def network_run(tmp_path_factory, synthetic_data):
    return train_with_plots(tmp_path_factory.mktemp("folds") / "run", f"data.root={synthetic_data}/lungs.csv", *NETWORK)


def read_predictions(run, split):
    return read_csv(run / "predictions.csv").query("split == @split")


def list_files(directory, rows):
    return [directory / path for path in rows.path]


def test_each_image_is_scored_once_by_its_fold(network_run, synthetic_data):
    predictions, split = read_csv(network_run / "predictions.csv"), read_csv(network_run / "split.csv")
    assert sorted(predictions.path) == sorted(read_csv(synthetic_data / "lungs.csv").path)
    assert predictions.columns[-1] == "fold" and (read_predictions(network_run, "test").fold == "").all()
    for fold, rows in read_predictions(network_run, "out_of_fold").groupby("fold"):
        model = load(network_run / "folds" / fold)
        assert model.predict(list_files(synthetic_data, rows)).probability.to_numpy() == pytest.approx(
            rows.probability, abs=1e-4
        )
        seen = {key for record in model.metadata.training_fingerprints for key in record.keys}
        assert set(split.digest[split.digest.isin(seen)]) == set(split.digest[~split.fold.isin([fold, ""])])
    assert not list(network_run.glob("folds/*/report.html"))


def test_error_gallery_flags_abstentions(network_run, synthetic_data, tmp_path):
    rows = read_csv(synthetic_data / "lungs.csv").groupby("label").head(6)
    for number, row in enumerate(rows.itertuples()):
        label = "PNEUMONIA" if number % 2 else "NORMAL"  # half are wrong, so that the model makes errors
        (tmp_path / "flipped" / label).mkdir(parents=True, exist_ok=True)
        Image.open(synthetic_data / row.path).rotate(180).save(tmp_path / "flipped" / label / f"{number}.png")
    run_cli("evaluate", network_run, tmp_path / "flipped", "--include-seen", "-o", tmp_path / "out")
    actual = read_csv(tmp_path / "out" / "predictions.csv")
    assert (actual.unfamiliar != "").all()
    page = (tmp_path / "out" / "report.html").read_text()
    assert page.count(", predicted ") == page.count("would abstain)") > 0


def test_pooled_metrics_match_csv_with_wider_intervals(network_run):
    actual = read_metrics(network_run)
    rows = read_predictions(network_run, "out_of_fold").merge(read_csv(network_run / "split.csv")[["path", "group"]])
    labels = (rows.label == "PNEUMONIA").to_numpy(int)
    assert actual["out_of_fold"]["auroc"] == pytest.approx(roc_auc_score(labels, rows.probability))
    unadjusted_low, _ = compute_auroc_interval(labels, rows.probability.to_numpy(), rows.group.to_numpy())
    assert actual["out_of_fold"]["intervals"]["auroc"][0] < unadjusted_low - 0.01
    assert actual["objective"] == actual["val"]["hard_auroc"]
    assert sum(fold["n"] for fold in actual["folds"]) == len(rows)
    suspects = read_csv(network_run / "suspects.csv").merge(rows[["path", "probability"]])
    assert len(suspects) == len(rows) and suspects.label_probability.is_monotonic_increasing
    assert suspects.query("label == 'PNEUMONIA'").probability.is_monotonic_increasing
    assert suspects.query("label == 'NORMAL'").probability.is_monotonic_decreasing


def test_operating_points_align_across_thresholds(network_run):
    table, actual = (
        (network_run / "report.html").read_text().partition("Operating points</h2>")[2],
        read_metrics(network_run),
    )
    for label, metrics in {"in use)": lambda split: split, ">0.500": lambda split: split["at_half"]}.items():
        shown = re.findall(r"[\d.]+%", table.partition(label)[2].partition("</tr>")[0])
        sets = [metrics(actual[split]) for split in ("val", "out_of_fold", "test")]
        assert shown == [f"{one[key]:.1%}" for one in sets for key in ("sensitivity", "specificity", "accuracy")]


def test_checkpoint_is_ensemble_of_folds(network_run, synthetic_data, tmp_path):
    model = load(shutil.copy(network_run / "checkpoints" / "best.ckpt", tmp_path))
    rows = read_predictions(network_run, "test")
    images = list_files(synthetic_data, rows)
    together = model.predict(images).probability.to_numpy()
    assert together == pytest.approx(rows.probability, abs=1e-4)
    each = [logit(load(network_run / "folds" / fold).predict(images).probability) for fold in "012"]
    assert np.corrcoef(logit(together), np.mean(each, axis=0))[0, 1] > 0.9999
    assert model.explain(images[0]).heatmap.max() > 0.5

    run_cli("export", network_run, "-o", tmp_path / "model.onnx")
    image = np.asarray(Image.open(images[0]), np.float32)[None, None]
    exported = (
        pytest.importorskip("onnxruntime")
        .InferenceSession(tmp_path / "model.onnx")
        .run(["probability"], {"image": image})[0]
    )
    assert exported[0] == pytest.approx(together[0], abs=0.01)

    run_cli("evaluate", network_run, synthetic_data / "lungs.csv", "-o", tmp_path / "evaluation")
    assert sorted(read_csv(tmp_path / "evaluation" / "predictions.csv").path) == sorted(rows.path)


def test_interrupted_fold_resumes_to_same_predictions(network_run, synthetic_data, tmp_path):
    def raise_in_second_fold(task):
        if (tmp_path / "run" / "folds" / "1" / "checkpoints" / "last.ckpt").exists():
            raise RuntimeError("killed")

    settings = [f"data.root={synthetic_data}/lungs.csv", *NETWORK, "test=false"]
    with mock.patch.object(BaseModule, "on_train_epoch_start", raise_in_second_fold), pytest.raises(RuntimeError):
        train(tmp_path / "run", *settings)
    assert "already holds a run" in get_error_message("train", *settings, f"hydra.run.dir={tmp_path / 'run'}")
    run = train(tmp_path / "run", f"resume={tmp_path / 'run'}")
    assert "test" not in read_metrics(run) and read_predictions(run, "test").empty
    assert read_predictions(run, "out_of_fold").probability.equals(
        read_predictions(network_run, "out_of_fold").probability
    )
    assert read_metrics(run)["objective"] == read_metrics(network_run)["objective"]


@limit_perturbed_images()
def test_init_averages_folds_and_excludes_their_images(network_run, synthetic_data, tmp_path):
    write_synthetic_dataset(tmp_path / "new", 40, seed=7)
    parts = [
        read_csv(top / "lungs.csv").assign(path=lambda rows, top=top: f"{top}/" + rows.path)
        for top in (synthetic_data, tmp_path / "new")
    ]
    pd.concat(parts)[["path", "label", "patient"]].to_csv(tmp_path / "both.csv", index=False)
    settings = [f"init={network_run}", f"data.root={tmp_path}/both.csv", "logger=none", "folds=2"]

    tuned = train(tmp_path / "tuned", *settings, "trainer.max_epochs=1", "optim.lr=1e-9")
    unseen = {*parts[1].path, *parts[0].path[parts[0].split == "test"]}
    assert set(read_csv(tuned / "predictions.csv").path) == unseen
    key, start = next(iter(read_checkpoint(tuned)["folds"][0]["state_dict"].items()))
    mean = sum(fold["state_dict"][key] for fold in read_checkpoint(network_run)["folds"]) / 3
    assert torch.allclose(start, mean, atol=1e-5)

    recalibrated = load(train(tmp_path / "recalibrated", *settings, "trainer.max_epochs=0"))
    images = list(parts[1].path)
    before, after = (logit(model.predict(images).probability) for model in (load(network_run), recalibrated))
    assert np.corrcoef(before, after)[0, 1] > 0.9999
