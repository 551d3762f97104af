"""Invalid training commands fail with one line, and overwrite nothing."""

import pytest

from support import TINY, get_error_message, read_metrics, train

pytestmark = pytest.mark.usefixtures("no_plots")


def test_rejected_attempt_leaves_directory_usable(tmp_path):
    assert "name the network" in get_error_message("train", "model=timm", "data=demo", f"hydra.run.dir={tmp_path}")
    assert "minimum is 8" in get_error_message("train", *TINY, "data.size=4", f"hydra.run.dir={tmp_path}")
    assert read_metrics(train(tmp_path, *TINY, "trainer.max_epochs=1"))["best_epoch"] == 1
    assert not (tmp_path / "error.txt").exists()


def test_existing_run_is_never_overwritten(svm_run):
    before = {file: file.read_bytes() for file in svm_run.rglob("*") if file.is_file()}
    assert "already holds a run" in get_error_message("train", *TINY, f"hydra.run.dir={svm_run}")
    assert "already holds runs" in get_error_message("train", "-m", *TINY, f"hydra.sweep.dir={svm_run.parent}")
    assert "would be overwritten" in get_error_message("compare", svm_run, "-o", svm_run)
    assert {file: file.read_bytes() for file in svm_run.rglob("*") if file.is_file()} == before


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.sise=64", "no config key data.sise; the nearest is data.size"),
        ("+model.loss._target_=mine.Focal", "the nearest is loss._target_"),
        ("+optim.momentum=0.9", "no config key optim.momentum"),
        ("+data.columns.paht=File", "the nearest is data.columns.path"),
        ("+model.network.widht=3", "the nearest is model.network.width"),
        ("model.network.blocks=0", "model.network.blocks must be greater"),
        ("features=pixels", "features would have no effect"),
        ("callbacks.monitor=val/dice", "does not log val/dice"),
        ("trainer.strategy=ddp_spawn", "ddp_spawn is not supported"),
        ("+trainer.limit_val_batches=2", "validated in full"),
        ("loss._target_=mine.Absent", "cannot import mine.Absent"),
        ("data.test_site=south", "one of several sites"),
        ("model=cnn3", "cnn4"),
        ("data.size=4", "minimum is 8"),
        ("data.size=big", "data.size must be"),
        ("data.size=99999", "data.size must be"),
        ("threshold=2", "threshold must be"),
        ("data.fold=5", "below 5"),
        ("optim.head_lr_factor=10", "need a timm network"),
        ("seed=a,(b", "cannot read the override"),
        ("+trainer.max_epoch=2", "max_epoch"),
        ("init=absent", "no run or checkpoint"),
    ],
)
def test_invalid_override_gives_one_line(tmp_path, override, message):
    line = get_error_message("train", *TINY, override, f"hydra.run.dir={tmp_path}/run")
    assert message in line
    assert "\n" not in line


def test_early_size_requires_two_epochs(tmp_path):
    line = get_error_message(
        "train", *TINY, "data.early_size=32", "trainer.max_epochs=1", f"hydra.run.dir={tmp_path}/run"
    )
    assert "data.early_size would have no effect" in line
