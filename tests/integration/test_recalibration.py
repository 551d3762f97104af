"""`init=RUN trainer.max_epochs=0` calibrates on every image outside the test set."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import recall_score

from pneumo import load
from pneumo.data.sources.phantoms import write_synthetic_dataset
from support import read_checkpoint, read_csv, read_metrics, train

pytestmark = pytest.mark.usefixtures("no_plots")

QUIET = ("logger=none", "report.images=false")


@pytest.fixture(scope="module")
def init_run(tmp_path_factory, synthetic_data, no_plots):
    overrides = [
        "model=logistic",
        "model.params.C=1",
        f"data.root={synthetic_data}/lungs.csv",
        "data.crop=none",
        *QUIET,
    ]
    return train(tmp_path_factory.mktemp("init") / "run", *overrides, "test=false")


@pytest.fixture(scope="module")
def new_table(tmp_path_factory):
    directory = tmp_path_factory.mktemp("new")
    write_synthetic_dataset(directory, 40, seed=7)
    rows = read_csv(directory / "lungs.csv")[["path", "label", "patient"]]
    rows.assign(path=f"{directory}/" + rows.path, patient="new-" + rows.patient).to_csv(
        directory / "new.csv", index=False
    )
    return directory / "new.csv"


def recalibrate(run_directory, init_run, label_table, *overrides):
    return train(
        run_directory, f"init={init_run}", f"data.root={label_table}", "trainer.max_epochs=0", *QUIET, *overrides
    )


def get_seen_keys(run_directory):
    return {
        key for record in read_checkpoint(run_directory)["metadata"]["training_fingerprints"] for key in record["keys"]
    }


def test_all_images_outside_the_test_set_calibrate(init_run, new_table, tmp_path, capsys):
    run = recalibrate(tmp_path / "run", init_run, new_table, "prevalence=validation")
    split = read_csv(run / "split.csv")
    val = split[split.split == "val"]
    assert set(split.split) == {"val", "test"} and len(split) == len(read_csv(new_table))
    assert f"\n{len(val)} val, {len(split) - len(val)} test images" in capsys.readouterr().out
    assert read_metrics(run)["val"]["n"] == len(val)
    assert set(split.digest) & get_seen_keys(run) == set(val.digest)

    model, labels = load(run), (val.label == "PNEUMONIA").to_numpy()
    assert model.metadata.calibration.prevalence == pytest.approx(labels.mean())
    assert recall_score(labels, model.predict(list(val.path)).probability >= model.threshold) >= 0.95
    assert np.mean(model.predict(list(split.path[split.split == "test"])).unfamiliar != "") < 0.25

    train(run, f"resume={run}", "test=false")
    assert read_csv(run / "split.csv").equals(split)


@pytest.mark.parametrize("overrides", [[], ["folds=2"]])
def test_training_images_of_the_init_model_do_not_calibrate(init_run, new_table, synthetic_data, tmp_path, overrides):
    known = read_csv(init_run / "split.csv").query("split == 'train'")
    known_rows = known[["path", "label", "patient"]].assign(path=f"{synthetic_data}/" + known.path)
    pd.concat([known_rows, read_csv(new_table)]).to_csv(tmp_path / "both.csv", index=False)
    run = recalibrate(tmp_path / "run", init_run, tmp_path / "both.csv", *overrides)
    split = read_csv(run / "split.csv")
    assert set(split.path[split.split != "train"]) == set(read_csv(new_table).path)
    if overrides:
        calibration_digests = set(
            read_checkpoint(run / "folds/0")["metadata"]["training_fingerprints"][0]["keys"]
        ) & set(split.digest)
        assert calibration_digests == set(split.digest[split.fold == "1"])
        assert set(split.digest) <= get_seen_keys(run)
