"""Network presets, timm options, and operations on any network."""

import pytest
import torch
from torch import nn

from pneumo.cli.hydra_app import load_config
from pneumo.config.schema import ModelConfig
from pneumo.inference.heatmaps import compute_grad_cam, find_heatmap_layer
from pneumo.inference.ood import find_feature_layers
from pneumo.models.factory import build_model, get_members
from pneumo.models.layers import fold_batch_norm
from pneumo.models.pretrained import TimmNetwork
from pneumo.utils.errors import PneumoError
from pneumo.utils.files import CONFIG_DIRECTORY

NO_NETWORK = ("_classical", "logistic", "logistic_gd", "knn", "svm", "forest", "timm", "study")
NETWORK_PRESETS = [
    f"{group}={path.stem}"
    for group in ("model", "experiment")
    for path in sorted((CONFIG_DIRECTORY / group).glob("*.yaml"))
    if path.stem not in NO_NETWORK
]


def compute_heatmaps(model, images):
    layers = {member: find_heatmap_layer(member, images[:1]) for member in get_members(model)}
    return sum(compute_grad_cam(lambda x, sign=sign: sign * model(x), layers, images, 50) for sign in (1, -1))


def build_timm_model(name, size, *overrides):
    return build_model(load_config("model=timm", f"model.network.name={name}", *overrides).model, size)


@pytest.mark.parametrize("preset", NETWORK_PRESETS)
def test_each_preset_builds_a_working_model(preset):
    config = load_config(preset)
    size, task = config.data.size, config.model.task
    model, images = build_model(config.model, size).eval(), torch.rand(2, 1, size, size)
    assert model(images).shape == ((2, 1) if task == "classify" else images.shape)
    if task == "classify":
        assert (compute_heatmaps(model, images).amax((1, 2)) > 0).all()


@pytest.mark.parametrize("name", ["pit_ti_224", "twins_pcpvt_small", "hrnet_w18_small", "swin_tiny_patch4_window7_224"])
def test_unusual_architectures_have_heatmaps_and_ood_layers(name):
    model, images = build_timm_model(name, 224).eval().requires_grad_(False), torch.rand(1, 1, 224, 224)
    assert compute_heatmaps(model, images).std() > 0
    assert len(find_feature_layers(model.network, images)) == 1


def test_resnet_ood_layer_is_third_stage():
    assert find_feature_layers(build_timm_model("resnet18", 112).network.eval(), torch.rand(1, 1, 112, 112)) == [
        "backbone.layer3"
    ]


def test_frozen_stages_keep_weights_and_statistics():
    model = build_timm_model("resnet18", 64, "model.network.frozen_stages=2").train()
    backbone = model.network.backbone
    frozen = {name.split(".")[0] for name, parameter in backbone.named_parameters() if not parameter.requires_grad}
    model(torch.rand(4, 1, 64, 64))
    assert frozen == {"conv1", "bn1", "layer1"}
    assert [bool(stage[1].bn1.running_mean.any()) for stage in (backbone.layer1, backbone.layer2)] == [False, True]


@pytest.mark.parametrize(
    ("name", "expected"), [("resnet18.tv_in1k", (0.7 - 0.449) / 0.226), ("inception_v3.tf_in1k", 0.4)]
)
def test_input_is_scaled_to_pretraining_statistics(name, expected):
    network = build_timm_model(name, 96, "model.standardise=false").network
    network.backbone = nn.Identity()
    assert float(network(torch.tensor(0.7))) == pytest.approx(expected, abs=1e-3)


def test_batch_norm_folding_preserves_outputs():
    model, images = build_timm_model("test_resnet", 64), torch.rand(8, 1, 64, 64)
    for parameter in model.parameters():
        nn.init.normal_(parameter, 0.05, 0.1)
    model(images)  # updates the running statistics
    folded = fold_batch_norm(model.eval(), images[:1])
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in folded.modules())
    torch.testing.assert_close(folded(images), model(images), rtol=1e-3, atol=1e-3)


def test_build_model_rejects_non_module_target():
    with pytest.raises(PneumoError, match=r"not an nn\.Module"):
        build_model(ModelConfig(name="x", task="classify", network={"_target_": "builtins.print"}), 64)


def test_frozen_network_trains_only_its_head():
    model = build_model(load_config("model=resnet18", "model.network.frozen=true").model, 64).train()
    assert [name for name, parameter in model.network.backbone.named_parameters() if parameter.requires_grad] == [
        "fc.weight",
        "fc.bias",
    ]
    model(torch.rand(4, 1, 64, 64))
    assert not model.network.backbone.bn1.running_mean.any()


def test_timm_options_reach_the_backbone():
    model_config = load_config("model=evidence", "+model.network.options.act_layer=silu").model
    assert isinstance(build_model(model_config, 64).network.backbone.act1, nn.SiLU)


def test_positional_arguments_of_timm_network_keep_their_order():
    """A stored run may have a subclass that passes them by position."""
    positional = TimmNetwork(64, "resnet18.tv_in1k", False, False, 0, 1, None, True, True, 1).eval()
    named = TimmNetwork(64, "resnet18.tv_in1k", pretrained=False, depth=1, standardised=True).eval()
    named.load_state_dict(positional.state_dict())
    images = torch.rand(2, 1, 64, 64)
    assert torch.equal(positional(images), named(images))
