"""`pneumo compare` on runs of earlier releases, and on copies of them with simulated scores."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import yaml
from scipy import stats
from sklearn.metrics import f1_score

from compare_support import FORMAT_1, FORMAT_2, KNN_ON_STORED, get_headline, run_compare
from pneumo.config.keys import set_nested_value
from support import get_error_message, read_csv, read_metrics, train

pytestmark = pytest.mark.usefixtures("no_plots")


@pytest.fixture(scope="module")
def knn(tmp_path_factory, no_plots):
    """On the images of the stored runs."""
    return train(tmp_path_factory.mktemp("knn") / "run", *KNN_ON_STORED)


def get_level(page):
    return re.search(r'class="summary (\w+)"', page)[1]


def write_simulated_run(directory, name, labels, scores, val=0.9, seed=0, template="cnn2", changes=()):
    """Copy the stored run `template`, and replace its test set by `labels` and `scores`."""
    run = shutil.copytree(FORMAT_1 / template, directory, ignore=shutil.ignore_patterns("*.ckpt"))
    config, stored = yaml.safe_load((run / ".hydra/config.yaml").read_text()), read_metrics(run)
    for key, value in {"model.name": name, "seed": seed, **dict(changes)}.items():
        set_nested_value(config, key, value)
    stored["val"] |= {"hard_auroc": val, "auroc": val, "f1": val}
    stored["test"]["n"] = len(labels)
    (run / ".hydra/config.yaml").write_text(yaml.safe_dump(config))
    (run / "metrics.json").write_text(json.dumps(stored))
    names = np.array(stored["classes"])
    rows = pd.DataFrame({"path": range(len(labels)), "split": "test", "label": names[labels], "patient": ""})
    rows = rows.assign(probability=scores, prediction=np.where(scores > 0.5, names[1], names[0]))
    for file in (run / "split.csv", run / "predictions.csv"):
        kept = read_csv(file).query("split != 'test'")
        pd.concat([kept, rows[list(kept)]]).to_csv(file, index=False)
    return run


def make_scores(count, positives=50, seed=0):
    """Return labels, and scores that are perfect except for `count` positives. `seed` shifts them, in order."""
    labels = (np.arange(100) < positives).astype(int)
    return labels, np.where(np.arange(100) < count, 0, 0.3 + 0.4 * labels + seed / 1000)


@pytest.mark.parametrize(
    ("positives", "miss_count", "val", "expected"),
    [
        (50, 2, 0.8, "includes zero"),
        (50, 20, 0.8, "above zero"),
        (50, 20, 0.95, "good is the better one"),
        (2, 2, 0.8, "too few patients"),
    ],
)
def test_headline_matches_the_interval(tmp_path, positives, miss_count, val, expected):
    for seed in (0, 1):
        write_simulated_run(tmp_path / f"runs/a{seed}", "good", *make_scores(0, positives, seed), seed=seed)
        write_simulated_run(tmp_path / f"runs/b{seed}", "poor", *make_scores(miss_count, positives, seed), val, seed)
    page = run_compare(tmp_path / "out", tmp_path / "runs", "--rank-by", "auroc")[1]
    assert expected in get_headline(page)
    assert f"{miss_count / positives:.3f} (" in get_headline(page)
    assert get_level(page) == ("good" if expected == "above zero" else "mixed")


@pytest.mark.parametrize(
    ("template", "changes", "expected"),
    [
        ("cnn2", {}, "mixed"),
        ("knn_autoencoder", {}, "mixed"),
        ("logistic", {"model.estimator": "forest"}, "mixed"),
        ("logistic", {"model.params.solver": "saga"}, "mixed"),
        ("logistic", {}, "good"),
    ],
)
def test_one_seed_is_enough_only_where_seeds_change_nothing(tmp_path, template, changes, expected):
    for seed in (0, 1):  # with the same predictions
        write_simulated_run(
            tmp_path / f"runs/a{seed}", "good", *make_scores(0), seed=seed, template=template, changes=changes
        )
    write_simulated_run(tmp_path / "runs/b", "poor", *make_scores(20), 0.8, template="logistic")
    for runs in ([tmp_path / "runs/a0", tmp_path / "runs/b"], [tmp_path / "runs"]):
        assert get_level(run_compare(tmp_path / "out", *runs, "--rank-by", "auroc")[1]) == expected


def test_seed_variance_widens_the_interval(tmp_path):
    for name, val, counts in [("lucky", 0.9, (0, 1, 16)), ("unlucky", 0.8, (2, 18, 24))]:
        for seed, count in enumerate(counts):
            write_simulated_run(tmp_path / f"runs/{name}{seed}", name, *make_scores(count), val, seed)
    assert "includes zero" in get_headline(run_compare(tmp_path / "out", tmp_path / "runs", "--rank-by", "auroc")[1])


def test_margin_uses_the_ranking_metric(tmp_path):
    labels, scores = make_scores(0)
    write_simulated_run(tmp_path / "runs/a", "good", labels, scores, template="logistic")
    write_simulated_run(tmp_path / "runs/b", "shifted", labels, scores + 0.25, 0.8, template="logistic")
    by_f1 = run_compare(tmp_path / "out", tmp_path / "runs", "--rank-by", "f1")[1]
    assert f"test F1 is +{1 - f1_score(labels, np.ones(100)):.3f}" in get_headline(by_f1)
    assert get_level(by_f1) == "good"
    assert "test AUROC is 0.000" in get_headline(
        run_compare(tmp_path / "out", tmp_path / "runs", "--rank-by", "auroc")[1]
    )

    write_simulated_run(tmp_path / "runs/c", "poor", *make_scores(20), 0.85, template="logistic")
    without_perturbations = run_compare(tmp_path / "out", tmp_path / "runs")[1]
    assert "hard AUROC cannot be paired" in get_headline(without_perturbations)
    assert get_level(without_perturbations) == "mixed"


def test_equal_auroc_does_not_hide_a_difference_in_f1(tmp_path):
    labels, scores = make_scores(0)
    for name, shift, val in [("shifted", 0.25, 0.9), ("good", 0, 0.8), ("twin", 0.26, 0.7)]:
        write_simulated_run(tmp_path / "runs" / name, name, labels, scores + shift, val, template="logistic")
    table, page = run_compare(tmp_path / "out", tmp_path / "runs", "--rank-by", "auroc")
    assert table.auroc_outcome[1:].tolist() == ["not shown to differ"] * 2
    assert table.f1_outcome[1:].tolist() == ["better", "not shown to differ"]
    assert "shifted + pca is worse in F1, by −0.333" in get_headline(page)
    assert "worse in accuracy, by −50.0%" in get_headline(page)
    assert "not interchangeable" in page
    assert "| better +0.333 (" in (tmp_path / "out/tables/against_the_leader.md").read_text()


def test_f1_is_tabulated_by_model_and_features(tmp_path):
    run_compare(tmp_path, *(FORMAT_1 / name for name in ("logistic", "knn_autoencoder", "cnn2")))
    header, _, *lines = (tmp_path / "tables/f1_by_model_and_features.md").read_text().splitlines()
    columns = header.strip("| ").split(" | ")
    cells = {line.split()[1]: dict(zip(columns, line.strip("| ").split(" | "), strict=True)) for line in lines}
    for name, features in {"logistic": "PCA", "knn_autoencoder": "Autoencoder", "cnn2": "End to end"}.items():
        row = cells[name.partition("_")[0]]
        assert row[f"Test: {features}"] == f"{read_metrics(FORMAT_1 / name)['test']['f1']:.3f}"
        assert list(row.values()).count("–") == 4


def test_baseline_is_the_reference(tmp_path):
    for name, count, val in [("best", 0, 0.9), ("second", 1, 0.8), ("old", 20, 0.7)]:
        write_simulated_run(tmp_path / name, name, *make_scores(count), val, template="logistic")
    options = ("--baseline", tmp_path / "old", "--rank-by", "auroc")
    table, page = run_compare(tmp_path / "out", tmp_path / "best", tmp_path / "second", *options)
    assert table.paired.tolist() == ["on test", "on test", "baseline"]
    assert table.auroc_difference[:2].tolist() == pytest.approx([0.4, 0.38])
    assert "the baseline, old" in get_headline(page)
    assert "+0.400 (+" in get_headline(page)
    assert "no other configuration" in get_error_message("compare", FORMAT_1 / "unet", *options, "-o", tmp_path / "out")
    assert "one configuration" in get_error_message("compare", FORMAT_1, "--baseline", FORMAT_1, "-o", tmp_path / "out")


def test_best_of_four_needs_a_larger_margin_than_best_of_two(tmp_path):
    runs = [
        write_simulated_run(tmp_path / name, name, *make_scores(count), val, template="logistic")
        for name, count, val in [("a", 0, 0.9), ("b", 5, 0.8), ("c", 6, 0.7), ("d", 7, 0.6)]
    ]
    table_of_two, page_of_two = run_compare(tmp_path / "out", *runs[:2], "--rank-by", "auroc")
    table_of_four, page_of_four = run_compare(tmp_path / "out", *runs, "--rank-by", "auroc")
    assert (get_level(page_of_two), get_level(page_of_four)) == ("good", "mixed")
    assert "best of 4" in get_headline(page_of_four)
    widths = [table.auroc_difference_high[1] - table.auroc_difference_low[1] for table in (table_of_two, table_of_four)]
    assert widths[1] / widths[0] == pytest.approx(stats.t.isf(0.025 / 3, 99) / stats.t.isf(0.025, 99))


def test_class_balancing_distinguishes_classical_configurations(tmp_path):
    for balance in (True, False):
        changes = {"optim.balance_classes": balance}
        write_simulated_run(
            tmp_path / f"runs/{balance}", "logistic", *make_scores(0), template="logistic", changes=changes
        )
    names = run_compare(tmp_path / "out", tmp_path / "runs")[0].recipe
    assert sorted(names) == [f"logistic + pca optim.balance_classes={value}" for value in (False, True)]


def test_stored_runs_open_and_pair_with_a_new_one(knn, tmp_path):
    format_2 = [FORMAT_2 / name for name in ("cnn2", "svm", "unet")]
    table, page = run_compare(tmp_path, FORMAT_1, *format_2, knn)
    assert len(table) == len(list(FORMAT_1.glob("*/metrics.json"))) + 4
    assert "Not compared" not in page
    classifiers = table.dropna(subset="test_auroc")
    assert classifiers.paired.tolist() == ["leader"] + ["on test"] * (len(classifiers) - 1)
    gaps = classifiers.test_auroc - classifiers.test_auroc[0]
    assert classifiers.auroc_difference[1:].tolist() == pytest.approx(gaps[1:].tolist())


def test_a_stored_evaluation_and_a_stored_run_of_three_classes_are_shown(tmp_path):
    table, page = run_compare(tmp_path, FORMAT_2 / "timm", FORMAT_2 / "evaluation")
    assert "Not compared" not in page
    assert table.test_macro_f1[0] == pytest.approx(read_metrics(FORMAT_2 / "timm")["test"]["by_class"]["macro_f1"])
    whole = read_csv(tmp_path / "evaluations.csv").iloc[0]
    assert whole.auroc == pytest.approx(read_metrics(FORMAT_2 / "evaluation")["test"]["auroc"])


@pytest.mark.parametrize(("name", "key"), [("unet", "dice"), ("autoencoder", "explained")])
def test_segmenters_and_autoencoders_are_paired(tmp_path, name, key):
    config = shutil.copytree(FORMAT_1 / name, tmp_path / "twin") / ".hydra/config.yaml"
    config.write_text(config.read_text().replace(f"name: {name}", "name: twin"))
    assert run_compare(tmp_path / "out", FORMAT_1 / name, tmp_path / "twin")[0][f"{key}_difference"][1] == 0


def test_differing_keys_exclude_model_specific_keys(knn, tmp_path):
    page = run_compare(tmp_path, FORMAT_1 / "cnn2", knn)[1]
    keys = re.findall(r"([\w.]+)=[^\"]", page.rpartition("Config differences")[2].partition("<table>")[2])
    expected = ["format", "target_sensitivity", "prevalence", "data.laterals", "data.crop", "data.balance_views"]
    assert sorted(keys) == sorted(expected * 2)
