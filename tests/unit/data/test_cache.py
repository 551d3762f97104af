import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from image_factory import draw_image, make_dicom, save_dicom, save_image, write_image_tree
from pneumo.config.preprocessing import Preprocessing
from pneumo.data.cache import load_cached_pixels
from pneumo.data.io.decode import decode_image

PREPROCESSING = Preprocessing(64)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setenv("PNEUMO_CACHE", str(tmp_path / "cache"))
    return sorted(write_image_tree(tmp_path / "data", [f"{index}.png" for index in range(6)]).iterdir())


@pytest.fixture
def decoder():
    with mock.patch("pneumo.data.io.decode.decode_image", wraps=decode_image) as spy:
        yield spy


def load_and_verify(files, preprocessing=PREPROCESSING):
    pixels, metadata = load_cached_pixels(files[0].parent, files, preprocessing)
    assert isinstance(pixels, np.memmap)
    assert np.array_equal(pixels, [decode_image(path, preprocessing).pixels for path in files])
    return metadata


def test_only_changed_files_are_decoded_again(files, decoder):
    load_and_verify(files)
    decoder.reset_mock()
    save_image(files[2], draw_image(99))
    load_and_verify([*files[1:], save_image(files[0].with_name("new.png"), draw_image(98))])
    assert sorted(call.args[0].name for call in decoder.call_args_list) == ["2.png", "new.png"]


def test_each_preprocessing_has_a_separate_cache(files):
    assert not set(load_and_verify(files).digest) & set(
        load_and_verify(files, Preprocessing(64, ("squash", "stretch_range"))).digest
    )


def test_metadata_is_cached(files):
    scan = save_dicom(
        files[0].with_name("a.dcm"), make_dicom(draw_image(0), ViewPosition="PA", PatientSex="F", PatientAge="058Y")
    )
    metadata = load_and_verify([files[0], scan])
    assert metadata.loc[1, ["dicom_view", "dicom_sex", "dicom_age", "width"]].tolist() == ["PA", "F", 58, 128]
    assert np.isnan(metadata.dicom_age[0])
    assert metadata.crop_box[0] == decode_image(files[0], PREPROCESSING).crop_box


def test_removing_an_unreadable_file_shifts_no_row(files):
    files[1].write_text("no image")
    assert (
        load_cached_pixels(files[0].parent, files, PREPROCESSING)[1].error.astype(bool).tolist()
        == [False, True] + [False] * 4
    )
    del files[1]
    assert np.array_equal(
        load_cached_pixels(files[0].parent, files, PREPROCESSING)[0],
        [decode_image(f, PREPROCESSING).pixels for f in files],
    )


def test_parallel_jobs_decode_once(files, decoder):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: load_and_verify(files), range(3)))
    assert decoder.call_count == len(files)


@pytest.mark.parametrize("pattern", ["*.npy", "index.json"])
@pytest.mark.parametrize("kept_bytes", [0, 200])
def test_truncated_cache_is_rebuilt(files, tmp_path, decoder, pattern, kept_bytes):
    load_and_verify(files)
    (cache_file,) = (tmp_path / "cache").rglob(pattern)
    cache_file.write_bytes(cache_file.read_bytes()[:kept_bytes])
    decoder.reset_mock()
    load_and_verify(files)
    assert decoder.call_count == len(files)


KILLED_BUILD = """
import os, sys, time
from pathlib import Path
from pneumo.config.preprocessing import Preprocessing
from pneumo.data import cache
from pneumo.data.io import decode
from pneumo.data.io.decode import decode_image

def decode_or_kill(path, preprocessing):
    if path.name == "4.png":
        time.sleep(0.2)
        os.kill(os.getpid(), 9)
    return decode_image(path, preprocessing)

decode.decode_image = decode_or_kill
cache.load_cached_pixels(Path(sys.argv[1]), sorted(Path(sys.argv[1]).iterdir()), Preprocessing(64))
"""


def test_partial_file_of_a_killed_process_is_removed(files, tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED_BUILD, files[0].parent]).returncode in (-9, 9)  # POSIX, Windows
    assert list((tmp_path / "cache").rglob("*.partial"))
    load_and_verify(files)
    assert not list((tmp_path / "cache").rglob("*.partial"))
