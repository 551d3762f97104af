"""The table type of reports, and its Markdown."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd


@dataclass
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    text_columns: int = 1  # the count of leading columns that hold text; the others hold numbers
    hints: Sequence[str] = ()  # an explanation of each row, for HTML only

    def format_rows(self) -> list[list[str]]:
        """Return the header and the rows, with each cell on one line."""
        return [[" ".join(str(cell).split()) for cell in row] for row in (self.header, *self.rows)]


def as_markdown(table: Table) -> str:
    """Return `table` as Markdown, in which every cell is literal text."""
    alignments = [":--" if column < table.text_columns else "--:" for column in range(len(table.header))]
    header, *rows = (list(map(_escape_markdown, row)) for row in table.format_rows())
    return "".join(f"| {' | '.join(line)} |\n" for line in (header, alignments, *rows))


def _escape_markdown(cell: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", cell)


def make_counts_table(table: pd.DataFrame, classes: tuple[str, ...], splits: tuple[str, ...]) -> Table:
    """Count the images of each of `classes`, and the patients, in the sample `table`, by site and by `splits`."""
    rows = []
    for site, site_rows in table.groupby("site"):
        for split in splits:
            split_rows = site_rows[site_rows.split == split]
            if split_rows.empty:
                continue
            name = f"{site}, {split}" if table.site.nunique() > 1 else split
            class_counts = [(split_rows.label == label).sum() for label in classes]
            patient_count = split_rows.group[split_rows.patient != ""].nunique()
            rows.append([name, len(split_rows), *class_counts, patient_count or "unknown"])
    return Table(["Split", "Images", *classes, "Patients"], rows)
