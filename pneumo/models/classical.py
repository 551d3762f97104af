"""scikit-learn classifiers on feature vectors: grid search, scoring and serialization."""

import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.special import expit, softmax
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import ParameterGrid
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from pneumo.metrics.calibration import compute_positive_logit
from pneumo.metrics.classification import compute_auroc, compute_f1
from pneumo.models.pipeline import KNN_PARAMS, ArrayPipeline, convert_probabilities
from pneumo.utils.errors import PneumoError


class GradientLogistic(ClassifierMixin, BaseEstimator):
    """Logistic regression by full-batch gradient descent on scikit-learn's objective, until gradients are < `tol`."""

    def __init__(self, learning_rate: float = 0.1, C: float = 1.0, tol: float = 1e-4, max_iter: int = 1000) -> None:
        self.learning_rate = learning_rate
        self.C = C
        self.tol = tol
        self.max_iter = max_iter

    def fit(self, features: np.ndarray, labels: np.ndarray) -> Self:
        self.classes_ = np.unique(labels)
        is_binary = len(self.classes_) == 2
        targets = labels if is_binary else np.eye(len(self.classes_))[labels]
        weights = np.zeros((features.shape[1], *targets.shape[1:]), features.dtype)
        bias = np.zeros(targets.shape[1:], features.dtype)
        path = []  # the weights after each step, with the bias as their last row
        for _ in range(self.max_iter):
            logits = features @ weights + bias
            probabilities = expit(logits) if is_binary else softmax(logits, 1)
            errors = ((probabilities - targets) / len(labels)).astype(features.dtype)
            weight_gradient = features.T @ errors + weights / (self.C * len(labels))
            bias_gradient = errors.sum(0)
            weights = weights - self.learning_rate * weight_gradient
            bias = bias - self.learning_rate * bias_gradient
            path.append(np.concatenate([weights, bias[None]]))
            if max(np.abs(weight_gradient).max(), np.abs(bias_gradient).max()) < self.tol:
                break
        self.path_ = np.array(path)
        self.coef_, self.intercept_ = np.atleast_2d(weights.T), np.atleast_1d(bias)
        return self

    def decision_function(self, features: np.ndarray, step: int = -1) -> np.ndarray:
        return features @ self.path_[step, :-1] + self.path_[step, -1]

    def predict(self, features: np.ndarray, step: int = -1) -> np.ndarray:
        scores = self.decision_function(features, step)
        return (scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(1)

    def staged_predict(self, features: np.ndarray) -> Iterator[np.ndarray]:
        return (self.predict(features, step) for step in range(len(self.path_)))


ESTIMATORS = {
    "logistic": LogisticRegression(),
    "gradient_logistic": GradientLogistic(),
    "knn": KNeighborsClassifier(algorithm="brute"),
    "svm": SVC(),
    "forest": RandomForestClassifier(),
}


@dataclass
class LabeledFeatures:
    """The N×D features of a split, and their N class indices."""

    features: np.ndarray
    labels: np.ndarray

    def compute_f1(self, predictions: np.ndarray) -> float:
        """Compute the F1 of the predicted class indices `predictions`."""
        return compute_f1(self.labels, predictions, self.labels.max() + 1)

    def compute_auroc(self, estimator: BaseEstimator) -> float:
        """Compute the AUROC of `estimator`, for the first class against the others."""
        return compute_auroc(
            (self.labels > 0).astype(int), compute_positive_logit(compute_scores(estimator, self.features))
        )


@dataclass
class Trial:
    """One fitted candidate of a grid search."""

    estimator: BaseEstimator
    params: dict[str, Any]
    train_f1: float
    val_f1: float


def expand_grid(params: dict[str, Any], train_count: int) -> list[dict[str, Any]]:
    """Expand the lists in `params` to a grid, without `n_neighbors` above the training set size `train_count`."""
    grid = {key: value if isinstance(value, list) else [value] for key, value in params.items()}
    if empty_keys := [key for key, values in grid.items() if not values]:
        raise PneumoError(f"model.params.{empty_keys[0]} is an empty list")
    if "n_neighbors" in grid:  # if no value is valid, scikit-learn raises the error
        valid_values = [k for k in grid["n_neighbors"] if not isinstance(k, int) or k <= train_count]
        grid["n_neighbors"] = valid_values or grid["n_neighbors"]
    return list(ParameterGrid(grid))


def fit_candidate(
    name: str, params: dict[str, Any], train: LabeledFeatures, val: LabeledFeatures, seed: int, threads: int
) -> Trial:
    """Fit the estimator `name` with `params` on `train`, and compute its F1 on `train` and `val`.

    F1 uses the estimator's decision rule. `seed` and `threads` go to the estimators that accept them.
    """
    if name not in ESTIMATORS:
        raise PneumoError(f"model.estimator must be one of {', '.join(ESTIMATORS)}")
    fixed_params = {"forest": {"random_state": seed, "n_jobs": threads}, "logistic": {"random_state": seed}}
    try:
        arguments = _convert_c_to_alpha(params) if name == "logistic" else params
        estimator = clone(ESTIMATORS[name]).set_params(**(fixed_params.get(name, {}) | arguments))
        estimator.fit(train.features, train.labels)
        scores = [split.compute_f1(estimator.predict(split.features)) for split in (train, val)]
    except (ValueError, TypeError) as error:
        raise PneumoError(f"model.params: {error}") from None
    return Trial(estimator, params, *scores)


def _convert_c_to_alpha(params: dict[str, Any]) -> dict[str, Any]:
    """`LogisticRegression` takes the regularization strength `alpha`, which is 1/C."""
    if "C" not in params:
        return params
    if "alpha" in params:
        raise ValueError("alpha is 1/C, so only one of them can be set: add '~model.params.C' to use alpha")
    if not (isinstance(params["C"], int | float) and params["C"] > 0):
        raise ValueError(f"C must be a positive number, got {params['C']!r}")
    return {key: value for key, value in params.items() if key != "C"} | {"alpha": 1 / params["C"]}


def compute_scores(estimator: BaseEstimator, features: np.ndarray) -> np.ndarray:
    """Score `features` with the fitted `estimator`: one column for two classes, else one logit per class."""
    if hasattr(estimator, "decision_function"):
        return estimator.decision_function(features).reshape(len(features), -1)
    return convert_probabilities(estimator.predict_proba(features))


def dump_pipeline(transform: PCA | StandardScaler, estimator: BaseEstimator, train: LabeledFeatures) -> bytes:
    """Serialize a pipeline for `load_pipeline`, from scikit-learn's public attributes only.

    Args:
        transform: The fitted feature transform.
        estimator: The fitted classifier.
        train: The transformed training set on which `estimator` was fitted.
    """
    params, arrays = _extract_classifier(estimator, train)
    arrays["mean"] = transform.mean_
    if isinstance(transform, PCA):
        arrays["components"] = transform.components_
    else:
        arrays["scale"] = transform.scale_ if transform.with_std else np.ones(1)
    # A later scikit-learn may add a parameter that changes how an estimator scores.
    sample = train.features[:256]
    expected, actual = compute_scores(estimator, sample), ArrayPipeline(params, arrays).score_transformed(sample)
    tolerance = 1e-4 * max(1, np.abs(expected).max())
    if not np.allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=True):
        raise PneumoError("model.params: a stored pipeline cannot reproduce the scores of these parameters")
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, params=json.dumps(params), **arrays)
    return buffer.getvalue()


