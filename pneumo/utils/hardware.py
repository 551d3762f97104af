"""Choose the device and the precision."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from pneumo.utils.errors import PneumoError

log = logging.getLogger(__name__)


def choose_device(accelerator: str, gpu: int | None = None) -> torch.device:
    """Return the device for `accelerator`. `gpu` is the GPU's index, which may also be written as "cuda:1"."""
    name, _, number = accelerator.partition(":")
    if number.isdigit():
        gpu = int(number)
    cuda = name in ("auto", "gpu", "cuda") and torch.cuda.is_available()
    if cuda and gpu is not None and not 0 <= gpu < torch.cuda.device_count():
        raise PneumoError(f"there is no GPU {gpu}: PyTorch finds {torch.cuda.device_count()}, and counts from 0")
    if cuda and not has_kernels(torch.cuda.get_device_capability(gpu), torch.cuda.get_arch_list()):
        problem = f"this PyTorch has no kernels for the {torch.cuda.get_device_name(gpu)}"
        if name != "auto":
            raise PneumoError(f"{problem}: install a build that has, or use the CPU")
        log.warning(f"Using the CPU, as {problem}")
        cuda = False
    if cuda:
        return torch.device("cuda" if gpu is None else f"cuda:{gpu}")
    usable = ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    if name == "auto":
        return torch.device(usable[0])
    if name not in usable:
        others = ["cuda", *usable] if torch.cuda.is_available() else usable
        raise PneumoError(f"PyTorch finds no '{accelerator}' device here; it can use {' or '.join(others)}")
    return torch.device(name)


def count_devices(accelerator: str, devices: int | str | list[int]) -> int:
    """Return how many devices Lightning uses on this machine.

    Args:
        accelerator: The value of `trainer.accelerator`.
        devices: The value of `trainer.devices`: a count, GPU indices, or "auto" or -1 for all GPUs.
    """
    if isinstance(devices, list):
        return len(devices)
    if str(devices) in ("auto", "-1"):
        return 1 if accelerator in ("cpu", "mps") else max(torch.cuda.device_count(), 1)
    return int(devices) if str(devices).isdigit() else len(str(devices).rstrip(",").split(","))


def has_kernels(capability: tuple[int, int], architectures: list[str]) -> bool:
    """Return whether a build for `architectures` runs on a GPU of `capability`.

    Binaries (sm_) run on later GPUs of their generation, and PTX (compute_) on all later ones.
    """
    built = [match.groups() for name in architectures if (match := re.match(r"(sm|compute)_(\d+)(\d)", name))]
    return not built or any(  # ROCm names its architectures otherwise
        (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0])
        for kind, major, minor in built
    )


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Compute float32 in full precision. On recent GPUs, convolutions default to TF32, with a 10-bit mantissa."""
    backends: list[Any] = [torch.backends.cudnn.conv, torch.backends.cuda.matmul]  # type: ignore[attr-defined]
    before = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        yield
    finally:
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` supports bfloat16 natively. Emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        # torch.cuda.is_bf16_supported asks the current GPU, which may be another one.
        return bool(torch.version.hip) or torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type == "cpu":
        capabilities = torch.cpu.get_capabilities()
        return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
    return False


def choose_precision(device: torch.device) -> str:
    if has_bfloat16(device):
        return "bf16-mixed"
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0):
        return "16-mixed"
    return "32-true"
