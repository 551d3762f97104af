"""The label table formats of public data sets: NIH ChestX-ray14, CheXpert, MIMIC-CXR, PadChest, VinDr-CXR and RSNA."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import pandas as pd

from pneumo.data.sources.cells import parse_label
from pneumo.data.sources.columns import BOX, DEFAULT_NAMES, KEY_NAMES
from pneumo.data.sources.files import find_by_name, find_by_stem
from pneumo.data.sources.label_tables import LabelTable, normalize_column_name
from pneumo.data.sources.statuses import (
    ABSENT,
    NO_FINDING,
    OTHER,
    PRESENT,
    UNCERTAIN,
    list_named_findings,
    parse_list_status,
)
from pneumo.data.sources.vocabulary import is_same_finding

NIH_SPLIT_LISTS = {"train_val_list.txt": "train", "test_list.txt": "test"}
CHEXPERT_SPLIT_DIRECTORIES = {"train": "train", "valid": "test"}  # only valid/ was labeled by radiologists
CHEXPERT_FINDINGS = (
    "Atelectasis",
    "Cardiomegaly",
    "Consolidation",
    "Edema",
    "Enlarged Cardiomediastinum",
    "Fracture",
    "Lung Lesion",
    "Lung Opacity",
    "Pleural Effusion",
    "Pleural Other",
    "Pneumonia",
    "Pneumothorax",
    "Support Devices",
)
VINDR_OPACITIES = ("Lung Opacity", "Consolidation", "Infiltration")
RSNA_CLASSES = {"normal": NO_FINDING, "lung opacity": PRESENT, "no lung opacity / not normal": OTHER}


@dataclass(frozen=True)
class TableFormat:
    """A public format. Columns are normalized keys. A column that the user configures or adds takes precedence."""

    name: str = ""
    signature: tuple[str, ...] = ()  # the keys or roles that identify the format
    columns: Mapping[str, str] = field(default_factory=dict)  # role → key
    # Role → a function that computes its cells from the table and the table's directory.
    derived: Mapping[str, Callable[[LabelTable, Path], pd.Series]] = field(default_factory=dict)
    # Returns each row's status for one finding, such as PRESENT; NaN if the cell is not valid in this format.
    parse_status: Callable[[LabelTable, str], pd.Series] | None = None
    list_findings: Callable[[LabelTable], list[str]] | None = None  # the valid values of data.columns.label
    has_finding_columns: bool = False  # whether `parse_status` reads a column named after the finding
    has_row_per_finding: bool = False  # whether the rows of one image may have different labels
    opacities: tuple[str, ...] = ()  # the findings that count as pneumonia
    id_role: str = "path"  # the role that identifies the image if there is no path column
    locate: Callable[[pd.Series, Path], pd.Series] | None = None  # IDs → paths, NaN if there is no file
    allows_missing: bool = False  # whether partial downloads are common

    def with_finding_lists(self, key: str, has_known_names: bool = False) -> "TableFormat":
        """Return a copy whose label column, `key`, has a list of findings in each cell."""
        return replace(
            self,
            columns={**self.columns, "label": key},
            parse_status=partial(parse_list_status, key=key, has_known_names=has_known_names, opacities=self.opacities),
            list_findings=partial(list_named_findings, key=key),
        )


def _strip_top_directory(paths: pd.Series, root: Path) -> pd.Series:
    """Remove the first component of CheXpert's `paths`: the table's directory, which may have been renamed."""
    first = paths.iloc[0].partition("/")[0]
    if (root / first).exists() or first.endswith(":"):
        return paths
    return paths.str.removeprefix(f"{first}/")


def _read_nih_splits(table: LabelTable, root: Path) -> pd.Series:
    splits: dict[str, str] = {}
    for name, split in NIH_SPLIT_LISTS.items():
        if (root / name).is_file():
            splits |= dict.fromkeys((root / name).read_text("utf-8-sig", errors="replace").split(), split)
    return table.get_column("imageindex").map(lambda image: splits.get(image, ""))


def _parse_nih_patients(table: LabelTable, root: Path) -> pd.Series:
    return table.get_column("imageindex").str.extract(r"^0*(\d+)_")[0].fillna("")


def _list_chexpert_findings(table: LabelTable) -> list[str]:
    return [name for name in CHEXPERT_FINDINGS if normalize_column_name(name) in table.keys]


def _parse_chexpert_code(cell: str) -> str:
    """Return 1, 0, -1, or "" if the report does not mention the finding, which R and pandas save as NA or nan."""
    code = "" if cell.lower() in ("na", "nan") else parse_label(cell)
    if code not in ("1", "0", "-1", ""):
        raise ValueError(f"'{cell}' is not 1, 0, -1 or blank")
    return code


def has_chexpert_codes(table: LabelTable, index: int) -> bool:
    """Return whether column `index` is from CheXpert's labeler (MIMIC-CXR), where a blank means "not mentioned"."""
    if "nofinding" not in table.keys or table.keys[index] not in map(normalize_column_name, CHEXPERT_FINDINGS):
        return False
    no_finding_codes = set(map(parse_label, table.get_column("nofinding").unique()))
    codes = set(map(parse_label, table.cells[index].unique()))
    is_unique = table.keys.count(table.keys[index]) == 1
    return is_unique and no_finding_codes == {"1", ""} and "" in codes and codes <= {"1", "0", "-1", ""}


