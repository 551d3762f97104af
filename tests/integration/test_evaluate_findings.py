"""External validation and `init=` across binary and multi-label models and data."""

import shlex
from dataclasses import astuple
from unittest import mock

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from pneumo import load
from pneumo.analysis import evaluate
from pneumo.checkpoints.checkpoint import Checkpoint, load_checkpoint
from pneumo.data.sources.phantoms import write_synthetic_dataset
from pneumo.metrics.estimates import read_estimate
from support import get_error_message, read_csv, read_metrics, run_cli, train

pytestmark = pytest.mark.usefixtures("no_plots")

SMALL = ("data.size=32", "data.crop=none", "model.network.hidden=[16]", "trainer.max_epochs=1", "report.images=false")


def read_findings_table(directory):
    """Return the images of `directory` with three findings, of which Pneumonia and Effusion are partly unknown."""
    source, rng = read_csv(directory / "lungs.csv").sort_values("path", ignore_index=True), np.random.default_rng(0)
    table = source[["patient"]].assign(path=f"{directory}/" + source.path)
    table["Pneumonia"] = (source.label == "PNEUMONIA").astype("Int64").mask(table.index % 7 == 0)
    table["Effusion"] = np.where(table.index % 7 == 1, "", rng.choice(["0", "1"], len(table)))
    return table.assign(Mass=rng.integers(2, size=len(table)))


@pytest.fixture(scope="module")
def multilabel_run(tmp_path_factory, synthetic_data):
    directory = tmp_path_factory.mktemp("multilabel")
    read_findings_table(synthetic_data).to_csv(directory / "labels.csv", index=False)
    return train(directory / "run", f"data.root={directory}/labels.csv", "data.findings=all", *SMALL)


@pytest.fixture(scope="module")
def external_table(tmp_path_factory):
    directory = tmp_path_factory.mktemp("external")
    write_synthetic_dataset(directory, 30, seed=11)
    return read_findings_table(directory).assign(patient=lambda table: "x" + table.patient.astype(str))


def run_evaluate(model, table, directory, *options):
    """Return the metrics, predictions.csv and the RunInfo."""
    table.to_csv(directory / "labels.csv", index=False)
    with mock.patch.object(evaluate, "render_report", wraps=evaluate.render_report) as render:
        run_cli("evaluate", model, directory / "labels.csv", "-o", directory / "out", "--no-images", *options)
    return read_metrics(directory / "out"), read_csv(directory / "out/predictions.csv"), render.call_args.args[1].info


def test_data_without_first_finding_describes_the_next(tmp_path, multilabel_run, external_table):
    test_set = external_table.drop(columns="Pneumonia").assign(split="test")
    metrics, table, info = run_evaluate(multilabel_run, test_set, tmp_path)
    assert info.data_arguments == ""  # a test set alone cannot be trained on
    assert metrics["classes"] == ["NO_EFFUSION", "EFFUSION"]
    assert list(metrics["test"]["findings"]) == ["Effusion", "Mass"]
    expected = load(multilabel_run).predict(external_table.path.tolist())
    for finding in ("Pneumonia", "Effusion", "Mass"):
        assert table[f"probability_{finding}"].tolist() == pytest.approx(
            list(expected[f"probability_{finding}"]), abs=1e-5
        )
    is_known = external_table.Effusion != ""
    auroc = roc_auc_score(external_table.Effusion[is_known] == "1", table.probability[is_known])
    assert metrics["test"]["auroc"] == pytest.approx(auroc)
    internal = read_metrics(multilabel_run)["test"]["findings"]["Effusion"]
    assert (info.threshold, info.internal_metrics.sensitivity) == (internal["threshold"], internal["sensitivity"])
    arguments = (multilabel_run, tmp_path / "labels.csv", "-o", tmp_path / "other")
    assert "apply to Pneumonia" in get_error_message("evaluate", *arguments, "--threshold", "0.123")


