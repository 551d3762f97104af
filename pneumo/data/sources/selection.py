"""Apply the options that relabel or exclude rows, and reject options that have no effect."""

import math
from dataclasses import replace

import pandas as pd

from pneumo.config.schema import SourceConfig
from pneumo.data.sources.columns import FINDING_PREFIX, READER_PREFIX, SUBGROUP_PREFIX
from pneumo.data.sources.listing import Listing, format_image_count, list_findings
from pneumo.data.sources.statuses import OTHER, UNCERTAIN
from pneumo.data.sources.vocabulary import NO_PNEUMONIA, NORMAL, PNEUMONIA, LabelMap, is_negative, normalize_label
from pneumo.data.views import CT, LATERAL
from pneumo.utils.errors import PneumoError, format_list

CLASS_BY_CAUSE = {"bacteria": "BACTERIAL", "virus": "VIRAL"}


def select_rows(
    listing: Listing, config: SourceConfig, source_name: str, classes: tuple[str, str] = (NORMAL, PNEUMONIA)
) -> Listing:
    """Apply data.labels, data.laterals, data.uncertain, data.other_findings and data.label, in that order.

    Args:
        listing: Its table may have `cell`: the label as a public format writes it, which data.labels may also name.
        config: The options.
        source_name: For the error if no row remains.
        classes: The negative and the positive class, as which an uncertain row may be counted.
    """
    listing = _rename_labels(listing, config.labels)
    is_dropped = listing.table.label.isna()
    dropped_labels = format_list(f"'{name}'" for name in listing.table.raw_label[is_dropped].unique())
    listing = listing.exclude_rows(is_dropped, f"labeled {dropped_labels} (data.labels)")
    if "view" in listing.table:
        listing = listing.exclude_rows(listing.table["view"] == CT, "from CT")
        if config.laterals == "drop":
            reason = "in lateral view (data.laterals=keep keeps them)"
            listing = listing.exclude_rows(listing.table["view"] == LATERAL, reason)
    listing = _resolve_uncertain_labels(listing, config.uncertain, *classes)
    if "finding" in listing.table:
        listing = _resolve_other_findings(listing, config.other_findings, classes[0])
    if config.label == "cause":
        listing = listing.assign(label=_infer_causes(listing.table))
    if listing.table.empty:
        raise PneumoError(f"no image of {source_name} remains. {' '.join(listing.warnings)}")
    return listing


def reject_unused_options(
    config: SourceConfig, listings: list[Listing], with_masks: bool, prefix: str = "data."
) -> None:
    """Raise a PneumoError for an option of `config` that affects none of the `listings`.

    Args:
        config: The options.
        listings: The sources that were read with them.
        with_masks: Whether the model is a segmenter.
        prefix: The config section, for error messages.
    """
    labels = dict.fromkeys(label for listing in listings for label in listing.labels)
    keys = set(map(normalize_label, labels))
    for label in config.labels:
        if normalize_label(label) not in keys:
            available = format_list(filter(None, labels)) or "none"
            raise PneumoError(f"{prefix}labels.{label} matches no label; the labels are {available}")

    def make_error(option: str, reason: str) -> PneumoError:
        return PneumoError(f"{prefix}{option} would have no effect, because {reason}: remove it")

    if not any(listing.is_label_table for listing in listings):
        option = next((f"columns.{role}" for role, name in config.columns.items() if name is not None), None)
        if option := option or config.find_changed_key("images", "subgroups", "readers", "uncertain", "other_findings"):
            raise make_error(option, "it applies to a label table, and the data is a directory")

    columns = {name for listing in listings for name in listing.table.columns}
    for option, column_prefix, names in (
        ("subgroups", SUBGROUP_PREFIX, config.subgroups),
        ("readers", READER_PREFIX, config.readers),
    ):
        if missing := [name for name in names if column_prefix + name not in columns]:
            raise PneumoError(f"{prefix}{option} names {format_list(missing)}, but no label table has such a column")

    if config.images and "key" not in columns:
        raise make_error("images", "no label table has a column of accession numbers or DICOM UIDs")
    if config.columns.get("mask") and not with_masks:
        raise make_error("columns.mask", "only a U-Net reads masks")
    if config.readers and with_masks:
        raise make_error("readers", "only a classifier is compared with readers")
    if config.findings and with_masks:
        raise make_error("findings", "only a classifier has several findings")
    if config.positive and not any(keys):
        raise make_error("positive", "the data has no labels")
    # columns.finding="" disables the column explicitly, so that combination is valid.
    has_findings = any(listing.has_findings for listing in listings)
    if config.other_findings == "drop" and not has_findings and config.columns.get("finding") != "":
        raise make_error("other_findings", f"no label table identifies the images with the finding '{OTHER}'")


