"""The served and the saved prediction page, in Chromium."""

import base64
import io
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
import uvicorn
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from pydicom.uid import BasicTextSRStorage

from checkpoint_factory import FINDINGS, make_checkpoint
from image_factory import draw_image, make_dicom, save_dicom, save_image
from pneumo import load
from pneumo.checkpoints.metadata import InternalMetrics
from pneumo.data.sources.files import iter_image_files
from pneumo.inference.classifiers import NetworkClassifier
from pneumo.reporting.prediction_page import describe_predictions, render_prediction_page, write_prediction_page
from pneumo.serve.app import create_app
from pneumo.serve.middleware import AccessPolicy
from support import STORED_RUNS, get_error_message, read_csv, run_cli

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="there is no chromium on PATH")
expect.set_options(timeout=30_000)

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
MARKUP = "=<img src=x onerror=alert(1)>, 'é'.png"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: "Content Security" in message.text and errors.append(message.text))
    yield page
    page.close()
    assert not errors


@pytest.fixture
def files(tmp_path, monkeypatch):
    (tmp_path / "in").mkdir()
    monkeypatch.chdir(tmp_path / "in")
    save_image(tmp_path / "in" / MARKUP, draw_image(4, True))
    (tmp_path / "in/bad.jpg").write_text("no image")
    save_dicom(tmp_path / "in/clear.dcm", make_dicom(draw_image(0).astype(np.uint16) * 16, PatientName="Doe^Jane"))
    save_image(tmp_path / "in/negative.png", 255 - draw_image(1))
    return sorted((tmp_path / "in").iterdir())


@pytest.fixture
def server(cnn_run):
    command = [sys.executable, "-m", "pneumo", "serve", cnn_run, "--port", "0", "--threshold", "0.5"]
    environment = os.environ | {"PNEUMO_TOKEN": "s3cret"}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment
    ) as process:
        yield process
        process.kill()


def drop_files(page, files):
    """Drop `files` through the browser's input handling, as a drag from a file manager does."""
    session = page.context.new_cdp_session(page)
    data = {"items": [], "files": list(map(str, files)), "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": kind, "x": 200, "y": 200, "data": data})


def check_results(page):
    expect(page.locator("#status")).to_have_text("4 files, 1 NORMAL, 1 PNEUMONIA, 1 abstained, 1 not scored.")
    expect(page.locator("header")).to_contain_text(re.compile("not for diagnosis.*trained on.*AUROC.*SYNTHETIC", re.S))
    expect(page.locator("#messages")).to_contain_text("1 of the images is out of distribution")
    expect(page.locator("li.abstained")).to_contain_text("appears to be inverted")
    expect(page.locator("li.unreadable")).to_contain_text("not an image")
    page.get_by_label("Heatmap", exact=True).press("Home")
    expect(page.get_by_alt_text("Its heatmap").first).to_have_css("opacity", "0")
    page.locator("#order").select_option("highest score")
    page.locator("#search").fill("r")
    expect(page.locator("li h2")).to_have_text([MARKUP, "clear.dcm"])
    page.locator("#show").select_option("NORMAL")
    expect(page.locator("li h2")).to_have_text(["clear.dcm"])
    page.get_by_title("Enlarge").press("Enter")
    assert page.get_by_role("dialog").bounding_box()["width"] > 1000
    expect(page.get_by_role("dialog").get_by_alt_text("Its heatmap")).to_have_css("opacity", "1")
    page.keyboard.press("Escape")
    expect(page.get_by_title("Enlarge")).to_be_focused()
    page.locator("#search").fill("")
    page.locator("#show").select_option("all")
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_dropping_files_on_the_served_page(server, page, files, cnn_run, tmp_path):
    get_error_message("predict", cnn_run, ".", "-o", tmp_path / "expected.csv", "--threshold", "0.5")
    base_url = next(match[0] for line in server.stdout if (match := re.search(r"http://127.0.0.1:\d+/", line)))
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.on(
        "filechooser", lambda chooser: chooser.set_files(files[2])
    )  # early, as server_socket takes a moment to start
    page.goto(f"{base_url}?token=s3cret")
    drop_files(page, files)
    check_results(page)

    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").press("Enter")
    table, expected = read_csv(download.value.path()), read_csv(tmp_path / "expected.csv")
    assert table.drop(columns="probability").equals(expected.drop(columns="probability"))
    assert table.path[0] == f"./{MARKUP}"
    assert float(table.probability[0]) == pytest.approx(float(expected.probability[0]), abs=1e-5)

    page.get_by_role("button", name="Clear").press("Enter")
    expect(page.get_by_role("button", name="Choose files")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("#status")).to_have_text("1 file, 1 NORMAL.")
    page.get_by_role("button", name="Upside down").press("Enter")
    expect(page.locator("#status")).to_have_text("2 files, 1 NORMAL, 1 abstained.")
    assert all(url.startswith((base_url, "data:", "blob:")) for url in requests)

    server.send_signal(signal.SIGINT)
    assert server.communicate(timeout=60)[0] == ""  # no name, tag, token or traceback
    drop_files(page, files[:1])
    expect(page.locator("li.unreadable")).to_contain_text("does not respond")


