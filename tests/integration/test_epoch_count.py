"""An epoch is one pass. A preset trains for more epochs on a small set, and a user's epoch count is exact."""

import pytest
import yaml

from pneumo.checkpoints.run_ids import get_compared_values
from pneumo.cli.hydra_app import load_config
from pneumo.training.run_config import extend_epochs, restore_default_epochs
from support import read_checkpoint, read_csv, read_metrics, train

pytestmark = pytest.mark.usefixtures("no_plots")

NETWORK = ("data.size=32", "data.batch_size=8", "data.crop=none", "model.network.hidden=[16]", "logger=none")
QUICK = (*NETWORK, "test=false", "report.images=false")


def count_epochs(image_count, *overrides):
    return extend_epochs(load_config("data=demo", *overrides), image_count).trainer.max_epochs


def count_steps_per_epoch(run_directory):
    return (read_csv(run_directory / "split.csv").split == "train").sum() // 8


@pytest.mark.parametrize(
    ("override", "expected"),
    [("trainer.max_epochs=45", 45), ("debug=fast", 1), ("debug=overfit", 160), ("experiment=cnn2_reference", 45)],
)
def test_explicit_epoch_count_is_exact(override, expected):
    assert count_epochs(20, override) == expected


@pytest.mark.parametrize(("group", "preset"), [("experiment", "override /model: evidence_fast"), ("model", "cnn2")])
def test_epoch_count_in_custom_config_is_exact(tmp_path, group, preset):
    (tmp_path / group).mkdir()
    text = f"# @package _global_\ndefaults:\n  - {preset}\ntrainer:\n  max_epochs: 2\n"
    (tmp_path / group / "custom.yaml").write_text(text)
    assert count_epochs(20, f"--config-dir={tmp_path}", f"{group}=custom") == 2


@pytest.mark.parametrize(
    ("preset", "expected"),
    [("experiment=quick", 4), ("experiment=best", 9), ("model=cnn2", 45), ("model=resnet18", 10)],
)
def test_preset_epoch_count_is_raised_only_on_small_set(preset, expected):
    config = load_config("data=demo", preset)
    assert extend_epochs(config, 4000) == config and config.trainer.max_epochs == expected
    # 4,800 images are 150 batches of 32.
    assert [extend_epochs(config, count).trainer.max_epochs for count in (10, 70, 100)] == [150, 75, 50]


@pytest.mark.parametrize(("overrides", "expected_patience"), [((), 250), (("callbacks.patience=3",), 3)])
def test_extension_scales_only_default_patience(overrides, expected_patience):
    config = load_config("data=demo", "experiment=quick", *overrides)
    extended = extend_epochs(config, 100)
    assert extended.callbacks.patience == expected_patience
    assert extend_epochs(extended, 100) == extended
    assert get_compared_values(restore_default_epochs(extended)) == get_compared_values(config)


def test_extended_run_stores_true_epoch_count(tmp_path, synthetic_data, capsys):
    overrides = [f"data.root={synthetic_data}/lungs.csv", *QUICK, "default_epochs=2", "trainer.min_samples=160"]
    run = train(tmp_path / "run", *overrides)
    steps_per_epoch, epochs = count_steps_per_epoch(run), len(read_metrics(run)["history"])
    assert (
        (epochs - 1) * steps_per_epoch
        < 160 / 8
        <= epochs * steps_per_epoch
        == read_checkpoint(run, "last")["global_step"]
    )
    assert f"Epoch {epochs}/{epochs}" in capsys.readouterr().out
    assert yaml.safe_load((run / ".hydra/config.yaml").read_text())["trainer"]["max_epochs"] == epochs

    assert count_epochs(4000, f"init={run}") == 2
    assert count_epochs(20, f"init={run}") == 160 / 16  # two full batches of 8 per epoch
    assert count_epochs(20, f"init={run}", "trainer.max_epochs=3") == 3
    assert extend_epochs(load_config(f"rerun={run}", "trainer.max_epochs=3"), 20).trainer.max_epochs == 3

    train(run, f"resume={run}", f"trainer.max_epochs={epochs + 1}")
    assert read_checkpoint(run, "last")["global_step"] == (epochs + 1) * steps_per_epoch


def test_migrated_run_keeps_epoch_size(tmp_path, synthetic_data):
    length = ["trainer.max_epochs=1", "trainer.min_samples=160", "+min_epoch_size=160"]
    run = train(tmp_path / "run", f"data.root={synthetic_data}/lungs.csv", *QUICK, *length)
    train(run, f"resume={run}", "trainer.max_epochs=2")
    assert read_checkpoint(run, "last")["global_step"] == 2 * 160 / 8
