"""The sets of images that form the columns of a classifier's tables."""

from dataclasses import dataclass

from pneumo.checkpoints.metadata import InternalMetrics
from pneumo.config.problem import ProblemType
from pneumo.evaluation.predictions import Predictions
from pneumo.evaluation.run_predictions import ClassifierPredictions, RunInfo
from pneumo.evaluation.schema import ClassificationMetrics, RunMetrics
from pneumo.reporting.formats import (
    EXTERNAL_TITLE,
    INTERNAL_TITLE,
    NOT_ABSTAINED_TITLE,
    SPLIT_TITLES,
    format_threshold,
    get_title,
)

NOT_ABSTAINED = "called"  # its key in metrics.json
POPULATIONS = {"val": "Validation set", "out_of_fold": "Cross-validation", "test": "Internal test set"}


@dataclass(frozen=True)
class EvaluatedSet:
    """A split, or the images of an external validation on which the model does not abstain."""

    name: str  # in file names
    title: str  # in legends
    population: str  # names the images, and counts them
    predictions: Predictions
    metrics: ClassificationMetrics

    @property
    def decision_rule(self) -> str:
        return (
            format_threshold(self.predictions.threshold) if self.predictions.is_thresholded else "most probable class"
        )


def list_evaluated_sets(
    metrics: RunMetrics[ClassificationMetrics], predictions: ClassifierPredictions
) -> list[EvaluatedSet]:
    """Return the sets, ending with the one that the summary describes."""
    info, sets = predictions.info, []
    for split, table in predictions.splits.items():
        population = describe_population(split, len(table), info)
        sets.append(EvaluatedSet(split, get_split_title(split, info), population, table, metrics.splits[split]))
    table, not_abstained = predictions.final, metrics.final.called
    if not_abstained is not None and not_abstained.n < len(table):  # users of the model see only these predictions
        population = f"{get_evaluation_title(info)} without abstentions, {not_abstained.n} images"
        selected = table.select(~table.abstained)
        sets.append(EvaluatedSet(NOT_ABSTAINED, NOT_ABSTAINED_TITLE, population, selected, not_abstained))
    return sets


def get_evaluation_title(info: RunInfo) -> str:
    """Name what `pneumo evaluate` measured."""
    return INTERNAL_TITLE if info.has_training_source or info.includes_seen else EXTERNAL_TITLE


def get_split_title(split: str, info: RunInfo) -> str:
    """Return the short title of `split`."""
    return get_evaluation_title(info) if info.is_external else SPLIT_TITLES[split]


def describe_population(split: str, image_count: int, info: RunInfo) -> str:
    """Name the `image_count` images of `split`."""
    if info.is_external:
        return f"{get_evaluation_title(info)}, all {image_count} images"
    if split == "test" and info.held_out_site:
        return f"Held-out site {info.held_out_site}, {image_count} images"
    return f"{POPULATIONS[split]}, {image_count} images"


def list_internal_populations(info: RunInfo) -> dict[str, InternalMetrics]:
    """Return the model's internal metrics with which an external validation is compared, by population."""
    if info.internal_metrics is None:
        return {}
    return {
        f"{POPULATIONS[each.split]}{f' ({each.site})' if each.site else ''}, {each.n} images": each
        for each in info.internal_metrics.sites or [info.internal_metrics]
    }


def has_several_diseases(predictions: Predictions) -> bool:
    """Return whether the main metrics count a prediction of the wrong disease as correct."""
    return predictions.problem_type is ProblemType.MULTICLASS_WITH_NEGATIVE


def get_metric_title(key: str, predictions: Predictions | None) -> str:
    """Return the metric's title. "Accuracy" is reserved for predictions of the correct class."""
    if key == "accuracy" and predictions is not None and has_several_diseases(predictions):
        return f"Correct on “{predictions.classes[0]} or not”"
    return get_title(key)
