"""The sections that describe a run's training, data and configuration."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import pandas as pd

from pneumo.config.keys import format_value
from pneumo.config.unused_keys import select_used_config
from pneumo.evaluation.run_predictions import RunInfo
from pneumo.evaluation.schema import Cohort, RunMetrics
from pneumo.evaluation.subgroups import ALL_SPLITS
from pneumo.reporting.formats import SPLIT_TITLES, format_count_and_fraction, format_metric, get_title
from pneumo.reporting.page import Figure, Gallery, Section
from pneumo.reporting.plots import Series, plot_lines
from pneumo.reporting.tables import Table, make_counts_table

STAGES = ("train", "val")


def iter_run_sections(metrics: RunMetrics[Any], info: RunInfo) -> Iterator[Section]:
    if info.search:
        yield _make_search_section(info.search)
    if metrics.history:
        yield _make_training_section(metrics)
    if info.cohort is not None:
        note = "Counts and percentages are of images."
        if info.config is not None and info.config.data.split == "random_images":
            note += " Images were split at random, regardless of their patient."
        elif not info.is_external:
            note += f" {_describe_split_overlap(info.cohort)}"
        yield Section("Cohort", note, [_make_cohort_table(metrics.cohort)])
        if metrics.left_out:
            note = "Each image is counted under the split that its source gave it."
            yield Section("Excluded images", note, [_make_exclusions_table(metrics.left_out)], file_name="left_out")
        if info.is_multisite and not info.is_external:
            table = make_counts_table(info.cohort, info.classes, ("out_of_fold", "train", "val", "test"))
            yield Section("Images by site", "", [table])
    if info.config is not None:
        rows = [(key, format_value(key, value)) for key, value in select_used_config(info.config).items()]
        yield Section("Configuration", info.environment, [Table(["Key", "Value"], rows, 2)])


def _make_training_section(metrics: RunMetrics[Any]) -> Section:
    """The rows of a cross-validation's history have a `fold`."""
    histories = [list(rows) for _, rows in groupby(metrics.history, lambda row: row.get("fold"))]
    decision_rule = "Most probable class" if len(metrics.classes) > 2 else "Uncalibrated output, threshold 0.5"
    figures = []
    for key in ("loss", "accuracy", "f1", "auroc", "dice"):
        if all(f"val/{key}" in row for row in metrics.history):
            series = {
                SPLIT_TITLES[stage]: [_enumerate_values([row[f"{stage}/{key}"] for row in rows]) for rows in histories]
                for stage in STAGES
            }
            name, title = get_title(key), "" if key in ("loss", "auroc") else decision_rule
            figures.append(plot_lines(f"training_{key}", f"{name} per epoch.", "Epoch", name, series, title))
    note = "Each fold has its own lines." if metrics.folds else f"The weights of epoch {metrics.best_epoch} were kept."
    note += " Training metrics are computed on the augmented batches."
    if len(metrics.classes) == 2:
        note += (
            " Accuracy and F1 are at the network's own threshold of 0.5, so they may differ from those under Results."
        )
    return Section("Training curves", note, [Gallery(figures, 3)])


def _enumerate_values(values: list[float]) -> Series:
    return list(range(1, len(values) + 1)), values


def _make_search_section(search: dict[str, Any]) -> Section:
    chosen, trials = search["chosen"], search["trials"]
    note = (
        f"The best of {len(trials)} candidates by validation F1 was chosen. F1 is at the estimator's own decision rule."
    )
    if not any(trial["val_f1"] for trial in trials):
        note += " It is 0 for all of them, as positives are rare, so validation AUROC decides."
    rows = []
    for trial in trials:
        scores = [format_metric("f1", trial[f"{stage}_f1"]) for stage in STAGES]
        rows.append([*(trial["params"][key] for key in chosen), *scores, "yes" if trial["params"] == chosen else ""])
    table = Table([*chosen, "Training F1", "Validation F1", "Chosen"], rows, len(chosen))
    return Section("Hyperparameter search", note, [table, Gallery(list(_plot_search(search)), 3)], file_name="search")


