import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score, recall_score, roc_auc_score

from compare_support import FORMAT_1, KNN, KNN_ON_STORED, SITES, get_headline, run_compare
from image_factory import write_image_tree
from pneumo.reporting.page import Figure
from report_support import list_latex_errors, requires_latex
from support import get_error_message, read_csv, read_metrics, run_cli, run_sweep, train

pytestmark = pytest.mark.usefixtures("no_plots")
QUICK_KNN = (*KNN, "data.crop=none")  # the lung segmenter would take most of the time


@pytest.fixture(scope="module")
def sweep(tmp_path_factory, no_plots):
    """Two configurations in two folds at three sites, and a job that fails."""
    directory = run_sweep(
        tmp_path_factory.mktemp("sweep") / "sweep", *QUICK_KNN, *SITES, "features.components=2,8", "data.fold=0,1"
    )
    get_error_message("train", "-m", *SITES, "data.size=4", f"hydra.sweep.dir={directory}/failing")
    return directory


@pytest.fixture(scope="module")
def knn(tmp_path_factory, no_plots):
    """On the images of the stored runs."""
    return train(tmp_path_factory.mktemp("knn") / "run", *KNN_ON_STORED)


def read_test_predictions(run):
    return read_csv(run / "predictions.csv").query("split == 'test'")


def compute_site_auroc(rows):
    """Return the mean AUROC over sites. Sites this small are weighted by their positive-negative pairs."""
    parts = [part for _, part in rows.groupby("site")]
    pairs = [part.label.value_counts().clip(upper=20).prod() for part in parts]
    return np.average([roc_auc_score(part.label, part.probability) for part in parts], weights=pairs)


def test_runs_are_averaged_within_sites_and_paired(sweep, tmp_path):
    table, page = run_compare(tmp_path, sweep)
    jobs = {"knn + pca features.components=2": "01", "knn + pca features.components=8": "23"}
    assert table.val_hard_auroc.is_monotonic_decreasing
    for row in table.itertuples():
        predictions = [read_test_predictions(sweep / job) for job in jobs[row.recipe]]
        aurocs, site = list(map(compute_site_auroc, predictions)), predictions[0].site.iloc[0]
        assert (row.runs, row.test_auroc, row.test_auroc_sd) == pytest.approx(
            (2, np.mean(aurocs), np.std(aurocs, ddof=1))
        )
        at_site = np.mean([compute_site_auroc(rows[rows.site == site]) for rows in predictions])
        assert getattr(row, f"test_site_{site}_auroc") == pytest.approx(at_site)
    second = table.iloc[1]
    assert second.auroc_difference_low <= second.auroc_difference <= second.auroc_difference_high
    for key in ("auroc", "f1", "hard_auroc"):
        assert second[f"{key}_difference"] == pytest.approx(table[f"test_{key}"].diff()[1])
    assert re.search(rf"test hard AUROC is .{abs(second.hard_auroc_difference):.3f} \(", get_headline(page))
    assert "failed: data.size=4" in page
    assert "Sites: " in page


def test_training_fraction_sweep_gives_a_learning_curve(knn, tmp_path):
    half = train(tmp_path / "half", *KNN_ON_STORED, "data.train_share=0.5")
    table, page = run_compare(tmp_path / "out", knn, half)
    assert table.paired.tolist() == ["leader", "on test"]
    assert "against the size of the training set" in page
    curve = table.sort_values("data.train_share")
    assert curve.train_images.tolist() == [(read_csv(run / "split.csv").split == "train").sum() for run in (half, knn)]
    assert curve.test_auroc.tolist() == pytest.approx([read_metrics(run)["test"]["auroc"] for run in (half, knn)])


def test_corrected_labels_are_paired_on_those_that_did_not_change(tmp_path):
    label_table = pd.DataFrame({"path": [f"{n}.png" for n in range(100)], "label": ["NORMAL", "PNEUMONIA"] * 50})
    write_image_tree(tmp_path, label_table.path)
    label_table.to_csv(tmp_path / "before.csv", index=False)
    before = train(tmp_path / "before", *QUICK_KNN, f"data.root={tmp_path}/before.csv")
    corrected = read_csv(before / "split.csv").query("label == 'NORMAL'").groupby("split").head(3).path
    label_table.loc[label_table.path.isin(corrected), "label"] = "PNEUMONIA"
    label_table.to_csv(tmp_path / "after.csv", index=False)
    after = train(tmp_path / "after", *QUICK_KNN, f"data.root={tmp_path}/after.csv", f"data.split_from={before}")

    table, page = run_compare(tmp_path / "out", after, "--baseline", before)
    kept = [read_test_predictions(run)[~read_test_predictions(run).path.isin(corrected)] for run in (after, before)]
    aurocs = [roc_auc_score(rows.label, rows.probability) for rows in kept]
    assert table.auroc_difference.dropna().tolist() == pytest.approx([aurocs[0] - aurocs[1]])
    assert "without the 3 images" in get_headline(page)


@requires_latex
def test_main_table_fits_an_a4_page(sweep, tmp_path):
    run_compare(tmp_path, sweep)
    assert not list_latex_errors(tmp_path, [tmp_path / "table.tex"])


def test_no_leader_across_different_data(sweep, knn, tmp_path):
    (tmp_path / "killed/.hydra").mkdir(parents=True)
    shutil.copytree(knn, tmp_path / "cut")
    (tmp_path / "cut/predictions.csv").write_text("path\n")
    table, page = run_compare(tmp_path / "out", sweep / "2", knn, tmp_path / "killed", tmp_path / "cut")
    assert table.paired.tolist() == ["not paired"] * 2
    assert "no leader" in get_headline(page)
    assert "unfinished" in page
    assert "damaged" in page


