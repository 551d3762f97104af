"""Find the image files below a directory, and resolve file names to paths."""

import filecmp
import os
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

import pandas as pd

from pneumo.data.io.limits import HEADER_BYTES, has_dicom_signature, has_image_signature
from pneumo.utils.errors import PneumoError, format_list
from pneumo.utils.outputs import OUTPUT_MARKER

# HEIC is listed so that such a file is reported as unreadable, not skipped.
RASTER_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".webp", ".gif", ".jp2"}
RASTER_SUFFIXES |= {".avif", ".heic", ".pgm"}
DICOM_SUFFIXES = {".dcm", ".dicom"}
SYSTEM_FILE_NAMES = {"__macosx", "thumbs.db", "desktop.ini"}
MASK_DIRECTORY = re.compile(r"((lung|infection)s?[ _-]?)?masks?", re.IGNORECASE)
MODALITY_TAG = 0x00080060
MAX_DIRECTORY_DEPTH = 64

# Categories of skipped files, as plural noun phrases.
OUTPUT_DIRECTORIES = "output directories of pneumo"
DUPLICATE_LINKS = "duplicate links"
NON_IMAGE_DICOMS = "DICOM files without an image"
CATEGORY_BY_SUFFIX = {
    ".zip": "zip archives",
    **dict.fromkeys([".tar", ".gz", ".tgz", ".7z", ".rar"], "other archives"),
    **dict.fromkeys([".csv", ".tsv", ".xlsx"], "tables"),
}


def iter_image_files(directory: Path, skipped: Counter[str] | None = None) -> Iterator[Path]:
    """Yield each image below `directory` once, in sorted order. Other files are counted in `skipped`, by category."""
    skipped = Counter() if skipped is None else skipped
    visited = set()
    for file, real_path in _iter_files(directory, skipped):
        if category := DUPLICATE_LINKS if real_path in visited else _classify_non_image(file):
            skipped[category] += 1
        else:
            visited.add(real_path)
            yield file


def iter_image_names(directory: Path) -> Iterator[Path]:
    """Yield the images below `directory` for lookup by name: each link is a name, and no .dcm file is opened."""
    files = (file for file, _ in _iter_files(directory, Counter()))
    return (file for file in files if file.suffix.lower() in DICOM_SUFFIXES or is_image(file))


def list_files(directory: Path) -> list[Path]:
    """Return each regular file below `directory` once, without opening it."""
    files: dict[str, Path] = {}
    for file, real_path in _iter_files(directory, Counter()):
        files.setdefault(real_path, file)
    return [file for file in files.values() if file.is_file()]


def is_image(file: Path) -> bool:
    """Return whether `file` is an image by its suffix or signature, even if it is corrupt."""
    return not _is_system_file(file.name) and not _classify_non_image(file)


def describe_skipped_files(skipped: Counter[str]) -> str:
    """Format the counts in `skipped`, as in "3 DICOM files without an image, 1 zip archive"."""
    parts = []
    for category, count in (+skipped).most_common():
        singular = re.sub(r"s\b", "", category.replace("directories", "directory"), count=1)
        parts.append(f"{count} {singular if count == 1 else category}")
    return ", ".join(parts)


def list_subdirectories(directory: Path) -> list[Path]:
    """Return the sorted subdirectories of `directory`, except hidden ones and links to it or to an ancestor."""
    ancestors = _get_real_ancestors(directory)
    children = [directory / entry.name for entry in _list_entries(directory) if _is_directory(entry)]
    return [child for child in children if str(child.resolve()) not in ancestors]


def is_output_directory(directory: Path) -> bool:
    """Return whether pneumo wrote `directory`, or it contains such directories and no images, as outputs/ does."""
    skipped: Counter[str] = Counter()
    return _has_output_marker(directory) or (
        not next(iter_image_files(directory, skipped), None) and OUTPUT_DIRECTORIES in skipped
    )


def find_by_stem(stems: pd.Series, root: Path) -> pd.Series:
    """Return the path below `root` of the image with each of `stems`, or NaN if there is none."""
    index = _build_stem_index(root)
    return _resolve_names(stems, root, lambda stem: index[stem])


def find_by_name(names: pd.Series, root: Path) -> pd.Series:
    """Like `find_by_stem`, for file `names`. The suffix may differ if none matches, since resized sets are JPEG."""
    index = _build_stem_index(root)
    return _resolve_names(names, root, lambda name: _match_exactly(index, name) or index[PurePosixPath(name).stem])


def resolve_bare_names(paths: pd.Series, root: Path, are_masks: bool = False) -> pd.Series:
    """Find bare file names, with or without their suffix, below `root`, if none of them is in `root` itself.

    Args:
        paths: A table's column of paths. Those with a directory part, and names without a match, are unchanged.
        root: The table's directory.
        are_masks: Search only directories such as masks/. Otherwise those are skipped.
    """
    names = paths[(paths != "") & ~paths.str.contains("/", regex=False)]
    if names.empty or not root.is_dir() or names.isin([file.name for file in root.iterdir()]).any():
        return paths
    index = _build_stem_index(root, are_masks)
    resolved = _resolve_names(names, root, lambda name: _match_exactly(index, name) or index[name])
    return resolved.reindex(paths.index).fillna(paths)


