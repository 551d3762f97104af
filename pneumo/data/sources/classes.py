"""Infer the classes and the problem type from the labels of all sites. Ambiguous labels are rejected."""

import re
from collections.abc import Collection
from itertools import permutations

import pandas as pd

from pneumo.config.problem import ProblemType
from pneumo.data.sources.cells import NEGATIVE_MARKERS, NO_VALUE, parse_text
from pneumo.data.sources.columns import READER_PREFIX
from pneumo.data.sources.vocabulary import (
    CLASS_BY_DIGIT,
    NEGATIVE,
    NO_PNEUMONIA,
    NORMAL,
    PNEUMONIA,
    POSITIVE,
    UNSURE,
    LabelError,
    get_meaning,
    has_unnegated_word,
    infer_meaning,
    is_negation,
    is_negative,
    is_pneumonia,
    match_class,
    normalize_label,
    suggest_class,
)
from pneumo.utils.errors import PneumoError, format_list

# Beside exactly one other label, these are the negative class. Otherwise they are a missing value.
NEGATIVE_OR_MISSING = {"none", "-"}


def merge_site_classes(
    rows: pd.DataFrame, positive: str | None, declared: Collection[str], model_classes: tuple[str, ...]
) -> tuple[pd.Series, tuple[str, ...], ProblemType, list[str]]:
    """Return each row's class name, the classes, the problem type, and warnings about renamed labels.

    Args:
        rows: The `label`, `site` and `root` of each image.
        positive: The value of data.positive.
        declared: The class names that data.labels declares.
        model_classes: The classes of the trained model that the data is for, or ().
    """
    unique_rows = rows.drop_duplicates()
    renames = _match_site_synonyms(unique_rows)
    if positive is None and len(model_classes) == 2 and set(unique_rows.label) == CLASS_BY_DIGIT.keys():
        renames = dict(zip(CLASS_BY_DIGIT, model_classes, strict=True))
    labels = rows.label.replace(renames)

    if positive is not None:
        positive = {normalize_label(old): new for old, new in renames.items()}.get(normalize_label(positive), positive)
    else:
        keys = set(map(normalize_label, labels.unique()))
        in_model_order = [name for name in model_classes if normalize_label(name) in keys]
        if len(keys) == len(in_model_order) == 2:
            positive = in_model_order[1]

    declared = [*declared, *model_classes]
    labels, classes, problem_type = infer_classes(labels, positive, declared, can_add_classes=not model_classes)
    unique_rows = unique_rows.assign(name=labels)
    if len(classes) > 2:
        _reject_unshared_diseases(unique_rows, declared)
    warnings = [
        f"{row.label} at {row.site} is mapped to {row.name}."
        for row in unique_rows.itertuples()
        if normalize_label(row.label) != normalize_label(row.name)
    ]
    return labels, classes, problem_type, warnings if unique_rows.site.nunique() > 1 else []


def infer_classes(
    labels: pd.Series, positive: str | None, declared: Collection[str] = (), can_add_classes: bool = True
) -> tuple[pd.Series, tuple[str, ...], ProblemType]:
    """Return the labels with one spelling per class, the classes, and the problem type.

    Args:
        labels: One for each image.
        positive: The value of data.positive.
        declared: Names that data.labels or a trained model declares as classes.
        can_add_classes: Whether an error suggests making an unknown label a class, rather than excluding it.
    """
    if missing := find_missing_labels(labels):
        raise LabelError(f"the label '{missing[0]}' is not a class", dict.fromkeys(missing))
    labels = _normalize_spelling(labels)
    names = sorted(labels.unique(), key=str.casefold)
    if len(names) < 2:
        raise PneumoError(f"at least two classes are required, but the data has only {format_list(names)}")
    if len(names) > 2 or positive is None:
        _reject_ambiguous_labels(names, set(map(normalize_label, declared)), can_add_classes)

    if len(names) == 2:
        classes = _sort_binary_classes(names, positive)
        if classes == ("0", "1"):
            return labels.map(CLASS_BY_DIGIT), tuple(CLASS_BY_DIGIT.values()), ProblemType.BINARY
        return labels, classes, ProblemType.BINARY
    if positive is not None:
        raise PneumoError(
            f"data.positive requires two classes, but the data has {len(names)}: {format_list(names)}; "
            "data.labels.OLD=NEW merges some"
        )
    if sum(map(is_negative, names)) != 1:
        return labels, tuple(names), ProblemType.MULTICLASS
    return labels, tuple(sorted(names, key=is_negative, reverse=True)), ProblemType.MULTICLASS_WITH_NEGATIVE


