"""Splits and folds of multi-label tables, in which the first finding may be unknown."""

import numpy as np
import pytest

from pneumo.config.problem import UNKNOWN_TARGET, get_finding_classes
from pneumo.data.splits import check_folds, check_splits, split_fold, split_table
from pneumo.utils.errors import PneumoError
from sample_table_factory import DATA_CONFIG, add_groups, make_folds, make_sample_table

CLASSES = get_finding_classes("Pneumonia")


def make_multilabel_table(pneumonia, effusion=0.0):
    rows = make_sample_table(len(pneumonia), has_test_set=False)
    rows = rows.assign(digest=rows.path, **{"finding:Pneumonia": pneumonia, "finding:Effusion": effusion})
    targets = rows["finding:Pneumonia"].fillna(UNKNOWN_TARGET).astype(int)
    return rows.assign(target=targets, label=targets.map(dict(enumerate(CLASSES))).fillna(""))


def test_rows_with_unknown_first_finding_are_split():
    rows = split_table(add_groups(make_multilabel_table(np.tile([0, 1, np.nan], 400))), DATA_CONFIG)
    check_splits(rows, CLASSES)
    fractions = rows.split[rows.target == UNKNOWN_TARGET].value_counts(normalize=True).to_dict()
    assert fractions == pytest.approx({"train": 0.64, "val": 0.16, "test": 0.2}, abs=0.05)
    assert rows.groupby("group").split.nunique().max() == 1


def test_rows_with_unknown_first_finding_are_in_folds():
    rows = make_folds(make_multilabel_table(np.tile([0, 1, np.nan], 100)), 3)
    check_folds(rows, 3, CLASSES)
    tested = [split_fold(rows, fold, 3, DATA_CONFIG).query("split == 'test'").index for fold in range(3)]
    assert sorted(np.concatenate(tested)) == rows.index.tolist()


@pytest.mark.parametrize(
    ("pneumonia", "effusion", "is_conflict"),
    [
        ((1, np.nan), (0, 0), False),
        ((np.nan, np.nan), (1, np.nan), False),
        ((1, 1), (np.nan, 0), False),
        ((1, 0), (0, 0), True),
        ((1, 1), (0, 1), True),
        ((np.nan, 0), (1, 0), True),
    ],
)
def test_duplicates_conflict_only_in_a_finding_that_both_know(pneumonia, effusion, is_conflict):
    rows = make_multilabel_table([*pneumonia, *[0.0, 1.0] * 20], [*effusion, *[0.0] * 40])
    rows.loc[:1, "digest"] = "equal"
    rows = split_table(add_groups(rows), DATA_CONFIG)
    assert rows.index[rows.reason != ""].tolist() == ([0, 1] if is_conflict else [])


def test_unknown_rows_do_not_replace_a_class_of_the_first_finding():
    rows = make_multilabel_table(np.tile([1, np.nan], 50))
    with pytest.raises(PneumoError, match="no NO_PNEUMONIA images"):
        check_splits(split_table(add_groups(rows), DATA_CONFIG), CLASSES)
    with pytest.raises(PneumoError, match="needs NO_PNEUMONIA images in every fold"):
        check_folds(make_folds(rows, 3), 3, CLASSES)


@pytest.mark.parametrize("seed", range(3))
def test_folds_divide_the_positives_of_a_rare_finding(seed):
    rows = make_sample_table(400, seed, has_test_set=False).assign(patient="", digest=range(400), target=[0, 1] * 200)
    is_rare = rows.index.isin(rows.index[::2].to_series().sample(10, random_state=seed))
    columns = {"finding:Pneumonia": rows.target, "finding:Effusion": rows.index % 3 == 0, "finding:Mass": is_rare}
    table = make_folds(rows.assign(**columns).astype(dict.fromkeys(columns, float) | {"digest": str}), 5)
    assert set(table.fold[is_rare].value_counts().reindex(range(5), fill_value=0)) <= {1, 2, 3}
    assert set(table.groupby(["fold", "target"]).size()) == {40}