def test_saved_page(page, files, cnn_run, tmp_path):
    get_error_message(
        "predict", cnn_run, ".", "-o", tmp_path / "o.csv", "--report", tmp_path / "o.html", "--threshold", "0.5"
    )
    page.goto((tmp_path / "o.html").as_uri())
    check_results(page)


@pytest.mark.parametrize(
    ("kind", "text", "images"), [("svm_run", "no heatmap", 1), ("lung_run", "of the image is in the mask", 3)]
)
def test_page_for_classical_and_segmentation_models(page, files, kind, text, images, request, tmp_path):
    run_cli(
        "predict", request.getfixturevalue(kind), files[2], "-o", tmp_path / "o.csv", "--report", tmp_path / "o.html"
    )
    page.goto((tmp_path / "o.html").as_uri())
    expect(page.locator("main")).to_contain_text(text)
    expect(page.locator("li img")).to_have_count(images)


def load_stored(name):
    return load(STORED_RUNS / "format2" / name)


@contextmanager
def serve_in_thread(model, port=0, token=None):
    app = create_app(load_stored(model) if isinstance(model, str) else model, AccessPolicy(token=token))
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", port)) as server_socket:
        thread = threading.Thread(target=server.run, args=[[server_socket]])
        port = server_socket.getsockname()[1]
        thread.start()
        try:
            yield port
        finally:
            server.should_exit = True
            thread.join()


def test_open_page_rejects_results_from_another_model(page, files):
    with serve_in_thread("svm") as port:
        page.goto(f"http://127.0.0.1:{port}/")
        drop_files(page, files[:1])
        expect(page.locator("li")).to_have_count(1)
    with serve_in_thread("svm", port):
        drop_files(page, files[2:3])
        expect(page.locator("li")).to_have_count(2)
    with serve_in_thread("unet", port):
        drop_files(page, files[3:])
        expect(page.locator("li.unreadable")).to_contain_text("now runs another model")
        with page.expect_download() as download:
            page.get_by_role("button", name="Download partial CSV").click()
        table = read_csv(download.value.path())
    assert (table.probability != "").tolist() == [True, True, False]
    assert "area" not in table


def download_csv(page, title="Download CSV"):
    with page.expect_download() as download:
        page.get_by_role("button", name=title).click()
    return read_csv(download.value.path())