def _extract_classifier(estimator: BaseEstimator, train: LabeledFeatures) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the hyperparameters and the arrays of an `ArrayPipeline`."""
    params = estimator.get_params()
    if isinstance(estimator, KNeighborsClassifier):
        arrays = {"train_features": train.features, "train_labels": train.labels}
        return {"kind": "knn", **{name: params[name] for name in KNN_PARAMS}}, arrays
    if isinstance(estimator, SVC):
        gamma = params["gamma"]
        if isinstance(gamma, str):  # the resolved value is private, so follow its documented definition
            variance = train.features.astype(np.float64).var() if gamma == "scale" else 1
            gamma = 1 / (train.features.shape[1] * variance) if variance else 1
        params = {name: params[name] for name in ("kernel", "degree", "coef0", "decision_function_shape")}
        names = ("support", "support_vectors", "n_support", "dual_coef", "intercept")
        return {"kind": "svm", "gamma": gamma, **params}, {name: getattr(estimator, f"{name}_") for name in names}
    if isinstance(estimator, RandomForestClassifier):
        trees = [member.tree_ for member in estimator.estimators_]
        return {"kind": "forest"}, {
            "node_counts": np.array([tree.node_count for tree in trees]),
            "left": np.concatenate([tree.children_left for tree in trees], dtype=np.int32),
            "right": np.concatenate([tree.children_right for tree in trees], dtype=np.int32),
            "feature": np.concatenate([tree.feature for tree in trees], dtype=np.int32),
            "threshold": np.concatenate([tree.threshold for tree in trees]),
            "value": np.concatenate([tree.value[:, 0] for tree in trees]),
        }
    return {"kind": "linear"}, {"coef": estimator.coef_, "intercept": estimator.intercept_}
