"""The outputs, gradients, learning rates and heatmaps of an ensemble."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pneumo.config.schema import OptimConfig
from pneumo.inference.heatmaps import compute_grad_cam
from pneumo.models.ensemble import Ensemble
from pneumo.models.factory import Model, get_members
from pneumo.modules.classification import Classify
from pneumo.modules.optimizers import configure_optimizer

NAMES = ["test_resnet", "test_vit"]


def build_ensemble(frozen=False):
    torch.manual_seed(0)
    return Model(Ensemble(64, NAMES, pretrained=False, frozen=frozen), False, False)


def test_output_is_mean_of_member_logits():
    model, images = build_ensemble().eval(), torch.rand(3, 1, 64, 64)
    first, second = get_members(model)
    torch.testing.assert_close(model(images), (first(images) + second(images)) / 2)


def test_member_gradient_depends_only_on_its_loss():
    model, images, targets = build_ensemble(), torch.rand(4, 1, 64, 64), torch.tensor([0.0, 1, 1, 1])
    joint_loss = Classify(model, average_weights=False).step((images, targets))[0]
    for member in get_members(model):
        member_loss = F.binary_cross_entropy_with_logits(member(images).flatten(), targets)
        parameters = list(member.parameters())
        gradients = torch.autograd.grad(joint_loss * len(NAMES), parameters, retain_graph=True)
        torch.testing.assert_close(gradients, torch.autograd.grad(member_loss, parameters))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("layer_decay", [1, 0.5])
def test_head_lr_factor_applies_only_to_heads(layer_decay, frozen):
    model = build_ensemble(frozen)
    config = OptimConfig(lr=0.01, head_lr_factor=10, layer_decay=layer_decay, schedule="constant")
    groups = configure_optimizer(config, model, 5)["optimizer"].param_groups
    rates = {parameter: group["lr"] for group in groups for parameter in group["params"]}
    resnet, vit = (member.backbone for member in get_members(model))
    assert [rates.pop(parameter) for parameter in [*resnet.fc.parameters(), *vit.head.parameters()]] == pytest.approx(
        [0.1] * 4
    )
    assert len(rates) == (0 if frozen else len(list(model.parameters())) - 4)
    if not frozen:
        assert max(rates.values()) == 0.01 * layer_decay
        assert (len(set(rates.values())) > 1) == (layer_decay < 1)


class QuadrantNetwork(nn.Module):
    """Its logit is the mean brightness of one quadrant of the image, on a grid of `grid_size`."""

    def __init__(self, grid_size, quadrant):
        super().__init__()
        self.grid, self.quadrant = nn.AdaptiveAvgPool2d(grid_size), quadrant

    def forward(self, images):
        return F.adaptive_avg_pool2d(self.grid(images), 2).flatten(1)[:, self.quadrant]

    def heatmap_layer(self):
        return self.grid


def test_heatmap_is_independent_of_grid_size():
    coarse, fine = QuadrantNetwork(8, 0), QuadrantNetwork(32, 3)
    heatmap = compute_grad_cam(
        lambda x: coarse(x) + fine(x), {coarse: coarse.grid, fine: fine.grid}, torch.ones(1, 1, 64, 64), 64
    )
    heatmap = heatmap[0].numpy()
    assert heatmap[8, 8] > 0.7
    assert heatmap[56, 56] == pytest.approx(heatmap[8, 8], abs=1e-4)
    assert heatmap[8, 56] == heatmap[56, 8] == 0
