"""The internal test metrics that a checkpoint stores, and their selection for comparison with an external cohort."""

from typing import Any

import numpy as np
import pandas as pd

from pneumo.checkpoints.metadata import InternalMetrics, ModelMetadata
from pneumo.data.samplers import subsample_evenly
from pneumo.evaluation.predictions import Predictions
from pneumo.evaluation.run_predictions import ClassifierPredictions, RunPredictions
from pneumo.evaluation.schema import RunMetrics, SplitMetrics
from pneumo.inference.loading import get_internal_metrics
from pneumo.inference.predictor import Predictor

# Per class. This gives sensitivity and specificity at any threshold to 0.1 percentage points.
MAX_STORED_PROBABILITIES = 1000
# A site is comparable to a cohort if its age range contains more than this fraction of the cohort's ages.
MIN_AGE_OVERLAP = 0.5


def attach_internal_metrics(
    metadata: ModelMetadata, metrics: RunMetrics[Any], predictions: RunPredictions
) -> ModelMetadata:
    """Return `metadata` with the `metrics` of the final split of `predictions`, for each finding and each site.

    A finding that has no label in the final split gets the metrics of the last split where it has one.
    """
    if not isinstance(predictions, ClassifierPredictions):
        return metadata.replace(internal_metrics=_extract_split(metrics.final_split, metrics.final, None))
    metadata = metadata.replace(internal_metrics=_extract_split(metrics.final_split, metrics.final, predictions.final))
    for finding, tables in predictions.findings.items():
        split, table = list(tables.items())[-1]
        internal_metrics = _extract_split(split, metrics.splits[split].findings[finding], table)
        metadata = metadata.replace_finding(finding, internal_metrics=internal_metrics)
    return metadata


def select_comparable_metrics(model: Predictor, ages: pd.Series) -> InternalMetrics | None:
    """Return the internal metrics with which to compare an external cohort, at the threshold in use.

    Args:
        model: A U-Net, or a classifier that is not multi-label.
        ages: The age of each image of the cohort, or NaN.

    Returns:
        The metrics of the one site whose age range matches `ages`. Otherwise those of the whole split, whose `sites`
        are those that match, or all if none does.
    """
    pooled = get_internal_metrics(model)
    if pooled is None:
        return None
    sites = [get_internal_metrics(model.replace_metadata(internal_metrics=site)) or site for site in pooled.sites]
    matches = [site for site in sites if site.ages and ages.dropna().between(*site.ages).mean() > MIN_AGE_OVERLAP]
    return matches[0] if len(matches) == 1 else pooled.replace(sites=matches or sites)


def _extract_split(split: str, metrics: SplitMetrics, predictions: Predictions | None) -> InternalMetrics:
    tables = {} if predictions is None else predictions.group_by_site()
    sites = [
        _extract_population(split, site_metrics, tables.get(site)).replace(site=site)
        for site, site_metrics in getattr(metrics, "sites", {}).items()
    ]
    return sites[0] if len(sites) == 1 else _extract_population(split, metrics, predictions).replace(sites=sites)


def _extract_population(split: str, metrics: SplitMetrics, predictions: Predictions | None) -> InternalMetrics:
    values: dict[str, Any] = {key: metrics.get_value(key) for key in InternalMetrics.KEYS if metrics.has(key)}
    if predictions is not None and predictions.rows.age.notna().mean() > 0.5:
        values["ages"] = tuple(predictions.rows.age.quantile([0.025, 0.975]).tolist())
    if predictions is not None and predictions.is_thresholded:
        for label, key in enumerate(("negative_probabilities", "positive_probabilities")):
            probabilities = np.sort(predictions.probabilities[predictions.labels == label])
            values[key] = subsample_evenly(probabilities, MAX_STORED_PROBABILITIES).tolist()
    return InternalMetrics(split=split, n=metrics.n, **values)
