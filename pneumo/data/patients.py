"""Normalize and hash patient IDs, by the same rules for label tables, directories and DICOM headers."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import pandas as pd

from pneumo.utils.errors import PneumoError, format_list
from pneumo.utils.files import compute_fingerprint

PLACEHOLDER = re.compile(
    r"anon(ym(ous|i[sz]ed)?)?|unknown|unk|none|null|nan?|noid|removed|redacted|deidentified|patient(id)?|x*"
)

# Such as 1,022 or 1'022, India's 1,00,022, and 1.022,00 with a zero fraction after the other separator.
GROUPED_INTEGER = re.compile(r"([1-9]\d{0,2}([,.\s'\u2019])(?:\d{2,3}\2)*\d{3})(?:(?!\2)[.,]0+)?")


def _strip_thousands_separators(patient_id: str) -> str:
    """Return "1022" for "1,022" and its equivalents in other locales. Any other `patient_id` is unchanged."""
    match = GROUPED_INTEGER.fullmatch(patient_id)
    return match[1].replace(match[2], "") if match else patient_id


def is_placeholder(patient_id: str) -> bool:
    """Return whether `patient_id` is blank or an anonymizer's placeholder, such as ANONYMOUS or XXXX."""
    return bool(PLACEHOLDER.fullmatch(re.sub(r"[\W_]", "", patient_id.casefold())))


def normalize_id(patient_id: str) -> str:
    """Return `patient_id` in lowercase, without leading zeros and thousands separators."""
    if re.fullmatch(r"\d{1,3}([,.\s]\d{3})+", patient_id):
        patient_id = re.sub(r"\D", "", patient_id)
    return re.sub(r"(?<!\d)0+(?=\d)", "", patient_id.casefold())


def hash_id(patient_id: str) -> str:
    """Return the pseudonym of `patient_id`. Checkpoints store it, so the result must not change."""
    return compute_fingerprint(normalize_id("".join(patient_id.split())))


def hash_dicom_id(patient_id: str) -> str:
    """Return the hash of the DICOM PatientID `patient_id`, or "" if it is a placeholder."""
    # A label table may number its patients from 0, but in a DICOM header zeros indicate a removed ID.
    if is_placeholder(patient_id) or re.fullmatch(r"[\W_0]*", patient_id):
        return ""
    return hash_id(patient_id)


# File names of public data sets, which identify the same patient in every distribution of the set. Kermany's series are
# numbered independently: person12_bacteria and person12_virus are two children.
PUBLIC_NAME = re.compile(
    r"person\d+_(?:bacteria|virus)|(?:NORMAL2-IM-\d{4}|(?:BACTERIA|VIRUS|NORMAL)-\d+)(?=-\d{4})|CHNCXR_\d{4}",
    re.IGNORECASE,
)
# DICOM viewers number every export from IM-0001-0001, so such a name is unique only within one export.
VIEWER_NAME = re.compile(r"IM-\d{4}(?=-\d{4})", re.IGNORECASE)
# An ID on at least this fraction of a site's images is a constant, not an identifier.
CONSTANT_ID_FRACTION = 0.8
# One patient rarely has more images than this.
MAX_IMAGES_PER_PATIENT = 20


def assign_patients(table: pd.DataFrame, pattern: str | None, known_patterns: Sequence[str] = ()) -> pd.DataFrame:
    """Return the columns `patient`, `patient_hash`, `dicom_hash` and `public_name` of `samples.COLUMNS`.

    Args:
        table: The rows of one source, with `path`, `site`, `patient`, `patient_directory` and `dicom_patient`.
        pattern: `data.patient_pattern`, which must match every path.
        known_patterns: The patterns of a trained model, which apply to the paths that they match.
    """
    hashes = table.dicom_patient[table.dicom_patient != ""].unique()
    serials = {"": ""} | {dicom_hash: f"dicom-{number}" for number, dicom_hash in enumerate(hashes, 1)}
    table = table.assign(dicom_serial=table.dicom_patient.map(serials))
    parts = [_assign_site_patients(rows, pattern, known_patterns) for _, rows in table.groupby("site")]
    return pd.concat(parts).reindex(table.index)


def has_viewer_name(table: pd.DataFrame) -> pd.Series:
    """Return whether each row of `table` has no patient ID other than a file name such as IM-0115-0001."""
    return (table.patient != "") & (table.patient_hash == "") & (table.public_name == "")


def get_file_names(table: pd.DataFrame) -> pd.Series:
    """Return the last component of each path in `table`."""
    return table.path.str.replace(r"^.*/", "", regex=True)


