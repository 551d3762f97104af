"""The contents of the report and the terminal summary of a run or an external validation."""

import html
import io
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from rich.console import Console
from sklearn.metrics import average_precision_score, precision_score, recall_score, roc_auc_score

from pneumo.checkpoints.metadata import InternalMetrics
from pneumo.checkpoints.run_directory import RunDirectory
from pneumo.cli.terminal import TerminalHandler
from pneumo.evaluation.folds import rank_suspect_labels
from pneumo.evaluation.metrics import compute_metrics
from pneumo.evaluation.run_predictions import ClassifierPredictions, RunInfo
from pneumo.metrics.estimates import Estimate
from pneumo.reporting.formats import format_estimate, format_metric
from pneumo.reporting.run_report import render_report, write_results
from pneumo.utils.log import set_progress
from prediction_factory import make_gaussian_predictions, make_report

pytestmark = pytest.mark.usefixtures("no_plots")

EXTERNAL = {"is_external": True, "init_argument": "init=builtin", "data_arguments": f"'data.root={'a b/' * 30}c.csv'"}


def write_report(directory, predictions):
    """Return the report, its page without the style sheet, and the output on a terminal of 80 columns."""
    metrics, terminal, output = compute_metrics(predictions), TerminalHandler(), io.StringIO()
    report = render_report(metrics, predictions)
    terminal.console = Console(file=output, force_terminal=True, color_system=None, markup=False, width=80)
    previous = set_progress(terminal)
    try:
        write_results(RunDirectory(directory), metrics, predictions, report)
    finally:
        set_progress(previous)
    return report, html.unescape((directory / "report.html").read_text().partition("<body>")[2]), output.getvalue()


def make_predictions(table, **info):
    return ClassifierPredictions(splits={"test": table}, info=RunInfo(**info))


def make_view_predictions(pa_detected_count):
    """Of 100 positives per view, 91 AP ones are detected."""
    table = make_gaussian_predictions(200, 200, view=np.tile(np.repeat(["AP", "PA"], 100), 2))
    is_detected = np.concatenate([np.arange(100) < 91, np.arange(100) < pa_detected_count, np.zeros(200, bool)])
    return table.assign(probability=np.where(is_detected, 0.9, 0.1)).apply_threshold(0.5)


def test_report_opens_with_key_metrics_and_five_findings(tmp_path):
    table = make_view_predictions(58).assign(**{f"reader:{name}": "PNEUMONIA" for name in "ABCDE"})
    report, page, output = write_report(tmp_path, make_predictions(table, target_sensitivity=0.95))
    expected = "Sensitivity is only 58.0% for view PA, against 91.0% for AP."
    header, _, body = page.partition("<nav")
    assert re.findall("<li>(.*)</li>", header) == report.findings[:5] and report.findings[0] == expected
    assert re.findall("<li>(.*)</li>", body) == report.findings[5:] != []
    assert header.index("<dt>AUROC") < header.index("95% CI") < header.index("PA 58.0%") < header.index(expected)
    assert report.summary.level == "mixed"
    assert re.findall('href="#(.*?)"', body) == re.findall('<section id="(.*?)"', body)
    assert [section.title for section in report.sections[:2]] == ["Results by view", "Results"]
    assert (tmp_path / "table.md").read_text() == (tmp_path / "tables/results.md").read_text()
    assert re.search(r"Test, PA +200 .* 58\.0%", output) and output.count("\n- ") == 5


def test_subgroup_gap_within_chance_is_not_reported():
    _, report = make_report({"test": make_view_predictions(84)})
    assert report.summary.level == "good" and "view" not in " ".join(report.findings)


