"""Conventional, untuned PyTorch implementations, which are the baselines of the benchmarks."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

BATCH_SIZE = 32


def build_network(name: str) -> nn.Module:
    """Build the counterpart of the pneumo model `name`. For the evidence network, it is the full ResNet-18."""
    if name == "evidence":
        name = "resnet18"
    if name not in ("cnn2", "cnn4"):
        return timm.create_model(name, in_chans=1, num_classes=1)
    layers: list[nn.Module] = []
    if name == "cnn2":
        layers += [nn.Conv2d(1, 32, 2, 2), nn.ReLU(), nn.MaxPool2d(2)]
        layers += [nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(4096, 512), nn.ReLU(), nn.Linear(512, 1))
    for in_channels, out_channels in [(1, 64), (64, 128), (128, 256), (256, 512)]:
        layers += [nn.Conv2d(in_channels, out_channels, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3)]
    head = [nn.Linear(2048, 512), nn.ReLU(), nn.Linear(512, 128), nn.ReLU(), nn.Linear(128, 1)]
    return nn.Sequential(*layers, nn.Flatten(), *head)


def build_loader(directory: Path, size: int, worker_count: int, augment: bool) -> DataLoader:
    """Load `directory` at `size` pixels with `worker_count` workers, and with augmentation if `augment` is set."""
    augmentations = [
        transforms.RandomResizedCrop(size),
        transforms.RandomHorizontalFlip(),
        transforms.RandomRotation(10),
        transforms.ColorJitter(0.3, 0.3),
    ]
    steps = [
        transforms.Grayscale(),
        *(augmentations if augment else [transforms.Resize((size, size))]),
        transforms.ToTensor(),
    ]
    return DataLoader(
        datasets.ImageFolder(directory, transforms.Compose(steps)), BATCH_SIZE, True, num_workers=worker_count
    )


def wait_for_device(model: nn.Module) -> None:
    """Read a weight of `model`, which blocks until its device has finished all queued work."""
    next(model.parameters()).sum().item()


def measure_epoch_rate(
    model: nn.Module, optimizer: torch.optim.Optimizer, batches: Iterable[Any], mixed: bool = False
) -> float:
    """Train `model` on `batches` with `optimizer`, in bfloat16 if `mixed` is set. Return images per second."""
    start_time, count, device = time.perf_counter(), 0, next(model.parameters()).device
    for images, labels in batches:
        with torch.autocast(device.type, torch.bfloat16, enabled=mixed):
            loss = F.binary_cross_entropy_with_logits(model(images.to(device)).flatten(), labels.to(device).float())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        count += len(labels)
    wait_for_device(model)
    return count / (time.perf_counter() - start_time)


@torch.no_grad()
def predict(directory: Path, name: str, size: int) -> list[float]:
    """Score each image in `directory` at `size` pixels with an untrained network `name`."""
    model = build_network(name).eval()
    prepare = transforms.Compose([transforms.Resize((size, size)), transforms.ToTensor()])
    return [model(prepare(Image.open(file).convert("L"))[None]).sigmoid().item() for file in directory.glob("*/*")]
