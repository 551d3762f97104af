"""Runs of the scikit-learn models, and of the autoencoder that provides their features."""

import pytest

import pneumo
from support import get_error_message, read_checkpoint, read_csv, read_metrics, run_sweep, train

pytestmark = pytest.mark.usefixtures("no_plots")
SMALL_AUTOENCODER = ["features=autoencoder", "data.size=32", "trainer.max_epochs=2"]


def assert_reloaded_predictions_match(run, synthetic_data):
    stored = read_csv(run / "predictions.csv")
    reloaded = pneumo.load(run / "checkpoints/best.ckpt").predict([synthetic_data / path for path in stored.path])
    assert reloaded.probability.to_numpy() == pytest.approx(stored.probability.to_numpy(), abs=1e-4)
    assert reloaded.prediction.fillna("").tolist() == stored.prediction.where(stored.unfamiliar == "", "").tolist()


@pytest.mark.parametrize(
    "options",
    [("model=logistic_gd",), ("model=knn", "features=pixels"), ("model=forest", "model.params.n_estimators=10")],
)
def test_search_selects_best_validation_f1_and_reloads(tmp_path, synthetic_data, options):
    run = train(tmp_path / "run", *options, f"data.root={synthetic_data}/lungs.csv")
    search = read_metrics(run)["search"]
    assert len(search["trials"]) > 3
    assert search["chosen"] == max(search["trials"], key=lambda trial: trial["val_f1"])["params"]
    assert_reloaded_predictions_match(run, synthetic_data)


def test_svm_searches_its_grid_on_pca_of_the_training_set(svm_run, synthetic_data):
    assert len(read_metrics(svm_run)["search"]["trials"]) == 8
    model, train_rows = pneumo.load(svm_run), read_csv(svm_run / "split.csv").query("split == 'train'")
    assert len(model.pipeline.arrays["components"]) == len(train_rows)  # PCA keeps one component per fitted image
    assert_reloaded_predictions_match(svm_run, synthetic_data)


def test_autoencoder_beats_the_mean_image(tmp_path):
    run = train(tmp_path / "run", "model=autoencoder", "data=demo", "data.size=32", "trainer.max_epochs=8")
    metrics = read_metrics(run)["val"]
    assert metrics["pca_error"] < metrics["error"] < metrics["mean_image_error"] / 2


def test_sweep_trains_one_autoencoder_and_rejects_leakage(tmp_path, synthetic_data):
    data = f"data.root={synthetic_data}/lungs.csv"
    directory = run_sweep(tmp_path / "sweep", "model=logistic,knn", data, *SMALL_AUTOENCODER)
    (autoencoder,) = directory.glob("autoencoder-*")
    weights = read_checkpoint(autoencoder)["state_dict"]["model.network.encoder.layers.0.weight"]
    for job in "01":
        assert read_checkpoint(directory / job)["state_dict"]["layers.0.weight"].equal(weights)
        assert_reloaded_predictions_match(directory / job, synthetic_data)
    options = ["model=knn", data, *SMALL_AUTOENCODER, f"features.run={autoencoder}"]
    assert read_metrics(train(tmp_path / "again", *options))["test"] == read_metrics(directory / "1")["test"]
    assert "was trained on" in get_error_message(
        "train", *options, "data.split_seed=1", f"hydra.run.dir={tmp_path}/leak"
    )


def test_folds_reject_autoencoder_trained_on_test_set(tmp_path, synthetic_data):
    rows = read_csv(synthetic_data / "lungs.csv").query("split == 'test'")
    rows.assign(path=f"{synthetic_data}/" + rows.path)[["path", "label"]].to_csv(tmp_path / "tested.csv", index=False)
    small = ["data.size=16", "data.crop=none", "logger=none"]
    overrides = ["model=autoencoder", f"data.root={tmp_path}/tested.csv", "trainer.max_epochs=1", "test=false"]
    autoencoder = train(tmp_path / "autoencoder", *overrides, *small)
    overrides = [
        "model=knn",
        "features=autoencoder",
        f"features.run={autoencoder}",
        f"data.root={synthetic_data}/lungs.csv",
    ]
    assert "was trained on" in get_error_message(
        "train", *overrides, *small, "folds=2", f"hydra.run.dir={tmp_path}/run"
    )
