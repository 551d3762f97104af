"""Sample tables without image files, for tests of splits and folds."""

import numpy as np
import pandas as pd

from pneumo.config.schema import DataConfig
from pneumo.data.patients import assign_groups, find_equal_pairs
from pneumo.data.splits import add_fold_column, pool_table


def add_groups(rows, patient_ids=""):
    rows = rows.assign(patient_hash=rows.patient, dicom_hash="", public_name="", patient_ids=patient_ids, reason="")
    return assign_groups(rows, find_equal_pairs(rows[["digest"]]))


def make_sample_table(count=600, seed=0, has_test_set=True):
    rng = np.random.default_rng(seed)
    patients = rng.integers(count // 2, size=count)
    return pd.DataFrame(
        {
            "path": [f"images/{index}.png" for index in range(count)],
            "patient": [str(patient) if patient % 7 else "" for patient in patients],
            "digest": rng.integers(count * 10, size=count).astype(str),
            "site": "north",
            "view": "",
            "source": "labels.csv",
            "keeps_validation": False,
            "target": (patients % 4 > 0).astype(int),
            "split": np.where(has_test_set & (rng.random(count) < 0.1), "test", ""),
        }
    )


DATA_CONFIG = DataConfig(size=64)


def make_folds(rows, folds):
    return add_fold_column(pool_table(add_groups(rows), DATA_CONFIG), folds, seed=0)
