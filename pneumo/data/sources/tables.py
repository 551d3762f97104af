"""Convert a label table to one row per image: parse the cells, assign labels, locate the files, and merge rows."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd

from pneumo.config.problem import get_finding_classes
from pneumo.config.schema import SourceConfig
from pneumo.data.patients import normalize_spelling
from pneumo.data.sources import cells
from pneumo.data.sources.classes import find_missing_labels
from pneumo.data.sources.columns import (
    BOX,
    CORNERS,
    FINDING_PREFIX,
    KEY_NAMES,
    READER_PREFIX,
    SUBGROUP_PREFIX,
    describe_columns,
    find_columns,
    make_missing_column_error,
)
from pneumo.data.sources.dicom_index import join_dicom_files
from pneumo.data.sources.files import resolve_bare_names
from pneumo.data.sources.finding_columns import combine_statuses, detect_finding_lists, read_findings
from pneumo.data.sources.label_tables import LabelTable, normalize_column_name
from pneumo.data.sources.listing import Listing, format_image_count, list_findings
from pneumo.data.sources.public_formats import TableFormat, detect_format, has_chexpert_codes, parse_chexpert_status
from pneumo.data.sources.selection import select_rows
from pneumo.data.sources.statuses import ABSENT, NO_FINDING, OTHER, PRESENT, UNCERTAIN, has_codes, parse_code_status
from pneumo.data.sources.vocabulary import NORMAL, OTHER_FINDINGS, PNEUMONIA, LabelError, get_meaning, normalize_label
from pneumo.data.views import parse_view
from pneumo.utils.errors import PneumoError, format_list

Box = tuple[float, float, float, float]  # x, y, width, height

PARSERS: dict[str, Callable[[str], object]] = {
    "path": cells.parse_path,
    "label": cells.parse_label,
    "patient": cells.parse_id,
    "split": cells.parse_split,
    "site": cells.parse_id,
    "view": lambda cell: parse_view(cell) or cells.parse_text(cell).upper(),
    "sex": cells.parse_sex,
    "age": cells.parse_age,
    "finding": lambda cell: cells.parse_text(cell).lower(),
    "mask": lambda cell: cells.parse_path(cell) if cell else "",
}


def list_table_images(table: LabelTable, root: Path, config: SourceConfig, with_masks: bool) -> Listing:
    """Return the listing of a label table, with one row per image, sorted by path.

    Args:
        table: The unparsed text.
        root: The resolved directory to which its paths are relative.
        config: How rows become labeled samples.
        with_masks: Whether the model is a segmenter, which needs no labels.
    """
    # With a join, the key has the role of the path until the files are found.
    key_column = _find_key_column(table, config)
    if key_column:
        config = config.model_copy(update={"columns": config.columns | {"path": key_column}})
    configured = {str(role): name for role, name in config.columns.items()}
    table_format = detect_format(table, is_path_configured=bool(configured.get("path")))
    if not with_masks:
        table_format = detect_finding_lists(table, table_format, config)
    finding = _get_target_finding(table, table_format, configured.get("label"))
    if finding:
        configured["label"] = ""
    columns, choice_messages = find_columns(table, configured, table_format.columns, with_masks)
    meanings = list(map(get_meaning, table.header))
    needs_label = "label" not in columns and not (table_format.parse_status or config.findings or with_masks)
    if needs_label and configured.get("label") is None and PNEUMONIA in meanings:
        columns["label"] = meanings.index(PNEUMONIA)

    def is_set_by_format(role: str) -> bool:
        """Return whether the user has neither configured nor added another column for `role`."""
        if role in columns:
            key = table.keys[columns[role]]
            return key == table_format.columns.get(role) and columns[role] == table.keys.index(key)
        return configured.get(role) is None

    text = pd.DataFrame({role: table.cells[index] for role, index in columns.items()}, table.cells.index)
    for role, derive in table_format.derived.items():
        if is_set_by_format(role):
            text[role] = derive(table, root)
    if table_format.id_role in text and "path" not in text:
        text["path"] = text.pop(table_format.id_role)  # RSNA's patientId identifies an image, not a patient
    if "path" not in text:
        raise make_missing_column_error(table, "path")
    rows = _parse_rows(table, text, config, PARSERS | ({"path": cells.parse_id} if key_column else {}))

    is_label_free = not finding and is_set_by_format("label")
    findings = read_findings(table, table_format, columns, config, rows.path, is_label_free)

    # Findings → the label of each row.
    classes = (NORMAL, PNEUMONIA)
    if table_format.list_findings and is_label_free and findings.values and not findings.label_finding:
        rows = rows.drop(columns="label", errors="ignore")  # each finding has a column of its own
    elif table_format.parse_status and (finding or is_label_free):
        finding = finding or findings.label_finding or PNEUMONIA
        statuses = table_format.parse_status(table, finding)
        if "boxes" in rows:  # the boxes of another finding are not targets
            rows["boxes"] = rows.boxes.combine(statuses, lambda boxes, status: [] if status == OTHER else boxes)
        statuses = combine_statuses(table, table_format, statuses, rows.path)
        rows, classes = _assign_labels_by_status(rows, statuses, finding, config)
    elif "label" in columns and "" not in config.labels and has_chexpert_codes(table, columns["label"]):
        finding = table.header[columns["label"]]
        rows, classes = _assign_labels_by_status(rows, parse_chexpert_status(table, finding), finding, config)
    elif "label" in columns and meanings[columns["label"]] in (PNEUMONIA, *OTHER_FINDINGS):
        # In a column that data.columns.label names, words such as yes and no stay the names of a binary task's classes.
        maps_words = bool(config.findings or not configured.get("label")) and not config.positive
        if maps_words or meanings[columns["label"]] != PNEUMONIA:
            rows, classes = _assign_labels_by_header(rows, table.header[columns["label"]], maps_words)
    rows = rows.assign(**{FINDING_PREFIX + name: values for name, values in findings.values.items()})
    is_labeled = "label" in rows
    if not (is_labeled or with_masks or config.findings):
        raise make_missing_column_error(table, "label")

    used_names = [*table_format.signature, finding or "", *findings.values, *config.subgroups, *config.readers]
    details = [f"Read as {table_format.name}."] if table_format.name else []
    used_keys = set(map(normalize_column_name, used_names))
    details += [describe_columns(table, columns, used_keys, is_joined=bool(key_column)), *choice_messages]
    label_columns = [name for name in rows.columns if name in ("label", "cell") or name.startswith(READER_PREFIX)]
    listing = Listing(
        root,
        rows if is_labeled else rows.assign(label=""),
        is_label_table=True,
        warnings=list(table.warnings),
        details=details,
        labels=[label for name in label_columns for label in rows[name].unique()],
        finding_names=findings.names,
        has_findings="finding" in rows and bool(rows.finding.isin([NO_FINDING, OTHER]).any()),
    )

    if with_masks and "mask" in rows:
        listing = listing.assign(mask=resolve_bare_names(listing.table["mask"], root, are_masks=True))
    if key_column:
        directory = Path(str(config.images)).expanduser().resolve()
        listing = join_dicom_files(listing.assign(key=text.path), table, directory)
    else:
        listing = _locate_images(listing, table, table_format if is_set_by_format("path") else TableFormat())
    listing = select_rows(listing, config, table.name, classes)
    _reject_empty_cells(table, listing.table, is_labeled and not config.findings, with_masks)
    if "age" in rows:
        listing = replace(listing, details=listing.details + _describe_invalid_ages(table, listing.table, text.age))
    return replace(listing, table=_merge_image_rows(table, listing.table).sort_values("path")).normalize_columns()


def _find_key_column(table: LabelTable, config: SourceConfig) -> str | None:
    """Return the name of the column by which data.images joins `table`, or None if there is no join."""
    names = [table.header[table.keys.index(key)] for key in KEY_NAMES if key in table.keys]
    return (config.columns.get("path") or next(iter(names), None)) if config.images else None


def _get_target_finding(table: LabelTable, table_format: TableFormat, name: str | None) -> str | None:
    """Return the finding of a public format that data.columns.label names, or None if it names a custom column."""
    if not name or table_format.list_findings is None:
        return None
    findings = table_format.list_findings(table)
    key = normalize_column_name(name)
    finding = next((finding for finding in findings if normalize_column_name(finding) == key), None)
    index = table.find_column(name)
    if finding is None and (index is None or key == "nofinding"):
        raise PneumoError(f"data.columns.label={name} must be one finding of {table.name}: {format_list(findings, 20)}")
    is_public_column = table_format.has_finding_columns and key in table.keys and index == table.keys.index(key)
    return finding if index is None or is_public_column else None


def _parse_rows(
    table: LabelTable, text: pd.DataFrame, config: SourceConfig, parsers: dict[str, Callable[[str], object]]
) -> pd.DataFrame:
    """Parse `text`, which has a column for each role, and the subgroup and reader columns that `table` has."""
    rows = pd.DataFrame(
        {role: table.parse_cells(text[role], role, parse) for role, parse in parsers.items() if role in text}
    )
    if "site" in rows:
        rows["site"] = normalize_spelling(rows.site)
    if "patient" in rows:
        rows["patient"] = rows.patient.mask(list(map(cells.is_image_id, rows.patient, rows.path)), "")
    if "x" in text:
        rows["boxes"] = _parse_boxes(table, text)
    for prefix, names, parse in (
        (SUBGROUP_PREFIX, config.subgroups, cells.parse_subgroup),
        (READER_PREFIX, config.readers, cells.parse_label),
    ):
        for name in names:
            if (index := table.find_column(name)) is not None:
                rows[prefix + name] = table.parse_cells(table.cells[index], name, parse)
    return rows


def _parse_boxes(table: LabelTable, text: pd.DataFrame) -> list[list[Box]]:
    """Return a list of zero or one box for each row of `text`."""
    roles = CORNERS if "xmax" in text else BOX
    separators = cells.detect_decimal_separators(set(text[list(roles)].to_numpy().ravel()), table.decimal_point)
    parse = partial(cells.parse_coordinate, decimal_separators=separators)
    x, y, width, height = (table.parse_cells(text[role], role, parse) for role in roles)
    is_blank = x.isna() & y.isna() & width.isna() & height.isna()
    if roles == CORNERS:
        width, height = width - x, height - y
    is_valid = is_blank | (x.notna() & y.notna() & (width >= 0) & (height >= 0))
    if not is_valid.all():
        problem = f"the box is not four numbers {', '.join(roles)}, with a size of 0 or more"
        raise table.make_error(is_valid.idxmin(), problem)
    has_area = (width > 0) & (height > 0)
    is_within_unit = has_area & (x <= 1) & (y <= 1) & (width <= 1) & (height <= 1)
    # Beside boxes in pixels, 0, 0, 1, 1 is a common placeholder for "no finding".
    is_normalized = is_within_unit & ((width < 1) | (height < 1) | is_within_unit.equals(has_area))
    if is_normalized.any():  # not rescaled, since x and y may then be the box's center, as in YOLO's format
        raise table.make_error(
            is_normalized.idxmax(),
            "the box has values from 0 to 1, but must be in pixels from the image's top left corner. Multiply them "
            "by the image's width and height; or, for a classifier, ignore the boxes with \"data.columns.x=''\"",
        )
    boxes = zip(x, y, width, height, strict=True)
    return [[box] if is_box else [] for box, is_box in zip(boxes, has_area, strict=True)]


def _make_class_names(finding: str) -> tuple[str, str]:
    return get_finding_classes(normalize_label(finding).replace(" ", "_"))


def _assign_labels_by_status(
    rows: pd.DataFrame, statuses: pd.Series, finding: str, config: SourceConfig
) -> tuple[pd.DataFrame, tuple[str, str]]:
    """Return `rows` with `label` and `finding` set from their `statuses`, and the negative and positive class."""
    negative, positive = _make_class_names(finding)
    if config.other_findings == "drop" and not (statuses == ABSENT).any():
        negative = NORMAL
    cell = rows.get("label", "")
    labels = {PRESENT: positive, UNCERTAIN: UNCERTAIN, NO_FINDING: negative, OTHER: negative, ABSENT: negative}
    findings = {PRESENT: finding.lower(), NO_FINDING: NO_FINDING, OTHER: OTHER}
    rows = rows.assign(
        cell=cell,
        label=statuses.map(labels).astype(object).fillna(cell),
        finding=statuses.map(lambda status: findings.get(status, "")),
    )
    return rows, (negative, positive)


def _assign_labels_by_header(
    rows: pd.DataFrame, column_name: str, maps_words: bool
) -> tuple[pd.DataFrame, tuple[str, str]]:
    """Name 0 and 1, and no and yes if `maps_words`, after their column: under Cardiomegaly, 1 is not pneumonia."""
    negative, positive = _make_class_names(column_name)
    labels = rows.label
    if maps_words and has_codes(labels):
        labels = labels.map(parse_code_status).map({ABSENT: "0", PRESENT: "1", UNCERTAIN: "-1"}).fillna("")
    if set(labels) <= {"0", "1", "-1", ""}:
        labels = labels.replace({"0": negative, "1": positive, "-1": UNCERTAIN})
    return rows.assign(cell=rows.label, label=labels), (negative, positive)


def _locate_images(listing: Listing, table: LabelTable, table_format: TableFormat) -> Listing:
    """Replace image IDs and bare file names with paths. Exclude missing images, if the format allows them."""
    names = listing.table.path
    paths = (table_format.locate or resolve_bare_names)(names, listing.root)
    is_missing = paths.isna()
    if is_missing.any():
        line = is_missing.idxmax()
        if is_missing.all() or not table_format.allows_missing:
            problem = f"no image named {names[line]} below {listing.root}"
            if is_missing.all() and table_format.id_role != "path":
                column_names = format_list(filter(None, table.header))
                problem += f". If one of {column_names} contains paths, set data.columns.path=NAME"
            raise table.make_error(line, problem)
        listing = listing.exclude_rows(is_missing, "listed but not found", f", such as {names[line]}")
    return listing.assign(path=paths[~is_missing])


def _reject_empty_cells(table: LabelTable, rows: pd.DataFrame, is_labeled: bool, with_masks: bool) -> None:
    if is_labeled and (missing := find_missing_labels(rows.label)):
        invalid = rows[rows.label.isin(missing)]
        problem = f"the label '{missing[0]}' is not a class" if missing[0] else "the label is empty"
        raise LabelError(f"{table.format_location(invalid.index[0])}: {problem}", dict.fromkeys(invalid.raw_label))
    if with_masks and "mask" in rows and (is_empty := rows["mask"] == "").any():
        raise table.make_error(is_empty.idxmax(), "the mask is empty")


def _describe_invalid_ages(table: LabelTable, rows: pd.DataFrame, age_cells: pd.Series) -> list[str]:
    invalid = rows[rows.age.isna() & (age_cells[rows.index].map(cells.parse_text) != "")]
    if invalid.empty:
        return []
    example = f"'{age_cells[invalid.index[0]]}' in {table.unit} {invalid.index[0]}"
    return [f"The age is invalid, and treated as unknown, for {format_image_count(invalid)}: {example}."]


def _merge_image_rows(table: LabelTable, rows: pd.DataFrame) -> pd.DataFrame:
    """Merge the rows of each image, which has one per box. Reject rows that conflict."""
    lines, rows = rows.index, rows.reset_index(drop=True)  # a join repeats the line of a study
    for name in list_findings(rows):
        values = rows[FINDING_PREFIX + name]
        rows[FINDING_PREFIX + name] = values.groupby(rows.path).transform("first")  # skips NaN
        if (is_conflict := values.notna() & (values != rows[FINDING_PREFIX + name])).any():
            index = is_conflict.argmax()
            raise table.make_error(lines[index], f"{rows.path[index]} is listed earlier with another value of {name}")
    is_repeat = rows.path.duplicated()
    merged, repeats = rows[~is_repeat], rows[is_repeat]
    first_rows = merged.set_index("path").loc[repeats.path].set_axis(repeats.index)
    for role in rows.columns:
        if role in ("label", "patient", "split", "site", "mask") or role.startswith((SUBGROUP_PREFIX, READER_PREFIX)):
            is_conflict = repeats[role].map(normalize_label) != first_rows[role].map(normalize_label)
            if is_conflict.any():
                index = int(is_conflict.idxmax())
                problem = f"{repeats.path[index]} is listed earlier with another {role}, '{first_rows[role][index]}'"
                raise table.make_error(lines[index], problem)
    if "boxes" not in rows:
        return merged
    boxes_by_path: dict[str, list[Box]] = defaultdict(list)
    for path, boxes in zip(rows.path, rows.boxes, strict=True):
        boxes_by_path[path] += boxes
    return merged.assign(boxes=[boxes_by_path[path] for path in merged.path])
