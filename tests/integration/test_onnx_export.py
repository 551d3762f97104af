import sys

import numpy as np
import pytest
from PIL import Image

from image_factory import draw_image
from pneumo import load
from support import get_error_message, read_metrics, run_cli


def test_onnx_model_matches_predict_on_unprocessed_images(tmp_path, cnn_run, svm_run, synthetic_data):
    onnxruntime = pytest.importorskip("onnxruntime")
    run_cli("export", cnn_run, "-o", tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert float(session.get_modelmeta().custom_metadata_map["threshold"]) == read_metrics(cnn_run)["threshold"]
    small = [draw_image(n, n % 2) for n in range(6)] + [draw_image(0)[::-1]]
    halves = [draw_image(n)[:64] for n in range(4)]
    large = [np.pad(np.asarray(Image.fromarray(draw_image(9)).resize((700, 500))), 40).astype(np.uint16) * 16]
    for images in (small, halves, large):
        expected = load(cnn_run).predict(images)
        probability, unfamiliar = session.run(None, {"image": np.stack(images)[:, None].astype(np.float32)})
        assert probability == pytest.approx(expected.probability.to_numpy(), abs=5e-3)
        assert unfamiliar.tolist() == (expected.unfamiliar != "").tolist()
    assert "only neural" in get_error_message("export", svm_run, "-o", tmp_path / "svm.onnx")
    (tmp_path / "theirs.onnx").write_text("somebody's model")
    assert "not an earlier result" in get_error_message("export", cnn_run, "-o", tmp_path / "theirs.onnx")


@pytest.mark.parametrize("module", ["onnx", "onnxscript", "onnxruntime"])
def test_export_without_the_onnx_extra_names_its_requirements(tmp_path, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    message = get_error_message("export", "builtin", "-o", tmp_path / "model.onnx")
    assert "requires Python 3.14 and the onnx extra" in message
    assert not list(tmp_path.iterdir())
