"""`pneumo audit` and `pneumo compare` on multi-label data."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from compare_support import KNN, run_compare
from image_factory import draw_image, save_image, write_image_tree
from support import read_csv, read_metrics, run_cli, train

pytestmark = pytest.mark.usefixtures("no_plots")

FINDINGS = ["Pneumonia", "Effusion"]
NETWORK = ("data.size=32", "model.network.hidden=[16]", "trainer.max_epochs=1", "report.images=false", "logger=none")


@pytest.fixture(scope="module")
def label_table(tmp_path_factory):
    """Each finding is unknown for other images, and the view equals Effusion."""
    index = np.arange(120)
    table = pd.DataFrame({"path": [f"{number}.png" for number in index]})
    table["split"] = np.repeat(["train", "val", "test"], 40)
    table["Pneumonia"] = np.where(index % 5 == 0, np.nan, index % 2)
    table["Effusion"] = np.where(index % 10 == 3, np.nan, index // 2 % 2)
    table["view"] = np.where(index // 2 % 2, "AP", "PA")
    directory = write_image_tree(tmp_path_factory.mktemp("findings"), table.path)
    table.to_csv(directory / "labels.csv", index=False)
    return directory / "labels.csv"


@pytest.fixture(scope="module")
def runs(tmp_path_factory, label_table, no_plots):
    """A multi-label run, and a binary run for each finding."""
    directory = tmp_path_factory.mktemp("runs")
    train(directory / "multilabel", f"data.root={label_table}", "data.crop=none", *NETWORK, "data.findings=all")
    for finding in FINDINGS:
        table = pd.read_csv(label_table).dropna(subset=finding)
        table = table[["path", "split"]].assign(label=np.where(table[finding], finding, "NORMAL"))
        table.to_csv(label_table.with_name(f"{finding}.csv"), index=False)
        train(directory / finding, f"data.root={label_table.parent}/{finding}.csv", "data.crop=none", *KNN)
    return directory


def compute_test_auroc(run, suffix=""):
    rows = read_csv(run / "predictions.csv").query(f"split == 'test' and label{suffix} != ''")
    labels = rows[f"label{suffix}"].str.title().isin(FINDINGS)
    return roc_auc_score(labels, rows[f"probability{suffix}"])


def test_audit_counts_and_probes_each_finding(label_table, tmp_path):
    run_cli("audit", label_table, "-o", tmp_path, "--set", "findings=all")
    result, table = json.loads((tmp_path / "audit.json").read_text()), pd.read_csv(label_table)
    for finding in FINDINGS:
        for split, values in table.groupby("split")[finding]:
            expected = {
                "positive": (values == 1).sum(),
                "negative": (values == 0).sum(),
                "unknown": values.isna().sum(),
            }
            assert result["findings"][finding][split] == expected
    assert result["counts"]["test"] == {"NO_PNEUMONIA": 16, "PNEUMONIA": 16}
    assert result["giveaways"]["Effusion labels"]["view"]["auroc"] == 1
    assert not result["giveaways"]["all images"]["view"]["shortcut"]
    assert "| Pneumonia | 48 | 48 | 24 | 16 | 16 | 16 |" in (tmp_path / "tables/counts_by_finding.md").read_text()


def test_audit_reports_conflicts_only_in_known_findings(tmp_path):
    for name, seed in {"a": 0, "b": 0, "c": 1, "d": 1}.items():
        save_image(tmp_path / f"{name}.png", draw_image(seed))
    (tmp_path / "labels.csv").write_text("path,Pneumonia,Effusion\na.png,1,0\nb.png,,0\nc.png,0,1\nd.png,0,0\n")
    run_cli("audit", tmp_path / "labels.csv", "-o", tmp_path / "out", "--set", "findings=all")
    conflicts = read_csv(tmp_path / "out/findings.csv").query("kind == 'conflicting_labels'")
    assert conflicts[["path", "other_path", "detail"]].to_numpy().tolist() == [
        ["c.png", "d.png", "EFFUSION and NO_EFFUSION"]
    ]


def test_each_finding_is_paired_with_a_binary_run(runs, tmp_path):
    table = run_compare(tmp_path, runs, "--baseline", runs / "multilabel")[0]
    assert sorted(table.paired) == ["baseline", "not paired", "on test"]
    by_finding = pd.read_csv(tmp_path / "by_finding.csv")
    assert by_finding.finding.tolist() == ["Pneumonia"] * 2 + ["Effusion"] * 2
    for finding, rows in by_finding.groupby("finding"):
        expected = [compute_test_auroc(runs / "multilabel", f"_{finding}"), compute_test_auroc(runs / finding)]
        assert rows.test_auroc.tolist() == pytest.approx(expected)
        assert rows.auroc_difference.iloc[1] == pytest.approx(expected[1] - expected[0])
        assert rows.f1_difference.iloc[1] == pytest.approx(rows.test_f1.diff().iloc[1])
    assert table.auroc_difference.dropna().tolist() == pytest.approx([by_finding.auroc_difference[1]])


def test_evaluation_has_a_column_for_each_finding(runs, label_table, tmp_path):
    evaluation = tmp_path / "evaluation"
    run_cli("evaluate", runs / "multilabel", label_table, "-o", evaluation, "--no-images", "--split", "test")
    table = run_compare(tmp_path / "out", evaluation)[0]
    assert table.n[0] == read_metrics(runs / "multilabel")["test"]["n"]
    assert table.finding_Effusion_auroc[0] == pytest.approx(compute_test_auroc(runs / "multilabel", "_Effusion"))

    arguments = ("--no-images", "--split", "test", "--set", "findings=[Effusion]")
    run_cli("evaluate", runs / "multilabel", label_table, "-o", tmp_path / "effusion", *arguments)
    table, page = run_compare(tmp_path / "both", evaluation, tmp_path / "effusion")
    assert [name.endswith(", Effusion") for name in table.test_set] == [False, True]
    assert page.count("Internal test set") >= 2
