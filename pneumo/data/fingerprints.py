"""Fingerprint the images and patients that a model was trained or validated on, and match other data to them."""

from string import Template

import numpy as np
import pandas as pd
import torch

from pneumo.checkpoints.metadata import KeyForm, TrainingFingerprints
from pneumo.data.duplicates import find_near_duplicates
from pneumo.data.patients import has_viewer_name, hash_id, make_ambiguous_ids_error, normalize_id
from pneumo.data.samples import Samples, get_uncropped_preprocessing
from pneumo.utils.files import compute_fingerprint

# The templates that are hashed to fingerprint a patient. `_build_key_fields` supplies their values.
PATIENT_FORMS: list[KeyForm] = ["name:$name", "$scope:$id", "$scope:$dicom"]
# A match of these is ambiguous: an equal ID in other data may belong to another person.
ID_FORMS: list[KeyForm] = ["id:$id", "id:$dicom"]


def compute_training_fingerprints(samples: Samples, split: str) -> TrainingFingerprints:
    """Return the image digests, patient hashes and signatures of the `split` rows of `samples`."""
    rows = samples.rows(split)
    hashes = _hash_key_forms(_build_key_fields(rows), PATIENT_FORMS + ID_FORMS)
    return TrainingFingerprints(
        split=split,
        preprocessing=get_uncropped_preprocessing(samples.preprocessing),
        keys=sorted({*rows.digest, *hashes}),
        signatures=torch.tensor(samples.duplicates.signatures[rows.index]),
        patient_forms=PATIENT_FORMS,
        id_forms=ID_FORMS,
        patient_patterns=list(samples.patient_patterns),
    )


def get_patient_patterns(records: list[TrainingFingerprints]) -> tuple[str, ...]:
    """Return the patient patterns in `records`, so that other data can be read by the same rules."""
    return tuple(dict.fromkeys(pattern for record in records for pattern in record.patient_patterns))


def match_training_fingerprints(
    records: list[TrainingFingerprints], samples: Samples, rows: pd.DataFrame, ask: bool = True
) -> pd.Series:
    """Return the split in which a model saw each row's image or patient: "train", "val" or "".

    Args:
        records: The model's training fingerprints.
        samples: The data that `rows` belong to.
        rows: The rows to look up.
        ask: Whether to raise if a row matches only by an equal ID and `patient_ids` is unset. If false, such a row
            counts as a match.
    """
    certain, possible = _match_splits(records, samples, rows)
    is_ambiguous = (possible != "") & (certain == "")
    if ask and is_ambiguous.any():
        raise make_ambiguous_ids_error(rows[is_ambiguous], "in the model's training data", "--set patient_ids")
    return possible


def find_leaked_rows(records: list[TrainingFingerprints], samples: Samples) -> pd.Series:
    """Return a mask of the validation and test rows of `samples` that leak into a model with these `records`."""
    rows = samples.table[samples.table.split.isin(["val", "test"])]
    train = samples.rows("train")
    if train.group.isin(rows.group).any():  # with data.split=random_images, the same training set adds no leak
        records = [record for record in records if not _has_same_images(record, train)]

    def is_leaked(splits: pd.Series) -> pd.Series:
        return (splits == "train") | ((splits == "val") & (rows.split == "test"))

    certain, possible = _match_splits(records, samples, rows)
    is_ambiguous = is_leaked(possible) & ~is_leaked(certain)
    if is_ambiguous.any():
        raise make_ambiguous_ids_error(rows[is_ambiguous], "in the init model's training data")
    return is_leaked(possible).reindex(samples.table.index, fill_value=False)


def _has_same_images(record: TrainingFingerprints, rows: pd.DataFrame) -> bool:
    return len(record.signatures) == len(rows) and set(rows.digest) <= set(record.keys)


