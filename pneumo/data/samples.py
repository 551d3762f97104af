"""Load data sources into `Samples`: a table with one row per image file, and the cached pixels."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd

from pneumo.config.preprocessing import CACHE_IMAGE_SIZE, Preprocessing
from pneumo.config.problem import UNKNOWN_TARGET, ProblemType, get_finding_classes
from pneumo.data.cache import load_cached_pixels
from pneumo.data.duplicates import Duplicates, find_duplicates
from pneumo.data.masks import BoxMasks, load_masks
from pneumo.data.patients import (
    assign_groups,
    assign_patients,
    describe_patient_directories,
    describe_shared_ids,
    normalize_id,
)
from pneumo.data.sources.classes import map_reader_labels
from pneumo.data.sources.columns import FINDING_PREFIX, READER_PREFIX, SUBGROUP_PREFIX
from pneumo.data.sources.listing import align_columns, list_findings
from pneumo.data.sources.roots import DataSource, resolve_classes
from pneumo.data.splits import has_sufficient_validation
from pneumo.data.views import CT, LATERAL
from pneumo.utils.errors import PneumoError
from pneumo.utils.files import compute_fingerprint
from pneumo.utils.threads import iter_batches, limit_threads

log = logging.getLogger(__name__)

MAX_ERRORS_SHOWN = 50

# An unknown string is "", and an unknown age is NaN.
COLUMNS = {
    # The file
    "path": "as in its source: relative to the label table, to data.images or to the root directory",
    "file": "the absolute path",
    "source": "the label table or the directory that lists it",
    "root": "the directory that `path` is relative to",
    "site": "the hospital: from the label table, or else the name of the source",
    # The label and the split
    "label": "the name of the class; empty if the first finding is unknown",
    "target": "the index of the class in `Samples.classes`, or UNKNOWN_TARGET",
    "finding": "normal, other (another disease), pneumonia, or the label table's value",
    "split": "train, val or test. Before splitting, it is the source's predefined split",
    "keeps_validation": "whether the source's validation rows are kept, instead of being pooled with training",
    "reason": "why the row is excluded from a run; empty for the rows in use",
    # Identity
    "patient": "the patient ID, as it is displayed",
    "duplicate_group": "an ID that all duplicates of one radiograph have in common",
    "group": "an ID for the rows that patients and duplicates connect: the unit of splits and intervals",
    "digest": "a hash of the decoded image, independent of the lung crop and the input size",
    # The inputs of `group`, which training fingerprints also use
    "patient_hash": "a hash of the ID; empty if `patient` comes only from a file name",
    "dicom_hash": "a hash of the DICOM PatientID",
    "public_name": "the patient in a file name of a public data set, such as person12_virus",
    "id_scope": "the scope within which IDs are unique: the named site, or else the image's directory",
    "patient_ids": "the value of data.patient_ids for this row: shared, per_site or empty",
    "certain_group": "`group` without the links that only data.patient_ids could confirm",
    # Subgroups
    "view": "AP, PA or LATERAL",
    "sex": "F or M",
    "age": "in years",
    # Metadata from decoding
    "width": "of the upright original, in pixels",
    "height": "of the upright original, in pixels",
    "crop_box": "the region of the original that the pixels cover: left, top, right, bottom",
    "colorfulness": "the colorfulness of the original; about 0 for a radiograph",
    "no_lungs": "whether the lung crop detected no lungs, and kept the whole image",
    "incomplete_lungs": "whether much of the lungs is outside the image",
    "bytes": "the size of the file",
    "error": "why the file cannot be read; empty if it can",
    "unwanted_lateral": "whether it is a lateral view that data.laterals excludes",
}
# Present only if a source has them.
OPTIONAL_COLUMNS = {
    "key": "the accession number or UID by which data.images joined the row, as the label table writes it",
    "mask": "the path of the mask, relative like `path`",
    "boxes": "a list of (x, y, width, height), in the original's pixels",
}
# One column for each name in data.subgroups, data.readers and data.findings, such as `subgroup:scanner`.
PREFIXED_COLUMNS = {
    SUBGROUP_PREFIX: "the label table's cell, verbatim",
    READER_PREFIX: "the class that this reader assigned; empty if they did not read the image",
    FINDING_PREFIX: "0, 1, or NaN if it is unknown",
}


def _select_schema_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Return the documented columns in order, without intermediate ones. Raise KeyError if one is missing."""
    optional = [name for name in OPTIONAL_COLUMNS if name in table]
    optional += [name for name in table.columns if name.startswith(tuple(PREFIXED_COLUMNS))]
    return table[[*COLUMNS, *optional]]


