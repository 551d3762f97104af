"""Join a label table to the DICOM files of a PACS export, by accession number, study UID or SOP instance UID."""

import json
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from pneumo.data.patients import hash_dicom_id, hash_id, is_placeholder
from pneumo.data.sources.files import is_image, list_files
from pneumo.data.sources.label_tables import LabelTable
from pneumo.data.sources.listing import Listing, format_count
from pneumo.data.views import CT, LATERAL
from pneumo.utils.errors import PneumoError
from pneumo.utils.files import compute_file_stamp, compute_fingerprint, get_cache_directory, write_text
from pneumo.utils.log import iter_with_progress
from pneumo.utils.parallel import map_in_parallel

# Increment it when the contents of a Header change.
INDEX_VERSION = 2
# An order may include these beside its radiographs. CT is a view, and is excluded as such.
OTHER_MODALITIES = ("MR", "US", "NM", "PT", "MG", "XA", "RF")
RADIOGRAPHY_MODALITIES = ("CR", "DX")
CHEST = re.compile("CHEST|TH?ORA|LUNG|CXR")


class Header(NamedTuple):
    """The tags of one DICOM image. Identifiers are hashed, since the cache stores them. A missing one is ""."""

    instance: str
    study: str
    accession: str
    normalized_accession: str  # without letter case and leading zeros, which spreadsheets drop
    patient: str
    view: str
    modality: str
    is_chest: bool | None  # None if no body part is stated


def index_dicom_files(directory: Path) -> tuple[dict[str, Header], list[str]]:
    """Index the files below `directory` by relative path. Unchanged DICOM images are not opened.

    Returns:
        The header of each DICOM image, and the other image files, whose header is missing or damaged.
    """
    if not directory.is_dir():
        raise PneumoError(f"data.images must be a directory of DICOM files, got {directory}")
    cache_file = get_cache_directory() / "dicom" / f"{compute_fingerprint([INDEX_VERSION, str(directory)])}.json"
    try:
        cached = {stamp: Header(*values) for stamp, values in json.loads(cache_file.read_bytes()).items()}
    except (FileNotFoundError, ValueError):  # absent or truncated
        cached = {}
    stamps = {file: compute_file_stamp(file) for file in list_files(directory)}
    headers = {stamp: cached[stamp] for stamp in stamps.values() if stamp in cached}
    new_files = [file for file, stamp in stamps.items() if stamp not in cached]
    new_headers = iter_with_progress(map_in_parallel(_read_header, new_files), "Reading DICOM headers", len(new_files))
    for file, header in zip(new_files, new_headers, strict=True):
        if header:
            headers[stamps[file]] = header
    if headers != cached:
        write_text(cache_file, json.dumps(headers))
    depth = len(directory.parts)
    paths = {file: "/".join(file.parts[depth:]) for file in stamps}
    unreadable = [paths[file] for file, stamp in stamps.items() if stamp not in headers and is_image(file)]
    return {paths[file]: headers[stamp] for file, stamp in stamps.items() if stamp in headers}, unreadable


