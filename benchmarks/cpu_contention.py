"""Time training on an idle and on a loaded CPU: python benchmarks/cpu_contention.py [OVERRIDE...]

The overrides, such as `experiment=quick`, are added to each run. Run nothing else at the same time.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

BASE_OVERRIDES = ["data=demo", "trainer.max_epochs=30", "callbacks.patience=30", "+min_epoch_size=1000"]


def time_training(directories: Sequence[Path], *overrides: str) -> float:
    """Start one run with `overrides` in each of `directories` at once. Return the seconds until all have ended."""
    command = [sys.executable, "-m", "pneumo", "train", *BASE_OVERRIDES, *sys.argv[1:], *overrides]
    start_time = time.perf_counter()
    runs = [
        subprocess.Popen([*command, f"hydra.run.dir={directory}"], stdout=subprocess.DEVNULL)
        for directory in directories
    ]
    exit_codes = [run.wait() for run in runs]
    if any(exit_codes):
        raise SystemExit("a run failed")
    return time.perf_counter() - start_time


@contextmanager
def run_busy_loops(count: int) -> Iterator[None]:
    loops = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()


def has_same_predictions(first: Path, second: Path) -> bool:
    return (first / "predictions.csv").read_bytes() == (second / "predictions.csv").read_bytes()


def main(scratch_directory: Path) -> None:
    threads, core_count = torch.get_num_threads(), len(psutil.Process().cpu_affinity())
    time_training([scratch_directory / "warm"], "trainer.max_epochs=1", "trainer.min_samples=0")  # fills the cache

    fixed = time_training([scratch_directory / "fixed"], f"threads={threads}")
    print(f"Alone, threads={threads}: {fixed:.1f} s", flush=True)
    alone = time_training([scratch_directory / "alone"])
    same = has_same_predictions(scratch_directory / "fixed", scratch_directory / "alone")
    print(f"Alone: {alone:.1f} s, with {'the same' if same else 'different'} predictions", flush=True)
    concurrent = time_training([scratch_directory / "first", scratch_directory / "second"])
    print(f"Two at once: {concurrent:.1f} s, {concurrent / alone:.2f} times as long", flush=True)
    with run_busy_loops(core_count):
        loaded = time_training([scratch_directory / "loaded"])
    print(f"With {core_count} busy loops: {loaded:.1f} s, {loaded / alone:.2f} times as long", flush=True)


if __name__ == "__main__":
    if os.environ.get("OMP_NUM_THREADS"):
        raise SystemExit("unset OMP_NUM_THREADS, which fixes the thread count")
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory))
