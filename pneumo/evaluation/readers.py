"""Paired comparison of the model with human readers."""

import numpy as np

from pneumo.data.sources.columns import READER_PREFIX
from pneumo.evaluation.predictions import Predictions
from pneumo.evaluation.schema import ClassificationMetrics, ReaderMetrics
from pneumo.metrics.intervals import estimate_paired_difference, estimate_proportion


def compare_readers(predictions: Predictions) -> dict[str, ReaderMetrics]:
    """Compare the model with each `reader:` column of `predictions`, on the images that the reader read."""
    names = [
        column.removeprefix(READER_PREFIX) for column in predictions.rows.columns if column.startswith(READER_PREFIX)
    ]
    return {name: _compare_reader(select_read_images(predictions, name), name) for name in names}


def select_read_images(predictions: Predictions, reader: str) -> Predictions:
    return predictions.select(predictions.rows[READER_PREFIX + reader] != "")


def _compare_reader(predictions: Predictions, reader: str) -> ReaderMetrics:
    labels, groups = predictions.labels, predictions.groups
    readings, classes = predictions.rows[READER_PREFIX + reader], predictions.label_classes or predictions.classes
    reader_labels = predictions.assign(predicted=readings.map(classes.index).astype(int)).predicted_labels
    model_correct, reader_correct = predictions.predicted_labels == labels, reader_labels == labels
    masks = {"accuracy": np.ones(len(labels), bool)}
    if predictions.is_thresholded:
        masks |= {"sensitivity": labels == 1, "specificity": labels == 0}

    reader_values, model_values, differences = {}, {}, {}
    for key, mask in masks.items():
        reader_values[key] = estimate_proportion(reader_correct[mask], groups[mask])
        model_values[key] = estimate_proportion(model_correct[mask], groups[mask])
        differences[key] = estimate_paired_difference(model_correct[mask], reader_correct[mask], groups[mask])
    return ReaderMetrics(
        n=len(predictions),
        reader=ClassificationMetrics.model_validate(reader_values),
        model=ClassificationMetrics.model_validate(model_values),
        difference=ClassificationMetrics.model_validate(differences),
    )
