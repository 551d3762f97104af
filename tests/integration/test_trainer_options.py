"""Debug modes, Trainer options and progress output."""

import re

import pytest

from pneumo.cli.hydra_app import load_config
from support import TINY, limit_perturbed_images, read_checkpoint, read_csv, read_metrics, train

pytestmark = pytest.mark.usefixtures("no_plots")


@limit_perturbed_images()
def test_debug_modes(tmp_path):
    history = read_metrics(train(tmp_path / "overfit", *TINY[:4], "debug=overfit", "logger=none"))["history"]
    assert history[-1]["train/loss"] < 0.05
    fast = train(tmp_path / "fast", "data=demo", "debug=fast")
    assert read_csv(fast / "split.csv").split.value_counts().tolist() == [64] * 3
    assert "training_step" in (train(tmp_path / "profiled", *TINY, "debug=profiler") / "fit-profile.txt").read_text()


def test_lightning_options_reach_the_trainer(tmp_path):
    options = ["+trainer.num_sanity_val_steps=2", "+trainer.max_steps=8", "+trainer.gradient_clip_val=1"]
    run = train(tmp_path / "run", *TINY, *options, "trainer.precision=bf16-mixed")
    assert (read_checkpoint(run, "last")["global_step"], len(read_metrics(run)["history"])) == (8, 2)


def test_presets_combine_with_models_and_init_keeps_config(lung_run):
    assert [load_config("experiment=quick", f"model={name}").model.name for name in ("cnn2", "svm")] == ["cnn2", "svm"]
    config = load_config(f"init={lung_run}", "debug=fast")
    assert (config.callbacks.monitor, config.trainer.max_epochs) == ("val/dice", 1)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_each_epoch_logs_a_line_and_only_terminals_get_a_bar(tmp_path, capsys, monkeypatch, is_terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    overrides = ["data.crop=none", "trainer.max_epochs=2", "test=false", "logger=none"]
    run_directory = train(tmp_path / "run", *TINY, *overrides)
    output, log_text = capsys.readouterr().out, (run_directory / "train.log").read_text()
    for text in (output, log_text):
        assert re.findall(r"Epoch (\d)/2  train/loss", text) == ["1", "2"]
    assert ("\rEpoch 2/2: " in output) is is_terminal
    assert "Trainable params" in (run_directory / "model_summary.txt").read_text()
