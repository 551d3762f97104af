"""Errors that the user can fix, and the escaping of their text."""

import importlib.util
import re
from collections.abc import Iterable

# C0 and C1 controls, DEL, line and paragraph separators, and bidirectional embeddings, overrides and isolates.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


class PneumoError(Exception):
    """The message names the cause and, if there is one, the fix. A list may follow on indented lines."""

    def __str__(self) -> str:
        return escape_lines(super().__str__(), separator="\n  ")


class CustomCodeError(PneumoError):
    """The user's own code raised `__cause__`, whose traceback the command line prints."""


def escape_control_characters(text: str) -> str:
    """Return `text` with each control character replaced by its Python escape sequence."""
    return CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def escape_lines(text: str, separator: str = "\n") -> str:
    """Escape the control characters in `text`, except those of `separator`."""
    return separator.join(map(escape_control_characters, text.split(separator)))


def format_list(items: Iterable[object], max_count: int = 10) -> str:
    """Join the first `max_count` items with commas, and count the rest."""
    names = [str(item) for item in items]
    more = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + more


def format_install_hint(extra: str) -> str:
    return f'run pip install -e ".[{extra}]" in the pneumo checkout'


def require_extra(module: str, extra: str) -> None:
    """Raise an error that names `extra` unless `module` is installed."""
    # find_spec raises where a parent package is missing.
    if not all(map(importlib.util.find_spec, [module.partition(".")[0], module])):
        raise PneumoError(f"{module} is not installed: {format_install_hint(extra)}")
