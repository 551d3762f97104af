"""Where the library's log records, tables and progress bars go. Without `set_progress`, it is silent.

Modules log through `logging.getLogger(__name__)`. Records of level INFO and above reach the user, and those of level
DEBUG reach only a run's train.log.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from pneumo.utils.errors import escape_control_characters, escape_lines

INTENDED_USE = "for research, not for diagnosis"
DISCLAIMER = f"This model is {INTENDED_USE}."
SYNTHETIC_WARNING = "SYNTHETIC: this model was trained on synthetic images, and says nothing about real radiographs."

PACKAGE_LOGGER = logging.getLogger("pneumo")
PACKAGE_LOGGER.propagate = False
PACKAGE_LOGGER.setLevel(logging.DEBUG)


class ProgressHandler(logging.Handler):
    """Passes each message to `write`. A subclass may also draw tables and progress bars."""

    def __init__(self, write: Callable[[str], object] = lambda line: None) -> None:
        super().__init__(logging.INFO)
        self.write = write

    def emit(self, record: logging.LogRecord) -> None:
        self.write(escape_control_characters(record.getMessage()))

    def show_table(self, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
        for line in (header, *rows):
            self.write("  ".join(map(str.ljust, line, widths)).rstrip())

    @contextmanager
    def show_bar(self, description: str, total: int) -> Iterator[Callable[[int], object]]:
        """Yield a function that advances the bar by a number of steps."""
        yield lambda steps: None


PACKAGE_LOGGER.addHandler(ProgressHandler())


def get_progress_handler() -> ProgressHandler:
    return next(handler for handler in PACKAGE_LOGGER.handlers if isinstance(handler, ProgressHandler))


def set_progress(hook: ProgressHandler | Callable[[str], object] | None) -> ProgressHandler:
    """Choose where the library's progress messages go. By default they are discarded.

    Args:
        hook: A function that takes one line of text, such as `print`. None silences the library.

    Returns:
        The previous handler. Pass it to `set_progress` to restore it.

    Example:
        >>> previous = pneumo.set_progress(print)
        >>> run = pneumo.train("data=demo")
        >>> pneumo.set_progress(previous)
    """
    if not isinstance(hook, ProgressHandler):
        hook = ProgressHandler() if hook is None else ProgressHandler(hook)
    previous = get_progress_handler()
    PACKAGE_LOGGER.handlers = [hook if handler is previous else handler for handler in PACKAGE_LOGGER.handlers]
    return previous


def log_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    header, *cells = ([escape_lines(str(cell)) for cell in row] for row in (header, *rows))
    get_progress_handler().show_table(header, cells)


def iter_with_progress[Item](
    items: Iterable[Item], description: str, total: int, get_size: Callable[[Item], int] = lambda item: 1
) -> Iterator[Item]:
    """Yield `items` under a progress bar of `total` steps, of which each item takes `get_size(item)`."""
    with get_progress_handler().show_bar(description, total) as advance:
        for item in items:
            yield item
            advance(get_size(item))