def _match_splits(
    records: list[TrainingFingerprints], samples: Samples, rows: pd.DataFrame
) -> tuple[pd.Series, pd.Series]:
    """Return each row's matching split twice: for certain matches, and assuming that equal IDs are one person."""
    table, fields = samples.table, _build_key_fields(samples.table)
    exact_matches, id_matches = [], []
    for record in records:
        keys = set(record.keys)
        digests = samples.decode_with(record.preprocessing)[1].digest.loc[table.index]
        exact_matches.append(digests.isin(keys) | _has_key(fields, record.patient_forms, keys))
        id_matches.append(_has_key(fields, record.id_forms, keys))
    near_duplicates = _find_duplicates_by_record(
        records, samples, table.index[table.group.isin(rows.group)], exact_matches
    )

    certain, possible = pd.Series("", table.index), pd.Series("", table.index)
    for index in sorted(range(len(records)), key=lambda index: records[index].split == "train"):  # train is last
        is_certain = exact_matches[index] | table.index.isin(near_duplicates[index])
        is_certain |= id_matches[index] & (table.patient_ids == "shared")
        is_possible = is_certain | (id_matches[index] & (table.patient_ids == ""))
        # A match extends to all images of the same patient.
        certain[table.certain_group.isin(table.certain_group[is_certain])] = records[index].split
        possible[table.group.isin(table.group[is_possible])] = records[index].split
    return certain.loc[rows.index], possible.loc[rows.index]


def _find_duplicates_by_record(
    records: list[TrainingFingerprints], samples: Samples, rows: pd.Index, exact_matches: list[pd.Series]
) -> list[np.ndarray]:
    """Return for each record the `rows` that are near-duplicates of its images, from a single search."""
    if not records:
        return []
    for record, is_matched in zip(records, exact_matches, strict=True):
        if record.split == "train":  # an exact training match cannot be overridden, so skip those rows
            rows = rows.difference(is_matched.index[is_matched])
    known = np.concatenate([record.signatures.numpy() for record in records])
    record_indices = np.repeat(np.arange(len(records)), [len(record.signatures) for record in records])
    pairs = find_near_duplicates(samples.uncropped_pixels, rows.to_numpy(), known)
    return [rows.to_numpy()[pairs[record_indices[pairs[:, 1]] == index, 0]] for index in range(len(records))]


def _build_key_fields(table: pd.DataFrame) -> pd.DataFrame:
    """Return the values for key forms. Viewer names are omitted, because they recur in other exports."""
    patients = table.patient.mask(has_viewer_name(table), "")
    return pd.DataFrame(
        {
            "name": table.public_name.map(normalize_id),
            "id": table.patient_hash,
            "format_3_id": _compute_format_3_hashes(table),
            "dicom": table.dicom_hash,
            "scope": table.id_scope,
            "patient": patients,
            "patient_key": patients.map(normalize_id),
            "root": table.root,
            "site": table.site.map(normalize_id),
        }
    )


def _compute_format_3_hashes(table: pd.DataFrame) -> pd.Series:
    """Hash IDs that have thousands separators as format 3 did: 1,000 as 1, and 1'022 with its apostrophe."""
    patients = table.patient[(table.patient_hash != "") & table.patient.str.contains(r"\d\W\d")]
    hashes = patients.str.replace(r"^(\d+)[.,]0+$", r"\1", regex=True).map(hash_id)
    return hashes.reindex(table.index, fill_value="")


def _hash_key_forms(fields: pd.DataFrame, forms: list[KeyForm]) -> pd.Series:
    """Return the hash of each form for each row that has all of its fields, indexed by row."""
    rows, hashes = [], []
    for form in forms:
        templates = [Template(part) for part in ([form] if isinstance(form, str) else form)]
        required = fields[list({name for template in templates for name in template.get_identifiers()})]
        for row, values in required[(required != "").all(axis=1)].to_dict("index").items():
            parts = [template.substitute(values) for template in templates]
            rows.append(row)
            hashes.append(compute_fingerprint(parts[0] if isinstance(form, str) else parts))
    return pd.Series(hashes, rows, str)


def _has_key(fields: pd.DataFrame, forms: list[KeyForm], keys: set[str]) -> pd.Series:
    hashes = _hash_key_forms(fields, forms)
    return pd.Series(fields.index.isin(hashes.index[hashes.isin(keys)]), fields.index)
