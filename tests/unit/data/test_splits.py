import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pneumo.config.schema import DataConfig
from pneumo.data.splits import NO_FOLD, add_fold_column, assign_folds, check_folds, pool_table, split_fold, split_table
from pneumo.utils.errors import PneumoError
from sample_table_factory import DATA_CONFIG, add_groups, make_folds, make_sample_table


def split_samples(rows, seed=0, **options):
    rows = split_table(
        add_groups(rows, options.get("patient_ids", "")), DataConfig(size=64, split_seed=seed, **options)
    )
    return rows[rows.split != ""], rows[rows.reason != ""]


@given(st.integers(0, 1000), st.booleans())
def test_no_patient_or_image_is_in_two_splits(seed, has_test_set):
    before = make_sample_table(200, seed, has_test_set)
    used, excluded = split_samples(before, seed)
    assert used[used.patient != ""].groupby("patient").split.nunique().max() == 1
    assert used.groupby("digest").split.nunique().max() == 1
    assert len(used) + len(excluded) == len(before)
    assert (used.split[before.index[before.split == "test"]] == "test").all()


def test_validation_is_stratified_and_determined_by_split_seed():
    used, _ = split_samples(make_sample_table(2000))
    pooled = used[used.split != "test"]
    assert (pooled.split == "val").groupby(pooled.target).mean().tolist() == pytest.approx([0.2, 0.2], abs=0.02)
    assert used.split.equals(split_samples(make_sample_table(2000))[0].split)
    assert not used.split.equals(split_samples(make_sample_table(2000), seed=1)[0].split)


def test_validation_folds_partition_the_training_data():
    folds = pd.concat(
        [split_samples(make_sample_table(has_test_set=False), fold=fold)[0].split for fold in range(5)], axis=1
    )
    tested = (folds == "test").sum(axis=1)
    assert set(tested) == {0, 5}
    assert ((folds == "val").sum(axis=1)[tested == 0] == 1).all()


def test_train_share_does_not_change_validation_or_test():
    full, subsampled = (split_samples(make_sample_table(), train_share=fraction)[0].split for fraction in (1, 0.25))
    assert full[full != "train"].equals(subsampled[subsampled != "train"])
    assert (subsampled == "train").sum() / (full == "train").sum() == pytest.approx(0.25, abs=0.03)


def test_predefined_validation_set_is_kept():
    rows = make_sample_table(has_test_set=False).assign(patient="", digest=lambda rows: rows.path)
    rows.loc[:9, "split"] = "val"
    used, _ = split_samples(rows.assign(keeps_validation=True))
    assert used.index[used.split == "val"].tolist() == list(range(10))
    with pytest.raises(PneumoError, match="would have no effect"):
        split_samples(rows.assign(keeps_validation=True), val_share=0.1)


def test_sites_with_independent_ids_are_split_separately():
    north = make_sample_table().assign(digest=lambda rows: rows.path)
    south = make_sample_table(400, 1, has_test_set=False).assign(site="south", digest=lambda rows: "s" + rows.path)
    both = split_samples(pd.concat([north, south], ignore_index=True), patient_ids="per_site")[0]
    for site, alone in (("north", north), ("south", south)):
        assert both.split[both.site == site].tolist() == split_samples(alone)[0].split.tolist()
    held_out = split_samples(pd.concat([north, south], ignore_index=True), test_site="south", patient_ids="per_site")[0]
    assert ((held_out.split == "test") == (held_out.site == "south")).all()
    assert (held_out.split == "test").sum() == 400


def test_predefined_split_across_sites_is_kept():
    rows = make_sample_table(60).assign(patient="", digest=lambda rows: rows.path, keeps_validation=True)
    rows["split"] = rows["site"] = np.repeat(["train", "val", "test"], 20)
    assert split_samples(rows)[0].split.equals(rows.split)


def make_two_site_table(seed=0):
    """Return two sites that both number their patients from 0."""
    north = make_sample_table(200, seed, has_test_set=False).assign(digest=lambda rows: rows.path)
    south = make_sample_table(200, seed + 1, has_test_set=False).assign(
        site="south", digest=lambda rows: "s" + rows.path
    )
    return pd.concat([north, south], ignore_index=True)


@given(st.integers(0, 1000))
def test_equal_ids_at_two_sites_are_grouped_without_exclusions(seed):
    used, excluded = split_samples(make_two_site_table(seed), seed)
    assert excluded.empty
    assert used[used.patient != ""].groupby("patient").split.nunique().max() == 1


