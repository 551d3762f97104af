"""Overwrite protection: a command never replaces one of its inputs, or a file that it did not write.

A single output file, such as the CSV of `predict`, is recognized by a signature in its contents. In an output
directory, MANIFEST holds the hash of each file, so that an edited file is protected too.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from pneumo.utils.errors import PneumoError
from pneumo.utils.files import write_json

# Image searches skip a directory that has this file.
OUTPUT_MARKER = ".pneumo-output"
MANIFEST = ".pneumo-files.json"
LOCK = ".pneumo-lock"
REPORT_FILES = ("report.html", "table.md", "table.tex", "plots/*", "tables/*.md", "tables/*.tex", "tables/findings.csv")

OutputCheck = Callable[[Path], bool]


def check_overwrite(
    files: Iterable[Path], command: str, is_previous_output: OutputCheck, inputs: Iterable[str | Path] = ()
) -> None:
    """Raise an error if writing `files` would lose data.

    Args:
        files: The files to write.
        command: The command that writes them.
        is_previous_output: Recognizes a file that `command` wrote, which may be replaced.
        inputs: The command's input files, which are never replaced.
    """
    existing = [file for file in files if file.exists()]
    if not existing:
        return
    inodes = {_get_inode(file) for file in existing}
    for source in map(Path, inputs):
        if source.is_file() and _get_inode(source) in inodes:
            raise PneumoError(f"{source} is an input, and would be overwritten: write the results elsewhere")
    for file in existing:
        if not (file.is_file() and is_previous_output(file)):
            raise PneumoError(
                f"{file} would be overwritten, and is not an earlier result of {command}, or was changed since: "
                "move it, or write the results elsewhere"
            )


def make_signature_check(signature: bytes, within: int | None = 4096) -> OutputCheck:
    """Return a check that the first `within` bytes of a file match the regular expression `signature`."""

    def is_previous_output(path: Path) -> bool:
        with path.open("rb") as file:
            return re.search(signature, file.read(within)) is not None

    return is_previous_output


def check_replaceable(directory: Path, command: str, patterns: Iterable[str], inputs: Iterable[str | Path]) -> None:
    """Apply `check_overwrite` to the files of `directory` that match `patterns`, using its manifest."""
    if directory.exists() and not directory.is_dir():
        raise PneumoError(f"the results need a directory, and {directory} is a file")
    manifest = {}
    with suppress(FileNotFoundError, ValueError):
        manifest = json.loads((directory / MANIFEST).read_bytes())

    def is_previous_output(file: Path) -> bool:
        if manifest.get("command") != command:
            return False
        # Without hashes, the command is still writing, or was killed while it wrote.
        return "hashes" not in manifest or _hash_file(file) in manifest["hashes"]

    check_overwrite(_list_files(directory, patterns), command, is_previous_output, inputs)


def make_output_directory(directory: Path) -> None:
    """Create `directory` with OUTPUT_MARKER. A non-empty directory may hold data, so it gets no marker."""
    directory.mkdir(parents=True, exist_ok=True)
    if not any(directory.iterdir()):
        (directory / OUTPUT_MARKER).touch()


@contextmanager
def lock_output_directory(directory: Path, command: str, patterns: Iterable[str]) -> Iterator[None]:
    """Lock `directory` while `command` writes the files of `patterns`, and record them in its manifest."""
    make_output_directory(directory)
    with FileLock(directory / LOCK):
        check_replaceable(directory, command, patterns, [])  # another command may have written since this one began
        with record_outputs(directory, command, patterns):
            yield


@contextmanager
def record_outputs(directory: Path, command: str, patterns: Iterable[str]) -> Iterator[None]:
    """Record the files of `patterns` in the manifest, so that the next run of `command` may replace them."""
    write_json(directory / MANIFEST, {"command": command})
    try:
        yield
    finally:
        with suppress(PneumoError):  # the disk may be full
            write_json(
                directory / MANIFEST,
                {"command": command, "hashes": [_hash_file(f) for f in _list_files(directory, patterns)]},
            )


def _list_files(directory: Path, patterns: Iterable[str]) -> list[Path]:
    matches = (file for pattern in patterns for file in sorted(directory.glob(pattern)))
    return [file for file in matches if file.is_file() and not file.name.startswith(".")]


def _hash_file(file: Path) -> str:
    with file.open("rb") as contents:
        return hashlib.file_digest(contents, "sha256").hexdigest()[:16]


def _get_inode(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_dev, status.st_ino
