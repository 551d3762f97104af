"""The sections of a comparison's report, from the tables of pneumo.analysis.compare.tables."""

from itertools import product

import pandas as pd

from pneumo.config.schema import Config
from pneumo.data.splits import OUT_OF_FOLD
from pneumo.metrics.estimates import Estimate, read_estimate
from pneumo.reporting.classification_plots import plot_mean_roc
from pneumo.reporting.formats import (
    SPLIT_TITLES,
    format_estimate,
    format_metric,
    format_signed_estimate,
    get_inline_title,
    get_title,
)
from pneumo.reporting.page import Gallery, Section
from pneumo.reporting.plots import plot_learning_curves
from pneumo.reporting.tables import Table

MAX_ROC_CURVES = 7
# The outcome of a paired difference, for the configuration that is compared with the reference.
BETTER, WORSE, NOT_SHOWN = "better", "worse", "not shown to differ"
FEATURE_TITLES = {"pca": "PCA", "autoencoder": "Autoencoder", "pixels": "Pixels"}


def build_ranking_sections(ranking: pd.DataFrame, by_finding: pd.DataFrame, suffix: str) -> list[Section]:
    """Render the configurations of one `ranking`, and its rows of `by_finding`. `suffix` makes plot names unique."""
    leader, rows = ranking.iloc[0], [row for _, row in ranking.iterrows()]
    run, split = leader.result, leader.split
    sites = sorted({site for result in leader.results for site in result.metrics[split].get("sites", ())})
    split_note = f"On the {SPLIT_TITLES[split].lower()} set of {leader['data']}."
    sections = [_build_main_section(rows)]
    if len(rows) > 1:
        sections.append(_build_difference_section(rows))
    if not by_finding.empty and len(finding_rows := by_finding[by_finding.ranking == leader.ranking]):
        sections.append(_build_finding_section(finding_rows, split, split_note))
    sections += _build_feature_sections(rows) + _build_learning_curve_sections(ranking, suffix)
    if run.has_negative_class:
        sections += _build_roc_sections(rows[:MAX_ROC_CURVES], f"roc{suffix}", split_note)
    if len(sites) > 1:
        sections.append(
            Section("Metrics by site", split_note, [_build_site_table(rows, sites)], file_name="at_each_site")
        )
    if len(run.classes) > 2:
        columns = {"classes_accuracy": "accuracy", "macro_f1": "macro_f1"}
        columns |= {f"class_{name}_accuracy": "sensitivity" for name in run.classes}
        cells = [
            [row.recipe, *(_format_mean(row, split, metric, column) for column, metric in columns.items())]
            for row in rows
        ]
        table = Table(["Configuration", "Accuracy,\nall classes", get_title("macro_f1"), *run.classes], cells)
        note = f"{split_note} A class's column is its sensitivity."
        sections.append(Section("Metrics by class", note, [table], file_name="for_each_class"))
    return sections + _build_config_sections(rows)


def build_held_out_section(held_out: pd.DataFrame) -> Section:
    """Render the `held_out` table, with each configuration's mean over sites."""
    columns = [(split, run.main_metric) for run in held_out.result for split in ("test", "val")]
    columns += [("test", metric) for run in held_out.result for metric in run.reported_metrics]
    columns, cells = list(dict.fromkeys(columns)), []
    for name, group in held_out.groupby("recipe", sort=False):
        for _, row in group.iterrows():
            values = [
                _format_mean(row, split, metric)
                if row.runs > 1
                else _format_interval(metric, read_estimate(row.result.metrics[split], metric))
                for split, metric in columns
            ]
            cells.append([name, f"{row.test_site} ({row.n})", *values])
        if len(group) > 1:
            means = group.mean(numeric_only=True)
            cells.append(
                [name, "Mean", *(format_metric(metric, means[f"{split}_{metric}"]) for split, metric in columns)]
            )
    note = (
        "Each row is trained and validated on the other sites, and tested on the whole of this one. One run has its "
        "95% CI, and several their standard deviation. The mean weights all sites equally."
    )
    header = ["Configuration", "Held out (images)", *(_format_header(*column) for column in columns)]
    return Section("Leave-one-site-out validation", note, [Table(header, cells, 2)], file_name="leave_one_hospital_out")