def parse_chexpert_status(table: LabelTable, finding: str) -> pd.Series:
    """Return each row's status for `finding`, such as PRESENT, from its column and from `No Finding`."""
    is_normal = table.parse_cells(table.get_column("nofinding"), "cell", _parse_chexpert_code) == "1"
    index = next(index for index, name in enumerate(table.header) if is_same_finding(name, finding))
    codes = table.parse_cells(table.cells[index], "cell", _parse_chexpert_code)
    negative_status = is_normal.map({True: NO_FINDING, False: OTHER})
    return codes.map({"1": PRESENT, "-1": UNCERTAIN}).astype(object).fillna(negative_status)


def _parse_chexpert_patients(table: LabelTable, root: Path) -> pd.Series:
    return table.get_column("path").str.extract(r"(patient\d+)")[0].fillna("")


def _parse_chexpert_views(table: LabelTable, root: Path) -> pd.Series:
    return table.get_column("appa").mask(table.get_column("frontallateral").str.lower() == "lateral", "lateral")


def _parse_chexpert_splits(table: LabelTable, root: Path) -> pd.Series:
    directories = table.get_column("path").str.extract(r"(\w+)[/\\]patient\d+")[0]
    return directories.map(lambda directory: CHEXPERT_SPLIT_DIRECTORIES.get(directory, ""))


def _parse_rsna_box_status(table: LabelTable, finding: str) -> pd.Series:
    return table.get_column("target").map(parse_label).map({"1": PRESENT, "0": ABSENT})


def _parse_rsna_class_status(table: LabelTable, finding: str) -> pd.Series:
    return table.get_column("class").str.lower().map(RSNA_CLASSES)


PUBLIC_FORMATS = (
    TableFormat(
        name="NIH's list of images",
        signature=("imageindex", "findinglabels"),
        columns={"path": "imageindex"},
        derived={"split": _read_nih_splits},
        locate=find_by_name,
        allows_missing=True,
    ).with_finding_lists("findinglabels", has_known_names=True),
    TableFormat(
        name="NIH's list of boxes",
        signature=("imageindex", "findinglabel", "bboxx"),
        columns={"path": "imageindex", "x": "bboxx"},
        derived={"patient": _parse_nih_patients},
        has_row_per_finding=True,
        locate=find_by_name,
        allows_missing=True,
    ).with_finding_lists("findinglabel", has_known_names=True),
    TableFormat(
        name="PadChest's list of images",
        signature=("imageid", "patientid", "projection", "labels"),
        columns={"path": "imageid", "sex": "patientsexdicom"},
        locate=find_by_name,
        allows_missing=True,
    ),
    TableFormat(
        name="VinDr-CXR's list of boxes, whose opacities, consolidations and infiltrations count as pneumonia",
        signature=("imageid", "classname", "radid"),
        columns={"path": "imageid"},
        has_row_per_finding=True,
        opacities=VINDR_OPACITIES,
    ).with_finding_lists("classname"),
    TableFormat(
        name="CheXpert's list of images",
        signature=("path", "frontallateral", "appa", "nofinding", "pneumonia"),
        columns={"path": "path"},
        derived={"patient": _parse_chexpert_patients, "view": _parse_chexpert_views, "split": _parse_chexpert_splits},
        parse_status=parse_chexpert_status,
        list_findings=_list_chexpert_findings,
        has_finding_columns=True,
        locate=_strip_top_directory,
    ),
    TableFormat(
        name="RSNA's list of boxes",
        signature=("patient", "target", *BOX),
        columns={"label": "target"},
        parse_status=_parse_rsna_box_status,
        id_role="patient",
        locate=find_by_stem,
    ),
    TableFormat(
        name="RSNA's list of classes",
        signature=("patientid", "class"),
        columns={"label": "class"},
        parse_status=_parse_rsna_class_status,
        id_role="patient",
        locate=find_by_stem,
    ),
    TableFormat(
        name="a list of boxes by patient", signature=("patient", "label", *BOX), id_role="patient", locate=find_by_stem
    ),
    TableFormat(signature=("imageid",), columns={"path": "imageid"}),
)
# The keys that distinguish the header from title rows.
KNOWN_KEYS = set[str]().union(KEY_NAMES, *DEFAULT_NAMES.values(), *(entry.signature for entry in PUBLIC_FORMATS))


def detect_format(table: LabelTable, is_path_configured: bool) -> TableFormat:
    """Return the format of `table`, or an empty one. Formats that use IDs apply only without a path column."""
    keys = set(table.keys)
    names = keys | {role for role, default_names in DEFAULT_NAMES.items() if keys.intersection(default_names)}
    has_path = is_path_configured or "path" in names
    for candidate in PUBLIC_FORMATS:
        if names.issuperset(candidate.signature) and (candidate.id_role == "path" or not has_path):
            return candidate
    return TableFormat()
