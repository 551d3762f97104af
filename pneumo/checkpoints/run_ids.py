"""The IDs by which `compare` groups runs by data and by configuration. metrics.json stores them."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pneumo.config.keys import JsonDict, get_policy_keys, get_set_values, is_under
from pneumo.config.schema import CLASSIFIER, NETWORK, NOT_COMPARED, SEGMENTER, Config
from pneumo.utils.files import compute_fingerprint

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class RunIds:
    format: int  # in which the run was written
    # Of all images and labels, independent of their split and location. None if that was not recorded.
    data: str | None
    # Of the paths and labels of the test set. It finds the data of a run that has no `data`.
    test_files: str
    # Of the configuration. Equal for runs that differ only in seed or fold.
    recipe: str


def get_compared_values(config: Config) -> JsonDict:
    """Return the flat values that identify a configuration: those in use, except the seed and the data paths.

    Runs store a hash of them, so these rules are fixed, while those of `select_used_config` may change.
    """
    unused_keys = [*get_policy_keys(NOT_COMPARED), "data.root", "data.images"]
    if not config.trains_network:
        unused_keys += [*get_policy_keys(NETWORK), "features.training"]
    if config.model.task not in ("classify", "classical"):
        unused_keys += get_policy_keys(CLASSIFIER)
    if config.model.task != "segment":
        unused_keys += get_policy_keys(SEGMENTER)
    if not config.data.findings:
        unused_keys.append("finding_threshold")
    if not config.targets_sensitivity:
        unused_keys.append("target_sensitivity")
    values = {key: value for key, value in get_set_values(config).items() if not is_under(key, unused_keys)}
    # This is a network's key, but a classical model reads it too.
    values["optim.balance_classes"] = config.optim.balance_classes
    return dict(sorted(values.items()))


def get_masks_name(config: Config) -> str:
    """Return a name that distinguishes sets of masks on the same images, or "" if the model uses no masks."""
    if config.model.task != "segment":
        return ""
    if config.data.demo:
        return config.data.demo.masks
    return Path(str(config.data.root)).name


def hash_test_files(split: pd.DataFrame, config: Config) -> str:
    """Hash the paths and labels of the test rows of `split`, which is the run's split.csv."""
    test = split[split.split == "test"]
    return compute_fingerprint([sorted(zip(test.path, test.label, strict=True)), get_masks_name(config)])
