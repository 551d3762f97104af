"""Release 0.3.0 wrote the runs in format2/. Never regenerate them."""

import shutil
from pathlib import Path

import pytest
import yaml

from pneumo import load
from pneumo.checkpoints.run_directory import RunDirectory
from pneumo.data.sources.phantoms import demo_table
from pneumo.data.sources.roots import open_sources
from source_factory import create_empty_files
from support import STORED_RUNS, read_checkpoint, read_csv, run_cli

STORED = RunDirectory(STORED_RUNS / "format2" / "svm")


FORMAT_2 = STORED_RUNS / "format2"


def open_stored_sources(tmp_path, **changes):
    config = yaml.safe_load(STORED.config.read_text())
    config["data"] |= {"demo": None, **changes}
    run = RunDirectory(tmp_path / "run")
    run.config.parent.mkdir(parents=True)
    run.config.write_text(yaml.safe_dump(config))
    return open_sources(run.read_config().data)


@pytest.fixture(scope="module")
def two_sites(tmp_path_factory):
    """The label table that format2/timm was trained on, beside its images."""
    directory = shutil.copytree(demo_table(80, 0, "lungs", 2).parent, tmp_path_factory.mktemp("sites") / "phantoms")
    return Path(shutil.copy(FORMAT_2 / "three_classes.csv", directory))


@pytest.mark.parametrize("name", ["cnn2", "timm", "unet", "svm"])
def test_scores_and_ood_flags_are_unchanged(name, two_sites):
    stored, column = read_csv(FORMAT_2 / f"{name}_predict.csv"), "area" if name == "unet" else "probability"
    images = two_sites.parent if name == "timm" else demo_table(40, 0, "lungs").parent
    again = load(FORMAT_2 / name).predict([images / path for path in stored.path])
    assert again[column].to_numpy() == pytest.approx(stored[column].to_numpy(), abs=stored[column].std() / 100)
    assert list(again.unfamiliar) == list(stored.unfamiliar)


@pytest.mark.parametrize("name", ["cnn2", "timm", "unet"])
def test_training_resumes_with_stored_split(tmp_path, name, two_sites):
    run = shutil.copytree(FORMAT_2 / name, tmp_path / "run")
    before = read_checkpoint(run, "last")["history"]
    moved = [f"data.root={two_sites}"] if name == "timm" else []
    run_cli("train", f"resume={run}", f"trainer.max_epochs={len(before) + 1}", *moved)
    assert read_checkpoint(run, "last")["history"][:-1] == before
    stored = read_csv(FORMAT_2 / name / "split.csv")
    assert read_csv(run / "split.csv")[stored.columns].equals(stored)


def test_ignored_source_settings_stay_ignored(tmp_path):
    root = create_empty_files(tmp_path / "images", "NORMAL/a.png", "PNEUMONIA/b.png")
    (source,) = open_stored_sources(tmp_path, root=str(root), columns={"patient": "MRN"}, uncertain="positive")
    assert len(source.files) == 2


def test_finding_column_excludes_no_row(tmp_path):
    (tmp_path / "a.csv").write_text("path,label,finding\na,NORMAL,other\nb,PNEUMONIA,\n")
    (source,) = open_stored_sources(tmp_path, root=str(tmp_path / "a.csv"))
    assert source.listing.table.label.tolist() == ["NORMAL", "PNEUMONIA"]


def test_other_findings_stay_excluded(tmp_path):
    create_empty_files(tmp_path, "a.dcm", "b.dcm", "c.dcm")
    (tmp_path / "a.csv").write_text("patientId,class\na,Normal\nb,Lung Opacity\nc,No Lung Opacity / Not Normal\n")
    (source,) = open_stored_sources(tmp_path, root=str(tmp_path / "a.csv"))
    assert source.listing.table.label.tolist() == ["NORMAL", "PNEUMONIA"]


def test_label_tables_of_one_directory_stay_two_sites(tmp_path):
    label_tables = [tmp_path / "train.csv", tmp_path / "valid.csv"]
    for label_table in label_tables:
        label_table.write_text(f"path,label\n{label_table.stem}1,0\n{label_table.stem}2,1\n")
    assert [source.name for source in open_stored_sources(tmp_path, root=list(map(str, label_tables)))] == [
        "train",
        "valid",
    ]
