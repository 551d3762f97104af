"""The checks of an audit: broken files, duplicates, conflicting labels, leaks and shortcuts."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from pneumo.data.patients import find_components, find_patient_pairs
from pneumo.data.samplers import subsample_stratified
from pneumo.data.samples import Samples, select_finding_rows, select_labeled_rows
from pneumo.evaluation.schema import ShortcutMetrics
from pneumo.evaluation.subgroups import measure_shortcuts
from pneumo.inference.inputs import map_images
from pneumo.metrics.shortcuts import fit_feature_probe
from pneumo.reporting.sections.audit import ALL_IMAGES, FEATURES, SPLIT_ORDER, UNSPLIT, AuditResult, FeatureProbes
from pneumo.transforms.augmentation import resize

MAX_IMAGES_PER_CLASS = 1500
THUMBNAIL_SIZE, BORDER_WIDTH = 32, 4


class Issue(NamedTuple):
    kind: str  # a key of ISSUE_KINDS
    row: int  # of the sample table
    other_row: int | None = None
    detail: str = ""
    person: int | None = None  # equal for all issues of one patient


def audit_samples(samples: Samples) -> AuditResult:
    """Run all checks on `samples`."""
    table = samples.table
    # Rows without a split are trained on, unless their whole site has none.
    site_has_splits = table.site.isin(table.site[table.split != ""])
    table = table.assign(split=table.split.replace("", "train").where(site_has_splits, UNSPLIT))
    valid_rows = table[(table.error == "") & samples.duplicates.signatures[table.index].any(1)]
    is_multisite = len(samples.sites) > 1

    labeled_rows = select_labeled_rows(valid_rows)
    feature_probes, skipped_subsets, scopes = {}, [], {ALL_IMAGES: labeled_rows}
    for site, site_rows in labeled_rows.groupby("site"):
        if is_multisite:
            scopes[str(site)] = site_rows
        for split in SPLIT_ORDER:
            rows = site_rows[site_rows.split == split]
            subset = f"{site}/{split}" if is_multisite else split
            if probes := _fit_feature_probes(samples.uncropped_pixels, rows):
                feature_probes[subset] = probes
            elif len(rows):
                skipped_subsets.append(subset)
    scopes |= {f"{finding} labels": select_finding_rows(valid_rows, finding) for finding in samples.findings[1:]}
    attribute_probes = {scope: metrics for scope, rows in scopes.items() if (metrics := _measure_attributes(rows))}
    issues = _find_issues(table, valid_rows, samples)
    return AuditResult(samples, table, valid_rows, issues, feature_probes, skipped_subsets, attribute_probes)


def _find_issues(table: pd.DataFrame, valid_rows: pd.DataFrame, samples: Samples) -> pd.DataFrame:
    """Return the fields of each `Issue`, with `path`, `other_path`, `site` and `other_site`."""
    is_readable = table.error == ""
    issues = [Issue("unreadable", row, detail=error) for row, error in table.error[~is_readable].items()]
    issues += [Issue("blank", row) for row in table.index[is_readable & ~table.index.isin(valid_rows.index)]]
    for kind, pairs in (("exact_copy", samples.duplicates.exact), ("near_copy", samples.duplicates.near)):
        issues += [Issue(kind, *pair) for pair in pairs if all(row in valid_rows.index for row in pair)]

    frame = pd.DataFrame(
        issues + _find_conflicts(valid_rows, samples.findings) + _find_leaks(valid_rows), columns=Issue._fields
    )
    for column in ("path", "site"):
        frame[column] = frame.row.map(table[column]).fillna("")
        frame[f"other_{column}"] = frame.other_row.map(table[column]).fillna("")
    return frame


def _find_conflicts(table: pd.DataFrame, findings: tuple[str, ...]) -> list[Issue]:
    """Return the duplicates in `table` that differ in their label, or in one of `findings` that both know."""
    details: dict[tuple[int, int], list[str]] = {}
    for rows in [select_finding_rows(table, finding) for finding in findings] or [table]:
        for row, other in _iter_differing_pairs(rows, "duplicate_group", "label"):
            details.setdefault((row, other), []).append(f"{rows.label[row]} and {rows.label[other]}")
    return [Issue("conflicting_labels", *pair, "; ".join(labels)) for pair, labels in details.items()]


def _find_leaks(table: pd.DataFrame) -> list[Issue]:
    """Return the leaks in `table`. Every file of a leak is in some issue."""
    patient_pairs = find_patient_pairs(table, table.patient_ids != "per_site")
    table = table.assign(person=find_components(patient_pairs, table.index))
    with_split = table[table.split != UNSPLIT]
    issues = []
    for kind, rows, column in (("copy_across_splits", with_split, "split"), ("copy_across_sites", table, "site")):
        for row, other in _iter_differing_pairs(rows, "duplicate_group", column):
            issues.append(Issue(kind, row, other, f"{rows[column][row]} and {rows[column][other]}"))
    for kind, rows, column in (("patient_across_splits", with_split, "split"), ("patient_across_sites", table, "site")):
        for row, other in _iter_differing_pairs(rows, "person", column):
            detail = f"{rows.patient[row]}: {rows[column][row]} and {rows[column][other]}"
            issues.append(Issue(kind, row, other, detail, rows.person[row]))

    # Indirect leaks, such as the other images of a training patient who has a duplicate in the test set.
    listed = {row for issue in issues if issue.kind.endswith("across_splits") for row in (issue.row, issue.other_row)}
    for split, earlier_splits in (("test", ["train", "val"]), ("val", ["train"])):
        later = table[table.split == split].drop_duplicates("group")
        row_by_group = dict(zip(later.group, later.index, strict=True))
        for row in table.index[table.split.isin(earlier_splits) & table.group.isin(later.group)]:
            if row not in listed:
                listed.add(row)
                detail = f"{table.split[row]} and {split}"
                issues.append(Issue("linked_across_splits", row, row_by_group[table.group[row]], detail))
    return issues


def _iter_differing_pairs(table: pd.DataFrame, key: str, column: str) -> Iterator[tuple[int, int]]:
    """Yield pairs of rows that have equal `key` and differ in `column`, which cover all rows with such a `key`."""
    mixed = table[table.groupby(key)[column].transform("nunique") > 1]
    for _, values in mixed.groupby(key)[column]:
        equals_first = values == values.iloc[0]
        equal_rows, other_rows = values.index[equals_first], values.index[~equals_first]
        for other in other_rows:
            yield equal_rows[0], other
        for row in equal_rows[1:]:
            yield row, other_rows[0]


def _fit_feature_probes(pixels: np.ndarray, rows: pd.DataFrame) -> FeatureProbes | None:
    """Measure how well each of the `FEATURES` predicts the label. Return None if there are too few patients."""
    if rows.target.nunique() < 2:
        return None
    rows = subsample_stratified(rows, MAX_IMAGES_PER_CLASS * rows.target.nunique())
    thumbnails = map_images(lambda images: resize(images, THUMBNAIL_SIZE).numpy(), pixels, rows.index.to_numpy())[:, 0]
    is_border = np.ones((THUMBNAIL_SIZE, THUMBNAIL_SIZE), bool)
    is_border[BORDER_WIDTH:-BORDER_WIDTH, BORDER_WIDTH:-BORDER_WIDTH] = False
    aspect_ratios, brightness = (rows.width / rows.height).to_numpy(), thumbnails.mean((1, 2))
    inputs = [
        np.log(rows[["bytes"]].to_numpy(float)),
        np.log(np.stack([rows.width, rows.height, aspect_ratios], 1)),
        np.stack([brightness, thumbnails.std((1, 2))], 1),
        thumbnails[:, is_border],
    ]
    probes = {}
    for feature, values in zip(FEATURES, inputs, strict=True):
        candidates = [
            probe
            for targets in _list_one_vs_rest_targets(rows)
            if (probe := fit_feature_probe(values, targets, rows.group.to_numpy()))
        ]
        if not candidates:
            return None
        probes[feature] = max(candidates, key=lambda probe: (probe.is_shortcut, probe.auroc))

    labels = rows.label.to_numpy()
    plotted = [rows.bytes.to_numpy() / 1000, aspect_ratios, brightness, probes["border"].scores]
    mean_images = {name: thumbnails[labels == name].mean(0) for name in rows.label.unique()}
    return FeatureProbes(labels, probes, dict(zip(FEATURES, plotted, strict=True)), mean_images)


def _measure_attributes(rows: pd.DataFrame) -> dict[str, ShortcutMetrics]:
    """Measure how well site, view, sex and age predict the label, as far as they are known and vary."""
    best: dict[str, ShortcutMetrics] = {}
    for targets in _list_one_vs_rest_targets(rows):
        for attribute, metrics in measure_shortcuts(rows.assign(target=targets)).items():
            best[attribute] = max(metrics, best.get(attribute, metrics), key=lambda each: (each.shortcut, each.auroc))
    return best


def _list_one_vs_rest_targets(rows: pd.DataFrame) -> list[np.ndarray]:
    """Return binary targets for each class against the rest. Two classes need only one such array."""
    classes = sorted(rows.target.unique())
    if len(classes) <= 2:
        classes = classes[:1]
    return [(rows.target != index).to_numpy(int) for index in classes]
