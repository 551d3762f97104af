"""Give the listings of multi-label data the same finding columns, from their own columns and from their classes."""

import math
from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from pneumo.config.problem import ProblemType, get_finding_classes
from pneumo.config.schema import SourceConfig
from pneumo.data.sources.classes import find_missing_labels, infer_classes
from pneumo.data.sources.columns import FINDING_PREFIX
from pneumo.data.sources.listing import Listing, list_findings
from pneumo.data.sources.statuses import is_negative_name
from pneumo.data.sources.vocabulary import (
    POSITIVE,
    LabelError,
    get_finding_key,
    get_meaning,
    is_disease,
    is_negation,
    is_pneumonia,
    is_same_finding,
    matches_finding,
    normalize_label,
    suggest_class,
)
from pneumo.utils.errors import PneumoError, format_list

# The finding of labels that name none, such as 0 and 1.
DEFAULT_FINDING = "Pneumonia"


def align_findings(
    listings: dict[str, Listing], configs: list[SourceConfig], requested: str | list[str], known: tuple[str, ...]
) -> list[Listing]:
    """Return the `listings` with a column for each finding, and without the rows that have no known finding.

    Args:
        listings: Each source's listing, by its name.
        configs: The options with which each was read.
        requested: The value of data.findings.
        known: A trained model's findings, which set the spelling. They replace an empty `requested`.
    """
    positive = next((config.positive for config in configs if config.positive), None)
    labels = dict.fromkeys(label for listing in listings.values() for label in listing.table.label.unique() if label)
    if positive and normalize_label(positive) not in map(normalize_label, labels):
        raise PneumoError(f"the positive class '{positive}' is not among the classes, {format_list(labels)}")
    converted = [
        _convert_classes(name, listing, config, known)
        for (name, listing), config in zip(listings.items(), configs, strict=True)
    ]
    column_names = [name for listing in listings.values() for name in list_findings(listing.table)]
    available = [name for listing in converted for name in list_findings(listing.table)]
    if requested == "all":
        names = [*(name for name in known if _find_finding(name, available)), *available]
        findings = list(dict.fromkeys(_find_finding(name, [*known, *column_names, *available]) for name in names))
    elif requested:
        findings = [_find_finding(name, known) or name for name in requested]
        if len(set(map(get_finding_key, findings))) < len(findings):
            raise PneumoError(f"data.findings names one finding twice: {format_list(requested)}")
        if missing := [name for name in requested if not _find_finding(name, available)]:
            raise _make_missing_error(f"data.findings names {format_list(missing)}, which no source has", listings)
    else:
        findings = [name for name in known if _find_finding(name, available)]
    for (name, original), listing in zip(listings.items(), converted, strict=True):
        if not list_findings(listing.table):
            expected = "" if requested == "all" else f" among {format_list(requested or known, 20)}"
            raise _make_missing_error(f"{name} has no finding{expected}", {name: original})
    return [_select_findings(listing, findings) for listing in converted]


def _find_finding(name: str, names: Sequence[str]) -> str:
    """Return the first of `names` that is the same finding as `name`, or ""."""
    return next((other for other in names if is_same_finding(name, other)), "")


def _make_missing_error(problem: str, listings: dict[str, Listing]) -> PneumoError:
    names = dict.fromkeys(name for listing in listings.values() for name in listing.finding_names)
    labels = dict.fromkeys(label for listing in listings.values() for label in listing.table.label.unique() if label)
    contents = [
        f"the {kind} {format_list(items, 30)}" for kind, items in (("findings", names), ("classes", labels)) if items
    ]
    return PneumoError(f"{problem}; the data has {' and '.join(contents) or 'no column of 0 and 1'}")


