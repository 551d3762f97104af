"""Plots of a classifier's predictions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.lines import Line2D
from sklearn.metrics import precision_recall_curve, roc_curve

from pneumo.evaluation.predictions import Predictions
from pneumo.evaluation.schema import ClassificationMetrics
from pneumo.metrics.classification import (
    assign_probability_bins,
    compute_auroc,
    compute_stratified_auroc,
    list_site_contrasts,
)
from pneumo.metrics.intervals import compute_proportion_interval
from pneumo.reporting.formats import format_metric, format_threshold, get_inline_title
from pneumo.reporting.page import Figure
from pneumo.reporting.plots import (
    COLORS,
    LINE_HEIGHT,
    SMALL_FONT_SIZE,
    SPLIT_COLORS,
    add_legend,
    count_lines,
    create_figure,
    format_labels,
    measure_width,
    with_style,
)

CLASS_LABEL_WIDTH = 1.3  # inches
type SiteScores = tuple[np.ndarray, np.ndarray, np.ndarray]  # the site, label and probability of each image


@dataclass(frozen=True)
class ReaderPoint:
    metrics: ClassificationMetrics
    predictions: Predictions | None  # the model's, on the images that the reader read, unless that is all of them


def select_curves(tables: Mapping[str, Predictions]) -> dict[str, Predictions]:
    """Return those of `tables` that have a curve: binary predictions with probabilities and both labels."""
    return {
        name: table
        for name, table in tables.items()
        if table.is_thresholded and table.has_probabilities and len(set(table.labels)) > 1
    }


@with_style
def plot_roc(
    name: str, caption: str, curves: Mapping[str, Predictions], readers: Mapping[str, ReaderPoint] | None = None
) -> Figure:
    """Plot ROC curves, each with a dot at the threshold in use.

    Args:
        name: The stem of the file names.
        caption: The caption in the report.
        curves: The predictions, by legend entry.
        readers: The operating points of human readers, by legend entry.
    """
    thresholds = {curve.threshold for curve in curves.values()}
    marker_text = format_threshold(*thresholds) if len(thresholds) == 1 else "each curve's own threshold"
    figure, axes = create_figure(name, caption, "1 − specificity", "Sensitivity", title=f"Dots: {marker_text}")
    handles = {}
    for title, curve in curves.items():
        points = roc_curve(curve.labels, curve.probabilities)[:2]
        (line,) = axes.plot(*points, color=SPLIT_COLORS.get(title), linewidth=1.2)
        positive_rates = [curve.predicted_labels[curve.labels == label].mean() for label in (0, 1)]
        axes.plot(*positive_rates, marker="o", linestyle="", color=line.get_color(), markersize=5)
        key = "pooled_auroc" if curve.rows.site.nunique() > 1 else "auroc"  # the tables have the AUROC within sites
        auroc = compute_auroc(curve.labels, curve.probabilities)
        handles[f"{title}, {get_inline_title(key)} {format_metric(key, auroc)}"] = line
    unused_colors = cycle(color for color in reversed(COLORS) if color not in map(SPLIT_COLORS.get, curves))
    for title, reader in (readers or {}).items():
        handles[title] = _draw_reader(axes, reader, next(unused_colors))
    _draw_diagonal(axes)
    add_legend(figure, handles, "lower right")
    return figure


def _draw_reader(axes: Axes, reader: ReaderPoint, color: str) -> Line2D:
    if reader.predictions is not None:
        points = roc_curve(reader.predictions.labels, reader.predictions.probabilities)[:2]
        axes.plot(*points, color=color, linewidth=0.9, linestyle=":")
    x, y = reader.metrics.specificity.complement, reader.metrics.sensitivity
    axes.hlines(y.value, x.low, x.high, colors=color, linewidth=0.8)
    axes.vlines(x.value, y.low, y.high, colors=color, linewidth=0.8)
    return axes.plot(x.value, y.value, marker="D", linestyle="", color=color, markersize=4)[0]


@with_style
def plot_mean_roc(name: str, configurations: Mapping[str, Sequence[SiteScores]], caption: str) -> Figure:
    """Plot each configuration's mean ROC curve. Sites are weighted as in `compute_stratified_auroc`, and runs equally.

    Args:
        name: The stem of the file names.
        configurations: The runs of each configuration, each with two classes at some site.
        caption: The caption in the report.
    """
    figure, axes = create_figure(name, caption, "1 − specificity", "Sensitivity", (4.6, 3.7))
    grid = np.linspace(0, 1, 1001)
    handles = {}
    for label, runs in configurations.items():
        curves = np.array([_average_sensitivities(run, grid) for run in runs])
        (line,) = axes.plot([0, *grid], [0, *curves.mean(0)], linewidth=1.2)
        axes.fill_between(grid, curves.min(0), curves.max(0), color=line.get_color(), alpha=0.15, linewidth=0)
        auroc = float(np.mean([compute_stratified_auroc(*run) for run in runs]))
        handles[f"{label}, AUROC {format_metric('auroc', auroc)}"] = line
    _draw_diagonal(axes)
    add_legend(figure, handles)
    return figure


def _average_sensitivities(run: SiteScores, false_positive_rates: np.ndarray) -> np.ndarray:
    sites = list_site_contrasts(*run)
    curves = [np.interp(false_positive_rates, *roc_curve(site.labels, site.scores)[:2]) for site in sites]
    return np.average(curves, axis=0, weights=[site.weight for site in sites])


@with_style
def plot_precision_recall(curves: Mapping[str, Predictions]) -> Figure:
    """Plot a precision-recall curve for each of `curves`."""
    figure, axes = create_figure(
        "precision_recall", "Precision-recall curve.", "Sensitivity (recall)", "PPV (precision)"
    )
    handles = {}
    for title, curve in curves.items():
        precision, recall, _ = precision_recall_curve(curve.labels, curve.probabilities)
        color = SPLIT_COLORS.get(title)
        (handles[title],) = axes.plot(recall, precision, color=color, drawstyle="steps-post", linewidth=1.2)
    axes.set_ylim(0, 1.03)
    add_legend(figure, handles, "lower left")
    return figure


@with_style
def plot_calibration(name: str, curves: Mapping[str, Predictions]) -> Figure:
    """Plot the observed frequency against the probability for each of `curves`, under the file `name`."""
    caption = "Calibration plot, with 95% CIs. Below the diagonal, probabilities are too high."
    caption += " Larger dots hold more images."
    figure, axes = create_figure(name, caption, "Predicted probability", "Observed frequency")
    handles = {}
    for title, curve in curves.items():
        bins = np.unique(assign_probability_bins(curve.probabilities), return_inverse=True)[1]
        counts = np.bincount(bins)
        points = np.bincount(bins, curve.probabilities) / counts, np.bincount(bins, curve.labels) / counts
        (handles[title],) = axes.plot(*points, color=SPLIT_COLORS.get(title), linewidth=1)
        color = handles[title].get_color()
        axes.scatter(*points, s=6 + 90 * counts / counts.sum(), color=color)
        masks = (bins == index for index in range(len(counts)))
        intervals = (compute_proportion_interval(curve.labels[mask], curve.groups[mask]) for mask in masks)
        lows, highs = zip(*intervals, strict=True)
        axes.vlines(points[0], lows, highs, colors=color, linewidth=0.8, alpha=0.35)
    _draw_diagonal(axes)
    add_legend(figure, handles, "upper left")
    return figure


@with_style
def plot_decision_curve(
    split: str, caption: str, thresholds: Sequence[float], model: Sequence[float], treat_all: Sequence[float]
) -> Figure:
    """Plot the net benefit of the model, of treating all and of treating none.

    Args:
        split: The title of the split.
        caption: The caption in the report.
        thresholds: The threshold probabilities.
        model: The model's net benefit at each threshold.
        treat_all: The net benefit of treating all patients, at each threshold.
    """
    figure, axes = create_figure("decision_curve", caption, "Threshold probability", "Net benefit")
    handles = {
        split: axes.plot(thresholds, model, color=SPLIT_COLORS.get(split), linewidth=1.2, zorder=3)[0],
        "Treat all": axes.plot(thresholds, treat_all, color="0.4", linewidth=0.9, linestyle="--")[0],
        "Treat none": axes.axhline(0, color="0.75", linewidth=0.9),
    }
    max_benefit = max(*model, *treat_all, 0.01)
    axes.set(xlim=(0, 1), ylim=(-0.4 * max_benefit, 1.08 * max_benefit))  # the legend lies below 0
    add_legend(figure, handles, "best")
    return figure


@with_style
def plot_confusion_matrix(
    name: str, counts: list[list[int]], classes: Sequence[str], split: str, caption: str, title: str = ""
) -> Figure:
    """Plot a confusion matrix, shaded by the fraction of each row.

    Args:
        name: The stem of the file names.
        counts: A row per label, and a column per prediction.
        classes: The names of the rows and columns.
        split: The title of the split, which selects the color.
        caption: The caption in the report.
        title: The text above the matrix.
    """
    labels = format_labels(classes, CLASS_LABEL_WIDTH)
    label_height = LINE_HEIGHT * max(map(count_lines, labels))
    label_width = max(map(measure_width, labels))
    is_binary = len(classes) == 2  # then the labels are parallel to the axes
    size = max(2.4, len(classes) * max(0.55, label_height + 0.1)) + (label_height if is_binary else label_width)
    figure, axes = create_figure(name, caption, "Predicted label", "True label", (size + 0.6, size + 0.25), title)

    fractions = np.array(counts) / np.maximum(np.sum(counts, 1, keepdims=True), 1)
    positions, edges = range(len(classes)), np.arange(len(classes) + 1) - 0.5
    colormap = LinearSegmentedColormap.from_list("", ["#f7f7f7", SPLIT_COLORS.get(split, COLORS[0])])
    axes.pcolormesh(edges, edges, fractions, cmap=colormap, vmin=0, vmax=1)
    axes.invert_yaxis()
    for (row, column), fraction in np.ndenumerate(fractions):
        text = f"{counts[row][column]}\n{format_metric('fraction', fraction)}"
        axes.text(column, row, text, ha="center", va="center", color=_choose_text_color(np.array(colormap(fraction))))
    axes.set_xticks(positions, labels, rotation=0 if is_binary else 90, size=SMALL_FONT_SIZE)
    axes.set_yticks(positions, labels, rotation=90 if is_binary else 0, va="center", size=SMALL_FONT_SIZE)
    axes.spines[:].set_visible(False)
    return figure


def _choose_text_color(background: np.ndarray) -> str:
    red, green, blue = background[:3]
    luma = 0.299 * red + 0.587 * green + 0.114 * blue
    return "white" if luma < 0.4 else "black"


def _draw_diagonal(axes: Axes) -> None:
    axes.plot([0, 1], [0, 1], color="0.75", linewidth=0.8, linestyle="-", zorder=0)
