"""The report stage: from a run's metrics and predictions to its report, its files and its terminal summary."""

import logging
from dataclasses import astuple, replace
from typing import Any

import pandas as pd

from pneumo.checkpoints.run_directory import RunDirectory
from pneumo.data.splits import LEAKAGE_PREFIX
from pneumo.evaluation.metrics import list_key_metrics, make_csv_tables
from pneumo.evaluation.predictions import Predictions
from pneumo.evaluation.run_predictions import (
    AutoencoderPredictions,
    ClassifierPredictions,
    RunPredictions,
    SegmenterPredictions,
)
from pneumo.evaluation.schema import ClassificationMetrics, RunMetrics, SplitMetrics
from pneumo.reporting.findings import list_report_findings
from pneumo.reporting.formats import (
    CI_LABEL,
    NOT_ABSTAINED_TITLE,
    SPLIT_TITLES,
    format_estimate,
    format_interval,
    format_metric,
    get_title,
)
from pneumo.reporting.page import MAX_KEY_FINDINGS, KeyMetric, Report
from pneumo.reporting.sections.classifier import iter_classifier_sections
from pneumo.reporting.sections.evaluated_sets import (
    describe_population,
    get_evaluation_title,
    get_metric_title,
    list_evaluated_sets,
)
from pneumo.reporting.sections.examples import make_abstention_table
from pneumo.reporting.sections.groups import FINDING_KEYS
from pneumo.reporting.sections.pixelwise import describe_autoencoder, describe_segmenter
from pneumo.reporting.sections.run import iter_run_sections
from pneumo.reporting.summary import summarize_classifier
from pneumo.utils.files import write_csv
from pneumo.utils.log import DISCLAIMER, SYNTHETIC_WARNING, log_table

log = logging.getLogger(__name__)

HEADER_KEYS = ("auroc", "sensitivity", "specificity", "precision", "npv", "accuracy", "f1")
MAX_LOGGED_ABSTENTIONS = 10


def render_report(metrics: RunMetrics[Any], predictions: RunPredictions) -> Report:
    """Build the report of a run, a cross-validation or an external validation."""
    info = predictions.info
    match predictions:
        case ClassifierPredictions():
            report = _describe_classifier(metrics, predictions)
        case SegmenterPredictions():
            report = describe_segmenter(metrics, predictions)
        case AutoencoderPredictions():
            report = describe_autoencoder(metrics, predictions)
    if not report.key_metrics:
        report.key_metrics = [_make_key_metric(metrics.final, key) for key in list_key_metrics(metrics)]
        report.population = describe_population(metrics.final_split, metrics.final.n, info)

    title = f"{info.title}: {len(metrics.folds)}-fold cross-validation" if metrics.folds else info.title
    about = [f"Data: {info.data_name}"]
    if info.is_multisite:
        about.append(f"Sites: {', '.join(info.sites)}")
    if info.is_external:
        title = f"{get_evaluation_title(info)} of {title}"
        about.append(f"Trained on {info.trained_on}")
    alerts = [SYNTHETIC_WARNING] if info.synthetic else []
    alerts += [warning for warning in info.warnings if warning.startswith(LEAKAGE_PREFIX)]
    warnings = [warning for warning in info.warnings if warning not in alerts]
    sections = [*report.sections, *iter_run_sections(metrics, info)]
    return replace(report, title=title, about=about, alerts=alerts, warnings=warnings, sections=sections)


def write_results(
    directory: RunDirectory, metrics: RunMetrics[Any], predictions: RunPredictions, report: Report
) -> None:
    """Write the CSV files, the report and, last, metrics.json. Then log the key metrics and the summary."""
    tables = make_csv_tables(predictions)
    if isinstance(predictions, ClassifierPredictions) and predictions.findings:
        tables["tables/findings.csv"] = _make_findings_csv(metrics)
    for name, table in tables.items():
        write_csv(directory.path / name, table)
    report.write(directory.path)
    directory.write_metrics(metrics.model_dump())

    for line in [report.title, *report.alerts]:
        log.info(line)
    _log_metrics(metrics, predictions)
    log.info(DISCLAIMER)
    estimates = [
        f"{each.title} {each.value} ({CI_LABEL}{each.interval})" for each in report.key_metrics if each.interval
    ]
    if estimates:
        log.info(f"{report.population}: {'; '.join(estimates[:3])}.")
    report.log_summary(directory.path, MAX_KEY_FINDINGS)


