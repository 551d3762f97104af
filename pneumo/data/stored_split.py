"""Write a run's split.csv, and apply it to the current data for `resume=RUN` and `data.split_from=RUN`."""

import logging
from pathlib import Path

import pandas as pd

from pneumo.checkpoints.run_directory import RunDirectory, read_table
from pneumo.config.schema import DataConfig
from pneumo.data.patients import normalize_id
from pneumo.data.samples import Samples
from pneumo.data.splits import NO_FOLD, exclude_leaks, exclude_rows, subsample_training_set
from pneumo.utils.errors import PneumoError, format_list
from pneumo.utils.files import escape_formulas, write_csv

log = logging.getLogger(__name__)

# The keys that match a stored row to an image, in order: unchanged, moved, moved to another class, or re-encoded.
MATCH_KEYS = [["site", "path", "digest"], ["digest", "label"], ["digest"], ["site", "path"]]


def restore_split(table: pd.DataFrame, directory: RunDirectory, data: DataConfig) -> pd.DataFrame | None:
    """Return `table` with the stored split of the run in `directory`, or None if some of its images are missing.

    Raises:
        PneumoError: If the patient IDs, the sites or the predefined split in `table` contradict the stored split.
    """
    stored = directory.read_split()
    matched = _match_rows(stored, table, MATCH_KEYS)
    if len(matched) < len(stored):
        return None
    _validate_split_inputs(matched.sort_index(), table.loc[matched.index].sort_index(), data)
    table = _restore_folds(table.assign(split=matched.split.reindex(table.index, fill_value="")), matched)
    if directory.exclusions.exists():
        excluded = _match_rows(read_table(directory.exclusions), table[table.split == ""], [["site", "path"]])
        table = table.assign(reason=excluded.reason.reindex(table.index, fill_value=""))
    unused_count = ((table.split == "") & (table.reason == "")).sum()
    if unused_count:
        log.info(f"{unused_count} images are not in this run's split.csv, and are not used.")
    return table


def split_from_run(table: pd.DataFrame, data: DataConfig, folds: int | None = None) -> tuple[pd.DataFrame, list[str]]:
    """Apply the validation and test sets, or the folds, of `data.split_from` to `table`.

    An image that the run did not use is trained on, unless that would leak. With `folds`, validation is pooled with
    training, and new rows have no fold yet.

    Returns:
        The table, and warnings about missing and added images.
    """
    sampling_keys = ["val_share", "test_share", "fold"]
    if data.train_share == 1:  # otherwise the seed selects the training subset
        sampling_keys.append("split_seed")
    # With folds, these keys still determine each model's validation set.
    if not folds and (key := data.find_changed_key(*sampling_keys)):
        raise PneumoError(f"data.split_from keeps that run's split: remove data.{key}")
    directory = RunDirectory(Path(str(data.split_from)))
    if not directory.split.is_file():
        raise PneumoError(f"data.split_from must name a run directory, but {directory.split} does not exist")
    stored = directory.read_split()
    if "fold" in stored and (stored_folds := directory.read_config().folds) != folds:
        raise PneumoError(f"the run of data.split_from has {stored_folds} folds: add folds={stored_folds}")
    if "fold" not in stored and not (stored.split == "test").any():
        raise PneumoError("the run of data.split_from has no test set: use data.split=random_images instead")
    matched = _match_rows(stored, table, MATCH_KEYS)
    if matched.empty:
        raise PneumoError(f"none of the images of {directory.split} is in this data: remove data.split_from")

    is_new = pd.Series(~table.index.isin(matched.index), table.index)
    is_predefined_test = (table.split == "test") | (table.site == data.test_site)
    table = table.assign(split=matched.split.reindex(table.index, fill_value="train"))
    table = exclude_rows(
        table, is_new & is_predefined_test, "it is a test image that the run of data.split_from did not use"
    )
    if data.test_site is not None and set(table.site[table.split == "test"]) != {data.test_site}:
        raise PneumoError(f"the run of data.split_from was not tested on {data.test_site}: remove data.test_site")
    if folds:
        table = exclude_leaks(_restore_folds(table.assign(split=table.split.replace("val", "train")), matched))
    else:
        table = subsample_training_set(exclude_leaks(table), data)

    warnings = []
    missing = stored[~stored.index.isin(matched.stored_row)]
    for split, rows in missing.groupby("split"):
        warnings.append(
            f"{len(rows)} {split} images of data.split_from are not in this data: {format_list(rows.path, 3)}."
        )
    added_count = (is_new & (table.split == "train")).sum()
    if added_count:
        outcome = "join the folds" if folds else "are trained on"
        warnings.append(f"{added_count} images that the run of data.split_from did not use {outcome}.")
    return table, warnings