def test_results_have_predictive_values_and_likelihood_ratios():
    table = make_gaussian_predictions(60, 240, distance=2)
    labels, predicted = table.labels, table.predicted_labels
    sensitivity, specificity = (recall_score(labels, predicted, pos_label=label) for label in (1, 0))
    expected = {
        "PPV": f"{precision_score(labels, predicted):.1%}",
        "NPV": f"{precision_score(labels, predicted, pos_label=0):.1%}",
        "AUPRC": f"{average_precision_score(labels, table.probabilities):.3f}",
        "Positive likelihood ratio": f"{sensitivity / (1 - specificity):.2f}",
        "Negative likelihood ratio": f"{(1 - sensitivity) / specificity:.2f}",
    }
    cells = dict(make_report({"test": table})[1].tables["results"].rows)
    for title, value in expected.items():
        assert re.fullmatch(rf"{re.escape(value)} \([\d.]+–[\d.]+\)", cells[title])
    assert format_estimate("positive_likelihood_ratio", Estimate(low=3.2)) == "– (at least 3.20)"


def test_findings_have_separate_rows_curves_and_thresholds(tmp_path):
    effusion = make_gaussian_predictions(40, 160, distance=0.5, threshold=0.3, seed=1)
    effusion.rows.loc[150:, "target"] = -1
    pneumonia, known = make_gaussian_predictions(100, 100), effusion.rows[:150]
    outputs = {"Pneumonia": {"test": pneumonia}, "<Effusion>": {"test": effusion}}
    report, _, output = write_report(tmp_path, replace(make_predictions(pneumonia), finding_outputs=outputs))
    auroc = roc_auc_score(known.target, known.probability)
    row = pd.read_csv(tmp_path / "tables/findings.csv").iloc[1]
    assert (row.finding, row.n, row.positives, row.threshold) == ("<Effusion>", 150, 40, 0.3)
    assert row.auroc_low < row.auroc < row.auroc_high and row.auroc == pytest.approx(auroc)
    assert f"| 150 | 40 | 0.300 | {auroc:.3f} (" in (tmp_path / "tables/findings.md").read_text()
    assert re.search(rf"<Effusion> +40/150 +{auroc:.3f} \(", output)
    assert f"for 1 of 2 findings: <Effusion> ({auroc:.3f})" in report.findings[0]
    assert "<Effusion>" not in (tmp_path / "report.html").read_text()
    axes = next(figure for figure in report.figures if figure.name == "roc_findings").figure.axes[0]
    assert axes.get_legend().get_texts()[1].get_text() == f"<Effusion>, AUROC {auroc:.3f}"


def test_external_validation_lists_abstentions_and_prints_its_command_on_one_line(tmp_path):
    table = make_gaussian_predictions(100, 100, distance=2, unfamiliar=["upside down"] * 2 + [""] * 198)
    adults = InternalMetrics(split="test", n=500, auroc=0.999, site="adults")
    report, page, output = write_report(tmp_path, make_predictions(table, **EXTERNAL, internal_metrics=adults))
    assert report.title.startswith("External validation") and "Test" not in output
    assert report.tables["results"].header[1:] == [
        "External validation, all 200 images",
        "External validation without abstentions, 198 images",
        "Internal test set (adults), 500 images",
    ]
    assert report.tables["abstentions_2"].rows == [["0.png", "upside down"], ["1.png", "upside down"]]
    assert re.search(r"1\.png +upside down", output)
    command = f"pneumo train init=builtin {EXTERNAL['data_arguments']}"
    assert f"<code>{command}</code>" in page and f"\n    {command}\n" in output


@pytest.mark.parametrize(("aurocs", "expected"), [((0.999, 0.99), "mixed"), ((0.999, 0.9), "good")])
def test_external_validation_is_weaker_only_if_below_every_internal_site(aurocs, expected):
    sites = [InternalMetrics(split="test", n=50, auroc=auroc, site=str(auroc)) for auroc in aurocs]
    internal = InternalMetrics(split="test", n=100, auroc=0.999, sites=sites)
    _, report = make_report({"test": make_gaussian_predictions(200, 200, 2)}, **EXTERNAL, internal_metrics=internal)
    assert report.summary.level == expected and len(report.tables["results"].header) == 4


