import numpy as np
import pandas as pd
import pytest

from image_factory import draw_image, save_image
from pneumo.config.preprocessing import Preprocessing
from pneumo.data.masks import BoxMasks, load_masks
from pneumo.utils.errors import PneumoError

PREPROCESSING = Preprocessing(64)


def make_table(crop_box, **columns):
    row = {"path": "a.png", "target": 2, "width": 200, "height": 100, "crop_box": crop_box, "error": ""}
    return pd.DataFrame([row | columns])


@pytest.mark.parametrize("kind", ["mask", "boxes"])
def test_masks_and_boxes_follow_the_crop_box(tmp_path, kind):
    mask = np.zeros((100, 200), np.uint8)
    mask[20:52, 30:82] = 1
    save_image(tmp_path / "mask.png", mask)
    column = {kind: "mask.png" if kind == "mask" else [(30, 20, 52, 32)]}
    for left, top in [(50, 10), (0, 30), (130, 0)]:
        masks = load_masks(tmp_path, tmp_path, make_table((left, top, left + 64, top + 64), **column), PREPROCESSING)
        assert np.array_equal(masks[np.array([0])][0], mask[top : top + 64, left : left + 64])


def test_out_of_bounds_box_and_wrong_mask_size_are_rejected(tmp_path):
    save_image(tmp_path / "data/0.png", draw_image(0))
    with pytest.raises(PneumoError, match="outside its 200×100"):
        load_masks(tmp_path, tmp_path, make_table((0, 0, 200, 100), boxes=[(210, 0, 5, 5)]), PREPROCESSING)
    with pytest.raises(PneumoError, match="is 128×128, its image 200×100"):
        load_masks(tmp_path, tmp_path, make_table((0, 0, 200, 100), mask="data/0.png"), PREPROCESSING)


def test_small_box_keeps_one_pixel():
    boxes = [[(1000, 500, 2, 2)], [(2046, 2046, 2, 2)]]
    table = pd.DataFrame({"boxes": boxes, "width": 2048, "height": 2048, "crop_box": [(0, 0, 2048, 2048)] * 2})
    assert np.argwhere(BoxMasks(table, 256)[np.arange(2)]).tolist() == [[0, 62, 125], [1, 255, 255]]
