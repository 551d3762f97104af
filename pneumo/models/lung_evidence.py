"""A classifier that pools patch logits inside the lungs, so that its heatmap shows what determines its score."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pneumo.models.layers import as_grid
from pneumo.models.pretrained import TimmNetwork
from pneumo.transforms.lung_crop import load_lung_segmenter, read_packaged_weights
from pneumo.utils.errors import PneumoError

# Near 0, an image's logit is the mean of its patch logits, and far above 1 it is their maximum.
SHARPNESS = 0.5
# The weight of a patch outside the lungs, so that an image without detected lungs still has a score.
OUTSIDE_WEIGHT = 0.02


class PatchLogits(NamedTuple):
    """The patch logits of a batch, and the lung probabilities that weight them."""

    cells: Tensor  # N×outputs×h×w: one logit per patch (grid cell)
    lungs: Tensor  # N×1×32×32: the probability of lung

    def pool_logits(self) -> Tensor:
        """Pool to N×outputs image logits: a log-sum-exp over the patches, weighted by their lung fraction."""
        weights = F.interpolate(self.lungs, self.cells.shape[2:], mode="bilinear", antialias=True) + OUTSIDE_WEIGHT
        weights = weights / weights.sum((2, 3), keepdim=True)
        return (self.cells * SHARPNESS + weights.log()).flatten(2).logsumexp(2) / SHARPNESS

    def compute_disease_logits(self) -> Tensor:
        """Return the N×1×h×w patch logits of "not the first class"."""
        if self.cells.shape[1] == 1:
            return self.cells
        return self.cells[:, 1:].logsumexp(1, keepdim=True) - self.cells[:, :1]

    def compute_heatmaps(self, cells: Tensor, size: int) -> Tensor:
        """Return each pixel's contribution to the pooled `cells`, as N×1×`size`×`size` with a maximum of 1."""
        upsampled = F.interpolate(cells, (size, size), mode="bicubic")
        lung_weights = F.interpolate(self.lungs, (size, size), mode="bilinear") + OUTSIDE_WEIGHT
        contributions = ((upsampled - upsampled.amax((2, 3), keepdim=True)) * SHARPNESS).exp() * lung_weights
        return contributions / contributions.amax((2, 3), keepdim=True)

    def average_with_flipped(self, flipped: "PatchLogits") -> "PatchLogits":
        """Average with `flipped`, the patch logits of the horizontally flipped images."""
        return PatchLogits((self.cells + flipped.cells.flip(-1)) / 2, (self.lungs + flipped.lungs.flip(-1)) / 2)


class EvidenceNetwork(TimmNetwork):
    """A timm network whose head classifies each patch. conf/model/timm.yaml documents the arguments."""

    def _add_layers(self, name: str) -> None:
        head = self.backbone.get_classifier()
        if not isinstance(head, nn.Linear) or head.in_features != self.backbone.num_features:
            raise PneumoError(f"the last layer of {name} cannot classify single patches: use it with model=timm")
        self.finder = load_lung_segmenter(read_packaged_weights())  # a checkpoint overwrites these weights

    def compute_patch_logits(self, images: Tensor) -> PatchLogits:
        """Return the patch logits and lung probabilities of the N×1×size×size `images`."""
        with torch.no_grad():
            lungs = self.finder(images).sigmoid()
        features = as_grid(self.backbone.forward_features(self.normalize_input(images)))
        if features is None:
            raise PneumoError("this network's features are not a spatial grid: use it with model=timm")
        with torch.autocast(images.device.type, enabled=False):
            cells = self.backbone.get_classifier()(features.float().permute(0, 2, 3, 1))
        return PatchLogits(cells.permute(0, 3, 1, 2), lungs)

    def forward(self, images: Tensor) -> Tensor:
        return self.compute_patch_logits(images).pool_logits()
