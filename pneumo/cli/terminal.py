"""Terminal output: log messages, tables, progress bars and errors."""

import io
import logging
import math
import sys
import textwrap
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn
from rich.table import Column, Table

from pneumo.utils.errors import CustomCodeError, PneumoError, escape_control_characters, escape_lines
from pneumo.utils.log import ProgressHandler, set_progress


class TerminalHandler(ProgressHandler):
    def __init__(self) -> None:
        super().__init__(self._print_line)
        self.console = Console(markup=False, highlight=False, emoji=False)
        self.last_line = ""

    def _print_line(self, message: str) -> None:
        """Wrap `message` at word boundaries, unless it is indented: a command must stay on one line to be copied."""
        if self.console.is_terminal and not message.startswith(" "):
            message = textwrap.fill(message, self.console.width, break_long_words=False, break_on_hyphens=False)
        self.console.print(message, soft_wrap=True)
        self.last_line = message

    @contextmanager
    def show_bar(self, description: str, total: int) -> Iterator[Callable[[int], object]]:
        description = escape_control_characters(description)
        if not self.console.is_terminal:
            if self.last_line != f"{description}…":  # a stage may run once per split
                self._print_line(f"{description}…")
            yield lambda steps: None
            return
        title = TextColumn("{task.description}", markup=False)  # the default column parses [brackets]
        columns = (title, *Progress.get_default_columns()[1:], MofNCompleteColumn())
        with Progress(*columns, console=self.console, transient=True, refresh_per_second=4) as bar:
            task = bar.add_task(description, total=total)
            yield lambda steps: bar.advance(task, steps)

    def show_table(self, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        """Print a table. Columns that exceed the terminal width wrap into another table, with the same first column."""
        first_column, *other_columns = (list(map(str, column)) for column in zip(header, *rows, strict=True))
        max_width = self.console.width if self.console.is_terminal else math.inf
        column_groups = [[first_column]]
        for column in other_columns:
            if len(column_groups[-1]) > 1 and _measure_width([*column_groups[-1], column]) > max_width:
                column_groups.append([first_column])
            column_groups[-1].append(column)
        printer = self.console if self.console.is_terminal else Console(markup=False, emoji=False, width=1000)
        for columns in column_groups:
            table = Table(*(Column(column[0], overflow="fold") for column in columns), box=None, pad_edge=False)
            for row in zip(*(column[1:] for column in columns), strict=True):
                table.add_row(*row)
            self.console.print()
            printer.print(table)
        self.console.print()


class EscapingFormatter(logging.Formatter):
    """Formats Hydra's log records, which contain the overrides."""

    def format(self, record: logging.LogRecord) -> str:
        return escape_lines(super().format(record).expandtabs())


def _measure_width(columns: list[list[str]]) -> int:
    return sum(max(map(len, column)) + 2 for column in columns)


@contextmanager
def configure_terminal() -> Iterator[None]:
    """Print the package's log messages, and escape control characters in warnings and tracebacks."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a redirected stream on Windows cannot encode every character
            stream.reconfigure(errors="backslashreplace")
    # Lightning 2.6 uses this deprecated PyTorch class for every DataLoader.
    warnings.filterwarnings("ignore", r".*\bLeafSpec\b", FutureWarning, module=r"lightning\.")
    warnings.formatwarning = _format_warning
    sys.excepthook = lambda error_type, error, trace: _write_traceback(error)
    previous_handler = set_progress(TerminalHandler())
    try:
        yield
    finally:
        set_progress(previous_handler)


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Exit with a one-line message on invalid input or an I/O error, and with status 130 on Ctrl-C."""
    try:
        yield
    except (PneumoError, OSError) as error:
        print_traceback(error)
        exit_with_error(str(error))
    except KeyboardInterrupt:
        sys.exit(130)


def exit_with_error(message: str) -> NoReturn:
    """Exit with status 1, and print `message`."""
    sys.exit(f"error: {PneumoError(message)}")  # which escapes control characters


def print_traceback(error: Exception) -> None:
    """Print the traceback of an `error` in code. Invalid input and I/O errors need only their message."""
    if isinstance(error, CustomCodeError):
        _write_traceback(error.__cause__ or error)
    elif not isinstance(error, PneumoError | OSError):
        _write_traceback(error)


def _write_traceback(error: BaseException) -> None:
    sys.stderr.write(escape_lines("".join(traceback.format_exception(error))))


def _format_warning(
    message: Warning | str, category: type[Warning], filename: str, lineno: int, line: str | None = None
) -> str:
    return escape_lines(f"{filename}:{lineno}: {category.__name__}: {message}\n")
