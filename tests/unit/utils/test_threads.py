"""The thread count follows the load of other programs. The load and the clock are simulated."""

import os
from itertools import chain, repeat
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning import Trainer
from threadpoolctl import threadpool_info

import pneumo
from pneumo.checkpoints.run_ids import get_compared_values
from pneumo.cli.hydra_app import load_config
from pneumo.utils import threads
from pneumo.utils.threads import ADAPTIVE_VARIABLE, enable_adaptive_child_threads, iter_batches, limit_threads
from support import TINY, get_error_message, has_same_weights, read_checkpoint, run_cli, train

pytestmark = pytest.mark.usefixtures("no_plots")
SHORT = (*TINY, "data.crop=none", "data.batch_size=16", "trainer.max_epochs=2", "logger=none")


class Machine:
    def __init__(self, monkeypatch, cores):
        self.now = self.others_seconds = self.load = 0.0
        monkeypatch.setattr(threads, "time", SimpleNamespace(monotonic=lambda: self.now, sleep=self.wait))
        monkeypatch.setattr(threads, "read_cpu_sample", lambda: threads.CpuSample(self.now, cores, self.others_seconds))
        self.free = threads.LoadMonitor()

    def wait(self, seconds):
        self.now += seconds
        self.others_seconds += self.load * seconds

    def count_free_after(self, load, seconds=threads.WINDOW_SECONDS):
        self.load = load
        self.wait(seconds)
        return self.free.count_free_cores()


@pytest.fixture
def free(monkeypatch, tmp_path):
    """PyTorch has two threads and no quota. The function that this gives sets the free cores, one for each look."""

    def set_free(*counts):
        samples = chain(counts, repeat(counts[-1]))
        monkeypatch.setattr(threads, "load_monitor", SimpleNamespace(count_free_cores=lambda: next(samples)))

    for name in ("OMP_NUM_THREADS", ADAPTIVE_VARIABLE):
        monkeypatch.setenv(name, "")  # so that it is put back afterwards
        monkeypatch.delenv(name)
    monkeypatch.setattr(threads, "CPU_QUOTA_FILE", tmp_path / "cpu.max")
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield set_free
    torch.set_num_threads(before)


def count_threads_per_batch(batch_count):
    return [torch.get_num_threads() for _ in iter_batches(np.arange(batch_count), 1)]


def record_thread_counts(setting, samples):
    """The first count is that at the start of the block."""
    with limit_threads(setting):
        return [torch.get_num_threads(), *count_threads_per_batch(samples - 1)]


def get_blas_thread_counts():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


def read_thread_counts(run):
    return read_checkpoint(run, "last")["callbacks"]["ThreadRecord"]["counts"]


@pytest.fixture
def free_while_fitting(free, monkeypatch):
    """Before and after, one core is free. Two threads would crawl there, beside the other tests."""
    fit = Trainer.fit

    def set_free(*counts):
        def fit_with_those(*arguments, **options):
            free(*counts)
            fit(*arguments, **options)
            free(1)

        free(1)
        monkeypatch.setattr(Trainer, "fit", fit_with_those)

    return set_free


@pytest.mark.parametrize(
    ("cores", "loads", "free"),
    [
        (2, [0.1, 0.45, 0.0, 0.4], [2, 2, 2, 2]),  # a browser
        (2, [1.0, 0.4, 0.4, 0.1, 0.1], [1, 1, 1, 1, 2]),
        (2, [2.0, 2.0], [1, 1]),
        (16, [8.1, 7.6, 8.4, 7.9], [8, 8, 8, 8]),  # another training
        (16, [8.0, 1.0, 8.0, 3.0, 0.0, 0.0], [8, 8, 8, 8, 13, 16]),  # which saves a checkpoint, and later ends
    ],
)
def test_free_cores_fall_at_once_and_rise_slowly(monkeypatch, cores, loads, free):
    machine = Machine(monkeypatch, cores)
    assert [machine.count_free_after(load) for load in loads] == free


def test_short_burst_is_ignored(monkeypatch):
    machine = Machine(monkeypatch, 2)
    assert [machine.count_free_after(load, 0.25) for load in [2, 0, 0, 0, 0, 0, 0]] == [2] * 7


def test_stale_load_is_discarded(monkeypatch):
    machine = Machine(monkeypatch, 4)
    machine.load = 3
    machine.wait(3600)
    assert machine.count_free_after(0, 1) == 4
    assert machine.count_free_after(3, 3600) == 1
    assert machine.count_free_after(0, 3600) == 4


