"""The device count and the model summary."""

import pytest
import torch
from torch import nn

from pneumo.modules.classification import Classify
from pneumo.training.module import write_model_summary
from pneumo.utils.hardware import count_devices


@pytest.mark.parametrize(
    ("accelerator", "devices", "gpu_count", "expected"),
    [
        ("auto", "auto", 0, 1),
        ("auto", "auto", 1, 1),
        ("auto", "auto", 4, 4),
        ("cpu", "auto", 4, 1),
        ("cpu", 2, 0, 2),
        ("gpu", -1, 4, 4),
        ("gpu", [3], 4, 1),
        ("gpu", "3,", 4, 1),
        ("gpu", "0,2", 4, 2),
    ],
)
def test_device_count(monkeypatch, accelerator, devices, gpu_count, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
    assert count_devices(accelerator, devices) == expected


class QueryNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = nn.Parameter(torch.zeros(1, 4))
        self.head = nn.Linear(4, 1).requires_grad_(False)

    def forward(self, images):
        return self.head(self.query.expand(len(images), -1))


def test_model_summary_accepts_parameter_views_and_keeps_frozen_layers(tmp_path):
    network = QueryNetwork()
    write_model_summary(Classify(network), 8, tmp_path / "summary.txt")
    assert [name for name, parameter in network.named_parameters() if parameter.requires_grad] == ["query"]
