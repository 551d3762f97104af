"""Split a sample table into training, validation and test sets, or folds, without leakage between them."""

import pandas as pd

from pneumo.config.schema import DataConfig
from pneumo.data.patients import get_file_names, make_ambiguous_ids_error
from pneumo.data.sources.columns import FINDING_PREFIX
from pneumo.data.sources.listing import format_count, list_findings
from pneumo.utils.errors import PneumoError, format_list
from pneumo.utils.files import compute_fingerprint

SPLITS = ("train", "val", "test")
# The split name of a prediction by the model whose fold held the image out.
OUT_OF_FOLD = "out_of_fold"
LEAKAGE_PREFIX = "Patients leak with data.split=random_images"  # a report shows such a warning as an alert
# The fold of a row that no fold tests: it is in the predefined test set, or is only trained on.
NO_FOLD = -1
# A smaller val/ directory, such as Kaggle's with 16 images, is pooled with train/.
MIN_VALIDATION_DIRECTORY_SIZE = 30


def has_sufficient_validation(table: pd.DataFrame) -> bool:
    """Return whether the val/ directory in one source's `table` suffices to choose a model and a threshold."""
    labels = table.label[table.split == "val"]
    return len(labels) >= MIN_VALIDATION_DIRECTORY_SIZE and set(labels) >= set(table.label[table.split == "train"])


def split_table(table: pd.DataFrame, data: DataConfig) -> pd.DataFrame:
    """Keep the predefined splits of `table`, and sample the missing ones as `data` configures.

    Returns:
        Every row with its `split`. An excluded row has an empty `split` and a `reason`. A row that `data.train_share`
        drops has neither.
    """
    has_predefined_split = table.split != ""
    table = _apply_source_splits(table, data)

    # A site needs no sampled test or validation rows if it has some, or if its label table has them at another site.
    is_test = table.split == "test"
    has_test = _is_any_in_group(is_test, table.site) | (has_predefined_split & _is_any_in_group(is_test, table.source))
    is_val = (table.split == "val") & table.keeps_validation
    at_validation_site = is_val & ~_is_any_in_group(table.split == "train", table.site)
    has_val = _is_any_in_group(is_val, table.site) | (
        has_predefined_split & _is_any_in_group(at_validation_site, table.source)
    )
    if has_val.any() and data.fold:
        raise PneumoError("data.fold cannot move a predefined validation set: move its images to train")
    if has_val.all() and data.find_changed_key("val_share"):
        raise PneumoError("data.val_share would have no effect, as the data has a validation set: remove it")
    table.loc[~has_val & (table.split == "val"), "split"] = "train"

    table = exclude_leaks(table)
    if data.test_site is None:
        test_rows = _select_quantile_range(table[~has_test], 0, data.test_share, [data.split_seed, "test"])
        table.loc[test_rows, "split"] = "test"
        table = exclude_leaks(table)
    start, stop = data.fold * data.val_share, (data.fold + 1) * data.val_share
    table.loc[_select_quantile_range(table[~has_val], start, stop, [data.split_seed, "val"]), "split"] = "val"
    return _exclude_other_test_sets(subsample_training_set(exclude_leaks(table), data), data)


def split_random_images(table: pd.DataFrame, data: DataConfig) -> pd.DataFrame:
    """Pool all rows of `table`, and sample `data.val_share` for validation, ignoring patients and duplicates."""
    images = table.assign(split="train", group=table.index)
    start, stop = data.fold * data.val_share, (data.fold + 1) * data.val_share
    images.loc[_select_quantile_range(images, start, stop, [data.split_seed, "val"]), "split"] = "val"
    return table.assign(split=subsample_training_set(images, data).split)


def describe_leakage(table: pd.DataFrame, data: DataConfig) -> list[str]:
    """Return a warning with the leaks between the splits of `table`, if `data.split` permits them."""
    if data.split != "random_images":
        return []
    val = table[table.split == "val"]
    leaked = val[val.group.isin(table.group[table.split == "train"])]
    return [
        f"{LEAKAGE_PREFIX}: {leaked.group[leaked.patient != ''].nunique()} known patients "
        f"are in both training and validation, and {len(leaked)} of the {len(val)} validation images have their "
        "patient or a duplicate in training. There is no test set, so all metrics are optimistic."
    ]


def _apply_source_splits(table: pd.DataFrame, data: DataConfig) -> pd.DataFrame:
    """Assign the rows of `table` without a split to training, and all rows of `data.test_site` to test."""
    table = table.assign(split=table.split.replace("", "train"))
    if data.test_site is not None:
        sites = sorted(table.site.unique())
        if data.test_site not in sites or len(sites) < 2:
            raise PneumoError(
                f"data.test_site={data.test_site} must be one of several sites; the data has {format_list(sites)}"
            )
        table.loc[table.site == data.test_site, "split"] = "test"
    return table


