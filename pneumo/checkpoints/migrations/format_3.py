"""Migrate format 3, which release 0.4.0 wrote, to format 4."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pneumo.checkpoints.migrations import skops_pipeline
from pneumo.config.keys import JsonDict

if TYPE_CHECKING:
    from pneumo.checkpoints.run_directory import RunDirectory


METADATA_KEYS = {
    "familiarity": "ood_detector",
    "least_area": "min_area",
    "own_metrics": "internal_metrics",
    "platt": "calibration",
    "seen": "training_fingerprints",
}
MOVED_TARGETS = {
    "pneumo.tasks.losses.CrossEntropy": "pneumo.modules.losses.CrossEntropy",
    "pneumo.tasks.losses.DiceAndCrossEntropy": "pneumo.modules.losses.DiceAndCrossEntropy",
    "pneumo.tasks.losses.Focal": "pneumo.modules.losses.Focal",
    "pneumo.tasks.classify.module.Classify": "pneumo.modules.classification.Classify",
    "pneumo.tasks.reconstruct.module.Reconstruct": "pneumo.modules.autoencoder.Reconstruct",
    "pneumo.tasks.segment.module.Segment": "pneumo.modules.segmentation.Segment",
}


def convert_config(config: JsonDict) -> JsonDict:
    config = {**config, "data": {**config["data"], "balance_views": False}}  # format 3 balanced only within sites
    return _add_min_epoch_size(_move_targets(config))


def _add_min_epoch_size(config: JsonDict) -> JsonDict:
    """An epoch of format 3 repeated a small training set up to `min_epoch_size` images."""
    trainer = config["trainer"]
    if config.get("debug", {}).get("overfit"):
        return {**config, "min_epoch_size": 20 * config["data"]["batch_size"]}
    if trainer["min_samples"] and trainer["max_epochs"]:
        return {**config, "min_epoch_size": math.ceil(trainer["min_samples"] / trainer["max_epochs"])}
    return config


def convert_checkpoint(checkpoint: JsonDict, path: Path) -> JsonDict:
    checkpoint = dict(skops_pipeline.convert_checkpoint(_convert_averaging_state(checkpoint)))
    metadata = {METADATA_KEYS.get(key, key): value for key, value in checkpoint.pop("card").items()}
    with_negative = "multiclass_with_negative" if len(metadata["classes"]) > 2 else "binary"
    metadata["problem_type"] = with_negative if metadata.pop("has_normal") else "multiclass"
    metadata["config"] = convert_config(metadata["config"])
    metadata["preprocessing"] = _convert_preprocessing(metadata["preprocessing"])
    metadata["training_fingerprints"] = list(map(_convert_fingerprints, metadata["training_fingerprints"]))
    return {**checkpoint, "metadata": metadata}


def _convert_preprocessing(stored: JsonDict) -> JsonDict:
    steps = tuple(step if isinstance(step, str) else {"weights": step["finder"]} for step in stored["steps"])
    return {"image_size": stored["side"], "steps": steps}


def _convert_fingerprints(record: JsonDict) -> JsonDict:
    record = {**record, "preprocessing": _convert_preprocessing(record["preprocessing"])}
    # Format 3 hashed some IDs with thousands separators differently, so both hashes are looked up.
    for key, form in (("patient_forms", "$scope:$id"), ("id_forms", "id:$id")):
        if form in record[key]:
            record[key] = [*record[key], form.replace("$id", "$format_3_id")]
    return record


def _move_targets(value: Any) -> Any:
    """Replace each `_target_` under `value` whose class has moved."""
    if isinstance(value, list):
        return [_move_targets(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: MOVED_TARGETS.get(item, item) if key == "_target_" else _move_targets(item) for key, item in value.items()
    }


def convert_metrics(metrics: JsonDict, directory: RunDirectory) -> JsonDict:
    """An evaluation's `subject` hashes the config, whose keys have changed, so it cannot be recomputed."""
    if "evaluation" not in metrics:
        return metrics
    return {**metrics, "evaluation": {key: value for key, value in metrics["evaluation"].items() if key != "subject"}}


def _convert_averaging_state(checkpoint: JsonDict) -> JsonDict:
    """Move the non-averaged weights from `learner.` in `state_dict` to the keys of Lightning's `WeightAveraging`."""
    import torch  # migrating a config or metrics does not load torch

    state = checkpoint.get("state_dict", {})
    averaged_state = {key: value for key, value in state.items() if not key.startswith("learner.")}
    current_state = {key.replace("learner.", "model.", 1): state[key] for key in state if key not in averaged_state}
    if not current_state:
        return checkpoint
    return {
        **checkpoint,
        "state_dict": averaged_state,
        "current_model_state": averaged_state | current_state,
        "averaging_state": {"n_averaged": torch.tensor(checkpoint["global_step"])},
    }