class ConcatenatedArrays:
    """A lazy concatenation of the per-source caches `parts`, which have `counts` rows."""

    def __init__(self, parts: Sequence[np.ndarray], counts: Sequence[int], image_size: int) -> None:
        self.parts = parts
        self.starts = np.cumsum([0, *counts])
        self.shape = (int(self.starts[-1]), image_size, image_size)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        batch = np.empty((len(rows), *self.shape[1:]), np.uint8)
        for part, start, end in zip(self.parts, self.starts, self.starts[1:], strict=False):
            inside = (rows >= start) & (rows < end)
            batch[inside] = part[rows[inside] - start]
        return batch


@dataclass(frozen=True)
class Samples:
    """A table of images, and their pixels.

    The table's index is the row in the arrays, even after rows are dropped. The arrays are memory-mapped, so index them
    with an array of rows: `samples.pixels[samples.rows("test").index.to_numpy()]`.
    """

    table: pd.DataFrame  # COLUMNS describes its columns
    pixels: np.ndarray  # N×S×S uint8, after `preprocessing`
    uncropped_pixels: np.ndarray  # for duplicate detection and the audit
    classes: tuple[str, ...]
    problem_type: ProblemType
    preprocessing: Preprocessing
    sources: list[DataSource]
    duplicates: Duplicates
    fingerprint: str  # a hash of all images and labels, independent of their splits and paths
    findings: tuple[str, ...] = ()  # of multi-label data, where `classes`, `label` and `target` describe the first
    patient_patterns: tuple[str, ...] = ()  # the patterns that patient IDs were extracted with
    masks: Any = None  # indexed like `pixels`; loaded only for segmentation
    warnings: tuple[str, ...] = ()
    excluded: pd.DataFrame = field(default_factory=pd.DataFrame)  # rows that are not in `table`, with a `reason`

    @property
    def name(self) -> str:
        return " + ".join(source.title for source in self.sources)

    @property
    def sites(self) -> list[str]:
        return sorted(self.table.site.unique())

    @cached_property
    def boxes(self) -> BoxMasks | None:
        """The masks of the positives' boxes, or None without any. A box on a negative marks another finding."""
        if "boxes" not in self.table or not self.problem_type.has_negative_class:
            return None
        boxes = self.table.boxes.combine(self.table.target, lambda row_boxes, target: row_boxes if target > 0 else [])
        return BoxMasks(self.table.assign(boxes=boxes), self.preprocessing.image_size) if any(boxes) else None

    def rows(self, split: str) -> pd.DataFrame:
        """Return the rows of `split`."""
        return self.table[self.table.split == split]

    def select_finding(self, finding: str) -> "Samples":
        """Return binary samples of the rows where `finding` is known. Only the first finding keeps the boxes."""
        table = select_finding_rows(self.table, finding)
        if finding != self.findings[0]:
            table = table.drop(
                columns=["boxes", *table.columns[table.columns.str.startswith(READER_PREFIX)]], errors="ignore"
            )
        classes = get_finding_classes(finding)
        return replace(self, table=table, classes=classes, problem_type=ProblemType.BINARY, findings=())

    def to_csv_table(self, rows: pd.DataFrame, *columns: str) -> pd.DataFrame:
        """Return `columns` of `rows`, followed by `site` if the data has several sites."""
        if len(self.sites) > 1:
            return rows[[*columns, "site"]]
        return rows[list(columns)]

    def list_exclusions(self) -> pd.DataFrame:
        """Return the table of left_out.csv: `excluded`, and with a join or findings, what the sources excluded."""
        parts = [self.excluded]
        for source in self.sources:
            rows = source.listing.excluded
            if len(rows) and (self.findings or "key" in self.table):
                parts.append(rows.assign(site=rows.site.replace("", source.name)))
        columns = ["path", *(["key"] if "key" in self.table else []), "reason"]
        return self.to_csv_table(pd.concat(parts).reindex(columns=[*columns, "site"]), *columns)

    def select_readable(self, skip_unreadable: bool, option: str) -> pd.DataFrame:
        """Return the rows that were decoded. Raise for the others unless `skip_unreadable`, suggesting `option`."""
        unreadable = self.table[self.table.error != ""]
        if unreadable.empty or (skip_unreadable and len(unreadable) < len(self.table)):
            return self.table.drop(unreadable.index)
        lines = "".join(f"\n  {row.path}: {row.error}" for row in unreadable.head(MAX_ERRORS_SHOWN).itertuples())
        raise PneumoError(
            f"{len(unreadable)} of the files of {self.name} cannot be read; fix them, or use {option}{lines}"
        )

    def decode_with(self, preprocessing: Preprocessing) -> tuple[np.ndarray, pd.DataFrame]:
        """Return the pixels and the metadata of all rows for another model's `preprocessing`."""
        return _load_pixels(self.sources, preprocessing)

    def has_target(self, rows: pd.DataFrame) -> np.ndarray:
        """Return whether the mask of each of `rows` is nonempty."""
        return np.concatenate([self.masks[part].any((1, 2)) for part in iter_batches(rows.index.to_numpy(), 64)])


