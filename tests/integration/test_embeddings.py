"""`embed` and `pneumo predict --embeddings`, on the stored runs."""

import numpy as np
import pytest
import torch

from image_factory import draw_image, save_image
from pneumo import load
from pneumo.data.io.pipeline import preprocess_images
from pneumo.inference import predictor
from pneumo.inference.classifiers import NetworkClassifier
from pneumo.inference.inputs import to_images
from pneumo.transforms.augmentation import resize
from support import STORED_RUNS, get_error_message, read_csv, run_cli

IMAGES = [draw_image(0), draw_image(4, True)]


def preprocess(model):
    pixels = np.stack([image.pixels for image in preprocess_images(IMAGES, model.metadata.preprocessing)])
    return resize(to_images(pixels), model.size)


@pytest.mark.parametrize("run", ["format3/cnn2", "format2/timm", "format3/evidence"])
def test_last_layer_maps_the_embeddings_to_the_logits(run):
    model = load(STORED_RUNS / run)
    head = [layer for layer in model.module.modules() if isinstance(layer, torch.nn.Linear)][-1]
    if model.has_patch_heatmaps:
        expected = model.module.compute_patch_logits(preprocess(model)).cells.mean((2, 3))
    else:
        expected = model.module(preprocess(model))
    torch.testing.assert_close(head(torch.from_numpy(model.embed(IMAGES))), expected, atol=1e-3, rtol=1e-3)


def test_folds_are_concatenated():
    model = load(STORED_RUNS / "format3/folds")
    expected = np.concatenate([member.embed(IMAGES) for member in model.members], 1)
    np.testing.assert_array_equal(model.embed(IMAGES), expected)


def test_classical_embeddings_are_the_input_of_the_estimator():
    model = load(STORED_RUNS / "format3/svm")
    scores = model.pipeline.score_transformed(model.embed(IMAGES))
    assert model.postprocess(scores)[0] == pytest.approx(model.predict(IMAGES).probability.to_numpy(), abs=1e-5)


def test_unet_embeddings_are_the_pooled_output_of_the_encoder():
    model = load(STORED_RUNS / "format3/unet")
    features = []
    model.module.network.unet.encoder.register_forward_hook(lambda layer, inputs, output: features.append(output[-1]))
    model.module(preprocess(model))
    np.testing.assert_allclose(model.embed(IMAGES), features[0].mean((2, 3)), atol=1e-3)


def test_autoencoder_embeddings_are_its_latent_vectors(tmp_path):
    run = STORED_RUNS / "format1/autoencoder"
    files = [save_image(tmp_path / f"{index}.png", image) for index, image in enumerate(IMAGES)]
    run_cli("predict", run, *files, "--embeddings", tmp_path / "out.npy")
    model = load(run)
    expected = model.module.network.encoder(preprocess(model))
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, atol=1e-4)


def test_file_follows_the_csv_and_takes_one_pass(tmp_path, monkeypatch):
    run, output = STORED_RUNS / "format3/cnn2", tmp_path / "out.npy"
    files = [save_image(tmp_path / f"{name}.png", image) for name, image in zip("za", IMAGES, strict=True)]
    files.insert(1, tmp_path / "missing.png")
    expected = load(run).embed(files)
    assert expected.dtype == np.float32
    assert np.isnan(expected).mean(1).tolist() == [0, 1, 0]

    image_counts, compute_scores = [], NetworkClassifier.compute_scores

    def count_images(model, images, fast=False):
        image_counts.append(len(images))
        return compute_scores(model, images, fast)

    monkeypatch.setattr(NetworkClassifier, "compute_scores", count_images)
    monkeypatch.setattr(predictor, "CHUNK_SIZE", 2)
    command = ["predict", run, *files, "-o", tmp_path / "out.csv", "--embeddings"]
    for _ in range(2):  # the second command recognizes its own file
        assert "1 of the files could not be read" in get_error_message(*command, output)
    assert image_counts == [2, 1] * 2
    assert read_csv(tmp_path / "out.csv").path.tolist() == list(map(str, files))
    np.testing.assert_allclose(np.load(output), expected, atol=1e-4)
    np.testing.assert_allclose(np.load(output, mmap_mode="r"), expected, atol=1e-4)

    np.save(output, expected)
    assert "would be overwritten" in get_error_message(*command, output)
    assert ".npy file" in get_error_message(*command, tmp_path / "out.txt")