def test_results_survive_server_restart(page, files):
    expected = load_stored("svm").predict(files[0]).probability[0]
    with serve_in_thread("svm") as port:
        page.goto(f"http://127.0.0.1:{port}/")
        drop_files(page, files[:2])
        expect(page.locator("li")).to_have_count(2)
    drop_files(page, files[2:])
    expect(page.get_by_role("button", name="Try again")).to_have_count(2)  # bad.jpg would fail again
    table = download_csv(page, "Download partial CSV")
    assert table.path.tolist() == [f"./{MARKUP}", "bad.jpg", "clear.dcm", "negative.png"]
    assert float(table.probability[0]) == pytest.approx(expected, abs=1e-5)
    assert ["does not respond" in error for error in table.error] == [False, False, True, True]

    order = page.locator("li h2").all_text_contents()
    with serve_in_thread("svm", port):
        page.get_by_role("button", name="Try again").last.press("Enter")
        expect(page.locator("li.unreadable")).to_have_count(2)
        expect(page.locator("li", has_text="clear.dcm")).to_be_focused()
        page.get_by_role("button", name="Try failed files again").click()
        expect(page.locator("li.unreadable h2")).to_have_text(["bad.jpg"])
    expect(page.locator("li h2")).to_have_text(order)
    expect(page.locator("#retry")).to_be_hidden()

    requests = []
    page.on("dialog", lambda dialog: (requests.append(dialog.type), dialog.dismiss()))
    page.evaluate("location.reload()")
    assert requests == ["beforeunload"]
    assert (download_csv(page).error != "").tolist() == [False, True, False, False]


def test_duplicate_names_focus_and_clear(page, tmp_path):
    scans = [save_image(tmp_path / f"study/{patient}/scan.png", draw_image(seed)) for seed, patient in enumerate("ab")]
    (tmp_path / "study/.DS_Store").write_text("no image")
    with serve_in_thread("svm") as port:
        page.goto(f"http://127.0.0.1:{port}/")
        for scan in scans:
            drop_files(page, [scan])
        expect(page.locator("li h2")).to_have_text(["scan.png (2)", "scan.png"])
        page.get_by_title("Enlarge").last.focus()
        drop_files(page, [tmp_path / "study"])
        expect(page.locator("li")).to_have_count(4)
        expect(page.get_by_title("Enlarge").last).to_be_focused()
        assert download_csv(page).path.tolist() == ["scan.png", "scan.png (2)", "study/a/scan.png", "study/b/scan.png"]

        page.locator("#show").select_option("not scored")
        page.locator("#search").fill("study")
        page.get_by_role("button", name="Clear").click()
        drop_files(page, scans[:1])
        expect(page.locator("li h2")).to_have_text(["scan.png"])


def test_browser_without_token_gets_login_form(page):
    with serve_in_thread("svm", token="s3cret") as port:
        assert page.goto(f"http://127.0.0.1:{port}/").status == 401
        for token, expected_text in {"guess": "not this server's token", "s3cret": "Choose files"}.items():
            page.get_by_label("Token").fill(token)
            page.keyboard.press("Enter")
            expect(page.locator("body")).to_contain_text(expected_text)


def test_abstentions_sort_after_predictions(page, tmp_path):
    probabilities = {"a": 0.99996, "b": 1.0, "c": 0.9993, "d": 0.00002, "abstained": 0.9998}
    table = pd.DataFrame(
        {
            "path": [str(save_image(tmp_path / f"{name}.png", draw_image(0))) for name in probabilities],
            "probability": probabilities.values(),
            "prediction": ["PNEUMONIA", "PNEUMONIA", "PNEUMONIA", "NORMAL", None],
            "error": "",
            "unfamiliar": ["", "", "", "", "no lungs found"],
            "threshold": 0.5,
        }
    )
    write_prediction_page(load_stored("cnn2"), table, [], tmp_path / "o.html", include_images=True)
    page.goto((tmp_path / "o.html").as_uri())
    abstained = page.locator("li.abstained")
    expect(abstained).to_contain_text("No lungs were found")
    expect(abstained.locator("img")).to_have_count(1)
    expect(abstained.locator(".bar")).to_have_count(0)
    expect(abstained).not_to_contain_text("Probability")
    for order in ("most informative first", "lowest score", "nearest the threshold", "highest score"):
        page.locator("#order").select_option(order)
        expect(page.locator("li").last).to_have_class("abstained")
    expect(page.locator("li")).to_contain_text([": over 0.999999,", ": 0.99996,", ": 0.999,", ": 0.00002,"])

    page.locator("#search").fill("d.png")
    page.get_by_label("Heatmap", exact=True).press("Home")
    page.goto("about:blank")
    page.go_back()
    expect(page.locator("#search")).to_have_value("d.png")
    expect(page.locator("li .prediction")).to_have_text(["NORMAL", "Abstained: out of distribution"])
    expect(page.get_by_alt_text("Its heatmap")).to_have_css("opacity", "0")