def normalize_spelling(names: pd.Series) -> pd.Series:
    """Replace each of `names` with its first spelling: after `007`, `7` becomes `007`."""
    first: dict[str, str] = {}
    keys = {
        name: normalize_id(_strip_thousands_separators(unicodedata.normalize("NFC", name))) for name in names.unique()
    }
    return names.map({name: first.setdefault(key, name) for name, key in keys.items()})


def describe_patients(table: pd.DataFrame) -> list[str]:
    """Return a warning if some rows of `table` have no patient."""
    unknown_count = int((table.patient == "").sum())
    if not unknown_count:
        return []
    return [
        f"The patient is unknown for {unknown_count} of {len(table)} images, so for those the split is by image: "
        "one patient may be in several splits, which inflates the metrics."
    ]


def describe_patient_directories(table: pd.DataFrame) -> list[str]:
    """Return a warning if patients in `table` were inferred from directory names."""
    rows = table[(table.patient != "") & (table.patient.map(normalize_id) == table.patient_directory.map(normalize_id))]
    if rows.empty:
        return []
    count = len(rows.drop_duplicates(["site", "patient"]))
    return [f"{count} subdirectories, with {len(rows)} images, are each treated as one patient."]


def _assign_site_patients(rows: pd.DataFrame, pattern: str | None, known_patterns: Sequence[str]) -> pd.DataFrame:
    """Apply the ID sources in increasing priority, so that each is validated against those before it."""
    public_names = _match_name_prefixes(rows, PUBLIC_NAME)
    patients = _fill_blanks(public_names, rows.patient_directory)
    dicom_ids = _drop_uninformative_ids(rows.dicom_serial, patients)
    patients = _merge_ids(dicom_ids, patients)
    patients = _merge_ids(_drop_uninformative_ids(normalize_spelling(rows.patient), patients), patients)
    if pattern is None:
        for known_pattern in known_patterns:
            patients = _fill_blanks(
                _drop_uninformative_ids(_search_paths(rows.path, known_pattern).fillna(""), patients), patients
            )
    else:
        patients = _search_paths(rows.path, pattern)
        if patients.isna().any():
            raise PneumoError(
                f"the patient pattern {pattern} does not match {format_list(rows.path[patients.isna()], 3)}"
            )

    patients = normalize_spelling(patients)
    hashes = patients.map({patient: hash_id(_strip_thousands_separators(patient)) for patient in patients.unique()})
    hashes = hashes.mask((patients == "") | (patients.map(normalize_id) == public_names.map(normalize_id)), "")
    hashes = hashes.mask((dicom_ids != "") & (patients == dicom_ids), rows.dicom_patient)
    # If a label table names the patients, one DICOM ID may cover a whole batch of them.
    is_batch = patients.groupby(dicom_ids).transform("nunique") > MAX_IMAGES_PER_PATIENT
    if pattern is None:
        patients = _fill_blanks(
            patients, _drop_uninformative_ids(normalize_spelling(_match_name_prefixes(rows, VIEWER_NAME)), patients)
        )
    return pd.DataFrame(
        {
            "patient": patients,
            "patient_hash": hashes,
            "dicom_hash": rows.dicom_patient.mask((dicom_ids == "") | is_batch, ""),
            "public_name": public_names,
        }
    )


def _fill_blanks(patients: pd.Series, fallback: pd.Series) -> pd.Series:
    return patients.where(patients != "", fallback)


def _merge_ids(ids: pd.Series, patients: pd.Series) -> pd.Series:
    """Override `patients` with `ids`, unless an anonymizer has generated a distinct ID for each file."""
    images_per_patient = patients[(ids != "") & (patients != "")].value_counts()
    # Large directories are batches rather than patients, so they are no evidence against the IDs.
    has_repeated_patients = images_per_patient.max() > 1 and images_per_patient.median() <= MAX_IMAGES_PER_PATIENT
    if has_repeated_patients and ids[ids != ""].is_unique:
        return _fill_blanks(patients, ids)
    return _fill_blanks(ids, patients)


def _drop_uninformative_ids(ids: pd.Series, patients: pd.Series) -> pd.Series:
    """Blank placeholders, and an ID that nearly all rows have, unless it plausibly belongs to one patient."""
    ids = ids.mask(ids.isin([name for name in ids.unique() if is_placeholder(name)]), "")
    is_constant = ids.map(ids.value_counts()) >= CONSTANT_ID_FRACTION * len(ids)
    if is_constant.sum() > MAX_IMAGES_PER_PATIENT or patients[is_constant & (patients != "")].nunique() > 1:
        return ids.mask(is_constant, "")
    return ids


