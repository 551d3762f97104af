"""Losses: (logits, targets) → a scalar.

Binary and mask targets are floats in the shape of the logits. Multiclass targets are N indices, for N×K logits.
With several findings, a loss is applied to each as to a binary task.
"""

import torch
import torch.nn.functional as F
from pydantic import validate_call
from torch import Tensor, nn

from pneumo.config.schema import NonNegative

# The weight of a patch inside a bounding box, since boxes cover few patches.
BOX_WEIGHT = 3.0


class CrossEntropy(nn.Module):
    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        return self.compute_losses(logits, targets).mean()

    def compute_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the loss of each target."""
        function = F.binary_cross_entropy_with_logits if targets.is_floating_point() else F.cross_entropy
        return function(logits, targets, reduction="none")


class Focal(CrossEntropy):
    """Cross-entropy that down-weights confident, correct predictions, with exponent `gamma` (Lin et al. 2017)."""

    @validate_call
    def __init__(self, gamma: NonNegative = 2.0) -> None:
        super().__init__()
        self.gamma = gamma

    def compute_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        losses = super().compute_losses(logits, targets)
        # The clamp keeps the gradient finite for a gamma below 1.
        return torch.expm1(-losses).neg().clamp(min=1e-12) ** self.gamma * losses


class DiceAndCrossEntropy(nn.Module):
    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        # Dice over the whole batch stays defined for images with an empty target.
        probabilities = logits.sigmoid()
        dice = (2 * (probabilities * targets).sum() + 1) / (probabilities.sum() + targets.sum() + 1)
        return F.binary_cross_entropy_with_logits(logits, targets) + 1 - dice


def compute_patch_loss(patch_logits: Tensor, boxes: Tensor) -> Tensor:
    """Compute the cross-entropy of `patch_logits` against the box masks `boxes`, ignoring images whose mask is NaN."""
    box_fractions = F.interpolate(boxes, patch_logits.shape[2:], mode="bilinear", antialias=True)
    is_annotated = ~box_fractions[:, 0, 0, 0].isnan()
    losses = F.binary_cross_entropy_with_logits(
        patch_logits, box_fractions.nan_to_num(), reduction="none", pos_weight=patch_logits.new_full((), BOX_WEIGHT)
    )
    return (losses.mean((1, 2, 3)) * is_annotated).sum() / is_annotated.sum().clamp(min=1)


def compute_masked_loss(loss: nn.Module, logits: Tensor, targets: Tensor) -> Tensor:
    """Sum `loss` over the findings of the N×K `logits`, each on the images whose entry in `targets` is not NaN."""
    is_known = ~targets.isnan()
    if type(loss) in (CrossEntropy, Focal):  # a CUDA graph cannot capture the indexing below
        assert isinstance(loss, CrossEntropy)
        losses = loss.compute_losses(logits, targets.nan_to_num()) * is_known
        return (losses.sum(0) / is_known.sum(0).clamp(min=1)).sum()
    columns = zip(logits.T, targets.T, is_known.T, strict=True)
    terms = [loss(column[known], labels[known]) for column, labels, known in columns if known.any()]
    return sum(terms, logits.sum() * 0)