@pytest.mark.parametrize("has_patch_heatmaps", [False, True])
def test_legend_matches_heatmap_type_and_classes(page, has_patch_heatmaps, monkeypatch):
    monkeypatch.setattr(NetworkClassifier, "has_patch_heatmaps", has_patch_heatmaps)
    model = load_stored("cnn2").replace_metadata(classes=("NO_PNEUMONIA", "PNEUMONIA"))
    upload_config = {"maxBytes": 1}
    page.set_content(render_prediction_page(model, describe_predictions(model, 10, 5), upload_config=upload_config))
    legend = page.locator("#legend").inner_text()
    assert ("Blue: regions that support a prediction of NO_PNEUMONIA" in legend) != has_patch_heatmaps
    assert ("signs of PNEUMONIA" in legend and "fainter" in legend) == has_patch_heatmaps
    assert "normal" not in page.content().lower()


def test_header_describes_model_at_threshold_in_use():
    assert "It segments the lungs." in render_prediction_page(load_stored("unet"), [], upload_config={"maxBytes": 1})
    assert "normal" not in str(create_app(load_stored("svm"), AccessPolicy()).openapi()).lower()
    model = load_stored("svm")
    metrics = InternalMetrics(
        split="test", n=6, positive_probabilities=[0.1, 0.6, 0.7, 0.8], negative_probabilities=[0.1, 0.3]
    )
    model = model.replace_metadata(internal_metrics=metrics.replace(sensitivity=1.0), threshold=0.25)
    assert "at the threshold in use: sensitivity 75.0%, specificity 50.0%" in render_prediction_page(model, [])


@pytest.fixture
def multilabel_model(tmp_path):
    make_checkpoint("grad_cam").save(tmp_path / "multilabel.ckpt")
    return load(tmp_path / "multilabel.ckpt")


def read_pixels(image_locator):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(image_locator.get_attribute("src").split(",")[1]))), float)


def test_viewer_zooms_and_shows_each_finding(page, files, multilabel_model):
    explanations = {name: multilabel_model.explain(files[0], finding=name) for name in FINDINGS}
    with serve_in_thread(multilabel_model) as port:
        page.goto(f"http://127.0.0.1:{port}/")
        drop_files(page, files[:1])
        expect(page.locator("li summary")).to_have_text("Other findings: Effusion")
        expect(page.locator("#status")).to_contain_text("Other findings: 1 Effusion.")
        page.get_by_title("Enlarge").click()
        viewer = page.get_by_role("dialog")
        for name in ("Pleural thickening", "Effusion"):
            viewer.get_by_label("Finding").select_option(name)
            expect(viewer).to_contain_text(f"of {name}: {explanations[name].result[f'probability_{name}']:.3f}")
            pixels = read_pixels(viewer.get_by_alt_text("Its heatmap"))
            assert min(FINDINGS, key=lambda other: abs(pixels - explanations[other].overlay).mean()) == name
        viewer.get_by_role("switch").uncheck()
        expect(viewer.get_by_alt_text("Its heatmap")).to_be_hidden()
        width = viewer.get_by_alt_text("The radiograph").bounding_box()["width"]
        viewer.get_by_label("Zoom", exact=True).fill("4")
        assert viewer.get_by_alt_text("The radiograph").bounding_box()["width"] == pytest.approx(4 * width, rel=0.05)
    viewer.get_by_label("Finding").select_option("Pleural thickening")
    expect(viewer).to_contain_text("No heatmap: the server does not respond")
    expect(viewer.get_by_alt_text("Its heatmap")).to_have_count(0)


