"""Parse the text of a table cell or a DICOM tag."""

import math
import re
import unicodedata
from contextlib import suppress
from pathlib import PurePosixPath

from pneumo.data.patients import GROUPED_INTEGER

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validate", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
MISSING_MARKERS = {"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "\\n"}
MISSING_MARKERS |= {"#ref!", "#value!", "#name?", "#div/0!"}
# Depending on the column, these are a negative result or a missing value.
NEGATIVE_MARKERS = {"none", "-", "–", "—"}
NO_VALUE = MISSING_MARKERS | NEGATIVE_MARKERS | {"?"}
SEXES = {"f": "F", "female": "F", "woman": "F", "m": "M", "male": "M", "man": "M"}
AGE = re.compile(r"(\d+(?:[.,]\d+)?(?:e[+-]?\d+)?)\s*([mwd]?)[a-z]*")
AGE_UNITS_PER_YEAR = {"": 1, "m": 12, "w": 365.25 / 7, "d": 365.25}
MAX_AGE_YEARS = 120
UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
# In pixels, 1,264 may be a decimal or have a thousands separator; 210,125 can only be a decimal.
AMBIGUOUS_NUMBER = re.compile(r"[1-9]([.,])\d{3}")
DECIMAL_PART = re.compile(r"([.,])\d+$")
# A space or an apostrophe before three digits, or the first of two separators.
THOUSANDS_SEPARATOR = re.compile(r"(?<=\d)(?:[\s'\u2019](?=\d{3})|[.,](?=\d{3}[.,]))")


def parse_text(cell: str) -> str:
    """Return `cell`, or "" for a marker such as NA or "-"."""
    return "" if cell.lower() in NO_VALUE else cell


def parse_label(cell: str) -> str:
    """Return the label in `cell`, where a spreadsheet's 1.0 is 1."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", cell.replace("−", "-"))


def parse_id(cell: str) -> str:
    """Return the ID in `cell`, where 7.0 is 7, but 7,000 and 7.000 are seven thousand."""
    return cell if GROUPED_INTEGER.fullmatch(cell) else parse_label(parse_text(cell))


def parse_subgroup(cell: str) -> str:
    """Return `cell` as written, or "" for a marker such as NA."""
    return "" if cell.lower() in MISSING_MARKERS else unicodedata.normalize("NFC", cell)


def parse_path(cell: str) -> str:
    """Return `cell` as a POSIX path. Raise a ValueError if it is empty."""
    if not cell:
        raise ValueError("is empty")
    return PurePosixPath(cell.replace("\\", "/")).as_posix()


def parse_split(cell: str) -> str:
    """Return the split in `cell`, or "" if it is blank. Raise a ValueError for any other text."""
    if cell and cell.lower() not in SPLIT_NAMES:
        raise ValueError(f"'{cell}' is not train, val or test")
    return SPLIT_NAMES.get(cell.lower(), "")


def parse_sex(cell: str) -> str:
    """Return F or M for a known spelling in `cell`, and otherwise its text."""
    return SEXES.get(cell.lower(), parse_text(cell))


def parse_age(cell: str) -> float:
    """Return the years in `cell`, such as 58, 058Y, 018M or "6 weeks"; NaN if it is invalid or implausible."""
    if not (match := AGE.fullmatch(cell.lower())):
        return math.nan
    years = float(match[1].replace(",", ".")) / AGE_UNITS_PER_YEAR[match[2]]
    return years if years <= MAX_AGE_YEARS else math.nan


def is_image_id(patient: str, path: str) -> bool:
    """Return whether `patient` is a UUID that names the file `path`, like RSNA's per-image patientId."""
    return bool(UUID.fullmatch(patient)) and PurePosixPath(path).stem.lower() == patient.lower()


def detect_decimal_separators(cells: set[str], default_to_point: bool) -> set[str]:
    """Return the unambiguous decimal separators in `cells`. Without any, return "." if `default_to_point`."""
    matches = [DECIMAL_PART.search(cell) for cell in cells if not AMBIGUOUS_NUMBER.fullmatch(cell)]
    separators = {match[1] for match in matches if match}
    if not separators and default_to_point and not any("," in cell for cell in cells):
        return {"."}
    return separators


def parse_coordinate(cell: str, decimal_separators: set[str]) -> float:
    """Return the number in `cell`, or NaN if it is blank. `decimal_separators` disambiguates one such as 1,264."""
    if not parse_text(cell):
        return math.nan
    digits = THOUSANDS_SEPARATOR.sub("", cell.replace("−", "-"))
    ambiguous = AMBIGUOUS_NUMBER.fullmatch(cell)
    if ambiguous and ambiguous[1] not in decimal_separators:
        digits = cell.replace(ambiguous[1], "")
        if not decimal_separators:
            raise ValueError(f"'{cell}' may be {digits} or a decimal: write it without a thousands separator")
    with suppress(ValueError):
        if math.isfinite(number := float(digits.replace(",", "."))):
            return number
    raise ValueError(f"'{cell}' is not a number")