def get_unique_path(name: str, candidates: list[str], root: Path) -> str | None:
    """Return the one file that `name` means, or None. `candidates`, relative to `root`, may be exact duplicates."""
    if not all(filecmp.cmp(root / candidates[0], root / other, shallow=False) for other in candidates[1:]):
        raise PneumoError(
            f"the name {name} is ambiguous: it matches different files below {root}: {format_list(candidates)}. "
            "Keep only one of them there, or use a table that has each file's path"
        )
    return candidates[-1] if candidates else None


def _build_stem_index(root: Path, are_masks: bool = False) -> defaultdict[str, list[str]]:
    """Map each file stem to its paths, relative to `root`."""
    index = defaultdict(list)
    for file in iter_image_names(root):
        parts = file.parts[len(root.parts) :]
        if any(map(MASK_DIRECTORY.fullmatch, parts[:-1])) == are_masks:
            index[file.stem].append("/".join(parts))
    return index


def _match_exactly(index: defaultdict[str, list[str]], name: str) -> list[str]:
    return [path for path in index[PurePosixPath(name).stem] if path.rpartition("/")[2] == name]


def _resolve_names(names: pd.Series, root: Path, get_candidates: Callable[[str], list[str]]) -> pd.Series:
    paths = {name: get_unique_path(name, get_candidates(name), root) for name in names.unique()}
    return names.map(paths).astype(object)


def _iter_files(root: Path, skipped: Counter[str]) -> Iterator[tuple[Path, str]]:
    """Yield each file with its real path. Each real directory is entered once, and no link to an ancestor is."""
    visited = _get_real_ancestors(root)

    def iter_directory(directory: Path, real_directory: str) -> Iterator[tuple[Path, str]]:
        if len(directory.parts) - len(root.parts) > MAX_DIRECTORY_DEPTH:
            subdirectory = root / directory.parts[len(root.parts)]
            raise PneumoError(f"{subdirectory} has directories nested more than {MAX_DIRECTORY_DEPTH} levels deep")
        for entry in _list_entries(directory):
            path = directory / entry.name
            is_link = entry.is_symlink()
            real_path = os.path.realpath(entry) if is_link else f"{real_directory}{os.sep}{entry.name}"
            if not _is_directory(entry):
                if (not is_link and entry.is_file()) or path.is_file() or not path.exists():
                    yield path, real_path
                else:
                    skipped["special files"] += 1
            elif real_path in visited or Path(real_directory).is_relative_to(real_path):
                skipped[DUPLICATE_LINKS] += 1
            elif _has_output_marker(path):
                skipped[OUTPUT_DIRECTORIES] += 1
            else:
                visited.add(real_path)
                yield from iter_directory(path, real_path)

    return iter_directory(root, os.path.realpath(root))


def _list_entries(directory: Path) -> list[os.DirEntry[str]]:
    with os.scandir(directory) as entries:
        return sorted((entry for entry in entries if not _is_system_file(entry.name)), key=lambda entry: entry.name)


def _get_real_ancestors(directory: Path) -> set[str]:
    """Return the real paths of `directory` and of all its ancestors."""
    return {os.path.realpath(path) for path in (directory, *directory.absolute().parents, *directory.resolve().parents)}


def _is_directory(entry: os.DirEntry[str]) -> bool:
    return Path(entry).is_dir() if entry.is_symlink() else entry.is_dir()  # DirEntry raises on a circular link


def _is_system_file(name: str) -> bool:
    return name.startswith(".") or name.lower() in SYSTEM_FILE_NAMES


def _has_output_marker(directory: Path) -> bool:
    return (directory / OUTPUT_MARKER).is_file() or (directory / ".hydra").is_dir()


def _classify_non_image(file: Path) -> str:
    """Return the category under which `file` is skipped, or "" for an image, even a corrupt one."""
    suffix = file.suffix.lower()
    if suffix in RASTER_SUFFIXES:
        return ""
    header = b""
    try:
        if file.is_file():
            with file.open("rb") as stream:
                header = stream.read(HEADER_BYTES)
    except OSError:
        return "" if suffix in DICOM_SUFFIXES else "files that cannot be opened"
    if suffix in DICOM_SUFFIXES or has_dicom_signature(header):
        is_index = file.name.upper() == "DICOMDIR"
        return NON_IMAGE_DICOMS if is_index or (header and _is_non_image_dicom(file)) else ""
    return "" if has_image_signature(header) else CATEGORY_BY_SUFFIX.get(suffix, "other files")


def _is_non_image_dicom(file: Path) -> bool:
    from pydicom.filereader import read_partial

    from pneumo.data.io.dicom_tags import is_non_image

    try:
        with warnings.catch_warnings(action="ignore"), file.open("rb") as stream:
            return is_non_image(read_partial(stream, lambda tag, *_: tag > MODALITY_TAG, force=True))
    except Exception:  # a corrupt file is listed, so that decoding reports it
        return False
