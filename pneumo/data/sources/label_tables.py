"""Read a CSV file, a workbook or a DataFrame as a header and rows of text."""

import csv
import gzip
import io
import re
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

import chardet
import pandas as pd

from pneumo.data.sources.files import DICOM_SUFFIXES, RASTER_SUFFIXES
from pneumo.utils.errors import PneumoError, format_list

if TYPE_CHECKING:
    from openpyxl.worksheet.worksheet import Worksheet

DELIMITERS = ",;\t|"
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252", "cp1251")
NON_ASCII_WORD = re.compile(rb"(?<![A-Za-z])[A-Za-z]*+[\x80-\xff][A-Za-z\x80-\xff]*")
HEADER_SEARCH_ROWS = 20
MAX_DECOMPRESSED_BYTES = 256 * 2**20
IMAGE_NAME = re.compile(rf"\S*\w(?:{'|'.join(map(re.escape, RASTER_SUFFIXES | DICOM_SUFFIXES))})", re.IGNORECASE)
# Pasted in from web pages, or left by concatenating files.
ZERO_WIDTH = re.compile("[\ufeff\u200b]")

Row = tuple[int, list[str]]


@dataclass(frozen=True)
class LabelTable:
    """A header and rows of unparsed text."""

    name: str  # for error messages
    header: list[str]
    cells: pd.DataFrame = field(default_factory=pd.DataFrame)  # indexed by line number and by column index
    unit: str = "row"  # the term for a line number in messages
    decimal_point: bool = True  # whether 1.264 is a decimal by default
    warnings: tuple[str, ...] = ()

    @cached_property
    def keys(self) -> list[str]:
        return [normalize_column_name(name) for name in self.header]

    def get_column(self, key: str) -> pd.Series:
        """Return the cells of the first column whose normalized name is `key`."""
        return self.cells[self.keys.index(key)]

    def find_column(self, name: str) -> int | None:
        """Return the index of the column `name`, matched exactly or else after normalization."""
        if name in self.header:
            return self.header.index(name)
        key = normalize_column_name(name)
        return self.keys.index(key) if key and key in self.keys else None

    def format_location(self, line: object) -> str:
        return f"{self.name}, {self.unit} {line}"

    def make_error(self, line: object, problem: str) -> PneumoError:
        return PneumoError(f"{self.format_location(line)}: {problem}")

    def parse_cells(self, cells: pd.Series, role: str, parse: Callable[[str], object]) -> pd.Series:
        """Apply `parse` once to each distinct value of `cells`. A ValueError is reported with its line and `role`."""
        values = {}
        for line, cell in cells.drop_duplicates().items():
            try:
                values[cell] = parse(cell)
            except ValueError as error:
                raise self.make_error(line, f"the {role} {error}") from None
        return cells.map(values.__getitem__)


def normalize_column_name(name: str) -> str:
    """Return the key of the column `name`: its letters and digits, in lower case."""
    return re.sub(r"[\W_]", "", name).lower()


def read_label_table(file: Path, known_keys: set[str]) -> LabelTable:
    """Read `file`. Its header is the one of the first HEADER_SEARCH_ROWS rows that has the most `known_keys`."""
    if file.suffix.lower() in (".xlsx", ".xlsm"):
        return _read_workbook(file, known_keys)
    return _read_csv(file, known_keys)


def convert_dataframe(dataframe: pd.DataFrame) -> LabelTable:
    """Convert `dataframe` to text. Its rows are numbered from 0, as in `iloc`."""
    values = dataframe.astype(object).where(dataframe.notna(), "").to_numpy()
    rows = enumerate(list(map(str, row)) for row in values)
    return _add_rows(LabelTable("the table", list(map(str, dataframe.columns))), rows)


def _score_header(cells: list[str], known_keys: set[str]) -> tuple[int, int]:
    return len(known_keys.intersection(map(normalize_column_name, cells))), len(cells) if any(cells) else 0


def _read_csv(file: Path, known_keys: set[str]) -> LabelTable:
    data = _decompress_gzip(file) if file.suffix.lower() == ".gz" else file.read_bytes()
    text = _decode_text(data, file)
    if "\0" in text or not text.strip():
        raise PneumoError(f"{file} is not a table: save it as 'CSV UTF-8' or as .xlsx")
    lines = io.StringIO(text, newline=None).readlines()

    def parse_header(start: int, delimiter: str) -> list[str]:
        window = [line[:10_000] for line in lines[start : start + 5]]  # a column name may contain line breaks
        return next(csv.reader(window, delimiter=delimiter, skipinitialspace=True))

    candidates = product(range(min(len(lines), HEADER_SEARCH_ROWS)), DELIMITERS)
    start, delimiter = max(candidates, key=lambda candidate: _score_header(parse_header(*candidate), known_keys))
    table = LabelTable(str(file), parse_header(start, delimiter), unit="line", decimal_point=delimiter != ";")
    return _add_rows(table, _iter_records(table, lines, start, delimiter))


