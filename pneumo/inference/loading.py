"""Load a run or a checkpoint as the predictor for its task, with the user's threshold and prevalence."""

import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from scipy.special import expit, logit

from pneumo.checkpoints.checkpoint import Checkpoint, load_checkpoint
from pneumo.checkpoints.metadata import InternalMetrics
from pneumo.config.instantiate import check_trusted
from pneumo.config.schema import TaskName
from pneumo.inference.classifiers import Classifier, FoldEnsemble, NetworkClassifier, PipelineClassifier
from pneumo.inference.pixelwise import Reconstructor, Segmenter
from pneumo.inference.predictor import Predictor
from pneumo.inference.reference_outputs import check_reference_outputs
from pneumo.utils.errors import PneumoError
from pneumo.utils.hardware import choose_device

PREDICTOR_CLASSES: dict[TaskName, type[Predictor]] = {
    "classify": NetworkClassifier,
    "classical": PipelineClassifier,
    "segment": Segmenter,
    "reconstruct": Reconstructor,
}


def build_predictor(checkpoint: Checkpoint, device: torch.device) -> Predictor:
    """Return the predictor for the task of `checkpoint`, on `device`."""
    if checkpoint.folds:
        return FoldEnsemble(checkpoint, device)
    return PREDICTOR_CLASSES[checkpoint.metadata.config.model.task](checkpoint, device)


def load_predictor(
    run: Path,
    device: str = "cpu",
    trust: Iterable[str] = (),
    threshold: float | None = None,
    prevalence: float | None = None,
    finding: str | None = None,
) -> Predictor:
    """Load and validate `run`. See `pneumo.load` for the other arguments."""
    checkpoint = load_checkpoint(run)
    check_trusted(checkpoint.metadata.config.model.model_dump(), [trust] if isinstance(trust, str) else list(trust))
    check_reference_outputs(checkpoint, run)
    model = build_predictor(checkpoint, choose_device(device))
    model.default_finding = finding = model.resolve_finding(finding)
    if finding is not None:
        overrides = model.postprocessor.select_finding(finding).compute_overrides(threshold, prevalence)
        return model.replace_metadata(**dict(model.metadata.replace_finding(finding, **overrides)))
    if isinstance(model, Classifier):
        return model.replace_metadata(**model.postprocessor.compute_overrides(threshold, prevalence))
    if threshold is not None or prevalence is not None:
        raise PneumoError(f"threshold and prevalence require a classifier, got model={model.name}")
    return model


def load_lung_predictor(run: Path, device: str = "cpu", trust: Iterable[str] = ()) -> Segmenter:
    """Load `run`, which must be a U-Net, with `device` and `trust` as in `load_predictor`."""
    model = load_predictor(run, device, trust)
    if not isinstance(model, Segmenter):
        raise PneumoError(f"lung segmentation requires a run of model=unet, got model={model.name} in {run}")
    return model


def get_internal_metrics(model: Predictor) -> InternalMetrics | None:
    """Return the internal test metrics of `model` at the threshold in use, which --threshold may have overridden."""
    metrics, stored_metadata = model.metadata.internal_metrics, model.stored_metadata
    threshold = model.threshold
    # --prevalence shifts the probabilities and the threshold equally. The stored probabilities are not shifted.
    shift = model.metadata.calibration.intercept - stored_metadata.calibration.intercept
    if shift and 0 < threshold < 1:
        threshold = float(expit(logit(threshold) - shift))
    if metrics is None or math.isclose(threshold, stored_metadata.threshold):
        return metrics
    metrics = metrics.replace(accuracy=None, sensitivity=None, specificity=None)
    if not (metrics.positive_probabilities and metrics.negative_probabilities):
        return metrics
    return metrics.replace(
        sensitivity=float(np.mean(np.array(metrics.positive_probabilities) >= threshold)),
        specificity=float(np.mean(np.array(metrics.negative_probabilities) < threshold)),
    )
