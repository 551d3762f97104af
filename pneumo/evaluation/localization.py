"""Tests of where a classifier's signal lies: lung masking, and the pointing game on bounding boxes."""

from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F

from pneumo.data.io.pipeline import predict_lung_masks
from pneumo.data.samplers import subsample_stratified
from pneumo.data.samples import Samples
from pneumo.evaluation.classification import compute_point_metrics
from pneumo.evaluation.predictions import Predictions
from pneumo.evaluation.schema import LocalizationMetrics
from pneumo.inference.classifiers import Classifier
from pneumo.inference.inputs import to_images
from pneumo.inference.pixelwise import Segmenter
from pneumo.metrics.intervals import estimate_proportion
from pneumo.utils.log import iter_with_progress
from pneumo.utils.threads import iter_batches

MAX_MASKED_IMAGES, MAX_BOX_IMAGES = 160, 400


def predict_with_lungs_masked(
    model: Classifier, samples: Samples, rows: pd.DataFrame, lung_model: Segmenter | None, fold_count: int = 1
) -> Predictions | None:
    """Predict on a subsample of `rows` with the lungs filled with gray.

    Args:
        model: The classifier to test.
        samples: The pixels of `rows`.
        rows: Rows of the sample table.
        lung_model: A U-Net that replaces the shipped lung segmenter.
        fold_count: The number of folds that divide the subsample's size among them.

    Returns:
        The predictions for the images in which lungs are detected, or None if those are not the majority. The columns
        `lung_area` and `lung_heat` are the fractions of the input and of the heatmap that lie inside the lungs.
    """
    segment: Callable[[np.ndarray], np.ndarray] = lung_model.predict_masks if lung_model else predict_lung_masks
    rows = subsample_stratified(rows, MAX_MASKED_IMAGES // fold_count)
    scores, areas, heat_fractions = [], [], []
    for batch in iter_with_progress(iter_batches(rows.index.to_numpy(), 32), "Masking lungs", len(rows), len):
        pixels = samples.pixels[batch]
        masks = segment(pixels)
        areas.append(masks.mean((1, 2)))
        scores.append(model.compute_scores(to_images(pixels).masked_fill(_dilate(masks), 0.5), fast=True))
        if model.has_patch_heatmaps:  # which do not depend on the prediction
            heatmaps = model.compute_positive_heatmaps(pixels)
        else:
            heatmaps = model.compute_heatmaps(pixels, model.compute_scores(to_images(pixels), fast=True))
        totals = heatmaps.sum((1, 2))
        heat_fractions.append((heatmaps * masks).sum((1, 2)) / np.where(totals > 0, totals, np.nan))
    rows = rows.assign(lung_area=np.concatenate(areas), lung_heat=np.concatenate(heat_fractions))
    predictions = Predictions.from_scores(model, rows, np.concatenate(scores)).select(rows.lung_area > 0)
    return predictions if len(predictions) > len(rows) / 2 else None


def find_box_hits(model: Classifier, samples: Samples, rows: pd.DataFrame) -> pd.DataFrame | None:
    """Return the positive `rows` that have a box, or None if there are none or `model` has no heatmaps.

    The column `hit` tells whether the heatmap's peak is in a box, and `constant_hit` whether the pixel that most of
    these boxes cover is.
    """
    if not (model.has_heatmaps and model.metadata.problem_type.has_negative_class) or samples.boxes is None:
        return None
    rows = rows[(rows.target > 0) & (rows.boxes.map(len) > 0)]
    if rows.empty:
        return None
    rows = subsample_stratified(rows, MAX_BOX_IMAGES)
    boxes = samples.boxes[rows.index.to_numpy()].reshape(len(rows), -1) > 0
    peaks = []
    for batch in iter_batches(rows.index.to_numpy(), 32):
        peaks += model.compute_positive_heatmaps(samples.pixels[batch]).reshape(len(batch), -1).argmax(1).tolist()
    return rows.assign(hit=boxes[np.arange(len(rows)), peaks], constant_hit=boxes[:, boxes.sum(0).argmax()])


def compute_lung_metrics(lungs_masked: Predictions, unmasked: Predictions) -> LocalizationMetrics:
    """Compare `lungs_masked` with the same images in `unmasked`."""
    rows = lungs_masked.rows
    metrics = LocalizationMetrics(
        n=len(rows),
        area_share=rows.lung_area.mean(),
        auroc_hidden=compute_point_metrics(lungs_masked).auroc,
        auroc_unmasked=compute_point_metrics(unmasked.select(unmasked.rows.index.isin(rows.index))).auroc,
    )
    return metrics.replace(heatmap_share=float(rows.lung_heat.mean())) if rows.lung_heat.notna().any() else metrics


def compute_box_metrics(box_hits: pd.DataFrame) -> LocalizationMetrics:
    groups = box_hits.group.to_numpy()
    return LocalizationMetrics(
        n=len(box_hits),
        peak_in_box=estimate_proportion(box_hits.hit.to_numpy(), groups),
        commonest_place=estimate_proportion(box_hits.constant_hit.to_numpy(), groups),
    )


def _dilate(masks: np.ndarray) -> torch.Tensor:
    """Dilate by four pixels, so that the border of the lungs is masked too."""
    horizontal = F.max_pool2d(torch.from_numpy(masks)[:, None].float(), (1, 9), 1, (0, 4))
    return F.max_pool2d(horizontal, (9, 1), 1, (4, 0)) > 0