def _decompress_gzip(file: Path) -> bytes:
    try:
        with gzip.open(file) as stream:
            data = stream.read(MAX_DECOMPRESSED_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise PneumoError(f"{file} is not a valid gzip file: {error}") from None
    if len(data) > MAX_DECOMPRESSED_BYTES:
        raise PneumoError(
            f"{file} decompresses to more than {MAX_DECOMPRESSED_BYTES // 2**20} MiB: decompress it first"
        )
    return data


def _decode_text(data: bytes, file: Path) -> str:
    # A table is mostly ASCII paths, which would outweigh the few words that reveal its encoding.
    sample = b" ".join(dict.fromkeys(NON_ASCII_WORD.findall(data)))
    encoding = chardet.detect(sample, include_encodings=ENCODINGS)["encoding"]
    try:
        return data.decode(str(encoding))
    except (UnicodeDecodeError, LookupError):
        raise PneumoError(
            f"{file} is not a table in UTF-8, UTF-16, Windows-1252 or Windows-1251: save it as 'CSV UTF-8' or as .xlsx"
        ) from None


def _iter_records(table: LabelTable, lines: list[str], start: int, delimiter: str) -> Iterator[Row]:
    padding = re.compile(rf'" +(?={re.escape(delimiter)}|$)')
    unpadded = (padding.sub('"', line) for line in lines[start:])
    reader = csv.reader(unpadded, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = start + 1
    problem = "a quotation mark is not closed, or text follows it"
    try:
        for cells in reader:
            end = start + reader.line_num
            # Two unpaired quotation marks would merge all the rows between them into one cell.
            if end > line and _is_merged_rows(lines[line - 1 : end], delimiter, len(table.header)):
                raise table.make_error(line, problem)
            yield line, cells
            line = end + 1
    except csv.Error:
        raise table.make_error(line, problem) from None


def _is_merged_rows(lines: list[str], delimiter: str, width: int) -> bool:
    """Return whether the `lines` of one record look like separate rows: they have `width` cells and name files."""
    full_lines = [line for line in lines if line.count(delimiter) >= width - 1]
    has_file_names = all(re.search(r"\w\.[A-Za-z]{3,5}\b", line) for line in full_lines)
    return len(full_lines) > 2 or (len(full_lines) == 2 and has_file_names)


def _read_workbook(file: Path, known_keys: set[str]) -> LabelTable:
    import openpyxl  # slow to import

    try:
        with warnings.catch_warnings(action="ignore"):  # about styles
            workbook = openpyxl.load_workbook(file, data_only=True, keep_links=False)
    except OSError:
        raise
    except Exception as error:  # openpyxl has no error class of its own
        raise PneumoError(f"{file} is not a readable Excel workbook ({type(error).__name__})") from None
    visible = [worksheet for worksheet in workbook.worksheets if worksheet.sheet_state == "visible"]
    worksheets = {worksheet.title: rows for worksheet in visible if (rows := _read_worksheet(worksheet))}
    if not worksheets:
        raise PneumoError(f"{file} is empty")
    scores = {
        (name, start): _score_header(cells, known_keys)
        for name, rows in worksheets.items()
        for start, (_, cells) in enumerate(rows[:HEADER_SEARCH_ROWS])
    }
    name, start = max(scores, key=scores.__getitem__)
    table = LabelTable(str(file), worksheets[name][start][1])
    if others := [other for other in worksheets if other != name]:
        warning = f"Only the worksheet {name} of {file.name} is read, not {format_list(others)}."
        table = replace(table, warnings=(warning,))
    return _add_rows(table, worksheets[name][start:])


def _read_worksheet(worksheet: "Worksheet") -> list[Row]:
    """Return the rows and columns that have values, as text. A merged cell's value is repeated over its range."""
    # iter_rows would create every cell up to the last formatted one, which may be in row 1,048,576.
    stored_cells = worksheet._cells
    values = {coordinate: str(cell.value) for coordinate, cell in stored_cells.items() if cell.value not in (None, "")}
    for merged in worksheet.merged_cells.ranges:
        if value := values.get((merged.min_row, merged.min_col)):
            values |= dict.fromkeys(merged.cells, value)
    rows = sorted({row for row, _ in values})
    columns = sorted({column for _, column in values})
    return [(row, [values.get((row, column), "") for column in columns]) for row in rows]


def _add_rows(table: LabelTable, rows: Iterable[Row]) -> LabelTable:
    """Return `table` with `rows` as its cells, except empty rows and repetitions of the header."""
    table = replace(table, header=[" ".join(name.split()) for name in table.header])
    if file_name := next(filter(IMAGE_NAME.fullmatch, " ".join(table.header).split()), None):
        raise PneumoError(
            f"{table.name}: the header row is missing, as the first row names the image {file_name}. Add a first row "
            "of column names, such as path,label, and separate all columns with commas, semicolons or tabs"
        )
    keys = table.keys
    width = len(keys)
    records = {}
    for line, raw_cells in rows:
        cells = [(cell if cell.isascii() else ZERO_WIDTH.sub("", cell)).strip() for cell in raw_cells]
        cells += [""] * (width - len(cells))
        if not any(cells) or all(normalize_column_name(cell) == key for cell, key in zip(cells, keys, strict=False)):
            continue
        if any(cells[width:]):
            raise table.make_error(line, "more cells than the header has columns")
        records[line] = cells[:width]
    if not records:
        raise PneumoError(f"{table.name} has a header but no rows")
    return replace(table, cells=pd.DataFrame(list(records.values()), index=list(records), dtype=object))
