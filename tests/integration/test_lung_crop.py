"""The lung crop in training and prediction, and `pneumo train-finder`."""

import pytest
import torch
from PIL import Image

from image_factory import draw_image, save_image
from lung_support import CROPPING, detect_incomplete_lungs, draw_lines, embed_in_screenshot
from pneumo import load
from pneumo.cli.hydra_app import load_config
from pneumo.config.preprocessing import Preprocessing
from pneumo.data.io.pipeline import get_default_lung_crop
from pneumo.transforms.lung_crop import load_lung_segmenter
from support import TINY, get_error_message, read_checkpoint, read_csv, read_metrics, run_cli, train

pytestmark = pytest.mark.usefixtures("no_plots")


def test_incomplete_lungs_abstain_even_after_training_on_them(tmp_path):
    for seed in range(40):
        save_image(
            tmp_path / "data" / ("NORMAL", "PNEUMONIA")[seed % 2] / f"{seed}.png", draw_image(seed, seed % 2)[:64]
        )
    run = train(tmp_path / "run", "model=knn", f"data.root={tmp_path / 'data'}", "report.images=false")
    model = load(run)
    assert model.metadata.preprocessing.crop == "lungs"
    files = sorted(tmp_path.glob("data/*/*.png"))
    table, expected = model.predict(files), detect_incomplete_lungs(files).numpy()
    assert expected.mean() > 0.8
    assert table.prediction[expected].isna().all()
    assert (table.unfamiliar == "incomplete lungs").mean() > 0.8
    assert "incomplete lungs" in set(read_csv(run / "predictions.csv").unfamiliar)


def test_model_abstains_without_lungs_but_not_on_screenshots(cnn_run):
    model = load(cnn_run)
    assert set(model.predict([draw_lines(seed) for seed in range(5)]).unfamiliar) == {"no lungs found"}
    images = [draw_image(seed, seed % 2) for seed in range(20)]
    originals, screens = model.predict(images), model.predict([embed_in_screenshot(image) for image in images])
    assert (screens.prediction == originals.prediction).sum() >= 16


def draw_28_pixel_image(seed):
    return Image.fromarray(draw_image(seed)).resize((28, 28))


@pytest.mark.parametrize("draw", [draw_lines, draw_28_pixel_image])
def test_training_without_lungs_warns_and_disables_crop(tmp_path, draw):
    for index in range(40):
        save_image(tmp_path / "data" / ("NORMAL", "PNEUMONIA")[index % 2] / f"{index}.png", draw(index))
    run = train(tmp_path / "run", "model=knn", f"data.root={tmp_path / 'data'}")
    assert any("as data.crop=none does" in note for note in read_metrics(run)["notes"])
    assert load(run).metadata.preprocessing == Preprocessing()
    assert "no lungs found" not in set(load(run).predict(tmp_path / "data").unfamiliar)
    assert (
        load_config(f"init={run}", "trainer.max_epochs=0").data.crop == "none"
    )  # its weights were trained without the crop


@pytest.mark.parametrize(
    ("override", "crop"),
    [
        ("model=cnn4", "lungs"),
        ("model=svm", "lungs"),
        ("experiment=quick", "lungs"),
        ("experiment=cnn2_reference", "none"),
        ("experiment=cnn4_reference", "none"),
        ("model=unet", "none"),
    ],
)
def test_default_crop_depends_on_model(override, crop):
    assert load_config(override).data.crop == crop


def test_checkpoint_is_independent_of_packaged_segmenter(tmp_path, cnn_run, monkeypatch):
    before = load(cnn_run).predict(draw_image(0)).probability[0]
    monkeypatch.setattr("pneumo.data.io.pipeline.PACKAGED_WEIGHTS", tmp_path / "missing.pt")
    get_default_lung_crop.cache_clear()
    assert load(cnn_run).predict(draw_image(0)).probability[0] == before
    assert read_checkpoint(cnn_run)["metadata"]["preprocessing"]["steps"][-1]["weights"] == CROPPING.lung_crop.weights


def test_recalibration_keeps_crop(tmp_path, cnn_run):
    command = ["train", f"init={cnn_run}", *TINY[:2], "trainer.max_epochs=0", f"hydra.run.dir={tmp_path}/run"]
    assert "data.crop" in get_error_message(*command, "data.crop=none")
    for index in range(40):
        save_image(tmp_path / "data" / ("NORMAL", "PNEUMONIA")[index % 2] / f"{index}.png", draw_lines(index))
    overrides = [f"init={cnn_run}", f"data.root={tmp_path}/data", "trainer.max_epochs=0"]
    assert "keeps the model's crop" in get_error_message("train", *overrides, f"hydra.run.dir={tmp_path}/other")


def test_train_finder_command_writes_segmenter(tmp_path, synthetic_data, capsys):
    command = [
        "train-finder",
        synthetic_data / "lungs.csv",
        "--unmasked",
        synthetic_data / "images",
        "-o",
        tmp_path / "segmenter.pt",
    ]
    run_cli(*command, "--steps", 60)
    assert float(capsys.readouterr().out.split("test masks: ")[1].split()[0]) > 0.6
    load_lung_segmenter(torch.load(tmp_path / "segmenter.pt", weights_only=True))
    assert "exists" in get_error_message(*command)
