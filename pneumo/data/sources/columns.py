"""Assign the columns of a label table to roles, such as path, label and patient."""

from collections.abc import Mapping

from pneumo.data.sources.cells import SPLIT_NAMES
from pneumo.data.sources.label_tables import LabelTable, normalize_column_name
from pneumo.utils.errors import PneumoError, format_list

# Prefixes of the columns that data.subgroups and data.readers name.
SUBGROUP_PREFIX = "subgroup:"
READER_PREFIX = "reader:"
# The prefix of each finding's column in multi-label data.
FINDING_PREFIX = "finding:"

BOX = ("x", "y", "width", "height")
CORNERS = ("x", "y", "xmax", "ymax")
# The normalized column names of each role, in order of precedence.
DEFAULT_NAMES = {
    "path": ("path", "file", "filename", "filepath", "imagepath", "imgpath", "imagefile", "imagename", "image"),
    "label": ("label", "target", "class", "labels", "classname", "diagnosis", "findings", "findinglabels"),
    "patient": ("patient", "patientid", "mrn", "medicalrecordnumber", "subject", "subjectid"),
    "split": ("split", "subset", "set", "partition", "datasplit", "dataset", "fold", "phase", "usage", "group"),
    "site": ("site", "hospital", "institution"),
    "view": ("view", "viewposition", "projection"),
    "sex": ("sex", "gender", "patientsex", "patientgender"),
    "age": ("age", "patientage", "ageyears"),
    "finding": ("finding",),
    "mask": ("mask", "maskpath", "maskfile"),
    "x": ("xmin", "x1", "x"),
    "y": ("ymin", "y1", "y"),
    "xmax": ("xmax", "x2"),
    "ymax": ("ymax", "y2"),
    # Beside `w` and `h`, or beside corners, `width` and `height` are the image's size.
    "width": ("w", "width"),
    "height": ("h", "height"),
}
# The names of the column that data.images joins by, from the most specific key to the least.
KEY_NAMES: tuple[str, ...] = ("sopinstanceuid", "sopuid", "instanceuid", "studyinstanceuid", "studyuid")
KEY_NAMES += ("accessionnumber", "accession", "accessionno", "accessionnr", "accessionid", "accno", "acc")
# The names of the column that says who read the image, in a table with a row for each reader.
READER_NAMES = ("radid", "reader", "readerid", "radiologist", "annotator", "rater")
# Beside masks or boxes, a `class` column names the annotated object, and is blank where there is none.
LABEL_NAMES_WITH_MASKS = ("label", "target")


def find_columns(
    table: LabelTable, configured: Mapping[str, str | None], format_names: Mapping[str, str], with_masks: bool
) -> tuple[dict[str, int], list[str]]:
    """Return the column index of each role, and a message for each choice between several columns.

    Args:
        table: The table to search.
        configured: The value of data.columns. "" disables a role, and None selects its default names.
        format_names: For each role, the name in a public format, which is tried after the default names.
        with_masks: Whether the model is a segmenter.
    """
    columns = {}
    for role, name in configured.items():
        if name:
            index = table.find_column(name)
            if index is None:
                raise make_missing_column_error(table, role, name)
            columns[role] = index

    messages = []
    for role, default_names in DEFAULT_NAMES.items():
        if configured.get(role) is not None:
            continue
        names = list(LABEL_NAMES_WITH_MASKS if role == "label" and with_masks else default_names)
        if role in format_names:
            names.append(format_names[role])
        candidates = [index for index in _find_candidates(table, role, names) if index not in columns.values()]
        if candidates:
            columns[role] = candidates[0]
        if len(candidates) > 1:
            messages.append(_describe_choice(table, role, candidates[0], candidates[1:]))
    return _select_box_format(table, columns, configured), messages


def describe_columns(table: LabelTable, columns: dict[str, int], used_keys: set[str], is_joined: bool) -> str:
    """List the columns of `table` that are used, being in `columns` or `used_keys`, and the others.

    If the table `is_joined` to DICOM files, its path column is described as their key.
    """
    used = []
    for role in DEFAULT_NAMES:
        if role in columns:
            name = table.header[columns[role]]
            title = "DICOM key" if is_joined and role == "path" else role
            used.append(name if name == title else f"{name} as {title}")
    unassigned = [name for index, name in enumerate(table.header) if name and index not in columns.values()]
    used += [name for name in unassigned if normalize_column_name(name) in used_keys]
    ignored = [name for name in unassigned if normalize_column_name(name) not in used_keys]
    message = f"Columns used: {', '.join(used)}."
    return f"{message} Ignored: {format_list(ignored, 20)}." if ignored else message


def make_missing_column_error(table: LabelTable, role: str, name: str = "") -> PneumoError:
    """Return the error for a missing column of `table` for `role`. `name` is the configured name, if any."""
    expected = f"'{name}' for the {role}" if name else f"for the {role}"
    has_keys = role == "path" and not name and not set(KEY_NAMES).isdisjoint(table.keys)
    hint = "Name the directory of its DICOM files with data.images=DIR (outside training, --set images=DIR)"
    if not has_keys:
        hint = f"Name one with data.columns.{role}=NAME (outside training, --set columns.{role}=NAME)"
    return PneumoError(
        f"{table.name} has no column {expected}; its columns are {format_list(filter(None, table.header), 40)}. {hint}"
    )


def _find_candidates(table: LabelTable, role: str, names: list[str]) -> list[int]:
    indices = []
    for name in dict.fromkeys(names):
        indices += [index for index, key in enumerate(table.keys) if key == name]
    if role != "split":
        return indices
    # A column such as "set" or "group" is the split only if it contains a split name.
    return [i for i in indices if table.keys[i] == "split" or table.cells[i].str.lower().isin(SPLIT_NAMES).any()]


def _describe_choice(table: LabelTable, role: str, chosen: int, others: list[int]) -> str:
    for other in others:
        if table.keys[other] == table.keys[chosen] and not table.cells[other].equals(table.cells[chosen]):
            raise PneumoError(f"{table.name}: two columns are named {table.header[chosen]}; rename one")
    alternatives = format_list(table.header[other] for other in others)
    return f"The {role} comes from {table.header[chosen]}, not {alternatives}; data.columns.{role}=NAME overrides this."


def _select_box_format(
    table: LabelTable, columns: dict[str, int], configured: Mapping[str, str | None]
) -> dict[str, int]:
    """Keep the box columns of exactly one format, BOX or CORNERS, or none if the format is incomplete."""
    for size, corner in (("width", "xmax"), ("height", "ymax")):
        if size in columns and table.keys[columns[size]] in DEFAULT_NAMES[corner]:
            raise PneumoError(f"{table.header[columns[size]]} is a corner, not a {size}: remove data.columns.{size}")
    is_size_configured = configured.get("width") or configured.get("height")
    if is_size_configured and (configured.get("xmax") or configured.get("ymax")):
        raise PneumoError("a box has either data.columns.width and height, or xmax and ymax: remove one pair")

    has_corners = "xmax" in columns or "ymax" in columns
    box_roles: tuple[str, ...] = CORNERS if has_corners and not is_size_configured else BOX
    missing = [role for role in box_roles if role not in columns]
    if missing and any(configured.get(role) for role in box_roles):
        raise make_missing_column_error(table, missing[0])
    if missing:
        box_roles = ()
    return {role: index for role, index in columns.items() if role in box_roles or role not in (*BOX, *CORNERS)}
