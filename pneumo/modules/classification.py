"""The LightningModule for classification."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from scipy.special import softmax
from torch import Tensor

from pneumo.data.datamodule import XrayDataModule
from pneumo.data.samplers import assign_strata, mask_views
from pneumo.metrics.calibration import compute_balanced_weights, compute_positive_logit
from pneumo.metrics.classification import compute_f1, compute_stratified_auroc
from pneumo.models.factory import Model
from pneumo.modules.base import BaseModule
from pneumo.modules.losses import CrossEntropy, compute_masked_loss, compute_patch_loss

# How often the class-balanced loss repeats an image, on average.
MEAN_REPEATS = 8
# The row label of an image from a custom DataLoader.
NO_ROW = -1


class Classify(BaseModule):
    """Trains a classifier. It logs loss, accuracy, F1 and AUROC for each epoch.

    Args:
        model: Takes N×1×size×size images in [0, 1]. It returns one logit per image for two classes, and otherwise one
            per class or finding.
        loss: Maps (logits, targets) to a scalar. The default is cross-entropy.
        **optim: Settings of `optim`, such as `lr=1e-3` or `average_weights=False`.

    Example:
        >>> network = nn.Sequential(nn.Flatten(), nn.Linear(64 * 64, 1))
        >>> Trainer(max_epochs=5).fit(Classify(network, lr=1e-3), XrayDataModule("chest_xray", size=64))
    """

    default_loss = CrossEntropy
    metric_names = ("loss", "accuracy", "f1", "auroc")
    is_multilabel = False  # whether the last batch had N×findings targets

    @property
    def needs_boxes(self) -> bool:
        return isinstance(self.model, Model) and self.model.has_patch_logits

    def count_outputs(self, size: int, logit_count: int) -> int:
        return logit_count

    def step(self, batch: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        images, targets = batch[:2]
        self.is_multilabel = targets.ndim == 2
        rows = getattr(batch, "rows", images.new_full((len(images),), NO_ROW))
        boxes = getattr(batch, "boxes", None)
        if boxes is not None and isinstance(self.model, Model):
            patch_logits = self.model.compute_patch_logits(images)
            cells = patch_logits.cells[:, :1] if self.is_multilabel else patch_logits.compute_disease_logits()
            outputs, box_loss = patch_logits.pool_logits(), compute_patch_loss(cells, boxes)
        else:
            outputs, box_loss = self(images).float(), images.new_zeros(())
        # In training, an ensemble returns N×members×logits, and each member has a separate loss.
        logits = outputs if outputs.ndim == 3 else outputs.reshape(len(images), 1, -1)
        loss = self._compute_loss(logits.flatten(0, 1), targets.repeat_interleave(logits.shape[1], 0)) + box_loss
        return loss, torch.cat([rows[:, None], targets.reshape(len(images), -1), logits.mean(1)], 1)

    def predict_step(self, batch: Sequence[Tensor] | Tensor) -> Tensor:
        """Return the uncalibrated probabilities of `batch`: of the positive class, or of each class or finding."""
        images, *others = [batch] if isinstance(batch, Tensor) else batch
        logits = self(images).float().reshape(len(images), -1)
        if others[0].ndim == 2 if others else self.is_multilabel:
            return logits.sigmoid()
        return logits[:, 0].sigmoid() if logits.shape[1] == 1 else logits.softmax(1)

    def split_outputs(self, outputs: Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Split `outputs`, the rows that `step` returns, into labels of the sample table, 2-D targets and logits."""
        target_count = outputs.shape[1] // 2 if self.is_multilabel else 1
        rows, targets, logits = np.split(outputs.numpy(), [1, 1 + target_count], axis=1)
        return rows[:, 0].astype(int), targets, logits

    def compute_epoch_metrics(self, stage: str, outputs: Tensor) -> dict[str, float]:
        """Compute the metrics of the first finding, and the AUROC of each further one."""
        rows, targets, logits = self.split_outputs(outputs)
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if not isinstance(data, XrayDataModule) or NO_ROW in rows:
            table, has_negative_class = pd.DataFrame({"site": "", "view": ""}, rows), True
            findings: tuple[str, ...] = ()
        else:
            table, findings = (
                mask_views(data.samples.table.loc[rows, ["site", "view"]], data.config),
                data.samples.findings,
            )
            has_negative_class = data.samples.problem_type.has_negative_class
        if not self.is_multilabel:
            return self._compute_task_metrics(stage, table.assign(target=targets[:, 0]), logits, has_negative_class)

        def compute_finding_metrics(index: int) -> dict[str, float]:
            is_known = ~np.isnan(targets[:, index])
            known_rows = table.assign(target=targets[:, index])[is_known]
            return self._compute_task_metrics(stage, known_rows, logits[is_known, index, None], True)

        metrics = compute_finding_metrics(0)
        if "loss" in metrics:  # the sampler balances only the first finding
            further = (torch.from_numpy(values[:, 1:]).to(self.device) for values in (logits, targets))
            metrics["loss"] += float(self._compute_loss(*further))
        for index, finding in enumerate(findings[1:] if stage != "train" else (), 1):
            metrics[f"{finding}/auroc"] = compute_finding_metrics(index)["auroc"]
        return metrics

    def _compute_task_metrics(
        self, stage: str, rows: pd.DataFrame, logits: np.ndarray, has_negative_class: bool
    ) -> dict[str, float]:
        """Compute the metrics of a binary or multiclass task. AUROC compares images within a site and view."""
        if rows.empty:
            return dict.fromkeys(self.metric_names[1:], math.nan)
        targets, strata = rows.target.to_numpy(int), assign_strata(rows)
        predicted = logits[:, 0] > 0 if logits.shape[1] == 1 else logits.argmax(1)
        if has_negative_class:
            labels, scores = (targets > 0).astype(int), compute_positive_logit(logits)
        else:
            labels, scores = targets, softmax(logits, axis=1)
        metrics = {
            "accuracy": float((predicted == targets).mean()),
            "f1": compute_f1(targets, predicted, max(logits.shape[1], 2)),
            "auroc": compute_stratified_auroc(strata, labels, scores),
        }
        if rows.site.nunique() > 1:
            for site, indices in rows.groupby("site").indices.items():
                metrics[f"{site}/auroc"] = compute_stratified_auroc(strata[indices], labels[indices], scores[indices])
        if stage != "train" and self.optim.balance_classes:
            metrics["loss"] = self._compute_balanced_loss(logits, targets, compute_balanced_weights(targets, strata))
        return metrics

    def _compute_balanced_loss(self, logits: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> float:
        """Compute the loss with images repeated in proportion to `weights`, which works for any loss function."""
        repeats = np.diff((weights.cumsum() * MEAN_REPEATS).round().astype(int), prepend=0)
        repeated = (torch.from_numpy(values.repeat(repeats, 0)).to(self.device) for values in (logits, targets))
        return float(self._compute_loss(*repeated))

    def _compute_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        if targets.ndim == 2:
            return compute_masked_loss(self.loss, logits, targets.float())
        return self.loss(logits[:, 0], targets.float()) if logits.shape[1] == 1 else self.loss(logits, targets.long())
