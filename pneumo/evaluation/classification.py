"""Classification metrics from a table of predictions."""

from typing import Any

import numpy as np

from pneumo.config.problem import ProblemType
from pneumo.data.samples import hash_rows
from pneumo.evaluation.predictions import Predictions
from pneumo.evaluation.readers import compare_readers
from pneumo.evaluation.schema import ClassificationMetrics, MulticlassMetrics, PointMetrics
from pneumo.evaluation.subgroups import FINDING, iter_findings, iter_subgroups, measure_shortcuts
from pneumo.metrics.calibration import estimate_calibration_intercept, estimate_calibration_slope
from pneumo.metrics.classification import (
    compute_auroc,
    compute_calibration_error,
    compute_confusion_matrix,
    compute_f1,
    compute_net_benefit,
    compute_predictive_values,
    compute_ratio,
    compute_stratified_auroc,
    simulate_calibration_error,
)
from pneumo.metrics.estimates import Estimate
from pneumo.metrics.intervals import (
    compute_auroc_interval,
    compute_f1_interval,
    compute_mean_interval,
    estimate_auprc,
    estimate_auroc_difference,
    estimate_balanced_accuracy,
    estimate_paired_difference,
    estimate_proportion,
    estimate_ratio,
)

OPERATING_THRESHOLDS = (0.05, 0.1, 0.3, 0.5, 0.7, 0.9, 0.95)
PREVALENCES = (0.01, 0.05, 0.2, 0.5)
DECISION_THRESHOLDS = [percent / 100 for percent in range(1, 100)]
ONE_VERSUS_REST_KEYS = ("accuracy", "precision", "sensitivity", "specificity", "f1", "auroc")


def compute_point_metrics(predictions: Predictions) -> PointMetrics:
    """Compute the main metrics, without confidence intervals."""
    labels, predicted = predictions.labels, predictions.predicted_labels
    correct = labels == predicted
    values: dict[str, Any] = {"f1": compute_f1(labels, predicted, predictions.label_count)}
    for key, mask in _get_denominators(predictions).items():
        values[key] = compute_ratio(correct[mask].sum(), mask.sum())
    if predictions.has_probabilities:
        values["auroc"] = compute_stratified_auroc(predictions.sites, labels, predictions.probabilities)
        if predictions.is_thresholded:
            values["brier"] = float(np.mean((predictions.probabilities - labels) ** 2))
    return PointMetrics(**values)


def compute_classification_metrics(predictions: Predictions) -> ClassificationMetrics:
    """Compute the main metrics with 95% CIs. Those that need probabilities are omitted if there are none."""
    labels, predicted, groups = predictions.labels, predictions.predicted_labels, predictions.groups
    point, correct = compute_point_metrics(predictions), labels == predicted
    balanced_accuracy, chance_level = estimate_balanced_accuracy(labels, predicted, groups, predictions.sites)
    values: dict[str, Any] = {
        "n": len(predictions),
        "patients": len(np.unique(groups)),
        "balanced_accuracy": balanced_accuracy,
        "balanced_baseline": chance_level,
        "f1": Estimate(point.f1),
        "confusion": compute_confusion_matrix(labels, predicted, predictions.label_count).tolist(),
    }
    for key, mask in _get_denominators(predictions).items():
        values[key] = estimate_proportion(correct[mask], groups[mask])
    if point.has("auroc"):
        interval = compute_auroc_interval(labels, predictions.probabilities, groups, predictions.sites)
        values["auroc"] = Estimate(point.auroc, *interval)
    if predictions.is_thresholded:
        values["positives"] = int(labels.sum())
        values["f1"] = Estimate(point.f1, *compute_f1_interval(labels, predicted, groups))
        sensitivity, specificity = values["sensitivity"], values["specificity"]
        values["positive_likelihood_ratio"] = estimate_ratio(sensitivity, specificity.complement)
        values["negative_likelihood_ratio"] = estimate_ratio(sensitivity.complement, specificity)
    if point.has("brier"):
        squared_errors = (predictions.probabilities - labels) ** 2
        values["brier"] = Estimate(point.brier, *compute_mean_interval(squared_errors, groups))
        values["auprc"] = estimate_auprc(labels, predictions.probabilities, groups)
        values["calibration_error"] = compute_calibration_error(labels, predictions.probabilities)
    return ClassificationMetrics(**values)


