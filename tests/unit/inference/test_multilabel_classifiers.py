"""Each finding of a multi-label model behaves as a binary model with that finding's row of the head."""

import numpy as np
import pytest
import torch
from PIL import Image

from checkpoint_factory import FINDINGS, make_checkpoint
from image_factory import draw_image
from pneumo.checkpoints.metadata import Calibration
from pneumo.inference.inputs import to_images
from pneumo.inference.loading import build_predictor

PIXELS = np.stack([np.array(Image.fromarray(draw_image(seed, seed > 0)).resize((64, 64))) for seed in (0, 4)])


def build_model(*arguments):
    return build_predictor(make_checkpoint(*arguments), torch.device("cpu"))


@pytest.mark.parametrize(("kind", "fold_count"), [("patch", 0), ("grad_cam", 0), ("grad_cam", 2)])
def test_finding_equals_the_binary_model(kind, fold_count):
    model = build_model(kind, None, fold_count)
    scores = model.compute_scores(to_images(PIXELS))
    columns = model.postprocessor.build_columns(scores)
    assert scores.shape == (2, 3)
    for index, name in enumerate(list(FINDINGS)[:2]):
        binary, selected = build_model(kind, name, fold_count), model.select_finding(name)
        expected_scores = binary.compute_scores(to_images(PIXELS))
        expected_heatmaps = binary.compute_heatmaps(PIXELS, expected_scores)
        expected_columns = binary.postprocessor.build_columns(expected_scores)
        assert expected_heatmaps.max() == 1
        assert selected.fused_module is model.fused_module
        assert (selected.classes, selected.threshold) == (binary.classes, binary.threshold)
        assert selected.compute_scores(to_images(PIXELS)) == pytest.approx(expected_scores, abs=1e-4)
        np.testing.assert_allclose(selected.compute_heatmaps(PIXELS, expected_scores), expected_heatmaps, atol=1e-3)
        np.testing.assert_allclose(
            selected.compute_positive_heatmaps(PIXELS), binary.compute_positive_heatmaps(PIXELS), atol=1e-3
        )
        for suffix in (f"_{name}", "") if index == 0 else (f"_{name}",):
            assert columns[f"probability{suffix}"] == pytest.approx(expected_columns["probability"], abs=1e-4)
            assert columns[f"prediction{suffix}"].tolist() == expected_columns["prediction"].tolist()
        if index == 0:
            np.testing.assert_allclose(model.compute_heatmaps(PIXELS, scores), expected_heatmaps, atol=1e-3)


def test_demonstration_does_not_fade_the_heatmap():
    model = build_model("patch").replace_metadata(calibration=Calibration(intercept=-50))
    chunk = next(model.iter_predictions([""], [draw_image(4, True)]))
    for is_demonstration, expected in {False: 0, True: 150 * (255 - 60) / 255}.items():
        overlay = np.asarray(next(model.iter_explanations(chunk, is_demonstration=is_demonstration)).overlay, int)
        assert (overlay[..., 0] - overlay[..., 1])[20:].max() == pytest.approx(expected, abs=5)  # below any banner
