"""The LightningModule for segmentation."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pneumo.modules.base import BaseModule
from pneumo.modules.losses import DiceAndCrossEntropy


class Segment(BaseModule):
    """Trains a network to segment lungs or opacities. It logs loss and Dice for each epoch.

    Args:
        model: Takes N×1×size×size images in [0, 1], and returns a logit for each pixel, in the same shape.
        loss: Maps (logits, masks) to a scalar. The default adds Dice and cross-entropy.
        **optim: Settings of `optim`, such as `lr=1e-3`.

    Example:
        >>> network = nn.Sequential(nn.Conv2d(1, 8, 5, padding=2), nn.ReLU(), nn.Conv2d(8, 1, 1))
        >>> Trainer(max_epochs=5).fit(Segment(network), XrayDataModule("lungs.csv", size=64))
    """

    default_loss = DiceAndCrossEntropy
    metric_names = ("loss", "dice")
    needs_masks = True

    def step(self, batch: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        images, targets = batch[:2]
        logits = self(images).float()
        predicted, target = logits > 0, targets > 0.5
        areas = [mask.sum((1, 2, 3)) for mask in (predicted & target, predicted, target)]
        return self.loss(logits, targets), torch.stack(areas, 1)

    def predict_step(self, batch: Sequence[Tensor]) -> Tensor:
        """Return the probability of each pixel in `batch`."""
        return self(batch[0]).float().sigmoid()

    def compute_epoch_metrics(self, stage: str, outputs: Tensor) -> dict[str, float]:
        intersection, predicted, target = outputs.T
        dice = 2 * intersection / (predicted + target)
        return {"dice": float(dice[target > 0].mean().nan_to_num())}
