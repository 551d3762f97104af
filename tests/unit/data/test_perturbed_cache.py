"""The cache of perturbed, preprocessed images."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from image_factory import draw_image, save_image, write_image_tree
from lung_support import CROPPING
from pneumo.config.preprocessing import Preprocessing
from pneumo.data import cache
from pneumo.data.io.decode import read_display_pixels
from pneumo.data.io.pipeline import preprocess_images
from pneumo.transforms.perturbations import PERTURBATIONS, SOURCE_IMAGE_SIZE

UNCROPPED = Preprocessing(64)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setenv("PNEUMO_CACHE", str(tmp_path / "cache"))
    return sorted(map(str, write_image_tree(tmp_path / "data", [f"{index}.png" for index in range(4)]).iterdir()))


@pytest.fixture
def reader():
    with mock.patch.object(cache, "read_display_pixels", wraps=read_display_pixels) as spy:
        yield spy


def load_and_verify(files, names, preprocessing=UNCROPPED):
    """Compare all fields of the cached images with those of images that are perturbed directly."""
    originals = [Image.fromarray(read_display_pixels(file, SOURCE_IMAGE_SIZE)) for file in files]
    cached = cache.iter_perturbed_images(dict.fromkeys(names, files), preprocessing)
    for name, images in zip(names, cached, strict=True):
        perturbed = [np.asarray(PERTURBATIONS[name].apply(original)) for original in originals]
        expected = preprocess_images(perturbed, preprocessing)
        np.testing.assert_equal(list(map(asdict, images)), list(map(asdict, expected)))


def test_each_file_is_read_once_for_all_perturbations_and_runs(files, reader):
    for _ in range(2):
        load_and_verify(files, ["screenshot", "marker", "close_up"], CROPPING)
    assert reader.call_count == len(files)


def test_changed_file_order_and_preprocessing_give_new_images(files):
    load_and_verify(files, ["noisy"])
    load_and_verify(files[::-1], ["noisy"])
    load_and_verify(files, ["noisy"], Preprocessing(32))
    save_image(Path(files[1]), draw_image(99))
    load_and_verify(files, ["noisy"])
    load_and_verify([], ["noisy"])


def test_parallel_jobs_perturb_once(files, reader):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: load_and_verify(files, ["turned"]), range(3)))
    assert reader.call_count == len(files)


def test_least_recently_used_entry_is_evicted(files, reader, monkeypatch):
    load_and_verify(files, ["darker", "brighter", "blurred"])
    load_and_verify(files, ["darker"])
    monkeypatch.setattr(cache, "MAX_PERTURBED_BYTES", 2.5 * len(files) * 64**2)
    reader.reset_mock()
    load_and_verify(files, ["darker", "blurred"])
    assert reader.call_count == 0
    load_and_verify(files, ["brighter"])
    assert reader.call_count == len(files)


def test_eviction_does_not_affect_parallel_jobs(files, monkeypatch):
    monkeypatch.setattr(cache, "MAX_PERTURBED_BYTES", 0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: load_and_verify(files, ["darker", "turned"]), range(12)))
    load_and_verify(files, [])
    assert not list(cache.get_cache_directory().rglob("*.npy"))
