"""Migrate stored configs, checkpoints and metrics to `FORMAT`.

The module `format_N` converts format N to format N + 1.
"""

from __future__ import annotations

from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from pneumo.checkpoints.migrations import format_1, format_2, format_3
from pneumo.config.keys import JsonDict
from pneumo.utils.errors import PneumoError

if TYPE_CHECKING:
    from pneumo.checkpoints.run_directory import RunDirectory

FORMAT = 4
STEPS = {1: format_1, 2: format_2, 3: format_3}


def migrate_config(config: JsonDict, path: Path) -> JsonDict:
    for step in _list_steps(config, path):
        config = step.convert_config(config)
    return _drop_format(config)


def migrate_checkpoint(checkpoint: JsonDict, path: Path) -> JsonDict:
    for step in _list_steps(checkpoint, path):
        checkpoint = step.convert_checkpoint(checkpoint, path)
    return _drop_format(checkpoint)


def migrate_metrics(metrics: JsonDict, directory: RunDirectory) -> JsonDict:
    """Migrate the metrics of a run or an evaluation. Missing values are derived from the files in `directory`."""
    for step in _list_steps(metrics, directory.metrics):
        metrics = step.convert_metrics(metrics, directory)
    return _drop_format(metrics)


def _list_steps(stored: JsonDict, path: Path) -> list[ModuleType]:
    version = int(stored.get("format", 1))  # format 1 wrote no number into its config
    if version > FORMAT:
        raise PneumoError(f"{path} has format {version}, and this pneumo reads up to {FORMAT}: upgrade pneumo")
    return [STEPS[number] for number in range(version, FORMAT)]


def _drop_format(stored: JsonDict) -> JsonDict:
    return {key: value for key, value in stored.items() if key != "format"}
