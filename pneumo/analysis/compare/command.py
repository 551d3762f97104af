"""`pneumo compare`: load results, build the tables, and write the CSV files and the report."""

import logging
from pathlib import Path

import pandas as pd

from pneumo.analysis.compare.tables import (
    INTERNAL_COLUMNS,
    build_configuration_table,
    build_evaluation_table,
    build_finding_table,
    build_held_out_table,
    expand_config_columns,
)
from pneumo.evaluation.stored_results import load_results
from pneumo.reporting.sections.compare_summary import render_comparison_report
from pneumo.reporting.tables import Table
from pneumo.utils.errors import PneumoError, format_list
from pneumo.utils.files import write_csv
from pneumo.utils.log import log_table
from pneumo.utils.outputs import REPORT_FILES, check_replaceable, lock_output_directory

log = logging.getLogger(__name__)

CSV_FILES = ("comparison.csv", "by_finding.csv", "held_out.csv", "evaluations.csv")
OUTPUT_FILES = (*REPORT_FILES, *CSV_FILES)


def compare_runs(paths: list[Path], output_directory: Path, rank_by: str, baseline: Path | None = None) -> None:
    """Compare runs and evaluations, print the result, and write it to `output_directory`.

    Args:
        paths: Runs, evaluations, or directories that contain them.
        output_directory: Receives the `OUTPUT_FILES`.
        rank_by: The validation metric that ranks classifiers.
        baseline: A run whose configuration replaces the leader as the reference.
    """
    if baseline is not None:
        paths = [baseline, *paths]
    check_replaceable(output_directory, "compare", OUTPUT_FILES, paths)
    results = load_results(paths)
    if not results.runs and not results.evaluations:
        raise PneumoError(
            f"no run has finished: {format_list(f'{path} ({status})' for path, status in results.excluded)}"
        )
    baseline_id = None if baseline is None else _read_baseline_id(baseline)

    comparison = evaluations = build_evaluation_table(results.evaluations)
    configurations = by_finding = held_out = pd.DataFrame()
    if results.runs:
        configurations = build_configuration_table(results.runs, rank_by, baseline_id)
        comparison, held_out = expand_config_columns(configurations), build_held_out_table(configurations)
        by_finding = build_finding_table(configurations)
    if baseline is not None and not (configurations.paired == "baseline").any():
        raise PneumoError(f"no other configuration has the data and the task of the baseline {baseline}")
    report = render_comparison_report(results, configurations, by_finding, held_out, evaluations)

    with lock_output_directory(output_directory, "compare", OUTPUT_FILES):
        for name, table in zip(CSV_FILES, (comparison, by_finding, held_out, evaluations), strict=True):
            (output_directory / name).unlink(missing_ok=True)
            if not table.empty:
                write_csv(output_directory / name, table.drop(columns=INTERNAL_COLUMNS, errors="ignore"))
        report.write(output_directory)
    for section in report.sections:
        for block in section.blocks:
            if isinstance(block, Table):
                log.info(section.title)
                header, *lines = block.format_rows()
                log_table(header, lines)
    for warning in report.warnings:
        log.info(warning)
    report.log_summary(output_directory)


def _read_baseline_id(path: Path) -> str:
    ids = {run.ids.recipe for run in load_results([path]).runs}
    if len(ids) != 1:
        raise PneumoError(f"--baseline requires a finished run, or the runs of one configuration, got {path}")
    return ids.pop()
