import shutil
import sys

import numpy as np
import pytest
from PIL import Image

from image_factory import draw_image, make_dicom, save_dicom, save_image
from pneumo import PneumoError, load
from pneumo.data.sources.phantoms import demo_table
from pneumo.inference.ood import OUTLIER, get_image_attributes
from pneumo.utils.files import write_atomically
from support import TINY, get_error_message, read_csv, read_metrics, run_cli, run_process, train


def test_predict_reproduces_the_run_from_a_moved_checkpoint(tmp_path, cnn_run, capsys):
    root = demo_table(900, 0, "lungs").parent
    shutil.copy(cnn_run / "checkpoints/best.ckpt", tmp_path / "a, [b].ckpt")
    run_cli("predict", tmp_path / "a, [b].ckpt", root / "images/test", "-o", tmp_path / "out.csv")
    table, stored = read_csv(tmp_path / "out.csv"), read_csv(cnn_run / "predictions.csv").query("split == 'test'")
    assert list(table)[:4] == ["path", "probability", "prediction", "error"]
    assert table.probability.to_numpy() == pytest.approx(stored.probability.to_numpy(), abs=1e-5)
    assert table.unfamiliar.tolist() == stored.unfamiliar.tolist()
    assert table.prediction.tolist() == stored.prediction.where(stored.unfamiliar == "", "").tolist()
    assert (table.unfamiliar != "").mean() <= 0.08
    assert table.threshold.to_numpy() == pytest.approx(read_metrics(cnn_run)["threshold"])
    assert f"PNEUMONIA from a probability of {read_metrics(cnn_run)['threshold']:.3f}" in capsys.readouterr().out


def test_unreadable_and_ood_files_get_reasons(tmp_path, cnn_run, monkeypatch, capsys):
    rng = np.random.default_rng(0)
    images = {
        "=fine.png": (draw_image(1), ""),
        "blank.png": (np.full((300, 300), 90, np.uint8), "blank"),
        "colour.png": (np.stack([draw_image(1), draw_image(2).T, 255 - draw_image(3)], -1), "colour picture"),
        "inverted.png": (255 - draw_image(1), "inverted"),
        "noise.png": (rng.integers(256, size=(32, 32), dtype=np.uint8), "no lungs found"),
        "side.png": (np.rot90(draw_image(1)).copy(), "on its side"),
        "upside.png": (draw_image(1)[::-1].copy(), "upside down"),
    }
    monkeypatch.chdir(tmp_path)
    for name, (pixels, _) in images.items():
        save_image(tmp_path / name, pixels)
    (tmp_path / "z.jpg").write_text("no image")
    assert "1 of the files" in get_error_message("predict", cnn_run, ".", "-o", "out.csv")
    table = read_csv("out.csv")
    assert table.unfamiliar.tolist() == [reason for _, reason in images.values()] + [""]
    assert table.path[0] == "./=fine.png"
    assert (table.prediction != "").tolist() == [True] + [False] * 7
    assert (table.probability != "").tolist() == [True] * 7 + [False]
    assert "not an image" in table.error[7]
    output = capsys.readouterr().out
    assert "8 files scored, 1 NORMAL, 6 abstained" in output
    assert "trained on 768 images of the synthetic demo set" in output
    assert "in doubt too" in output


def test_predict_overwrites_no_input(tmp_path, cnn_run):
    image = save_image(tmp_path / "in/a.png", draw_image(0))
    before = image.read_bytes()
    assert "is an input" in get_error_message("predict", cnn_run, image, "-o", image)
    assert "among the input" in get_error_message(
        "predict", cnn_run, image, "-o", tmp_path / "o.csv", "--heatmaps", image.parent
    )
    assert "no file or directory" in get_error_message(
        "predict", cnn_run, tmp_path / "typo.png", "-o", tmp_path / "o.csv"
    )
    truth = save_image(tmp_path / "masks/a.png", draw_image(0))
    assert "not an earlier result" in get_error_message(
        "predict", cnn_run, image, "-o", tmp_path / "o.csv", "--heatmaps", truth.parent
    )
    assert image.read_bytes() == truth.read_bytes() == before


