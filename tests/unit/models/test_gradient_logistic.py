"""Logistic regression by gradient descent."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from pneumo.models.classical import GradientLogistic


def draw_scores(seed, count=80):
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % 3 // 2 ^ 1
    return labels, (rng.normal(size=count) + 2 * labels).round(1)


@pytest.mark.parametrize("classes", [2, 3])
def test_solution_matches_scikit_learn(classes):
    labels, scores = draw_scores(0)
    labels = labels + (classes - 2) * labels * (np.arange(len(labels)) % 2)
    features = np.stack([scores, np.cos(np.arange(len(scores)))], 1)
    ours = GradientLogistic(0.5, tol=1e-7, max_iter=20_000).fit(features, labels)
    theirs = LogisticRegression(tol=1e-9).fit(features, labels)
    assert ours.decision_function(features) == pytest.approx(theirs.decision_function(features), abs=1e-3)
    assert len(ours.path_) < 20_000
