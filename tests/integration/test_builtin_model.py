"""The built-in model, on synthetic images. Its accuracy on real radiographs is in docs/builtin.md."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from fastapi.testclient import TestClient
from PIL import Image, ImageOps
from sklearn.metrics import roc_auc_score

from pneumo import load
from pneumo.checkpoints import builtin
from pneumo.checkpoints.run_directory import RunDirectory
from pneumo.config.schema import DataConfig
from pneumo.data.fingerprints import match_training_fingerprints
from pneumo.data.samples import load_samples
from pneumo.data.sources.roots import open_sources
from pneumo.serve.app import create_app
from pneumo.serve.middleware import AccessPolicy
from support import get_error_message, limit_perturbed_images, read_checkpoint, read_csv, read_metrics, run_cli, train

pytestmark = pytest.mark.usefixtures("no_plots")
DISCLAIMER_TEXT = "not for diagnosis"
SMALL = ("data=demo", "data.demo.patients=40", "report.images=false", "logger=none")
SHORT_TRAINING = ("trainer.max_epochs=1", "data.size=48")


@pytest.fixture(scope="module", autouse=True)
def offline(tmp_path_factory):
    """Nothing may be fetched, not even from a cache, and nothing may be written beside the weights."""

    def read_modification_times():
        return {file: file.stat().st_mtime_ns for file in builtin.FILE.parent.iterdir()}

    before = read_modification_times()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("timm.models._builder.load_pretrained", lambda *_, **__: pytest.fail("it fetched weights"))
        patch.chdir(tmp_path_factory.mktemp("elsewhere"))
        yield
    assert read_modification_times() == before


@pytest.fixture(scope="module")
def fine_tuned_run(tmp_path_factory, offline, cache_directory):
    return train(tmp_path_factory.mktemp("fine_tuned_run") / "run", "init=builtin", *SMALL, *SHORT_TRAINING)


@pytest.fixture
def image_file(synthetic_data):
    return next(synthetic_data.glob("images/test/*/*.png"))


def test_display_shutters_are_applied():
    assert "apply_shutter" in load("builtin").metadata.preprocessing.steps


def test_pneumonia_is_the_first_finding():
    model = load("builtin")
    assert (model.findings[0], model.classes) == ("Pneumonia", ("NO_PNEUMONIA", "PNEUMONIA"))


def test_checkpoint_is_small_and_has_no_local_paths():
    stored = torch.load(builtin.FILE, weights_only=True)
    assert builtin.FILE.stat().st_size < 15e6
    assert set(stored) == {"format", "metadata", "state_dict"}
    assert stored["metadata"]["config"]["data"]["root"] == ["chest_xray", "adults/findings.csv"]
    assert not stored["metadata"]["synthetic"]


def test_every_predict_output_has_the_disclaimer(image_file, tmp_path, capsys):
    for _ in range(2):  # the second run overwrites the outputs of the first
        options = ["-o", tmp_path / "a.csv", "--report", tmp_path / "a.html", "--heatmaps", tmp_path / "maps"]
        run_cli("predict", "builtin", image_file, *options)
    table = read_csv(tmp_path / "a.csv")
    assert list(table)[:7] == ["path", "probability", "prediction", "error", "unfamiliar", "threshold", "use"]
    assert table.probability[0] == pytest.approx(load("builtin").predict(image_file).probability[0])
    heatmap = Image.open(tmp_path / "maps" / image_file.name)
    for text in (table.use[0], capsys.readouterr().out, (tmp_path / "a.html").read_text(), heatmap.text["Disclaimer"]):
        assert DISCLAIMER_TEXT in text


def test_heatmap_opacity_is_independent_of_the_prevalence():
    models = [load("builtin", prevalence=prevalence) for prevalence in (None, 0.05)]
    black, heatmap, scores = np.zeros((4, 4), np.uint8), np.ones((4, 4)), np.array([0.5])
    default, rare = (np.asarray(model.draw_overlay(black, heatmap, scores)[1]) for model in models)
    assert np.array_equal(default, rare)
    assert default[0, 0, 0] == int(150 * models[0].postprocess(scores[None])[0][0])


def test_service_has_the_disclaimer(image_file):
    client = TestClient(create_app(load("builtin"), AccessPolicy()), base_url="http://127.0.0.1")
    assert DISCLAIMER_TEXT in client.post("/predict", files={"file": image_file.read_bytes()}).json()["use"]
    assert "<title>pneumo: builtin" in client.get("/").text


def test_without_a_csv_the_results_are_printed(svm_run, image_file, tmp_path, capsys):
    Image.new("L", (100, 100)).save(tmp_path / "empty.png")
    (tmp_path / "text.png").write_text("no image")
    assert "1 of the files" in get_error_message("predict", svm_run, image_file, tmp_path)
    printed = capsys.readouterr().out
    assert printed.count("empty.png") == 1
    results = {Path(line.split()[0]).name: line for line in printed.splitlines() if line.strip()}
    expected = load(svm_run).predict(image_file).iloc[0]
    assert f" {expected.prediction}, probability of disease {expected.probability:.3f}"[:-1] in results[image_file.name]
    assert "abstained: blank" in results["empty.png"]
    assert "cannot be read" in results["text.png"]
    assert not list(Path().iterdir())


@limit_perturbed_images()
def test_builtin_evaluation_can_be_compared(svm_run, tmp_path, synthetic_data, capsys):
    for name, run in {"a": "builtin", "b": svm_run}.items():
        run_cli(
            "evaluate",
            run,
            synthetic_data / "lungs.csv",
            "--split",
            "test",
            "--no-images",
            "-o",
            tmp_path / "all" / name,
        )
        assert DISCLAIMER_TEXT in capsys.readouterr().out
        assert DISCLAIMER_TEXT in read_metrics(tmp_path / "all" / name)["use"]
    assert read_metrics(tmp_path / "all/a")["evaluation"]["run"].startswith("builtin@")
    assert DISCLAIMER_TEXT in read_csv(tmp_path / "all/a/predictions.csv").use[0]
    run_cli("compare", tmp_path / "all", "-o", tmp_path / "out")
    assert read_csv(tmp_path / "out/evaluations.csv").model.tolist() == ["builtin", "svm"]


def test_local_path_named_builtin_takes_precedence(svm_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(RunDirectory(svm_run).best, "builtin")
    assert load("builtin").name == "svm"
    Path("builtin").unlink()
    Path("builtin").mkdir()
    assert "shadows the shipped model" in get_error_message("export", "builtin", "-o", "a.onnx")
    shutil.copytree(svm_run, "builtin", dirs_exist_ok=True)
    assert load("builtin").name == "svm"


@pytest.mark.parametrize("key", ["resume", "rerun", "data.split_from", "lungs", "features.run"])
def test_options_that_require_a_run_reject_builtin(key, tmp_path):
    model = ["model=svm", "features=autoencoder"] if key == "features.run" else []
    message = get_error_message("train", f"{key}=builtin", *model, f"hydra.run.dir={tmp_path}")
    assert f"{key} cannot take builtin" in message


def test_compare_rejects_builtin(tmp_path):
    assert "pneumo evaluate builtin" in get_error_message("compare", "builtin", "-o", tmp_path)


def test_fine_tuned_run_resumes_in_another_directory_and_installation(fine_tuned_run, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(builtin, "FILE", Path(shutil.copy(builtin.FILE, tmp_path)))
    monkeypatch.chdir(tmp_path)
    Path("builtin").mkdir()  # must not shadow the pinned model
    train(tmp_path / "again", f"rerun={fine_tuned_run}")
    assert "are those of" in capsys.readouterr().out
    run_cli("train", "resume=again", "trainer.max_epochs=2")
    assert len(read_metrics(tmp_path / "again")["history"]) == 2
    assert not load("again").metadata.builtin


def test_resume_rejects_different_builtin_weights(fine_tuned_run, tmp_path, monkeypatch):
    run, original = shutil.copytree(fine_tuned_run, tmp_path / "run"), builtin.FILE
    later = torch.load(original, weights_only=True)
    later["metadata"]["threshold"] = 0.123
    torch.save(later, tmp_path / "later.ckpt")
    monkeypatch.setattr(builtin, "FILE", tmp_path / "later.ckpt")

    resume = ["train", f"resume={run}", "test=false"]
    assert "this pneumo ships builtin@" in get_error_message(*resume)
    assert "this pneumo ships builtin@" in get_error_message("train", f"rerun={run}", f"hydra.run.dir={tmp_path}/again")
    for other in ("builtin", tmp_path / "later.ckpt", fine_tuned_run):
        assert "is not that model" in get_error_message(*resume, f"init={other}")
    assert read_metrics(run) == read_metrics(fine_tuned_run)
    run_cli(*resume, f"init={original}")
    assert "test" not in read_metrics(run)


@limit_perturbed_images()
def test_cross_validated_recalibration_preserves_weights(tmp_path):
    run = train(tmp_path / "run", "init=builtin", "trainer.max_epochs=0", "folds=2", *SMALL, "test=false")
    shipped = torch.load(builtin.FILE, weights_only=True)["state_dict"]
    for name, values in read_checkpoint(run)["state_dict"].items():
        assert torch.equal(values, shipped[name][:1] if ".fc." in name else shipped[name])  # Pneumonia's logit
    assert read_metrics(run)["out_of_fold"]["n"] == (read_csv(run / "split.csv").split == "val").sum()


def list_training_images(real_data):
    """Return a sample of each class from Kermany's training directory."""
    return [file for name in ("NORMAL", "PNEUMONIA") for file in sorted(Path(real_data, "train", name).iterdir())[::60]]


