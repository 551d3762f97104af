"""Release 0.5.0 wrote the runs in format4/, from synthetic images. Never regenerate them."""

import shutil

import pytest

from compare_support import run_compare
from pneumo import load
from pneumo.data.sources.phantoms import demo_table
from support import STORED_RUNS, read_checkpoint, read_csv, read_metrics, run_cli

STORED = STORED_RUNS / "format4"
SCORE_COLUMNS = {"multilabel": ["probability_Pneumonia", "probability_Effusion"], "unet": ["area"]}
RUNS = ["evidence", "folds", "forest", "multilabel", "svm", "unet"]

pytestmark = pytest.mark.usefixtures("no_plots")


def copy_run(name, directory):
    """Return a copy of a stored run, and the overrides that resume it. The multi-label run's data has moved."""
    run = shutil.copytree(STORED / name, directory / "run")
    if name != "multilabel":
        return run, [f"resume={run}"]
    shutil.copytree(demo_table(40, 0, "lungs").parent / "images", directory / "synthetic/images")
    return run, [f"resume={run}", f"data.root={shutil.copy(STORED / 'findings.csv', directory / 'synthetic')}"]


@pytest.mark.parametrize("name", [*RUNS, "interrupted"])
def test_scores_thresholds_and_ood_flags_are_unchanged(name):
    stored = read_csv(STORED / f"{name}_predict.csv")
    actual = load(STORED / name).predict([demo_table(40, 0, "lungs").parent / path for path in stored.path])
    for column in SCORE_COLUMNS.get(name, ["probability"]):
        assert actual[column].to_numpy() == pytest.approx(stored[column].to_numpy(), abs=stored[column].std() / 100)
    assert actual.filter(["threshold"]).to_numpy() == pytest.approx(stored.filter(["threshold"]).to_numpy())
    assert list(actual.unfamiliar) == list(stored.unfamiliar)


@pytest.mark.parametrize("name", ["folds", "forest", "multilabel", "svm"])
def test_reevaluation_keeps_metrics(tmp_path, name):
    run, overrides = copy_run(name, tmp_path)
    run_cli("train", *overrides, "test=false")
    before, after = read_metrics(STORED / name), read_metrics(run)
    assert "test" not in after
    assert after["val"]["brier"] == pytest.approx(before["val"]["brier"], abs=1e-3)
    assert after["threshold"] == pytest.approx(before["threshold"], abs=1e-3)


@pytest.mark.parametrize("name", ["evidence", "folds", "interrupted", "multilabel", "unet"])
def test_training_resumes_with_stored_split(tmp_path, name):
    run, overrides = copy_run(name, tmp_path)
    trained = run / "folds/1" if name == "folds" else run
    stored_checkpoint = read_checkpoint(trained, "last")
    before = stored_checkpoint["history"]
    run_cli("train", *overrides, f"trainer.max_epochs={load(run).config.trainer.max_epochs + 1}")
    after = read_checkpoint(trained, "last")["history"]
    assert after[: len(before)] == before
    assert (len(after) == len(before)) == stored_checkpoint["stopped_early"]
    stored = read_csv(STORED / name / "split.csv")
    assert read_csv(run / "split.csv")[stored.columns].equals(stored)


def test_runs_compare_with_format_3(tmp_path):
    table, page = run_compare(tmp_path, STORED, STORED_RUNS / "format3/cnn2")
    assert len(table) == len(RUNS) + 1
    assert "interrupted" in page[page.rindex("Not compared") :]
    evaluated = read_csv(tmp_path / "evaluations.csv").iloc[0]
    assert evaluated.auroc == pytest.approx(read_metrics(STORED / "evaluation")["test"]["auroc"])
