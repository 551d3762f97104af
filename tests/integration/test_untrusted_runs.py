"""Opening someone else's run executes no code and makes no request."""

import os
import sys

import pytest
import torch
import yaml

from pneumo import PneumoError, load
from support import STORED_RUNS, TINY, get_error_message, read_checkpoint, read_metrics, run_cli, run_process, train


def read_files(directory):
    return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}


def save_modified_checkpoint(run, file, change):
    stored = read_checkpoint(run)
    change(stored["metadata"]["config"])
    torch.save(stored, file)
    return file


@pytest.mark.parametrize("target", ["planted.Network", "pneumo.models.cnn.nn.Linear", "pneumo.utils.files.write_text"])
def test_checkpoint_imports_only_trusted_code(tmp_path, cnn_run, monkeypatch, target):
    (tmp_path / "planted.py").write_text("raise SystemError")
    monkeypatch.syspath_prepend(tmp_path)
    file = save_modified_checkpoint(
        cnn_run, tmp_path / "a.ckpt", lambda config: config["model"]["network"].update(_target_=target)
    )
    with pytest.raises(PneumoError, match="--trust"):
        load(file)
    file = save_modified_checkpoint(
        cnn_run, file, lambda config: config.update(loss={"_target_": target}, trust=["planted", "pneumo"])
    )
    assert "--trust" in get_error_message("train", f"init={file}", "data=demo", f"hydra.run.dir={tmp_path}/run")


def test_stored_config_resolves_no_interpolation(tmp_path, cnn_run, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    file = save_modified_checkpoint(
        cnn_run, tmp_path / "a.ckpt", lambda config: config["model"].update(name="${oc.env:TOKEN}")
    )
    run = train(tmp_path / "run", f"init={file}", *TINY[:2], "data.demo.seed=9", "trainer.max_epochs=1", "test=false")
    run_cli("train", f"resume={run}", "test=true")
    assert "${oc.env:TOKEN}" in (run / "report.html").read_text()
    assert not any(b"hunter2" in data for data in read_files(run).values())
    config = yaml.safe_load((run / ".hydra/config.yaml").read_text()) | {
        "trust": ["os"],
        "loss": {"_target_": "os.abort"},
    }
    (run / ".hydra/config.yaml").write_text(yaml.safe_dump(config))
    assert "would import os" in get_error_message("train", f"resume={run}", "trainer.max_epochs=2")
    assert read_metrics(run)["test"]["n"]


@pytest.mark.parametrize("change", [{}, {"options": {"checkpoint_path": "absent.pth"}}])
def test_opening_run_downloads_nothing(tmp_path, synthetic_data, change):
    """The hub is switched off here, and without `pretrained` the network would ask it."""
    stored = read_checkpoint(STORED_RUNS / "format1/timm")
    network = stored["card"]["config"]["model"]["network"]
    del network["pretrained"]
    network.update(change)
    torch.save(stored, tmp_path / "a.ckpt")
    assert load(tmp_path / "a.ckpt").predict(synthetic_data / "images/test").probability.notna().all()


def test_output_survives_narrow_encoding(tmp_path, cnn_run, synthetic_data):
    command = [
        sys.executable,
        "-m",
        "pneumo",
        "predict",
        cnn_run,
        synthetic_data / "images/test",
        "-o",
        tmp_path / "肺.csv",
    ]
    result = run_process(command, env={**os.environ, "PYTHONIOENCODING": "cp1252"}, encoding="cp1252")
    assert (result.returncode, result.stderr) == (0, "")
    assert "16 of 16 files scored" in result.stdout
