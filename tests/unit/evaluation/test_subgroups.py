"""Subgroups and human readers."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import recall_score, roc_auc_score

from pneumo.config.problem import ProblemType
from pneumo.evaluation.classification import compute_split_metrics
from pneumo.evaluation.predictions import Predictions
from pneumo.evaluation.schema import ClassificationMetrics, RunMetrics
from pneumo.evaluation.subgroups import _group_categories
from prediction_factory import BINARY_CLASSES, make_report, make_study_predictions


def test_findings_and_custom_columns_are_subgroups():
    predictions = make_study_predictions()
    rows = predictions.rows
    metrics, report = make_report({"test": predictions})
    actual = {(subgroup.by, subgroup.value): subgroup for subgroup in metrics.test.subgroups}
    for finding in ("other", "normal"):
        contrasted = rows[(rows.finding == finding) | (rows.target == 1)]
        assert actual["finding", finding].n == (rows.finding == finding).sum()
        assert actual["finding", finding].auroc.value == pytest.approx(
            roc_auc_score(contrasted.target, contrasted.probability)
        )
    other = rows[rows.finding == "other"]
    assert f"on {other.predicted.sum()} of the {len(other)} images with another finding" in " ".join(report.findings)
    assert "finding" not in metrics.test.giveaways

    for value, cell in (("GE", "GE"), ("unknown", "")):
        part = rows[rows["subgroup:scanner"] == cell]
        assert actual["scanner", value].sensitivity.value == pytest.approx(recall_score(part.target, part.predicted))


def test_rare_categories_are_merged_without_losing_images():
    groups = _group_categories(pd.Series([*map(str, range(40)), "", "1", "1"]))
    assert len(groups) == 14
    assert (sum(groups.values()) == 1).all()


def test_reader_is_paired_on_read_images():
    """The rows are those of two folds, each called by its own threshold."""
    predictions = Predictions.concatenate(
        [make_study_predictions(seed=1).apply_threshold(0.2), make_study_predictions(seed=2).apply_threshold(0.8)]
    )
    predictions = predictions.assign(group=np.arange(600), **{"reader:C": ""})
    metrics, report = make_report({"test": predictions})
    stored = json.loads(json.dumps(metrics.model_dump()), parse_constant=lambda nan: None)
    readers = RunMetrics[ClassificationMetrics].model_validate(stored).test.readers

    read = predictions.rows[predictions.rows["reader:B"] != ""]
    for key, label in (("sensitivity", 1), ("specificity", 0)):
        of_reader = recall_score(read.target, (read["reader:B"] == BINARY_CLASSES[1]).astype(int), pos_label=label)
        of_model = recall_score(read.target, read.predicted, pos_label=label)
        assert readers["B"].reader.get_value(key) == pytest.approx(of_reader)
        difference = readers["B"].difference.get_estimate(key)
        assert difference.low < difference.value == pytest.approx(of_model - of_reader)
    assert [reader.n for reader in readers.values()] == [600, 200, 0]
    assert "Reader C read none of these 600 images." in report.findings

    axes = next(figure for figure in report.figures if figure.name == "roc_readers").figure.axes[0]
    diamonds = [line.get_xydata()[0].tolist() for line in axes.lines if line.get_marker() == "D"]
    assert diamonds[1] == [1 - readers["B"].reader.specificity.value, readers["B"].reader.sensitivity.value]


def test_readers_without_negative_class():
    predictions = make_study_predictions(classes=("a", "b", "c"))
    rows = predictions.rows
    actual = compute_split_metrics(
        Predictions(rows, predictions.classes, ProblemType.MULTICLASS), per_site=False
    ).readers["A"]
    assert actual.reader.accuracy.value == pytest.approx((rows["reader:A"] == rows.label).mean())
    assert not actual.reader.has("sensitivity")