def _exclude_other_test_sets(table: pd.DataFrame, data: DataConfig) -> pd.DataFrame:
    """Exclude the test rows of `table` that are not at `data.test_site`, if that is set."""
    if data.test_site is None:
        return table
    at_training_site = (table.split == "test") & (table.site != data.test_site)
    return exclude_rows(table, at_training_site, "it is in the test set of a training site")


def assign_folds(rows: pd.DataFrame, folds: int, seed: int) -> pd.Series:
    """Assign each of `rows` a fold below `folds`, using `seed`: by group, and stratified by site and class."""
    assignment = (compute_group_quantiles(rows, [seed, "fold"]) * folds).round(9).astype(int)
    # A group with many images can span a fold's whole quantile range, and leave that fold without its class.
    group_targets = rows.groupby("group").target.transform("max")
    for target in sorted(rows.target.unique(), reverse=True):
        for empty_fold in sorted(set(range(folds)) - set(assignment[rows.target == target])):
            candidates = rows.assign(fold=assignment)[(rows.target == target) & (group_targets == target)]
            candidates = candidates[candidates.groupby("fold").group.transform("nunique") > 1]
            if not candidates.empty:
                largest_fold = candidates[candidates.fold == candidates.groupby("fold").size().idxmax()]
                assignment[rows.group == largest_fold.groupby("group").size().idxmin()] = empty_fold
    return assignment


def _list_target_columns(table: pd.DataFrame) -> list[str]:
    """Return the columns of `table` in which duplicates must agree. An unknown finding is NaN, and agrees with both."""
    return [FINDING_PREFIX + name for name in list_findings(table)] or ["target"]


def exclude_leaks(table: pd.DataFrame) -> pd.DataFrame:
    """Exclude from `table` duplicates with conflicting labels, and rows whose group is in a higher-priority split.

    Test has priority over validation, and validation over training. Test rows are never excluded.
    """
    conflicting = (table.groupby("duplicate_group")[_list_target_columns(table)].transform("nunique") > 1).any(axis=1)
    table = exclude_rows(table, conflicting & (table.split != "test"), "a duplicate has a conflicting label")
    for split, lower_priority in (("test", ["train", "val"]), ("val", ["train"])):
        in_split = table.split == split
        linked = table.split.isin(lower_priority) & _is_any_in_group(in_split, table.group)
        is_ambiguous = linked & ~_is_any_in_group(in_split, table.certain_group)
        if is_ambiguous.any():
            raise make_ambiguous_ids_error(table[is_ambiguous], f"in the {split} set at another site")
        table = exclude_rows(table, linked, f"its patient or a duplicate is in the {split} set")
    return table


def subsample_training_set(table: pd.DataFrame, data: DataConfig) -> pd.DataFrame:
    """Keep the fraction `data.train_share` of the training rows of `table`, and clear the split of the others."""
    if data.train_share == 1:
        return table
    unused = _select_quantile_range(table, data.train_share, 1, [data.split_seed, ""])
    return table.assign(split=table.split.mask(table.index.isin(unused), ""))


def exclude_rows(table: pd.DataFrame, is_excluded: pd.Series, reason: str) -> pd.DataFrame:
    """Clear the split in `table` where `is_excluded`, and record `reason` unless the row is already excluded."""
    is_excluded = is_excluded & table.split.isin(SPLITS)
    return table.assign(split=table.split.mask(is_excluded, ""), reason=table.reason.mask(is_excluded, reason))


def check_splits(table: pd.DataFrame, classes: tuple[str, ...], splits: tuple[str, ...] = SPLITS) -> None:
    """Raise if one of `splits` is empty or lacks one of `classes`. `table` still has the excluded rows."""
    for split in splits:
        rows = table[table.split == split]
        missing = [f"{name} images" for name in classes if name not in set(rows.label)]
        if not missing and not rows.empty:
            continue
        message = f"the {split} set has no {'images' if rows.empty else ' and no '.join(missing)}"
        for reason, count in table.reason[table.reason != ""].value_counts().items():
            message += f"; excluded {format_count(count, 'image')}, because {reason}"
        raise PneumoError(
            f"{message}; the data in use has {table.group[table.split != ''].nunique()} patients or distinct images. "
            "Add images, or, if subdirectories are not patients, set data.patient_pattern"
        )


def _is_any_in_group(flags: pd.Series, keys: pd.Series) -> pd.Series:
    """Return for each row whether `flags` is true for any row with the same key."""
    return keys.isin(keys[flags])