def _convert_classes(name: str, listing: Listing, config: SourceConfig, known: tuple[str, ...]) -> Listing:
    """Add a column for each finding that the classes of `listing` name, and order the columns as config.findings."""
    table, default = listing.table, known[0] if known else DEFAULT_FINDING
    labels = table.label[~table.label.isin(find_missing_labels(table.label))]
    table_findings = list_findings(table)
    is_label_configured = bool(config.columns.get("label"))
    named = _map_labels_to_findings(labels, config, default)
    findings = _list_class_findings(named, config) if config.findings == "all" else config.findings
    # A class such as NO_EDEMA makes its finding known, even without positives.
    class_findings = [
        finding
        for finding in findings
        if any(
            matches_finding(named.get(label, ""), finding) or is_negation(label, finding) for label in labels.unique()
        )
        or (len(labels) and not named and not table_findings and is_same_finding(finding, default))
    ]
    unmatched = [label for label in named if not any(matches_finding(named[label], other) for other in findings)]
    if unmatched and (class_findings or is_label_configured or ((known or not findings) and not table_findings)):
        raise _make_label_error(name, unmatched, named, findings or [default]).map_to_raw_labels(
            table.label, table.raw_label
        )

    columns = {finding: table[FINDING_PREFIX + finding] for finding in table_findings}
    # As in a binary task, a label column about one finding takes precedence over that finding's column.
    prefers_labels = is_label_configured or len(set(map(get_finding_key, class_findings))) == 1
    for finding in class_findings:
        positives = [label for label in named if matches_finding(named[label], finding)]
        if mapped := [label for label in positives if not is_same_finding(label, finding) and label != "1"]:
            listing = listing.add_warning(f"Counted as {finding}: {format_list(mapped)}.")
        values = labels.isin(positives).astype(float).reindex(table.index)
        finding = _find_finding(finding, table_findings) or finding
        column_values = columns.get(finding, values)
        columns[finding] = values.fillna(column_values) if prefers_labels else column_values.fillna(values)
    order = dict.fromkeys(_find_finding(finding, list(columns)) for finding in [*findings, *table_findings])
    ordered = {FINDING_PREFIX + key: columns[key] for key in order if key and columns[key].notna().any()}
    return replace(
        listing, table=table.drop(columns=[FINDING_PREFIX + key for key in table_findings]).assign(**ordered)
    )


def _map_labels_to_findings(labels: pd.Series, config: SourceConfig, default: str) -> dict[str, str]:
    """Map each of the `labels` that is not negative to the name of its finding."""
    names = sorted(labels.unique())
    requested = [] if config.findings == "all" else config.findings
    positives = [
        name for name in names if config.positive and normalize_label(name) == normalize_label(config.positive)
    ]
    if positives:
        infer_classes(labels, config.positive)  # requires two classes
        is_named = any(matches_finding(positives[0], finding) for finding in requested)
        is_named |= not requested and not positives[0].isdigit() and get_meaning(positives[0]) != POSITIVE
        return dict.fromkeys(positives, positives[0] if is_named else default)
    return {
        name: default if get_meaning(name) == POSITIVE else name
        for name in names
        if not is_negative_name(name) and not any(is_negation(name, other) for other in [*names, *requested])
    }


def _list_class_findings(named: dict[str, str], config: SourceConfig) -> list[str]:
    """Return the findings of data.findings=all. Of several classes, each must be known, or declared in data.labels."""
    names = [name for name in named.values() if len(named) == 1 or is_disease(name) or name in config.labels.values()]
    findings = [name.capitalize() if name.isupper() and len(name) > 3 else name for name in names]
    return [DEFAULT_FINDING, *findings] if any(map(is_pneumonia, names)) else findings


def _make_label_error(name: str, unmatched: list[str], named: dict[str, str], findings: Sequence[str]) -> LabelError:
    classes = get_finding_classes(findings[0])
    fallback = classes[1] if len(named) == 1 else None  # excluding the only positive class would leave no positives
    suggestions = {label: suggest_class(label, classes, ProblemType.BINARY) or fallback for label in unmatched}
    problem = f"the classes {format_list(unmatched)} of {name} are none of the findings {format_list(findings, 20)}"
    return LabelError(problem, suggestions)


def _select_findings(listing: Listing, findings: list[str]) -> Listing:
    """Give `listing` the columns of `findings`. Its boxes remain only if they mark `findings[0]`."""
    table_findings = list_findings(listing.table)
    columns = {
        FINDING_PREFIX + finding: listing.table.get(FINDING_PREFIX + _find_finding(finding, table_findings), math.nan)
        for finding in findings
    }
    table = listing.table.drop(columns=[FINDING_PREFIX + name for name in table_findings]).assign(**columns)
    if "boxes" in table:
        is_positive = table[FINDING_PREFIX + findings[0]][table.boxes.map(bool)] == 1
        if not is_same_finding(table_findings[0], findings[0]) or is_positive.mean() < 0.5:
            table = table.drop(columns="boxes")
            listing = listing.add_warning(
                f"The boxes are not used, as they do not mark the first finding, {findings[0]}."
            )
    is_unknown = table[list(columns)].isna().all(axis=1)
    return replace(listing, table=table).exclude_rows(is_unknown, "with no known finding").normalize_columns()