@pytest.mark.parametrize("split_source", ["test_site", "test", "val"])
def test_equal_ids_that_cause_exclusions_require_patient_ids(split_source):
    rows, options = make_two_site_table().assign(keeps_validation=True), {"test_site": "south"}
    if split_source != "test_site":
        rows["split"], options = rows.site.map({"north": "train", "south": split_source}), {}
    with pytest.raises(PneumoError, match=r"data\.patient_ids=shared.*data\.patient_ids=per_site"):
        split_samples(rows, **options)
    used, _ = split_samples(rows, patient_ids="shared", **options)
    assert used[used.patient != ""].groupby("patient").split.nunique().max() == 1
    assert split_samples(rows, patient_ids="per_site", **options)[1].empty


def test_folds_are_grouped_and_stratified_by_site_and_class():
    rows = add_groups(make_two_site_table(), "per_site")
    rows["fold"] = assign_folds(rows, 4, seed=0)
    assert rows.groupby("group").fold.nunique().max() == 1
    fractions = pd.crosstab([rows.site, rows.target], rows.fold, normalize="index")
    assert fractions.to_numpy() == pytest.approx(np.full((4, 4), 0.25), abs=0.08)


@pytest.mark.parametrize("folds", [2, 5, 10])
def test_each_patient_is_tested_once_without_leakage(folds):
    rows = make_folds(make_sample_table(), folds)
    test_rows, pooled = rows[rows.split == "test"], rows[rows.split == "train"]
    assert len(test_rows) > 30 and (test_rows.fold == NO_FOLD).all()
    tested = []
    for fold in range(folds):
        split = split_fold(rows, fold, folds, DATA_CONFIG)
        tested += split.index[split.split == "test"].tolist()
        for column in ("digest", "patient"):
            known = split[split[column] != ""]
            assert known.groupby(column).split.nunique().max() == 1
            assert not known[column].isin(test_rows[column]).any()
        assert (split.split == "val").sum() / (split.split != "test").sum() == pytest.approx(0.2, abs=0.04)
    assert sorted(tested) == pooled.index.tolist()


def test_predefined_validation_set_is_pooled_into_folds():
    rows = make_sample_table(has_test_set=False).assign(keeps_validation=True)
    rows["split"] = np.where(rows.index < 100, "val", "train")
    assert (make_folds(rows, 5).query("reason == ''").fold != NO_FOLD).all()


def test_stored_folds_are_kept_and_new_images_join_their_patient():
    before = make_folds(make_sample_table(has_test_set=False), 5).query("split == 'train'")
    is_later_image = before.duplicated("group")
    is_new_patient = before.group.isin(before.group.unique()[:40])
    after = add_fold_column(before.assign(fold=before.fold.mask(is_later_image | is_new_patient, NO_FOLD)), 5, seed=1)
    assert after.fold[~is_new_patient].equals(before.fold[~is_new_patient])
    assert set(after.fold[is_new_patient]) == set(range(5))


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("image_counts", [(6, 4, 3, 2, 2, 1, 1, 1), (30, 1, 1, 1, 1)])
def test_every_fold_has_each_class_when_patients_differ_in_image_count(image_counts, seed):
    patients = [f"P{index}" for index, count in enumerate(image_counts) for _ in range(count)]
    rows = make_sample_table(len(patients) + 40, has_test_set=False)
    rows = rows.assign(patient=[*patients, *(f"N{index // 2}" for index in range(40))], digest=rows.path)
    rows["target"] = rows.patient.str.startswith("P").astype(int)
    rows = add_fold_column(pool_table(add_groups(rows), DATA_CONFIG), 5, seed)
    assert (rows.groupby("patient").fold.nunique() == 1).all()
    for fold in range(5):
        class_counts = split_fold(rows, fold, 5, DATA_CONFIG).groupby("split").target.nunique()
        assert class_counts.to_dict() == {"train": 2, "val": 2, "test": 2}


def test_class_with_fewer_patients_than_folds_is_rejected():
    rows = make_sample_table(100, has_test_set=False).assign(patient="", digest=lambda rows: rows.path)
    rows["target"] = (rows.index < 3).astype(int)
    rows = make_folds(rows.assign(label=rows.target.map({0: "NORMAL", 1: "PNEUMONIA"})), 5)
    with pytest.raises(PneumoError, match="folds=5 needs PNEUMONIA images in every fold, and only 3"):
        check_folds(rows, 5, ("NORMAL", "PNEUMONIA"))
