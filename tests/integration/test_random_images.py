"""`data.split=random_images`: the split of tutorials, which lets patients leak and says so."""

import html
import shutil

import pandas as pd
import pytest

from compare_support import KNN, get_headline, run_compare
from identity_support import load_split_samples
from pneumo import PneumoError
from pneumo.cli.hydra_app import load_config
from pneumo.data.fingerprints import compute_training_fingerprints, find_leaked_rows
from support import STORED_RUNS, read_csv, read_metrics, run_cli, train

pytestmark = pytest.mark.usefixtures("no_plots")

RANDOM = "data.split=random_images"


@pytest.fixture(scope="module")
def label_table(tmp_path_factory, synthetic_data):
    """Images with a predefined test set, two for each patient, and a duplicate with a conflicting label."""
    directory = tmp_path_factory.mktemp("random_images")
    files = sorted((synthetic_data / "images").rglob("*.*"))
    table = pd.DataFrame({"path": files, "label": [file.parent.name for file in files]})
    table = table.assign(patient=table.index // 2, split=["test"] * 20 + ["train"] * (len(table) - 20))
    duplicate = shutil.copy(files[-1], directory)
    table.loc[len(table)] = [duplicate, "NORMAL", table.patient.max(), "train"]
    table.to_csv(directory / "labels.csv", index=False)
    return directory / "labels.csv"


@pytest.fixture(scope="module")
def random_run(tmp_path_factory, label_table, no_plots):
    return train(tmp_path_factory.mktemp("runs") / "run", RANDOM, f"data.root={label_table}", *KNN, "data.crop=none")


def test_all_images_are_pooled_and_split_by_image(label_table):
    samples = load_split_samples(label_table, split="random_images")
    assert len(samples.table) == len(read_csv(label_table))
    assert samples.table.split.value_counts(normalize=True).to_dict() == pytest.approx(
        {"train": 0.8, "val": 0.2}, abs=0.025
    )
    other = load_split_samples(label_table, split="random_images", split_seed=1, val_share=0.5)
    assert (other.table.split == "val").mean() == pytest.approx(0.5, abs=0.025)


def test_report_counts_the_leaks(random_run):
    split = read_csv(random_run / "split.csv")
    val = split[split.split == "val"]
    leaked = val[val.patient.isin(split.patient[split.split == "train"])]
    page = html.unescape((random_run / "report.html").read_text())
    assert len(leaked) > 0 and "test" not in read_metrics(random_run)
    assert f"{leaked.patient.nunique()} known patients are in both" in page
    assert f"{len(leaked)} of the {len(val)} validation images" in page
    assert "No known patient" not in page


def test_resume_and_rerun_keep_the_split_and_the_warning(random_run, tmp_path):
    resumed = shutil.copytree(random_run, tmp_path / "resumed")
    (resumed / "metrics.json").unlink()
    run_cli("train", f"resume={resumed}")
    for run in (resumed, train(tmp_path / "repeated", f"rerun={random_run}")):
        assert read_csv(run / "split.csv").equals(read_csv(random_run / "split.csv"))
        assert read_metrics(run)["notes"] == read_metrics(random_run)["notes"]


def test_compare_ranks_a_random_split_apart(random_run, label_table, tmp_path):
    by_patient = train(tmp_path / "patients", f"data.root={label_table}", *KNN, "data.crop=none")
    table, page = run_compare(tmp_path / "out", random_run, by_patient)
    assert table["rank"].tolist() == [1, 1]
    assert table.data.str.endswith("split by image").tolist() == [True, False]
    assert "no leader" in get_headline(page)
    assert "patients leak" in page


def test_model_of_the_same_split_adds_no_leak(label_table):
    samples, other = (load_split_samples(label_table, split="random_images", split_seed=seed) for seed in (0, 1))
    records = [compute_training_fingerprints(samples, split) for split in ("train", "val")]
    assert not find_leaked_rows(records, samples).any()
    assert find_leaked_rows(records, other).any()


def test_split_from_rejects_a_random_split(label_table, random_run):
    with pytest.raises(PneumoError, match="has no test set"):
        load_split_samples(label_table, split_from=random_run)


@pytest.mark.parametrize(
    "overrides",
    [
        ["folds=3"],
        ["data.test_site=south"],
        ["data.test_share=0.1"],
        [f"data.split_from={STORED_RUNS}/format3/cnn2"],
        ["test=true"],
        ["trainer.max_epochs=0", f"init={STORED_RUNS}/format3/cnn2"],
    ],
    ids=lambda overrides: overrides[0].partition("=")[0],
)
def test_incompatible_key_is_rejected(overrides):
    with pytest.raises(PneumoError, match="random_images") as error:
        load_config(RANDOM, *overrides)
    assert overrides[0].partition("=")[0] in str(error.value)
