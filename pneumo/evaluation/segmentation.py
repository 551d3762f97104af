"""Predictions and metrics of a U-Net, beside those of a constant mask."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from pneumo.data.samples import Samples, hash_rows
from pneumo.evaluation.robustness import count_flagged, score_perturbations
from pneumo.evaluation.run_predictions import Example, RunInfo, SegmenterPredictions
from pneumo.evaluation.schema import RunMetrics, SegmentationMetrics
from pneumo.inference.heatmaps import draw_contours
from pneumo.inference.pixelwise import Segmenter
from pneumo.metrics.estimates import Estimate
from pneumo.metrics.intervals import compute_mean_interval
from pneumo.metrics.segmentation import compute_overlaps
from pneumo.transforms.perturbations import PERTURBATIONS
from pneumo.utils.errors import PneumoError
from pneumo.utils.threads import iter_batches


def predict_masks(
    model: Segmenter, samples: Samples, splits: dict[str, pd.DataFrame], info: RunInfo, draw_examples: bool
) -> SegmenterPredictions:
    """Segment the rows of `splits`, and measure each mask's overlap with its target."""
    assert model.metadata.average_target is not None
    constant_mask = model.metadata.average_target.numpy()
    tables = {split: _add_overlaps(samples, rows, model.predict_masks) for split, rows in splits.items()}
    final = list(tables.values())[-1]
    for split, rows in tables.items():
        if not rows.true_area.any():
            raise PneumoError(f"every mask of the {split} set is empty, so Dice is not defined")
    perturbations = {name: value for name, value in PERTURBATIONS.items() if value.group == "ood"}
    return SegmenterPredictions(
        info=info,
        splits=tables,
        baseline={split: _add_overlaps(samples, rows, lambda pixels: constant_mask) for split, rows in splits.items()},
        perturbed={name: rows for name, rows, _ in score_perturbations(model, final, perturbations)},
        threshold=model.threshold,
        min_area=model.metadata.min_area,
        examples={"overlays": _draw_overlays(model, samples, final)} if draw_examples else {},
    )


def compute_segmenter_metrics(predictions: SegmenterPredictions) -> RunMetrics[SegmentationMetrics]:
    splits = {}
    for split, rows in predictions.splits.items():
        splits[split] = compute_overlap_metrics(rows).replace(
            images=hash_rows(rows),
            unfamiliar=int((rows.unfamiliar != "").sum()),
            constant_guess=compute_overlap_metrics(predictions.baseline[split]),
        )
        if predictions.info.is_multisite:
            sites = {site: compute_overlap_metrics(members) for site, members in rows.groupby("site")}
            splits[split] = splits[split].replace(sites=sites)
    return RunMetrics[SegmentationMetrics](
        threshold=predictions.threshold, least_area=predictions.min_area, foreign=count_flagged(predictions.perturbed)
    ).replace(**splits)


def compute_overlap_metrics(rows: pd.DataFrame) -> SegmentationMetrics:
    """Average the columns of `compute_overlaps`, with 95% CIs by `group`."""
    with_target, without_target = rows[rows.true_area > 0], rows[rows.true_area == 0]

    def estimate_mean(values: np.ndarray) -> Estimate:
        if not len(values):
            return Estimate()
        return Estimate(float(values.mean()), *compute_mean_interval(values, with_target.group.to_numpy()))

    return SegmentationMetrics(
        n=len(rows),
        dice=estimate_mean(with_target.dice.to_numpy()),
        iou=estimate_mean(with_target.iou.to_numpy()),
        empty_targets=len(without_target),
        false_alarms=int((without_target.area > 0).sum()),
    )


def _add_overlaps(samples: Samples, rows: pd.DataFrame, segment: Callable[[np.ndarray], np.ndarray]) -> pd.DataFrame:
    parts = []
    for batch in iter_batches(rows.index.to_numpy(), 32):
        targets = samples.masks[batch] > 0
        parts.append(compute_overlaps(np.broadcast_to(segment(samples.pixels[batch]), targets.shape), targets))
    return rows.assign(**pd.concat(parts).set_axis(rows.index))


def _draw_overlays(model: Segmenter, samples: Samples, rows: pd.DataFrame) -> list[Example]:
    ranked = rows.dropna(subset="dice").sort_values("dice", ascending=False)
    last = len(ranked) - 1
    ranks = {last // 2: "median", 0: "best", max(last - 1, 0): "second worst", last: "worst"}
    examples = []
    for rank, name in sorted(ranks.items()):
        selected = ranked.iloc[[rank]].assign(rank_name=name)
        pixels, targets = samples.pixels[selected.index.to_numpy()], samples.masks[selected.index.to_numpy()]
        examples.append(
            Example(draw_contours(pixels[0], model.predict_masks(pixels)[0], targets[0] > 0), selected.iloc[0])
        )
    return examples
