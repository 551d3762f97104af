"""Patch logits, their loss, and local normalization."""

import math

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter

from pneumo.data.sources.phantoms import draw_synthetic_image
from pneumo.models.layers import normalize_locally, standardize
from pneumo.models.lung_evidence import PatchLogits
from pneumo.modules.losses import compute_patch_loss


def test_image_logit_is_log_sum_exp_weighted_by_lungs():
    cells, lungs = torch.tensor([[[[4.0, -2.0], [9.0, 0.0]]]]), torch.tensor([[[[0.98, 0.98], [0.0, 0.0]]]])
    expected = 2 * math.log((math.exp(2) + math.exp(-1) + 0.02 * (math.exp(4.5) + 1)) / 2.04)
    assert PatchLogits(cells, lungs).pool_logits().item() == pytest.approx(expected)


def test_patch_loss_ignores_positive_without_box():
    cells = torch.zeros(2, 1, 2, 2, requires_grad=True)
    boxes = torch.stack([torch.tensor([[[1.0, 0], [0, 0]]]), torch.full((1, 2, 2), torch.nan)])
    loss = compute_patch_loss(cells, boxes)
    loss.backward()
    assert loss.item() == pytest.approx(math.log(2) * (3 + 1 + 1 + 1) / 4)
    assert cells.grad[0].sign().flatten().tolist() == [-1, 1, 1, 1] and not cells.grad[1].any()


def test_local_normalization_matches_scipy():
    images = standardize(torch.from_numpy(draw_synthetic_image(np.random.default_rng(0), True)[0]).float()[None, None])

    def compute_local_mean(values):
        blurred, inside = (
            gaussian_filter(array, 0.08 * 128, mode="constant", truncate=6) for array in (values, values * 0 + 1)
        )
        return blurred / inside

    gray = images[0, 0].numpy()
    detail = gray - compute_local_mean(gray)
    expected = detail / np.sqrt(compute_local_mean(detail**2) + 0.15**2) + gray / 2
    with torch.autocast("cpu", torch.bfloat16):
        actual = normalize_locally(images)[0, 0]
    np.testing.assert_allclose(actual, (expected - expected.mean()) / expected.std(), atol=1e-3)