@pytest.mark.parametrize("distance", [-8, 0, 8])
def test_six_images_settle_nothing(distance):
    summary = make_report({"test": make_gaussian_predictions(3, 3, distance)}, **EXTERNAL)[1].summary
    assert (summary.level, summary.command) == ("mixed", "")
    assert summary.recommendation.startswith("6 images settle nothing")


def test_synthetic_warning_precedes_every_metric(tmp_path):
    report, page, output = write_report(tmp_path, make_predictions(make_gaussian_predictions(99, 99), synthetic=True))
    assert report.summary.level == "mixed" and "hospital" not in page
    assert all(text.index("SYNTHETIC") < text.index("AUROC") for text in (page, output))


def test_paired_difference_is_the_first_finding():
    before, after = (make_gaussian_predictions(100, 100, distance) for distance in (1, 3))
    predictions = replace(make_predictions(after), init_model=before)
    report = render_report(compute_metrics(predictions), predictions)
    expected = roc_auc_score(after.labels, after.probabilities) - roc_auc_score(after.labels, before.probabilities)
    assert report.findings[0].startswith(f"AUROC is higher than the init model's: {expected:+.3f} (+")
    assert {row[0]: row[-1] for row in report.tables["before_and_after"].rows}["AUROC"].startswith(f"{expected:+.3f}")


@pytest.mark.parametrize(("prevalence", "expected"), [(None, False), (0.5, True)])
def test_probabilities_are_called_calibrated_only_if_they_are(tmp_path, prevalence, expected):
    predictions = make_predictions(make_gaussian_predictions(50, 50), prevalence=prevalence, threshold_rule="youden")
    page = write_report(tmp_path, predictions)[1]
    assert ("are calibrated" in page) == expected and "Youden index" in page


def test_cross_validation_has_a_curve_per_fold_and_plots_name_their_threshold():
    table = make_gaussian_predictions(50, 50, threshold=0.25)
    table = table.assign(probability_0=1 - table.probabilities, probability_1=table.probabilities, label="")
    values = {f"{stage}/{key}": 0.5 for stage in ("train", "val") for key in ("loss", "accuracy", "f1")}
    predictions = ClassifierPredictions(
        splits={"out_of_fold": table},
        folds=[table.select(table.rows.index % 2 == fold) for fold in (0, 1)],
        suspects=rank_suspect_labels(table, 0.5),
        info=RunInfo(title="cnn2", history=[values | {"fold": fold} for fold in (0, 0, 0, 1, 1)]),
    )
    report = render_report(compute_metrics(predictions), predictions)
    axes = {figure.name: figure.figure.axes[0] for figure in report.figures}
    assert report.title == "cnn2: 2-fold cross-validation"
    assert report.findings[0].startswith(f"{((table.probabilities > 0.5) != table.labels).sum()} of 100 labels")
    assert [list(line.get_xdata()) for line in axes["training_loss"].lines] == [[1, 2, 3], [1, 2]] * 2
    expected = {"training_accuracy": 0.5, "training_f1": 0.5, "roc": 0.25, "confusion_out_of_fold": 0.25}
    assert {name: float(axes[name].get_title().partition("threshold")[2]) for name in expected} == expected


def test_search_has_a_table():
    trials = [{"params": {"C": c}, "train_f1": 1.0, "val_f1": f1} for c, f1 in ((0.1, 0.5), (10, 0.75))]
    _, report = make_report({"val": make_gaussian_predictions(9, 9)}, search={"trials": trials, "chosen": {"C": 10}})
    assert report.tables["search"].format_rows() == [
        ["C", "Training F1", "Validation F1", "Chosen"],
        ["0.1", "1.000", "0.500", ""],
        ["10", "1.000", "0.750", "yes"],
    ]


def test_tie_rounds_alike_from_either_direction():
    assert {format_metric("accuracy", float(np.nextafter(7 / 16, limit))) for limit in (0, 1)} == {"43.8%"}
