"""Extract metadata from a DICOM header. Each value is a hash, a number or a member of a fixed set."""

import math
import re
from contextlib import suppress
from datetime import date
from pathlib import Path

from pydicom import Dataset

from pneumo.data.patients import hash_dicom_id
from pneumo.data.sources.cells import AGE_UNITS_PER_YEAR, MAX_AGE_YEARS, UUID, is_image_id, parse_age, parse_sex
from pneumo.data.views import AP, CT, LATERAL, PA, parse_view

# The standard's context group 4010, in SNOMED CT and in the older SNOMED RT.
VIEW_CODES = {
    **dict.fromkeys(["399348003", "R-10206"], AP),
    **dict.fromkeys(["272479007", "R-10214"], PA),
    **dict.fromkeys(["399067008", "399173006", "399198007", "R-102CD", "R-10236", "R-10232"], LATERAL),
}
NO_IMAGE_MODALITIES = ("SR", "PR", "KO", "DOC")


def read_safe_tags(dataset: Dataset, file_name: str) -> dict[str, str | float]:
    """Return the patient hash, view, sex and age of `dataset`, read from `file_name`, as fields of DecodedImage."""
    sex = parse_sex(get_text(dataset, "PatientSex"))
    has_patient = not _has_image_id_as_patient_id(dataset, file_name)
    return {
        "dicom_patient": hash_dicom_id(get_text(dataset, "PatientID")) if has_patient else "",
        "view": _get_view(dataset),
        "sex": sex if sex in ("F", "M") else "",
        "age": _get_age(dataset),
    }


def is_non_image(dataset: Dataset) -> bool:
    """Return whether the modality or SOP class of `dataset` is that of a report, an index or another non-image."""
    if dataset.get("Modality") in NO_IMAGE_MODALITIES:
        return True
    sop_class = dataset.file_meta.get("MediaStorageSOPClassUID")
    return bool(sop_class and sop_class.type == "SOP Class" and "Image Storage" not in sop_class.name)


def _has_image_id_as_patient_id(dataset: Dataset, file_name: str) -> bool:
    """Detect a PatientID that identifies the image, as in RSNA's files. Renamed ones still have "view: PA"."""
    patient = get_text(dataset, "PatientID")
    has_rsna_description = get_text(dataset, "SeriesDescription").startswith("VIEW: ")
    return is_image_id(patient, Path(file_name).name) or (has_rsna_description and bool(UUID.fullmatch(patient)))


def get_series_view(dataset: Dataset) -> str:
    """Return the view in the tags of `dataset`, or else the one in its SeriesDescription, such as "Chest LAT"."""
    described = parse_view(get_text(dataset, "SeriesDescription"))
    return _get_view(dataset) or (described if described != CT else "")


def get_text(dataset: Dataset, name: str) -> str:
    """Return the tag `name` of `dataset` in upper case, or "" if it is absent or malformed."""
    with suppress(Exception):  # malformed tags raise many exception types
        return str(dataset.get(name) or "").strip().upper()
    return ""


def _get_view(dataset: Dataset) -> str:
    if get_text(dataset, "Modality") == "CT":
        return CT
    if view := parse_view(get_text(dataset, "ViewPosition")):
        return view
    with suppress(Exception):  # the tag is absent or malformed, or the code is unknown
        return VIEW_CODES[get_text(dataset.ViewCodeSequence[0], "CodeValue")]
    # One axis of a lateral view is anterior-posterior, and the other is head-foot.
    with suppress(Exception):
        if re.fullmatch("[AP][FH]|[FH][AP]", "".join(axis[0] for axis in dataset.PatientOrientation)):
            return LATERAL
    return ""


def _get_age(dataset: Dataset) -> float:
    years = parse_age(get_text(dataset, "PatientAge"))
    if math.isnan(years):
        with suppress(ValueError):
            birth_date = date.fromisoformat(get_text(dataset, "PatientBirthDate"))
            study_date = date.fromisoformat(get_text(dataset, "StudyDate"))
            years = (study_date - birth_date).days / AGE_UNITS_PER_YEAR["d"]
    # Rounding prevents recovery of the birth date.
    return round(years, 1) if 0 <= years <= MAX_AGE_YEARS else math.nan
