"""Detect how a label table records several findings, and read a column of values for each."""

import math
from dataclasses import replace
from typing import NamedTuple

import pandas as pd

from pneumo.config.schema import SourceConfig
from pneumo.data.sources.columns import READER_NAMES, find_columns
from pneumo.data.sources.label_tables import LabelTable
from pneumo.data.sources.public_formats import KNOWN_KEYS, TableFormat, has_chexpert_codes, parse_chexpert_status
from pneumo.data.sources.statuses import VALUE_BY_STATUS, has_codes, parse_code_status, split_list, vote_statuses
from pneumo.data.sources.vocabulary import (
    PNEUMONIA,
    POSITIVE,
    get_finding_key,
    get_meaning,
    is_disease,
    is_negative,
    is_same_finding,
    matches_finding,
)
from pneumo.utils.errors import PneumoError


class TableFindings(NamedTuple):
    """The findings of one label table."""

    values: dict[str, pd.Series | float]  # of each requested finding that the table has, in order
    names: list[str]  # all of its findings
    # The first finding that the format parses. Its values are NaN, since it becomes the label that options apply to.
    label_finding: str | None = None


def detect_finding_lists(table: LabelTable, table_format: TableFormat, config: SourceConfig) -> TableFormat:
    """Return `table_format`, extended if the label column of `table` has lists, or a row for each finding."""
    if table_format.parse_status or config.positive:
        return table_format
    configured = {str(role): name for role, name in config.columns.items()}
    if (name := configured.get("label")) and table.find_column(name) is None:  # it may name a finding in the lists
        del configured["label"]
    columns, _ = find_columns(table, configured, table_format.columns, with_masks=False)
    if "label" not in columns or "path" not in columns:
        return table_format
    labels, images = table.cells[columns["label"]], table.cells[columns["path"]]
    names = {name for cell in labels.unique() for name in split_list(cell)}
    has_codes_as_names = any(name.isdigit() or get_meaning(name) == POSITIVE for name in names)
    has_diseases = any(is_disease(name) or matches_finding(name, PNEUMONIA) for name in names)
    if has_codes_as_names or not (config.findings or has_diseases):
        return table_format

    def is_list(cell: str) -> bool:
        # In a single label, a comma may be punctuation, as in "pneumonia, viral".
        has_commas = len(split_list(cell)) > 1 and any(map(is_disease, split_list(cell)))
        return (cell.startswith("[") and cell.endswith("]")) or "|" in cell or (bool(config.findings) and has_commas)

    repeated = labels[labels.map(get_finding_key).groupby(images).transform("nunique") > 1].unique()
    # Without readers, a normal row beside a positive row is a conflict.
    are_findings = bool(config.findings) and not any(map(is_negative, repeated))
    has_row_per_finding = len(repeated) > 0 and (are_findings or _find_reader_column(table) is not None)
    if not has_row_per_finding and not any(map(is_list, labels.unique())):
        return table_format
    table_format = replace(table_format, has_row_per_finding=has_row_per_finding)
    return table_format.with_finding_lists(table.keys[columns["label"]])


def read_findings(
    table: LabelTable,
    table_format: TableFormat,
    columns: dict[str, int],
    config: SourceConfig,
    images: pd.Series,
    is_label_free: bool,
) -> TableFindings:
    """Read those of config.findings that `table` has. A finding's own column takes precedence over lists.

    Args:
        table: The unparsed text.
        table_format: Its format.
        columns: The index of each column that has a role.
        config: The options.
        images: The image of each row.
        is_label_free: Whether the format sets the label, since the user has named no column or finding for it.
    """
    if not config.findings:
        return TableFindings({}, [])
    listed = table_format.list_findings(table) if table_format.list_findings else []
    listed.sort(key=lambda name: not is_same_finding(name, PNEUMONIA))
    used = {*columns.values(), *map(table.find_column, [*config.subgroups, *config.readers, *READER_NAMES])}
    if table_format.has_finding_columns:
        used |= set(map(table.find_column, listed))
    unused = {index: name for index, name in enumerate(table.header) if name and index not in used}
    column_names = [
        name for index, name in unused.items() if is_disease(name) or (not listed and _is_finding(table, index))
    ]
    names = list({get_finding_key(name): name for name in [*listed, *column_names]}.values())

    values: dict[str, pd.Series | float] = {}
    label_finding = None
    for name in names if config.findings == "all" else config.findings:
        targets = [name, *table_format.opacities] if is_same_finding(name, PNEUMONIA) else [name]
        is_listed = any(matches_finding(other, target) for other in listed for target in targets)
        statuses = _parse_finding_column(table, name, unused)
        if statuses is None and is_listed and table_format.parse_status:
            if not label_finding and is_label_free:
                values[name], label_finding = math.nan, name
                continue
            statuses = table_format.parse_status(table, name)
        if statuses is not None:
            values[name] = combine_statuses(table, table_format, statuses, images).map(VALUE_BY_STATUS).astype(float)
    return TableFindings(values, names, label_finding)


def combine_statuses(table: LabelTable, table_format: TableFormat, statuses: pd.Series, images: pd.Series) -> pd.Series:
    """Return the rows' `statuses`, combined for each of `images` if `table` has a row per reader or per finding."""
    if (index := _find_reader_column(table)) is not None:
        return vote_statuses(statuses, images, table.cells[index])
    return vote_statuses(statuses, images, images) if table_format.has_row_per_finding else statuses


def _find_reader_column(table: LabelTable) -> int | None:
    return next((index for index, key in enumerate(table.keys) if key in READER_NAMES), None)


def _is_finding(table: LabelTable, index: int) -> bool:
    """Return whether the column `index`, which is named after no known disease, is a finding by its cells."""
    return (
        not is_negative(table.header[index]) and table.keys[index] not in KNOWN_KEYS and has_codes(table.cells[index])
    )


def _parse_finding_column(table: LabelTable, finding: str, candidates: dict[int, str]) -> pd.Series | None:
    """Return the statuses in the column of `finding`, or None if none of the `candidates` has its name."""
    indices = [index for index, name in candidates.items() if is_same_finding(name, finding)]
    if not indices:
        return None
    name, *others = (candidates[index] for index in indices)
    if others:
        raise PneumoError(f"{table.name}: the columns {name} and {others[0]} name one finding; rename one")
    if has_chexpert_codes(table, indices[0]):
        return parse_chexpert_status(table, name)
    return table.parse_cells(table.cells[indices[0]], f"{name} cell", parse_code_status)
