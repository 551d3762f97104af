"""The custom components of docs/extending.md."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

from pneumo.callbacks.reproducibility import SeedEachEpoch
from support import (
    REPOSITORY,
    TINY,
    get_error_message,
    has_same_weights,
    read_checkpoint,
    read_csv,
    read_metrics,
    run_cli,
    train,
)

pytestmark = pytest.mark.usefixtures("no_plots")
ONE_EPOCH = (*TINY, "trainer.max_epochs=1", "test=false")
MANUAL = (REPOSITORY / "docs/extending.md").read_text()
SCHEDULERS, V2 = "torch.optim.lr_scheduler.", "torchvision.transforms.v2."


@pytest.fixture
def manual_components(tmp_path, monkeypatch):
    """Write the manual's code examples to the working directory."""
    blocks = re.findall(r"```(python|yaml)\n(.*?)```", MANUAL, re.S)
    (tmp_path / "mine.py").write_text("\n".join(code for kind, code in blocks if kind == "python"))
    (tmp_path / "my_conf/model").mkdir(parents=True)
    (tmp_path / "my_conf/model/tiny.yaml").write_text(dict(blocks)["yaml"])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("mine", None)


def test_custom_network_requires_trust(tmp_path, manual_components, synthetic_data):
    run = train(tmp_path / "run", "--config-dir=my_conf", "model=tiny", *TINY[:2], "trainer.max_epochs=1")
    assert read_checkpoint(run)["state_dict"]["model.network.3.weight"].shape == (1, 16 * 8 * 8)
    assert "--trust mine" in get_error_message("predict", run, synthetic_data / "images", "-o", "o.csv")
    run_cli("predict", run, synthetic_data / "images", "-o", "o.csv", "--trust", "mine")
    run_cli("train", f"resume={run}", "trainer.max_epochs=2", "trust=[mine]")
    assert (len(read_csv("o.csv")), len(read_metrics(run)["history"])) == (80, 2)


def test_each_custom_component_changes_the_weights(tmp_path, manual_components):
    baseline = read_checkpoint(train(tmp_path / "baseline", *ONE_EPOCH))
    variants = [
        ["loss=focal"],
        ["loss._target_=mine.Smoothed", "+loss.smoothing=0.4"],
        ["optim._target_=torch.optim.RMSprop", "+optim.momentum=0.5"],
        ["task._target_=mine.Noisy"],
        ["augment._target_=mine.Darker"],
    ]
    for index, options in enumerate(variants):
        assert not has_same_weights(baseline, read_checkpoint(train(tmp_path / str(index), *ONE_EPOCH, *options)))
    assert has_same_weights(baseline, read_checkpoint(train(tmp_path / "same", *ONE_EPOCH, "loss=bce", "logger=none")))
    assert not list((tmp_path / "same").glob("events*"))


def test_custom_metric_is_monitored_and_logged(tmp_path, manual_components):
    options = ["+callbacks.extra.size._target_=mine.WeightSize", "callbacks.monitor=val/size", "callbacks.mode=min"]
    loggers = ["logger=[tensorboard,csv]", "logger._target_=lightning.pytorch.loggers.CSVLogger", "+logger.name=custom"]
    run = train(tmp_path / "run", *TINY, "trainer.max_epochs=3", *options, *loggers)
    assert list(run.glob("events*"))
    for name in ("csv", "custom"):
        sizes = [float(size) for size in read_csv(run / name / "version_0/metrics.csv")["val/size"] if size != ""]
        assert read_metrics(run)["best_epoch"] == 1 + np.argmin(sizes)
    assert "was not logged" in get_error_message(
        "train", *ONE_EPOCH, options[0], "callbacks.monitor=val/x", "hydra.run.dir=b"
    )


def test_custom_source_lists_all_images(tmp_path, manual_components, synthetic_data):
    options = ["data.source._target_=mine.read_directory", f"+data.source.directory={synthetic_data}/images"]
    assert len(read_csv(train(tmp_path / "run", "model=knn", *options) / "split.csv")) == 80


def test_resumed_plateau_scheduler_matches_uninterrupted_run(tmp_path, monkeypatch):
    plateau = [f"optim.scheduler._target_={SCHEDULERS}ReduceLROnPlateau", "+optim.scheduler.patience=0"]
    never_better = ["+optim.scheduler.threshold=0.9", "+optim.scheduler.factor=0.5"]
    options = [*TINY, *plateau, *never_better, "optim.lr=0.008", "trainer.max_epochs=4", "test=false"]
    uninterrupted = read_checkpoint(train(tmp_path / "uninterrupted", *options), "last")
    assert uninterrupted["optimizer_states"][0]["param_groups"][0]["lr"] == pytest.approx(0.002)  # after epochs 2 and 3
    seed = SeedEachEpoch.on_train_epoch_start

    def interrupt_third_epoch(self, trainer, task):
        seed(self, trainer, task)
        if trainer.current_epoch == 2:
            Path("/absent/file").read_text()

    with monkeypatch.context() as patch:
        patch.setattr(SeedEachEpoch, "on_train_epoch_start", interrupt_third_epoch)
        get_error_message("train", *options, f"hydra.run.dir={tmp_path}/run")
    run_cli("train", f"resume={tmp_path}/run", "trust=[torch]")
    assert has_same_weights(read_checkpoint(tmp_path / "run", "last"), uninterrupted)


def test_fixed_length_scheduler_prevents_extending_a_run(tmp_path):
    components = [
        f"optim.scheduler._target_={SCHEDULERS}OneCycleLR",
        f"augment._target_={V2}RandomErasing",
        "+augment.p=1",
    ]
    run = train(tmp_path / "run", *TINY, *components, "trainer.max_epochs=1", "test=false")
    last = read_checkpoint(run, "last")
    assert last["lr_schedulers"][0]["total_steps"] == last["global_step"]
    longer = ["train", f"resume={run}", "trainer.max_epochs=2"]
    assert "would import" in get_error_message(*longer)
    assert "was planned for 1 epochs" in get_error_message(*longer, "trust=[torch,torchvision]")
