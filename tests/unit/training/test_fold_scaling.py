"""The scale and the shifts with which a cross-validation averages the logits of its folds."""

import numpy as np
import pandas as pd
import pytest
import torch

from checkpoint_factory import FINDINGS, make_checkpoint
from pneumo.checkpoints.checkpoint import Checkpoint
from pneumo.inference.loading import build_predictor
from pneumo.training.calibration import fit_logit_scaling


def test_uncalibrated_folds_score_each_finding():
    source = make_checkpoint("grad_cam", fold_count=2)
    metadata = source.metadata.replace(config=source.metadata.config.model_copy(update={"calibrate": False}))
    scale, shifts = fit_logit_scaling(metadata, pd.DataFrame(), np.zeros((0, len(FINDINGS))))
    folds = [fold.contents | {"scale": scale, "shifts": shifts} for fold in source.folds]
    model = build_predictor(Checkpoint(metadata, {"folds": folds}), torch.device("cpu"))
    images = torch.rand(2, 1, 64, 64, generator=torch.Generator().manual_seed(0))
    expected = np.mean([member.compute_scores(images) for member in model.members], 0)
    for index, finding in enumerate(FINDINGS):
        assert model.select_finding(finding).compute_scores(images) == pytest.approx(expected[:, [index]], abs=1e-4)