def _describe_classifier(metrics: RunMetrics[ClassificationMetrics], predictions: ClassifierPredictions) -> Report:
    sets = list_evaluated_sets(metrics, predictions)
    final, population = sets[-1], sets[-1].population
    if final.predictions.is_thresholded:
        finding = f" for {next(iter(predictions.findings))}" if predictions.findings else ""
        population += f", {final.metrics.positives} positive{finding}, at {final.decision_rule}"
    return Report(
        summarize_classifier(final, metrics, predictions.info),
        list_report_findings(sets, metrics, predictions),
        list(iter_classifier_sections(sets, metrics, predictions)),
        key_metrics=[
            _make_key_metric(final.metrics, key, final.predictions) for key in HEADER_KEYS if final.metrics.has(key)
        ],
        population=population,
        main_table="results",
    )


def _make_key_metric(metrics: SplitMetrics, key: str, predictions: Predictions | None = None) -> KeyMetric:
    views = getattr(metrics, "views", {})
    details = [
        f"{name} {format_metric(key, view.get_value(key))}" for name, view in views.items() if view.n < metrics.n
    ]
    value, interval = format_metric(key, metrics.get_value(key)), format_interval(key, metrics.get_estimate(key))
    return KeyMetric(get_metric_title(key, predictions), value, interval, details)


def _make_findings_csv(metrics: RunMetrics[ClassificationMetrics]) -> pd.DataFrame:
    """Return a row per split and finding, with each metric and the bounds of its 95% CI."""
    rows = []
    for split, total in metrics.splits.items():
        for name, finding in total.findings.items():
            row = {"split": split, "finding": name, **finding.model_dump(include={"n", "positives", "threshold"})}
            row.pop("intervals", None)
            for key in FINDING_KEYS:
                row |= zip((key, f"{key}_low", f"{key}_high"), astuple(finding.get_estimate(key)), strict=True)
            rows.append(row)
    return pd.DataFrame(rows)


def _log_metrics(metrics: RunMetrics[Any], predictions: RunPredictions) -> None:
    """Log a row per split and per view and site of the final one, then any findings and external abstentions."""
    final, is_external = metrics.final, predictions.info.is_external
    views = {name: view for name, view in getattr(final, "views", {}).items() if view.n < final.n}
    title = "All images" if is_external else SPLIT_TITLES[metrics.final_split]
    sets = [(SPLIT_TITLES[split], values) for split, values in metrics.splits.items() if values is not final]
    sets += [(f"{title}, {name}", values) for name, values in [*views.items(), *getattr(final, "sites", {}).items()]]
    sets.append((title, final))
    classifier = predictions if isinstance(predictions, ClassifierPredictions) else None
    if classifier and final.called is not None and final.called.n < final.n:
        sets.append((NOT_ABSTAINED_TITLE, final.called))
    keys = list_key_metrics(metrics)
    rows = [[name, values.n, *(format_metric(key, values.get_value(key)) for key in keys)] for name, values in sets]
    titles = [get_metric_title(key, classifier.final if classifier else None) for key in keys]
    log_table(["", "Images", *titles], rows)

    if classifier and final.findings:
        keys = ["sensitivity", "specificity"]
        rows = [
            [name, f"{each.positives}/{each.n}", format_estimate("auroc", each.auroc)]
            + [format_metric(key, each.get_value(key)) for key in keys]
            for name, each in final.findings.items()
        ]
        log_table([title, "Positives", "AUROC (95% CI)", *map(get_title, keys)], rows)
    if classifier and is_external and final.unfamiliar:
        table = make_abstention_table(classifier, MAX_LOGGED_ABSTENTIONS)
        log.info(f"Abstentions ({len(table.rows)} of {final.unfamiliar} are listed):")
        log_table(table.header, table.rows)
