"""The device and the precision for `trainer.devices`."""

import pytest
import torch

import pneumo
from pneumo.config.schema import TrainerConfig
from pneumo.training.context import choose_hardware


@pytest.mark.parametrize(
    ("devices", "index", "precision"),
    [
        (1, 0, "bf16-mixed"),
        ([1], 1, "16-mixed"),
        ([2, 0], 2, "bf16-mixed"),
        ("auto", 0, "16-mixed"),
        ("1,", 1, "16-mixed"),
    ],
)
def test_precision_is_supported_by_all_selected_gpus(monkeypatch, devices, index, precision):
    """Three mock GPUs, of which the second has no bfloat16."""

    def get_capability(device=None):
        return (7, 5) if getattr(device, "index", device) == 1 else (8, 6)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_86"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", get_capability)
    assert choose_hardware(TrainerConfig(devices=devices)) == (torch.device("cuda", index), precision)
    with pytest.raises(pneumo.PneumoError, match="no GPU 3"):
        choose_hardware(TrainerConfig(devices=[3]))
