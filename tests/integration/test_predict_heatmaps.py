import numpy as np
import pytest
import torch
from PIL import Image

from image_factory import draw_image, save_image
from pneumo import load
from pneumo.data.io.decode import decode_image, decode_mask
from pneumo.inference.heatmaps import BANNER_COLOR
from support import TINY, get_error_message, read_csv, run_cli, train


def test_heatmaps_keep_stem_size_and_directory(tmp_path, cnn_run):
    for name in ("x/a.jpg", "y/a.jpg", "y/a.bmp"):
        save_image(tmp_path / "in" / name, Image.fromarray(draw_image(0)).resize((300, 200)))
    run_cli("predict", cnn_run, tmp_path / "in", "-o", tmp_path / "o.csv", "--heatmaps", tmp_path / "maps")
    sizes = {
        p.relative_to(tmp_path / "maps").as_posix(): Image.open(p).size for p in (tmp_path / "maps").rglob("*.png")
    }
    assert sizes == dict.fromkeys(["x/a.png", "y/a.jpg.png", "y/a.bmp.png"], (300, 200))


def test_heatmap_localizes_opacity_and_depends_on_weights(cnn_run, synthetic_data):
    files = sorted(synthetic_data.glob("images/*/PNEUMONIA/*"))
    model = load(cnn_run)
    images = [decode_image(file, model.metadata.preprocessing) for file in files]
    pixels, directory = np.stack([image.pixels for image in images]), synthetic_data / "images"
    mask_files = [synthetic_data / "opacities" / file.relative_to(directory) for file in files]
    masks = np.stack(
        [decode_mask(file, 256, image.crop_box).pixels for file, image in zip(mask_files, images, strict=True)]
    )

    def measure_concentration():
        heatmaps = model.compute_grad_cam_heatmaps(pixels, np.ones(len(pixels), bool))
        return (heatmaps * masks).sum() / heatmaps.sum() / masks.mean()

    with torch.inference_mode():
        trained = measure_concentration()
    torch.manual_seed(0)
    model.module.apply(lambda layer: getattr(layer, "reset_parameters", lambda: None)())
    assert trained > 3
    assert trained > 2 * measure_concentration()


def test_an_abstained_image_gets_a_banner_and_no_heatmap(tmp_path, cnn_run):
    image = draw_image(3, True)
    files = [
        save_image(tmp_path / "in/upright.png", image),
        save_image(tmp_path / "in/flipped.png", image[::-1].copy()),
    ]
    run_cli("predict", cnn_run, *files, "--heatmaps", tmp_path / "maps")
    upright, flipped = (np.asarray(Image.open(tmp_path / "maps" / file.name)) for file in files)
    assert np.array_equal(flipped, load(cnn_run).explain(files[1]).overlay)
    assert (flipped[0] == BANNER_COLOR).all() and not np.ptp(flipped[32:], axis=2).any()
    assert (upright[0] != BANNER_COLOR).any() and np.ptp(upright[32:], axis=2).any()


@pytest.mark.parametrize(("blocked_path", "written"), [("maps/x", ["b.png"]), ("maps", [])])
def test_an_unwritable_heatmap_keeps_the_scores(tmp_path, cnn_run, blocked_path, written):
    files = [save_image(tmp_path / "in/x/a.png", draw_image(0)), save_image(tmp_path / "in/y/b.png", draw_image(1))]
    save_image(tmp_path / blocked_path, draw_image(2), format="PNG")  # a file where a directory is needed
    message = get_error_message(
        "predict", cnn_run, tmp_path / "in", "-o", tmp_path / "out.csv", "--heatmaps", tmp_path / "maps"
    )
    assert f"cannot write {tmp_path / 'maps/x/a.png'}" in message
    assert read_csv(tmp_path / "out.csv").probability.tolist() == pytest.approx(
        load(cnn_run).predict(files).probability
    )
    assert [file.name for file in tmp_path.glob("maps/*/*.png")] == written


def test_heatmap_is_mapped_to_padded_image(cnn_run):
    model, pixels = load(cnn_run), draw_image(3, True)
    original, padded = model.explain(pixels), model.explain(np.pad(pixels, [(30, 5), (70, 0)], constant_values=255))
    assert padded.result["probability"] == pytest.approx(original.result["probability"], abs=1e-5)
    assert padded.overlay.size == (198, 163)
    assert padded.heatmap[30:-5, 70:] == pytest.approx(original.heatmap, abs=1e-4)
    assert not padded.heatmap[:, :70].any()


def test_a_timm_run_trains_loads_offline_and_explains(tmp_path, synthetic_data):
    options = ["model=timm", "model.network.name=test_vit", "model.network.pretrained=false", "optim.layer_decay=0.8"]
    run = train(
        tmp_path / "run", *options, *TINY[:2], "data.size=64", "trainer.max_epochs=1", "model.flip_average=true"
    )
    model = load(run)
    model.config.model.network.model_extra["pretrained"] = True  # as a real run has it; the hub is switched off
    pixels = np.stack([draw_image(0), draw_image(0)[:, ::-1]])
    assert np.ptp(model.score_pixels(pixels, np.arange(2)).scores) < 1e-4
    maps = model.compute_grad_cam_heatmaps(pixels, np.ones(2, bool))
    assert maps.max() == 1
    assert maps[0] == pytest.approx(maps[1][:, ::-1], abs=1e-2)
