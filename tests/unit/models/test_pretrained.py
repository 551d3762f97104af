"""Caching and retries of pretrained weights, with a mock of the hub.

timm and huggingface_hub are imported in fixtures: at collection time, HF_HUB_OFFLINE is not set yet.
"""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from pneumo.models import pretrained
from pneumo.models.ensemble import Ensemble
from pneumo.models.pretrained import TimmNetwork
from pneumo.models.unet import UNet
from pneumo.utils.errors import PneumoError

NAME = "test_resnet.r160_in1k"
BUILDERS = {
    "timm": lambda: TimmNetwork(64, NAME),
    "ensemble": lambda: Ensemble(64, [NAME, NAME]),
    "unet": lambda: UNet(64, NAME, [8]),
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """`download` raises each of `errors` in turn, and then writes the file into an initially empty cache."""
    import huggingface_hub
    import timm
    from safetensors.torch import save_file

    weights, errors = timm.create_model(NAME).state_dict(), []

    def write_to_cache(repository, filename, revision=None, cache_dir=None):
        if errors:
            raise errors.pop(0)
        directory = (cache_dir or tmp_path) / f"models--{repository.replace('/', '--')}"
        path = directory / "snapshots" / ("0" * 40) / filename
        path.parent.mkdir(parents=True)
        (directory / "refs").mkdir()
        (directory / "refs/main").write_text("0" * 40)
        (save_file if filename.endswith(".safetensors") else torch.save)(weights, path)
        return str(path)

    download = Mock(side_effect=write_to_cache)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "is_offline_mode", lambda: False)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr("timm.models._hub.hf_hub_download", download)
    monkeypatch.setattr(pretrained, "RETRY_DELAYS", (0, 0))
    return SimpleNamespace(download=download, errors=errors, weights=weights)


def count_pretrained_kernels(network, hub):
    expected = hub.weights["layer2.0.conv1.weight"]
    return sum(torch.equal(parameter, expected) for parameter in network.parameters())


@pytest.mark.parametrize("kind", BUILDERS)
def test_three_folds_share_one_download(hub, kind):
    for _ in range(3):
        assert count_pretrained_kernels(BUILDERS[kind](), hub) == (2 if kind == "ensemble" else 1)
    assert hub.download.call_count == 1


def test_initial_weights_and_random_state_match_timm(hub):
    import timm

    torch.manual_seed(0)
    actual, actual_random_state = TimmNetwork(64, NAME).backbone, torch.get_rng_state()
    hub.download.side_effect = [pretrained.fetch_weights(NAME, {})["file"]]
    torch.manual_seed(0)
    expected = timm.create_model(NAME, pretrained=True, in_chans=1, num_classes=1)
    torch.nn.init.zeros_(expected.get_classifier().weight)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=0, rtol=0)
    assert torch.equal(actual_random_state, torch.get_rng_state())


def test_failed_download_is_retried(hub):
    hub.errors.extend([OverflowError("timeout is too large"), ConnectionResetError()])
    assert count_pretrained_kernels(TimmNetwork(64, NAME), hub) == 1
    assert hub.download.call_count == 3


@pytest.mark.parametrize(("is_offline", "attempt_count"), [(False, 3), (True, 1)])
def test_persistent_failure_is_one_line(hub, monkeypatch, is_offline, attempt_count):
    monkeypatch.setattr("huggingface_hub.is_offline_mode", lambda: is_offline)
    hub.errors.extend([ConnectionError("no route\nto the hub")] * 5)
    with pytest.raises(PneumoError, match=rf"^cannot get '{NAME}'.*: no route$"):
        TimmNetwork(64, NAME)
    assert hub.download.call_count == attempt_count


def test_repository_without_safetensors_is_cached_too(hub):
    from huggingface_hub.errors import RemoteEntryNotFoundError

    hub.errors.append(RemoteEntryNotFoundError("404", response=Mock(headers={})))
    for _ in range(2):
        assert count_pretrained_kernels(TimmNetwork(64, NAME), hub) == 1
    assert [call.args[1] for call in hub.download.call_args_list] == ["model.safetensors", "pytorch_model.bin"]


def test_local_file_option_needs_no_download(hub, tmp_path):
    torch.save(hub.weights, tmp_path / "weights.pth")
    network = TimmNetwork(64, NAME, options={"pretrained_cfg_overlay": {"file": str(tmp_path / "weights.pth")}})
    assert count_pretrained_kernels(network, hub) == 1
    hub.download.assert_not_called()


def test_cache_dir_option_selects_the_cache(hub, tmp_path):
    for _ in range(2):
        TimmNetwork(64, NAME, options={"cache_dir": tmp_path / "custom"})
    assert len(list((tmp_path / "custom").rglob("model.safetensors"))) == hub.download.call_count == 1
