import pytest
import torch
from sklearn.metrics import log_loss
from torch import nn

from pneumo.modules.losses import CrossEntropy, Focal, compute_masked_loss

TARGETS = torch.tensor([[1, torch.nan, torch.nan], [0, 1, torch.nan], [torch.nan, 0, torch.nan], [1, 0, torch.nan]])


@pytest.mark.parametrize("loss", [CrossEntropy(), Focal(gamma=0), nn.BCEWithLogitsLoss()])
def test_loss_sums_each_findings_mean_over_its_known_targets(loss):
    logits = torch.randn(4, 3, generator=torch.Generator().manual_seed(0), requires_grad=True)
    probabilities = logits.detach().sigmoid()
    expected = log_loss([1, 0, 1], probabilities[[0, 1, 3], 0]) + log_loss([1, 0, 0], probabilities[1:, 1])
    value = compute_masked_loss(loss, logits, TARGETS)
    value.backward()
    assert value.item() == pytest.approx(expected, rel=1e-5)
    assert torch.equal(logits.grad == 0, TARGETS.isnan())
