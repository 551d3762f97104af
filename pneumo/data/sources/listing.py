"""The result of reading one source: a table of image files and labels, with its warnings and exclusions."""

import math
import os
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Self

import pandas as pd

from pneumo.data.sources.columns import FINDING_PREFIX, READER_PREFIX, SUBGROUP_PREFIX
from pneumo.data.sources.vocabulary import get_finding_key

# `raw_label` is the label before data.labels or any other option changed it.
TEXT_COLUMNS = ("path", "label", "raw_label", "finding", "patient", "patient_directory", "split", "site", "view", "sex")
EXCLUDED_COLUMNS = ["path", "key", "split", "site"]


@dataclass(frozen=True)
class Listing:
    """The images of one source, not yet decoded. Each step of reading takes a listing and returns a new one.

    After `normalize_columns`, `table` has the TEXT_COLUMNS ("" if unknown) and `age`. If the source provides them, it
    also has `key`, `mask`, `boxes`, and a column for each subgroup, reader and finding.
    """

    root: Path  # the paths in `table` are relative to it
    table: pd.DataFrame
    is_label_table: bool = False
    warnings: list[str] = field(default_factory=list)  # for the log and the report
    details: list[str] = field(default_factory=list)  # for the log only
    labels: list[str] = field(default_factory=list)  # all valid keys of data.labels, including those of excluded rows
    finding_names: list[str] = field(default_factory=list)  # the valid values of data.findings, except classes
    has_findings: bool = False  # whether the source distinguishes normal images from those with other findings
    excluded: pd.DataFrame = field(default_factory=pd.DataFrame)  # the EXCLUDED_COLUMNS and a `reason`

    @property
    def exclusions(self) -> Counter[tuple[str, str]]:
        """The number of excluded images, by reason and by source split ("" if there is none)."""
        return Counter(self.excluded.filter(["reason", "split"]).itertuples(index=False, name=None))

    def assign(self, **columns: object) -> Self:
        """Return a copy whose table has the `columns` added or replaced."""
        return replace(self, table=self.table.assign(**columns))

    def add_warning(self, warning: str) -> Self:
        """Return a copy with `warning` appended."""
        return replace(self, warnings=[*self.warnings, warning])

    def exclude_rows(self, is_excluded: pd.Series, reason: str, suffix: str = "") -> Self:
        """Return a copy without the rows where `is_excluded`, counted under `reason`. `suffix` ends the warning."""
        rows = self.table[is_excluded].reindex(columns=EXCLUDED_COLUMNS, fill_value="")
        if rows.empty:
            return self
        has_paths = any(rows.path)  # a row whose key matches no file has none
        rows = rows.drop_duplicates("path") if has_paths else rows
        excluded = pd.concat([self.excluded, rows.assign(reason=reason)], ignore_index=True)
        listing = replace(self, table=self.table[~is_excluded], excluded=excluded)
        return listing.add_warning(
            f"Excluded: {format_count(len(rows), 'image' if has_paths else 'row')} {reason}{suffix}."
        )

    def normalize_columns(self) -> Self:
        """Return a copy whose table has the standard columns and a RangeIndex."""
        table = pd.DataFrame({name: self.table.get(name, "") for name in TEXT_COLUMNS}).astype(str)
        table["age"] = self.table.age.astype(float) if "age" in self.table else math.nan
        for name in self.table.columns:
            if name in ("key", "mask", "boxes") or name.startswith((SUBGROUP_PREFIX, READER_PREFIX, FINDING_PREFIX)):
                table[name] = self.table[name]
        return replace(self, table=table.reset_index(drop=True))


def list_findings(table: pd.DataFrame) -> list[str]:
    """Return the findings that have a column in `table`, in order."""
    return [name.removeprefix(FINDING_PREFIX) for name in table.columns if name.startswith(FINDING_PREFIX)]


def format_image_count(rows: pd.DataFrame) -> str:
    """Format the number of distinct paths in `rows`, as in "2 images"."""
    return format_count(rows.path.nunique(), "image")


def format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def join_listings(listings: list[Listing], root: Path) -> Listing:
    """Concatenate the `listings` of one data set, with their paths relative to `root`."""
    tables = align_columns([listing.table for listing in listings])
    excluded = [listing.excluded.copy() for listing in listings]
    for listing, table in zip(listings * 2, tables + excluded, strict=True):
        directory = PurePosixPath(Path(os.path.relpath(listing.root, root)).as_posix())
        for column in table.columns.intersection(["path", "mask"]):
            table[column] = [path and str(directory / path) for path in table[column]]
    findings = [name for table in tables for name in list_findings(table)]
    spellings = {get_finding_key(name): FINDING_PREFIX + name for name in reversed(findings)}
    renames = {FINDING_PREFIX + name: spellings[get_finding_key(name)] for name in findings}
    tables = [table.rename(columns=renames) for table in tables]
    return Listing(
        root,
        pd.concat(tables, ignore_index=True),
        is_label_table=any(listing.is_label_table for listing in listings),
        warnings=[warning for listing in listings for warning in listing.warnings],
        details=list(dict.fromkeys(line for listing in listings for line in listing.details)),
        labels=[label for listing in listings for label in listing.labels],
        finding_names=[name for listing in listings for name in listing.finding_names],
        has_findings=any(listing.has_findings for listing in listings),
        excluded=pd.concat(excluded, ignore_index=True),
    )


def align_columns(tables: list[pd.DataFrame]) -> list[pd.DataFrame]:
    """Return copies of `tables` with the same key, box, subgroup and reader columns. Added columns are blank."""
    names = dict.fromkeys(
        name for table in tables for name in table.columns if name.startswith(("key", SUBGROUP_PREFIX, READER_PREFIX))
    )
    if any("boxes" in table for table in tables):
        tables = [table if "boxes" in table else table.assign(boxes=[[] for _ in table.index]) for table in tables]
    return [table.assign(**{name: "" for name in names if name not in table}) for table in tables]
