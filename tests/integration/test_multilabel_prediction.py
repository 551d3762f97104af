"""`predict`, `serve` and `export` with a multi-label model, against the binary model of each finding."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from fastapi.testclient import TestClient
from PIL import Image
from scipy.special import expit, logit

from checkpoint_factory import FINDINGS, make_checkpoint
from image_factory import draw_image, save_image
from pneumo import load
from pneumo.cli.app import _parse_source_config
from pneumo.serve.app import create_app
from pneumo.serve.middleware import AccessPolicy
from support import get_error_message, run_cli

FINDING_COLUMNS = [f"{key}_{name}" for name in FINDINGS for key in ("probability", "prediction")]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_checkpoint("grad_cam").save(tmp_path / "all.ckpt")
    make_checkpoint("grad_cam", "Effusion").save(tmp_path / "effusion.ckpt")
    save_image(tmp_path / "in/a.png", draw_image(4, True))
    save_image(tmp_path / "in/blank.png", draw_image(0) * 0)


def test_table_has_each_finding_and_abstention_blanks_every_prediction():
    for _ in range(2):  # the second command recognizes its own CSV
        run_cli("predict", "all.ckpt", "in", "-o", "out.csv")
    table = pd.read_csv("out.csv")
    assert list(table)[-7:] == ["threshold", *FINDING_COLUMNS]
    assert table.probability_Effusion.tolist() == pytest.approx(load("effusion.ckpt").predict("in").probability, 1e-5)
    assert table.probability.equals(table.probability_Pneumonia)
    assert table.filter(like="prediction").isna().to_numpy().tolist() == [[False] * 4, [True] * 4]
    table.assign(prediction_mine=1).to_csv("out.csv", index=False)
    assert "would be overwritten" in get_error_message("predict", "all.ckpt", "in", "-o", "out.csv")


def test_builtin_columns_keep_their_indices():
    table = load("all.ckpt").replace_metadata(builtin=True, synthetic=False).predict("in")
    assert list(table)[:7] == ["path", "probability", "prediction", "error", "unfamiliar", "threshold", "use"]


@pytest.mark.parametrize("finding", [None, "Effusion"])
def test_overrides_change_only_one_finding(finding):
    name = finding or "Pneumonia"
    before = load("all.ckpt").predict("in/a.png").iloc[0]
    shifted = load("all.ckpt", prevalence=0.1, finding=finding).predict("in/a.png").iloc[0]
    assert [key for key in FINDING_COLUMNS if shifted[key] != before[key]] == [f"probability_{name}"]
    assert shifted[f"probability_{name}"] == pytest.approx(expit(logit(before[f"probability_{name}"]) + logit(0.1)))
    for offset, expected in {1e-6: f"NO_{name.upper()}", -1e-6: name.upper()}.items():
        model = load("all.ckpt", threshold=before[f"probability_{name}"] + offset, finding=finding)
        assert model.predict("in/a.png")[f"prediction_{name}"][0] == expected


def test_finding_selects_the_heatmaps_and_the_summary(capsys):
    run_cli("predict", "all.ckpt", "in", "--heatmaps", "maps", "--finding", "effusion", "--report", "out.html")
    expected = load("effusion.ckpt").explain("in/a.png")
    assert np.abs(np.asarray(Image.open("maps/a.png"), int) - expected.overlay).max() <= 1
    actual = load("all.ckpt").explain("in/a.png", finding="Effusion")
    np.testing.assert_allclose(actual.heatmap, expected.heatmap, atol=1e-3)
    assert np.abs(load("all.ckpt").explain("in/a.png").heatmap - expected.heatmap).max() > 0.1
    output = "".join(capsys.readouterr())
    assert f"EFFUSION, probability of Effusion {expected.result['probability']:.3f}" in output
    assert "2 of 2 files scored, 1 EFFUSION, 1 abstained" in output
    assert re.search(r"Effusion +1 +0.200 *\nPleural thickening +0 +0.990", output)


def test_invalid_finding_is_rejected():
    assert "choose one of Pneumonia, Effusion" in get_error_message("predict", "all.ckpt", "in", "--finding", "Mass")
    assert "multi-label" in get_error_message("predict", "effusion.ckpt", "in", "--finding", "Effusion")
    assert "needs --threshold" in get_error_message("evaluate", "all.ckpt", "in", "-o", "out", "--finding", "Effusion")
    assert "lacks" in get_error_message("export", "all.ckpt", "-o", "model.onnx", "--finding", "Effusion")


@pytest.mark.parametrize(("value", "expected"), [("all", "all"), ("Mass", ["Mass"]), ("[A, 'B c']", ["A", "B c"])])
def test_set_accepts_findings_and_images(value, expected):
    config = _parse_source_config([f"findings={value}", "images=../pacs.2024"], None, None)
    assert (config.findings, config.images) == (expected, "../pacs.2024")


def test_response_has_each_finding(tmp_path):
    client = TestClient(create_app(load("all.ckpt"), AccessPolicy()), base_url="http://127.0.0.1")
    files = {"file": (tmp_path / "in/a.png").read_bytes()}
    row, expected = client.post("/predict", files=files).json(), load("all.ckpt").predict("in/a.png").iloc[0]
    assert {key: row[key] for key in FINDING_COLUMNS} == expected[FINDING_COLUMNS].to_dict()
    for query in ("finding=Effusion", "size=100", "pictures=true&finding=Mass", "pictures=true&size=9999"):
        assert client.post(f"/predict?{query}", files=files).status_code == 422


def test_onnx_model_of_folds_matches_predict(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    make_checkpoint("grad_cam", fold_count=2).save(tmp_path / "folds.ckpt")
    run_cli("export", "folds.ckpt", "-o", "model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    images = [draw_image(0), draw_image(4, True)]
    expected = load("folds.ckpt").predict(images)
    names = ["probability", *FINDING_COLUMNS]
    outputs = dict(zip(names, session.run(names, {"image": np.stack(images)[:, None].astype("f")}), strict=True))
    assert outputs["probability"] == pytest.approx(expected.probability.to_numpy(), abs=5e-3)
    for name in FINDINGS:
        assert outputs[f"probability_{name}"] == pytest.approx(expected[f"probability_{name}"].to_numpy(), abs=5e-3)
        assert outputs[f"prediction_{name}"].tolist() == (expected[f"prediction_{name}"] == name.upper()).tolist()
    thresholds = json.loads(session.get_modelmeta().custom_metadata_map["thresholds"])
    assert thresholds == {name: finding.threshold for name, finding in FINDINGS.items()}