def build_evaluation_sections(evaluations: pd.DataFrame) -> list[Section]:
    """Render the `evaluations` of one task: its main metric by model and test set, and then all its metrics."""
    first = evaluations.result.iloc[0]
    metric, metrics = first.main_metric, first.task.compared
    columns: dict[str, dict[str, str]] = {}
    internal_columns: dict[str, dict[str, str]] = {}
    details = []
    for _, row in evaluations.iterrows():
        internal = row.result.metrics["evaluation"]["home"]
        suffix = "\non validation" if internal.get("split") == "val" else ""
        # An evaluation is compared with one internal site and one finding, which differ between test sets.
        findings = [name for name in row.result.findings[:1] if name.casefold() != "pneumonia"]
        title = ",\n".join(filter(None, ["Internal test set", internal.get("site"), *findings]))
        internal_columns.setdefault(title, {})[row.model] = format_metric(metric, internal.get(metric)) + suffix
        column = columns.setdefault(f"{row.test_set}:\n{row.site}" if row.site else row.test_set, {})
        column[row.model] = f"{_format_interval(metric, get_estimate(row, metric))}\n{row.n} images"
        if not row.site:
            values = [_format_interval(key, get_estimate(row, key)) for key in metrics]
            details.append([row.test_set, row.model, *values])
    columns = internal_columns | columns
    trained_on = dict(zip(evaluations.model, evaluations.trained_on, strict=True))
    cells = [[model, *(column.get(model, "–") for column in columns.values())] for model in trained_on]
    grid = Table(["Model", *columns], cells, hints=[data and f"Trained on {data}" for data in trained_on.values()])
    note = (
        "With 95% CIs. Compare within a column, not along a row. Where the counts in a column differ, so do the "
        "images: evaluate excludes those that a model was trained on. Images on which a model would abstain are "
        "included, so that all models are scored on the same ones."
    )
    table = Table(["Test set", "Model", *map(get_title, metrics)], details, 2)
    sections = [
        Section(f"{first.task.title} by test set: {get_inline_title(metric)}", note, [grid]),
        Section("Evaluations", "With 95% CIs.", [table], file_name="all_figures"),
    ]
    by_finding = [
        [row.test_set, finding, row.model, metrics["n"], format_estimate("auroc", read_estimate(metrics, "auroc"))]
        for _, row in evaluations[evaluations.site == ""].iterrows()
        for finding, metrics in row.result.metrics["test"].get("findings", {}).items()
    ]
    if by_finding:
        table = Table(["Test set", "Finding", "Model", "Images", "AUROC (95% CI)"], sorted(by_finding), 3)
        sections.append(Section("Evaluations by finding", "On the images where it is known.", [table]))
    return sections


def get_estimate(row: pd.Series, column: str) -> Estimate:
    """Return the value of `column` in `row`, with the interval from its `_low` and `_high` columns."""
    return Estimate(row[column], row[f"{column}_low"], row[f"{column}_high"])


def _build_main_section(rows: list[pd.Series]) -> Section:
    run, rank_metric = rows[0].result, rows[0].rank_metric
    split = next(split for split in ("test", OUT_OF_FOLD, "val") if any(split in row.result.splits for row in rows))
    columns = dict.fromkeys([("val", rank_metric), *((split, key) for key in (run.main_metric, *run.reported_metrics))])
    cells = [
        [row.recipe, row.runs, f"{row.seconds:.0f}", *(_format_mean(row, *column) for column in columns)]
        for row in rows
    ]
    note = "Ranked by validation. Mean ± standard deviation over seeds and folds."
    if run.classes and run.metrics["val"].get("sites"):
        note += " AUROC is the mean within sites."
    if findings := [name for row in rows for name in row.result.findings]:
        note += f" The metrics are for {findings[0]}, except under “Metrics by finding”."
    if rank_metric == "hard_auroc":
        note += f" {get_title(rank_metric)} is measured on zoomed, darkened, blurred and otherwise perturbed images."
    if len(run.classes) > 2 and run.has_negative_class:
        note += f" The metrics are for “{run.classes[0]} or not”, except under “Metrics by class”."
    elif len(run.classes) > 2:
        note += " F1 is the mean over classes."
    table = Table(["Configuration", "Runs", "Time (s)", *(_format_header(*column) for column in columns)], cells)
    return Section(f"{rows[0].task} on {rows[0]['data']}", note, [table])


