"""Post-process a classifier's raw scores: scores → calibrated probabilities → threshold → prediction."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.special import expit, logit
from torch import Tensor

from pneumo.checkpoints.metadata import ModelMetadata
from pneumo.models.lung_evidence import PatchLogits
from pneumo.utils.errors import PneumoError


@dataclass(frozen=True)
class Postprocessor:
    """Everything in inference that depends on the problem type. ONNX export traces the methods that return tensors.

    A multi-label model is a binary model for its first finding. `select_finding` gives that of any finding.

    Args:
        metadata: The model's problem type, classes, calibration and threshold.
    """

    metadata: ModelMetadata

    @property
    def has_threshold(self) -> bool:
        """Whether a threshold separates class 0 from the others. Otherwise the most probable class is predicted."""
        return self.metadata.problem_type.has_negative_class

    @property
    def is_multiclass(self) -> bool:
        """Whether the outputs include a probability for each class."""
        return len(self.metadata.classes) > 2

    def select_finding(self, name: str) -> "Postprocessor":
        """Return the binary postprocessor for the N×1 scores of the finding `name`."""
        return Postprocessor(self.metadata.select_finding(name))

    def compute_probabilities(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Calibrate N×outputs `scores`.

        Returns:
            The probability of "not negative" (NaN without a negative class), and N×classes probabilities.
        """
        calibration = self.metadata.calibration
        if len(self.metadata.classes) == 2:
            positive = (scores[:, :1] * calibration.slope + calibration.intercept).sigmoid()
            return positive[:, 0], torch.cat([1 - positive, positive], 1)
        disease_scores = scores[:, 1:] if self.has_threshold else scores
        shifts = scores.new_tensor(calibration.class_shifts or 0.0)
        disease_probabilities = (disease_scores * calibration.class_scale + shifts).softmax(1)
        if not self.has_threshold:
            return disease_probabilities[:, 0] * torch.nan, disease_probabilities
        positive_logits = disease_scores.logsumexp(1, keepdim=True) - scores[:, :1]
        positive = (positive_logits * calibration.slope + calibration.intercept).sigmoid()
        return positive[:, 0], torch.cat([1 - positive, positive * disease_probabilities], 1)

    def classify_scores(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the two results of `compute_probabilities` for `scores` in float64, and the predicted class index."""
        positive, by_class = (part.numpy() for part in self.compute_probabilities(torch.from_numpy(scores).double()))
        if not self.has_threshold:
            return positive, by_class, by_class.argmax(1)
        return positive, by_class, np.where(positive >= self.metadata.threshold, 1 + by_class[:, 1:].argmax(1), 0)

    def build_columns(self, scores: np.ndarray) -> dict[str, Any]:
        """Return a classifier's columns of `pneumo predict` for `scores`."""
        classes = self.metadata.classes
        positive, by_class, predicted = self.classify_scores(scores)
        columns = {"probability": positive, "prediction": np.array(classes, object)[predicted]}
        if self.is_multiclass:
            columns |= {f"probability_{name}": by_class[:, index] for index, name in enumerate(classes)}
        if self.has_threshold:
            columns["threshold"] = np.full(len(scores), self.metadata.threshold)
        for index, name in enumerate(self.metadata.findings):
            finding_columns = self.select_finding(name).build_columns(scores[:, [index]])
            columns |= {f"{key}_{name}": finding_columns[key] for key in ("probability", "prediction")}
        return columns

    def compute_patch_heatmaps(self, patch_logits: PatchLogits, size: int) -> Tensor:
        """Return N×1×`size`×`size` heatmaps of `patch_logits` for "not negative", or else for the predicted class."""
        if self.metadata.findings:
            return patch_logits.compute_heatmaps(patch_logits.cells[:, :1], size)
        if self.has_threshold:
            return patch_logits.compute_heatmaps(patch_logits.compute_disease_logits(), size)
        predicted = self.compute_probabilities(patch_logits.pool_logits())[1].argmax(1)
        one_hot = torch.arange(len(self.metadata.classes), device=predicted.device) == predicted[:, None]
        return patch_logits.compute_heatmaps(
            (patch_logits.cells * one_hot[:, :, None, None]).sum(1, keepdim=True), size
        )

    def choose_heatmap_style(self, scores: np.ndarray, is_patch_heatmap: bool) -> tuple[bool, float]:
        """Return whether the heatmap of one image with these `scores` gets the positive color, and its opacity.

        With `is_patch_heatmap`, the opacity is the probability, because a negative image has a peak too. It is
        taken at a prevalence of 0.5, so that the assumed prevalence does not change it.
        """
        if not self.has_threshold:
            return True, 1.0
        positive, _, predicted = self.classify_scores(scores[None])
        if not is_patch_heatmap:
            return predicted[0] > 0, 1.0
        prior_logit = logit(self.metadata.calibration.prevalence or 0.5)
        return True, torch.tensor(positive[0]).logit().sub(prior_logit).sigmoid().item()

    def compute_overrides(self, threshold: float | None, prevalence: float | None) -> dict[str, Any]:
        """Return the metadata fields that apply a user's `threshold` and `prevalence`. None keeps the stored value.

        A prevalence shifts the probabilities and the stored threshold equally, so the predictions do not change.
        """
        for name, value in {"threshold": threshold, "prevalence": prevalence}.items():
            if value is not None and not 0 < value < 1:
                raise PneumoError(f"{name} must be between 0 and 1, got {value}")
            if value is not None and not self.has_threshold:
                classes = ", ".join(self.metadata.classes)
                raise PneumoError(f"{name} requires a model with a negative class, got the classes {classes}")
        calibration, default_threshold = self.metadata.calibration, self.metadata.threshold
        if prevalence is not None:
            if calibration.prevalence is None and not self.metadata.config.calibrate:
                raise PneumoError("prevalence requires a calibrated model, and this one has calibrate=false")
            if calibration.prevalence is None:
                raise PneumoError("this checkpoint does not store the prevalence it assumes: pass its run directory")
            shift = logit(prevalence) - logit(calibration.prevalence)
            calibration = calibration.replace(intercept=calibration.intercept + shift, prevalence=prevalence)
            default_threshold = float(expit(logit(min(default_threshold, 1 - 1e-16)) + shift))
        return {"calibration": calibration, "threshold": default_threshold if threshold is None else threshold}
