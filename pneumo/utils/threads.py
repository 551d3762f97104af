"""Adapting the thread count to the cores that other programs leave free.

PyTorch's threads synchronize after every operation. If one of them has no core, all wait for it, and the work takes
many times as long as on a single thread. Entry points run inside `limit_threads`. The only hook is `iter_batches`,
which adapts the count before each batch: any loop that uses it follows the load.
"""

import logging
import math
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import psutil

from pneumo.utils.memory import heap_trimmer

log = logging.getLogger(__name__)

# The load is averaged over this many seconds, so that short bursts do not count.
WINDOW_SECONDS = 1.5
# An average over a longer time may include programs that have ended, so it is checked with a short new sample.
STALE_SECONDS, RESAMPLE_SECONDS = 30.0, 0.1
# Hysteresis: a core counts as busy above the first load, and as free again below the second.
BUSY_LOAD, IDLE_LOAD = 0.5, 0.25
CPU_QUOTA_FILE = Path("/sys/fs/cgroup/cpu.max")
# For thread and process pools, such as the decoder's, whose workers do not synchronize.
POOL_SIZE = min(os.cpu_count() or 1, 8)
# Set if the user did not set OMP_NUM_THREADS, which joblib and Lightning set for the processes that they start.
ADAPTIVE_VARIABLE = "PNEUMO_ADAPTS_THREADS"

# The cumulative CPU time of the workers of `map_in_parallel`, by process ID. It is not the load of another program.
worker_seconds: dict[int, float] = {}


class CpuSample(NamedTuple):
    time: float
    core_count: int  # in the affinity of this process, hyperthreads included
    other_seconds: float  # cumulative CPU time of other programs on those cores


def read_cpu_sample() -> CpuSample:
    core_times = psutil.cpu_times(percpu=True)
    if hasattr(os, "sched_getaffinity"):
        affinity = os.sched_getaffinity(0)
        if max(affinity) < len(core_times):  # some containers list only their cores, renumbered
            core_times = [core_times[core] for core in affinity]
    busy_seconds = sum(times.user + times.system + getattr(times, "nice", 0.0) for times in core_times)
    process = os.times()
    process_seconds = process.user + process.system + process.children_user + process.children_system
    # A worker that has exited is among the children.
    process_seconds += sum(seconds for worker, seconds in worker_seconds.copy().items() if psutil.pid_exists(worker))
    return CpuSample(time.monotonic(), len(core_times), busy_seconds - process_seconds)


def read_core_quota() -> int | None:
    """Return a container's CPU quota in cores, as set by `docker --cpus`, which PyTorch ignores."""
    try:
        quota, period = CPU_QUOTA_FILE.read_text().split()
    except OSError:
        return None
    return None if quota == "max" else math.ceil(int(quota) / int(period))


class LoadMonitor:
    """Counts the free cores. The count falls after one busy window, and rises only after two idle ones."""

    def __init__(self) -> None:
        self.last_sample = read_cpu_sample()
        self.busy_core_count = 0
        self.last_load = 0.0

    def count_free_cores(self) -> int:
        """Return at least 1. Within a window, this takes no new sample."""
        seconds = time.monotonic() - self.last_sample.time
        if seconds >= WINDOW_SECONDS:
            load = self._measure_load()
            if seconds > STALE_SECONDS and load > BUSY_LOAD:
                time.sleep(RESAMPLE_SECONDS)
                load = self._measure_load()
            if seconds > STALE_SECONDS:
                self.last_load = load
            if load > self.busy_core_count + BUSY_LOAD:
                self.busy_core_count = math.ceil(load - BUSY_LOAD)
            else:
                self.busy_core_count = min(self.busy_core_count, math.ceil(max(load, self.last_load) - IDLE_LOAD))
            self.last_load = load
        return max(1, self.last_sample.core_count - self.busy_core_count)

    def _measure_load(self) -> float:
        """Return the load of other programs since the last sample, in cores."""
        previous, self.last_sample = self.last_sample, read_cpu_sample()
        seconds = max(self.last_sample.time - previous.time, RESAMPLE_SECONDS)
        return max(0.0, self.last_sample.other_seconds - previous.other_seconds) / seconds


