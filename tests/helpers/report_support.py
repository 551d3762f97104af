"""Long and non-Latin names for reports, and a check of LaTeX files."""

import re
import shutil
import subprocess

import pytest

from prediction_factory import make_report, make_study_predictions

requires_latex = pytest.mark.skipif(not shutil.which("pdflatex"), reason="there is no pdflatex on PATH")

LONG_NAME = "The Royal University Hospital of Saint Bartholomew and Saint Thomas, Department of Radiology, "
SITES = (
    "Городская больница",
    "Νοσοκομείο Αθηνών",
    "山西",
    "陕西",
    "مستشفى القاهرة",
    LONG_NAME + "East",
    LONG_NAME + "West",
)
CLASSES = ("NORMAL", "пневмония", "肺炎", "_" + "VERY_LONG_CLASS_NAME_" * 3, "โรคปอดบวม")


def make_multilingual_report():
    """Return a report with the `SITES` and `CLASSES`."""
    splits = {split: make_study_predictions(500, 1, split, SITES, CLASSES, SITES) for split in ("val", "test")}
    return make_report(splits, sites=SITES)[1]


def list_latex_errors(directory, files, points=10):
    """Return the errors and overflows of pdflatex, with `files` in an article on A4 paper."""
    body = "\n\n".join(file.read_text(encoding="utf-8") for file in files)
    preamble = rf"\documentclass[a4paper,{points}pt]{{article}}\usepackage{{booktabs,adjustbox}}"
    (directory / "document.tex").write_text(
        f"{preamble}\\begin{{document}}\n{body}\n\\end{{document}}\n", encoding="utf-8"
    )
    command = ["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "document.tex"]
    subprocess.run(command, cwd=directory, capture_output=True, timeout=120)
    log = (directory / "document.log").read_text(errors="replace")
    assert "Output written on document.pdf" in log
    return re.findall(r"^(?:!|Overfull|Missing character).*", log, re.MULTILINE)