def join_dicom_files(listing: Listing, table: LabelTable, directory: Path) -> Listing:
    """Replace each row of `listing` with a row for each DICOM image below `directory` that has the key in its `path`.

    Rows without an image are excluded. `table` is for error messages.
    """
    headers, unreadable = index_dicom_files(directory)
    if not headers:
        raise PneumoError(f"data.images names {directory}, which contains no DICOM images")
    paths_by_key, paths_by_normalized_key = defaultdict(list), defaultdict(list)
    for path, header in headers.items():
        for key in {header.instance, header.study, header.accession}:
            paths_by_key[key].append(path)
        paths_by_normalized_key[header.normalized_accession].append(path)

    def find_paths(key: str) -> list[str]:
        return paths_by_key[compute_fingerprint(key.upper())] or paths_by_normalized_key[hash_id(key)]

    def is_ambiguous(paths: list[str]) -> bool:
        patients, accessions = {headers[path].patient for path in paths}, {headers[path].accession for path in paths}
        studies = {headers[path].study for path in paths} - {""}
        return len(patients - {""}) > 1 or (len(accessions) > 1 and len(studies) != 1)

    paths = listing.table.path.map(find_paths)
    if not paths.map(bool).any():
        raise table.make_error(
            paths.index[0],
            f"'{listing.table.key.iloc[0]}' is not the accession number, study UID or SOP instance UID of a file below "
            f"{directory}, nor is any other row's key. data.columns.path=NAME selects the column of keys",
        )
    if unlisted_count := len(headers) - paths.explode().nunique():
        listing = listing.add_warning(f"Not read: {format_count(unlisted_count, 'DICOM image')} that no row names.")
    if unreadable:
        count = format_count(len(unreadable), "image file")
        listing = listing.add_warning(f"Not read: {count} without a readable DICOM header, such as {unreadable[0]}.")
    listing = listing.assign(path="")
    listing = _exclude_keys(listing, table, ~paths.map(bool), "without a DICOM image")
    listing = _exclude_keys(
        listing, table, paths.map(is_ambiguous), "whose key matches several patients or accession numbers"
    )
    if listing.table.empty:
        problem = "every key that has an image matches several patients or accession numbers: use study UIDs as keys"
        raise table.make_error(paths.map(bool).idxmax(), problem)

    rows = listing.table.assign(path=paths).explode("path")
    # A row may describe a whole study, so each image's own view takes precedence.
    views = rows.path.map(lambda path: headers[path].view)
    rows["view"] = views.where(views != "", rows.get("view", ""))
    tags = pd.DataFrame([headers[path] for path in rows.path], rows.index, Header._fields)
    is_other_modality, is_other_body_part = _find_unrelated_images(tags)
    is_used = ~is_other_modality & ~is_other_body_part & (rows["view"] != LATERAL)
    _reject_study_annotations(rows[is_used], table)
    study_counts = tags.study[is_used & (tags.study != "")].groupby(level=0).nunique()
    if len(keys := listing.table.key[study_counts.index[study_counts > 1]]):
        listing = listing.add_warning(
            f"{format_count(len(keys), 'row')} matched several studies, such as '{keys.iloc[0]}', and labeled all. "
            "A StudyInstanceUID column selects one."
        )
    if "mask" in rows:  # masks stay relative to the table
        rows["mask"] = [mask and str(listing.root / mask) for mask in rows["mask"]]
    listing = replace(listing, root=directory, table=rows)
    listing = listing.exclude_rows(is_other_modality, "of another modality than radiography")
    return listing.exclude_rows(is_other_body_part[~is_other_modality], "of another body part than the chest")


def _find_unrelated_images(tags: pd.DataFrame) -> tuple[pd.Series, pd.Series]:
    """Return which images are of another modality, and which of another body part. `tags` is indexed by table row.

    Converted radiographs have any modality, and body parts are often misnamed. So a scanned form or an abdomen is
    recognized only beside a tagged radiograph or chest of the same row.
    """
    is_radiography = tags.modality.isin(RADIOGRAPHY_MODALITIES)
    is_attachment = ~is_radiography & (tags.view == "") & is_radiography.groupby(level=0).transform("any")
    is_other_modality = tags.modality.isin(OTHER_MODALITIES) | is_attachment
    is_frontal_chest = tags.is_chest.eq(True) & ~is_other_modality & ~tags.view.isin([LATERAL, CT])
    return is_other_modality, tags.is_chest.eq(False) & is_frontal_chest.groupby(level=0).transform("any")


def _exclude_keys(listing: Listing, table: LabelTable, is_excluded: pd.Series, reason: str) -> Listing:
    is_excluded = is_excluded[listing.table.index]
    keys = listing.table.key[is_excluded]
    if keys.empty:
        return listing
    return listing.exclude_rows(is_excluded, reason, f", such as '{keys.iloc[0]}' in {table.unit} {keys.index[0]}")


def _reject_study_annotations(rows: pd.DataFrame, table: LabelTable) -> None:
    """Reject a box or a mask in a row that was joined to several frontal images."""
    is_annotated = rows.filter(["boxes", "mask"]).map(bool).any(axis=1) & rows.index.duplicated()
    if is_annotated.any():
        problem = "a box or a mask belongs to one image, but the key matches several: use SOP instance UIDs as keys"
        raise table.make_error(is_annotated.idxmax(), problem)


def _read_header(file: Path) -> Header | None:
    """Return the header of `file`, or None if it is not a readable DICOM image."""
    from pneumo.data.io.dicom import read_dicom_header  # slow to import
    from pneumo.data.io.dicom_tags import get_series_view, get_text

    if (dataset := read_dicom_header(file)) is None:
        return None
    keys = [get_text(dataset, name) for name in ("SOPInstanceUID", "StudyInstanceUID", "AccessionNumber")]
    instance, study, accession = ("" if is_placeholder(key) else compute_fingerprint(key) for key in keys)
    body_part = get_text(dataset, "BodyPartExamined")
    return Header(
        instance,
        study,
        accession,
        normalized_accession=accession and hash_id(keys[2]),
        patient=hash_dicom_id(get_text(dataset, "PatientID")),
        view=get_series_view(dataset),
        modality=get_text(dataset, "Modality"),
        is_chest=bool(CHEST.search(body_part)) if body_part else None,
    )
