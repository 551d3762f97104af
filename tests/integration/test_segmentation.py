"""U-Net runs and their targets."""

import shutil

import numpy as np
import pytest
from PIL import Image

from image_factory import draw_image, make_dicom, save_dicom, save_image
from pneumo.config.preprocessing import Preprocessing
from pneumo.config.schema import SourceConfig
from pneumo.data.samples import load_samples
from pneumo.data.sources.roots import open_roots
from pneumo.utils.errors import PneumoError
from support import limit_perturbed_images, read_csv, read_metrics, run_cli, train

pytestmark = pytest.mark.usefixtures("no_plots")


def load_with_masks(source, image_size):
    return load_samples(
        open_roots([source], SourceConfig(), True), Preprocessing(image_size, ("squash", "stretch_range")), True
    )


def test_unet_beats_constant_mask(lung_run):
    metrics = read_metrics(lung_run)["test"]
    assert metrics["intervals"]["dice"][0] < metrics["dice"] < metrics["intervals"]["dice"][1]
    assert metrics["dice"] > max(0.88, metrics["constant_guess"]["dice"])


def test_masks_have_original_size(tmp_path, lung_run, synthetic_data):
    image = next(synthetic_data.glob("images/test/NORMAL/*"))
    save_image(tmp_path / "in/sub/a.jpg", Image.open(image).resize((500, 300)))
    run_cli("predict", lung_run, tmp_path / "in", "-o", tmp_path / "out.csv", "--masks", tmp_path / "masks")
    mask = np.asarray(Image.open(tmp_path / "masks/sub/a.png"))
    truth = np.asarray(Image.open(synthetic_data / "lungs/test/NORMAL" / image.name).resize((500, 300)))
    table = read_csv(tmp_path / "out.csv")
    assert set(np.unique(mask)) == {0, 255}
    assert 2 * (truth & (mask > 0)).sum() / (truth.sum() + (mask > 0).sum()) > 0.85
    assert list(table)[:3] == ["path", "area", "error"]
    assert table.area[0] == pytest.approx((mask > 0).mean(), abs=0.01)


def test_lung_masking_removes_signal(tmp_path, cnn_run, lung_run):
    run = train(tmp_path / "run", f"init={cnn_run}", "data=demo", "trainer.max_epochs=0", f"lungs={lung_run}")
    metrics = read_metrics(run)["test"]
    assert metrics["lungs"]["heatmap_share"] > metrics["lungs"]["area_share"]
    assert metrics["lungs"]["auroc_hidden"] < 0.65 < metrics["auroc"]
    assert metrics["checks"]["border_only"]["auroc"] < 0.65


def test_missing_and_mismatched_masks_are_named(tmp_path, synthetic_data):
    shutil.copytree(synthetic_data / "images/test/NORMAL", tmp_path / "images")
    shutil.copytree(synthetic_data / "lungs/test/NORMAL", tmp_path / "masks")
    victim = next((tmp_path / "masks").iterdir())
    save_image(victim, np.zeros((10, 20), np.uint8))
    with pytest.raises(PneumoError, match=f"{victim.name} is 20×10"):
        load_with_masks(tmp_path, 64)
    victim.unlink()
    with pytest.raises(PneumoError, match=f"no mask .* images/{victim.name}"):
        load_with_masks(tmp_path, 64)


def test_rsna_boxes_become_masks(tmp_path):
    for seed, patient in enumerate(["aa", "bb"]):
        save_dicom(tmp_path / f"stage_2_train_images/{patient}.dcm", make_dicom(draw_image(seed)[:64].copy()))
    labels = tmp_path / "labels.csv"
    labels.write_text("patientId,x,y,width,height,Target\naa,0,0,32,32,1\nbb,,,,,0\naa,96.0,48,32,16,1\n")
    samples = load_with_masks(labels, 256)
    assert samples.table.patient.tolist() == ["", ""]  # its patientId names the image
    assert samples.masks[np.arange(2)][:, 32::64, 32::64].tolist() == [
        [[1, 0, 0, 0], [1, 0, 0, 0], [0, 0, 0, 0], [0, 0, 0, 1]],
        [[0] * 4] * 4,
    ]
    labels.write_text("patientId,x,y,width,height,Target\naa,500,0,32,32,1\nbb,,,,,0\n")
    with pytest.raises(PneumoError, match="lies outside"):
        load_with_masks(labels, 256)


@limit_perturbed_images()
def test_min_area_limits_false_positive_rate(tmp_path, lung_run):
    """A model of lungs outlines something everywhere, so only the gate keeps it from false positives."""
    options = [
        f"init={lung_run}",
        "data=demo",
        "data.demo.masks=opacities",
        "data.demo.seed=3",
        "data.demo.patients=200",
    ]
    metrics = read_metrics(train(tmp_path / "run", *options, "trainer.max_epochs=0", "false_alarms=0.2", "test=false"))[
        "val"
    ]
    assert 0.1 < metrics["false_alarms"] / metrics["empty_targets"] <= 0.2
