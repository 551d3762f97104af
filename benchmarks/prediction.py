"""Time prediction through each interface, and by other tools: python benchmarks/prediction.py RUN FULL_SIZE

RUN may be `builtin`. torchxrayvision is timed where it is installed.
"""

import argparse
import importlib.util
import statistics
import sys
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import baseline
from measurement import measure_command, replicate_images

import pneumo
from pneumo.inference.predictor import Predictor

PNEUMO = [sys.executable, "-m", "pneumo"]
OTHER_TOOLS = [sys.executable, Path(__file__).with_name("other_tools.py")]
# The slower methods get fewer files.
PYTHON_FILE_COUNT, OTHER_TOOL_FILE_COUNT = 500, 100


def measure_median_seconds(function: Callable[[], object], repeat_count: int) -> float:
    return statistics.median(timeit.repeat(function, number=1, repeat=repeat_count))


def time_python(model: Predictor, single_file: Path, medium_set: Path) -> None:
    file = next(single_file.glob("*/*"))
    for name, function in {"predict": model.predict, "explain": model.explain}.items():
        print(f"model.{name}: one file in {1000 * measure_median_seconds(partial(function, file), 15):.0f} ms")
    rate = PYTHON_FILE_COUNT / measure_median_seconds(partial(model.predict, medium_set), 2)
    print(f"model.predict: {rate:.0f} files per second")


def time_command(run: Path, single_file: Path, large_set: Path, count: int, output: Path) -> float:
    """Return the files per second of `pneumo predict`, including start-up."""
    command = [*PNEUMO, "predict", run, "--device", "cpu", "-o", output]
    start = measure_median_seconds(partial(measure_command, [*command, single_file]), 5)
    measurement = measure_command([*command, large_set])
    rate = count / measurement.seconds
    print(
        f"pneumo predict: one file in {start:.1f} s; {count} in {measurement.seconds:.1f} s "
        f"and {measurement.peak_mb:.0f} MB, {rate:.0f} per second"
    )
    return rate


def time_other_tool(arguments: list[object], single_file: Path, small_set: Path, pneumo_rate: float) -> None:
    rate = float(measure_command([*OTHER_TOOLS, small_set, *arguments]).output.split()[-1])
    start = measure_median_seconds(partial(measure_command, [*OTHER_TOOLS, single_file, *arguments]), 3)
    print(
        f"{arguments[0]}: one file in {start:.1f} s; {rate:.1f} per second; pneumo predict is {pneumo_rate / rate:.1f}×"
    )


def main(run: Path, source: Path, count: int, scratch_directory: Path) -> None:
    single_file = replicate_images(source, scratch_directory / "single", 1)
    small_set = replicate_images(source, scratch_directory / "small", OTHER_TOOL_FILE_COUNT)
    medium_set = replicate_images(source, scratch_directory / "medium", PYTHON_FILE_COUNT)
    model = pneumo.load(run)
    time_python(model, single_file, medium_set)
    large_set = replicate_images(source, scratch_directory / "large", count)
    pneumo_rate = time_command(run, single_file, large_set, count, scratch_directory / "out.csv")

    rate = PYTHON_FILE_COUNT / measure_median_seconds(partial(baseline.predict, medium_set, model.name, model.size), 1)
    print(f"Pillow and torchvision loop: {rate:.0f} per second; pneumo predict is {pneumo_rate / rate:.1f}×")

    export = measure_command([*PNEUMO, "export", run, "-o", scratch_directory / "model.onnx"])
    print(f"pneumo export: {export.seconds:.0f} s")
    time_other_tool(["onnxruntime", scratch_directory / "model.onnx"], single_file, small_set, pneumo_rate)
    if importlib.util.find_spec("torchxrayvision"):
        time_other_tool(["torchxrayvision"], single_file, small_set, pneumo_rate)
    else:
        print("torchxrayvision is not installed")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("source", type=Path, help="class directories of full-size JPEGs or PNGs")
    parser.add_argument("--files", type=int, default=10_000, help="the file count for the command")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        main(options.run, options.source, options.files, Path(directory))