def test_builtin_separates_its_real_training_images(real_data):
    files = list_training_images(real_data)
    table = load("builtin").predict(files)
    assert roc_auc_score([file.parent.name == "PNEUMONIA" for file in files], table.probability) > 0.97
    assert (table.unfamiliar != "").mean() < 0.1


def test_training_images_are_recognized_after_renaming_and_resizing(real_data, tmp_path):
    for number, file in enumerate(list_training_images(real_data)):
        (tmp_path / file.parent.name).mkdir(exist_ok=True)
        larger = ImageOps.grayscale(Image.open(file)).resize((700, 500))
        larger.save(tmp_path / file.parent.name / f"{number}.jpg")
    metadata = load("builtin").metadata
    samples = load_samples(open_sources(DataConfig(root=str(tmp_path), size=64)), metadata.preprocessing)
    assert np.mean(match_training_fingerprints(metadata.training_fingerprints, samples, samples.table) != "") > 0.95


@pytest.mark.parametrize(("disease", "is_kept"), [("PNEUMONIA", True), ("TUBERCULOSIS", False)])
@limit_perturbed_images()
def test_head_is_reinitialized_only_for_another_disease(tmp_path, synthetic_data, disease, is_kept):
    data = [
        f"data.root={synthetic_data}/lungs.csv",
        f"data.labels.PNEUMONIA={disease}",
        "report.images=false",
        "test=false",
    ]
    run = train(tmp_path / "run", "init=builtin", *data, *SHORT_TRAINING, "+trainer.max_steps=1")
    key = "model.network.backbone.fc.weight"
    builtin_weights = torch.load(builtin.FILE, weights_only=True)["state_dict"][key][:1]  # of Pneumonia
    # The first step of Adam moves a weight by at most the rate, which is still low.
    torch.testing.assert_close(
        read_checkpoint(run)["state_dict"][key], builtin_weights if is_kept else builtin_weights * 0, atol=5e-3, rtol=0
    )
    assert RunDirectory(run).read_config().optim.lr == load("builtin").config.optim.lr
