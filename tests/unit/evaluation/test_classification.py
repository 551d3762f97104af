"""Classification metrics, from simulated predictions."""

import math

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit
from sklearn import metrics as reference
from sklearn.linear_model import LogisticRegression

from pneumo.evaluation.classification import compute_classification_metrics, compute_split_metrics
from pneumo.evaluation.metrics import make_csv_tables
from pneumo.evaluation.predictions import Predictions
from pneumo.evaluation.robustness import compute_robust_auroc
from pneumo.evaluation.run_predictions import ClassifierPredictions
from pneumo.metrics.classification import compute_stratified_auroc
from prediction_factory import (
    BINARY_CLASSES,
    make_gaussian_predictions,
    make_report,
    make_rows,
    make_study_predictions,
    make_three_class_predictions,
)


def evaluate(predictions, **info):
    return make_report({"test": predictions}, **info)


def test_metrics_match_scikit_learn():
    predictions = make_gaussian_predictions(30, 50, distance=1.5, threshold=0.6)
    labels, probabilities = predictions.rows.target, predictions.rows.probability
    predicted, actual = probabilities >= 0.6, compute_classification_metrics(predictions)
    expected = {
        "accuracy": reference.accuracy_score(labels, predicted),
        "balanced_accuracy": reference.balanced_accuracy_score(labels, predicted),
        "precision": reference.precision_score(labels, predicted),
        "sensitivity": reference.recall_score(labels, predicted),
        "specificity": reference.recall_score(labels, predicted, pos_label=0),
        "f1": reference.f1_score(labels, predicted),
        "auroc": reference.roc_auc_score(labels, probabilities),
        "brier": np.mean((probabilities - labels) ** 2),
    }
    for key, value in expected.items():
        assert actual.get_estimate(key).low < actual.get_estimate(key).value == pytest.approx(value), key
        assert actual.get_estimate(key).high > value


def test_pooled_folds_keep_their_thresholds(tmp_path):
    folds = [
        make_gaussian_predictions(40, 40, threshold=t, seed=n, group=np.arange(80) + 80 * n)
        for n, t in enumerate([0.1, 0.8])
    ]
    metrics, report = evaluate(Predictions.concatenate(folds))
    actual = sum((fold.rows.probability[:40] >= fold.threshold).sum() for fold in folds)
    assert metrics.test.sensitivity.value == actual / 80
    assert metrics.threshold is None
    assert list(
        make_csv_tables(ClassifierPredictions(splits={"test": Predictions.concatenate(folds)}))[
            "predictions.csv"
        ].threshold.unique()
    ) == [0.1, 0.8]
    report.write(tmp_path)


def test_duplicates_count_once_in_intervals():
    once = make_gaussian_predictions(20, 20, distance=1)
    actual, thrice = (
        compute_classification_metrics(once),
        compute_classification_metrics(Predictions.concatenate([once] * 3)),
    )
    for key in ("accuracy", "balanced_accuracy", "sensitivity", "auroc"):
        assert thrice.get_estimate(key).low == pytest.approx(actual.get_estimate(key).low)


def test_small_site_has_small_weight():
    large = make_gaussian_predictions(200, 200, distance=3.5)
    wrong = make_gaussian_predictions(1, 1, distance=-9, site="tiny", group=[900, 901])
    alone = reference.roc_auc_score(large.labels, large.probabilities)
    both = Predictions(pd.concat([large.rows, wrong.rows], ignore_index=True), BINARY_CLASSES)
    actual = compute_classification_metrics(both)
    assert actual.auroc.value == pytest.approx(alone, abs=0.003) and actual.auroc.low > 0.97
    assert actual.balanced_accuracy.value > 0.93
    assert compute_stratified_auroc(both.sites, both.labels, both.probabilities) == actual.auroc.value
    assert compute_robust_auroc(
        dict.fromkeys(["zoomed", "turned", "darker", "brighter", "noisy", "clahe"], both)
    ) == pytest.approx(actual.auroc.value)


def test_absent_class_has_undefined_metrics():
    predictions = make_three_class_predictions(np.arange(100) % 2)
    by_class = evaluate(predictions)[0].test.by_class
    assert (predictions.rows.predicted == 2).any()
    assert not by_class.classes["viral"].f1.defined and not by_class.classes["viral"].sensitivity.defined
    present = reference.f1_score(predictions.rows.target, predictions.rows.predicted, labels=[0, 1], average="macro")
    assert by_class.macro_f1 == pytest.approx(present)
    only_negatives = compute_classification_metrics(make_gaussian_predictions(0, 30, threshold=0.99))
    assert math.isnan(only_negatives.f1.value) and math.isnan(only_negatives.precision.value)


def test_robust_auroc_penalizes_score_shift():
    """Each kind of copy is ranked perfectly, but a darker negative outscores a brighter positive: 1 pair in 4."""

    def make_pair(negative, positive):
        return Predictions(make_rows([0, 1], probability=[negative, positive]), BINARY_CLASSES)

    changed = {"darker": make_pair(0.6, 0.9), "brighter": make_pair(0.1, 0.4), "border_only": make_pair(0.9, 0.1)}
    assert compute_robust_auroc(changed) == 0.75


def test_calibration_slope_matches_scikit_learn():
    predictions = make_study_predictions()
    labels, log_odds = predictions.labels, logit(predictions.probabilities)
    actual = compute_split_metrics(predictions, per_site=False)
    fitted = LogisticRegression(alpha=1e-12, tol=1e-10).fit(log_odds[:, None], labels)
    assert actual.calibration_slope.value == pytest.approx(fitted.coef_[0, 0], abs=1e-4)
    # At the most likely intercept, the shifted probabilities add up to the number of positives.
    assert expit(log_odds + actual.calibration_intercept.value).sum() == pytest.approx(labels.sum(), abs=1e-3)


def test_net_benefit_matches_hand_calculation():
    predictions = make_study_predictions(5).assign(target=[1, 1, 0, 0, 0], probability=[0.9, 0.1, 0.6, 0.2, 0.1])
    curve = compute_split_metrics(predictions, per_site=False).decision_curve
    index = curve["thresholds"].index(0.2)
    assert curve["model"][index] == pytest.approx((1 - 2 / 4) / 5)
    assert curve["treat_all"][index] == pytest.approx((2 - 3 / 4) / 5)
