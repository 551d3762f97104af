"""The robustness test. Each perturbed image passes through the whole pipeline, from decoding to OOD detection."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from pneumo.data.cache import iter_perturbed_images
from pneumo.data.io.decode import DecodedImage
from pneumo.data.samplers import subsample_stratified
from pneumo.evaluation.classification import compute_point_metrics
from pneumo.evaluation.predictions import Predictions
from pneumo.evaluation.schema import PointMetrics
from pneumo.inference.outputs import ModelOutputs
from pneumo.inference.predictor import Predictor
from pneumo.metrics.classification import compute_stratified_auroc
from pneumo.transforms.perturbations import PERTURBATIONS, Perturbation
from pneumo.utils.log import iter_with_progress

# Images per perturbation, so that the cost does not grow with the data set.
IMAGES_PER_PERTURBATION, IMAGES_PER_OOD_PERTURBATION = 120, 24
# The perturbations rotate over up to this many disjoint subsets, because distinct images are more informative.
MAX_SUBSETS = 4
# A class with fewer images per subset is included in every subset.
MIN_CLASS_SIZE_PER_SUBSET = 10


def score_perturbations(
    model: Predictor, rows: pd.DataFrame, perturbations: Mapping[str, Perturbation], fold_count: int = 1
) -> Iterator[tuple[str, pd.DataFrame, np.ndarray]]:
    """Score a subsample of `rows` under each perturbation.

    Args:
        model: The model to test.
        rows: Rows of the sample table.
        perturbations: A subset of PERTURBATIONS.
        fold_count: The number of folds that divide the subsample's size among them.

    Yields:
        The perturbation's name, its rows with the OOD reason as `unfamiliar`, and their raw scores.
    """
    subsamples = _subsample_per_perturbation(rows, perturbations, fold_count)
    files = {name: subsample.file for name, subsample in subsamples.items()}
    perturbed = zip(subsamples.items(), iter_perturbed_images(files, model.metadata.preprocessing), strict=True)
    for (name, subsample), images in iter_with_progress(perturbed, "Testing robustness", len(subsamples)):
        outputs = score_images(model, images)
        attributes = subsample.assign(
            no_lungs=[image.no_lungs for image in images], incomplete_lungs=[image.incomplete_lungs for image in images]
        )
        reasons = model.detect_ood(outputs, attributes, verify=False)  # reports count the flags, and show no reason
        yield name, subsample.assign(unfamiliar=reasons), outputs.scores


def score_images(model: Predictor, images: list[DecodedImage]) -> ModelOutputs:
    return model.score_pixels(np.stack([image.pixels for image in images]), np.arange(len(images)), fast=True)


def pool_label_preserving(perturbed: Mapping[str, Predictions]) -> Predictions:
    """Concatenate the label-preserving perturbations, with the name of each in the column `change`."""
    names = [name for name in perturbed if PERTURBATIONS[name].is_label_preserving]
    return Predictions.concatenate([perturbed[name].assign(change=name) for name in names])


def compute_robust_auroc(perturbed: Mapping[str, Predictions]) -> float:
    """Compute `hard_auroc`. Pooling the perturbations penalizes scores that shift with framing or intensity."""
    pooled = pool_label_preserving(perturbed)
    return compute_stratified_auroc(pooled.sites, pooled.labels, pooled.probabilities, pooled.rows.index.to_numpy())


def compute_perturbation_metrics(clean: Predictions, perturbed: Mapping[str, Predictions]) -> dict[str, PointMetrics]:
    """Compare each perturbation with the same images in `clean`. "unchanged" covers all images that were perturbed."""

    def select_clean(*tables: Predictions) -> Predictions:
        return clean.select(clean.rows.index.isin(np.concatenate([table.rows.index for table in tables])))

    def compute_with_counts(table: Predictions) -> PointMetrics:
        return compute_point_metrics(table).replace(n=len(table), withheld=int(table.abstained.sum()))

    metrics = {"unchanged": compute_with_counts(select_clean(*perturbed.values()))}
    for name, table in perturbed.items():
        reference = select_clean(table)
        is_changed = table.rows.predicted.to_numpy() != clean.rows.predicted.loc[table.rows.index].to_numpy()
        metrics[name] = compute_with_counts(table).replace(
            unchanged=compute_point_metrics(reference),
            more_errors=(_count_errors(table) - _count_errors(reference)).tolist(),
            changed_calls=int((is_changed & ~table.abstained).sum()),
        )
    return metrics


def count_flagged(perturbed: Mapping[str, pd.DataFrame]) -> dict[str, tuple[int, int]]:
    """Count the flagged images and all images of each out-of-distribution perturbation."""
    return {
        name: (int((rows.unfamiliar != "").sum()), len(rows))
        for name, rows in perturbed.items()
        if not PERTURBATIONS[name].is_label_preserving
    }


def _subsample_per_perturbation(
    rows: pd.DataFrame, perturbations: Mapping[str, Perturbation], fold_count: int
) -> dict[str, pd.DataFrame]:
    subset_size = math.ceil(IMAGES_PER_PERTURBATION / fold_count)
    rows = subsample_stratified(rows, subset_size * MAX_SUBSETS)
    subset_count = math.ceil(len(rows) / subset_size)
    subset_indices = np.arange(len(rows)) % subset_count
    class_sizes = rows.groupby(["site", "target"]).target.transform("size")
    is_rare = class_sizes < math.ceil(MIN_CLASS_SIZE_PER_SUBSET / fold_count) * subset_count
    subsamples = {}
    for index, (name, perturbation) in enumerate(perturbations.items()):
        subsample = rows[(subset_indices == index % subset_count) | is_rare]
        if perturbation.group == "ood":
            subsample = subsample_stratified(subsample, IMAGES_PER_OOD_PERTURBATION // fold_count)
        subsamples[name] = subsample
    return subsamples


def _count_errors(predictions: Predictions) -> np.ndarray:
    labels = predictions.labels
    return np.bincount(labels[predictions.predicted_labels != labels], minlength=max(labels.max() + 1, 2))
