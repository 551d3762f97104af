"""Pooling the predictions of a cross-validation's folds."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from pneumo.data.samples import Samples
from pneumo.data.splits import OUT_OF_FOLD
from pneumo.evaluation.examples import draw_crops
from pneumo.evaluation.predictions import Predictions
from pneumo.evaluation.run_predictions import ClassifierPredictions, Example, RunInfo
from pneumo.evaluation.schema import ClassificationMetrics
from pneumo.metrics.estimates import Estimate, Metrics

# Each fold's model is trained on the test images of the others, so their errors are correlated and the usual interval
# is too narrow. The factor was chosen by simulating coverage; in theory it is at most the square root of 2.
INTERVAL_INFLATION = 1.3
MAX_SUSPECT_EXAMPLES = 12


def pool_folds(
    folds: Sequence[ClassifierPredictions],
    test: ClassifierPredictions | None,
    samples: Samples,
    info: RunInfo,
    draw_examples: bool,
) -> ClassifierPredictions:
    """Pool the folds' predictions into those of one run.

    Args:
        folds: Each fold's predictions for "val" and "out_of_fold".
        test: The predictions of the folds' ensemble for the test set, if it is evaluated.
        samples: The pixels, for the example images.
        info: The description of the ensemble and the data.
        draw_examples: Whether to draw the images of the report's galleries.
    """
    splits, perturbed = {}, {}
    for split in ("val", OUT_OF_FOLD):
        splits[split] = _pool([fold.splits[split] for fold in folds])
        names = folds[0].perturbed[split]
        perturbed[split] = {name: _pool([fold.perturbed[split][name] for fold in folds]) for name in names}
    finding_outputs = {
        finding: {split: _pool([fold.finding_outputs[finding][split] for fold in folds]) for split in splits}
        | (test.finding_outputs[finding] if test else {})
        for finding in folds[0].finding_outputs
    }
    config = info.config
    has_data_prior = config is not None and not config.calibrate and not config.optim.balance_classes
    suspects = rank_suspect_labels(splits[OUT_OF_FOLD], info.prevalence, has_data_prior)

    if test is None:
        lungs_masked = [fold.lungs_masked for fold in folds if fold.lungs_masked is not None]
        box_hits = [fold.box_hits for fold in folds if fold.box_hits is not None]
        init_model = [fold.init_model for fold in folds if fold.init_model is not None]
        test = ClassifierPredictions(
            info=info,
            splits={},
            lungs_masked=_pool(lungs_masked) if lungs_masked else None,
            box_hits=pd.concat(box_hits) if box_hits else None,
            init_model=_pool(init_model) if init_model else None,
        )
    examples = dict(test.examples)
    if draw_examples:
        rows = select_suspect_labels(suspects, len(samples.classes)).head(MAX_SUSPECT_EXAMPLES)
        images = map(Image.fromarray, samples.uncropped_pixels[rows.index.to_numpy()])
        examples["suspects"] = [Example(image, row) for image, (_, row) in zip(images, rows.iterrows(), strict=True)]
        examples["crops"] = draw_crops(samples, splits[OUT_OF_FOLD].rows)
    return replace(
        test,
        splits=splits | test.splits,
        finding_outputs=finding_outputs,
        perturbed=perturbed | test.perturbed,
        folds=[fold.splits[OUT_OF_FOLD] for fold in folds],
        suspects=suspects,
        examples=examples,
    )


def rank_suspect_labels(
    predictions: Predictions, prevalence: float | None, has_data_prior: bool = False
) -> pd.DataFrame:
    """Sort the rows by `label_probability`, and add the most probable other class as `other`.

    The probabilities are first adjusted to the class frequencies of each site. Otherwise difficult images of the
    majority class would outrank the wrong labels.

    Args:
        predictions: Out-of-fold predictions.
        prevalence: The prevalence that they assume, or None for equally frequent classes.
        has_data_prior: They assume the data's class frequencies instead, as without balancing and calibration.
    """
    rows, class_count = predictions.rows, len(predictions.classes)
    assumed_prior = np.full(class_count, 1 / class_count)
    if prevalence is not None:
        assumed_prior = np.array([1 - prevalence, *[prevalence / (class_count - 1)] * (class_count - 1)])
    site_counts = pd.crosstab(rows.site, rows.target).reindex(columns=range(class_count), fill_value=0) + 1
    if has_data_prior:
        assumed_prior = site_counts.sum().to_numpy() / site_counts.to_numpy().sum()
    weighted = predictions.class_probabilities * site_counts.loc[rows.site].to_numpy() / assumed_prior
    probabilities = weighted / weighted.sum(1, keepdims=True)

    is_label = np.arange(class_count) == rows.target.to_numpy()[:, None]
    other_class = np.array(predictions.classes)[np.where(is_label, -1, probabilities).argmax(1)]
    ranked = rows.assign(label_probability=probabilities[is_label], other=other_class)
    return ranked.sort_values("label_probability", kind="stable")


def select_suspect_labels(ranked: pd.DataFrame, class_count: int) -> pd.DataFrame:
    """Return the rows whose label is less probable than under a uniform distribution."""
    return ranked[ranked.label_probability < 1 / class_count]


def inflate_intervals(metrics: ClassificationMetrics, minimum: float = 0) -> ClassificationMetrics:
    """Widen every interval of out-of-fold `metrics` that depends on the models. `minimum` is -1 for differences."""
    return _inflate(metrics, minimum, 1)


def inflate_interval(estimate: Estimate, minimum: float = 0, maximum: float = 1) -> Estimate:
    """Widen the interval of `estimate`, and clip it to the metric's range from `minimum` to `maximum`."""
    value = estimate.value
    if not estimate.defined or math.isnan(estimate.low):
        return estimate
    low = value - INTERVAL_INFLATION * (value - estimate.low)
    high = value + INTERVAL_INFLATION * (estimate.high - value)
    return Estimate(value, max(low, minimum), min(high, maximum))


def _inflate_ratio(ratio: Estimate) -> Estimate:
    """Widen the interval of a `ratio` on the logarithmic scale."""
    if not ratio.value > 0:
        return ratio
    low, high = (ratio.value * (bound / ratio.value) ** INTERVAL_INFLATION for bound in (ratio.low, ratio.high))
    return Estimate(ratio.value, low, high)


def _inflate(value: Any, minimum: float, maximum: float) -> Any:
    match value:
        case Estimate():
            return inflate_interval(value, minimum, maximum)
        case list():
            return [_inflate(item, minimum, maximum) for item in value]
        case dict():
            return {key: _inflate(item, minimum, maximum) for key, item in value.items()}
        case Metrics():
            unbounded = (-math.inf, math.inf)
            ranges = {"calibration_slope": unbounded, "calibration_intercept": unbounded, "difference": (-1, 1)}
            keys = value.model_fields_set - {"reader"}  # a reader's own metrics do not depend on the folds
            changes = {key: _inflate(getattr(value, key), *ranges.get(key, (minimum, maximum))) for key in keys}
            ratios = {key: _inflate_ratio(getattr(value, key)) for key in keys if key.endswith("likelihood_ratio")}
            return value.replace(**changes | ratios)
    return value


def _pool(parts: Sequence[Predictions]) -> Predictions:
    pooled = Predictions.concatenate(parts)
    return replace(pooled, rows=pooled.rows.sort_index())
