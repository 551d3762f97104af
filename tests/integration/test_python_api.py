"""The Python API, its imports, and the example notebook."""

import sys

import nbclient
import nbformat
import pytest

import pneumo
from pneumo.cli.hydra_app import load_config
from pneumo.config.keys import get_set_values
from pneumo.config.schema import Config
from support import REPOSITORY, TINY, has_same_weights, read_checkpoint, run_process, train

pytestmark = pytest.mark.usefixtures("no_plots")
ONE_EPOCH = (*TINY, "trainer.max_epochs=1", "test=false")


def test_schema_defaults_match_config_files():
    length = ["trainer.max_epochs=30", "trainer.min_samples=4800"]
    config = load_config("data=demo", "logger=none", "augment=none", "optim.lr=1e-3", *length)
    minimal = {"data": {"size": 64, "demo": {}, "crop": "lungs"}, "model": config.model.model_dump()}
    assert get_set_values(Config.model_validate(minimal)) == get_set_values(config)


def test_train_is_silent_until_set_progress(tmp_path, capsys):
    run, lines = pneumo.train(*ONE_EPOCH, f"hydra.run.dir={tmp_path}/run"), []
    assert (run, capsys.readouterr().out) == (tmp_path / "run", "")
    before = pneumo.set_progress(lines.append)
    pneumo.train(f"resume={run}", "test=true")
    pneumo.set_progress(before)
    assert lines[-1] == f"Run: {run}"
    assert has_same_weights(read_checkpoint(run), read_checkpoint(train(tmp_path / "cli", *ONE_EPOCH)))


def test_import_loads_no_heavy_library():
    code = "import sys, pneumo; print({'torch', 'pandas', 'hydra'} & set(sys.modules))"
    assert run_process([sys.executable, "-c", code]).stdout == "set()\n"


def test_prediction_does_not_import_training_libraries(tmp_path, synthetic_data):
    image = next((synthetic_data / "images").rglob("*.png"))
    arguments = ["predict", "builtin", image, "-o", tmp_path / "out.csv"]
    result = run_process([sys.executable, "-X", "importtime", "-m", "pneumo", *map(str, arguments)])
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "1 of 1 files scored" in result.stdout
    assert "torch" in imported
    assert "leaked" not in result.stderr
    assert not imported & {"scipy.stats", "scipy.optimize", "sklearn", "matplotlib", "lightning", "hydra"}


def test_notebook_runs(tmp_path):
    notebook = nbformat.read(REPOSITORY / "examples/from_data_to_heatmap.ipynb", 4)
    # At its full size, it would repeat the training of `cnn_run`.
    (data_cell,) = (cell for cell in notebook.cells if "patients=900" in cell.source)
    data_cell.source = data_cell.source.replace("patients=900", "patients=100")
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
