"""Shared helpers: replicate image files, and measure the time and memory of a command."""

import os
import shutil
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import psutil

from pneumo.data.sources.files import iter_image_files


def replicate_images(source: Path, target: Path, count: int) -> Path:
    """Copy the images in the class directories of `source` to `target`, cyclically, until there are `count`."""
    for index, file in zip(range(count), cycle(iter_image_files(source))):
        copy = target / file.parent.name / f"{index:06d}{file.suffix}"
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    os.sync()  # otherwise the write-back would slow the next measurement
    return target


@dataclass
class Measurement:
    seconds: float
    peak_mb: float  # resident memory, excluding mapped files such as the cache
    output: str


def measure_command(command: Sequence[object], **environment: str) -> Measurement:
    """Run `command` with `environment` added. Linux only, because the size of mapped files comes from /proc."""
    start_time, peak = time.perf_counter(), 0
    with subprocess.Popen(
        list(map(str, command)), env=os.environ | environment, stdout=subprocess.PIPE, text=True
    ) as process:
        monitor = psutil.Process(process.pid)
        while True:
            memory = monitor.memory_info()
            peak = max(peak, memory.rss - memory.shared)
            try:
                output = process.communicate(timeout=0.05)[0]
                break
            except subprocess.TimeoutExpired:
                continue
    if process.returncode:
        raise SystemExit(f"{command} failed:\n{output}")
    return Measurement(time.perf_counter() - start_time, peak / 1e6, output)
