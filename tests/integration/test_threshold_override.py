import pytest
from scipy.special import expit, logit

from pneumo import load
from pneumo.inference.loading import get_internal_metrics
from support import read_csv, read_metrics


@pytest.mark.parametrize("prevalence", [None, 0.1])
def test_internal_metrics_follow_the_threshold_override(svm_run, prevalence):
    rows = read_csv(svm_run / "predictions.csv").query("split == 'test'")
    cutoff = rows.probability[rows.label == "PNEUMONIA"].median() + 1e-6
    threshold_override = float(expit(logit(cutoff) + logit(prevalence or 0.5)))
    metrics = get_internal_metrics(load(svm_run, threshold=threshold_override, prevalence=prevalence))
    positive_rates = (rows.probability >= cutoff).groupby(rows.label).mean()
    assert (metrics.sensitivity, metrics.specificity) == pytest.approx(
        (positive_rates["PNEUMONIA"], 1 - positive_rates["NORMAL"])
    )
    assert metrics.sensitivity != read_metrics(svm_run)["test"]["sensitivity"]
    default_metrics = get_internal_metrics(load(svm_run, prevalence=prevalence))
    assert default_metrics.sensitivity == read_metrics(svm_run)["test"]["sensitivity"]
