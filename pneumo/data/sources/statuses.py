"""Parse each row's status for one finding, from a column of codes or from a column of lists."""

import re
from collections.abc import Collection
from functools import cache

import pandas as pd

from pneumo.data.sources.cells import MISSING_MARKERS, NEGATIVE_MARKERS, parse_label
from pneumo.data.sources.label_tables import LabelTable
from pneumo.data.sources.vocabulary import (
    NEGATIVE,
    PNEUMONIA,
    POSITIVE,
    UNSURE,
    get_meaning,
    is_disease,
    is_negative,
    is_same_finding,
    matches_finding,
)

# A status is one of these, or NaN if it is unknown.
PRESENT = "present"
ABSENT = "absent"  # the image may be normal or have another finding
NO_FINDING = "normal"
OTHER = "other"  # the image is abnormal, but negative for this finding
UNCERTAIN = "(uncertain)"  # also the label of a row until data.uncertain is applied

STATUS_BY_MEANING = {POSITIVE: PRESENT, NEGATIVE: ABSENT, UNSURE: UNCERTAIN}
# The values of a finding's column in a listing. data.uncertain replaces -1.
VALUE_BY_STATUS = {PRESENT: 1.0, ABSENT: 0.0, NO_FINDING: 0.0, OTHER: 0.0, UNCERTAIN: -1.0}


def parse_code_status(cell: str) -> str | None:
    """Return the status in a `cell` of a finding's column, or None if it is blank. Raise a ValueError if invalid."""
    code = parse_label(cell).lower()
    if code in MISSING_MARKERS or code == "unknown":
        return None
    if code in ("-1", "?"):
        return UNCERTAIN
    if code in NEGATIVE_MARKERS:
        return ABSENT
    if (meaning := get_meaning(code)) not in STATUS_BY_MEANING:
        raise ValueError(f"'{cell}' is not 1, 0, -1 or blank")
    return STATUS_BY_MEANING[meaning]


def has_codes(cells: pd.Series) -> bool:
    """Return whether `cells` are valid in a finding's column, and at least one is positive."""
    try:
        return PRESENT in set(map(parse_code_status, cells.unique()))
    except ValueError:
        return False


@cache
def split_list(cell: str) -> tuple[str, ...]:
    """Return the names in a `cell` such as Mass|Edema, "mass, edema" or ['mass', 'edema']."""
    names = re.findall(r"""(?:'[^']*'|"[^"]*"|[^|;,])+""", cell.removeprefix("[").removesuffix("]"))
    return tuple(filter(None, (name.strip("'\" ") for name in names)))


def list_named_findings(table: LabelTable, key: str) -> list[str]:
    """Return the findings that the lists in the column `key` name, in alphabetical order."""
    cells = [cell for cell in table.get_column(key).unique() if cell.lower() not in MISSING_MARKERS]
    names = {name for cell in cells for name in split_list(cell) if not is_negative_name(name)}
    names = {name for name in names if get_meaning(name) != UNSURE}
    return sorted(names, key=lambda name: (name.casefold(), name))


def parse_list_status(
    table: LabelTable, finding: str, key: str, has_known_names: bool = False, opacities: Collection[str] = ()
) -> pd.Series:
    """Return each row's status for `finding` from the lists in the column `key` of `table`.

    Args:
        table: The unparsed text.
        finding: Its name, in any spelling.
        key: The normalized column name.
        has_known_names: Whether an unknown name is a misspelling, so that its row is not a negative.
        opacities: The findings that count as pneumonia.
    """
    targets = [finding, *opacities] if is_same_finding(finding, PNEUMONIA) else [finding]

    def parse_cell(cell: str) -> str | None:
        names = split_list(cell)
        if cell.lower() in MISSING_MARKERS:
            return None
        if any(matches_finding(name, target) for name in names for target in targets):
            return PRESENT
        if UNSURE in map(get_meaning, names):
            return UNCERTAIN
        if all(map(is_negative_name, names)):
            return NO_FINDING
        return OTHER if not has_known_names or all(map(is_disease, names)) else None

    return table.parse_cells(table.get_column(key), "finding", parse_cell)


def vote_statuses(statuses: pd.Series, images: pd.Series, readers: pd.Series) -> pd.Series:
    """Give all rows of an image one status: PRESENT if at least half of its readers marked it, UNCERTAIN if fewer did.

    Args:
        statuses: The status of each row.
        images: The image of each row.
        readers: The reader of each row.
    """

    def count_readers(is_selected: pd.Series) -> pd.Series:
        return readers.where(is_selected).groupby(images).transform("nunique")

    voted = statuses.astype(object)
    for status in (NO_FINDING, ABSENT, OTHER, UNCERTAIN):  # a later one takes precedence
        voted = voted.mask((statuses == status).groupby(images).transform("any"), status)
    votes = count_readers(statuses == PRESENT)
    return voted.mask(votes > 0, UNCERTAIN).mask((votes > 0) & (2 * votes >= count_readers(statuses.notna())), PRESENT)


@cache
def is_negative_name(name: str) -> bool:
    """Like `is_negative`, but a marker such as "–" is negative too."""
    return is_negative(name) or name in NEGATIVE_MARKERS
