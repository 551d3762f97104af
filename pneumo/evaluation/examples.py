"""Example images for the galleries of a classifier's report."""

import numpy as np
import pandas as pd
from PIL import Image

from pneumo.data.samplers import subsample_stratified
from pneumo.data.samples import Samples
from pneumo.evaluation.predictions import Predictions
from pneumo.evaluation.run_predictions import Example
from pneumo.inference.classifiers import Classifier

MAX_ERRORS_PER_CLASS, MAX_ERRORS = 4, 12
CROPPED_COUNT, UNCROPPED_COUNT = 4, 2


def draw_confident_errors(
    model: Classifier, samples: Samples, predictions: Predictions, scores: np.ndarray
) -> list[Example]:
    """Draw the heatmaps of the most confident errors among `predictions`, whose raw scores are `scores`."""
    if predictions.is_thresholded:
        probability = predictions.probabilities
        confidence = np.where(predictions.predicted_labels == 1, probability, 1 - probability)
    else:
        probability = confidence = predictions.class_probabilities.max(1)
    rows = predictions.rows.assign(
        score_index=np.arange(len(predictions)),
        metric_label=predictions.labels,
        probability=probability,
        confidence=confidence,
    )
    errors = rows[predictions.predicted_labels != predictions.labels]
    errors = errors.sort_values(["metric_label", "confidence"], ascending=[True, False])
    errors = errors.groupby("metric_label").head(MAX_ERRORS_PER_CLASS).head(MAX_ERRORS)
    if errors.empty:
        return []
    pixels, scores = samples.pixels[errors.index.to_numpy()], scores[errors.score_index]
    heatmaps = model.compute_heatmaps(pixels, scores)
    return [
        Example(model.draw_overlay(pixels[index], heatmaps[index], scores[index])[1], errors.iloc[index])
        for index in range(len(errors))
    ]


def draw_crops(samples: Samples, rows: pd.DataFrame) -> list[Example]:
    """Draw a few of `rows` beside their lung crops. The list is empty if the images are not cropped."""
    if samples.preprocessing.lung_crop is None:
        return []
    selected = rows[rows.no_lungs].head(UNCROPPED_COUNT)
    if not rows.no_lungs.all():
        cropped = subsample_stratified(rows[~rows.no_lungs], CROPPED_COUNT).head(2 * CROPPED_COUNT)
        selected = pd.concat([cropped, selected])
    originals, crops = (pixels[selected.index.to_numpy()] for pixels in (samples.uncropped_pixels, samples.pixels))
    examples = []
    for (_, row), original, crop in zip(selected.iterrows(), originals, crops, strict=True):
        pair = np.hstack([original, np.asarray(Image.fromarray(crop).resize(original.shape))])
        examples.append(Example(Image.fromarray(pair), row))
    return examples
