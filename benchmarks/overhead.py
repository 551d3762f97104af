"""Time a one-epoch cnn2 run beside release 0.4.0: python benchmarks/overhead.py DATA CHECKOUT [--python PYTHON]

Each release runs with an empty cache, and then with the cache that it has filled. Run nothing else at the same time.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

REPOSITORY = Path(__file__).resolve().parents[1]
# The maximum time, relative to 0.4.0.
TARGETS = {"cold": 0.8, "warm": 0.5}


def time_training(python: str, checkout: Path, run_directory: Path, *overrides: str) -> dict[str, float]:
    """Run the train.py of `checkout`, with its caches beside `run_directory`. Return its wall time and CPU time."""
    environment = os.environ | {
        "PYTHONPATH": str(checkout),
        "PNEUMO_CACHE": str(run_directory.parent / "cache"),
        # Both releases get compiled imports, however their libraries were installed.
        "PYTHONPYCACHEPREFIX": str(run_directory.parent / "bytecode"),
        "PYTHONDONTWRITEBYTECODE": "",
    }
    shutil.rmtree(run_directory, ignore_errors=True)
    command = [python, str(checkout / "train.py"), "model=cnn2", "trainer.max_epochs=1", *overrides]
    start_time, start_cpu_time = time.perf_counter(), read_child_cpu_time()
    subprocess.run([*command, f"hydra.run.dir={run_directory}"], env=environment, stdout=subprocess.DEVNULL, check=True)
    return {"seconds": time.perf_counter() - start_time, "cpu_seconds": read_child_cpu_time() - start_cpu_time}


def read_child_cpu_time() -> float:
    times = os.times()
    return times.children_user + times.children_system


def compare_predictions(first: Path, second: Path) -> None:
    """Print how far the probabilities of two runs agree, for the original and for the perturbed images."""
    for name, keys in {"predictions.csv": ["path"], "changed.csv": ["path", "change"]}.items():
        before, after = (pd.read_csv(run / name, index_col=keys).probability for run in (first, second))
        differences = (before - after).abs()
        print(f"  {name}: {differences.count()} of {len(differences)} rows in both, within {differences.max():.1e}")


def main(arguments: argparse.Namespace, scratch_directory: Path) -> None:
    releases = {"0.4.0": (arguments.python, arguments.checkout.resolve()), "current": (sys.executable, REPOSITORY)}
    for release, installation in releases.items():  # compiles the imports
        time_training(*installation, scratch_directory / release / "demo", "data=demo", "data.demo.patients=40")
    data, rows = f"data.root='{arguments.data.resolve()}'", []
    for _ in range(arguments.trials):
        for release, installation in releases.items():
            shutil.rmtree(scratch_directory / release / "cache")
            for cache in TARGETS:
                times = time_training(*installation, scratch_directory / release / cache, data)
                print(f"{release}, {cache} cache: {times['seconds']:.1f} s", flush=True)
                rows.append({"cache": cache, "release": release, **times})
    medians = pd.DataFrame(rows).groupby(["cache", "release"]).median()
    print(medians.round(1))
    for cache, target in TARGETS.items():
        ratios = medians.loc[cache, "current"] / medians.loc[cache, "0.4.0"]
        print(f"{cache}: {ratios.seconds:.2f} of the time (target {target}), {ratios.cpu_seconds:.2f} of the CPU time")
        compare_predictions(*(scratch_directory / release / cache for release in releases))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of the Kermany data set")
    parser.add_argument("checkout", type=Path, help="the source of release 0.4.0")
    parser.add_argument("--python", default=sys.executable, help="an interpreter with the libraries of 0.4.0")
    parser.add_argument("--trials", type=int, default=3)
    if os.environ.get("OMP_NUM_THREADS"):
        raise SystemExit("unset OMP_NUM_THREADS, which fixes the thread count")
    with tempfile.TemporaryDirectory() as directory:
        main(parser.parse_args(), Path(directory))
