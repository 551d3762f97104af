"""Metrics per finding and per view, the paired difference to an init model, and the stored internal metrics."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import recall_score, roc_auc_score

from pneumo import load
from pneumo.checkpoints.metadata import FindingMetadata
from pneumo.config.problem import UNKNOWN_TARGET, get_finding_classes
from pneumo.evaluation.classification import compare_predictions
from pneumo.evaluation.internal_metrics import attach_internal_metrics, select_comparable_metrics
from pneumo.evaluation.metrics import compute_metrics, make_csv_tables
from pneumo.evaluation.predictions import Predictions
from pneumo.evaluation.run_predictions import ClassifierPredictions, RunInfo
from pneumo.evaluation.schema import ClassificationMetrics, RunMetrics
from pneumo.evaluation.subgroups import describe_cohort
from prediction_factory import make_gaussian_predictions, make_rows

THRESHOLDS = {"Pneumonia": 0.5, "Effusion": 0.3, "Mass": 0.6, "Hernia": 0.5}


@pytest.fixture(scope="module")
def predictions():
    """Children have no age, no view and only Pneumonia. Mass has no positive, and Hernia no label."""
    rng, is_child = np.random.default_rng(0), np.arange(300) < 100
    targets = {name: rng.integers(2, size=300).astype(float) for name in THRESHOLDS}
    targets["Pneumonia"][-50:] = targets["Effusion"][is_child] = targets["Hernia"][:] = np.nan
    targets["Mass"] = np.where(is_child, np.nan, 0)
    rows = make_rows(
        np.zeros(300, int),
        site=np.where(is_child, "children", "adults"),
        view=np.where(is_child, "", rng.choice(["AP", "PA"], 300)),
        age=np.where(is_child, np.nan, rng.uniform(20, 80, 300)),
        key=[f"{index:05}" for index in range(300)],
        unfamiliar=["inverted"] * 2 + ["lateral"] * 3 + [""] * 295,
        **{f"finding:{name}": values for name, values in targets.items()},
    )
    outputs = {}
    for name, threshold in THRESHOLDS.items():
        probability = expit(rng.normal(size=300) + 2 * np.nan_to_num(targets[name]) - 1)
        table = rows.assign(
            target=np.nan_to_num(targets[name], nan=UNKNOWN_TARGET).astype(int), probability=probability
        )
        outputs[name] = {"test": Predictions(table, get_finding_classes(name)).apply_threshold(threshold)}
    return ClassifierPredictions(
        splits={"test": outputs["Pneumonia"]["test"].select_labeled()},
        finding_outputs=outputs,
        info=RunInfo(sites=("adults", "children")),
    )


@pytest.fixture(scope="module")
def metrics(predictions):
    return RunMetrics[ClassificationMetrics].model_validate(compute_metrics(predictions).model_dump())


@pytest.fixture(scope="module")
def model(metrics, predictions):
    """Any classifier, with the metadata of a multi-label model for these predictions."""
    model = load("builtin", device="cpu")
    others = {name: FindingMetadata(threshold=threshold) for name, threshold in list(THRESHOLDS.items())[1:]}
    metadata = model.metadata.replace(findings=tuple(THRESHOLDS), other_findings=others)
    return model.replace_metadata(**dict(attach_internal_metrics(metadata, metrics, predictions)))


def test_each_finding_is_evaluated_where_it_is_known(predictions, metrics):
    findings, table = metrics.test.findings, make_csv_tables(predictions)["predictions.csv"]
    assert {name: finding.n for name, finding in findings.items()} == {"Pneumonia": 250, "Effusion": 200, "Mass": 200}
    assert findings["Pneumonia"].auroc == metrics.test.auroc
    known = table[table.label_Effusion != ""]
    assert findings["Effusion"].auroc.value == pytest.approx(
        roc_auc_score(known.label_Effusion == "EFFUSION", known.probability_Effusion)
    )
    assert findings["Effusion"].sensitivity.value == pytest.approx(
        recall_score(known.label_Effusion, known.prediction_Effusion, pos_label="EFFUSION")
    )
    assert findings["Effusion"].threshold == 0.3
    assert not findings["Mass"].auroc.defined
    assert findings["Mass"].specificity.defined


def test_csv_has_every_image_and_its_key(predictions):
    table = make_csv_tables(predictions)["predictions.csv"]
    assert table.key.tolist() == [f"{index:05}" for index in range(300)]
    assert (table.label == "").tolist() == [False] * 250 + [True] * 50
    for column in ("label", "probability", "prediction"):
        assert table[column].tolist() == table[f"{column}_Pneumonia"].tolist()
    assert set(table.label_Hernia) == {""}
    assert table.probability_Hernia.notna().all()


def test_each_known_view_has_metrics(predictions, metrics):
    assert list(metrics.test.views) == list(metrics.test.findings["Effusion"].views) == ["AP", "PA"]
    for view, view_metrics in metrics.test.views.items():
        rows = predictions.final.rows[predictions.final.rows.view == view]
        assert view_metrics.auroc.value == pytest.approx(roc_auc_score(rows.target, rows.probability))


def test_abstentions_are_listed_with_reasons(predictions, metrics):
    assert list(metrics.test.abstentions.items()) == [("lateral", 3), ("inverted", 2)]
    assert predictions.abstained_rows.path.tolist() == [f"{index}.png" for index in range(5)]


def test_cohort_counts_each_finding(predictions):
    rows = predictions.finding_outputs["Pneumonia"]["test"].rows
    rows = rows.assign(label=rows.target.map({-1: "", 0: "NO", 1: "YES"}), finding="", patient="")
    counts = describe_cohort(rows, ("NO", "YES"))["test"].counts
    assert list(counts["label"]) == ["NO", "YES", "unknown"]
    assert counts["positive"]["Effusion"] == rows["finding:Effusion"].sum()
    assert counts["not labeled"] == {"Pneumonia": 50, "Effusion": 100, "Mass": 100, "Hernia": 300}


def test_internal_metrics_are_stored_per_finding_and_site(model, metrics):
    adults, children = model.metadata.internal_metrics.sites
    assert (adults.site, adults.n, children.n, children.ages) == ("adults", 150, 100, None)
    assert adults.ages == pytest.approx((20, 80), abs=5)
    effusion = model.metadata.other_findings["Effusion"].internal_metrics
    assert (effusion.site, effusion.auroc) == ("adults", metrics.test.findings["Effusion"].auroc.value)
    assert model.metadata.other_findings["Hernia"].internal_metrics is None
    assert type(model.metadata).model_validate(model.metadata.model_dump()).internal_metrics.sites == [adults, children]


def test_adults_are_compared_with_adults_at_the_threshold_in_use(model, predictions):
    selected = select_comparable_metrics(model.replace_metadata(threshold=0.77), pd.Series([45, 60, 90, np.nan]))
    positives = predictions.final.rows.query("site == 'adults' and target == 1")
    assert selected.site == "adults"
    assert selected.sensitivity == pytest.approx((positives.probability >= 0.77).mean())


@pytest.mark.parametrize("ages", [[np.nan, np.nan], [2.0, 4.0]])
def test_cohort_without_matching_site_is_compared_with_each(model, ages):
    assert [site.site for site in select_comparable_metrics(model, pd.Series(ages)).sites] == ["adults", "children"]


def test_paired_difference_is_narrower_than_either_interval():
    before = make_gaussian_predictions(150, 150, distance=1)
    after = make_gaussian_predictions(150, 150, distance=1.3)  # the same noise
    metrics = compute_metrics(ClassifierPredictions(splits={"test": after}, init_model=before))
    for key in ("accuracy", "sensitivity", "specificity", "auroc"):
        difference, estimate = metrics.difference.get_estimate(key), metrics.test.get_estimate(key)
        assert difference.value == pytest.approx(estimate.value - metrics.before.get_value(key))
        assert difference.high - difference.low < estimate.high - estimate.low
    assert metrics.difference.auroc.low > 0


def test_repeated_images_do_not_narrow_paired_difference():
    tables = [make_gaussian_predictions(40, 40, distance=1, seed=seed) for seed in (0, 1)]
    repeated = [replace(table, rows=pd.concat([table.rows] * 5)) for table in tables]
    expected, actual = compare_predictions(*tables), compare_predictions(*repeated)
    for key in ("sensitivity", "auroc"):
        assert actual.get_estimate(key).low == pytest.approx(expected.get_estimate(key).low, abs=0.02)