# It starts measuring on import, so that the load is known by the time PyTorch is loaded.
load_monitor = LoadMonitor()


class ThreadLimiter:
    """Sets the thread count of PyTorch, BLAS and OpenMP for one `limit_threads` block."""

    def __init__(self, threads: int | Literal["auto"], should_warn: bool) -> None:
        self.threads = threads
        self.should_warn = should_warn
        is_set_by_user = bool(os.environ.get("OMP_NUM_THREADS")) and ADAPTIVE_VARIABLE not in os.environ
        self.is_fixed = threads != "auto" or is_set_by_user
        self.quota = read_core_quota()
        self.ceiling: int | None = None  # a rerun follows the counts of its original
        self.default_count = 0  # PyTorch's count, read at the first `adapt`
        self.count = 0
        self.limits = ExitStack()

    @property
    def max_count(self) -> int:
        if self.threads != "auto":
            return self.threads
        if self.is_fixed:
            return self.default_count
        return min(limit for limit in (self.default_count, self.quota, self.ceiling) if limit)

    def adapt(self) -> None:
        import torch  # some commands never load torch

        if torch.get_num_threads() != self.count:  # at the first call, or after DDP has divided the cores
            self.default_count = self.count = torch.get_num_threads()
        count = self.max_count if self.is_fixed else min(self.max_count, load_monitor.count_free_cores())
        if count == self.count:
            return
        if count < self.max_count and self.should_warn:
            self.should_warn = False
            log.warning(
                f"Other programs are using the CPU, so this run continues with {count} of its {self.max_count} threads "
                "until cores are free. That changes the results slightly; threads=N fixes the count."
            )
        self.limits.close()
        if count != self.default_count:
            from threadpoolctl import threadpool_limits

            self.limits.callback(torch.set_num_threads, self.default_count)
            self.limits.enter_context(threadpool_limits(count))
        torch.set_num_threads(count)
        self.count = count

    def __str__(self) -> str:
        text = "1 thread" if self.max_count == 1 else f"{self.max_count} threads"
        return text if self.is_fixed or self.max_count == 1 else f"up to {text}"


# OpenMP has one thread count per calling thread, and so does this.
_limiter: ContextVar[ThreadLimiter | None] = ContextVar("thread_limiter", default=None)


@contextmanager
def limit_threads(threads: int | Literal["auto"] | None = None) -> Iterator[None]:
    """Adapt the thread count inside the block, and restore the caller's thread count afterwards.

    Args:
        threads: A run's `threads`, which applies at once; the run logs a warning when it lowers the count. With None,
            the block is silent, and inherits the limits of an enclosing block.
    """
    if threads is None and _limiter.get() is not None:
        yield
        return
    limiter = ThreadLimiter(threads or "auto", should_warn=threads is not None)
    token = _limiter.set(limiter)
    try:
        with limiter.limits:
            if threads is not None:
                limiter.adapt()
            yield
    finally:
        _limiter.reset(token)


def get_thread_limiter() -> ThreadLimiter:
    limiter = _limiter.get()
    assert limiter is not None, "requires an enclosing limit_threads block"
    return limiter


def get_max_process_count() -> int:
    """Return POOL_SIZE, lowered to a fixed `threads` or else to OMP_NUM_THREADS."""
    limiter = _limiter.get()
    if limiter and limiter.threads != "auto":
        return min(limiter.threads, POOL_SIZE)
    variable = os.environ.get("OMP_NUM_THREADS", "")
    return min(int(variable), POOL_SIZE) if variable.isdecimal() else POOL_SIZE


def enable_adaptive_child_threads() -> None:
    if not os.environ.get("OMP_NUM_THREADS"):
        os.environ[ADAPTIVE_VARIABLE] = "1"


def iter_batches(rows: np.ndarray, batch_size: int) -> Iterator[np.ndarray]:
    """Yield consecutive slices of `rows`, of up to `batch_size` elements. Before each, adapt threads and memory."""
    for start in range(0, len(rows), batch_size):
        if limiter := _limiter.get():
            limiter.adapt()
        heap_trimmer.trim_if_grown()
        yield rows[start : start + batch_size]