def select_finding_rows(rows: pd.DataFrame, finding: str) -> pd.DataFrame:
    """Return the multi-label `rows` where `finding` is known, with its `target` and `label`."""
    rows = rows[rows[FINDING_PREFIX + finding].notna()]
    targets = rows[FINDING_PREFIX + finding].astype(int)
    return rows.assign(target=targets, label=np.array(get_finding_classes(finding))[targets])


def select_labeled_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the `rows` that have a `target`: all, except multi-label rows whose first finding is unknown."""
    return rows[rows.target != UNKNOWN_TARGET]


def get_uncropped_preprocessing(preprocessing: Preprocessing) -> Preprocessing:
    """Return `preprocessing` without the lung crop and at a fixed size, so that all models compute equal digests."""
    return replace(preprocessing.drop_lung_crop(), image_size=CACHE_IMAGE_SIZE)


@limit_threads()
def load_samples(
    sources: list[DataSource],
    preprocessing: Preprocessing,
    with_masks: bool = False,
    known_classes: tuple[str, ...] = (),
    known_patterns: tuple[str, ...] = (),
) -> Samples:
    """Decode the images of `sources`, and group them by duplicate and by patient.

    Args:
        sources: A result of `open_sources` or `open_roots`, which determine the findings.
        preprocessing: The steps that produce `pixels`.
        with_masks: Whether to also load masks or boxes.
        known_classes: A trained model's classes, which determine the class order if the data has them.
        known_patterns: A trained model's patient patterns, which apply to the sources without a pattern.
    """
    for source in sources:
        for line in source.listing.details:
            log.info(line)
    labels, classes, problem_type, class_warnings = resolve_classes(sources, with_masks, known_classes)
    findings = tuple(list_findings(sources[0].listing.table))
    targets = labels.map({name: index for index, name in enumerate(classes)})
    targets = targets.fillna(UNKNOWN_TARGET if findings else 0).astype(int)

    uncropped_pixels, uncropped_metadata = _load_pixels(sources, get_uncropped_preprocessing(preprocessing))
    pixels, metadata = uncropped_pixels, uncropped_metadata
    if preprocessing != get_uncropped_preprocessing(preprocessing):
        pixels, metadata = _load_pixels(sources, preprocessing)
    metadata = metadata.assign(digest=uncropped_metadata.digest, label=labels, target=targets)

    tables, masks, start = [], [], 0
    for source in sources:
        end = start + len(source.files)
        table = _build_source_table(source, metadata[start:end].reset_index(drop=True), known_patterns)
        tables.append(table)
        if with_masks:
            masks.append(load_masks(source.path, source.listing.root, table, preprocessing))
        start = end
    table = map_reader_labels(pd.concat(align_columns(tables), ignore_index=True), classes, problem_type)
    duplicates = find_duplicates(table, uncropped_pixels)
    table = assign_groups(table, np.concatenate([duplicates.exact, duplicates.near]))

    source_warnings = [warning for source in sources for warning in source.get_warnings(with_name=len(sources) > 1)]
    source_patterns = [source.config.patient_pattern for source in sources if source.config.patient_pattern]
    readable = table[table.error == ""]
    return Samples(
        table=_select_schema_columns(table),
        pixels=pixels,
        uncropped_pixels=uncropped_pixels,
        classes=classes,
        problem_type=problem_type,
        preprocessing=preprocessing,
        sources=sources,
        duplicates=duplicates,
        fingerprint=compute_fingerprint(sorted(_list_records(readable, readable.label.str.casefold()))),
        findings=findings,
        patient_patterns=tuple(dict.fromkeys([*known_patterns, *source_patterns])),
        masks=_concatenate_arrays(masks, sources, preprocessing) if with_masks else None,
        warnings=tuple(
            source_warnings + class_warnings + describe_patient_directories(table) + describe_shared_ids(table)
        ),
    )


def hash_rows(rows: pd.DataFrame) -> str:
    """Hash the images, the targets and the findings of `rows`, in order and independently of their paths."""
    return compute_fingerprint(_list_records(rows, rows.target))


def _list_records(rows: pd.DataFrame, labels: pd.Series) -> list[tuple[object, ...]]:
    """Return each row's digest, its value in `labels`, and the name and value of each finding after the first."""
    findings = [
        rows[FINDING_PREFIX + name].map({0: f"no {name}", 1: name}).fillna("").str.casefold()
        for name in list_findings(rows)[1:]
    ]
    return list(zip(rows.digest, labels.tolist(), *findings, strict=True))