def _build_difference_section(rows: list[pd.Series]) -> Section:
    reference = next(row for row in rows if row.paired in ("leader", "baseline"))
    metrics = ["auroc", "f1"] if reference.result.classes else []
    metrics = list(dict.fromkeys([*metrics, *(row.paired_metric for row in rows if row.paired.startswith("on "))]))
    cells = []
    for row in rows:
        if row.paired == "not paired":
            cells.append([row.recipe, *["–"] * len(metrics), row.paired, "–"])
        elif row is not reference:
            excluded = f"\n{row.excluded_count:.0f} excluded" if row.excluded_count else ""
            variance = "patients\nonly" if row.one_seed else "patients\nand seeds"
            differences = [_format_difference(row, metric) for metric in metrics]
            cells.append([row.recipe, *differences, SPLIT_TITLES[row.paired_split] + excluded, variance])
    note = f"Each configuration minus {reference.recipe}, the {reference.paired}, with a 95% CI"
    if len(cells) > 1:
        note += f" that is adjusted for {len(cells)} comparisons (Bonferroni)"
    note += ". Only images that both scored under the same label count. With one seed, the CI omits seed variance."
    table = Table(["Configuration", *map(get_title, metrics), "Measured on", "CI covers"], cells)
    return Section("Paired differences", note, [table], file_name=f"against_the_{reference.paired}")


def _build_finding_section(by_finding: pd.DataFrame, split: str, split_note: str) -> Section:
    is_paired, cells = "paired_split" in by_finding and by_finding.paired_split.notna().any(), []
    for _, row in by_finding.iterrows():
        cells.append([row.finding, row.recipe, f"{row.positives} of {row.n}"])
        for metric in ("auroc", "f1"):
            difference = "reference" if row.recipe == row.reference else _format_difference(row, metric)
            cells[-1] += [_format_mean(row, split, metric), *([difference] if is_paired else [])]
    titles = ["AUROC", "AUROC difference", "F1", "F1 difference"] if is_paired else ["AUROC", "F1"]
    note = f"{split_note} Each finding is scored on the images where it is known."
    if is_paired:
        note += " Paired differences have a 95% CI that is adjusted for all findings and configurations (Bonferroni)."
    return Section("Metrics by finding", note, [Table(["Finding", "Configuration", "Positives", *titles], cells, 2)])


def _build_feature_sections(rows: list[pd.Series]) -> list[Section]:
    """Tabulate F1 by model and features, if `rows` have several kinds of features."""
    best: dict[str, dict[str, pd.Series]] = {}
    for row in rows:
        config = row.result.config
        features = FEATURE_TITLES[config.features.name] if config.features else "End to end"
        best.setdefault(config.model.name, {}).setdefault(features, row)
    titles = [
        title for title in (*FEATURE_TITLES.values(), "End to end") if any(title in each for each in best.values())
    ]
    if len(set(titles) - {"End to end"}) < 2:
        return []
    columns = list(product(dict.fromkeys(["val", rows[0].split]), titles))
    cells = [
        [model, *(_format_mean(each[title], split, "f1") if title in each else "–" for split, title in columns)]
        for model, each in best.items()
    ]
    header = ["Model", *(f"{SPLIT_TITLES[split]}:\n{title}" for split, title in columns)]
    rules = dict.fromkeys(
        _describe_threshold_rule(row.result.config) for each in best.values() for row in each.values()
    )
    note = (
        f"Each run's threshold is {' or '.join(rules)}. A cell with several configurations shows the one that ranks "
        "first. Neural networks are trained end to end."
    )
    return [Section("F1 by model and features", note, [Table(header, cells)])]


