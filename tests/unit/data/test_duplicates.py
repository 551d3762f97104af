import io

import numpy as np
import pytest
from PIL import Image, ImageOps
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from threadpoolctl import threadpool_info, threadpool_limits

from image_factory import draw_image
from pneumo.data.duplicates import SignatureIndex, compute_signatures, find_near_duplicates, flip_signatures


def stack_images(images, image_size=256):
    return np.stack([image.resize((image_size, image_size), Image.Resampling.BILINEAR) for image in images])


def find_internal_pairs(images):
    pixels = stack_images(images)
    rows = np.arange(len(pixels))
    return find_near_duplicates(pixels, rows, compute_signatures(pixels, rows), is_self_search=True).tolist()


def find_known_pairs(images, known):
    pixels = stack_images(images)
    return find_near_duplicates(pixels, np.arange(len(pixels)), known).tolist()


def compute_image_signatures(images, image_size=256):
    pixels = stack_images(images, image_size)
    return compute_signatures(pixels, np.arange(len(pixels)))


def compress_jpeg(image, quality):
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


def flip_random_bits(rng, packed, fraction):
    return packed ^ np.packbits(rng.random((len(packed), 512)) < fraction, axis=1)


@pytest.fixture(scope="module")
def radiographs():
    return [Image.fromarray(draw_image(seed)).resize((256, 256)) for seed in range(400)]


PERTURBATIONS = {
    "compressed": lambda image: compress_jpeg(image, 50),
    "resized": lambda image: compress_jpeg(image.resize((128, 150)), 85),
    "gamma": lambda image: image.point(lambda v: 255 * (v / 255) ** 0.8),
    "low contrast": lambda image: image.point(lambda v: 60 + v / 2),
    "trimmed": lambda image: image.crop((3, 0, 256, 254)),
    "mirrored": ImageOps.mirror,
    "cropped on the left": lambda image: image.crop((13, 0, 256, 256)),
    "cropped at the bottom": lambda image: image.crop((0, 0, 256, 243)),
    "cropped on all edges": lambda image: image.crop((13, 13, 243, 243)),
    "mirrored and cropped": lambda image: ImageOps.mirror(image).crop((0, 13, 243, 256)),
    "rotated left": lambda image: image.rotate(3, Image.Resampling.BILINEAR),
    "rotated right": lambda image: image.rotate(-5, Image.Resampling.BILINEAR),
}


@pytest.mark.parametrize("perturbation", PERTURBATIONS)
def test_duplicates_match_only_their_originals(radiographs, perturbation):
    originals, duplicates = radiographs[:30], list(map(PERTURBATIONS[perturbation], radiographs[:30]))
    assert find_known_pairs(duplicates, compute_image_signatures(originals)) == [[i, i] for i in range(30)]
    assert find_known_pairs(originals, compute_image_signatures(duplicates)) == [[i, i] for i in range(30)]
    assert find_internal_pairs(originals + duplicates) == [[i, i + 30] for i in range(30)]


def test_flipped_signature_equals_signature_of_flipped_image(radiographs):
    differences = flip_signatures(compute_image_signatures(radiographs[:5])) ^ compute_image_signatures(
        map(ImageOps.mirror, radiographs[:5])
    )
    assert np.bitwise_count(differences).sum(1).max() <= 2


def test_distinct_images_do_not_match(radiographs):
    assert find_internal_pairs(radiographs) == []


@pytest.mark.parametrize("image_size", [300, 1024])
def test_signature_is_insensitive_to_image_size(radiographs, image_size):
    assert (
        np.bitwise_count(
            compute_image_signatures(radiographs[:5]) ^ compute_image_signatures(radiographs[:5], image_size)
        )
        .sum(1)
        .max()
        < 20
    )


def test_rows_are_read_from_a_memmap(radiographs, tmp_path):
    np.save(tmp_path / "pixels.npy", np.stack(radiographs[:80]))
    pixels, rows = np.load(tmp_path / "pixels.npy", mmap_mode="r"), np.arange(79, 0, -2)
    assert np.array_equal(compute_signatures(pixels, rows), compute_image_signatures(radiographs[:80])[rows])
    assert compute_signatures(pixels, rows[:0]).shape == (0, 64)


def test_blank_images_and_empty_sets_match_nothing(radiographs):
    images = [Image.new("L", (9, 9), value) for value in (0, 0, 77, 77, 255, 255)] + radiographs[:1] * 2
    packed = compute_image_signatures(images)
    assert find_internal_pairs(images) == [[6, 7]]
    assert find_known_pairs(images, packed[:7]) == [[6, 6], [7, 6]]
    assert find_known_pairs(images, packed[:6]) == find_known_pairs(images, packed[:0]) == []
    assert find_near_duplicates(stack_images(images), np.arange(0), packed).shape == (0, 2)


def test_index_finds_duplicates_among_many_signatures():
    rng = np.random.default_rng(0)
    signatures = rng.integers(256, size=(20_000, 64), dtype=np.uint8)
    duplicates = flip_random_bits(rng, signatures[:100], 0.12)
    assert SignatureIndex(signatures).search(duplicates).tolist() == [[i, i] for i in range(100)]


@pytest.mark.parametrize("noise", [0, 0.03])
def test_large_duplicate_cluster_is_connected_by_few_pairs(radiographs, noise):
    cluster = flip_random_bits(
        np.random.default_rng(0), compute_image_signatures(radiographs[:1]).repeat(3000, 0), noise
    )
    pairs = SignatureIndex(cluster).search(cluster, excluded=np.arange(3000))
    assert len(pairs) < 50 * 3000
    assert connected_components(coo_array((np.ones(len(pairs)), tuple(pairs.T)), (3000, 3000)))[0] == 1


def test_signature_is_insensitive_to_constant_margins(radiographs):
    padded = [ImageOps.expand(image, (24, 0, 8, 0)) for image in radiographs[:30]]
    assert find_known_pairs(padded, compute_image_signatures(radiographs[:30])) == [[i, i] for i in range(30)]


def test_parallel_chunks_keep_their_row_indices(radiographs, monkeypatch):
    monkeypatch.setattr("pneumo.data.duplicates.CHUNK_SIZE", 7)
    with threadpool_limits(2, "blas"):
        assert find_known_pairs(radiographs[:30][::-1], compute_image_signatures(radiographs[:30])) == [
            [i, 29 - i] for i in range(30)
        ]
        assert {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"} == {2}
