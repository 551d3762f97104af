"""Training with data.findings, and init= between multi-label and binary runs."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import recall_score

from image_factory import draw_image, save_image
from pneumo import load
from support import get_error_message, limit_perturbed_images, read_csv, read_metrics, train

pytestmark = pytest.mark.usefixtures("no_plots")
SMALL = ["data.size=32", "data.batch_size=8", "data.crop=none", "model.network.hidden=[16]", "trainer.min_samples=0"]
QUIET = ["report.images=false", "logger=none"]
RECALIBRATE = ["trainer.max_epochs=0", *QUIET]


def write_table(directory, first_seed):
    """Write 80 images. Pneumonia (unknown for every fifth) is a bright top, and Effusion a bright bottom."""
    rows = []
    for index in range(80):
        has_pneumonia, has_effusion = index % 2, index // 2 % 2
        pixels = np.array(draw_image(first_seed + index, False))
        if has_pneumonia:
            pixels[: len(pixels) // 5] = 255
        if has_effusion:
            pixels[-len(pixels) // 5 :] = 255
        save_image(directory / f"{index}.png", pixels)
        rows.append((f"{index}.png", has_pneumonia if index % 5 else None, has_effusion))
    table = pd.DataFrame(rows, columns=["path", "Pneumonia", "Effusion"]).convert_dtypes()
    table.to_csv(directory / "findings.csv", index=False)
    labels = table.Effusion.map({0: "NO_EFFUSION", 1: "EFFUSION"})
    table[["path"]].assign(label=labels).to_csv(directory / "effusion.csv", index=False)
    return directory


@pytest.fixture(scope="module")
@limit_perturbed_images()
def run(tmp_path_factory, no_plots):
    data = write_table(tmp_path_factory.mktemp("first"), 0)
    overrides = [f"data.root={data}/findings.csv", "data.findings=all", "trainer.max_epochs=25", "augment=none"]
    return train(tmp_path_factory.mktemp("multilabel") / "run", *SMALL, *QUIET, *overrides)


@pytest.fixture(scope="module")
def other_data(tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("second"), 1000)


def compute_rank_correlation(first, second):
    return first.corr(second, method="spearman")


def test_each_finding_is_learned_and_reaches_its_target_sensitivity(run):
    val = read_csv(run / "predictions.csv").query("split == 'val'")
    for finding in ("Pneumonia", "Effusion"):
        known, positive = val[val[f"label_{finding}"] != ""], finding.upper()
        assert recall_score(known[f"label_{finding}"], known[f"prediction_{finding}"], pos_label=positive) >= 0.95
        assert read_metrics(run)["test"]["findings"][finding]["auroc"] > 0.9
    assert read_csv(run / "split.csv").query("split == 'train'").label.eq("").any()


@limit_perturbed_images()
def test_recalibration_on_binary_data_keeps_the_finding_that_its_classes_name(run, other_data, tmp_path):
    model = load(train(tmp_path / "run", f"init={run}", f"data.root={other_data}/effusion.csv", *RECALIBRATE))
    assert model.metadata.findings == ()
    before = load(run).predict(other_data).probability_Effusion
    assert compute_rank_correlation(model.predict(other_data).probability, before) == pytest.approx(1)


@limit_perturbed_images()
def test_folds_follow_the_findings_of_the_init_model_by_name(run, other_data, tmp_path):
    overrides = [f"data.root={other_data}/findings.csv", "data.findings=[Effusion,Pneumonia]", "folds=2"]
    schedule = ["trainer.max_epochs=1", "trainer.min_samples=0", "optim.lr=1e-9"]
    tuned = train(tmp_path / "run", f"init={run}", *overrides, *schedule, *QUIET)
    before, after = (load(path).predict(other_data) for path in (run, tuned))
    assert after.probability.equals(after.probability_Effusion)
    for column in ("probability_Effusion", "probability_Pneumonia"):
        assert compute_rank_correlation(after[column], before[column]) > 0.999


def test_recalibration_cannot_add_a_finding(run, other_data, tmp_path):
    table = pd.read_csv(other_data / "findings.csv").rename(columns={"Effusion": "Edema"})
    table.assign(path=f"{other_data}/" + table.path).to_csv(tmp_path / "edema.csv", index=False)
    overrides = [f"init={run}", f"data.root={tmp_path}/edema.csv", "data.findings=all", *RECALIBRATE]
    assert "no output for Edema" in get_error_message("train", *overrides, f"hydra.run.dir={tmp_path}/run")


@limit_perturbed_images()
def test_calibrate_false_keeps_the_networks_probabilities(run, other_data, tmp_path):
    overrides = [f"data.root={other_data}/findings.csv", "data.findings=all", "calibrate=false", "threshold=0.5"]
    model = load(train(tmp_path / "run", f"init={run}", *overrides, *RECALIBRATE))
    (chunk,) = model.iter_predictions(["0.png"], [other_data / "0.png"])
    probabilities = chunk.table[["probability_Pneumonia", "probability_Effusion"]].to_numpy(float)
    assert probabilities == pytest.approx(1 / (1 + np.exp(-chunk.outputs.scores)), abs=1e-6)


@limit_perturbed_images()
def test_finding_threshold_applies_after_the_first_finding(run, other_data, tmp_path):
    overrides = [f"init={run}", f"data.root={other_data}/findings.csv", "finding_threshold=0.25", *RECALIBRATE]
    assert "data.findings is not set" in get_error_message("train", *overrides, f"hydra.run.dir={tmp_path}/binary")
    model = load(train(tmp_path / "run", *overrides, "data.findings=all", "threshold=0.75"))
    assert model.thresholds == {"Pneumonia": 0.75, "Effusion": 0.25}
