"""The summary and the findings of a classifier's report."""

import re

import numpy as np
import pytest
from sklearn import metrics as reference

from pneumo.checkpoints.metadata import InternalMetrics
from pneumo.evaluation.metrics import list_key_metrics
from pneumo.evaluation.predictions import Predictions
from pneumo.metrics.thresholds import choose_sensitivity_threshold
from pneumo.reporting.latex import as_latex
from pneumo.reporting.sections.evaluated_sets import get_metric_title
from prediction_factory import (
    BINARY_CLASSES,
    make_gaussian_predictions,
    make_report,
    make_rows,
    make_three_class_predictions,
)


def evaluate(predictions, **info):
    return make_report({"test": predictions}, **info)


def test_predictions_without_probabilities_render(tmp_path):
    targets = np.repeat([1, 0], [50, 100])
    metrics, report = evaluate(
        Predictions(make_rows(targets, predicted=np.repeat([1, 0, 1, 0], [40, 10, 5, 95])), BINARY_CLASSES)
    )
    actual = metrics.test
    assert (actual.sensitivity.value, actual.specificity.value) == (0.8, 0.95)
    assert not {"auroc", "brier"} & actual.model_dump().keys()
    assert report.summary.level == "good"
    report.write(tmp_path)
    text = re.sub(r"<style>.*</style>|<img[^>]*>", "", (tmp_path / "report.html").read_text().lower(), flags=re.DOTALL)
    assert "healthy" not in text and "normal" not in text


@pytest.mark.parametrize(("positives", "negatives"), [(40, 1960), (200, 200), (1960, 40)])
def test_summary_is_independent_of_prevalence(positives, negatives):
    def summarize(distance, threshold):
        return evaluate(make_gaussian_predictions(positives, negatives, distance, threshold))[1].summary

    sensitive = summarize(4, 0.35)  # 99.6% and 92%
    assert (sensitive.level, sensitive.headline[:20]) == ("good", "Better than guessing")
    assert summarize(-3, 0.5).headline.startswith("Worse than guessing")
    for always_one_answer in (1e-9, 1 - 1e-9):
        assert summarize(0, always_one_answer).level == "bad"
    assert "threshold does not suit" in summarize(4, 0.95).recommendation
    assert summarize(4, 1e-9).headline.startswith(
        "It ranks the images better than guessing, but its predictions are not"
    )


def test_site_shortcut_is_not_better_than_chance():
    targets, sites = np.repeat([1, 0, 1, 0], [180, 20, 20, 180]), np.repeat(["north", "south"], 200)
    table = make_rows(targets, site=sites, probability=np.where(sites == "north", 0.9, 0.1))
    metrics, report = evaluate(Predictions(table, BINARY_CLASSES).apply_threshold(0.5), sites=("north", "south"))
    assert metrics.test.sensitivity.value == 0.9
    assert report.summary.level == "bad"


def test_external_summary_excludes_abstentions():
    predictions = make_gaussian_predictions(100, 100, distance=8, unfamiliar=["its layout"] * 60 + [""] * 140)
    predictions.rows.loc[:59, ["probability", "predicted"]] = [0.01, 0]  # the abstained ones are all missed
    internal = InternalMetrics(split="test", n=50, sensitivity=0.97, specificity=0.91, auroc=0.99)
    metrics, report = evaluate(predictions, is_external=True, internal_metrics=internal)
    actual, summary = metrics.test, report.summary
    assert (actual.n, actual.sensitivity.value, actual.called.n, actual.called.sensitivity.value) == (200, 0.4, 140, 1)
    assert summary.headline.startswith("In external validation, the model abstains on 60 of 200 images")
    assert report.population.startswith("External validation without abstentions, 140 images, 40 positive")
    assert {metric.title: metric.value for metric in report.key_metrics}["Sensitivity"] == "100.0%"
    assert "internal test set, 50 images: AUROC 0.990, sensitivity 97.0%, specificity 91.0%" in report.findings[0]
    assert summary.level == "mixed"
    metrics, report = evaluate(predictions.assign(unfamiliar="its layout"), is_external=True)
    assert report.summary.level == "bad" and metrics.test.called is None


@pytest.mark.parametrize(
    ("positives", "expected"),
    [([0.6, 0.9, 0.99], True), (np.linspace(0.6, 0.9, 25), False), ([0.05, 0.9, 0.99], False)],
    ids=["margin", "enough_positives", "margin_capped"],
)
def test_sensitivity_margin_is_mentioned_only_if_applied(positives, expected):
    labels = np.repeat([0, 1], [40, len(positives)])
    probabilities = np.concatenate([np.linspace(0.01, 0.5, 40), positives])
    threshold = choose_sensitivity_threshold(labels, probabilities, 0.95, np.arange(len(labels)), np.zeros(len(labels)))
    validation = Predictions(make_rows(labels, probability=probabilities), BINARY_CLASSES).apply_threshold(threshold)
    _, report = make_report({"val": validation}, threshold_rule="sensitivity", target_sensitivity=0.95)
    summary = " ".join(report.findings)
    assert "The threshold is imprecise" in summary
    assert ("safety margin" in summary) == expected


@pytest.mark.parametrize(("balances_views", "expected"), [(True, False), (False, True)])
def test_views_explain_a_low_threshold_only_if_they_are_balanced(balances_views, expected):
    """A target of 95% allows one miss among 20 positives, but none among the 10 of each view."""
    labels, views = np.repeat([0, 1], [40, 20]), np.tile(["AP", "PA"], 30)
    probabilities = np.concatenate([np.linspace(0.01, 0.5, 40), [0.3], np.linspace(0.6, 0.9, 19)])
    validation = Predictions(make_rows(labels, probability=probabilities, view=views), BINARY_CLASSES)
    info = {"threshold_rule": "sensitivity", "target_sensitivity": 0.95, "balances_views": balances_views}
    _, report = make_report({"val": validation.apply_threshold(0.3)}, **info)
    assert ("safety margin" in " ".join(report.findings)) == expected


def test_accuracy_title_is_reserved_for_multiclass_accuracy():
    predictions = make_three_class_predictions(np.arange(300) % 3)
    metrics, report = evaluate(predictions)
    accuracy = reference.accuracy_score(predictions.rows.target, predictions.rows.predicted)
    assert accuracy < metrics.test.accuracy.value - 0.1
    tables = [block for section in report.sections for block in section.blocks if hasattr(block, "header")]
    assert [line for line in as_latex(tables[0]).splitlines() if "ccuracy" in line and f"{accuracy:.1%}"[:-1] in line]
    named = [cell for table in tables for line in table.format_rows() for cell in line if "ccuracy" in cell]
    assert named == ["Accuracy, all 3 classes"]
    assert "ccuracy" not in report.summary.headline + " ".join(
        get_metric_title(key, predictions) for key in list_key_metrics(metrics)
    )


@pytest.mark.parametrize(
    ("internal_values", "expected"),
    [({"auroc": 0.999}, "data.root=a folds=5"), ({"sensitivity": 0.99}, "data.root=a trainer.max_epochs=0")],
)
def test_suggested_command_addresses_the_lower_metric(internal_values, expected):
    internal = InternalMetrics(split="test", n=500, **internal_values)
    arguments = {"init_argument": "init=builtin", "data_arguments": "data.root=a", "needs_folds": True}
    predictions = make_gaussian_predictions(200, 200, distance=1.8)
    _, report = evaluate(predictions, is_external=True, internal_metrics=internal, **arguments)
    assert report.summary.command == f"pneumo train init=builtin {expected}"
