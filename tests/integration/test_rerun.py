"""Repeating a run, and what a run records of its code."""

import shutil
import subprocess
import sys

import pytest
import torch
import yaml

from pneumo import PneumoError, load
from pneumo.checkpoints.checkpoint import Checkpoint, load_checkpoint
from pneumo.inference.reference_outputs import check_reference_outputs
from support import STORED_RUNS, TINY, get_error_message, has_same_weights, read_checkpoint, read_csv, run_cli, train

pytestmark = pytest.mark.usefixtures("no_plots")
NETWORK_SOURCE = """
import random
from torch import nn
from my_layers import activation

class Tiny(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(1, 4, 8, 8), activation(), nn.Flatten(), nn.Linear(64, 1))

class Dim:
    def __call__(self, images):
        return images * random.random()
"""
LAYERS_SOURCE = "from torch import nn\nactivation = nn.ReLU\n"
MODEL_YAML = (
    "# @package _global_\nmodel: {name: tiny, task: classify, standardise: true, network: {_target_: mine.Tiny}}"
)


def remove_custom_modules():
    for module in ("mine", "my_layers"):
        sys.modules.pop(module, None)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A project directory with a run of a custom network. It is a git repository if git is installed."""
    directory = tmp_path_factory.mktemp("project")
    (directory / "conf/model").mkdir(parents=True)
    for name, text in {
        "mine.py": NETWORK_SOURCE,
        "my_layers.py": LAYERS_SOURCE,
        "conf/model/tiny.yaml": MODEL_YAML,
    }.items():
        (directory / name).write_text(text)
    if shutil.which("git"):
        for arguments in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=A", "-c", "user.email=a@example.org", "commit", "-mA"],
        ):
            subprocess.run(["git", *arguments], cwd=directory, check=True, capture_output=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setattr(sys, "path", list(sys.path))
        options = ["--config-dir=conf", "model=tiny", "augment._target_=mine.Dim", "seed=3", "data.split_seed=2"]
        train(directory / "run", *TINY[:4], *options, "trainer.max_epochs=2", "report.images=false")
    remove_custom_modules()
    return directory


@pytest.fixture
def project_copy(project, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "project"))
    monkeypatch.syspath_prepend(tmp_path / "project")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield tmp_path / "project"
    remove_custom_modules()


@pytest.mark.parametrize("arguments", [["rerun=run"], ["--config-path", "run/.hydra", "--config-name", "config"]])
def test_rerun_reproduces_predictions(project_copy, arguments, capsys):
    rerun = train(project_copy / "rerun", *arguments, "trust=[mine]")
    assert has_same_weights(read_checkpoint(rerun), read_checkpoint(project_copy / "run"))
    assert (rerun / "predictions.csv").read_text() == (project_copy / "run/predictions.csv").read_text()
    assert "images are those of" in capsys.readouterr().out


def test_invalid_rerun_is_rejected(project_copy):
    assert "would import mine" in get_error_message("train", "rerun=run")
    assert "but not optim.lr" in get_error_message("train", "rerun=run", "optim.lr=1", "trust=[mine]")
    assert "not a run directory" in get_error_message("train", "rerun=conf")
    shutil.copy(project_copy / "run/.hydra/config.yaml", project_copy / "conf/stored.yaml")
    assert "use rerun=RUN" in get_error_message("train", "--config-dir=conf", "--config-name=stored")


@pytest.mark.parametrize("name", ["format1/logistic", "format2/cnn2"])
def test_rerun_of_an_old_format_keeps_preprocessing_and_split(tmp_path, name):
    stored = STORED_RUNS / name
    rerun = train(tmp_path / "rerun", f"rerun={stored}", "report.images=false")
    assert load(rerun).metadata.preprocessing == load(stored).metadata.preprocessing
    old, new = read_csv(stored / "predictions.csv"), read_csv(rerun / "predictions.csv")
    assert new[["path", "split"]].equals(old[["path", "split"]])
    assert new.probability.corr(old.probability) > 0.99  # calibration differs between releases


def test_run_records_custom_code_and_commit(project):
    code = project / "run/.hydra/code"
    assert {file.name: file.read_text() for file in code.iterdir()} == {
        "mine.py": NETWORK_SOURCE,
        "my_layers.py": LAYERS_SOURCE,
    }
    if shutil.which("git"):
        commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=project, text=True).strip()
        record = yaml.safe_load(code.with_suffix(".yaml").read_text())
        assert record["own_files"]["mine.py"]["commit"] == record["working_folder"]["commit"] == commit


def test_code_edit_is_rejected_only_if_network_outputs_change(project_copy, monkeypatch, synthetic_data):
    image = next(synthetic_data.glob("images/test/*/*"))
    expected = load("run", trust=["mine"]).predict(image)
    (project_copy / "mine.py").write_text(f"# A comment\n{NETWORK_SOURCE}\nclass Unused: pass\n")
    remove_custom_modules()
    assert load("run", trust=["mine"]).predict(image).equals(expected)

    (project_copy / "my_layers.py").write_text(LAYERS_SOURCE.replace("ReLU", "LeakyReLU"))
    remove_custom_modules()
    with pytest.raises(PneumoError, match="no longer computes"):
        load("run", trust=["mine"])
    assert "no longer computes" in get_error_message("train", "resume=run", "test=false", "trust=[mine]")
    assert "no longer computes" in get_error_message(
        "predict", "run/checkpoints/last.ckpt", image, "-o", "o.csv", "--trust=mine"
    )

    monkeypatch.syspath_prepend(project_copy / "run/.hydra/code")
    remove_custom_modules()
    run_cli("predict", "run", image, "-o", "o.csv", "--trust=mine")
    assert read_csv("o.csv").probability[0] == pytest.approx(expected.probability[0])


def test_reference_output_check_tolerates_rounding(project_copy):
    stored = load_checkpoint(project_copy / "run")

    def scale_reference_outputs(factor):
        return Checkpoint(stored.metadata.replace(probe=stored.metadata.probe * torch.tensor(factor)), stored.contents)

    check_reference_outputs(scale_reference_outputs(1 + 1e-4), project_copy)
    with pytest.raises(PneumoError, match="no longer computes"):
        check_reference_outputs(scale_reference_outputs(1.05), project_copy)
