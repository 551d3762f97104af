"""The model metadata that is known before training: its data, its preprocessing and its training fingerprints."""

import numpy as np
import torch

from pneumo.checkpoints.checkpoint import Checkpoint
from pneumo.checkpoints.metadata import FindingMetadata, ModelMetadata, OodDetector
from pneumo.config.problem import ProblemType
from pneumo.config.schema import Config
from pneumo.data.class_mapping import check_same_classes
from pneumo.data.fingerprints import compute_training_fingerprints
from pneumo.data.masks import BoxMasks
from pneumo.data.samples import Samples, hash_rows
from pneumo.data.splits import SPLITS
from pneumo.inference.classifiers import Classifier
from pneumo.inference.predictor import Predictor
from pneumo.metrics.segmentation import compute_constant_mask, compute_mean_box_mask
from pneumo.training.ood_detector import fit_thumbnail_detector, split_for_ood_detector
from pneumo.utils.errors import PneumoError
from pneumo.utils.threads import iter_batches

KERMANY_FILE_NAME = r"(?:^|/)(?:person\d+_(?:bacteria|virus)|BACTERIA-\d|VIRUS-\d)"


def build_metadata(
    config: Config,
    samples: Samples,
    environment: str,
    init_model: Predictor | None,
    reference: Checkpoint | None,
    ood_detector: OodDetector | None = None,
) -> ModelMetadata:
    """Build the metadata of a model that is about to be trained on `samples`.

    Args:
        config: The run's config.
        samples: The split data.
        environment: Versions and hardware, as text.
        init_model: The model of `init=`.
        reference: A checkpoint of the run that is resumed or repeated. The data must not have changed since.
        ood_detector: One that is already fitted to `samples`.
    """
    check_same_data(samples, reference)
    is_classifier = config.model.task in ("classify", "classical")
    if is_classifier and samples.problem_type is ProblemType.MULTICLASS and config.threshold != "sensitivity":
        raise PneumoError(f"threshold={config.threshold} requires a negative class, and no class is named like one")
    if (
        config.recalibrates
        and isinstance(init_model, Classifier)
        and not (samples.findings or init_model.metadata.findings)
    ):
        check_same_classes(samples, init_model.classes, init_model.metadata.problem_type)

    if reference is None:
        fingerprints = [compute_training_fingerprints(samples, split) for split in _list_fitted_splits(config)]
        fingerprints += init_model.metadata.training_fingerprints if init_model else []
    else:
        fingerprints = reference.metadata.training_fingerprints
    keeps_synthetic_weights = config.recalibrates and init_model is not None and init_model.metadata.synthetic
    metadata = ModelMetadata(
        config=config,
        preprocessing=samples.preprocessing,
        environment=environment,
        synthetic=config.data.demo is not None or keeps_synthetic_weights,
        trained_on=_describe_training_data(config, samples, init_model),
        classes=samples.classes,
        problem_type=samples.problem_type,
        findings=samples.findings,
        other_findings=dict.fromkeys(samples.findings[1:], FindingMetadata()),
        splits=_hash_splits(samples),
        training_fingerprints=fingerprints,
        ood_detector=ood_detector or fit_thumbnail_detector(config, samples),
    )
    if config.model.task != "segment":
        return metadata
    return metadata.replace(
        threshold=0.5 if isinstance(config.threshold, str) else config.threshold,
        average_target=torch.from_numpy(_compute_average_target(split_for_ood_detector(config, samples))),
    )


def merge_fold_metadata(folds: list[ModelMetadata], samples: Samples, init_model: Predictor | None) -> ModelMetadata:
    """Build the uncalibrated metadata of the folds' ensemble, which has used all of `samples` but the test set."""
    first, config = folds[0], folds[0].config
    inherited = first.training_fingerprints[len(_list_fitted_splits(config)) :]  # of an init model or an autoencoder
    splits = [split for split in ("train", "val") if not samples.rows(split).empty]
    fingerprints = [compute_training_fingerprints(samples, split) for split in splits]
    if config.recalibrates:
        fingerprints = [record.replace(split="val") for record in fingerprints]
    ages = [age for fold in folds for age in fold.ood_detector.ages or ()]
    views = {view for fold in folds for view in fold.ood_detector.views}
    return first.replace(
        trained_on=_describe_training_data(config, samples, init_model),
        splits=_hash_splits(samples),
        training_fingerprints=[*fingerprints, *inherited],
        ood_detector=first.ood_detector.replace(ages=(min(ages), max(ages)) if ages else None, views=sorted(views)),
    )


def check_same_data(samples: Samples, reference: Checkpoint | None) -> None:
    """Raise if the splits of `samples` differ from those on which `reference` was trained."""
    if reference is not None and reference.metadata.splits != _hash_splits(samples):
        raise PneumoError("the data has changed since this run began: restore it, or start a new run")


def _list_fitted_splits(config: Config) -> list[str]:
    return ["val"] if config.recalibrates else ["train", "val"]


def _hash_splits(samples: Samples) -> dict[str, str]:
    return {split: hash_rows(samples.rows(split)) for split in SPLITS}


def _describe_training_data(config: Config, samples: Samples, init_model: Predictor | None) -> str:
    # A recalibrated cross-validation of release 0.4.0 has only "train" rows.
    split = "val" if config.recalibrates and not samples.rows("val").empty else "train"
    parts = []
    for site, rows in samples.rows(split).groupby("site"):
        population = ""
        if rows.age.notna().mean() >= 0.5:
            population = f", mostly of ages {rows.age.quantile(0.05):.0f} to {rows.age.quantile(0.95):.0f}"
        elif rows.path.str.contains(KERMANY_FILE_NAME).mean() > 0.25:
            population = ", Kermany's children aged one to five in Guangzhou"
        parts.append(f"{len(rows):,} images of {site if len(samples.sites) > 1 else samples.name}{population}")
    if init_model is None:
        return "; ".join(parts)
    action = "recalibrated" if config.recalibrates else "trained"
    return f"{init_model.metadata.trained_on}, then {action} on {'; '.join(parts)}"


def _compute_average_target(samples: Samples) -> np.ndarray:
    """Compute a U-Net's baseline: the mean box, or the most frequently covered pixels, of the training set."""
    rows = samples.rows("train").index.to_numpy()
    if isinstance(samples.masks, BoxMasks) and (boxes := [box for row in rows for box in samples.masks.corners[row]]):
        return compute_mean_box_mask(np.array(boxes), samples.masks.image_size)
    total, nonempty_count = np.zeros(samples.pixels.shape[1:]), 0
    for batch in iter_batches(rows, 32):
        masks = samples.masks[batch]
        total += masks.sum(0)
        nonempty_count += int(masks.any((1, 2)).sum())
    if not nonempty_count:
        raise PneumoError("every mask of the training set is empty")
    return compute_constant_mask(total / nonempty_count, float(total.mean() / nonempty_count))