def _match_name_prefixes(rows: pd.DataFrame, expression: re.Pattern[str]) -> pd.Series:
    matches = map(expression.match, get_file_names(rows))
    return pd.Series([match[0] if match else "" for match in matches], rows.index, str)


def _search_paths(paths: pd.Series, pattern: str) -> pd.Series:
    """Return the first capture group of `pattern` in each path, or the whole match, or None without a match."""
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise PneumoError(f"the patient pattern {pattern} is not a regular expression: {error}") from None
    group = 1 if expression.groups else 0
    matches = map(expression.search, paths)
    return pd.Series([(match[group] or "") if match else None for match in matches], paths.index, object)


def assign_groups(table: pd.DataFrame, duplicate_pairs: np.ndarray) -> pd.DataFrame:
    """Add `duplicate_group`, `group` and `certain_group` to `table`, using the N×2 row labels `duplicate_pairs`."""
    certain = np.concatenate(
        [duplicate_pairs, find_patient_pairs(table, table.patient_ids == "shared"), _find_viewer_pairs(table)]
    )
    possible = np.concatenate([certain, find_patient_pairs(table, table.patient_ids != "per_site")])
    return table.assign(
        duplicate_group=find_components(duplicate_pairs, table.index),
        group=find_components(possible, table.index),
        certain_group=find_components(certain, table.index),
    )


def find_patient_pairs(table: pd.DataFrame, across_sites: pd.Series) -> np.ndarray:
    """Return pairs of rows of `table` with the same patient.

    Equal IDs match within a site, and among all rows for which `across_sites` is true.
    """
    # A DICOM file in a label table may have two IDs.
    hashes = pd.concat([table.patient_hash, table.dicom_hash[table.dicom_hash != table.patient_hash]])
    ids = hashes[hashes != ""].to_frame("id")
    names = table.public_name[table.public_name != ""].map(normalize_id)
    return np.concatenate(
        [
            find_equal_pairs(names.to_frame()),
            find_equal_pairs(ids.assign(site=table.site.loc[ids.index].map(normalize_id).to_numpy())),
            find_equal_pairs(ids[across_sites.loc[ids.index].to_numpy()]),
        ]
    )


def find_equal_pairs(values: pd.DataFrame) -> np.ndarray:
    """Pair each repeated row of `values` with its first occurrence, and return the N×2 row labels."""
    rows = values.index.to_numpy(np.int64)
    first_rows = (
        values.assign(row=rows).groupby(list(values.columns), sort=False).row.transform("first").to_numpy(np.int64)
    )
    return np.column_stack([first_rows, rows])[first_rows != rows]


def find_components(pairs: np.ndarray, rows: pd.Index) -> np.ndarray:
    """Return the connected component of each of `rows`, in the graph whose edges are `pairs`."""
    from scipy.sparse import coo_array  # slow to import, and not needed for inference
    from scipy.sparse.csgraph import connected_components

    endpoints = (rows.get_indexer(pairs[:, 0]), rows.get_indexer(pairs[:, 1]))
    graph = coo_array((np.ones(len(pairs)), endpoints), (len(rows), len(rows)))
    return connected_components(graph, directed=False)[1]


def describe_shared_ids(table: pd.DataFrame) -> list[str]:
    """Return a warning if equal IDs at different sites of `table` were grouped without `data.patient_ids`."""
    count = int((table.groupby("group").certain_group.nunique() > 1).sum())
    if not count:
        return []
    return [
        f"{count} patient IDs occur at more than one site, and each is treated as one person. If the sites number "
        "patients independently, set data.patient_ids=per_site (outside training, --set patient_ids=per_site)."
    ]


def make_ambiguous_ids_error(rows: pd.DataFrame, location: str, setting: str = "data.patient_ids") -> PneumoError:
    """Return the error for `rows` that would be excluded only because their ID also occurs at `location`.

    `setting` is the config key or the flag that resolves the ambiguity.
    """
    examples = format_list(rows.patient[rows.patient != ""].unique(), 3)
    return PneumoError(
        f"{len(rows)} images have a patient ID ({examples}) that also occurs {location}. If these are the same people, "
        f"add {setting}=shared, which excludes the images. If each site numbers its patients independently, add "
        f"{setting}=per_site"
    )


def _find_viewer_pairs(table: pd.DataFrame) -> np.ndarray:
    """Pair equal viewer names only if that excludes no image: within one site and one predefined split."""
    rows = table[has_viewer_name(table)]
    is_predefined = (rows.split == "test") | ((rows.split == "val") & rows.keeps_validation)
    return find_equal_pairs(rows[["site", "patient"]].assign(split=rows.split.where(is_predefined, "")))
