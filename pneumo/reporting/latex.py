"""Format a table as LaTeX, for the packages booktabs and adjustbox.

adjustbox shrinks a tabular that exceeds the page. To keep the text legible, long cells are wrapped, and a very wide or
long table is split into several tabulars, each with the header and the text columns.
"""

import math
import re
import textwrap
from collections.abc import Iterator

import numpy as np
import pandas as pd

from pneumo.reporting.tables import Table
from pneumo.reporting.transliteration import make_transliterator

ESCAPES = str.maketrans(
    {
        **{symbol: f"\\{symbol}" for symbol in "&%$#_{}"},
        **{symbol: f"{{{symbol}}}" for symbol in "[]*"},  # at the start of a row, they would be arguments of \\
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\`{}",
        "–": "--",
        "−": "$-$",
        "±": r"$\pm$",
        "×": r"$\times$",
        "°": r"$^\circ$",
    }
)
BETWEEN_DASHES = re.compile("(?<=[-–—])(?=[-–—])")  # TeX would join them into a longer one
# The characters that pdflatex typesets without any package.
SUPPORTED_NON_ASCII = (
    "ÀÁÂÃÄÅÆÇÈÉÊËÌÍÎÏÑÒÓÔÕÖØÙÚÛÜÝàáâãäåæçèéêëìíîïñòóôõöøùúûüýÿß"
    "ĀāĂăĆćČčĎďĒēĖėĚěĞğĪīİŁłŃńŇňŌōŐőŒœŘřŚśŞşŠšŢţŤťŪūŮůŰűŹźŻżŽžȘșȚț"
    "–−±×°—“”…\N{LATIN SMALL LETTER DOTLESS I}\N{LEFT SINGLE QUOTATION MARK}\N{RIGHT SINGLE QUOTATION MARK}"
)
# In characters and lines of \footnotesize, on an A4 page of the article class.
PAGE_WIDTH, PAGE_HEIGHT, COLUMN_GAP = 84, 40, 2
MIN_TEXT_WIDTH, MIN_NUMBER_WIDTH = 20, 11
MAX_WORD_LENGTH = 32  # a longer word in a text column may be broken
MIN_SCALE = 0.75  # a table that would shrink further is split
SETUP = r"\begingroup\footnotesize\setlength{\tabcolsep}{0.4em}"
BOX_START = r"\noindent\begin{adjustbox}{max width=\linewidth, max totalheight=0.95\textheight}"


def as_latex(table: Table) -> str:
    """Return `table` as LaTeX, in which every cell is literal text."""
    originals = pd.DataFrame([table.header, *table.rows], dtype=object).map(str)
    texts = originals.map(make_transliterator(originals.to_numpy().ravel(), _has_glyph))
    lines = [r"% Needs \usepackage{booktabs,adjustbox}"]
    if not texts.equals(originals):
        lines.append(r"% With a font for these scripts, \newcommand{\romanised}[2]{#1} shows the original names.")
        lines.append(r"\providecommand{\romanised}[2]{#2}")

    wrapped = _wrap_cells(texts, table.text_columns)
    alignments = np.where(texts.columns < table.text_columns, "l", "r")
    cells = np.empty(texts.shape, object)
    for (row, column), original in np.ndenumerate(originals):
        cell = _stack_lines(wrapped.iat[row, column], alignments[column], is_header=row == 0)
        if texts.iat[row, column] != original:
            cell = rf"\romanised{{{_escape_text(' '.join(original.split()))}}}{{{cell}}}"
        cells[row, column] = cell

    boxes = []
    for rows, columns in _split_table(wrapped, table.text_columns):
        styler = pd.DataFrame(cells[np.ix_(rows, columns)], columns=cells[0, columns]).style.hide()
        tabular = styler.to_latex(column_format=f"@{{}}{''.join(alignments[columns])}@{{}}", hrules=True)
        boxes.append(f"{BOX_START}\n{tabular}\\end{{adjustbox}}")
    return "\n".join([*lines, SETUP, "\n\\par\\bigskip\n".join(boxes), r"\endgroup", ""])


def _has_glyph(character: str) -> bool:
    return " " <= character <= "~" or character in SUPPORTED_NON_ASCII


def _wrap_cells(texts: pd.DataFrame, text_column_count: int) -> pd.DataFrame:
    """Return the lines of each cell, under the largest limit on column widths with which the table fits the page."""
    is_text = texts.columns < text_column_count
    word_widths = _measure_columns(texts.map(str.split))
    min_widths = np.where(is_text, word_widths.clip(MIN_TEXT_WIDTH, MAX_WORD_LENGTH), MIN_NUMBER_WIDTH)
    body_widths = _measure_columns(texts[1:].map(str.splitlines))
    header_widths = _measure_columns(texts[:1].map(str.splitlines))
    full_widths = np.maximum(body_widths, np.minimum(header_widths, min_widths))
    limits = range(PAGE_WIDTH, 0, -1)
    limit = next((limit for limit in limits if (full_widths.clip(max=limit) + COLUMN_GAP).sum() <= PAGE_WIDTH), 0)
    widths = np.maximum(full_widths.clip(max=limit), min_widths)

    wrapped = np.empty(texts.shape, object)
    for (row, column), text in np.ndenumerate(texts):
        wrapper = textwrap.TextWrapper(widths[column], break_long_words=is_text[column] or row == 0)
        wrapped[row, column] = [line for paragraph in text.splitlines() for line in wrapper.wrap(paragraph)]
    return pd.DataFrame(wrapped)


def _measure_columns(wrapped: pd.DataFrame) -> np.ndarray:
    return np.array([max((len(line) for cell in cells for line in cell), default=0) for _, cells in wrapped.items()])


def _split_table(wrapped: pd.DataFrame, text_column_count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the indices of the body rows and of the columns of each tabular."""
    rows, columns = np.arange(1, len(wrapped)), np.arange(wrapped.shape[1])
    text_columns, number_columns = columns[:text_column_count], columns[text_column_count:]
    widths = _measure_columns(wrapped) + COLUMN_GAP
    free_width = max(PAGE_WIDTH / MIN_SCALE - widths[text_columns].sum(), widths.max())
    part_count = math.ceil(widths[number_columns].sum() / free_width) or 1
    pages = (wrapped.map(len).max(axis=1).clip(lower=1)[1:].cumsum() - 1) // PAGE_HEIGHT
    for part in np.array_split(number_columns, part_count):
        for page in np.split(rows, np.flatnonzero(np.diff(pages)) + 1):
            yield page, np.concatenate([text_columns, part])


def _stack_lines(lines: list[str], alignment: str, is_header: bool) -> str:
    text = r" \\ ".join(map(_escape_text, lines))
    if len(lines) > 1:
        baseline, gap = ("b", "") if is_header else ("t", r" \\[2pt]")
        return rf"\begin{{tabular}}[{baseline}]{{@{{}}{alignment}@{{}}}}{text}{gap}\end{{tabular}}"
    return text


def _escape_text(text: str) -> str:
    """Escape `text`. pandas' own escaping leaves < > | [ * and ligatures active."""
    printable = "".join(filter(str.isprintable, text))
    return "{}".join(part.translate(ESCAPES) for part in BETWEEN_DASHES.split(printable))