def _describe_threshold_rule(config: Config) -> str:
    if config.threshold == "sensitivity":
        return f"set for {config.target_sensitivity:.0%} sensitivity on validation"
    rules: dict[object, str] = {
        "f1": "set for the best F1 on validation",
        "youden": "set by Youden's index on validation",
    }
    return rules.get(config.threshold, str(config.threshold))


def _build_roc_sections(rows: list[pd.Series], name: str, split_note: str) -> list[Section]:
    configurations = {}
    for row in rows:
        runs = [run for run in row.results if pd.notna(run.get_metric(row.split, "auroc"))]
        if runs:
            scores = [run.encode_scores(run.get_predictions(row.split)) for run in runs]
            configurations[f"{row['rank']}. {row.recipe}"] = scores
    if not configurations:
        return []
    caption = f"{split_note} The mean over each configuration's runs, within sites. A band spans its runs."
    return [Section("ROC curves", "", [Gallery([plot_mean_roc(name, configurations, caption)], 2)])]


def _build_learning_curve_sections(ranking: pd.DataFrame, suffix: str) -> list[Section]:
    leader, plots = ranking.iloc[0], []
    by_size = ranking.sort_values("train_images", kind="stable")
    groups = {str(name): group for name, group in by_size.groupby("learning_curve", sort=False) if len(group) > 1}
    if not groups:
        return []
    for metric in dict.fromkeys([leader.result.main_metric, leader.rank_metric]):
        curves = {
            name: {
                count: [run.get_metric(leader.split, metric) for run in runs]
                for count, runs in zip(group.train_images, group.results, strict=True)
            }
            for name, group in groups.items()
        }
        axis_title = f"{SPLIT_TITLES[leader.split]} {get_inline_title(metric)}"
        plots.append(plot_learning_curves(f"learning_curve_{metric}{suffix}", curves, axis_title))
    note = "Where a curve still rises at its right end, more training images should help."
    return [Section("Learning curve", note, [Gallery(plots, 2)])]


def _build_site_table(rows: list[pd.Series], sites: list[str]) -> Table:
    split, metrics, cells = rows[0].split, rows[0].result.reported_metrics, []
    for site in sites:
        for row in rows:
            counts = pd.Series([run.get_metric(split, "sites", site, "n") for run in row.results])
            if counts.notna().any():
                values = [_format_mean(row, split, metric, f"site_{site}_{metric}") for metric in metrics]
                cells.append([f"{site} ({counts.mean():.0f})", row.recipe, *values])
    return Table(["Site (images)", "Configuration", *map(get_title, metrics)], cells, 2)


def _build_config_sections(rows: list[pd.Series]) -> list[Section]:
    if not rows[0].overrides:
        return []
    note = "Of the config keys that all these configurations read; comparison.csv has the others too."
    if any(override.startswith("format=") for override in rows[0].overrides):
        note += " A lower format is a run of an earlier release, which may have decoded or trained differently."
    cells = [[row.recipe, ", ".join(row.overrides)] for row in rows]
    return [
        Section("Config differences", note, [Table(["Configuration", "Values"], cells, 2)], file_name="what_differs")
    ]


def _format_header(split: str, metric: str) -> str:
    return f"{SPLIT_TITLES[split]}\n{get_inline_title(metric)}"


def _format_mean(row: pd.Series, split: str, metric: str, name: str | None = None) -> str:
    """Format a mean above its standard deviation. `name` is the column after the split, by default `metric`."""
    column = f"{split}_{name or metric}"
    mean, deviation = format_metric(metric, row.get(column)), row.get(f"{column}_sd")
    return mean if pd.isna(deviation) else f"{mean}\n±{format_metric(metric, deviation)}"


def _format_difference(row: pd.Series, metric: str) -> str:
    """Format the outcome of a paired difference above its value and its CI."""
    if pd.isna(row.get(f"{metric}_difference")):
        return "–"
    return f"{row[f'{metric}_outcome']}\n" + format_signed_estimate(metric, get_estimate(row, f"{metric}_difference"))


def _format_interval(metric: str, estimate: Estimate) -> str:
    return format_estimate(metric, estimate).replace(" ", "\n")