def _select_quantile_range(table: pd.DataFrame, start: float, stop: float, seed: list[object]) -> pd.Index:
    """Return the training rows whose group quantile is at least `start` and below `stop`."""
    quantiles = compute_group_quantiles(table[table.split == "train"], seed)
    return quantiles.index[(quantiles >= round(start, 9)) & (quantiles < round(stop, 9))]


def compute_group_quantiles(table: pd.DataFrame, seed: list[object]) -> pd.Series:
    """Return each row's quantile in a shuffle of the groups of `table`, within its site and class.

    The order comes from hashes of `seed` and the file names, so it is the same on every machine and library version.
    """
    rows = table.assign(name=get_file_names(table), site=pd.factorize(table.site)[0]).sort_values("name", kind="stable")
    groups = rows.groupby("group").agg(
        size=("path", "size"), name=("name", "first"), target=("target", "max"), site=("site", "min")
    )
    name_occurrences = groups.groupby(["site", "name"]).cumcount().tolist()  # file names need not be unique
    groups["order"] = [
        compute_fingerprint([seed, name, occurrence])
        for name, occurrence in zip(groups.name, name_occurrences, strict=True)
    ]
    groups = groups.sort_values("order", kind="stable")
    if further_columns := _list_target_columns(table)[1:]:  # spread the positives of rare findings evenly
        has_finding = (table[further_columns] == 1).groupby(table.group).any()
        rarest = has_finding.mul(1 / has_finding.sum().clip(lower=1)).assign(none=1e-9).idxmax(axis=1)
        sizes = groups.assign(rarest=rarest).groupby(["site", "target", "rarest"])["size"]
        offsets = groups.order.map(lambda digest: int(digest[-4:], 16) / 16**4)
        positions = (sizes.cumsum() - offsets * groups["size"]) / sizes.transform("sum")
        groups = groups.loc[positions.sort_values(kind="stable").index]
    sizes = groups.groupby(["site", "target"])["size"]
    return table.group.map((sizes.cumsum() - groups["size"]) / sizes.transform("sum"))


def pool_table(table: pd.DataFrame, data: DataConfig) -> pd.DataFrame:
    """Pool the training and validation rows of `table` for cross-validation. A test set or `data.test_site` stays."""
    table = _apply_source_splits(table, data)
    table = exclude_leaks(table.assign(split=table.split.replace("val", "train")))
    return _exclude_other_test_sets(table, data)


def add_fold_column(table: pd.DataFrame, folds: int, seed: int) -> pd.DataFrame:
    """Assign each pooled row of `table` one of `folds` folds, using `seed`.

    Existing folds are kept, and a new image joins the fold of its group.
    """
    pooled = table[table.split == "train"]
    known = pooled.fold.where(pooled.fold != NO_FOLD) if "fold" in table else pd.Series(index=pooled.index)
    fold = known.astype(float).groupby(pooled.group).transform("first")
    if fold.isna().any():
        fold = fold.fillna(assign_folds(pooled[fold.isna()], folds, seed))
    return table.assign(fold=fold.astype(int).reindex(table.index, fill_value=NO_FOLD))


def split_fold(table: pd.DataFrame, fold: int, folds: int, data: DataConfig) -> pd.DataFrame:
    """Return `table` with the split of the model for `fold`, one of `folds`, and without a predefined test set.

    The model is tested on `fold`, and validated on the fraction `data.val_share` of the other folds.
    """
    table = table[table.split.isin(["train", "val"])].copy()
    table.loc[table.fold == fold, "split"] = "test"
    # Validation rows are taken from the following folds, in cyclic order.
    folds_to_take = data.val_share * (folds - 1)
    for step in range(1, folds):
        rows = table[table.fold == (fold + step) % folds]
        if folds_to_take > 0 and not rows.empty:
            is_selected = compute_group_quantiles(rows, [data.split_seed, "val"]) < round(folds_to_take, 9)
            table.loc[is_selected.index[is_selected], "split"] = "val"
        folds_to_take -= 1
    return subsample_training_set(table, data)


def check_folds(table: pd.DataFrame, folds: int, classes: tuple[str, ...]) -> None:
    """Raise unless each of `folds` folds in `table`, and a predefined test set, has all `classes`."""
    tested = table[table.fold != NO_FOLD]
    for name in classes:
        rows = tested[tested.label == name]
        if rows.fold.nunique() < folds:
            raise PneumoError(
                f"folds={folds} needs {name} images in every fold, and only {rows.fold.nunique()} would have some, "
                f"from {rows.group.nunique()} patients or distinct images that can be tested. Use fewer folds, add "
                "images, or, if subdirectories are not patients, set data.patient_pattern"
            )
    test_classes = set(table.label[table.split == "test"])
    if test_classes and (missing := set(classes) - test_classes):
        raise PneumoError(f"the test set has no images of {format_list(sorted(missing))}")