def find_missing_labels(labels: pd.Series) -> list[str]:
    """Return the distinct `labels` that denote a missing value, such as "" and NA."""
    names = labels.unique()
    markers = NO_VALUE - NEGATIVE_OR_MISSING
    if len(set(map(normalize_label, names)) - markers) != 2:
        markers = NO_VALUE
    return [name for name in names if normalize_label(name) in markers or name.casefold() in markers]


def _get_synonym_key(name: str, meaning: str | None) -> str:
    """Return a key that is equal for synonyms, such as NORMAL and "No Finding". An unknown name has no synonyms."""
    return NEGATIVE if meaning in (NORMAL, NO_PNEUMONIA) else meaning or normalize_label(name)


def _choose_class_name(synonyms: list[str]) -> str:
    """Return the most specific of `synonyms`. NO_PNEUMONIA precedes NORMAL, since such images may be abnormal."""

    def rank_name(name: str) -> tuple[bool, ...]:
        meaning = get_meaning(name)
        is_code = meaning is not None and name.isdigit()
        return meaning != NO_PNEUMONIA, meaning is None, is_code, meaning in (NEGATIVE, POSITIVE)

    return min(synonyms, key=rank_name)


def _make_class_name(label: str) -> str:
    """Return a class name for `label` that has a letter, and no character that Hydra or a shell would interpret."""
    name = re.sub(r"""[=,'"\\${}\s]+""", " ", label).strip()
    return name if re.search(r"[^\W\d_]", name) else f"CLASS_{name}"


def _normalize_spelling(labels: pd.Series) -> pd.Series:
    """Replace each label with its most frequent spelling."""
    counts = labels.value_counts().sort_index().sort_values(ascending=False, kind="stable")
    spellings = {normalize_label(name): name for name in reversed(counts.index)}
    return labels.map({name: spellings[normalize_label(name)] for name in counts.index})


def _match_site_synonyms(unique_rows: pd.DataFrame) -> dict[str, str]:
    """Map one site's "healthy" to another's NORMAL. Synonyms within one site may be distinct, and are not merged."""
    keys = unique_rows.label.map(lambda name: _get_synonym_key(name, get_meaning(name)))
    if set(keys) <= {NEGATIVE, POSITIVE, PNEUMONIA}:
        keys = keys.replace(POSITIVE, PNEUMONIA)  # the only disease that "1" or "yes" can refer to
    else:
        keys = keys.mask(unique_rows.label.str.isdigit(), unique_rows.label)
    renames: dict[str, str] = {}
    for _, synonyms in unique_rows.groupby(keys):
        if synonyms.label.map(normalize_label).groupby(synonyms.site).nunique().max() == 1:
            best = _choose_class_name(synonyms.label.tolist())
            renames |= {name: best for name in synonyms.label if normalize_label(name) != normalize_label(best)}
    return renames


def _reject_unshared_diseases(unique_rows: pd.DataFrame, declared: Collection[str]) -> None:
    """Reject a disease that only some roots have, since the user may mean one positive class or several."""
    diseases = unique_rows[~unique_rows.name.map(is_negative)]
    is_shared = diseases.groupby("name").root.transform("nunique") == diseases.root.nunique()
    is_declared = diseases.name.map(normalize_label).isin(list(map(normalize_label, declared)))
    is_generic_pneumonia = diseases.name.map(get_meaning) == PNEUMONIA
    unshared = diseases[~(is_shared | is_declared | is_generic_pneumonia)]
    if unshared.empty:
        return
    suggestions = {
        label: PNEUMONIA if is_pneumonia(label) and is_generic_pneumonia.any() else _make_class_name(label)
        for label in unshared.label
    }
    locations = format_list(dict.fromkeys(f"{row.label} at {row.root}" for row in unshared.itertuples()))
    raise LabelError(f"the roots have different diseases, and only some have {locations}", suggestions)