def compute_split_metrics(predictions: Predictions, per_site: bool) -> ClassificationMetrics:
    """Compute all metrics of one split, except those of the robustness and localization tests.

    Args:
        predictions: With the columns of the sample table.
        per_site: Whether to include the metrics of each site.
    """
    metrics = _compute_stratified_metrics(predictions, per_site).replace(
        images=hash_rows(predictions.rows), subgroups=_compute_subgroup_metrics(predictions)
    )
    if predictions.abstained.any():
        metrics = metrics.replace(
            abstentions=predictions.rows.unfamiliar[predictions.abstained].value_counts().to_dict()
        )
    if readers := compare_readers(predictions):
        metrics = metrics.replace(readers=readers)
    if not predictions.is_thresholded:
        return metrics

    predictive_values = []
    for prevalence in PREVALENCES:
        ppv, npv = compute_predictive_values(metrics.sensitivity.value, metrics.specificity.value, prevalence)
        predictive_values.append({"prevalence": prevalence, "ppv": ppv, "npv": npv})
    metrics = metrics.replace(giveaways=measure_shortcuts(predictions.rows), predictive_values=predictive_values)
    return _add_probability_metrics(metrics, predictions) if predictions.has_probabilities else metrics


def compute_finding_metrics(predictions: Predictions, per_site: bool) -> ClassificationMetrics:
    """Compute the metrics of one finding of a multi-label model. The arguments are those of `compute_split_metrics`."""
    metrics = _compute_stratified_metrics(predictions, per_site).replace(threshold=predictions.threshold)
    return _add_pooled_auroc(metrics, predictions)


def compare_predictions(predictions: Predictions, reference: Predictions) -> ClassificationMetrics:
    """Estimate the metrics of `predictions` minus those of `reference`, which has the same images in the same order."""
    labels, groups, sites = predictions.labels, predictions.groups, predictions.sites
    is_correct, is_reference_correct = (table.predicted_labels == labels for table in (predictions, reference))
    values: dict[str, Any] = {"n": len(predictions)}
    for key, mask in _get_denominators(predictions).items():
        if key not in ("precision", "npv"):  # their denominators differ between the models
            values[key] = estimate_paired_difference(is_correct[mask], is_reference_correct[mask], groups[mask])
    auroc = estimate_auroc_difference(labels, predictions.probabilities, reference.probabilities, groups, sites)
    return ClassificationMetrics(**values, auroc=auroc)


def _compute_stratified_metrics(predictions: Predictions, per_site: bool) -> ClassificationMetrics:
    """Compute the main metrics of all images, of each known view and, with `per_site`, of each site."""
    metrics, views = _compute_site_metrics(predictions), predictions.rows.view
    if known_views := sorted(set(views) - {""}):
        metrics = metrics.replace(
            views={view: compute_classification_metrics(predictions.select(views == view)) for view in known_views}
        )
    if per_site:
        sites = {site: _compute_site_metrics(part) for site, part in predictions.group_by_site().items()}
        metrics = metrics.replace(sites=sites)
    return metrics


def _get_denominators(predictions: Predictions) -> dict[str, np.ndarray]:
    """Return the rows that each metric counts, for the metrics that are a proportion of correct predictions."""
    masks = {"accuracy": np.ones(len(predictions), bool)}
    if predictions.is_thresholded:
        masks["precision"] = predictions.predicted_labels == 1
        masks["npv"] = predictions.predicted_labels == 0
        masks["sensitivity"] = predictions.labels == 1
        masks["specificity"] = predictions.labels == 0
    return masks


def _add_pooled_auroc(metrics: ClassificationMetrics, predictions: Predictions) -> ClassificationMetrics:
    labels, probabilities, groups = predictions.labels, predictions.probabilities, predictions.groups
    if predictions.rows.site.nunique() > 1:
        metrics = metrics.replace(pooled_auroc=compute_auroc(labels, probabilities))
        if not metrics.auroc.defined:  # no site has both classes
            interval = compute_auroc_interval(labels, probabilities, groups)
            metrics = metrics.replace(auroc=Estimate(metrics.pooled_auroc, *interval))
    return metrics


