"""The sections that compare groups: views, findings, sites, classes, subgroups and human readers."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import batched

from pneumo.evaluation.predictions import Predictions
from pneumo.evaluation.readers import select_read_images
from pneumo.evaluation.schema import ClassificationMetrics, MulticlassMetrics
from pneumo.evaluation.subgroups import CAUSE, FINDING
from pneumo.reporting.classification_plots import (
    ReaderPoint,
    plot_calibration,
    plot_confusion_matrix,
    plot_roc,
    select_curves,
)
from pneumo.reporting.formats import format_difference, format_estimate, format_metric, get_title
from pneumo.reporting.page import Figure, Gallery, Section
from pneumo.reporting.plots import plot_forest
from pneumo.reporting.sections.evaluated_sets import EvaluatedSet, get_metric_title
from pneumo.reporting.tables import Table

GROUP_KEYS = ("auroc", "accuracy", "sensitivity", "specificity")
FINDING_KEYS = ("auroc", "auprc", "sensitivity", "specificity", "precision", "npv")
ROWS_PER_PLOT = 30
CURVES_PER_PLOT = 5


def make_view_section(sets: list[EvaluatedSet]) -> Section:
    groups = {
        f"{view}, {each.title.lower()}": values for each in sets[::-1] for view, values in each.metrics.views.items()
    }
    note = (
        "The view often predicts the label, as patients who cannot stand are imaged AP. Metrics within each view do "
        "not reward that shortcut. All views share one threshold. In parentheses are 95% CIs."
    )
    return Section("Results by view", note, [_make_group_table(groups, GROUP_KEYS, sets[-1].predictions)])


def make_finding_section(
    sets: list[EvaluatedSet], predictions: Mapping[str, Mapping[str, Predictions]], threshold_note: str
) -> Section:
    """Return the section of a multi-label model, whose `predictions` are by finding and split."""
    sets = [each for each in sets[::-1] if each.metrics.findings]
    final, tables = sets[0], []
    for each in sets:
        rows = []
        for name, metrics in each.metrics.findings.items():
            cells = [format_estimate(key, metrics.get_estimate(key)) for key in FINDING_KEYS]
            rows.append([name, metrics.n, metrics.positives, format_metric("probability", metrics.threshold), *cells])
        tables.append(Table([each.title, "Images", "Positives", "Threshold", *map(get_title, FINDING_KEYS)], rows))
    by_view = {
        f"{name}, {view}": values
        for name, metrics in final.metrics.findings.items()
        for view, values in metrics.views.items()
        if values.n < metrics.n
    }
    if by_view:
        keys = ("auroc", "sensitivity", "specificity")
        tables.insert(1, _make_group_table(by_view, keys, final.predictions, f"{final.title}, by view"))
    blocks: list[Table | Gallery] = [*tables]
    if curves := select_curves({name: predictions[name][final.name] for name in final.metrics.findings}):
        caption = f"ROC curve of each finding. {final.title}."
        figures = [
            plot_roc(name, caption, part) for name, part in _split_plots("roc_findings", curves, CURVES_PER_PLOT)
        ]
        blocks.insert(1, Gallery(figures, 3))
    note = (
        "Each finding is evaluated at its own threshold, on the images where its label is known. The other sections "
        f"describe {next(iter(predictions))}.{threshold_note} In parentheses are 95% CIs."
    )
    return Section("Results by finding", note, blocks, file_name="findings")


def make_site_section(sets: list[EvaluatedSet]) -> Section:
    final = sets[-1]
    groups = {f"{site}, {each.title.lower()}": values for each in sets for site, values in each.metrics.sites.items()}
    curves, figures = select_curves(final.predictions.group_by_site()), []
    if len(curves) > 1:
        figures.append(plot_roc("roc_sites", f"ROC curve at each site. {final.population}.", curves))
        figures.append(plot_calibration("reliability_sites", curves))
    note = (
        "All sites have the same threshold. The AUROC under Results is the mean over the sites, in which a site with "
        "very few images of a class has a lower weight."
    )
    return Section("Sites", note, [_make_group_table(groups, GROUP_KEYS, final.predictions), Gallery(figures, 3)])


def make_class_section(final: EvaluatedSet, metrics: MulticlassMetrics) -> Section:
    classes = final.predictions.classes
    note = (
        f"{final.population}; each class versus the rest. Over all classes, accuracy is "
        f"{format_estimate('accuracy', metrics.accuracy)} and macro F1, the mean F1 of the classes that occur, "
        f"{format_metric('macro_f1', metrics.macro_f1)}."
    )
    keys = ("sensitivity", "specificity", "precision", "f1", "auroc")
    table = _make_group_table(metrics.classes, keys, final.predictions)
    caption = f"Confusion matrix of all classes. {final.population}."
    title = f"{final.title}, {final.decision_rule}"
    matrix = plot_confusion_matrix("confusion_classes", metrics.confusion, classes, final.title, caption, title)
    return Section("Classes", note, [table, Gallery([matrix], 2 if len(classes) < 7 else 1)])


def make_subgroup_section(final: EvaluatedSet) -> Section:
    metrics, note = final.metrics, f"{final.population}."
    blocks: list[Table | Gallery] = []
    if metrics.subgroups:
        groups = {f"{subgroup.by}: {subgroup.value}": subgroup for subgroup in metrics.subgroups}
        table = _make_group_table(groups, GROUP_KEYS, final.predictions, final.title)
        blocks += [table, Gallery(_plot_subgroups(final, groups), 2)]
    attributes = {subgroup.by for subgroup in metrics.subgroups}
    if CAUSE in attributes:
        note += " A cause is read from the file name, and its cases are compared with all the negatives."
    if FINDING in attributes:
        note += " For its AUROC, a finding is compared with all the images of the other label."
    if metrics.has("pooled_auroc"):
        note += " Each AUROC is the mean within sites."
    if metrics.giveaways:
        note += " The last table shows how well each attribute alone predicts the label: 0.5 is not at all."
        note += " Values whose rates do not differ significantly are tied."
        rows = [
            [f"The {attribute} alone", probe.n, format_metric("auroc", probe.auroc)]
            for attribute, probe in metrics.giveaways.items()
        ]
        blocks.append(Table(["", "Images", "AUROC"], rows))
    return Section("Subgroups", note, blocks)


def make_reader_section(final: EvaluatedSet) -> Section:
    rows = []
    for name, metrics in final.metrics.readers.items():
        for key in filter(metrics.difference.has, ("sensitivity", "specificity", "accuracy")):
            cells = [format_estimate(key, values.get_estimate(key)) for values in (metrics.reader, metrics.model)]
            difference = format_difference(metrics.difference.get_estimate(key))
            rows.append([f"{name}, {metrics.n} images", get_metric_title(key, final.predictions), *cells, difference])
    blocks: list[Table | Gallery] = [Table(["Read by", "Metric", "Reader", "Model", "Model minus reader"], rows, 2)]
    if curves := select_curves({"Model": final.predictions}):
        blocks.append(Gallery([_plot_readers(final, curves)], 3))
    note = (
        f"{final.population}. The model is scored on the images that the reader read, so each difference is paired. "
        "It is in percentage points, with a 95% CI. An interval that includes 0 does not show that the two are equal."
    )
    return Section("Human readers", note, blocks)


def _plot_readers(final: EvaluatedSet, curves: dict[str, Predictions]) -> Figure:
    points = {}
    tables = {name: select_read_images(final.predictions, name) for name in final.metrics.readers}
    for name, table in select_curves(tables).items():
        metrics = final.metrics.readers[name]
        subset = table if metrics.n < final.metrics.n else None
        points[f"{name}, {metrics.n} images"] = ReaderPoint(metrics.reader, subset)
    caption = f"ROC curve. {final.population}. "
    caption += "A dot marks the model's operating point, and a diamond a reader's, with 95% CIs."
    if any(point.predictions is not None for point in points.values()):
        caption += " A dotted curve is the model's on only those images that the reader of its color read."
    return plot_roc("roc_readers", caption, curves, points)


def _plot_subgroups(final: EvaluatedSet, groups: Mapping[str, ClassificationMetrics]) -> list[Figure]:
    keys = ("auroc", "sensitivity", "specificity") if final.predictions.is_thresholded else ("auroc", "accuracy")
    caption = f"Subgroups, with their numbers of images and 95% CIs. {final.population}."
    figures = []
    for plot_name, part in _split_plots("subgroups", groups, ROWS_PER_PLOT):
        rows = {
            f"{name} ({metrics.n})": {get_title(key): metrics.get_estimate(key) for key in keys}
            for name, metrics in [("All", final.metrics), *part.items()]
        }
        figures.append(plot_forest(plot_name, caption, final.title, rows, f"{final.title}, {final.decision_rule}"))
    return figures


def _split_plots[Value](
    name: str, items: Mapping[str, Value], max_count: int
) -> Iterator[tuple[str, dict[str, Value]]]:
    """Yield a file name and up to `max_count` of `items` for each plot. The names are `name`, `name`_2, and so on."""
    for number, batch in enumerate(batched(items.items(), max_count), 1):
        yield f"{name}_{number}" if number > 1 else name, dict(batch)


def _make_group_table(
    groups: Mapping[str, ClassificationMetrics], keys: Sequence[str], predictions: Predictions, title: str = ""
) -> Table:
    """Return a row per group, with those of `keys` that apply, and `title` above the names."""
    first = next(iter(groups.values()))
    keys = [key for key in keys if first.has(key)]
    counts = {"n": "Images", "positives": "Positives"} if first.has("positives") else {"n": "Images"}
    rows = []
    for name, metrics in groups.items():
        cells = [format_estimate(key, metrics.get_estimate(key)) for key in keys]
        rows.append([name, *(int(metrics.get_value(key)) for key in counts), *cells])
    return Table([title, *counts.values(), *(get_metric_title(key, predictions) for key in keys)], rows)
