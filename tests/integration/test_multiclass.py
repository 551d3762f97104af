"""Runs with more than two classes."""

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, f1_score, roc_auc_score

from image_factory import draw_image, save_image
from pneumo import load
from support import TINY, get_error_message, limit_perturbed_images, read_csv, read_metrics, run_cli, train

pytestmark = pytest.mark.usefixtures("no_plots")


def write_three_classes(root, names):
    """The second has a bright patch on the left, and the third one in the middle."""
    for n in range(150):
        pixels = draw_image(n)
        pixels[30:70, [slice(0), slice(25, 50), slice(52, 77)][n % 3]] = 230
        save_image(root / names[n % 3] / f"{n}.png", pixels)
    return root


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_three_classes(tmp_path_factory.mktemp("three_classes"), ["normal", "bacterial", "viral"])


@pytest.mark.parametrize("model", [(*TINY[2:], "trainer.max_epochs=8", "augment=none"), ("model=svm",), ("model=knn",)])
@limit_perturbed_images()
def test_three_classes_train_and_predict(tmp_path, data, model):
    run = train(tmp_path / "run", f"data.root={data}", *model)
    rows, metrics = read_csv(run / "predictions.csv").query("split == 'test'"), read_metrics(run)["test"]
    assert metrics["by_class"]["accuracy"] == pytest.approx(accuracy_score(rows.label, rows.prediction))
    assert metrics["by_class"]["macro_f1"] == pytest.approx(f1_score(rows.label, rows.prediction, average="macro"))
    assert metrics["accuracy"] == pytest.approx(accuracy_score(rows.label != "normal", rows.prediction != "normal"))
    assert metrics["by_class"]["accuracy"] > 0.8
    again = load(run).predict([data / path for path in rows.path])
    assert again.probability_viral.to_numpy() == pytest.approx(rows.probability_viral.to_numpy(), abs=1e-4)
    assert (again.probability_bacterial + again.probability_viral).to_numpy() == pytest.approx(again.probability)
    assert (1 - again.probability_normal).to_numpy() == pytest.approx(again.probability)


def test_classes_without_negative_class(tmp_path, synthetic_data):
    data = write_three_classes(tmp_path / "data", ["a", "b", "c"])
    run = train(tmp_path / "run", f"data.root={data}", *TINY[2:], "trainer.max_epochs=8", "augment=none")
    rows, model = read_csv(run / "predictions.csv").query("split == 'test'"), load(run)
    probabilities = rows[[f"probability_{name}" for name in "abc"]].to_numpy()
    assert read_metrics(run)["test"]["auroc"] == pytest.approx(
        roc_auc_score(rows.label, probabilities, multi_class="ovr")
    )
    assert (rows.prediction == np.array(list("abc"))[probabilities.argmax(1)]).all()
    heat = model.explain(data / "b/1.png").heatmap
    assert heat[30:70, 25:50].mean() > 2 * heat.mean()
    run_cli("evaluate", run, data, "-o", tmp_path / "out")
    assert read_metrics(tmp_path / "out")["test"]["by_class"] == read_metrics(run)["test"]["by_class"]
    assert "are not the model's" in get_error_message(
        "evaluate", run, synthetic_data / "images", "-o", tmp_path / "out"
    )
    run_cli("export", run, "-o", tmp_path / "m.onnx")
    actual = (
        pytest.importorskip("onnxruntime")
        .InferenceSession(tmp_path / "m.onnx")
        .run(["classes"], {"image": draw_image(0)[None, None] * np.float32(1)})
    )
    assert actual[0] == pytest.approx(model.predict(draw_image(0)).filter(like="probability_").to_numpy(), abs=5e-3)


@limit_perturbed_images()
def test_binary_model_on_three_classes(tmp_path, data, cnn_run):
    run_cli("evaluate", cnn_run, data, "-o", tmp_path / "out")
    assert read_metrics(tmp_path / "out")["test"]["positives"] / read_metrics(tmp_path / "out")["test"][
        "n"
    ] == pytest.approx(2 / 3, abs=0.02)
    run = train(tmp_path / "run", f"init={cnn_run}", f"data.root={data}", "trainer.max_epochs=1")
    assert load(run).module(load(run).example_input).shape == (1, 3)


def test_init_model_is_not_scored_on_another_disease(tmp_path, cnn_run, synthetic_data):
    data = [f"data.root={synthetic_data}/lungs.csv", "data.labels.PNEUMONIA=TUBERCULOSIS"]
    actual = read_metrics(train(tmp_path / "run", f"init={cnn_run}", *data, "trainer.max_epochs=1", "test=false"))
    assert actual["classes"] == ["NORMAL", "TUBERCULOSIS"] and "before" not in actual
    assert any("learns other classes" in note for note in actual["notes"])


@limit_perturbed_images()
def test_evaluate_and_recalibration_reject_mismatched_classes(tmp_path, data):
    run = train(tmp_path / "run", f"data.root={data}", "model=knn")
    assert "needs both classes" in get_error_message(
        "evaluate", run, data, "--set", "labels.normal=null", "-o", tmp_path / "out"
    )
    options = [f"init={run}", f"data.root={data}", "data.labels.viral=covid", "trainer.max_epochs=0"]
    assert "has the classes" in get_error_message("train", *options, f"hydra.run.dir={tmp_path}/other")