def _rename_labels(listing: Listing, label_map: LabelMap) -> Listing:
    """Apply all of data.labels at once, so that two labels can be swapped. An excluded label becomes NaN."""
    new_names = {normalize_label(old): new for old, new in label_map.items()}

    def map_labels(labels: pd.Series) -> pd.Series:
        keys = labels.map(normalize_label)
        return labels.mask(keys.isin(new_names), keys.map(new_names))

    table = listing.table
    raw_labels = table.label
    if "cell" in table:
        raw_labels = raw_labels.mask(table.cell.map(normalize_label).isin(new_names), table.cell)
    readers = {
        column: map_labels(table[column]).fillna("") for column in table.columns if column.startswith(READER_PREFIX)
    }
    return listing.assign(label=map_labels(raw_labels), raw_label=raw_labels, **readers)


def _resolve_uncertain_labels(listing: Listing, policy: str, negative: str, positive: str) -> Listing:
    if set(listing.table.label) - {""} == {"0", "1", "-1"}:
        listing = listing.assign(label=listing.table.label.replace({"0": negative, "1": positive, "-1": UNCERTAIN}))
    table = listing.table
    findings = table[[FINDING_PREFIX + name for name in list_findings(table)]]
    is_uncertain = (table.label == UNCERTAIN) | (findings == -1).any(axis=1)
    reason = "with an uncertain label (data.uncertain=drop, positive or negative)"
    if policy == "drop" and findings.empty:
        return listing.exclude_rows(is_uncertain, reason)
    if not is_uncertain.any():  # not an error: CheXpert's valid.csv is read with the options of its train.csv
        detail = "No label of this table is uncertain, so data.uncertain does not affect it."
        return listing if policy == "drop" else replace(listing, details=[*listing.details, detail])
    label, value = {"positive": (positive, 1), "negative": (negative, 0), "drop": ("", math.nan)}[policy]
    outcome = label if findings.empty else f"{policy if label else 'unknown'} for that finding"
    listing = listing.add_warning(f"Counted as {outcome}: {format_image_count(table[is_uncertain])} {reason}.")
    return listing.assign(label=table.label.replace(UNCERTAIN, label), **findings.replace(-1, value))


def _resolve_other_findings(listing: Listing, policy: str, negative: str) -> Listing:
    table = listing.table
    negative_labels = [name for name in table.label.unique() if is_negative(name) or name == negative]
    is_negative_row = table.label.isin(negative_labels)
    if findings := list_findings(table):
        is_negative_row |= (table.label == "") & (table[FINDING_PREFIX + findings[0]] == 0)
    is_other = (table.finding == OTHER) & is_negative_row
    if "cell" in table:  # NIH's box list has a row for each finding of an image, and the positive row takes precedence
        is_kept = ~(is_other & table.path.isin(table.path[~is_negative_row]))
        table, is_other = table[is_kept], is_other[is_kept]
    listing = replace(listing, table=table)
    if policy == "drop" or not is_other.any():
        return listing.exclude_rows(is_other, "with other findings (data.other_findings=drop)")
    label = NO_PNEUMONIA if negative == NORMAL else negative
    reason = "with other findings (data.other_findings=drop excludes them)"
    listing = listing.add_warning(f"Counted as {label}: {format_image_count(table[is_other])} {reason}.")
    return listing.assign(label=table.label.mask(table.label.isin(negative_labels), label))


def _infer_causes(table: pd.DataFrame) -> pd.Series:
    """Return the labels, with each positive replaced by the cause in its Kermany file name."""
    pattern = r"(?:^|/)(?:person\d+_)?(bacteria|virus)[-_]\d[^/]*$"
    causes = table.path.str.lower().str.extract(pattern)[0].map(CLASS_BY_CAUSE)
    is_negative_row = table.label.isin([name for name in table.label.unique() if is_negative(name)])
    unmatched = table.path[~is_negative_row & causes.isna()]
    if len(unmatched):
        raise PneumoError(
            "data.label=cause requires file names such as person1_bacteria_1.jpeg or VIRUS-1-0001.jpeg, "
            f"got {format_list(unmatched, 3)}"
        )
    return table.label.replace("0", NORMAL).where(is_negative_row, causes)