def test_binary_data_is_evaluated_on_the_finding_that_it_names(tmp_path, multilabel_run, external_table):
    table = external_table[["path"]].assign(label=np.where(external_table.Mass, "Mass", "Normal"))
    metrics, predictions, _ = run_evaluate(multilabel_run, table, tmp_path)
    assert list(metrics["test"]["findings"]) == ["Mass"]
    assert metrics["test"]["auroc"] == pytest.approx(roc_auc_score(external_table.Mass, predictions.probability_Mass))


def test_label_column_is_the_reference_as_for_a_binary_model(tmp_path, multilabel_run, external_table):
    table = external_table.assign(label=np.where(external_table.Mass, "PNEUMONIA", "NORMAL"))
    metrics, predictions, _ = run_evaluate(multilabel_run, table, tmp_path)
    assert metrics["test"]["auroc"] == pytest.approx(roc_auc_score(external_table.Mass, predictions.probability))


def test_binary_model_from_multilabel_init_is_evaluated_on_its_finding(tmp_path, multilabel_run, external_table):
    labeled = external_table.dropna().assign(label=lambda table: table.Pneumonia.map({0: "NORMAL", 1: "PNEUMONIA"}))
    labeled[["path", "label", "patient"]].to_csv(tmp_path / "binary.csv", index=False)
    options = [option for option in SMALL if not option.startswith("model.")]
    binary_run = train(tmp_path / "binary", f"init={multilabel_run}", f"data.root={tmp_path}/binary.csv", *options)
    test_rows = read_csv(binary_run / "predictions.csv").query("split == 'test'")
    before = load(multilabel_run).predict(test_rows.path.tolist()).probability_Pneumonia
    assert read_metrics(binary_run)["before"]["brier"] == pytest.approx(
        np.mean((before.to_numpy() - (test_rows.label == "PNEUMONIA")) ** 2), abs=1e-5
    )

    table = external_table.rename(columns={"path": "File (PNG)"})
    options = ["--include-seen", "--set", "columns.path=File (PNG)", "--set", "findings=all"]
    metrics, predictions, _ = run_evaluate(binary_run, table, tmp_path, *options)
    assert predictions.label.tolist() == labeled.label.tolist()
    assert metrics["left_out"][0]["images"] == len(table) - len(labeled)
    arguments = (binary_run, tmp_path / "labels.csv", "-o", tmp_path / "other", *options[:-1], "findings=[Mass]")
    assert "selects Mass, but the model predicts only" in get_error_message("evaluate", *arguments)


def test_suggested_arguments_train_on_the_evaluated_images(tmp_path, multilabel_run, external_table):
    table = external_table.rename(columns={"path": "File (PNG)"})
    _, predictions, info = run_evaluate(multilabel_run, table, tmp_path, "--set", "columns.path=File (PNG)")
    arguments = shlex.split(f"{info.init_argument} {info.data_arguments}")
    run = train(tmp_path / "run", *arguments, "trainer.max_epochs=0", "report.images=false")
    assert set(read_csv(run / "split.csv").path) == set(predictions.path)
    assert not info.has_training_source
    assert astuple(read_estimate(read_metrics(run)["difference"], "auroc")) == (0, 0, 0)


def test_suggested_arguments_calibrate_and_start_with_a_finding_that_has_both_classes(
    tmp_path, multilabel_run, external_table
):
    best = load_checkpoint(multilabel_run)
    config = best.metadata.config.model_copy(update={"calibrate": False})
    Checkpoint(best.metadata.replace(config=config), best.contents).save(tmp_path / "model.ckpt")
    _, _, info = run_evaluate(tmp_path / "model.ckpt", external_table.assign(Pneumonia=0), tmp_path, "--trust", "mine")
    assert shlex.split(info.init_argument)[1:] == ["calibrate=true", "trust=[mine]"]
    assert "data.findings=[Effusion,Pneumonia,Mass]" in shlex.split(info.data_arguments)
