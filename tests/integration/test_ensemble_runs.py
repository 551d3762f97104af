"""Runs of model=ensemble."""

import numpy as np
import pytest

from image_factory import draw_image
from pneumo import load
from pneumo.models.factory import get_members
from support import TINY, get_error_message, read_checkpoint, run_cli, train

pytestmark = pytest.mark.usefixtures("no_plots")
NAMES = ["test_resnet", "test_vit"]
SMALL_ENSEMBLE = ["model=ensemble", "model.network.pretrained=false", *TINY[:2], "data.size=64", "trainer.max_epochs=1"]


def test_ensemble_trains_resumes_explains_and_fine_tunes(tmp_path):
    run = train(
        tmp_path / "run", *SMALL_ENSEMBLE, f"model.network.names=[{','.join(NAMES)}]", "model.flip_average=true"
    )
    run_cli("train", f"resume={run}", "trainer.max_epochs=2")
    assert len(read_checkpoint(run, "last")["history"]) == 2
    model, pixels = load(run), np.stack([draw_image(0), draw_image(1, True)])
    assert (
        np.maximum(
            *(model.compute_grad_cam_heatmaps(pixels, np.full(2, is_positive)) for is_positive in (True, False))
        ).max()
        == 1
    )
    tuned = train(tmp_path / "tuned", f"init={run}", *TINY[:2], "trainer.max_epochs=1", "optim.lr=1e-3")
    for before, after in zip(get_members(model.module), get_members(load(tuned).module), strict=True):
        max_change = (next(after.parameters()) - next(before.parameters())).abs().max()
        assert 0 < max_change < 0.01  # Adam moves a weight by about the learning rate at each step


def test_fixed_size_member_error_suggests_override(tmp_path):
    members = "model.network.names=[test_resnet,vit_tiny_patch16_224]"
    error = get_error_message(
        "train", *SMALL_ENSEMBLE, members, "data.early_size=32", "trainer.max_epochs=2", f"hydra.run.dir={tmp_path}/run"
    )
    assert "data.early_size=null" in error


@pytest.mark.parametrize(
    ("names", "message"),
    [("[]", "names must have at least 1"), ("resnet18", "names must be a valid list"), ("[resnet1]", "no network")],
)
def test_invalid_names_raise_one_line_error(tmp_path, names, message):
    error = get_error_message("train", *SMALL_ENSEMBLE, f"model.network.names={names}", f"hydra.run.dir={tmp_path}/run")
    assert message in error
    assert "\n" not in error