def _reject_ambiguous_labels(names: list[str], declared: set[str], can_add_classes: bool) -> None:
    """Two classes may have any names that differ in meaning. Of three or more, each must be known or declared."""
    if not any(name.isdigit() or infer_meaning(name) for name in names):
        return  # an entirely custom scheme, such as mild, moderate and severe
    # Among three or more classes, a numeric code has no synonyms: 0 need not be the negative class.
    codes = [name for name in names if name.isdigit() and len(names) > 2]
    groups: dict[str, list[str]] = {}
    for name in sorted(names, key=lambda name: normalize_label(name) != "normal"):
        if normalize_label(name) not in declared or get_meaning(name) is not None:
            key = name if name in codes else _get_synonym_key(name, infer_meaning(name))
            groups.setdefault(key, []).append(name)

    problems = []
    suggestions: dict[str, str | None] = {}
    for synonyms in groups.values():
        if set(map(normalize_label, synonyms)) <= declared:
            continue
        best = _choose_class_name(synonyms)
        for name in synonyms:
            if get_meaning(name) == UNSURE:
                problems.append(f"'{name}' names no finding")
                suggestions[name] = None
            elif name != best:
                problems.append(f"'{name}' may be a synonym of '{best}'")
                suggestions[name] = _make_class_name(best)
            elif name in codes:
                problems.append(f"'{name}' is a numeric code")
                suggestions[name] = _make_class_name(name)
            elif len(names) > 2 and get_meaning(name) in (None, POSITIVE):
                problems.append(f"'{name}' is not a known class")
                suggestions[name] = _suggest_name(name, can_add_classes)
    if suggestions:
        hint = ". If a code means normal, name its class NORMAL" if set(codes) & set(suggestions) else ""
        raise LabelError(f"the labels are ambiguous: {format_list(problems, 5)}{hint}", suggestions)


def _suggest_name(name: str, can_add_classes: bool) -> str | None:
    meaning = infer_meaning(name)
    if meaning in (None, NEGATIVE, POSITIVE):
        return _make_class_name(name) if can_add_classes else None
    return None if meaning == UNSURE else meaning


def _sort_binary_classes(names: list[str], positive: str | None) -> tuple[str, str]:
    """Return the two `names` as (negative, positive)."""
    orders = list(permutations(names, 2))
    if positive is not None:
        for order in orders:
            if normalize_label(order[1]) == normalize_label(positive):
                return order
        raise PneumoError(f"the positive class '{positive}' is not among the classes, {' and '.join(names)}")

    by_negative = [(first, second) for first, second in orders if is_negative(first) or is_negation(first, second)]
    by_pneumonia = [(first, second) for first, second in orders if has_unnegated_word(second, "pneumonia")]
    if len(by_negative) == 1:
        return by_negative[0]
    if len(by_pneumonia) == 1 and not is_pneumonia(by_pneumonia[0][0]):
        return by_pneumonia[0]
    raise PneumoError(
        f"cannot infer which of {' and '.join(names)} is the positive class: "
        "set data.positive=NAME to train, or --positive NAME for another command"
    )


def map_reader_labels(table: pd.DataFrame, classes: tuple[str, ...], problem_type: ProblemType) -> pd.DataFrame:
    """Return `table` with each `reader:` column mapped to `classes`, and "" where the reader did not read the image.

    If `problem_type` has several diseases and a reader does not distinguish them, their label is "not NORMAL".
    """
    table = table.copy()
    for column in table.columns:
        if column.startswith(READER_PREFIX):
            for _, cells in table[column].groupby(table.source):  # each source has its own notation
                matches = _match_reader(
                    cells.unique().tolist(), column.removeprefix(READER_PREFIX), classes, problem_type
                )
                table.loc[cells.index, column] = [matches.get(cell, "") for cell in cells]
    return table


def _match_reader(
    cells: list[str], reader: str, classes: tuple[str, ...], problem_type: ProblemType
) -> dict[str, str | None]:
    """Map each of a reader's distinct `cells` to its class. Those that mean "not read" are omitted."""
    class_keys = set(map(normalize_label, classes))
    labels = [cell for cell in cells if parse_text(cell) or normalize_label(cell) in class_keys]
    matches = {label: match_class(label, classes, problem_type) for label in labels}
    if len(classes) > 2:  # a numeric code is ambiguous among three or more classes
        matches |= {label: None for label in labels if label.isdigit() and label not in classes}
    suggestions = {
        label: suggest_class(label, classes, problem_type) for label, name in matches.items() if name is None
    }
    if suggestions:
        problem = f"the labels {format_list(suggestions)} of reader {reader} are none of {format_list(classes)}"
        raise LabelError(problem, suggestions)
    # As in a label column, "-" and "None" are negative unless another value already is.
    if problem_type.has_negative_class and classes[0] not in matches.values():
        matches |= {cell: classes[0] for cell in cells if cell.lower() in NEGATIVE_MARKERS}
    return matches