def test_prevalence_shifts_odds_and_preserves_predictions(cnn_run, synthetic_data):
    original, rare = (load(cnn_run, prevalence=value).predict(synthetic_data / "images") for value in (None, 0.1))
    odds = [table.probability / (1 - table.probability) for table in (original, rare)]
    assert (odds[1] / odds[0]).to_numpy() == pytest.approx(1 / 9, rel=1e-6)
    assert rare.prediction.equals(original.prediction)
    strict = load(cnn_run, threshold=0.9).predict(synthetic_data / "images").query("unfamiliar == ''")
    assert ((strict.prediction == "PNEUMONIA") == (strict.probability >= 0.9)).all()
    with pytest.raises(PneumoError, match="between 0 and 1"):
        load(cnn_run, prevalence=10)


def test_paths_bytes_images_and_arrays_give_equal_probabilities(tmp_path, cnn_run):
    model, pixels = load(cnn_run), draw_image(3, True)
    file = save_image(tmp_path / "a.png", pixels)
    sources = [file, file.read_bytes(), Image.open(file), pixels, np.stack([pixels] * 3, -1)]
    expected = model.predict(str(file)).probability[0]
    assert model.predict(sources).probability.to_numpy() == pytest.approx(expected, abs=1e-5)
    assert [model.predict(source).probability[0] for source in sources] == pytest.approx([expected] * 5, abs=1e-5)
    assert len(model.predict(np.stack([pixels] * 2))) == len(model.explain([pixels, file])) == 2


def test_repeated_inputs_each_get_a_row(tmp_path, cnn_run):
    a, b = save_image(tmp_path / "in/a.png", draw_image(0)), save_image(tmp_path / "in/b.png", draw_image(1, True))
    model, expected_paths = load(cnn_run), [str(a), str(b), str(a)]
    assert model.predict([a, b, a]).path.tolist() == expected_paths
    assert [explanation.result["path"] for explanation in model.explain([a, b, a])] == expected_paths
    outputs = ["-o", tmp_path / "out.csv", "--heatmaps", tmp_path / "maps", "--report", tmp_path / "out.html"]
    run_cli("predict", cnn_run, a, b, a, *outputs)
    assert read_csv(tmp_path / "out.csv").path.tolist() == expected_paths
    assert sorted(file.name for file in (tmp_path / "maps").glob("*.png")) == ["a.png", "b.png"]


def test_probability_is_independent_of_the_batch(cnn_run):
    model, images = load(cnn_run), [draw_image(seed, seed % 2) for seed in range(37)]
    expected = model.predict(images).probability.to_numpy()
    assert [model.predict(image).probability[0] for image in images[:12]] == pytest.approx(expected[:12], abs=2e-6)
    assert model.predict(images[::-1]).probability.to_numpy() == pytest.approx(expected[::-1], abs=2e-6)


def test_a_transformation_is_named_only_if_its_inverse_is_in_distribution(cnn_run):
    model = load(cnn_run)
    clean = np.stack([draw_image(seed) for seed in range(4)])
    striped = (clean * np.where(np.arange(128) % 4 < 2, 1, 0.6)).astype(np.uint8)  # the thumbnail stays the same
    assert set(model.predict(striped).unfamiliar) == {OUTLIER}
    for reason, transform in {"inverted": np.invert, "upside down": np.flipud, "on its side": np.rot90}.items():
        reasons = model.predict([transform(image) for image in clean]).unfamiliar
        assert set(reasons) <= {reason, OUTLIER} and (reasons == reason).sum() >= 3
        chunk = next(model.iter_predictions([""] * 4, [transform(image) for image in striped]))
        assert set(chunk.table.unfamiliar) == {OUTLIER}
        assert reason in model.detect_ood(chunk.outputs, get_image_attributes(chunk.images), verify=False)


