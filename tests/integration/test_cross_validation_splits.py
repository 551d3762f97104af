"""The splits of a cross-validation, with scikit-learn models."""

import re
import shutil
from unittest import mock

import numpy as np
import pandas as pd
import pytest

from pneumo.data.sources.phantoms import write_synthetic_dataset
from pneumo.training import cross_validation, ood_detector
from support import (
    get_error_message,
    make_train_command,
    read_checkpoint,
    read_csv,
    read_metrics,
    run_cli,
    run_process,
    train,
)

pytestmark = pytest.mark.usefixtures("no_plots")
SMALL = ("folds=3", "data.crop=none", "logger=none")
LOGISTIC = (*SMALL, "model=logistic", "model.params.C=1")


@pytest.fixture(scope="module")
def label_table(tmp_path_factory):
    """Two sites, three classes and no test set."""
    directory = tmp_path_factory.mktemp("sheet")
    write_synthetic_dataset(directory, 70, seed=6, sites=2)
    rows = read_csv(directory / "lungs.csv").drop(columns=["split", "mask"])
    causes = np.where(pd.factorize(rows.patient)[0] // 2 % 3 == 0, "VIRAL", "BACTERIAL")
    rows.assign(label=rows.label.where(rows.label == "NORMAL", causes)).to_csv(directory / "images.csv", index=False)
    return directory / "images.csv"


@pytest.fixture(scope="module")
def logistic_run(tmp_path_factory, label_table):
    return train(
        tmp_path_factory.mktemp("folds") / "run", f"data.root={label_table}", *LOGISTIC, "optim.balance_classes=false"
    )


class InterruptedTest(Exception):
    pass


def test_ood_detector_uses_only_its_folds_perturbed_images(label_table, tmp_path):
    made, used = {}, []
    make, describe = cross_validation.make_perturbed_images, ood_detector.score_images

    def record_perturbed(*arguments):
        assert not made
        made.update(make(*arguments))
        return made

    def record_scored(model, images):
        used.append({row for row, image in made.items() if any(image is other for other in images)})
        return describe(model, images)

    def stop(run, *arguments):
        if len(used) < 3:
            return
        assert used == [set(data.samples.rows("train").index) for data in run.fold_data]
        raise InterruptedTest

    with (
        mock.patch.object(cross_validation, "make_perturbed_images", record_perturbed),
        mock.patch.object(ood_detector, "score_images", record_scored),
        mock.patch.object(
            cross_validation.CrossValidation, "_predict", stop
        ),  # the slow part, which is not in question
        pytest.raises(InterruptedTest),
    ):
        train(tmp_path / "run", f"data.root={label_table}", *LOGISTIC, "data.crop=lungs")


def test_threshold_warning_counts_smallest_fold(logistic_run):
    validation = read_csv(logistic_run / "validation.csv").merge(
        read_csv(logistic_run / "split.csv")[["path", "group"]]
    )
    per_fold = validation[validation.label != "NORMAL"].groupby("fold").group.nunique()
    assert f"rests on as few as {per_fold.min()} positive patient" in (logistic_run / "report.html").read_text()


def test_init_model_that_has_seen_all_images_is_rejected(logistic_run, label_table, tmp_path):
    settings = [f"init={logistic_run}", f"data.root={label_table}", "folds=3", "trainer.max_epochs=0"]
    assert "has seen all" in get_error_message("train", *settings, f"hydra.run.dir={tmp_path}/run")


def test_corrected_labels_keep_folds_and_are_paired(logistic_run, label_table, tmp_path):
    first = read_csv(logistic_run / "predictions.csv")
    assert set(first.split) == {"out_of_fold"} and sorted(first.path) == sorted(read_csv(label_table).path)
    assert len(read_metrics(logistic_run)["out_of_fold"]["sites"]) == 2
    rows = read_csv(label_table)
    rows.loc[rows.index[rows.label != "NORMAL"][:3], "label"] = "NORMAL"
    rows.to_csv(label_table.with_name("corrected.csv"), index=False)
    settings = [f"data.root={label_table.with_name('corrected.csv')}", f"data.split_from={logistic_run}"]
    second = train(tmp_path / "second", *settings, *LOGISTIC)
    assert read_csv(second / "predictions.csv").fold.equals(first.fold)
    assert "add folds=3" in get_error_message(
        "train", *settings, "model=logistic", "data.crop=none", f"hydra.run.dir={tmp_path}/x"
    )

    run_cli("compare", logistic_run, second, "-o", tmp_path / "comparison")
    page = (tmp_path / "comparison" / "report.html").read_text()
    assert "Its margin in out-of-fold" in page and re.search("3 (left out|excluded)", page)


def test_split_from_keeps_fold_validation_sets(label_table, tmp_path):
    def read_val_fingerprint(run, fold):
        return read_checkpoint(run / "folds" / fold)["metadata"]["splits"]["val"]

    settings = [f"data.root={label_table}", *LOGISTIC, "optim.balance_classes=false"]
    with mock.patch.object(cross_validation.CrossValidation, "evaluate", return_value=0.0):
        first = train(tmp_path / "first", *settings, "data.split_seed=3", "data.val_share=0.4")
        second = train(tmp_path / "second", *settings, f"data.split_from={first}")
    assert [read_val_fingerprint(second, fold) for fold in "012"] == [
        read_val_fingerprint(first, fold) for fold in "012"
    ]


def test_resume_without_fold_checkpoints_keeps_model(logistic_run, tmp_path):
    run = shutil.copytree(logistic_run, tmp_path / "run", ignore=shutil.ignore_patterns("folds"))
    model = (run / "checkpoints" / "best.ckpt").read_bytes()
    assert "which is missing" in get_error_message("train", f"resume={run}", "report.images=false")
    assert (run / "checkpoints" / "best.ckpt").read_bytes() == model


def test_launcher_runs_one_job_per_fold(logistic_run, tmp_path):
    done = run_process(
        make_train_command(f"rerun={logistic_run}", "launcher=joblib", f"hydra.run.dir={tmp_path / 'run'}")
    )
    assert done.returncode == 0, done.stderr
    assert "are those of" in (tmp_path / "run" / "train.log").read_text()
    for fold in range(3):
        assert f"Fold {fold}" in (tmp_path / "run" / "folds" / str(fold) / "train.log").read_text()


def test_each_fold_trains_separate_autoencoder(label_table, tmp_path):
    settings = [
        "model=knn",
        "features=autoencoder",
        "data.size=16",
        "trainer.max_epochs=1",
        "optim.balance_classes=false",
    ]
    with mock.patch.object(cross_validation.CrossValidation, "evaluate", return_value=0.0):
        run = train(tmp_path / "run", f"data.root={label_table}", "folds=2", "data.crop=none", "logger=none", *settings)
    folds = read_csv(run / "split.csv")
    for fold in range(2):
        seen = {
            key
            for record in read_checkpoint(run / "folds" / str(fold))["metadata"]["training_fingerprints"]
            for key in record["keys"]
        }
        assert set(folds.fold[folds.digest.isin(seen)]) == {1 - fold}
