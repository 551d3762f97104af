"""timm names with the prefix hf-hub: or local-dir:, with a mock of the hub that serves a local directory."""

import json
import shutil
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

import pneumo
from pneumo.cli.hydra_app import load_config
from pneumo.models.factory import build_model
from support import get_error_message, read_checkpoint, read_csv, run_cli, train

NAME = "hf-hub:someone/chest-net"
# None of these values is the architecture's default.
MODEL_ARGS = {"channels": [8, 16, 24, 32]}
PRETRAINED_CONFIG = {"mean": [0.3] * 3, "std": [0.1] * 3, "first_conv": "conv1.0", "classifier": "fc"}
ONE_EPOCH = ("data.size=32", "data.crop=none", "trainer.max_epochs=1")


@pytest.fixture
def hub(tmp_path, monkeypatch, no_plots):
    import timm
    from safetensors.torch import save_file

    directory = tmp_path / "repository"
    directory.mkdir()
    weights = timm.create_model("test_resnet", num_classes=5, **MODEL_ARGS).state_dict()
    save_file(weights, directory / "model.safetensors")
    config = {"architecture": "test_resnet", "model_args": MODEL_ARGS, "pretrained_cfg": PRETRAINED_CONFIG}
    (directory / "config.json").write_text(json.dumps({**config, "num_classes": 5}))
    download = Mock(side_effect=lambda repository, filename, **options: str(directory / filename))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("timm.models._hub.hf_hub_download", download)
    return SimpleNamespace(directory=directory, download=download, weights=weights)


@pytest.mark.parametrize(
    "overrides",
    [
        ["model=timm", f"model.network.name={NAME}"],
        ["model=timm", "model.network.name='local-dir:{directory}'"],
        ["model=ensemble", f"model.network.names=[{NAME}]"],
        ["model=unet", f"model.network.name={NAME}"],
    ],
)
def test_network_has_the_weights_and_statistics_of_its_repository(hub, overrides):
    config = load_config("data=demo", *(override.format(directory=hub.directory) for override in overrides))
    model = build_model(config.model, 64, fetch_weights=True)
    assert any(torch.equal(parameter, hub.weights["layer2.0.conv1.weight"]) for parameter in model.parameters())
    assert [layer.input_scale for layer in model.modules() if hasattr(layer, "input_scale")] == pytest.approx([2.26])


def test_stored_run_opens_and_resumes_without_the_hub(hub, tmp_path, synthetic_data):
    options = (*ONE_EPOCH, f"data.root={synthetic_data}/images")
    run = train(tmp_path / "run", *options, "model=timm", f"model.network.name={NAME}")
    shutil.rmtree(hub.directory)
    hub.download.reset_mock()
    expected = read_csv(run / "predictions.csv").query("split == 'test'")
    files = [synthetic_data / "images" / path for path in expected.path]
    actual = pneumo.load(run).predict(files)
    assert actual.probability.tolist() == pytest.approx(expected.probability.tolist(), abs=1e-4)
    run_cli("train", f"resume={run}", "trainer.max_epochs=2")
    train(tmp_path / "tuned", *options, f"init={run}")

    stored = read_checkpoint(run)
    network = stored["metadata"]["config"]["model"]["network"]
    (repository,) = network["repositories"]
    repository["model_args"] |= {"pretrained": True, "checkpoint_path": "absent.pth"}
    torch.save(stored, tmp_path / "edited.ckpt")
    assert pneumo.load(tmp_path / "edited.ckpt").predict(files[0]).probability.notna().all()
    for repositories in ([], [{**repository, "architecture": NAME}]):
        network["repositories"] = repositories
        torch.save(stored, tmp_path / "edited.ckpt")
        with pytest.raises(pneumo.PneumoError, match=f"timm has no network '{NAME}'"):
            pneumo.load(tmp_path / "edited.ckpt").predict(files[0])
    hub.download.assert_not_called()


@pytest.mark.parametrize("contents", ["{}", "not JSON", '{"architecture": "absent_net"}'])
def test_repository_without_a_timm_config_is_one_line(hub, tmp_path, monkeypatch, contents):
    monkeypatch.setattr("pneumo.models.pretrained.RETRY_DELAYS", ())
    (hub.directory / "config.json").write_text(contents)
    message = get_error_message("train", "model=timm", f"model.network.name={NAME}", f"hydra.run.dir={tmp_path}/run")
    assert message.startswith(f"error: cannot get '{NAME}': ")
    assert "\n" not in message
