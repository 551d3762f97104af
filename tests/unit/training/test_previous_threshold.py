"""A finished run that is scored again keeps its predictions, even if calibration would now give another result."""

import numpy as np
import pandas as pd
import torch

from checkpoint_factory import FINDINGS, make_checkpoint
from pneumo.checkpoints.checkpoint import Checkpoint
from pneumo.checkpoints.metadata import Calibration, InternalMetrics
from pneumo.inference.loading import build_predictor
from pneumo.training.calibration import keep_previous_threshold


def test_refitted_calibration_does_not_change_the_predictions():
    source = make_checkpoint("grad_cam")
    previous = Checkpoint(source.metadata.replace(internal_metrics=InternalMetrics(split="val", n=1)), source.contents)
    stored_model, metadata = build_predictor(previous, torch.device("cpu")), previous.metadata
    for finding in FINDINGS:
        metadata = metadata.replace_finding(finding, calibration=Calibration(slope=2.0, intercept=-3.0), threshold=0.7)
    model, _ = keep_previous_threshold(stored_model.replace_metadata(**dict(metadata)), previous)
    scores = np.linspace(-20, 40, 121)[:, None].repeat(len(FINDINGS), 1)
    actual, expected = (pd.DataFrame(each.postprocessor.build_columns(scores)) for each in (model, stored_model))
    pd.testing.assert_frame_equal(actual, expected)
