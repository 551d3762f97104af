"""`pneumo audit`: run the checks, and write audit.json, the CSV files and the report."""

import logging
from pathlib import Path

import pandas as pd

from pneumo.analysis.audit.checks import audit_samples
from pneumo.checkpoints.run_directory import RunDirectory
from pneumo.config.keys import JsonDict
from pneumo.config.preprocessing import Preprocessing
from pneumo.config.schema import SourceConfig
from pneumo.data.samples import load_samples, select_labeled_rows
from pneumo.data.sources.roots import open_roots
from pneumo.data.stored_split import write_exclusions
from pneumo.reporting.sections.audit import AuditResult, render_audit_report
from pneumo.utils.files import write_csv, write_json
from pneumo.utils.log import log_table
from pneumo.utils.outputs import REPORT_FILES, check_replaceable, lock_output_directory, make_output_directory

log = logging.getLogger(__name__)

OUTPUT_FILES = (*REPORT_FILES, "findings.csv", "left_out.csv", "audit.json")


def audit_data(roots: list[Path], source_config: SourceConfig, output_directory: Path, show_images: bool) -> None:
    """Audit labeled data, print the result, and write it to `output_directory`.

    Args:
        roots: Image directories or label tables.
        source_config: How to read the roots.
        output_directory: Receives the `OUTPUT_FILES`.
        show_images: Whether the report includes radiographs.
    """
    check_replaceable(output_directory, "audit", OUTPUT_FILES, roots)
    if output_directory.is_dir():  # without its marker file, a directory inside the data would be read as a class
        make_output_directory(output_directory)
    audit = audit_samples(load_samples(open_roots(roots, source_config), Preprocessing()))
    report = render_audit_report(audit, show_images)
    columns = ["kind", "path", "other_path", "detail", *(["site", "other_site"] if audit.is_multisite else [])]
    with lock_output_directory(output_directory, "audit", OUTPUT_FILES):
        write_csv(output_directory / "findings.csv", audit.issues[columns])
        write_exclusions(RunDirectory(output_directory), audit.samples)
        report.write(output_directory)
        write_json(output_directory / "audit.json", _serialize_audit(audit))
    for table in report.tables.values():
        if table.text_columns < len(table.header):  # the others list files, as findings.csv does
            log_table(table.header, table.rows)
    for warning in report.warnings:
        log.info(warning)
    report.log_summary(output_directory)


def _serialize_audit(audit: AuditResult) -> JsonDict:
    def count_labels(table: pd.DataFrame) -> JsonDict:
        return {
            split: rows.label.value_counts().to_dict() for split, rows in select_labeled_rows(table).groupby("split")
        }

    return {
        "data": audit.samples.name,
        "n": len(audit.table),
        "classes": list(audit.samples.classes),
        "counts": count_labels(audit.table),
        "sites": {site: count_labels(rows) for site, rows in audit.table.groupby("site")},
        **({"findings": audit.finding_counts} if audit.samples.findings else {}),
        "faults": audit.issue_counts,
        "auroc": {subset: probes.aurocs for subset, probes in audit.feature_probes.items()},
        "shortcuts": audit.shortcut_subsets,
        "not_probed": audit.skipped_subsets,
        "giveaways": {
            scope: {attribute: metrics.model_dump() for attribute, metrics in probes.items()}
            for scope, probes in audit.attribute_probes.items()
        },
    }
