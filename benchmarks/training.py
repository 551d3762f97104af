"""Time training and decoding against a PyTorch baseline: python benchmarks/training.py FULL_SIZE"""

import logging
import os
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import baseline
import numpy as np
import torch
from lightning import Callback, Trainer
from measurement import measure_command, replicate_images

from pneumo import Classify, XrayDataModule
from pneumo.cli.hydra_app import load_config
from pneumo.config.preprocessing import CACHE_IMAGE_SIZE, Preprocessing
from pneumo.config.schema import Config
from pneumo.data.cache import load_cached_pixels
from pneumo.data.samples import load_samples
from pneumo.data.sources.roots import open_roots
from pneumo.models.factory import build_model
from pneumo.transforms.augmentation import augment
from pneumo.utils.hardware import choose_precision
from pneumo.utils.memory import enable_memory_reuse

FILE_COUNTS = {"model=cnn2": 1024, "model=cnn4": 128, "experiment=quick": 256}
WORKER_COUNTS = sorted({0, 2, os.cpu_count() or 2})
EPOCH_COUNT = 4


class EpochTimer(Callback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_train_epoch_start(self, *arguments: Any) -> None:
        self.start_time = time.perf_counter()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self.seconds.append(time.perf_counter() - self.start_time)


def measure_pneumo_rate(directory: Path, config: Config, precision: Any, use_lightning: bool) -> float:
    """Return the median epoch's images per second. The bare loop has the same model and augmentation."""
    enable_memory_reuse()
    size, model = config.data.size, build_model(config.model, config.data.size)
    samples = load_samples(open_roots([directory], config.data), Preprocessing())
    if use_lightning:
        # The files are duplicates of a few images, so they cannot be split.
        samples = replace(samples, table=samples.table.assign(split="train"))
        options: Any = {"size": size, "batch_size": baseline.BATCH_SIZE, "augment": config.augment.model_dump()}
        data, timer = XrayDataModule(directory, samples=samples, **options), EpochTimer()
        quiet: Any = dict.fromkeys(
            ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
        )
        trainer = Trainer(
            accelerator="cpu",
            devices=1,
            precision=precision,
            max_epochs=EPOCH_COUNT,
            limit_val_batches=0,
            callbacks=[timer],
            **quiet,
        )
        trainer.fit(Classify(model, **config.optim.model_dump()), datamodule=data)
        return len(samples.table) / statistics.median(timer.seconds)
    pixels, labels = (torch.tensor(np.array(values)) for values in (samples.pixels, samples.table.target))
    optimizer, rates = torch.optim.AdamW(model.train().parameters(), fused=True), []
    for _ in range(EPOCH_COUNT):
        order = torch.randperm(len(labels)).split(baseline.BATCH_SIZE)
        batches = ((augment(config.augment, pixels[rows], size)[0], labels[rows]) for rows in order)
        rates.append(baseline.measure_epoch_rate(model, optimizer, batches, precision != "32-true"))
    return statistics.median(rates)


def measure_baseline_rate(directory: Path, config: Config, worker_count: int) -> float:
    model, size = baseline.build_network(config.model.name), config.data.size
    model(torch.rand(2, 1, size, size)).sum().backward()  # warm-up
    return baseline.measure_epoch_rate(
        model, torch.optim.AdamW(model.parameters()), baseline.build_loader(directory, size, worker_count, True)
    )


def measure_decoding_rate(directory: Path, worker_count: int | None) -> float:
    """Measure a DataLoader's pass with `worker_count` workers or, for None, pneumo's pass that fills the cache."""
    start_time = time.perf_counter()
    if worker_count is None:
        os.environ["PNEUMO_CACHE"] = tempfile.mkdtemp(dir=directory.parent)
        count = len(load_cached_pixels(directory, sorted(directory.glob("*/*")), Preprocessing())[1])
    else:
        count = sum(
            len(labels) for _, labels in baseline.build_loader(directory, CACHE_IMAGE_SIZE, worker_count, False)
        )
    return count / (time.perf_counter() - start_time)


def measure_in_subprocess(*arguments: object) -> float:
    """Return images per second. A subprocess keeps pneumo's allocator settings from affecting the baseline."""
    return float(measure_command([sys.executable, "-W", "ignore", __file__, *arguments]).output.split()[-1])


def main(source: Path, scratch_directory: Path) -> None:
    directories = {
        override: replicate_images(source, scratch_directory / str(count), count)
        for override, count in FILE_COUNTS.items()
    }
    rate = max(measure_decoding_rate(directories["model=cnn2"], None) for _ in range(3))
    baseline_rate = max(measure_decoding_rate(directories["model=cnn2"], workers) for workers in WORKER_COUNTS * 2)
    print(f"First decoding: {rate:.0f} images/s against {baseline_rate:.0f}: {rate / baseline_rate:.1f}×")
    best_precision = choose_precision(torch.device("cpu"))
    for override, directory in directories.items():
        baseline_rate = max(
            measure_baseline_rate(directory, load_config(override), workers) for workers in WORKER_COUNTS
        )
        rates = {
            precision: measure_in_subprocess(directory, override, precision, "lightning")
            for precision in dict.fromkeys([best_precision, "32-true"])
        }
        for precision, rate in rates.items():
            print(
                f"{override}, {precision}: {rate:.0f} images/s against {baseline_rate:.1f}: {rate / baseline_rate:.1f}×"
            )
        bare = measure_in_subprocess(directory, override, best_precision, "bare")
        print(f"{override}, bare loop: {bare:.0f} images/s, of which pneumo reaches {rates[best_precision] / bare:.2f}")


if __name__ == "__main__":
    if len(sys.argv) == 5:
        logging.disable(logging.INFO)
        directory, override, precision, loop = sys.argv[1:]
        print(measure_pneumo_rate(Path(directory), load_config(override), precision, loop == "lightning"))
    else:
        with tempfile.TemporaryDirectory() as directory:
            main(Path(sys.argv[1]), Path(directory))
