"""AUPRC and likelihood ratios: their values, and the coverage of their intervals."""

import math

import numpy as np
import pytest
from scipy.stats import norm
from sklearn.metrics import average_precision_score, class_likelihood_ratios, precision_score

from pneumo.evaluation.classification import compute_classification_metrics
from pneumo.evaluation.schema import ClassificationMetrics
from pneumo.metrics.intervals import estimate_auprc, estimate_auroc_difference, estimate_proportion, estimate_ratio
from prediction_factory import make_gaussian_predictions


def simulate_cohort(rng, patient_count, prevalence, distance, max_images):
    """Return labels, unit-variance scores and patients. A patient's scores have a correlation of 0.8."""
    patients = np.repeat(np.arange(patient_count), rng.integers(1, max_images + 1, patient_count))
    labels = (rng.random(patient_count) < prevalence).astype(int)[patients]
    noise = math.sqrt(0.8) * rng.normal(size=patient_count)[patients] + math.sqrt(0.2) * rng.normal(size=len(patients))
    return labels, distance * labels + noise, patients


def integrate_auprc(prevalence, distance):
    recalls = (np.arange(20_000) + 0.5) / 20_000
    false_positive_rates = norm.sf(norm.isf(recalls) + distance)
    return np.mean(prevalence * recalls / (prevalence * recalls + (1 - prevalence) * false_positive_rates))


def measure_coverage(patient_count, prevalence, distance, max_images, study_count):
    """Return the fraction of studies whose interval covers the true AUPRC, LR+ and LR−."""
    rng, sensitivity = np.random.default_rng(0), norm.cdf(distance / 2)
    odds = sensitivity / (1 - sensitivity)
    expected, covered = (integrate_auprc(prevalence, distance), odds, 1 / odds), []
    for _ in range(study_count):
        labels, scores, patients = simulate_cohort(rng, patient_count, prevalence, distance, max_images)
        positive_rates = [
            estimate_proportion(scores[labels == label] > distance / 2, patients[labels == label]) for label in (1, 0)
        ]
        estimates = (
            estimate_auprc(labels, scores, patients),
            estimate_ratio(*positive_rates),
            estimate_ratio(*(rate.complement for rate in positive_rates)),
        )
        covered.append(
            [not (each.low > true or each.high < true) for each, true in zip(estimates, expected, strict=True)]
        )
    return np.mean(covered, 0)


@pytest.mark.parametrize("decimals", [1, 8])
def test_values_match_scikit_learn(decimals):
    predictions = make_gaussian_predictions(40, 160, distance=1.5)
    predictions = predictions.assign(probability=predictions.probabilities.round(decimals))
    labels, predicted = predictions.labels, predictions.predicted_labels
    metrics = compute_classification_metrics(predictions)
    assert metrics.auprc.value == pytest.approx(average_precision_score(labels, predictions.probabilities))
    assert metrics.precision.value == pytest.approx(precision_score(labels, predicted))
    assert metrics.npv.value == pytest.approx(precision_score(labels, predicted, pos_label=0))
    ratios = metrics.positive_likelihood_ratio.value, metrics.negative_likelihood_ratio.value
    assert ratios == pytest.approx(class_likelihood_ratios(labels, predicted))


@pytest.mark.parametrize(
    ("patient_count", "prevalence", "distance", "max_images"),
    [(30, 0.5, 2.5, 1), (300, 0.05, 1.8, 1), (150, 0.3, 1.5, 6)],
)
def test_intervals_cover_true_values(patient_count, prevalence, distance, max_images):
    assert (measure_coverage(patient_count, prevalence, distance, max_images, study_count=400) >= 0.93).all()


@pytest.mark.parametrize(("patient_count", "prevalence"), [(30, 0.4), (100, 0.15)])
def test_auroc_difference_covers_true_value_with_few_positives(patient_count, prevalence):
    rng, expected, covered = np.random.default_rng(0), norm.cdf(2.5 / 2**0.5) - norm.cdf(1.5 / 2**0.5), []
    for _ in range(400):
        labels, reference, patients = simulate_cohort(rng, patient_count, prevalence, 1.5, max_images=3)
        scores = 2.5 * labels + 0.8 * (reference - 1.5 * labels) + 0.6 * rng.normal(size=patient_count)[patients]
        difference = estimate_auroc_difference(labels, scores, reference, patients, np.zeros(len(labels)))
        covered.append(difference.low <= expected <= difference.high)
    assert np.mean(covered) >= 0.93


def test_large_sample_ratio_interval_matches_log_method():
    metrics = compute_classification_metrics(make_gaussian_predictions(4000, 6000, distance=2))
    (true_negatives, false_positives), (false_negatives, true_positives) = metrics.confusion
    error = math.sqrt(false_negatives / true_positives / 4000 + true_negatives / false_positives / 6000)
    ratio = metrics.positive_likelihood_ratio
    assert np.log([ratio.value / ratio.low, ratio.high / ratio.value]) == pytest.approx(1.96 * error, rel=0.05)


def test_perfect_predictions_give_one_sided_ratios():
    computed = compute_classification_metrics(make_gaussian_predictions(20, 20, distance=20))
    metrics = ClassificationMetrics.model_validate(computed.model_dump())
    positive, negative = metrics.positive_likelihood_ratio, metrics.negative_likelihood_ratio
    assert not positive.defined
    assert math.isnan(positive.high)
    assert 3 < positive.low < 20 / 3  # the rule of three
    assert (negative.value, negative.low) == (0, 0)
    assert negative.high == pytest.approx(1 / positive.low)
    assert metrics.auprc.low < 0.9 < metrics.auprc.value == 1


def test_single_class_gives_undefined_metrics():
    metrics = compute_classification_metrics(make_gaussian_predictions(0, 20))
    assert not metrics.auprc.defined
    assert not metrics.positive_likelihood_ratio.defined
    assert not metrics.negative_likelihood_ratio.defined
