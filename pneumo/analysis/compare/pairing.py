"""The paired difference between two configurations, on the images that both scored under the same label."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from pneumo.config.keys import JsonDict
from pneumo.data.splits import OUT_OF_FOLD
from pneumo.evaluation.folds import inflate_interval
from pneumo.evaluation.stored_results import StoredRun
from pneumo.metrics.classification import (
    compute_class_f1,
    compute_confusion_matrix,
    compute_ratio,
    compute_stratified_auroc,
)
from pneumo.metrics.estimates import Estimate
from pneumo.metrics.intervals import assign_patient_blocks, compute_jackknife_replicates, estimate_difference
from pneumo.metrics.shortcuts import MIN_PATIENTS
from pneumo.reporting.sections.compare import BETTER, NOT_SHOWN, WORSE

# Of each run's images. Configurations with a smaller overlap were split differently, and are not paired.
MIN_SHARED_FRACTION = 0.75
# These give the same model for every seed, unless `model.params.solver` selects one that shuffles.
DETERMINISTIC_ESTIMATORS = ("knn", "svm", "logistic", "gradient_logistic")


def pair_runs(
    runs: list[StoredRun], reference_runs: list[StoredRun], split: str, metric: str, comparison_count: int
) -> JsonDict:
    """Return the columns that describe the mean of `runs` minus that of `reference_runs`; none if they cannot pair.

    Args:
        runs: The runs of one configuration.
        reference_runs: The runs of the leader or the baseline.
        split: A split that all of them scored.
        metric: The ranking metric. AUROC replaces hard AUROC if a run has no changed.csv.
        comparison_count: The number of comparisons that each interval is adjusted for.
    """
    if not can_pair(runs, reference_runs, split):
        return {}
    all_runs = [*runs, *reference_runs]
    by_digest = _has_digests(all_runs)
    images, reference_images = (_collect_images(group, split, by_digest) for group in (runs, reference_runs))
    shared = reference_images[reference_images.index.isin(images.index)]
    blocks = pd.Series(assign_patient_blocks(shared.group.to_numpy()), shared.index)

    def estimate_run(run: StoredRun, name: str) -> np.ndarray:
        rows = run.read_predictions(run.directory.perturbations) if name == "hard_auroc" else run.predictions
        rows = rows.assign(block=_get_image_keys(run, rows, by_digest).map(blocks))
        rows = rows[(rows.split == split) & rows.block.notna()]
        return compute_jackknife_replicates(
            _build_metric_function(run, rows, name, split), rows.block.to_numpy(), blocks.nunique()
        )

    def estimate_seeds(group: list[StoredRun], name: str) -> np.ndarray:
        values = pd.DataFrame([estimate_run(run, name) for run in group], index=[run.config.seed for run in group])
        return values.groupby(level=0).mean(skipna=False).to_numpy()  # over the folds of each seed

    names = ["auroc", "f1", "accuracy"] if runs[0].classes else [metric]
    if metric == "hard_auroc" and all(run.directory.perturbations.exists() for run in all_runs):
        names.append(metric)
    columns: JsonDict = {
        "paired_split": split,
        "paired_metric": metric if metric in names else "auroc",
        "min_patient_count": _count_patients_in_smallest_class(reference_runs[0], shared),
        "excluded_count": max(len(images), len(reference_images)) - len(shared),
        "one_seed": _is_seed_variance_unmeasured(runs) or _is_seed_variance_unmeasured(reference_runs),
    }
    for name in names:
        values, reference_values = estimate_seeds(runs, name), estimate_seeds(reference_runs, name)
        difference = estimate_difference(values, reference_values, comparison_count)
        if split == OUT_OF_FOLD:
            difference = inflate_interval(difference, minimum=-1)
        if name != "explained":  # every other metric lies between 0 and 1
            difference = Estimate(difference.value, max(difference.low, -1), min(difference.high, 1))
        column = f"{name}_difference"
        columns |= {column: difference.value, f"{column}_low": difference.low, f"{column}_high": difference.high}
        columns[f"{name}_outcome"] = _classify_difference(difference, columns["min_patient_count"])
    return columns


def can_pair(runs: list[StoredRun], other_runs: list[StoredRun], split: str) -> bool:
    """Return whether `runs` and `other_runs` scored mostly the same images in `split`, under the same labels."""
    by_digest = _has_digests([*runs, *other_runs])
    shared = _collect_images(runs, split, by_digest).index.intersection(
        _collect_images(other_runs, split, by_digest).index
    )
    keys = (_get_image_keys(run, run.get_predictions(split), by_digest) for run in [*runs, *other_runs])
    return all(run_keys.isin(shared).mean() >= MIN_SHARED_FRACTION for run_keys in keys)


def find_common_split(runs: list[StoredRun]) -> str:
    """Return the split that all `runs` scored: test, or else out-of-fold, or else validation."""
    return [split for split in runs[0].splits if all(split in run.splits for run in runs)][-1]


def has_same_validation_set(runs: list[StoredRun], other_runs: list[StoredRun]) -> bool:
    """Return whether `runs` and `other_runs` were validated on the same images and labels."""
    by_digest = _has_digests([*runs, *other_runs])
    keys, other_keys = (set(_collect_images(group, "val", by_digest).index) for group in (runs, other_runs))
    return keys == other_keys


def _classify_difference(difference: Estimate, patient_count: int) -> str:
    if difference.includes_zero or patient_count < MIN_PATIENTS:
        return NOT_SHOWN
    return BETTER if difference.value > 0 else WORSE


def _is_seed_variance_unmeasured(runs: list[StoredRun]) -> bool:
    """Return whether the model depends on the seed, while no fold has two runs with different predictions."""
    model, features = runs[0].config.model, runs[0].config.features
    has_learned_features = features is not None and features.name == "autoencoder"
    is_deterministic = model.estimator in DETERMINISTIC_ESTIMATORS and "solver" not in (model.params or {})
    if is_deterministic and not has_learned_features:
        return False
    by_fold = {run.config.data.fold: run.predictions for run in runs}
    return all(run.predictions.equals(by_fold[run.config.data.fold]) for run in runs)


def _has_digests(runs: list[StoredRun]) -> bool:
    return all((run.images.digest != "").all() for run in runs)


def _get_image_keys(run: StoredRun, rows: pd.DataFrame, by_digest: bool) -> pd.Series:
    """Identify each of `rows` by its image and its label. The name of the negative class does not matter."""
    image_ids = rows.digest if by_digest else rows.site + "/" + rows.path
    labels = rows.label.mask(run.encode_classes(rows.label) == 0, "") if run.has_negative_class else rows.label
    return image_ids + " " + labels.str.casefold()


def _collect_images(runs: list[StoredRun], split: str, by_digest: bool) -> pd.DataFrame:
    """Return a row for each image that any run scored, indexed by its key."""
    tables = []
    for index, run in enumerate(runs):
        rows = run.get_predictions(split)
        rows = rows.assign(group=f"{index}/" + rows.group.astype(str))  # group IDs are unique only within a run
        tables.append(rows.set_index(_get_image_keys(run, rows, by_digest)))
    rows = pd.concat(tables)
    return rows[~rows.index.duplicated()]


def _count_patients_in_smallest_class(run: StoredRun, rows: pd.DataFrame) -> int:
    if run.classes:
        return int(rows.groupby(run.encode_classes(rows.label)).group.nunique().min())
    if run.config.model.task == "segment":
        rows = rows[rows.true_area.astype(float) > 0]
    return rows.group.nunique()


def _build_metric_function(run: StoredRun, rows: pd.DataFrame, name: str, split: str) -> Callable[[np.ndarray], float]:
    """Return a function from a boolean mask over `rows` to the metric `name`, as metrics.json defines it."""
    if name == "dice":
        dice, has_target = pd.to_numeric(rows.dice).to_numpy(), rows.true_area.to_numpy(float) > 0
        return lambda mask: compute_ratio(dice[mask & has_target].sum(), (mask & has_target).sum())
    if name == "explained":
        gains = 1 - rows.error.to_numpy(float) / run.get_metric(split, "mean_image_error")
        return lambda mask: compute_ratio(gains[mask].sum(), mask.sum())
    sites, labels, scores = run.encode_scores(rows)
    if name == "accuracy":
        is_correct = labels == run.encode_classes(rows.prediction)
        return lambda mask: compute_ratio(is_correct[mask].sum(), mask.sum())
    if name == "f1":
        predicted, class_count = run.encode_classes(rows.prediction), 2 if run.has_negative_class else len(run.classes)
        averaged = [1] if class_count == 2 else np.unique(labels)
        return lambda mask: compute_class_f1(
            compute_confusion_matrix(labels[mask], predicted[mask], classes=class_count)
        )[averaged].mean()
    originals = pd.factorize(rows.path)[0]  # a perturbed image has the path of its original
    return lambda mask: compute_stratified_auroc(sites[mask], labels[mask], scores[mask], originals=originals[mask])
