"""Reports fit their medium: an A4 page in LaTeX, print, and a phone."""

import shutil
import warnings

import pytest
from playwright.sync_api import sync_playwright

from report_support import list_latex_errors, make_multilingual_report, requires_latex
from support import run_cli

requires_browser = pytest.mark.skipif(not shutil.which("chromium"), reason="there is no chromium on PATH")


@pytest.fixture(scope="module")
def multilingual_report(tmp_path_factory):
    """The directory of a report with long and non-Latin names, which was written without a warning."""
    directory = tmp_path_factory.mktemp("multilingual")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # a missing glyph, or a collapsed layout
        make_multilingual_report().write(directory)
    return directory


@requires_latex
def test_every_table_and_plot_of_every_command_fits_a_page(
    tmp_path, multilingual_report, cnn_run, svm_run, synthetic_data
):
    run_cli("evaluate", cnn_run, synthetic_data / "lungs.csv", "-o", tmp_path / "evaluation", "--include-seen")
    run_cli("audit", synthetic_data / "images", "-o", tmp_path / "audit")
    run_cli("compare", cnn_run, svm_run, tmp_path / "evaluation", "-o", tmp_path / "comparison")
    files = []
    for directory in (
        multilingual_report,
        cnn_run,
        *(tmp_path / name for name in ("evaluation", "audit", "comparison")),
    ):
        exported = sorted(directory.glob("tables/*.tex"))
        html_table_count = (directory / "report.html").read_text().count("<table")
        assert len(exported) == len(list(directory.glob("tables/*.md"))) == html_table_count
        files += [directory / "table.tex", *exported]
    plots = [*cnn_run.glob("plots/*.pdf"), *tmp_path.glob("*/plots/*.pdf"), multilingual_report / "plots/subgroups.pdf"]
    (tmp_path / "plots.tex").write_text("\n\n".join(rf"\noindent\includegraphics{{{plot}}}" for plot in plots))
    assert not list_latex_errors(tmp_path, [*files, tmp_path / "plots.tex"])


LIST_CLIPPED_CELLS = """() => [...document.querySelectorAll("section td, section th")]
  .filter(cell => cell.getBoundingClientRect().right > innerWidth + 1 || cell.scrollWidth > cell.clientWidth + 1)
  .map(cell => cell.textContent)"""


@requires_browser
def test_no_column_is_clipped_in_print_or_on_a_phone(multilingual_report, cnn_run):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        for directory in (multilingual_report, cnn_run):
            page.goto((directory / "report.html").as_uri())
            for media, width in (("screen", 360), ("print", 680)):  # 18 cm
                page.emulate_media(media=media)
                page.set_viewport_size({"width": width, "height": 800})
                assert page.evaluate(LIST_CLIPPED_CELLS) == [], media
