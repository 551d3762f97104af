"""A fitted scikit-learn pipeline as plain arrays, so that its scores do not depend on scikit-learn's version.

The stored form is an `.npz` archive without pickles. Its entry `params` is JSON: `kind` selects the scoring function,
and the other keys are hyperparameters. `pneumo.models.classical.dump_pipeline` writes it.
"""

import io
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np

from pneumo.utils.errors import PneumoError

KNN_PARAMS = ("n_neighbors", "weights", "algorithm", "leaf_size", "metric", "p", "metric_params")
LEAF = -1  # the child index of a leaf node


@dataclass
class ArrayPipeline:
    """A feature transform (PCA or standardization), followed by a classifier."""

    params: dict[str, Any]
    arrays: dict[str, np.ndarray]

    def transform_features(self, features: np.ndarray) -> np.ndarray:
        """Apply the feature transform to the N×D `features`, in their dtype."""
        mean = self.arrays["mean"].astype(features.dtype)
        if "components" in self.arrays:
            projection = self.arrays["components"].T
            return features @ projection - mean[None] @ projection
        return (features - mean) / self.arrays["scale"].astype(features.dtype)

    def score_transformed(self, features: np.ndarray) -> np.ndarray:
        """Score the transformed `features`: one column for two classes, else one logit per class."""
        scorers: dict[str, Callable[[np.ndarray], np.ndarray]] = {
            "linear": self._score_linear,
            "svm": self._score_svm,
            "forest": self._score_forest,
            "knn": self._score_knn,
        }
        return scorers[self.params["kind"]](features)

    def _score_linear(self, features: np.ndarray) -> np.ndarray:
        return features @ self.arrays["coef"].T + self.arrays["intercept"]

    def _score_svm(self, features: np.ndarray) -> np.ndarray:
        """Compute `SVC.decision_function`, from one decision value per pair of classes."""
        kernel, dual_coef = self._compute_kernel(features.astype(np.float64)), self.arrays["dual_coef"]
        class_count = len(self.arrays["n_support"])
        support_labels = np.repeat(np.arange(class_count), self.arrays["n_support"])
        first, second = np.array(list(combinations(range(class_count), 2))).T
        pair_coef = dual_coef[second - 1] * (support_labels == first[:, None])
        pair_coef += dual_coef[first] * (support_labels == second[:, None])
        decisions = kernel @ pair_coef.T + self.arrays["intercept"]
        if class_count == 2 or self.params["decision_function_shape"] == "ovo":
            return decisions
        is_first, is_second = np.eye(class_count)[first], np.eye(class_count)[second]
        votes = (decisions >= 0) @ is_first + (decisions < 0) @ is_second
        confidence = decisions @ (is_first - is_second)
        return votes + confidence / (3 * (np.abs(confidence) + 1))  # within ±1/3, so it only breaks ties

    def _compute_kernel(self, features: np.ndarray) -> np.ndarray:
        kernel, gamma, coef0 = self.params["kernel"], self.params["gamma"], self.params["coef0"]
        if kernel == "precomputed":
            return features[:, self.arrays["support"]]
        vectors = self.arrays["support_vectors"]
        products = features @ vectors.T
        if kernel == "rbf":
            squared_distances = np.square(features).sum(1)[:, None] + np.square(vectors).sum(1) - 2 * products
            return np.exp(-gamma * squared_distances)
        if kernel == "poly":
            return (gamma * products + coef0) ** self.params["degree"]
        return np.tanh(gamma * products + coef0) if kernel == "sigmoid" else products

    def _score_forest(self, features: np.ndarray) -> np.ndarray:
        """Descend all trees at once. Their nodes are concatenated, and child indices are relative to each root."""
        left, right, feature, threshold = (self.arrays[key] for key in ("left", "right", "feature", "threshold"))
        node_counts = self.arrays["node_counts"]
        roots = np.tile(np.cumsum(node_counts) - node_counts, (len(features), 1))
        nodes = roots.copy()
        features = features.astype(np.float32)  # as in training
        while (is_internal := left[nodes] != LEAF).any():
            parents, row_indices = nodes[is_internal], is_internal.nonzero()[0]
            goes_left = features[row_indices, feature[parents]] <= threshold[parents]
            children = roots[is_internal] + np.where(goes_left, left[parents], right[parents])
            if (children <= parents).any():
                raise ValueError("a tree has a cycle")
            nodes[is_internal] = children
        return convert_probabilities(self.arrays["value"][nodes].mean(1))

    def _score_knn(self, features: np.ndarray) -> np.ndarray:
        return convert_probabilities(self._knn.predict_proba(features))

    @cached_property
    def _knn(self) -> Any:
        """Fitting only indexes the training set, so scikit-learn's public API restores the model."""
        from sklearn.neighbors import KNeighborsClassifier  # slow to import

        estimator = KNeighborsClassifier(**{name: self.params[name] for name in KNN_PARAMS})
        return estimator.fit(self.arrays["train_features"], self.arrays["train_labels"])


def convert_probabilities(probabilities: np.ndarray) -> np.ndarray:
    """Convert N×K class `probabilities` to scores: the positive column for K=2, else smoothed log-probabilities."""
    probabilities = probabilities.round(12)  # removes the effect of the summation order
    return probabilities[:, 1:] if probabilities.shape[1] == 2 else np.log(probabilities + 0.01)


def load_pipeline(data: bytes) -> ArrayPipeline:
    """Read the archive `data`, and validate it by scoring one row. No code in it can run."""
    try:
        arrays = dict(np.load(io.BytesIO(data), allow_pickle=False))
        pipeline = ArrayPipeline(json.loads(arrays.pop("params").item()), arrays)
        compute_pipeline_scores(pipeline, np.ones((1, len(arrays["mean"])), np.float32))
    except Exception as error:  # zipfile, NumPy and scikit-learn each have their own error classes
        raise PneumoError("the stored pipeline is damaged, or has contents that pneumo does not write") from error
    return pipeline


def compute_pipeline_scores(pipeline: ArrayPipeline, features: np.ndarray) -> np.ndarray:
    """Score the N×D `features` with `pipeline`: one column for two classes, else one logit per class."""
    return pipeline.score_transformed(pipeline.transform_features(features))