def _add_probability_metrics(metrics: ClassificationMetrics, predictions: Predictions) -> ClassificationMetrics:
    labels, probabilities, groups = predictions.labels, predictions.probabilities, predictions.groups
    treat_all = np.ones(len(labels), bool)
    return _add_pooled_auroc(metrics, predictions).replace(
        at_half=compute_point_metrics(predictions.apply_threshold(0.5)),
        operating_points=_compute_operating_points(predictions),
        chance_calibration_error=simulate_calibration_error(probabilities),
        mean_probability=float(probabilities.mean()),
        calibration_slope=estimate_calibration_slope(labels, probabilities, groups),
        calibration_intercept=estimate_calibration_intercept(labels, probabilities, groups),
        decision_curve={
            "thresholds": DECISION_THRESHOLDS,
            "model": [compute_net_benefit(labels, probabilities >= cutoff, cutoff) for cutoff in DECISION_THRESHOLDS],
            "treat_all": [compute_net_benefit(labels, treat_all, cutoff) for cutoff in DECISION_THRESHOLDS],
        },
    )


def _compute_subgroup_metrics(predictions: Predictions) -> list[ClassificationMetrics]:
    is_binary = predictions.problem_type is ProblemType.BINARY
    subgroups = [
        compute_classification_metrics(predictions.select(members)).replace(by=attribute, value=value)
        for attribute, value, members in iter_subgroups(predictions.rows, include_causes=is_binary)
    ]
    if not predictions.is_thresholded:
        return subgroups
    # The images of one finding mostly have one label, so its AUROC compares them with those of the other label.
    for value, members, with_opposite_label in iter_findings(predictions.rows):
        metrics = compute_classification_metrics(predictions.select(members)).replace(by=FINDING, value=value)
        if predictions.has_probabilities:
            auroc = compute_classification_metrics(predictions.select(with_opposite_label)).auroc
            metrics = metrics.replace(auroc=auroc)
        subgroups.append(metrics)
    return subgroups


def _compute_site_metrics(predictions: Predictions) -> ClassificationMetrics:
    majority_counts = [np.bincount(site.labels).max() for site in predictions.group_by_site().values()]
    metrics = compute_classification_metrics(predictions).replace(
        unfamiliar=int(predictions.abstained.sum()), baseline=float(sum(majority_counts) / len(predictions))
    )
    if predictions.problem_type is ProblemType.BINARY or predictions.label_classes not in (None, predictions.classes):
        return metrics
    return metrics.replace(by_class=_compute_multiclass_metrics(predictions))


def _compute_operating_points(predictions: Predictions) -> list[PointMetrics]:
    tables: dict[float | None, Predictions] = {
        cutoff: predictions.apply_threshold(cutoff) for cutoff in OPERATING_THRESHOLDS
    }
    tables[predictions.threshold] = predictions
    points = [compute_point_metrics(table).replace(threshold=threshold) for threshold, table in tables.items()]
    return sorted(points, key=lambda point: point.threshold or 0)


def _compute_multiclass_metrics(predictions: Predictions) -> MulticlassMetrics:
    targets, predicted = predictions.rows.target.to_numpy(), predictions.rows.predicted.to_numpy()
    class_count = len(predictions.classes)
    metrics = MulticlassMetrics(
        accuracy=estimate_proportion(predicted == targets, predictions.groups),
        macro_f1=compute_f1(targets, predicted, class_count),
        confusion=compute_confusion_matrix(targets, predicted, class_count).tolist(),
        classes={name: _compute_one_versus_rest(predictions, index) for index, name in enumerate(predictions.classes)},
    )
    if predictions.is_thresholded and predictions.has_probabilities and class_count == 3 and {1, 2} <= set(targets):
        return metrics.replace(between_diseases=_compare_two_diseases(predictions.select(targets > 0)))
    return metrics


def _compute_one_versus_rest(predictions: Predictions, class_index: int) -> ClassificationMetrics:
    rows = predictions.rows
    table = rows[["site", "group"]].assign(target=rows.target == class_index, predicted=rows.predicted == class_index)
    if predictions.has_probabilities:
        table["probability"] = predictions.class_probabilities[:, class_index]
    metrics = compute_classification_metrics(Predictions(table, ("rest", predictions.classes[class_index])))
    values = {key: getattr(metrics, key) for key in ONE_VERSUS_REST_KEYS if metrics.has(key)}
    return ClassificationMetrics(n=metrics.positives, **values)


def _compare_two_diseases(positives: Predictions) -> ClassificationMetrics:
    labels = (positives.rows.target == 2).to_numpy(int)
    disease_probabilities = positives.class_probabilities[:, 1:]
    scores = disease_probabilities[:, 1] / disease_probabilities.sum(1)
    return ClassificationMetrics(
        n=len(positives),
        accuracy=estimate_proportion((scores > 0.5) == labels, positives.groups),
        auroc=Estimate(compute_auroc(labels, scores), *compute_auroc_interval(labels, scores, positives.groups)),
    )