def _plot_search(search: dict[str, Any]) -> Iterator[Figure]:
    """Plot F1 against each searched parameter, with the others at their chosen values."""
    series: dict[str, list[Series]]
    title = "The estimator's own decision rule"
    for key in search["chosen"]:
        others = {name: value for name, value in search["chosen"].items() if name != key}
        trials = [trial for trial in search["trials"] if others.items() <= trial["params"].items()]
        values = [trial["params"][key] for trial in trials]
        if len(values) > 1:
            is_numeric = all(isinstance(value, int | float) for value in values)
            x = values if is_numeric else [str(value) for value in values]
            series = {SPLIT_TITLES[stage]: [(x, [trial[f"{stage}_f1"] for trial in trials])] for stage in STAGES}
            log_scale = is_numeric and min(values) > 0 and max(values) >= 100 * min(values)
            yield plot_lines(f"search_{key}", f"F1 against {key}.", key, "F1", series, title, log_scale)
    if steps := search.get("iterations"):
        series = {SPLIT_TITLES[stage]: [_enumerate_values(steps[stage])] for stage in STAGES}
        yield plot_lines("search_iterations", "F1 per step of gradient descent.", "Iteration", "F1", series, title)
    if variance := search.get("variance_kept"):
        caption = f"PCA: {len(variance)} components explain {format_metric('fraction', variance[-1])} of the variance."
        yield plot_lines("pca", caption, "Components", "Explained variance", {"": [_enumerate_values(variance)]})


def _describe_split_overlap(rows: pd.DataFrame) -> str:
    """Describe the actual split, since a resumed run keeps one that an earlier release made."""
    overlap_count = int((rows.groupby("group").split.nunique() > 1).sum())
    subject = "No known patient, and no exact or near duplicate, is"
    if overlap_count:
        subject = f"{overlap_count} patients or images are"
    known_count = int((rows.patient != "").sum())
    return f"{subject} in two splits. The patient is known for {known_count} of the {len(rows)} images."


def _make_cohort_table(cohorts: dict[str, Cohort]) -> Table:
    def format_age(cohort: Cohort) -> str:
        if not cohort.age_quartiles:
            return "–"
        lower, median, upper = (f"{age:.3g}" for age in cohort.age_quartiles)
        return f"{median} ({lower}–{upper})"

    splits = list(cohorts) if len(cohorts) > 2 else [ALL_SPLITS]
    columns, total = [cohorts[split] for split in splits], cohorts[ALL_SPLITS]
    rows: list[list[object]] = [["Images", *(cohort.images for cohort in columns)]]
    rows.append(["Known patients", *(cohort.patients for cohort in columns)])
    if total.images_without_patient:
        rows.append(["Images of unknown patients", *(cohort.images_without_patient for cohort in columns)])
    if total.age_quartiles:
        rows.append(["Age: median (quartiles)", *map(format_age, columns)])
    for attribute, values in total.counts.items():
        for value in values:
            cells = [format_count_and_fraction(cohort.counts[attribute][value], cohort.images) for cohort in columns]
            rows.append([f"{attribute[:1].upper()}{attribute[1:]}: {value}", *cells])
    return Table(["", *(SPLIT_TITLES.get(split, "All") for split in splits)], rows)


def _make_exclusions_table(exclusions: list[dict[str, str | int]]) -> Table:
    counts = pd.DataFrame(exclusions).pivot_table("images", "reason", "split", "sum", fill_value=0)
    titles = {split: title for split, title in (SPLIT_TITLES | {"": "No split given"}).items() if split in counts}
    counts = counts[list(titles)].assign(All=counts.sum(axis=1))
    rows = [[reason[0].upper() + reason[1:], *row] for reason, *row in counts.itertuples()]
    return Table(["Reason", *titles.values(), "All"], [*rows, ["All", *counts.sum()]])
