"""Simulated predictions, for testing metrics and reports without a model."""

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

from pneumo.config.problem import ProblemType
from pneumo.evaluation.metrics import compute_metrics
from pneumo.evaluation.predictions import Predictions
from pneumo.evaluation.run_predictions import ClassifierPredictions, RunInfo
from pneumo.reporting.run_report import render_report

BINARY_CLASSES = ("NO_PNEUMONIA", "PNEUMONIA")
THREE_CLASSES = ("NORMAL", "bacterial", "viral")


def make_study_predictions(
    n=300, seed=0, split="test", sites=("north",), classes=BINARY_CLASSES, scanners=("GE", "Philips", "")
):
    """Reader A reads all the images, and reader B every third. Other findings score higher than normal images."""
    rng = np.random.default_rng(seed)
    targets = rng.integers(len(classes), size=n)
    is_positive = targets > 0
    findings = np.where(is_positive, "opacity", rng.choice(["normal", "other"], n))
    names = [f"{split}{number}.png" for number in range(n)]
    rows = pd.DataFrame({"path": names, "digest": names, "patient": names, "group": np.arange(n), "split": split})
    rows = rows.assign(
        target=targets,
        label=np.array(classes)[targets],
        finding=findings,
        site=rng.choice(sites, n),
        view=rng.choice(["AP", "PA"], n),
        sex=rng.choice(["F", "M", ""], n),
        age=rng.uniform(20, 80, n),
        probability=expit(rng.normal(size=n) + 3 * is_positive + 1.5 * (findings == "other") - 2),
    )
    if len(classes) > 2:
        fractions = rng.dirichlet(np.ones(len(classes) - 1), n) * rows.probability.to_numpy()[:, None]
        for number, column in enumerate([1 - rows.probability, *fractions.T]):
            rows[f"probability_{number}"] = column
    rows["subgroup:scanner"] = rng.choice(scanners, n)
    for reader, error_rate in (("A", 0.1), ("B", 0.3)):
        rows[f"reader:{reader}"] = np.where(is_positive ^ (rng.random(n) < error_rate), classes[1], classes[0])
    rows["reader:B"] = rows["reader:B"].where(rows.index % 3 == 0, "")
    problem_type = ProblemType.MULTICLASS_WITH_NEGATIVE if len(classes) > 2 else ProblemType.BINARY
    return Predictions(rows, classes, problem_type).apply_threshold(0.5)


def make_rows(targets, **columns):
    """Return a sample table with one patient per image, at one site."""
    indices = np.arange(len(targets))
    names = [f"{index}.png" for index in indices]
    defaults = {"path": names, "digest": names, "group": indices, "split": "test", "site": "north"}
    return pd.DataFrame({"target": targets, **defaults, "view": "", "sex": "", "age": np.nan} | columns)


def make_gaussian_predictions(positive_count, negative_count, distance=3.0, threshold=0.5, seed=0, **columns):
    """Draw the logits from two unit Gaussians whose means are `distance` apart."""
    targets = np.repeat([1, 0], [positive_count, negative_count])
    scores = np.random.default_rng(seed).normal(size=len(targets)) + distance * (targets - 0.5)
    rows = make_rows(targets, probability=expit(scores), **columns)
    return Predictions(rows, BINARY_CLASSES).apply_threshold(threshold)


def make_report(splits, **info):
    """Return the metrics and the report for the predictions of `splits`. `info` holds fields of RunInfo."""
    predictions = ClassifierPredictions(splits=splits, info=RunInfo(**info))
    metrics = compute_metrics(predictions)
    return metrics, render_report(metrics, predictions)


def make_three_class_predictions(targets):
    """The model tells positive from negative, but hardly one disease from the other."""
    logits = (
        np.random.default_rng(0).normal(size=(len(targets), 3)) + np.array([[4, 0, 0], [0, 4, 3], [0, 3, 4]])[targets]
    )
    by_class = softmax(logits, 1)
    columns = {f"probability_{n}": by_class[:, n] for n in range(3)}
    return Predictions(
        make_rows(targets, probability=1 - by_class[:, 0], **columns),
        THREE_CLASSES,
        ProblemType.MULTICLASS_WITH_NEGATIVE,
    ).apply_threshold(0.5)
