"""Pneumonia detection on chest X-rays. For research, not for diagnosis."""

# Slow imports are deferred, so that `import pneumo` and `pneumo --help` do not wait for torch.
from __future__ import annotations

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pneumo.utils import VERSION
from pneumo.utils.errors import PneumoError
from pneumo.utils.log import set_progress

if TYPE_CHECKING:
    from collections.abc import Iterable

    from pneumo.data.datamodule import XrayDataModule
    from pneumo.inference.predictor import Predictor
    from pneumo.modules.autoencoder import Reconstruct
    from pneumo.modules.classification import Classify
    from pneumo.modules.segmentation import Segment

__version__ = VERSION
__all__ = ["Classify", "PneumoError", "Reconstruct", "Segment", "XrayDataModule", "load", "set_progress", "train"]
_LAZY_MODULES = {
    "XrayDataModule": "data.datamodule",
    "Classify": "modules.classification",
    "Reconstruct": "modules.autoencoder",
    "Segment": "modules.segmentation",
}


def train(*overrides: str) -> Path:
    """Train one run, as `python train.py` does. The caller's random state, logging and environment are restored.

    Args:
        overrides: The command-line arguments, one per string, such as "model=cnn2". Of Hydra's options,
            "--config-dir" and "--config-name" work here. Sweeps and `trainer=ddp` need the command line.

    Returns:
        The run directory, with its report, metrics and checkpoints.

    Raises:
        PneumoError: For invalid input, such as an unknown config key or an unreadable file.

    Example:
        >>> run = pneumo.train("data=demo", "model=cnn2", "trainer.max_epochs=5")
        >>> model = pneumo.load(run)
    """
    from pneumo.cli.hydra_app import train as train_run
    from pneumo.training.processes import preserve_process_state

    with preserve_process_state():
        return train_run(overrides)


def load(
    run: str | Path,
    device: str = "cpu",
    *,
    trust: Iterable[str] = (),
    threshold: float | None = None,
    prevalence: float | None = None,
    finding: str | None = None,
) -> Predictor:
    """Load a trained model. This downloads nothing.

    Args:
        run: A run directory, one of its checkpoints, or "builtin" for the bundled model.
        device: "cpu", "gpu", "mps" or "auto"; or one GPU of several, as in "cuda:1".
        trust: The modules outside pneumo that the run may import, for a custom network.
        threshold: The minimum probability of a positive prediction. It replaces the run's threshold.
        prevalence: The fraction of positives that the probabilities assume. It does not change the predictions.
        finding: The finding of a multi-label model to which `threshold` and `prevalence` apply, and which `explain`
            shows by default. The default is its first finding.

    Returns:
        The model. `predict(images)` returns a table with one row per image, `explain(images)` heatmaps, and
        `embed(images)` feature vectors.

    Raises:
        PneumoError: If the run is missing or damaged, needs `trust`, or its custom network's code has changed.

    Example:
        >>> model = pneumo.load("builtin", prevalence=0.05)
        >>> model.predict(["a.png", "b.dcm"])[["path", "probability", "prediction"]]
        >>> model.explain("a.png").overlay.save("a_heatmap.png")
    """
    from pneumo.inference.loading import load_predictor

    return load_predictor(Path(run), device, trust, threshold, prevalence, finding)


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'pneumo' has no attribute '{name}'")
    return getattr(import_module(f"pneumo.{_LAZY_MODULES[name]}"), name)
