"""A report: a self-contained HTML page with sections of tables, plots and images, and a file per table and plot."""

import base64
import io
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from itertools import chain, count
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import jinja2
from PIL import Image

from pneumo.reporting.latex import as_latex
from pneumo.reporting.tables import Table, as_markdown
from pneumo.utils.files import write_atomically, write_text
from pneumo.utils.outputs import make_output_directory

if TYPE_CHECKING:
    import matplotlib.figure

log = logging.getLogger(__name__)

MAX_FILE_NAME_LENGTH = 60
MAX_KEY_FINDINGS = 5
type Level = Literal["good", "mixed", "bad"]


# At level INFO, it logs each glyph of each PDF.
logging.getLogger("fontTools").setLevel(logging.WARNING)


@dataclass
class Figure:
    figure: "matplotlib.figure.Figure"
    name: str  # the stem of its file names
    caption: str

    @cached_property
    def _laid_out_figure(self) -> "matplotlib.figure.Figure":
        """The figure after one layout pass. While it has a layout engine, `savefig` draws it twice."""
        if engine := self.figure.get_layout_engine():
            engine.execute(self.figure)
            self.figure.set_layout_engine(None)
        return self.figure

    @cached_property
    def png(self) -> bytes:
        buffer = io.BytesIO()
        self._laid_out_figure.savefig(buffer, format="png", pil_kwargs={"compress_level": 3})
        return buffer.getvalue()

    @property
    def uri(self) -> str:
        return encode_data_uri("image/png", self.png)

    def save(self, directory: Path) -> None:
        """Write the figure to `directory` as PNG and PDF."""
        import matplotlib

        stem = re.sub(r"[^\w-]", "_", self.name)
        with write_atomically(directory / f"{stem}.png") as temporary_file:
            temporary_file.write_bytes(self.png)
        # Publishers reject Type 3 fonts.
        with matplotlib.rc_context({"pdf.fonttype": 42}), write_atomically(directory / f"{stem}.pdf") as temporary_file:
            self._laid_out_figure.savefig(temporary_file, format="pdf", metadata={"CreationDate": None})


@dataclass
class CaptionedImage:
    image: Image.Image
    caption: str

    @property
    def uri(self) -> str:
        return encode_jpeg_uri(self.image, quality=90)


@dataclass
class Gallery:
    items: Sequence[Figure] | Sequence[CaptionedImage]
    columns: int = 4

    @property
    def has_plots(self) -> bool:
        return any(isinstance(item, Figure) for item in self.items)


@dataclass
class Section:
    title: str
    note: str
    blocks: Sequence[Table | Gallery]
    file_name: str = ""  # the stem of its tables' file names; by default it is derived from the title


@dataclass
class Summary:
    level: Level
    headline: str
    recommendation: str
    command: str = ""  # the shell command that follows the recommendation


@dataclass
class KeyMetric:
    title: str
    value: str
    interval: str  # the 95% CI, if any
    details: Sequence[str] = ()


@dataclass
class Report:
    summary: Summary
    findings: list[str]  # by decreasing importance; those beyond MAX_KEY_FINDINGS end the page
    sections: list[Section]
    title: str = ""
    about: list[str] = field(default_factory=list)  # the data and the sites
    warnings: list[str] = field(default_factory=list)
    alerts: list[str] = field(default_factory=list)  # warnings that apply to every metric, and so precede them
    key_metrics: Sequence[KeyMetric] = ()
    population: str = ""  # the images of `key_metrics` and `findings`
    main_table: str = ""  # the key in `tables` of table.md and table.tex; by default the first

    @property
    def figures(self) -> list[Figure]:
        galleries = [block for section in self.sections for block in section.blocks if isinstance(block, Gallery)]
        return [item for gallery in galleries for item in gallery.items if isinstance(item, Figure)]

    @property
    def tables(self) -> dict[str, Table]:
        """The tables by file stem: the section's title up to any colon, with a number from the second table on."""
        tables: dict[str, Table] = {}
        for section in self.sections:
            words = re.findall(r"[a-z0-9]+", section.title.partition(":")[0].lower())
            stem = section.file_name or "_".join(words)[:MAX_FILE_NAME_LENGTH] or "table"
            for block in section.blocks:
                if isinstance(block, Table):
                    names = chain([stem], (f"{stem}_{number}" for number in count(2)))
                    tables[next(name for name in names if name not in tables)] = block
        return tables

    def write(self, directory: Path) -> None:
        """Write the `REPORT_FILES` to `directory`, and delete the plots and tables of an earlier report."""
        for stale in chain(*map(directory.glob, ("plots/*.png", "plots/*.pdf", "tables/*.md", "tables/*.tex"))):
            stale.unlink()
        for figure in self.figures:
            make_output_directory(directory / "plots")
            figure.save(directory / "plots")
        tables = self.tables
        for name, table in tables.items():
            write_text(directory / "tables" / f"{name}.md", as_markdown(table))
            write_text(directory / "tables" / f"{name}.tex", as_latex(table))
        main_table = tables[self.main_table or next(iter(tables))]
        write_text(directory / "table.md", as_markdown(main_table))
        write_text(directory / "table.tex", as_latex(main_table))
        values = {"page": self, "date": date.today().isoformat(), "key_count": MAX_KEY_FINDINGS}
        write_text(directory / "report.html", load_template("page.html").render(values))

    def log_summary(self, directory: Path, max_findings: int | None = None) -> None:
        """Log the summary, up to `max_findings` findings, and the path of the report in `directory`."""
        log.info(f"{self.summary.headline} {self.summary.recommendation}")
        if self.summary.command:
            log.info(f"    {self.summary.command}")
        for sentence in self.findings[:max_findings]:
            log.info(f"- {sentence}")
        log.info(f"Report: {directory / 'report.html'}")


def load_template(name: str) -> jinja2.Template:
    """Load the file `name` from templates/, with autoescaping."""
    loader = jinja2.PackageLoader("pneumo.reporting")
    return jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True).get_template(name)


def encode_image(image: Image.Image, image_format: str, **options: int) -> bytes:
    """Return `image` as a file in `image_format`. `options` are those of Pillow's encoder."""
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def encode_jpeg_uri(image: Image.Image, quality: int = 80) -> str:
    """Return `image` as the data URI of a JPEG of this `quality`."""
    return encode_data_uri("image/jpeg", encode_image(image, "JPEG", quality=quality))


def encode_data_uri(media_type: str, contents: bytes) -> str:
    """Return `contents` of the `media_type` as a data URI."""
    return f"data:{media_type};base64,{base64.b64encode(contents).decode()}"