def test_synthetic_images_are_demonstrations_for_a_real_model(page, files, multilabel_model):
    model = multilabel_model.replace_metadata(synthetic=False)
    with serve_in_thread(model) as port:
        page.goto(f"http://127.0.0.1:{port}/")
        page.get_by_role("button", name="Upside down").click()
        drop_files(page, files[3:])
        expect(page.locator("#status")).to_have_text("2 files, 1 abstained, 1 synthetic.")
        expect(page.locator("#messages")).to_contain_text("1 of the images is out of distribution")
    item = page.locator("li.demonstration")
    expect(item).to_contain_text(re.compile("Demonstration: synthetic image.*Probability of Pneumonia.*abstains"))
    red, green, _ = read_pixels(item.get_by_alt_text("Its heatmap")).transpose(2, 0, 1)
    assert abs(red - green)[20:].max() > 30  # a heatmap, and not only an abstention's banner
    expect(page.locator("li.abstained img")).to_have_count(1)
    assert download_csv(page).path.tolist() == [files[3].name]


def test_dropped_directory_has_the_files_of_predict(page, tmp_path):
    study = tmp_path / "study"
    for name in ("a.png", "b/no_suffix.png", "__MACOSX/c.png", "heatmaps/d.png", "run/plots/e.png"):
        save_image(study / name, draw_image(0))
    (study / "b/no_suffix.png").rename(study / "b/no_suffix")
    (study / "run/.hydra").mkdir()
    for name in ("heatmaps/.pneumo-output", "Thumbs.db", "labels.csv", "corrupt.jpg", "README"):
        (study / name).write_text("no image")
    dicom = make_dicom(draw_image(0))
    save_dicom(study / "IM0001", dicom)
    del dicom.PixelData
    dicom.Modality, dicom.SOPClassUID = "SR", BasicTextSRStorage
    for name in ("report.dcm", "DICOMDIR"):
        save_dicom(study / name, dicom)
    with serve_in_thread("svm") as port:
        page.goto(f"http://127.0.0.1:{port}/")
        drop_files(page, [study])
        expect(page.locator("#status")).to_have_text(re.compile(r"^4 files.*Skipped 4 non-image files\.$"))
    assert sorted(download_csv(page).path) == sorted(
        str(file.relative_to(tmp_path)) for file in iter_image_files(study)
    )


def test_filter_reset_partial_csv_and_clear_confirmation(page, files):
    with serve_in_thread("svm") as port:
        page.goto(f"http://127.0.0.1:{port}/")
        page.locator("#show").select_option("not scored")
        page.locator("#search").fill("no such name")
        drop_files(page, files[2:3])
        expect(page.locator("li h2")).to_have_text(["clear.dcm"])

        page.route("**/predict?*", lambda route: None)  # the request stays pending
        drop_files(page, files[3:])
        with page.expect_download() as download:
            page.get_by_role("button", name="Download partial CSV").click()
        assert download.value.suggested_filename == "predictions-partial.csv"
        assert read_csv(download.value.path()).error.str.startswith("not scored yet").tolist() == [False, True]

        for action, expected_count in {"dismiss": 1, "accept": 0}.items():
            page.once("dialog", lambda dialog, action=action: getattr(dialog, action)())
            page.get_by_role("button", name="Clear").click()
            expect(page.locator("li")).to_have_count(expected_count)
