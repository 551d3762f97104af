import re

import numpy as np
import pytest
from matplotlib.colors import to_hex, to_rgb
from matplotlib.text import Text
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score

from pneumo.evaluation.predictions import Predictions
from pneumo.reporting.classification_plots import plot_calibration, plot_confusion_matrix, plot_mean_roc
from pneumo.reporting.plots import SPLIT_COLORS, format_labels, measure_width, plot_lines
from prediction_factory import BINARY_CLASSES, make_report, make_rows, make_study_predictions
from report_support import CLASSES, LONG_NAME, SITES, make_multilingual_report


def test_wrapped_labels_keep_every_character():
    for text in (LONG_NAME, SITES[0], SITES[-1], CLASSES[3], "W" * 50, "some/long/path/" * 9):
        (label,) = format_labels([text], 0.9)
        assert measure_width(label) <= 0.9
        assert "".join(label.split()) == text.replace(" ", "")


def test_long_names_are_not_clipped():
    figures = {figure.name: figure.figure for figure in make_multilingual_report().figures}
    legend = [text.get_text().replace("\n", " ") for text in figures["reliability_sites"].legends[0].get_texts()]
    assert len(set(legend)) == len(SITES)
    assert {LONG_NAME + "East", "Городская больница", "مستشفى القاهرة"} <= set(legend)
    for name, figure in figures.items():
        figure.draw_without_rendering()
        for text in figure.findobj(Text):
            if re.search(r"[^\W\d]", text.get_text()):
                box = text.get_window_extent()
                assert figure.bbox.padded(3).count_contains(box.corners()) == 4, (name, text.get_text())


def test_single_layout_pass_keeps_the_axis_label_inside():
    """With an automatic tick count, the layout would measure "0.9" and the PNG would show "0.90"."""
    plot = plot_lines("auroc", "", "Epoch", "AUROC", {"Training": [([1, 2], [0.548, 0.896])]})
    assert plot.png and plot.figure.axes[0].yaxis.label.get_window_extent().x0 >= 0


def test_split_colors_are_consistent_and_roc_legend_has_auroc():
    splits = {"val": make_study_predictions(seed=1), "test": make_study_predictions(seed=2)}
    figures = make_report(splits)[1].figures
    figures += make_report({"test": splits["test"]})[1].figures
    figures.append(plot_lines("loss", "", "", "", {"Training": [([1], [1])], "Validation": [([1], [1])]}))
    colors = {}
    for legend in filter(None, (figure.figure.axes[0].get_legend() for figure in figures)):
        for text, handle in zip(legend.get_texts(), legend.legend_handles, strict=True):
            colors.setdefault(text.get_text().split(",")[0], set()).add(to_hex(handle.get_color()))
    split_colors = [*colors["Training"], *colors["Validation"], *colors["Test"]]
    assert len(split_colors) == len(set(split_colors)) == 3

    area = roc_auc_score(splits["test"].labels, splits["test"].probabilities)
    assert figures[0].figure.axes[0].get_legend().get_texts()[1].get_text() == f"Test, AUROC {area:.3f}"


def test_calibration_plot_has_an_interval_per_bin():
    labels, probabilities = np.repeat([0, 1, 0, 1], [30, 10, 1, 4]), np.repeat([0.25, 0.85], [40, 5])
    predictions = Predictions(make_rows(labels, probability=probabilities), BINARY_CLASSES)
    bars = plot_calibration("reliability", {"Test": predictions}).figure.axes[0].collections[1].get_segments()
    for bar, probability, counts in zip(bars, (0.25, 0.85), ((10, 40), (4, 5)), strict=True):
        assert bar[:, 0] == pytest.approx(probability)
        assert bar[:, 1] == pytest.approx(tuple(binomtest(*counts).proportion_ci()))


def compute_contrast(first, second):
    """Return WCAG 2's contrast ratio of two colors, from 1 to 21."""
    channels = np.array([to_rgb(first), to_rgb(second)])
    linear = np.where(channels <= 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4)
    darker, lighter = sorted(linear @ [0.2126, 0.7152, 0.0722])
    return (lighter + 0.05) / (darker + 0.05)


@pytest.mark.parametrize("split", SPLIT_COLORS)
def test_confusion_matrix_text_has_enough_contrast(split):
    counts = [[100, 0, 0], [25, 75, 0], [0, 10, 90]]
    axes = plot_confusion_matrix("confusion", counts, ["a", "b", "c"], split, "").figure.axes[0]
    cells = axes.collections[0]
    for text, background in zip(axes.texts, cells.to_rgba(cells.get_array().ravel()), strict=True):
        assert compute_contrast(text.get_color(), background) >= 4.5, text.get_text()


def get_curve_area(figure):
    x, y = figure.axes[0].lines[0].get_data()
    return np.trapezoid(y, x)


def test_mean_roc_averages_runs():
    labels, rng = np.arange(200) % 2, np.random.default_rng(0)
    runs = [(np.zeros(200), labels, rng.normal(labels * shift)) for shift in (0, 2)]
    expected = np.mean([roc_auc_score(labels, scores) for _, _, scores in runs])
    assert get_curve_area(plot_mean_roc("roc", {"a": runs}, "").figure) == pytest.approx(expected, abs=0.002)


def test_mean_roc_gives_a_tiny_site_little_weight():
    """Two misordered images have the weight 1/20 × 1/20, against 1 for the large site."""
    labels = np.arange(202) % 2
    sites, scores = np.arange(202) >= 200, np.append(np.random.default_rng(0).normal(labels[:200]), [1, 0])
    expected = roc_auc_score(labels[:200], scores[:200]) / (1 + 1 / 400)
    figure = plot_mean_roc("roc", {"a": [(sites, labels, scores)]}, "").figure
    assert get_curve_area(figure) == pytest.approx(expected, abs=0.002)
    assert figure.legends[0].get_texts()[0].get_text() == f"a, AUROC {expected:.3f}"
