"""The style of all plots, and the plots that are not specific to a classifier."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple
from functools import cache
from pathlib import Path
from typing import Any

import matplotlib
import matplotlib.figure
import numpy as np
from matplotlib import font_manager
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.layout_engine import TightLayoutEngine
from matplotlib.rcsetup import cycler
from matplotlib.textpath import text_to_path
from matplotlib.ticker import MaxNLocator

from pneumo.metrics.estimates import Estimate
from pneumo.reporting.formats import EXTERNAL_TITLE, INTERNAL_TITLE, NOT_ABSTAINED_TITLE, SPLIT_TITLES
from pneumo.reporting.page import Figure
from pneumo.reporting.transliteration import make_transliterator

Series = tuple[Sequence[Any] | np.ndarray, Sequence[float] | np.ndarray]

# Okabe and Ito's palette, which color-blind readers can distinguish.
COLORS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
SPLIT_COLORS = {
    SPLIT_TITLES["test"]: COLORS[0],
    SPLIT_TITLES["val"]: COLORS[1],
    SPLIT_TITLES["train"]: COLORS[2],
    SPLIT_TITLES["out_of_fold"]: COLORS[3],
    EXTERNAL_TITLE: COLORS[0],
    INTERNAL_TITLE: COLORS[0],
    NOT_ABSTAINED_TITLE: COLORS[4],
}
# Embedding DejaVu Sans takes most of a PDF's time, so the common characters come from this subset of it:
# pyftsubset DejaVuSans.ttf --unicodes=20-7E,D7,2013,2212 --drop-tables+=GSUB,GPOS,GDEF,MATH,FFTM --legacy-kern
#     --name-IDs='*' --glyph-names --notdef-outline
ASCII_FONT = font_manager.FontEntry(str(Path(__file__).parent / "fonts/dejavu_sans_ascii.ttf"), name="DejaVu ASCII")
font_manager.fontManager.ttflist.append(ASCII_FONT)
# DejaVu comes with matplotlib, and has Latin, Greek, Cyrillic, Arabic and Hebrew. The others add East Asian and Indian
# scripts where they are installed. They are TrueType, which a PDF can embed.
PREFERRED_FONTS = (
    ASCII_FONT.name,
    "DejaVu Sans",
    "WenQuanYi Zen Hei",
    "Droid Sans Fallback",
    "Microsoft YaHei",
    "Malgun Gothic",
    "Nirmala UI",
    "Arial Unicode MS",
)
FONTS = [name for name in PREFERRED_FONTS if name in font_manager.get_font_names()]
SMALL_FONT_SIZE = 8  # points
MAX_TICK_INTERVALS = 6  # "auto" depends on the size of the axes, so the layout would change the labels that it measured
LAYOUT_PADDING = 0.4  # a fraction of the font size
STYLE: Any = {
    "font.size": 9,
    "font.family": FONTS,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": SMALL_FONT_SIZE,
    "axes.titley": 1.0,  # an automatic position would measure the axes on each draw
    "legend.frameon": False,
    "legend.fontsize": SMALL_FONT_SIZE,
    "text.parse_math": False,  # class names are the user's text
    "axes.prop_cycle": cycler(linestyle=["-", "--", ":"]) * cycler(color=COLORS),
}
with_style = matplotlib.rc_context(STYLE)

# All lengths are in inches.
LINE_HEIGHT = 1.25 * SMALL_FONT_SIZE / 72
FOREST_LABEL_WIDTH = 1.6
# A larger legend is placed below the axes.
MAX_INNER_LEGEND_LINES, MAX_INNER_LEGEND_WIDTH = 3, 2.1


def create_figure(
    name: str, caption: str, x_label: str, y_label: str, size: tuple[float, float] = (3.2, 2.8), title: str = ""
) -> tuple[Figure, Axes]:
    """Return an empty figure with the file `name`, `caption` and `size`, and its axes with the labels and `title`."""
    figure = _create_canvas(size)
    axes = figure.add_subplot(xlabel=x_label, ylabel=y_label, title=title)
    axes.locator_params(nbins=MAX_TICK_INTERVALS)
    return Figure(figure, name, caption), axes


def _create_canvas(size: tuple[float, float]) -> matplotlib.figure.Figure:
    """Attach an Agg canvas, so that the layout and the PNG share one renderer and its cached text metrics."""
    figure = matplotlib.figure.Figure(figsize=size, dpi=220, layout=TightLayoutEngine(pad=LAYOUT_PADDING))
    return FigureCanvasAgg(figure).figure


def format_labels(names: Iterable[str], max_width: float) -> list[str]:
    """Transliterate what the fonts lack in `names`, and wrap them to `max_width`."""
    names = list(names)
    return [_wrap_label(name, max_width) for name in map(make_transliterator(names, _has_glyph), names)]


def count_lines(label: str) -> int:
    """Return the number of lines in `label`."""
    return label.count("\n") + 1


def measure_width(label: str) -> float:
    """Return the width of the longest line of `label`, in the small font."""
    font = font_manager.FontProperties(family=FONTS, size=SMALL_FONT_SIZE)
    return max(text_to_path.get_text_width_height_descent(line, font, False)[0] for line in label.split("\n")) / 72


def add_legend(figure: Figure, entries: Mapping[str, Artist], location: Any = None) -> None:
    """Add a legend of `entries` at `location` in the axes. A large one, or one without a location, extends `figure`."""
    width, height = figure.figure.get_size_inches()
    labels, handles = format_labels(entries, width - 0.6), list(entries.values())
    line_count = sum(map(count_lines, labels))
    is_small = line_count <= MAX_INNER_LEGEND_LINES and max(map(measure_width, labels)) <= MAX_INNER_LEGEND_WIDTH
    if location is not None and is_small:
        figure.figure.axes[0].legend(handles, labels, loc=location, handlelength=1.2)
    else:
        total_height = height + LINE_HEIGHT * (line_count + 0.3 * len(labels) + 1)
        figure.figure.set_size_inches(width, total_height)
        figure.figure.set_layout_engine("tight", pad=LAYOUT_PADDING, rect=(0, 1 - height / total_height, 1, 1))
        figure.figure.legend(handles, labels, loc="lower left", handlelength=1.6)


@with_style
def plot_lines(
    name: str,
    caption: str,
    x_label: str,
    y_label: str,
    series: Mapping[str, Sequence[Series]],
    title: str = "",
    log_x: bool = False,
) -> Figure:
    """Plot the lines of each legend entry of `series`, on a log x axis if `log_x`. See `create_figure` for the rest."""
    figure, axes = create_figure(name, caption, x_label, y_label, title=title)
    handles = {}
    for label, lines in series.items():
        for xs, ys in lines:
            style: Any = {"marker": "o" if len(xs) <= 12 else "", "linewidth": 1.5 if len(lines) == 1 else 0.8}
            (handles[label],) = axes.plot(xs, ys, "-", color=SPLIT_COLORS.get(label), markersize=3, **style)
    if log_x:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
    elif all(isinstance(value, int) for lines in series.values() for xs, _ in lines for value in xs):
        axes.xaxis.set_major_locator(MaxNLocator(MAX_TICK_INTERVALS, integer=True, min_n_ticks=1))
    if len(series) > 1:
        add_legend(figure, handles, "best")
    return figure


@with_style
def plot_learning_curves(name: str, configurations: Mapping[str, Mapping[int, Sequence[float]]], metric: str) -> Figure:
    """Plot a metric against the size of the training set.

    Args:
        name: The stem of the file names.
        configurations: For each configuration and each count of training images, the scores of its runs.
        metric: The label of the y axis.
    """
    caption = f"{metric} against the size of the training set. A dot is a run, and a line joins the means."
    figure, axes = create_figure(name, caption, "Training images", metric, (4.6, 3.1))
    handles = {}
    for label, scores in configurations.items():
        (handles[label],) = axes.plot(list(scores), [np.mean(runs) for runs in scores.values()], linewidth=1.2)
        for size, runs in scores.items():
            axes.scatter([size] * len(runs), runs, s=10, color=handles[label].get_color())
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(MaxNLocator(MAX_TICK_INTERVALS, integer=True))
    add_legend(figure, handles)
    return figure


@with_style
def plot_histograms(name: str, values: Mapping[str, np.ndarray], x_label: str, caption: str) -> Figure:
    """Overlay a histogram for each group of `values`. See `create_figure` for the other arguments."""
    figure, axes = create_figure(name, caption, x_label, "Images", (3.0, 2.5))
    edges = np.histogram_bin_edges(np.concatenate(list(values.values())), 30).tolist()
    for group in values.values():
        axes.hist(group, edges, alpha=0.6, histtype="stepfilled")
    add_legend(figure, dict(zip(values, axes.patches, strict=True)), "best")
    return figure


@with_style
def plot_forest(
    name: str, caption: str, split: str, groups: Mapping[str, Mapping[str, Estimate]], title: str
) -> Figure:
    """Plot a row for each group, and a panel for each metric. A vertical line marks the value of the first group.

    Args:
        name: The stem of the file names.
        caption: The caption in the report.
        split: The title of the split, which selects the color.
        groups: The estimates of each group, by the metric's title.
        title: The text above the last panel.
    """
    labels = format_labels(groups, FOREST_LABEL_WIDTH)
    heights = np.array([count_lines(label) + 0.4 for label in labels])
    positions = heights.cumsum() - heights / 2
    figure = _create_canvas((4.6, 0.75 + LINE_HEIGHT * heights.sum()))

    first = next(iter(groups.values()))
    panels = figure.subplots(1, len(first), squeeze=False)[0]
    for axes, metric in zip(panels, first, strict=True):
        estimates = [metrics[metric] for metrics in groups.values()]
        values, lows, highs = np.array([astuple(estimate) for estimate in estimates]).T
        is_defined = ~np.isnan(values)
        color = SPLIT_COLORS.get(split)
        axes.axvline(first[metric].value, color="0.75", linewidth=0.8, zorder=0)
        axes.hlines(positions[is_defined], lows[is_defined], highs[is_defined], colors=color)
        axes.plot(values[is_defined], positions[is_defined], "o", color=color, markersize=3.5)
        axes.set(xlabel=metric, ylim=(heights.sum(), 0), yticks=[])
        axes.xaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
        axes.tick_params(labelsize=SMALL_FONT_SIZE)
    panels[0].set_yticks(positions, labels)
    panels[-1].set_title(title, loc="right")
    return Figure(figure, name, caption)


def _wrap_label(label: str, max_width: float) -> str:
    wrapped = label = " ".join(label.split())
    while (width := measure_width(wrapped)) > max_width:
        character_count = int(max(map(len, wrapped.split("\n"))) * max_width / width)
        wrapped = textwrap.fill(label, character_count)
    return wrapped


@cache
def _has_glyph(character: str) -> bool:
    fonts = (font_manager.get_font(font_manager.findfont(name)) for name in FONTS)
    return character.isprintable() and any(font.get_char_index(ord(character)) for font in fonts)
