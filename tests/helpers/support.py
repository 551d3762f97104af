"""Running the product as a user does."""

import io
import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
import torch
from PIL import Image

from pneumo.cli import app
from pneumo.reporting.page import Figure

REPOSITORY = Path(__file__).parents[2]
STORED_RUNS = REPOSITORY / "tests/compatibility"
PLOT_METHODS = {name: vars(Figure)[name] for name in ("png", "save")}
TINY = ("data=demo", "data.demo.patients=60", "data.size=32", "data.batch_size=8", "model.network.hidden=[16]")


def run_cli(*arguments):
    """In this process, which saves seconds of imports each time."""
    with mock.patch.object(sys, "argv", ["pneumo", *map(str, arguments)]):
        try:
            app.main()
        except SystemExit as stop:
            if stop.code:
                raise


def get_error_message(*arguments):
    """The message of a command that must fail."""
    with pytest.raises(SystemExit) as stop:
        run_cli(*arguments)
    assert str(stop.value.code).startswith("error: ")
    return stop.value.code


def train(directory, *overrides):
    run_cli("train", *overrides, f"hydra.run.dir={directory}")
    return directory


def run_sweep(directory, *overrides):
    run_cli("train", "-m", *overrides, f"hydra.sweep.dir={directory}")
    return directory


def make_train_command(*arguments):
    return [sys.executable, str(REPOSITORY / "train.py"), *map(str, arguments)]


def run_process(command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


@contextmanager
def disable_plots():
    """Drawing the plots takes most of a small run's time."""
    placeholder = io.BytesIO()
    Image.new("L", (1, 1)).save(placeholder, "PNG")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Figure, "png", placeholder.getvalue())
        patch.setattr(Figure, "save", lambda figure, directory: None)
        yield


@contextmanager
def limit_perturbed_images():
    """Decorates a test that reads no robustness metric. Scoring 19 copies of each image takes most of its time."""
    with mock.patch.multiple("pneumo.evaluation.robustness", IMAGES_PER_PERTURBATION=12, MAX_SUBSETS=1):
        yield


def train_with_plots(directory, *overrides):
    """For session fixtures, which a module that disables plots may be the first to request."""
    with mock.patch.multiple(Figure, **PLOT_METHODS):
        return train(directory, *overrides)


def read_metrics(directory):
    return json.loads((directory / "metrics.json").read_text())


def read_csv(file):
    return pd.read_csv(file, keep_default_na=False)


def read_checkpoint(run, name="best"):
    return torch.load(run / "checkpoints" / f"{name}.ckpt", weights_only=True)


def has_same_weights(one, other):
    return all(torch.equal(value, other["state_dict"][key]) for key, value in one["state_dict"].items())
