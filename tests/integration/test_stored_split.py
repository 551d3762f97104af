"""`resume`, `rerun` and `data.split_from` after the columns that decide a split have changed."""

import pandas as pd
import pytest

from image_factory import draw_image, save_image
from pneumo.checkpoints.run_directory import RunDirectory
from pneumo.data.datamodule import XrayDataModule
from pneumo.data.stored_split import write_split
from pneumo.utils.errors import PneumoError
from support import get_error_message, read_csv, train

pytestmark = pytest.mark.usefixtures("no_plots")

LOGISTIC = ("model=logistic", "model.params.C=1", "data.crop=none", "logger=none", "report.images=false")


@pytest.fixture
def label_table(tmp_path):
    """60 images of 30 patients."""
    paths = [save_image(tmp_path / f"{index}.png", draw_image(index)).name for index in range(60)]
    rows = pd.DataFrame({"path": paths, "label": ["NORMAL", "NORMAL", "PNEUMONIA", "PNEUMONIA"] * 15})
    rows.assign(patient=[f"P{index // 2}" for index in range(60)]).to_csv(tmp_path / "labels.csv", index=False)
    return tmp_path / "labels.csv"


def load_samples(label_table, **options):
    data = XrayDataModule(label_table, size=32, **options)
    data.setup()
    return data.samples


def store_split(label_table, **options):
    run_directory = RunDirectory(label_table.parent / "run")
    write_split(run_directory, load_samples(label_table, **options))
    return run_directory.path


def update_columns(label_table, **columns):
    read_csv(label_table).assign(**columns).to_csv(label_table, index=False)


def merge_patients(label_table, run_directory, column):
    """Give one ID to two patients who differ in this `column` of split.csv."""
    stored = read_csv(run_directory / "split.csv").query("label == 'NORMAL'")
    first, second = stored.groupby(column).patient.first().iloc[:2]
    update_columns(label_table, patient=lambda rows: rows.patient.replace(second, first))


@pytest.mark.parametrize(("override", "column"), [("test=false", "split"), ("folds=2", "fold")])
def test_resume_and_rerun_reject_corrected_patient_ids(label_table, tmp_path, override, column):
    run_directory = train(tmp_path / "run", f"data.root={label_table}", *LOGISTIC, override)
    merge_patients(label_table, run_directory, column)

    def read_results():
        files = (file for file in run_directory.rglob("*.*") if file.is_file())
        return {file: file.read_bytes() for file in files if file.name not in ("train.log", ".pneumo-files.json")}

    expected = read_results()
    rerun = [f"rerun={run_directory}", f"hydra.run.dir={tmp_path}/rerun"]
    for overrides in (rerun, [f"resume={run_directory}", "report.images=true"]):
        message = get_error_message("train", *overrides)
        assert "the patient IDs have changed" in message and "\n" not in message
    assert read_results() == expected


def test_split_without_group_and_digest_columns_is_validated(label_table):
    run_directory = store_split(label_table)
    stored = read_csv(run_directory / "split.csv").drop(columns=["group", "digest"])
    stored.to_csv(run_directory / "split.csv", index=False)
    assert load_samples(label_table, resume=run_directory).table.split.tolist() == stored.split.tolist()
    merge_patients(label_table, run_directory, "split")
    with pytest.raises(PneumoError, match="patient IDs have changed"):
        load_samples(label_table, resume=run_directory)


def test_renamed_patients_with_the_same_grouping_resume(label_table):
    run_directory = store_split(label_table)
    update_columns(label_table, patient=lambda rows: "anonymous-" + rows.patient)
    resumed = load_samples(label_table, resume=run_directory).table
    assert resumed.split.tolist() == read_csv(run_directory / "split.csv").split.tolist()


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"patient": ["Q", *(f"P{index // 2}" for index in range(1, 60))]}, "patient IDs"),
        ({"site": ["north"] * 32 + ["south"] * 28}, "sites"),
        ({"split": ["train"] * 40 + ["test"] * 20}, "predefined splits"),
        ({"split": ["train"] * 40 + ["val"] * 20}, "predefined splits"),
    ],
)
def test_resume_names_the_changed_column(label_table, columns, expected):
    run_directory = store_split(label_table)
    update_columns(label_table, **columns)
    with pytest.raises(PneumoError, match=f"the {expected} have changed"):
        load_samples(label_table, resume=run_directory)


def test_unchanged_predefined_split_resumes_with_a_test_site(label_table):
    update_columns(label_table, site=["north"] * 40 + ["south"] * 20, split=(["train"] * 12 + ["val"] * 8) * 3)
    run_directory = store_split(label_table, test_site="south")
    resumed = load_samples(label_table, resume=run_directory, test_site="south").table
    assert resumed.split.tolist() == read_csv(run_directory / "split.csv").split.tolist()


@pytest.mark.parametrize(("folds", "column"), [(None, "split"), (3, "fold")])
def test_split_from_keeps_corrected_patients_together(label_table, monkeypatch, folds, column):
    run_directory = store_split(label_table, folds=folds)
    monkeypatch.setattr(RunDirectory, "read_config", lambda _: pd.Series({"folds": folds}))
    merge_patients(label_table, run_directory, column)
    rows = load_samples(label_table, split_from=run_directory, folds=folds).table
    assert (rows.groupby("patient")[column].nunique() == 1).all()
