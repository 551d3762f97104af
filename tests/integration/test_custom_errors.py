"""Exceptions in custom code keep their traceback, and config errors get one line."""

import sys

import pytest
import torch

from pneumo import PneumoError
from pneumo.config.instantiate import instantiate_component
from pneumo.utils.errors import CustomCodeError
from support import TINY, get_error_message

CUSTOM_MODULE = """
import pneumo
from torch import nn

class Broken(nn.Module):
    def __init__(self, hidden=None, channels=None, dropout=None, **options):
        int("wide")

class BrokenTask(pneumo.Classify):
    def __init__(self, *arguments, **options):
        int("wide")

class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

def read_table():
    open("absent.csv")

def create_activation():
    return nn.Tanh()
"""


@pytest.fixture(autouse=True)
def custom_package(tmp_path, monkeypatch):
    package = tmp_path / "custom"
    package.mkdir()
    (package / "__init__.py").write_text(CUSTOM_MODULE)
    (package / "dependent.py").write_text("import absent_dependency\n")
    (package / "invalid.py").write_text("class (\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("custom", None)


@pytest.mark.parametrize(
    ("override", "source_line"),
    [
        ("model.network._target_=custom.Broken", 'int("wide")'),
        ("loss._target_=custom.Broken", 'int("wide")'),
        ("task._target_=custom.BrokenTask", 'int("wide")'),
        ("augment._target_=custom.Broken", 'int("wide")'),
        ("+callbacks.extra.broken._target_=custom.Broken", 'int("wide")'),
        ("loss._target_=custom.dependent.Loss", "import absent_dependency"),
        ("loss._target_=custom.invalid.Loss", "class ("),
    ],
)
def test_exception_in_custom_code_prints_its_traceback(tmp_path, capsys, override, source_line):
    message = get_error_message("train", *TINY, "data.crop=none", override, "hydra.run.dir=run")
    stderr = capsys.readouterr().err
    assert " raised " in message
    assert f'File "{tmp_path / "custom"}' in stderr
    assert source_line in stderr


def test_os_error_in_a_custom_source_prints_its_traceback(capsys):
    assert "FileNotFoundError" in get_error_message(
        "train", "data.source._target_=custom.read_table", "hydra.run.dir=run"
    )
    assert 'open("absent.csv")' in capsys.readouterr().err


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({"_target_": "custom.Wrapper", "iner": 1}, "the nearest is loss.inner"),
        ({"_target_": "custom.Wrapper"}, "missing a required argument: 'inner'"),
        ({"_target_": "custom.Wraper"}, "cannot import custom.Wraper"),
        ({"_target_": "custom"}, "must name a class or a function"),
        ({"_target_": "custom.Wrapper", "inner": {"_target_": "custom.Absent"}}, "loss.inner: cannot import"),
        ({"_target_": "torch.nn.Dropout", "p": 2}, "loss does not fit Dropout"),
    ],
)
def test_config_error_is_not_reported_as_a_custom_code_error(spec, expected):
    with pytest.raises(PneumoError, match=expected) as raised:
        instantiate_component(spec, "loss", torch.nn.Module)
    assert not isinstance(raised.value, CustomCodeError)


def test_nested_targets_are_instantiated():
    layers = [{"_target_": "torch.nn.ReLU"}, {"_target_": "custom.create_activation"}]
    wrapper = instantiate_component({"_target_": "custom.Wrapper", "inner": layers}, "loss", torch.nn.Module)
    assert list(map(type, wrapper.inner)) == [torch.nn.ReLU, torch.nn.Tanh]
    with pytest.raises(CustomCodeError) as raised:
        instantiate_component(
            {"_target_": "custom.Wrapper", "inner": {"_target_": "custom.Broken"}}, "loss", torch.nn.Module
        )
    assert isinstance(raised.value.__cause__, ValueError)