def test_concurrent_writers_use_separate_temporary_files(tmp_path, cnn_run):
    image, output = save_image(tmp_path / "in/a.png", draw_image(0)), tmp_path / "out/scores.csv"
    with write_atomically(output) as partial, partial.open("w") as file:
        run_cli("predict", cnn_run, image, "-o", output)
        file.write("the later writer's rows")
        file.flush()
        assert read_csv(output).path.tolist() == [str(image)]
    assert output.read_text() == "the later writer's rows"
    assert list(output.parent.iterdir()) == [output]


def test_age_and_view_are_checked_only_if_known_in_training(tmp_path, synthetic_data, svm_run):
    table = read_csv(synthetic_data / "lungs.csv").assign(
        path=lambda t: f"{synthetic_data}/" + t.path, age=4, view="AP"
    )
    table.to_csv(tmp_path / "labels.csv", index=False)
    run = train(tmp_path / "run", "model=knn", f"data.root={tmp_path}/labels.csv")
    pixels = np.asarray(Image.open(table.path[0]))
    tags = [{"PatientAge": "003Y"}, {"PatientAge": "060Y"}, {"ViewPosition": "PA"}, {"ViewPosition": "LL"}]
    files = [save_dicom(tmp_path / f"{n}.dcm", make_dicom(pixels, **tag)) for n, tag in enumerate(tags)]
    expected_reasons = ["", "an age that training lacked", "a view that training lacked", "lateral view"]
    assert load(run).predict(files).unfamiliar.tolist() == expected_reasons
    assert load(svm_run).predict(files).unfamiliar.tolist() == ["", "", "", "lateral view"]


def test_dicom_patient_tags_are_absent_from_outputs(tmp_path, capsys):
    for n in range(24):
        dataset = make_dicom(draw_image(n, n % 2), PatientID=f"SECRET{n // 2}", PatientName="SECRET^Name")
        save_dicom(tmp_path / "data" / ["NORMAL", "PNEUMONIA"][n % 2] / f"IMG{n}", dataset)
    run = train(tmp_path / "out/run", f"data.root={tmp_path}/data", *TINY[2:], "trainer.max_epochs=1")
    run_cli("predict", run, tmp_path / "data", "-o", tmp_path / "out/p.csv")
    run_cli("audit", tmp_path / "data", "-o", tmp_path / "out/audit")
    assert read_csv(run / "split.csv").groupby("patient").split.nunique().tolist() == [1] * 12
    assert not any(b"SECRET" in file.read_bytes() for file in (tmp_path / "out").rglob("*") if file.is_file())
    for n in range(24):  # other images of the same patients
        dataset = make_dicom(draw_image(100 + n, n % 2), PatientID=f"secret{n // 2}")
        save_dicom(tmp_path / "later" / ["NORMAL", "PNEUMONIA"][n % 2] / f"IMG{n}", dataset)
    command = ["evaluate", run, tmp_path / "later", "-o", tmp_path / "evaluated"]
    assert "secret" not in get_error_message(*command).lower()
    run_cli(*command, "--set", "patient_ids=shared")
    assert read_metrics(tmp_path / "evaluated")["test"]["n"] == read_metrics(run)["test"]["n"]
    assert "SECRET" not in capsys.readouterr().out


def test_help_does_not_import_torch():
    result = run_process([sys.executable, "-X", "importtime", "-m", "pneumo", "--help"])
    assert "predict" in result.stdout
    assert "typer" in result.stderr
    assert "torch" not in result.stderr


def test_label_table_input_suggests_evaluate(cnn_run, tmp_path):
    (tmp_path / "labels.csv").write_text("path,label\n")
    assert "pneumo evaluate" in get_error_message(
        "predict", cnn_run, tmp_path / "labels.csv", "-o", tmp_path / "out.csv"
    )
