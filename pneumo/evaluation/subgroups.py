"""Subgroups by site, view, sex, age, cause, finding and `data.subgroups`, and the cohort's characteristics."""

from collections.abc import Iterator

import pandas as pd

from pneumo.data.patients import get_file_names
from pneumo.data.sources.columns import FINDING_PREFIX, SUBGROUP_PREFIX
from pneumo.data.sources.listing import list_findings
from pneumo.data.sources.selection import OTHER
from pneumo.evaluation.schema import Cohort, ShortcutMetrics
from pneumo.metrics.shortcuts import fit_category_probe

AGE_EDGES = [0, 6, 18, 40, 60, 130]
AGE_BANDS = ["0–5", "6–17", "18–39", "40–59", "60+"]
MAX_CATEGORIES = 12
CAUSE, FINDING = "cause", "finding"
# The word in Kermany's file names that identifies each cause.
CAUSE_KEYWORDS = {"bacterial": "bacteria", "viral": "virus"}
COHORT_SPLITS = ("train", "val", "out_of_fold", "test")
ALL_SPLITS = "all"


def get_attributes(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the categorical attributes of `rows`, with "" for an unknown value."""
    age_bands = pd.cut(rows.age, AGE_EDGES, right=False, labels=AGE_BANDS).cat.add_categories("").fillna("")
    attributes = rows[["site", "view", "sex"]].assign(age=age_bands)
    standard = rows.filter([*attributes.columns, FINDING]).assign(age=age_bands)
    for column in rows.columns:
        name = column.removeprefix(SUBGROUP_PREFIX)
        is_standard = name.lower() in standard and (standard[name.lower()] != "").any()
        if column.startswith(SUBGROUP_PREFIX) and not is_standard:
            attributes[name] = rows[column]
    return attributes


def iter_subgroups(rows: pd.DataFrame, include_causes: bool) -> Iterator[tuple[str, str, pd.Series]]:
    """Yield each subgroup's attribute and value, such as "view" and "AP", and its mask over `rows`."""
    for attribute, values in get_attributes(rows).drop(columns="site").items():
        if (values != "").any():
            for value, members in _group_categories(values).items():
                yield str(attribute), value, members
    if include_causes:
        file_names = get_file_names(rows).str.lower()
        for cause, keyword in CAUSE_KEYWORDS.items():
            cases = file_names.str.contains(keyword) & (rows.target > 0)
            if cases.any():
                yield CAUSE, cause, _add_opposite_label(rows, cases)


def iter_findings(rows: pd.DataFrame) -> Iterator[tuple[str, pd.Series, pd.Series]]:
    """Yield each finding that is more specific than the label, its mask, and that mask plus the opposite label."""
    if FINDING not in rows:
        return
    for value, members in _group_categories(rows.finding).items():
        with_opposite_label = _add_opposite_label(rows, members)
        equals_label = (with_opposite_label == rows.site.isin(rows.site[members])).all()
        if value == OTHER or not equals_label:
            yield value, members, with_opposite_label


def measure_shortcuts(rows: pd.DataFrame) -> dict[str, ShortcutMetrics]:
    """Measure how well each attribute alone separates class 0 from the others, on the rows where it is known."""
    labels, groups = (rows.target > 0).to_numpy(int), rows.group.to_numpy()
    shortcuts = {}
    for attribute, values in get_attributes(rows).items():
        known = (values != "").to_numpy()
        probe = fit_category_probe(values.to_numpy(str)[known], labels[known], groups[known])
        if probe is not None:
            metrics = ShortcutMetrics(n=int(known.sum()), auroc=probe.auroc, shortcut=probe.is_shortcut)
            shortcuts[str(attribute)] = metrics
    return shortcuts


def describe_cohort(rows: pd.DataFrame, classes: tuple[str, ...]) -> dict[str, Cohort]:
    """Describe each split of `rows`, and all of them together, by the same categories."""
    categories = {}
    if (rows.label != "").any():
        labels = [*(name for name in classes if (rows.label == name).any()), *sorted(rows.label.unique())]
        categories["label"] = {name or "unknown": rows.label == name for name in labels}
    findings = {name: rows[FINDING_PREFIX + name] for name in list_findings(rows)}
    if len(findings) > 1:
        categories["positive"] = {name: targets == 1 for name, targets in findings.items()}
        categories["not labeled"] = {name: targets.isna() for name, targets in findings.items() if targets.hasnans}
    for attribute, values in get_attributes(rows).assign(**{FINDING: rows.finding}).items():
        if (values != "").any() and (attribute != "site" or values.nunique() > 1):
            categories.setdefault(str(attribute), _group_categories(values))

    splits = {split: rows.split == split for split in COHORT_SPLITS if (rows.split == split).any()}
    cohorts = {}
    for split, in_split in (splits | {ALL_SPLITS: rows.split.isin(list(splits))}).items():
        part = rows[in_split]
        cohorts[split] = Cohort(
            images=len(part),
            patients=part.group[part.patient != ""].nunique(),
            images_without_patient=int((part.patient == "").sum()),
            age_quartiles=part.age.quantile([0.25, 0.5, 0.75]).dropna().tolist(),
            counts={
                attribute: {value: int((members & in_split).sum()) for value, members in masks.items()}
                for attribute, masks in categories.items()
            },
        )
    return cohorts


def _group_categories(values: pd.Series) -> dict[str, pd.Series]:
    """Return a mask for each value. Values beyond the MAX_CATEGORIES most frequent ones form one category."""
    known = values[values != ""].astype(str)
    frequent = known.value_counts().index[:MAX_CATEGORIES]
    masks = {str(value): values == value for value in values[values.isin(frequent)].drop_duplicates().sort_values()}
    if rare_count := known.nunique() - len(frequent):
        masks[f"{rare_count} more"] = (values != "") & ~values.isin(frequent)
    if (values == "").any():
        masks["unknown"] = values.isin(["", "unknown"])
    return masks


def _add_opposite_label(rows: pd.DataFrame, members: pd.Series) -> pd.Series:
    """Add the negatives of the same sites to positive `members`, and the positives to negative ones."""
    is_positive = rows.target > 0
    return members | (~is_positive.isin(is_positive[members]) & rows.site.isin(rows.site[members]))
