"""The selection of an estimator."""

import numpy as np

from pneumo.cli.hydra_app import load_config
from pneumo.models.classical import LabeledFeatures
from pneumo.training.estimators import _search_grid


def test_auroc_selects_candidate_when_every_f1_is_zero():
    labels = (np.arange(200) < 4).astype(int)
    features = np.random.default_rng(0).normal(size=(200, 1)) + labels[:, None]
    # With every image as a neighbor, all scores are equal.
    config = load_config("data=demo", "model=knn", "model.params.n_neighbors=[200,40]")
    best, record = _search_grid(config, LabeledFeatures(features, labels), LabeledFeatures(features, labels))
    assert [trial["val_f1"] for trial in record["trials"]] == [0, 0]
    assert best.params == {"n_neighbors": 40}