def _build_source_table(source: DataSource, metadata: pd.DataFrame, known_patterns: tuple[str, ...]) -> pd.DataFrame:
    """Join the listing of `source` with the `metadata` from decoding, and identify the patients."""
    listing, reading = source.listing, source.config
    table = listing.table.drop(columns="label").join(metadata)
    table = table.assign(
        file=list(map(str, source.files)),
        root=str(listing.root),
        source=str(source.path),
        site=source.sites,
        keeps_validation=listing.is_label_table or has_sufficient_validation(table),
        reason="",
        id_scope=_compute_id_scopes(source),
        patient_ids=reading.patient_ids or "",
        # The label table has priority over the DICOM header.
        view=table.view.where(table.view != "", table.dicom_view),
        sex=table.sex.where(table.sex != "", table.dicom_sex),
        age=table.age.fillna(table.dicom_age.astype(float)),
    )
    table["error"] = table.error.mask(table.view == CT, "it is a CT slice, not a radiograph")
    table["unwanted_lateral"] = (table.view == LATERAL) & (reading.laterals == "drop")
    return table.assign(**assign_patients(table, reading.patient_pattern, known_patterns))


def _compute_id_scopes(source: DataSource) -> pd.Series:
    """Return each row's `id_scope`, which depends on the location of the image, not of its label table."""
    directories = pd.Series([os.path.dirname(file) for file in source.files])  # noqa: PTH120 (several times as fast)
    directories = directories.map({directory: str(Path(directory).resolve()) for directory in directories.unique()})
    sites = source.listing.table.site
    return sites.map(normalize_id).where(sites != "", directories)


def _load_pixels(sources: list[DataSource], preprocessing: Preprocessing) -> tuple[np.ndarray, pd.DataFrame]:
    pixels, metadata = zip(
        *(load_cached_pixels(source.path, source.files, preprocessing) for source in sources), strict=True
    )
    return _concatenate_arrays(pixels, sources, preprocessing), pd.concat(metadata, ignore_index=True)


def _concatenate_arrays(parts: Sequence[Any], sources: list[DataSource], preprocessing: Preprocessing) -> np.ndarray:
    if len(parts) == 1:
        return parts[0]
    return cast(
        np.ndarray, ConcatenatedArrays(parts, [len(source.files) for source in sources], preprocessing.image_size)
    )
