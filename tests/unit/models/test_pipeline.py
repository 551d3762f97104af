"""Stored pipelines against the scikit-learn estimators from which they were made."""

import io
import json

import numpy as np
import pytest
from scipy.special import expit
from sklearn.decomposition import PCA
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from pneumo.models.classical import LabeledFeatures, compute_scores, dump_pipeline, fit_candidate
from pneumo.models.pipeline import compute_pipeline_scores, load_pipeline
from pneumo.utils.errors import PneumoError

ESTIMATORS = [
    ("logistic", {"C": 0.1}),
    ("logistic", {"fit_intercept": False, "class_weight": "balanced"}),
    ("gradient_logistic", {"max_iter": 20}),
    ("knn", {"n_neighbors": 7}),
    ("knn", {"weights": "distance", "metric": "cosine"}),
    ("knn", {"algorithm": "kd_tree", "p": 1}),
    ("knn", {"metric_params": {"w": [1, 2, 3, 4, 5, 6]}}),
    ("svm", {"kernel": "rbf", "C": 10}),
    ("svm", {"kernel": "poly", "degree": 2, "coef0": 1, "gamma": "auto"}),
    ("svm", {"kernel": "sigmoid", "gamma": 0.01, "coef0": 0.5}),
    ("svm", {"kernel": "linear", "class_weight": "balanced", "decision_function_shape": "ovo"}),
    ("forest", {"n_estimators": 7}),
    ("forest", {"n_estimators": 3, "max_leaf_nodes": 6, "class_weight": "balanced_subsample"}),
    ("forest", {"n_estimators": 2, "min_samples_split": 1000}),
]
TRANSFORMS = {
    "pca": lambda: PCA(6, random_state=0),
    "standardized": StandardScaler,
    "centered": lambda: StandardScaler(with_std=False),
}


def generate_data(class_count, seed):
    labels = np.arange(60) % class_count
    features = np.random.default_rng(seed).normal(2, [1, 2, 1, 3, 1, 1], (60, 6)) + np.eye(6)[labels] * 2
    return LabeledFeatures(features.astype(np.float32), labels)


def fit_estimator(name, params, train):
    return fit_candidate(name, params, train, train, seed=0, threads=1).estimator


def fit_pipeline(name, params, transform_name="pca", class_count=2):
    data = generate_data(class_count, seed=0)
    transform = TRANSFORMS[transform_name]().fit(data.features)
    train = LabeledFeatures(transform.transform(data.features), data.labels)
    return transform, fit_estimator(name, params, train), train


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("transform_name", TRANSFORMS)
@pytest.mark.parametrize(("name", "params"), ESTIMATORS)
def test_stored_pipeline_matches_scikit_learn(name, params, transform_name, class_count):
    transform, estimator, train = fit_pipeline(name, params, transform_name, class_count)
    features = generate_data(class_count, seed=1).features
    actual = compute_pipeline_scores(load_pipeline(dump_pipeline(transform, estimator, train)), features)
    np.testing.assert_allclose(actual, compute_scores(estimator, transform.transform(features)), atol=1e-5)


def test_dump_rejects_an_estimator_whose_scores_it_cannot_reproduce():
    class ShiftedSVC(SVC):
        def decision_function(self, features):
            return super().decision_function(features) + 1

    transform, _, train = fit_pipeline("svm", {})
    with pytest.raises(PneumoError, match="cannot reproduce"):
        dump_pipeline(transform, ShiftedSVC().fit(train.features, train.labels), train)


@pytest.mark.parametrize(
    "corrupt_arrays",
    [
        lambda arrays: {"mean": np.array([print], object)},
        lambda arrays: {"params": json.dumps({"kind": "eval"})},
        lambda arrays: {"left": arrays["left"] * 0, "right": arrays["right"] * 0},
        lambda arrays: {"feature": arrays["feature"] + 100},
    ],
    ids=["pickle", "unknown_kind", "cycle", "feature_out_of_range"],
)
def test_load_rejects_a_corrupt_archive(corrupt_arrays):
    arrays = dict(np.load(io.BytesIO(dump_pipeline(*fit_pipeline("forest", {"n_estimators": 2})))))
    buffer = io.BytesIO()
    np.savez(buffer, **(arrays | corrupt_arrays(arrays)))
    with pytest.raises(PneumoError, match="does not write"):
        load_pipeline(buffer.getvalue())


@pytest.mark.parametrize("inverse_strength", [0.01, 1, 10])
def test_logistic_c_is_the_inverse_regularization_strength(inverse_strength):
    train = generate_data(2, seed=0)
    train.features = train.features.astype(np.float64)
    estimator = fit_estimator("logistic", {"C": inverse_strength, "tol": 1e-10, "max_iter": 1000}, train)
    residuals = train.labels - expit(estimator.decision_function(train.features))
    # The gradient of C × (summed log loss) + |w|² / 2 is zero at the optimum.
    np.testing.assert_allclose(estimator.coef_[0], inverse_strength * residuals @ train.features, atol=2e-3)


@pytest.mark.parametrize("params", [{"C": 0}, {"C": "large"}, {"C": 1, "alpha": 2}])
def test_logistic_rejects_invalid_c(params):
    with pytest.raises(PneumoError, match=r"model\.params: .*C"):
        fit_estimator("logistic", params, generate_data(2, seed=0))
