"""Release 0.4.0 wrote the runs in format3/. Never regenerate them."""

import shutil

import pandas as pd
import pytest
import yaml

from compare_support import FORMAT_2, run_compare
from pneumo import load
from pneumo.checkpoints.migrations import migrate_config
from pneumo.checkpoints.migrations.format_3 import MOVED_TARGETS
from pneumo.config.instantiate import check_trusted, locate
from pneumo.config.schema import DataConfig
from pneumo.data.samplers import mask_views
from pneumo.data.sources.phantoms import demo_table
from support import STORED_RUNS, read_checkpoint, read_csv, read_metrics, run_cli

STORED = STORED_RUNS / "format3"
RUNS = ["cnn2", "evidence", "folds", "forest", "svm", "unet"]

pytestmark = pytest.mark.usefixtures("no_plots")


@pytest.mark.parametrize("name", [*RUNS, "interrupted"])
def test_scores_and_ood_flags_are_unchanged(name):
    stored, column = read_csv(STORED / f"{name}_predict.csv"), "area" if name == "unet" else "probability"
    model = load(STORED / name)
    again = model.predict([demo_table(40, 0, "lungs").parent / path for path in stored.path])
    assert model.metadata.preprocessing.crop == ("lungs" if name in ("cnn2", "evidence") else "none")
    assert again[column].to_numpy() == pytest.approx(stored[column].to_numpy(), abs=stored[column].std() / 100)
    assert list(again.unfamiliar) == list(stored.unfamiliar)


@pytest.mark.parametrize("name", ["folds", "forest", "svm"])
def test_reevaluation_keeps_metrics(tmp_path, name):
    run = shutil.copytree(STORED / name, tmp_path / "run")
    run_cli("train", f"resume={run}", "test=false")
    before, after = read_metrics(STORED / name), read_metrics(run)
    assert "test" not in after
    assert after["val"]["brier"] == pytest.approx(before["val"]["brier"], abs=1e-3)
    assert after["threshold"] == pytest.approx(before["threshold"], abs=1e-3)


@pytest.mark.parametrize("name", ["cnn2", "evidence", "folds", "unet"])
def test_training_resumes_with_stored_split(tmp_path, name):
    run = shutil.copytree(STORED / name, tmp_path / "run")
    trained = run / "folds/1" if name == "folds" else run
    before = read_checkpoint(trained, "last")["history"]
    run_cli("train", f"resume={run}", f"trainer.max_epochs={len(before) + 1}")
    assert read_checkpoint(trained, "last")["history"][:-1] == before
    stored = read_csv(STORED / name / "split.csv")
    assert read_csv(run / "split.csv")[stored.columns].equals(stored)


def test_runs_compare_with_format_2(tmp_path):
    table, page = run_compare(tmp_path, STORED, FORMAT_2 / "cnn2")
    assert len(table) == len(RUNS) + 1
    not_compared = page[page.rindex("Not compared") :]
    assert "interrupted" in not_compared
    assert "failed, unfinished or damaged: 1." in page
    evaluated = read_csv(tmp_path / "evaluations.csv").iloc[0]
    assert evaluated.auroc == pytest.approx(read_metrics(STORED / "evaluation")["test"]["auroc"])


@pytest.mark.parametrize(("stored_target", "target"), MOVED_TARGETS.items())
def test_moved_targets_are_migrated_and_trusted(tmp_path, stored_target, target):
    config = yaml.safe_load((STORED / "cnn2/.hydra/config.yaml").read_text())
    key = "loss" if "losses" in stored_target else "task"
    migrated = migrate_config(config | {key: {"_target_": stored_target}}, tmp_path)
    check_trusted(migrated, [])
    assert migrated[key]["_target_"] == target
    assert locate(target, key).__name__ == stored_target.rpartition(".")[2]


def test_stored_runs_continue_without_view_balancing():
    """Their best checkpoint was chosen by metrics that pool the views, so new epochs must be scored the same way."""
    rows = pd.DataFrame({"view": ["AP", "PA"]})
    assert mask_views(rows, load(STORED / "interrupted").config.data).view.tolist() == ["", ""]
    assert mask_views(rows, DataConfig(size=64)).view.tolist() == ["AP", "PA"]