def test_load_excludes_this_process_and_other_cores(monkeypatch):
    per_core = [SimpleNamespace(user=10.0**core, system=0.5, nice=0.25) for core in range(4)]
    internal = SimpleNamespace(user=20.0, system=3.0, children_user=1.0, children_system=0.5)
    monkeypatch.setattr(threads.psutil, "cpu_times", lambda percpu: per_core)
    monkeypatch.setattr(threads, "os", SimpleNamespace(sched_getaffinity=lambda pid: {1, 2}, times=lambda: internal))
    assert threads.read_cpu_sample()[1:] == (2, 111.5 - 24.5)


def test_threads_follow_free_cores_up_to_default(free):
    free(8, 1, 8, 1)
    assert record_thread_counts("auto", 4) == [2, 1, 2, 1]
    assert count_threads_per_batch(1) == [2]  # outside the block, nothing is adapted


def test_fixed_count_applies_to_blas(free):
    free(1)
    before = get_blas_thread_counts()
    with limit_threads(3), limit_threads():
        count_threads_per_batch(1)
        assert (torch.get_num_threads(), get_blas_thread_counts()) == (3, {3})
    assert (torch.get_num_threads(), get_blas_thread_counts()) == (2, before)


@pytest.mark.parametrize(("set_by_user", "count"), [(True, 2), (False, 1)])
def test_only_user_omp_num_threads_fixes_count(free, set_by_user, count):
    free(1)
    if set_by_user:
        os.environ["OMP_NUM_THREADS"] = "2"
    enable_adaptive_child_threads()
    os.environ["OMP_NUM_THREADS"] = "2"  # as joblib does for its workers
    assert record_thread_counts("auto", 1) == [count]


def test_ddp_thread_count_is_not_raised(free):
    free(8)
    with limit_threads("auto"):
        torch.set_num_threads(1)
        assert count_threads_per_batch(1) == [1]


@pytest.mark.parametrize(("quota", "count"), [("max 100000", 2), ("150000 100000", 2), ("50000 100000", 1)])
def test_container_quota_limits_threads(free, quota, count):
    free(64)
    threads.CPU_QUOTA_FILE.write_text(quota + "\n")
    assert record_thread_counts("auto", 1) == [count]


def test_busy_run_warns_once_and_reruns_exactly(free_while_fitting, tmp_path):
    free_while_fitting(*[1, 1, 2] * 20)
    busy = pneumo.train(*SHORT, f"hydra.run.dir={tmp_path / 'busy'}")
    assert torch.get_num_threads() == 2
    assert set(read_thread_counts(busy)) == {1, 2}
    assert (busy / "train.log").read_text().count("Other programs are using the CPU") == 1

    free_while_fitting(2)
    again = pneumo.train(f"rerun={busy}", f"hydra.run.dir={tmp_path / 'again'}")
    assert read_thread_counts(again) == read_thread_counts(busy)
    assert has_same_weights(read_checkpoint(busy, "last"), read_checkpoint(again, "last"))


def test_threads_is_not_compared_and_can_change_on_resume(free_while_fitting, tmp_path):
    free_while_fitting(2)
    run = train(tmp_path / "run", *SHORT, "threads=1")
    before = read_thread_counts(run)
    assert set(before) == {1}
    assert get_compared_values(load_config(*SHORT, "threads=1")) == get_compared_values(load_config(*SHORT))
    run_cli("train", f"resume={run}", "trainer.max_epochs=3", "threads=auto")
    assert read_thread_counts(run) == before + [2] * (len(before) // 2)


def test_prediction_adapts_and_restores_thread_count(free, cnn_run, synthetic_data, tmp_path, monkeypatch):
    free(1)
    counts, convolve = [], torch.nn.functional.conv2d

    def convolve_and_count(images, *arguments):
        if len(images) > 1:  # single trial images are too little work to matter
            counts.append(torch.get_num_threads())
        return convolve(images, *arguments)

    monkeypatch.setattr(torch.nn.functional, "conv2d", convolve_and_count)
    images = sorted(synthetic_data.glob("images/*/*/*"))[:3]
    model = pneumo.load(cnn_run)
    model.predict(images)
    model.explain(images)
    run_cli("predict", cnn_run, images[0].parent, "-o", tmp_path / "out.csv")
    assert np.unique(counts).tolist() == [1]
    assert torch.get_num_threads() == 2


@pytest.mark.parametrize("value", ["0", "all", "1.5", "100000"])
def test_invalid_thread_count_is_rejected(value, tmp_path):
    assert "threads must be" in get_error_message("train", "data=demo", f"threads={value}", f"hydra.run.dir={tmp_path}")
