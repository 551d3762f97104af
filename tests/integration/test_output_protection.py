"""No command overwrites a file that it did not write."""

import shutil

import pytest

from pneumo.cli.predict import CSV_SIGNATURE
from pneumo.data.sources.phantoms import demo_table
from pneumo.inference.predictor import Predictor
from pneumo.utils.outputs import make_signature_check
from support import STORED_RUNS, get_error_message, limit_perturbed_images, read_csv, read_metrics, run_cli, train


def read_files(directory):
    return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}


@pytest.mark.parametrize("name", ["split.csv", "predictions.csv", "left_out.csv"])
def test_training_keeps_label_table_in_run_directory(tmp_path, synthetic_data, name):
    read_csv(synthetic_data / "lungs.csv").assign(path=lambda t: f"{synthetic_data}/" + t.path).to_csv(tmp_path / name)
    before = read_files(tmp_path)
    assert "overwritten" in get_error_message(
        "train", "model=knn", f"data.root={tmp_path / name}", f"hydra.run.dir={tmp_path}"
    )
    assert read_files(tmp_path) == before


@limit_perturbed_images()
def test_evaluate_replaces_only_unmodified_results(tmp_path, svm_run, synthetic_data):
    command = ["evaluate", svm_run, synthetic_data / "images", "-o", tmp_path]
    (tmp_path / "report.html").write_text("mine")
    assert "report.html would be overwritten" in get_error_message(*command)
    (tmp_path / "report.html").rename(tmp_path / "notes.html")
    run_cli(*command)
    run_cli(*command)
    assert "is an input" in get_error_message("evaluate", svm_run, tmp_path / "predictions.csv", "-o", tmp_path)
    with (tmp_path / "table.tex").open("a") as file:
        file.write("% my caption")
    before = read_files(tmp_path)
    assert "table.tex would be overwritten" in get_error_message(*command)
    assert read_files(tmp_path) == before


def test_output_directory_inside_data_is_not_class(tmp_path, synthetic_data, monkeypatch):
    monkeypatch.chdir(shutil.copytree(synthetic_data / "images/train", tmp_path / "data"))
    first = train(tmp_path / "data/outputs/first", "model=knn", "data.root=.")
    run_cli("evaluate", first, ".", "-o", "evaluation")
    second = train(tmp_path / "data/second", "model=knn", "data.root=.", "hydra.job.chdir=true")
    assert (first / "split.csv").read_text() == (second / "split.csv").read_text()


@limit_perturbed_images()
def test_evaluation_of_other_model_is_kept(tmp_path, synthetic_data):
    stored, images = STORED_RUNS / "format2", synthetic_data / "images"
    run_cli("evaluate", stored / "cnn2", images, "-o", tmp_path, "--no-images")
    before = read_files(tmp_path)
    for other in ([stored / "svm", images], [stored / "cnn2", images, "--split", "test"]):
        assert "holds the evaluation of another" in get_error_message("evaluate", *other, "-o", tmp_path)
    assert read_files(tmp_path) == before


@limit_perturbed_images()
def test_concurrent_evaluation_is_rejected(tmp_path, synthetic_data, monkeypatch):
    stored, score = STORED_RUNS / "format2", Predictor.score_pixels

    def score_after_other_command(*arguments, **options):
        monkeypatch.setattr(Predictor, "score_pixels", score)
        run_cli("evaluate", stored / "svm", synthetic_data / "images", "-o", tmp_path, "--no-images")
        return score(*arguments, **options)

    monkeypatch.setattr(Predictor, "score_pixels", score_after_other_command)
    message = get_error_message("evaluate", stored / "cnn2", synthetic_data / "images", "-o", tmp_path, "--no-images")
    assert "holds the evaluation of another" in message
    assert read_metrics(tmp_path)["evaluation"]["model"] == "svm"


@limit_perturbed_images()
def test_evaluation_of_earlier_release_is_recognized(tmp_path):
    stored = STORED_RUNS / "format2"
    directory = shutil.copytree(stored / "evaluation", tmp_path / "evaluation")
    label_table = shutil.copytree(demo_table(80, 0, "lungs", 2).parent, tmp_path / "phantoms") / "lungs.csv"
    options = [label_table, "-o", directory, "--no-images", "--include-seen"]
    assert "holds the evaluation of another" in get_error_message("evaluate", stored / "svm", *options)
    run_cli("evaluate", stored / "cnn2", *options)
    assert read_metrics(directory)["evaluation"]["include_seen"]


@pytest.mark.parametrize(
    ("header", "replaced"),
    [
        ("", True),
        ("path,probability,prediction,error,unfamiliar,threshold\r\n", True),
        ('path,probability,prediction,error,unfamiliar,probability_A,"probability_B, C",threshold\n', True),
        ("path,area,error,unfamiliar,trained_on\n", True),
        ("path,probability,prediction,error,unfamiliar,threshold,my_notes\n", False),
        ("path,label\n", False),
    ],
)
def test_predict_recognizes_its_csv_header(tmp_path, header, replaced):
    (tmp_path / "out.csv").write_bytes(header.encode())
    assert make_signature_check(CSV_SIGNATURE)(tmp_path / "out.csv") == replaced