def test_folds_split_seeds_and_training_fractions_are_in_one_ranking(tmp_path):
    data = write_image_tree(
        tmp_path / "data", [f"{name}/{n}.png" for name in ("NORMAL", "PNEUMONIA") for n in range(20)]
    )
    directory = run_sweep(tmp_path / "sweep", *QUICK_KNN, f"data.root={data}", "data.fold=0,1")
    first, second = (set(read_csv(directory / f"{job}/split.csv").query("split == 'val'").path) for job in "01")
    assert not first & second
    train(directory / "other", *QUICK_KNN, f"data.root={data}", "data.split_seed=1", "data.train_share=0.8")
    table, page = run_compare(tmp_path / "out", directory)
    assert (sorted(table.runs), table.paired.tolist()) == ([1, 2], ["leader", "not paired"])
    assert "ranking is approximate" in page

    write_image_tree(data, [f"{name}/{n}.png" for name in ("PNEUMONIA", "NORMAL") for n in range(20)])
    replaced = train(tmp_path / "replaced", *QUICK_KNN, f"data.root={data}")
    assert "no leader" in get_headline(run_compare(tmp_path / "out", directory / "0", replaced)[1])


def test_held_out_sites_are_tabulated(sweep, tmp_path):
    sites = sorted(read_test_predictions(sweep / "2").site.unique())
    directory = run_sweep(tmp_path / "sweep", *QUICK_KNN, *SITES, f"data.test_site={','.join(sites)}")
    page = run_compare(tmp_path / "out", directory)[1]
    table, aurocs = (
        read_csv(tmp_path / "out/held_out.csv"),
        [compute_site_auroc(read_test_predictions(directory / job)) for job in "012"],
    )
    assert table.test_site.tolist() == sites
    assert table.test_auroc.tolist() == pytest.approx(aurocs)
    assert f"AUROC {np.mean(aurocs):.3f}" in get_headline(page)
    assert "Held out" in (tmp_path / "out/table.md").read_text()


@pytest.mark.parametrize("first", ["normal", "fungal"])
def test_three_classes_have_per_class_metrics(tmp_path, first):
    classes = [first, "b", "v"]
    names = ["data.labels.b='@bacterial'", "data.labels.v='<viral>'"]
    write_image_tree(tmp_path, [f"{n}.png" for n in range(60)])
    pd.DataFrame({"path": [f"{n}.png" for n in range(60)], "label": classes * 20}).to_csv(
        tmp_path / "a.csv", index=False
    )
    directory = run_sweep(
        tmp_path / "sweep", *QUICK_KNN, f"data.root={tmp_path}/a.csv", *names, "features.components=4,8"
    )
    table = run_compare(tmp_path / "out", directory)[0]
    for job, (_, row) in zip("01", table.sort_values("features.components").iterrows(), strict=True):
        rows = read_test_predictions(directory / job)
        assert row.test_macro_f1 == pytest.approx(f1_score(rows.label, rows.prediction, average="macro"))
        sensitivity = recall_score(rows.label, rows.prediction, labels=["<viral>"], average="macro")
        assert row["test_class_<viral>_accuracy"] == pytest.approx(sensitivity)
    for key in ("auroc", "f1"):
        assert table[f"{key}_difference"][1] == pytest.approx(table[f"test_{key}"].diff()[1])
    assert "<viral>" not in (tmp_path / "out/report.html").read_text()


def test_evaluations_are_grouped_by_test_set(knn, synthetic_data, tmp_path):
    sets = {"images": synthetic_data / "images", "two": FORMAT_1 / "images"}
    directories = {
        (run, name): tmp_path / f"all/{run.name}_{name}" for run in (knn, FORMAT_1 / "logistic") for name in sets
    }
    for (run, name), directory in directories.items():
        run_cli("evaluate", run, sets[name], "-o", directory, "--no-images", "--include-seen")
    old = directories[FORMAT_1 / "logistic", "two"]
    metrics = {key: value for key, value in read_metrics(old).items() if key not in ("evaluation", "data")}
    (old / "metrics.json").write_text(json.dumps(metrics | {"format": 1}))

    run_compare(tmp_path / "out", tmp_path / "all")
    table = read_csv(tmp_path / "out/evaluations.csv")
    assert table.groupby("test_set").n.agg(list).tolist() == [[80, 80], [2, 2]]  # both sets are called images
    for row in table.itertuples():
        rows = read_csv(f"{row.folder}/predictions.csv")
        assert row.auroc == pytest.approx(roc_auc_score(rows.label, rows.probability))
    assert "by test set" in run_compare(tmp_path / "out", tmp_path / "all", knn)[1]
    run_compare(tmp_path / "out", knn)
    assert not (tmp_path / "out/evaluations.csv").exists()


def test_roc_legend_has_the_auroc_of_the_table(sweep, tmp_path, monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "save", lambda figure, directory: figures.append(figure.figure))
    table = run_compare(tmp_path, sweep)[0]
    (figure,) = figures
    legend = [text.get_text().split()[-1] for text in figure.legends[0].get_texts()]
    assert legend == [f"{auroc:.3f}" for auroc in table.test_auroc]


def test_invalid_paths_are_rejected(knn, tmp_path):
    assert "no run or evaluation" in get_error_message("compare", tmp_path, "-o", tmp_path / "out")
    assert "would be overwritten" in get_error_message("compare", knn, "-o", knn)
