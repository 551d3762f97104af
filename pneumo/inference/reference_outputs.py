"""Detect that the code of a custom network has changed since its run was stored.

A checkpoint stores only the weights, and the code comes from the user's file. So the metadata also stores the network's
outputs for fixed reference images. An edit that changes them is rejected; a new comment or a renamed variable is not.
"""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pneumo.checkpoints.checkpoint import Checkpoint, load_checkpoint
from pneumo.checkpoints.run_directory import RunDirectory
from pneumo.config.schema import Config
from pneumo.models.factory import Model, load_model
from pneumo.utils.errors import PneumoError

MAX_REFERENCE_VALUES = 1000
# Relative to the largest output. Another CPU sums float32 in another order, which changes outputs by about 1e-6.
RELATIVE_TOLERANCE = 1e-3
MIN_OUTPUT_SCALE = 0.1


def _has_custom_network(config: Config) -> bool:
    network = config.model.network
    return network is not None and not str(network.target).startswith("pneumo.")


def add_reference_outputs(checkpoint: Checkpoint) -> Checkpoint:
    """Return `checkpoint` with its reference outputs in the metadata, if it has a custom network."""
    if not _has_custom_network(checkpoint.metadata.config):
        return checkpoint
    outputs = _compute_reference_outputs(load_model(checkpoint), checkpoint.metadata.config.data.size)
    return Checkpoint(checkpoint.metadata.replace(probe=outputs), checkpoint.contents)


def check_reference_outputs(checkpoint: Checkpoint, run: Path) -> None:
    """Raise if the current code does not reproduce the reference outputs of `checkpoint`, from `run`."""
    config, expected = checkpoint.metadata.config, checkpoint.metadata.probe
    if expected is None or config.model.network is None:
        return
    model = load_model(checkpoint)
    try:
        outputs = _compute_reference_outputs(model, config.data.size)
    except RuntimeError:  # such as a shape mismatch between layers
        outputs = torch.empty(0)
    tolerance = RELATIVE_TOLERANCE * max(float(expected.nan_to_num(0, 0, 0).abs().max()), MIN_OUTPUT_SCALE)
    if outputs.shape != expected.shape or not torch.allclose(outputs, expected, 0, tolerance, equal_nan=True):
        raise PneumoError(
            f"{config.model.network.target} has changed, and no longer computes what it did in {run}. Undo the edit, "
            "or use the copy of your code that the run keeps in .hydra/code"
        )


def check_stored_network(directory: RunDirectory, config: Config) -> None:
    """Check the reference outputs of the run in `directory`, before it is resumed with `config`."""
    if _has_custom_network(config) and directory.last.exists():
        check_reference_outputs(load_checkpoint(directory.last), directory.path)


def _compute_reference_outputs(model: Model, size: int) -> Tensor:
    """Run on the CPU with a fixed seed, since a network may draw random numbers in evaluation mode."""
    with torch.no_grad(), torch.random.fork_rng([]), torch.autocast("cpu", enabled=False):
        torch.default_generator.manual_seed(0)
        outputs = model(_make_reference_images(size)).flatten()
    return outputs[:: len(outputs) // MAX_REFERENCE_VALUES + 1].clone()


def _make_reference_images(size: int) -> Tensor:
    """Return two asymmetric images: broad shapes at full contrast, and fine texture. Stored runs depend on them."""
    y, x = np.mgrid[:size, :size] / size
    shapes = 0.5 + 0.6 * np.sin(9 * x + 2 * y + 0.5) * np.cos(4 * y - x)
    texture = 0.2 + 0.4 * y + 0.2 * np.sin(90 * x * x + 70 * y * (1 + x))
    return torch.from_numpy(np.stack([shapes, texture]).clip(0, 1)).float()[:, None]
