"""The pooled intervals of a cross-validation, and the ranking of suspect labels."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import norm
from sklearn.metrics import roc_auc_score

from pneumo.checkpoints.metadata import ModelMetadata
from pneumo.cli.hydra_app import load_config
from pneumo.config.problem import ProblemType
from pneumo.data.splits import split_fold
from pneumo.evaluation.folds import inflate_interval, rank_suspect_labels
from pneumo.evaluation.predictions import Predictions
from pneumo.inference.postprocessing import Postprocessor
from pneumo.metrics.estimates import Estimate
from pneumo.metrics.intervals import compute_auroc_interval, estimate_proportion
from pneumo.training.calibration import calibrate_classifier
from sample_table_factory import DATA_CONFIG, make_folds, make_sample_table


def simulate_studies(separation, feature_count, study_count, *overrides):
    """Cross-validate a linear model on Gaussian features of 300 images, whose true metrics have a closed form.

    Yield for each study the AUROC, the sensitivity and the specificity, each as its uninflated estimate and its true
    value for the five models.
    """
    rng = np.random.default_rng(0)
    rows = make_sample_table(300, has_test_set=False)
    rows = make_folds(rows.assign(digest=rows.path, target=pd.factorize(rows.patient)[0] % 5 // 3), 5)
    splits = [split_fold(rows, fold, 5, DATA_CONFIG).split.to_numpy() for fold in range(5)]
    labels, patients = rows.target.to_numpy(), rows.group.to_numpy()
    metadata = ModelMetadata.model_construct(
        classes=("NORMAL", "PNEUMONIA"), config=load_config("data=demo", *overrides), problem_type=ProblemType.BINARY
    )
    for _ in range(study_count):
        # Half of the variance is between patients.
        images = (rng.normal(size=(300, feature_count)) + rng.normal(size=(300, feature_count))[patients]) / np.sqrt(2)
        images[:, 0] += separation * labels
        probabilities, predicted, models = np.zeros(300), np.zeros(300, bool), []
        for split in splits:
            train, val, test = (split == name for name in ("train", "val", "test"))
            weights = images[train & (labels == 1)].mean(0) - images[train & (labels == 0)].mean(0)
            scores = images @ weights[:, None]
            calibrated = calibrate_classifier(metadata, rows[val], scores[val])
            probabilities[test] = (
                Postprocessor(calibrated).compute_probabilities(torch.from_numpy(scores[test]))[0].numpy()
            )
            predicted[test] = probabilities[test] >= calibrated.threshold
            slope, negative_mean = calibrated.calibration.slope, calibrated.calibration.intercept
            cutoff = np.log(calibrated.threshold / (1 - calibrated.threshold))
            models.append(
                [
                    negative_mean,
                    negative_mean + slope * separation * weights[0],
                    slope * np.linalg.norm(weights),
                    cutoff,
                ]
            )
        negative_mean, positive_mean, std, cutoff = np.array(models).T
        true_auroc = norm.cdf((positive_mean[:, None] - negative_mean) / np.hypot(std[:, None], std)).mean()
        auroc = Estimate(roc_auc_score(labels, probabilities), *compute_auroc_interval(labels, probabilities, patients))
        yield [
            (auroc, true_auroc),
            (
                estimate_proportion(predicted[labels == 1], patients[labels == 1]),
                norm.sf(cutoff, positive_mean, std).mean(),
            ),
            (
                estimate_proportion(~predicted[labels == 0], patients[labels == 0]),
                norm.cdf(cutoff, negative_mean, std).mean(),
            ),
        ]


def compute_coverage(studies):
    inflated = [[(inflate_interval(estimate), true) for estimate, true in study] for study in studies]
    return np.mean([[estimate.low <= true <= estimate.high for estimate, true in study] for study in inflated], 0)


@pytest.mark.parametrize("prevalence", ["0.5", "validation"])
def test_random_labels_give_chance_auroc_and_nominal_coverage(prevalence):
    studies = list(simulate_studies(0, 30, 80, f"prevalence={prevalence}"))
    assert np.mean([auroc.value for (auroc, _), *_ in studies]) == pytest.approx(0.5, abs=0.02)
    assert compute_coverage(studies).min() >= 0.92


def test_pooled_intervals_cover_a_weak_signal():
    assert compute_coverage(list(simulate_studies(1, 100, 100))).min() >= 0.92


def test_suspects_are_ranked_by_label_probability():
    rows = pd.DataFrame(
        [[0, 0.8, 0.15, 0.05], [1, 0.1, 0.3, 0.6], [2, 0.9, 0.09, 0.01], [0, 0.1, 0.7, 0.2]],
        columns=["target", "probability_0", "probability_1", "probability_2"],
    )
    ranked = rank_suspect_labels(Predictions(rows.assign(site="north"), ("NORMAL", "BACTERIAL", "VIRAL")), 0.5)
    assert ranked.index.tolist() == [2, 3, 1, 0]
    assert ranked.other.tolist() == ["NORMAL", "BACTERIAL", "VIRAL", "BACTERIAL"]


def test_uninformative_score_ranks_the_rarer_label_of_a_site_first():
    rows = pd.DataFrame({"site": ["north"] * 98 + ["south"] * 98, "probability_0": 0.5, "probability_1": 0.5})
    rows["target"] = [0] * 19 + [1] * 79 + [0] * 89 + [1] * 9
    ranked = rank_suspect_labels(Predictions(rows, ("NORMAL", "PNEUMONIA")), 0.5)
    assert ranked.label_probability.round(9).value_counts(sort=False).to_dict() == {0.1: 9, 0.2: 19, 0.8: 79, 0.9: 89}


def test_probabilities_with_the_data_prior_are_not_adjusted_again():
    rows = pd.DataFrame({"target": [0] * 26 + [1] * 74, "probability": [0.3] * 26 + [0.9] * 74, "site": "north"})
    rows = rows.assign(probability_0=1 - rows.probability, probability_1=rows.probability)
    ranked = rank_suspect_labels(Predictions(rows, ("NORMAL", "PNEUMONIA")), None, has_data_prior=True)
    assert ranked.label_probability.tolist() == pytest.approx([0.7] * 26 + [0.9] * 74)
