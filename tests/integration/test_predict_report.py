import json
import re

import pandas as pd
import pytest

from image_factory import draw_image, save_image
from pneumo.reporting import prediction_page
from support import get_error_message


def read_page_data(page):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page.read_text())[1])


def test_page_has_every_row_and_the_most_informative_images(tmp_path, cnn_run, monkeypatch):
    monkeypatch.setattr(prediction_page, "MAX_IMAGE_COUNT", 4)
    for seed in range(20):
        save_image(tmp_path / f"in/{seed:02}.png", draw_image(seed, seed % 2))
    save_image(tmp_path / "in/negative.png", 255 - draw_image(0))
    (tmp_path / "in/bad.png").write_text("no image")
    page, command = tmp_path / "new/out.html", ["predict", cnn_run, tmp_path / "in", "-o", tmp_path / "out.csv"]
    assert "1 of the files" in get_error_message(*command, "--report", page)

    data, table = read_page_data(page), pd.read_csv(tmp_path / "out.csv")
    embedded = pd.DataFrame(data["rows"], columns=data["columns"])
    assert embedded.path.tolist() == table.path.tolist()
    assert embedded.probability.tolist() == pytest.approx(table.probability.tolist(), nan_ok=True)
    predicted = table.dropna(subset="prediction")
    informative = {predicted.probability.idxmax(), predicted.probability.idxmin(), table.unfamiliar.first_valid_index()}
    assert {row for row, _ in data["images"]} == {
        *informative,
        (predicted.probability - predicted.threshold).abs().idxmin(),
    }
    assert not re.search(r"https?:|\bNaN\b", json.dumps(data["rows"])) and "://" not in page.read_text()

    get_error_message(*command, "--report", page, "--no-images")
    assert "base64" not in page.read_text() and read_page_data(page)["rows"] == data["rows"]


def test_report_overwrites_only_a_previous_prediction_page(tmp_path, cnn_run):
    image, csv = save_image(tmp_path / "scan.html", draw_image(0), format="PNG"), tmp_path / "out.html"
    (tmp_path / "mine.html").write_text("<p>Mine")
    (tmp_path / "training/.hydra").mkdir(parents=True)
    for page, reason in {
        image: "is an input",
        csv: "another result",
        cnn_run / "report.html": "reserved for the report",
        tmp_path / "training/report.html": "reserved for the report",
        tmp_path / "mine.html": "not an earlier result",
        tmp_path / "mine.html/page.html": "cannot write",
        tmp_path / "training": ".html file",
    }.items():
        before = page.is_file() and page.read_bytes()
        assert reason in get_error_message("predict", cnn_run, image, "-o", csv, "--report", page)
        assert (page.is_file() and page.read_bytes()) == before and not csv.exists()
    assert "needs --report" in get_error_message("predict", cnn_run, image, "-o", csv, "--no-images")


def test_page_with_only_unreadable_files(tmp_path, cnn_run):
    (tmp_path / "bad.png").write_text("no image")
    get_error_message(
        "predict", cnn_run, tmp_path / "bad.png", "-o", tmp_path / "o.csv", "--report", tmp_path / "o.html"
    )
    assert len(read_page_data(tmp_path / "o.html")["rows"]) == 1
