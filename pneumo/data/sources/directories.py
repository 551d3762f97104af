"""Directory layouts: class directories, images/ with masks/, and roots that are splits of one data set."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection
from pathlib import Path

import pandas as pd

from pneumo.data.sources.cells import SPLIT_NAMES
from pneumo.data.sources.files import (
    MASK_DIRECTORY,
    OUTPUT_DIRECTORIES,
    describe_skipped_files,
    get_unique_path,
    is_image,
    is_output_directory,
    iter_image_files,
    iter_image_names,
    list_subdirectories,
)
from pneumo.data.sources.listing import Listing
from pneumo.data.sources.vocabulary import get_meaning
from pneumo.utils.errors import PneumoError, format_list

IMAGE_DIRECTORY = re.compile(r"images?|imgs?", re.IGNORECASE)
METADATA_FILE = "metadata.csv"
MAX_WRAPPER_DEPTH = 4


def read_class_directories(root: Path) -> Listing:
    """List the images of `root`, laid out as [SPLIT/]CLASS/[PATIENT/]IMAGE."""
    top = _skip_wrapper_directories(root)
    children = _list_data_directories(top)
    splits = {child: split for child in children if (split := get_split(child.name))}
    # Only the split directories are read, which excludes the duplicate tree in Kaggle's archive.
    parents = splits or {top: ""}
    skipped: Counter[str] = Counter()
    rows = [row for parent, split in parents.items() for row in _read_split(root, parent, split, skipped)]
    table = pd.DataFrame(rows, columns=["path", "label", "split", "patient_directory"])
    if table.label.nunique() < 2:
        raise PneumoError(f"{root} needs two class directories, such as NORMAL/ and PNEUMONIA/; or name a label table")

    siblings = [child for child in children if splits and child not in splits and child.name != top.name]
    unread = [sibling for sibling in siblings if next(iter_image_files(sibling), None)]
    for parent in sorted({top, *parents}):
        unread += [file for file in sorted(parent.iterdir()) if file.is_file() and is_image(file)]
    names = format_list(path.relative_to(root) for path in unread)
    warnings = [f"Not read, because outside the split and class directories: {names}."] if unread else []
    return Listing(root, table, warnings=warnings + _describe_skipped(skipped), labels=table.label.unique().tolist())


def read_mask_directories(root: Path) -> Listing:
    """List the images of `root`, laid out as images/[SPLIT/][PATIENT/]IMAGE, with the same tree in masks/."""
    children = {child.name.lower(): child for child in list_subdirectories(root)}
    if not {"images", "masks"} <= children.keys():
        raise PneumoError(f"{root} needs images/ and masks/ for a U-Net; or name a table of boxes or masks")
    image_directory, mask_directory = children["images"], children["masks"]
    masks = defaultdict(list)
    for file in iter_image_names(mask_directory):
        masks[file.relative_to(mask_directory).with_suffix("")].append(file.relative_to(root).as_posix())
    skipped: Counter[str] = Counter()
    rows = []
    for image in iter_image_files(image_directory, skipped):
        stem = image.relative_to(image_directory).with_suffix("")
        mask = get_unique_path(stem.name, masks[stem] or masks[stem.with_name(f"{stem.name}_mask")], root)
        parents = stem.parent.parts
        split = get_split(parents[0]) if parents else ""
        patient = parents[-1] if len(parents) > bool(split) else ""
        rows.append((image.relative_to(root).as_posix(), mask, split, patient))
    if not rows:
        raise PneumoError(f"{image_directory} contains no images")
    table = pd.DataFrame(rows, columns=["path", "mask", "split", "patient_directory"])
    if table["mask"].isna().any():
        raise PneumoError(f"no mask in {mask_directory} for {format_list(table.path[table['mask'].isna()], 50)}")
    return Listing(root, table.assign(label=""), warnings=_describe_skipped(skipped), labels=[""])


def get_split(name: str) -> str:
    """Return the split that a file or directory `name` denotes, or ""."""
    return SPLIT_NAMES.get(name.lower(), "")


def group_roots(paths: list[Path], site_names: Collection[str]) -> list[list[Path]]:
    """Group the `paths` that are named after different splits in one directory, such as train.csv and test.csv.

    Args:
        paths: The absolute paths of data.root.
        site_names: Names that the config uses for sites, as in data.sites.train. Such a root is not grouped.
    """
    groups: dict[Path | int, list[Path]] = {}
    for index, path in enumerate(paths):
        if not (path.is_dir() or path.is_file()):
            raise PneumoError(f"there is no directory or file {path}")
        directory, split_name = locate_split(path, paths)
        is_split = split_name and split_name not in site_names and paths.count(path) == 1
        groups.setdefault(directory.resolve() if is_split else index, []).append(path)
    return [sorted(group) for group in groups.values()]


def locate_split(path: Path, paths: list[Path]) -> tuple[Path, str]:
    """Return the data set's directory and the split's name as written, which is "" if `path` names no split.

    A table that is the only one of `paths` in a directory such as train/ belongs to that split.
    """
    is_only_table = path.is_file() and [other.parent for other in paths].count(path.parent) == 1
    path = Path(os.path.abspath(path))  # noqa: PTH100 (does not resolve links)
    name = path.name if path.is_dir() else get_table_stem(path)
    split, parent_split = get_split(name), get_split(path.parent.name)
    if is_only_table and parent_split and split in ("", parent_split):
        return path.parent.parent, path.parent.name
    return path.parent, name if split else ""


def get_table_stem(path: Path) -> str:
    """Return the stem of `path`: "train" for both train.csv and train.csv.gz."""
    return Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem


def expand_imagefolder(path: Path, prefer_tables: bool) -> list[Path]:
    """Return the metadata.csv files of a Hugging Face `imagefolder`, or `[path]` for any other root.

    Args:
        path: One root.
        prefer_tables: Use metadata.csv even beside class directories such as NORMAL/, which otherwise give the labels.
    """
    if not path.is_dir():
        return [path]
    children = list_subdirectories(path)
    splits = [child for child in children if get_split(child.name)]
    class_directories = [child for parent in splits or [path] for child in list_subdirectories(parent)]
    if not prefer_tables and any(get_meaning(directory.name) for directory in class_directories):
        return [path]
    if not any((split / METADATA_FILE).is_file() for split in splits):
        return [path / METADATA_FILE if (path / METADATA_FILE).is_file() else path]
    for child in children:
        if child not in splits and (child / METADATA_FILE).is_file():
            raise PneumoError(f"{child} has a {METADATA_FILE}, but names no split: rename it to train, val or test")
    return [split / METADATA_FILE if (split / METADATA_FILE).is_file() else split for split in splits]


def _describe_skipped(skipped: Counter[str]) -> list[str]:
    return [f"Skipped: {describe_skipped_files(skipped)}."] if skipped.total() else []


def _list_data_directories(parent: Path) -> list[Path]:
    return [directory for directory in list_subdirectories(parent) if not is_output_directory(directory)]


def _skip_wrapper_directories(directory: Path) -> Path:
    """Descend into the single top-level directory that an extracted archive has."""
    for _ in range(MAX_WRAPPER_DEPTH):
        children = _list_data_directories(directory)
        if len(children) != 1 or get_split(children[0].name) or not _list_data_directories(children[0]):
            break
        directory = children[0]
    return directory


def _read_split(root: Path, parent: Path, split: str, skipped: Counter[str]) -> list[tuple[str, str, str, str]]:
    """Return (path, label, split, patient) for each image in the class directories of `parent`."""
    rows = []
    class_directories = _list_data_directories(parent)
    skipped[OUTPUT_DIRECTORIES] += len(list_subdirectories(parent)) - len(class_directories)
    if split and not class_directories and next(iter_image_files(parent), None):
        raise PneumoError(f"the images in {parent} have no label: move them into class directories")
    for directory in class_directories:
        # Each class is traversed separately, so that a file linked into two classes or splits appears in both.
        files = list(iter_image_files(directory, skipped))
        if not files and split != "val":
            raise PneumoError(f"the class directory {directory} contains no images")
        images = _exclude_masks(files, len(parent.parts))
        skipped["masks"] += len(files) - len(images)
        for image in images:
            parents = image.parts[len(directory.parts) : -1]
            patient = next((name for name in parents if not IMAGE_DIRECTORY.fullmatch(name)), "")
            rows.append(("/".join(image.parts[len(root.parts) :]), directory.name, split, patient))
    return rows


def _exclude_masks(files: list[Path], depth: int) -> list[Path]:
    """Drop the files in a directory such as masks/, below the first `depth` levels, and NAME_mask beside NAME."""
    mask_stems = {(file.parts[:-1], f"{file.stem}_mask") for file in files}
    images = [file for file in files if (file.parts[:-1], file.stem) not in mask_stems]
    return [file for file in images if not any(map(MASK_DIRECTORY.fullmatch, file.parts[depth:-1]))]
