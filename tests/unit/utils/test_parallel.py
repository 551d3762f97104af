"""Worker processes give the results of threads."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFile

from pneumo.config.preprocessing import Preprocessing
from pneumo.data.io.decode import decode_images, decode_masks
from pneumo.utils import parallel, threads
from pneumo.utils.parallel import MIN_ITEMS_FOR_PROCESSES, map_in_parallel


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setattr(threads, "POOL_SIZE", 2)
    monkeypatch.setattr("loky.cpu_count", lambda: 2)


@pytest.mark.parametrize("count", [0, MIN_ITEMS_FOR_PROCESSES - 1, MIN_ITEMS_FOR_PROCESSES + 3])
def test_results_keep_order_and_only_large_jobs_use_processes(count):
    results = list(map_in_parallel(lambda item: (item**2, os.getpid()), range(count)))
    assert [square for square, _ in results] == [item**2 for item in range(count)]
    assert all((process_id != os.getpid()) == (count >= MIN_ITEMS_FOR_PROCESSES) for _, process_id in results)


def test_one_thread_starts_no_process(monkeypatch):
    def get_process_id():
        return next(map_in_parallel(lambda _: os.getpid(), [0], MIN_ITEMS_FOR_PROCESSES))

    with threads.limit_threads(1):
        assert get_process_id() == os.getpid()
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert get_process_id() == os.getpid()


def test_daemonic_process_uses_threads():
    code = "list(__import__('pneumo.utils.parallel', fromlist=['*']).map_in_parallel(abs, [-1], 10_000))"
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(eval, [code]) == [1]


def test_relative_paths_follow_working_directory(tmp_path, monkeypatch):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        Path("file").write_text(name)
        assert list(map_in_parallel(Path.read_text, [Path("file")], MIN_ITEMS_FOR_PROCESSES)) == [name]


def test_processes_decode_like_threads(tmp_path, monkeypatch):
    pixels = np.random.default_rng(0).integers(256, size=(80, 60), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "image.png")
    (tmp_path / "truncated.png").write_bytes((tmp_path / "image.png").read_bytes()[:200])
    sources = [tmp_path / "image.png", tmp_path / "truncated.png", tmp_path / "missing.png", pixels]

    def decode_all():
        images = [*decode_images(sources, Preprocessing(32)), *decode_masks([(sources[0], (0, 0, 40, 40))], 32)]
        return list(map(asdict, images))

    expected = decode_all()
    assert [bool(image["error"]) for image in expected] == [False, True, True, False, False]
    monkeypatch.setattr(parallel, "MIN_ITEMS_FOR_PROCESSES", 1)
    np.testing.assert_equal(decode_all(), expected)


def test_large_job_treats_truncated_image_like_small_job(tmp_path, monkeypatch):
    Image.effect_noise((80, 80), 50).save(tmp_path / "image.png")
    os.truncate(tmp_path / "image.png", 200)
    with Image.open(tmp_path / "image.png") as image:
        assert next(decode_images([image], Preprocessing(32), MIN_ITEMS_FOR_PROCESSES)).error
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert not next(decode_images([tmp_path / "image.png"], Preprocessing(32), MIN_ITEMS_FOR_PROCESSES)).error


def test_worker_time_is_not_load_of_other_programs(monkeypatch):
    def use_cpu(seconds):
        end = time.process_time() + seconds
        while time.process_time() < end:
            pass

    core_times = threads.psutil.cpu_times(percpu=True)
    monkeypatch.setattr(threads.psutil, "cpu_times", lambda percpu: core_times)  # the machine's total stays constant
    list(map_in_parallel(use_cpu, [0], MIN_ITEMS_FOR_PROCESSES))
    before, own_seconds = threads.read_cpu_sample().other_seconds, sum(os.times()[:4])
    list(map_in_parallel(use_cpu, [0.3], MIN_ITEMS_FOR_PROCESSES))
    own_seconds = sum(os.times()[:4]) - own_seconds
    assert before - threads.read_cpu_sample().other_seconds - own_seconds >= 0.28


SCRIPT = """
import signal, time
from pneumo.utils.parallel import map_in_parallel
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
try:
    for index, _ in enumerate(map_in_parallel(bytes, [65_536] * 10_000)):
        if index == 1000:
            print("started", flush=True)
        time.sleep(0.01 * (index >= 1000))
except KeyboardInterrupt:
    print("interrupted")
"""


@pytest.fixture
def process(tmp_path):
    """A script without a __main__ guard, whose workers have started."""
    (tmp_path / "script.py").write_text(SCRIPT)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, tmp_path / "script.py"], start_new_session=True, **pipes) as process:
        assert process.stdout.readline() == "started\n"
        yield process


def test_interrupt_prints_nothing_from_workers(process):
    os.killpg(process.pid, signal.SIGINT)
    assert process.communicate(timeout=30) == ("interrupted\n", "")


def test_workers_exit_with_killed_parent(process):
    process.kill()
    assert process.communicate(timeout=8)[0] == ""  # returns when no worker holds the pipes, before their idle timeout
