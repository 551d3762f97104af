import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score

from image_factory import save_image
from support import get_error_message, limit_perturbed_images, read_csv, read_metrics, run_cli

pytestmark = pytest.mark.usefixtures("no_plots")


@limit_perturbed_images()
def test_evaluate_uses_stored_threshold_and_reports_subgroups(tmp_path, cnn_run, synthetic_data):
    table = read_csv(synthetic_data / "lungs.csv").assign(path=lambda t: f"{synthetic_data}/" + t.path)
    table = table.assign(sex=np.where(table.index % 3, "f", "<i>M"), age=np.where(table.index % 2, "018M", "45"))
    table.to_csv(tmp_path / "labels.csv", index=False)
    run_cli("evaluate", cnn_run, tmp_path / "labels.csv", "-o", tmp_path / "out", "--no-images")
    metrics, rows = read_metrics(tmp_path / "out"), table.merge(read_csv(tmp_path / "out/predictions.csv"), on="path")
    groups = {(group["by"], group["value"]): group for group in metrics["test"]["subgroups"]}
    women = rows[rows.sex == "f"]
    assert (metrics["threshold"], metrics["test"]["trained_on"]) == (read_metrics(cnn_run)["threshold"], 0)
    assert groups["sex", "F"]["auroc"] == pytest.approx(roc_auc_score(women.label_x, women.probability))
    assert groups["age", "0–5"]["n"] == groups["age", "40–59"]["n"] == 40
    page = (tmp_path / "out/report.html").read_text()
    assert "<I>" not in page
    assert "image/jpeg" not in page
    assert "image/jpeg" in (cnn_run / "report.html").read_text()


@limit_perturbed_images()
def test_evaluate_excludes_near_duplicates_of_training_images(tmp_path, svm_run, synthetic_data):
    for number, file in enumerate(sorted(synthetic_data.glob("images/*/*/*"))):
        save_image(
            tmp_path / "copy" / file.parent.name / f"{number}.jpg", Image.open(file).resize((200, 180)), quality=90
        )
    counts = read_csv(svm_run / "split.csv").split.value_counts()
    run_cli("evaluate", svm_run, tmp_path / "copy", "-o", tmp_path / "out")
    metrics = read_metrics(tmp_path / "out")["test"]
    assert [metrics[key] for key in ("trained_on", "tuned_on", "n")] == counts[["train", "val", "test"]].tolist()
    assert f"was trained on {counts['train']} of these 80" in (tmp_path / "out/report.html").read_text()
    run_cli("evaluate", svm_run, tmp_path / "copy", "-o", tmp_path / "out", "--include-seen")
    assert read_metrics(tmp_path / "out")["test"]["n"] == 80
    assert "External validation" not in (tmp_path / "out/report.html").read_text()
    assert "too few" in get_error_message(
        "evaluate", svm_run, synthetic_data / "images", "--split", "train", "-o", tmp_path / "out"
    )


@limit_perturbed_images()
def test_test_split_of_the_training_data_is_not_external(tmp_path, svm_run, synthetic_data):
    run_cli("evaluate", svm_run, synthetic_data / "images", "--split", "test", "-o", tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "Internal evaluation of" in page and "External validation" not in page


@limit_perturbed_images()
def test_evaluate_summary_compares_with_baseline(tmp_path, cnn_run, synthetic_data):
    swapped = ["--set", "labels.NORMAL=PNEUMONIA", "--set", "labels.PNEUMONIA=NORMAL"]
    run_cli("evaluate", cnn_run, synthetic_data / "images", *swapped, "-o", tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert 'class="summary bad"><strong>' in page and "Worse than guessing" in page
    assert f", sensitivity {read_metrics(cnn_run)['test']['sensitivity']:.1%}" in page
    assert "The probabilities differ from the observed frequencies" in page
