"""Time GPU training against a baseline and a CUDA graph, and GPU prediction: python benchmarks/gpu.py FULL_SIZE"""

import os
import sys
import tempfile
import time
from pathlib import Path

import baseline
import torch
import torch.nn.functional as F
from measurement import replicate_images

import pneumo
from pneumo.cli.hydra_app import load_config
from pneumo.config.schema import Config
from pneumo.models.factory import build_model

UNTRAINED = ["model.network.pretrained=false", "data.early_size=null"]
# The overrides of each configuration, and the network of its baseline.
CONFIGURATIONS = {
    "cnn2": (["model=cnn2"], "cnn2"),
    "cnn4": (["model=cnn4"], "cnn4"),
    "quick": (["experiment=quick", *UNTRAINED], "resnet18"),
    "best": (["experiment=best", *UNTRAINED], "resnet18"),
}
STEP_COUNT, BASELINE_FILE_COUNT = 1000, 3072
GPU = torch.device("cuda")


def measure_pneumo_rate(overrides: list[str], directory: Path) -> float:
    """Measure the second epoch of a run on synthetic images, with augmentation, validation and checkpoints."""
    epoch_ends = []

    def record_epoch_end(line: str) -> None:
        if line.startswith("Epoch"):
            epoch_ends.append(time.perf_counter())

    pneumo.set_progress(record_epoch_end)
    length = ["trainer.max_epochs=2", f"+min_epoch_size={STEP_COUNT * baseline.BATCH_SIZE}"]
    pneumo.train(*overrides, *length, "data=demo", "data.demo.patients=200", "test=false", f"hydra.run.dir={directory}")
    return STEP_COUNT * baseline.BATCH_SIZE / (epoch_ends[1] - epoch_ends[0])


def measure_baseline_rate(name: str, size: int, directory: Path) -> float:
    """Measure an epoch over an ImageFolder, with one DataLoader worker per core."""
    model = baseline.build_network(name).to(GPU)
    model(torch.rand(baseline.BATCH_SIZE, 1, size, size, device=GPU)).sum().backward()  # warm-up
    loader = baseline.build_loader(directory, size, os.cpu_count() or 2, augment=True)
    return baseline.measure_epoch_rate(model, torch.optim.AdamW(model.parameters()), loader)


def measure_bare_rates(config: Config) -> tuple[float, float]:
    """Measure bfloat16 training steps on one batch in GPU memory: in eager mode, and as a CUDA graph."""
    model = build_model(config.model, config.data.size).to(GPU)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, capturable=True)
    images = torch.rand(baseline.BATCH_SIZE, 1, config.data.size, config.data.size, device=GPU)
    labels = torch.rand(baseline.BATCH_SIZE, device=GPU).round()

    def run_step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            loss = F.binary_cross_entropy_with_logits(model(images).flatten(), labels)
        loss.backward()
        optimizer.step()

    graph, stream, rates = torch.cuda.CUDAGraph(), torch.cuda.Stream(), []
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(10):
            run_step()
        with torch.cuda.graph(graph, stream=stream):
            run_step()
        for step_function in (run_step, graph.replay):
            start_time = time.perf_counter()
            for _ in range(STEP_COUNT // 4):
                step_function()
            torch.cuda.synchronize()
            rates.append(STEP_COUNT // 4 * baseline.BATCH_SIZE / (time.perf_counter() - start_time))
    return rates[0], rates[1]


def measure_prediction_rate(device: str, directory: Path) -> float:
    model = pneumo.load("builtin", device)
    model.predict(next(directory.glob("*/*")))  # warm-up
    start_time = time.perf_counter()
    return len(model.predict(directory)) / (time.perf_counter() - start_time)


def main(source: Path, scratch_directory: Path) -> None:
    files = replicate_images(source, scratch_directory / "files", BASELINE_FILE_COUNT)
    print(f"Images per second on the {torch.cuda.get_device_name()}, with {os.cpu_count()} cores")
    for name, (overrides, baseline_network) in CONFIGURATIONS.items():
        config = load_config(*overrides)
        baseline_rate = measure_baseline_rate(baseline_network, config.data.size, files)
        bare, graph = measure_bare_rates(config)
        rate = measure_pneumo_rate(overrides, scratch_directory / name)
        print(
            f"{name}: {rate:.0f}; baseline {baseline_rate:.0f} ({rate / baseline_rate:.1f}×); "
            f"bare {bare:.0f} ({rate / bare:.1f}×); graph {graph:.0f} ({rate / graph:.2f})",
            flush=True,
        )
    for device in ("gpu", "cpu"):
        print(
            f"builtin predicts {measure_prediction_rate(device, files):.0f} files per second on the {device}",
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(sys.argv[1]), Path(directory))
