"""The package's directories, and atomic file writing."""

from __future__ import annotations

import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock
from platformdirs import user_cache_path

from pneumo.utils.errors import PneumoError

if TYPE_CHECKING:
    import pandas as pd

PACKAGE_DIRECTORY = Path(__file__).parents[1]
# A wheel carries conf/ inside the package; a checkout has it beside.
CONFIG_DIRECTORY = (
    PACKAGE_DIRECTORY / "conf" if (PACKAGE_DIRECTORY / "conf").is_dir() else PACKAGE_DIRECTORY.parent / "conf"
)
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def get_cache_directory() -> Path:
    return Path(os.environ.get("PNEUMO_CACHE") or user_cache_path("pneumo")).expanduser().absolute()


def compute_fingerprint(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary file that atomically replaces `path` on success. Concurrent writers each get their own."""
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")  # mkstemp would restrict the result to mode 0600
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        partial.replace(path)
    except OSError as error:
        raise PneumoError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):  # already renamed, or never created
            partial.unlink()


def get_cached_directory(name: str, fill: Callable[[Path], None]) -> Path:
    """Return the cache's subdirectory `name`. `fill` writes its contents once, even with concurrent jobs."""
    directory = get_cache_directory() / name
    directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{directory}.lock"):
        if not directory.exists():
            partial = directory.with_name(f"{directory.name}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            fill(partial)
            partial.rename(directory)
    return directory


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    """Write `value` as JSON, with null for NaN."""
    write_text(path, json.dumps(json.loads(json.dumps(value), parse_constant=lambda name: None), indent=2) + "\n")


def escape_formulas(table: pd.DataFrame) -> pd.DataFrame:
    """Prefix text that a spreadsheet would evaluate as a formula. A path gets `./`, and stays valid."""

    def escape_column(column: pd.Series) -> pd.Series:
        if column.dtype.kind in "biuf":
            return column
        prefix = "./" if str(column.name).endswith("path") else "'"
        return column.map(lambda v: prefix + v if isinstance(v, str) and v.startswith(FORMULA_PREFIXES) else v)

    escaped = table.assign(**{name: escape_column(table[name]) for name in table.columns})
    return escaped.rename(columns=lambda name: f"'{name}" if name.startswith(FORMULA_PREFIXES) else name)


def write_csv(path: Path, table: pd.DataFrame) -> None:
    write_text(path, escape_formulas(table).to_csv(index=False, lineterminator="\n"))


def compute_file_stamp(path: Path) -> str:
    """Return a hash that changes when the file `path` does. The file is not opened."""
    try:
        status = path.stat()
    except OSError:
        return "absent"  # reading it reports the error
    return compute_fingerprint([str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns])
