"""The overrides that an external validation suggests give training the options of the evaluation."""

import shlex
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest

from pneumo.analysis.train_arguments import format_data_arguments, should_use_folds
from pneumo.cli.hydra_app import load_config
from pneumo.config.schema import SourceConfig

OPTIONS = {
    "columns": {"path": "File name, (1)", "label": "007", "patient": "null", "site": 'the "site"'},
    "labels": {"Lung Opacity": "PNEUMONIA", "a=b": "it's, normal", "-1": None, "ü": "1"},
    "positive": "Пневмония",
    "patient_pattern": r"^p(\d{3})[_\\]$",
    "laterals": "keep",
    "subgroups": ["scanner model", "dose"],
    "findings": ["Pneumonia", "Pleural Other"],
    "images": "/export/Müller's PACS [1]",
}


@pytest.mark.parametrize("roots", [["/data/a b,c (1).xlsx"], ["/data/a.csv", "/data/it's $HOME; b.csv"]])
def test_arguments_survive_shell_and_hydra(roots):
    expected = SourceConfig(**OPTIONS)
    arguments = format_data_arguments(list(map(Path, roots)), expected, skip_unreadable=True)
    data = load_config(*shlex.split(arguments)).data
    assert data.root == (roots if len(roots) > 1 else roots[0])
    assert data.skip_unreadable
    actual = data.model_dump(include=set(OPTIONS))
    actual["columns"] = {role: name for role, name in data.columns.items() if name is not None}
    assert actual == OPTIONS


def test_simple_values_have_no_quotes():
    arguments = format_data_arguments([Path("cohort.xlsx")], SourceConfig(images="../pacs"), skip_unreadable=False)
    assert arguments == "data.root=cohort.xlsx data.images=../pacs"


@pytest.mark.parametrize(
    ("counts", "split", "expected"),
    [((10, 489), "", True), ((10, 490), "", False), ((9, 100), "", False), ((50, 50), "train", False)],
)
def test_folds_are_suggested_for_a_small_set_that_allows_them(counts, split, expected):
    table = pd.DataFrame({"label": ["A"] * counts[0] + ["B"] * counts[1], "group": range(sum(counts)), "split": split})
    assert should_use_folds(SimpleNamespace(table=table)) == expected
