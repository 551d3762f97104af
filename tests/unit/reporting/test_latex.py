import re

import numpy as np
import pytest

from pneumo.reporting.latex import SUPPORTED_NON_ASCII, as_latex
from pneumo.reporting.tables import Table
from pneumo.reporting.transliteration import make_transliterator
from report_support import CLASSES, LONG_NAME, SITES, list_latex_errors, requires_latex


@requires_latex
def test_overflow_check_detects_oversized_tables(tmp_path):
    for rows in ("word " * 40, r"word \\ " * 80):
        (tmp_path / "bad.tex").write_text(rf"\begin{{tabular}}{{l}}{rows}\end{{tabular}}")
        assert "Overfull" in list_latex_errors(tmp_path, [tmp_path / "bad.tex"])[0]


@requires_latex
@pytest.mark.parametrize("points", [10, 11, 12])
def test_any_table_fits_a_page(tmp_path, points):
    rng = np.random.default_rng(0)
    characters = [*map(chr, range(128)), *SUPPORTED_NON_ASCII, *"ąđðþệ«»😀\u200f\u00ad"]
    words = [
        *SITES,
        *CLASSES,
        "0.5",
        "95.5% (93.5–97.1)",
        "",
        *("".join(rng.choice(characters, 12)) for _ in range(50)),
    ]
    tables = [
        Table(["Sign"], [[character * 150] for character in characters]),
        Table(["a", "b"], [[LONG_NAME * 70, 1]]),
        Table(["a"], []),
    ]
    for text_columns, columns, rows in [(1, 30, 5), (2, 7, 120), (3, 3, 10), (3, 5, 10), (1, 2, 10)]:
        header, *cells = rng.choice(words, (rows + 1, columns)).tolist()
        tables.append(Table(header, cells, text_columns))
    (tmp_path / "tables.tex").write_text("\n".join(map(as_latex, tables)), encoding="utf-8")
    assert not list_latex_errors(tmp_path, [tmp_path / "tables.tex"], points)


def test_split_table_keeps_every_cell():
    numbers = np.arange(1000, 3500).reshape(100, 25)
    latex = as_latex(Table(["Name", *"ABCDEFGHIJKLMNOPQRSTUVWXY"], [["row", *row] for row in numbers]))
    assert latex.count(r"\toprule") > 3
    assert sorted(map(int, re.findall(r"\d{4}", latex))) == numbers.ravel().tolist()


def test_transliterated_names_stay_distinct_and_keep_their_originals():
    names = ["山西", "陕西", "Москва", "Moskva", "Αθήνα", "Zürich"]
    transliterated = list(map(make_transliterator(names, str.isascii), names))
    assert len(set(transliterated)) == len(names)
    assert transliterated[3:] == ["Moskva", "Athina", "Zurich"]
    latex = as_latex(Table(["Site"], [[name] for name in names]))
    assert r"\romanised{Αθήνα}{Athina}" in latex
    assert "\nZürich \\\\" in latex


def test_columns_with_equal_headers_keep_their_cells():
    assert "\nx & x & {[}0{]} \\{\\} \\\\\n\\midrule\n1 & 2 & 3 \\\\\n" in as_latex(
        Table(["x", "x", "[0] {}"], [[1, 2, 3]])
    )