def _validate_split_inputs(stored: pd.DataFrame, current: pd.DataFrame, data: DataConfig) -> None:
    """Compare the columns that decide a split. `stored` and `current` hold the same images under the same index."""
    # Releases before 0.4.0 stored no digest, and inferred patients, sites and validation sets by other rules.
    same_rules = stored.digest != ""
    is_merged = _has_variation_within(stored.group, current.group)
    is_regrouped = is_merged | _has_variation_within(current.group, stored.group)
    is_leaked = is_merged & _has_variation_within(stored.split + stored.get("fold", ""), current.group)
    has_other_id = stored.patient.map(normalize_id) != escape_formulas(current[["patient"]]).patient.map(normalize_id)
    has_other_site = _has_variation_within(stored.site, current.site) | _has_variation_within(current.site, stored.site)

    changed_rows = {
        "patient IDs": (is_leaked & (has_other_id | same_rules)) | (is_regrouped & has_other_id & same_rules),
        "sites": has_other_site & same_rules,
    }
    if not data.split_from and data.split == "patients":  # the others override the predefined split
        is_test = (current.split == "test") | (current.site == data.test_site)
        is_val = (current.split == "val") & current.keeps_validation & ~is_test & same_rules & ("fold" not in stored)
        changed_rows["predefined splits"] = (is_test & (stored.split != "test")) | (is_val & (stored.split != "val"))
    for name, is_changed in changed_rows.items():
        if is_changed.any():
            raise PneumoError(
                f"the {name} have changed since this run began ({format_list(current.path[is_changed], 3)}), so its "
                "stored split no longer applies: restore them, or start a new run"
            )


def _has_variation_within(values: pd.Series, groups: pd.Series) -> pd.Series:
    """Return for each row whether its group has more than one distinct value."""
    return values.groupby(groups).transform("nunique") > 1


def _restore_folds(table: pd.DataFrame, matched: pd.DataFrame) -> pd.DataFrame:
    if "fold" not in matched:
        return table
    folds = pd.to_numeric(matched.fold, errors="coerce").reindex(table.index)
    return table.assign(fold=folds.fillna(NO_FOLD).astype(int))


def _match_rows(stored: pd.DataFrame, table: pd.DataFrame, key_sets: list[list[str]]) -> pd.DataFrame:
    """Match stored rows one-to-one to `table`, and index them like it. `stored_row` holds their original index."""
    current = escape_formulas(table[["site", "path", "digest", "label"]]).assign(row=table.index)
    if (stored.site == "").all():  # split.csv has a site column only for several sites
        current["site"] = ""
    stored = stored.assign(stored_row=stored.index)
    parts = []
    for keys in key_sets:
        # Rows with equal keys are matched in order.
        left = stored.assign(occurrence=stored.groupby(keys).cumcount())
        right = current[[*keys, "row"]].assign(occurrence=current.groupby(keys).cumcount())
        pairs = left.merge(right, on=[*keys, "occurrence"])
        parts.append(pairs)
        stored = stored[~stored.stored_row.isin(pairs.stored_row)]
        current = current[~current.row.isin(pairs.row)]
    return pd.concat(parts).set_index("row")


def write_split(directory: RunDirectory, samples: Samples) -> None:
    """Write split.csv and left_out.csv of `samples` to `directory`. `digest` identifies a moved or renamed image."""
    table = samples.table
    columns = samples.to_csv_table(table, "path", "split", "label", "patient")
    columns = columns.assign(digest=table.digest, group=table.group)
    if "fold" in table:
        columns["fold"] = table.fold.astype("Int64").mask(table.fold == NO_FOLD)
    write_csv(directory.split, columns)
    write_exclusions(directory, samples)


def write_exclusions(directory: RunDirectory, samples: Samples) -> None:
    """Write left_out.csv to `directory`, or remove it if `samples` have no excluded row."""
    directory.exclusions.unlink(missing_ok=True)
    if len(exclusions := samples.list_exclusions()):
        write_csv(directory.exclusions, exclusions)
