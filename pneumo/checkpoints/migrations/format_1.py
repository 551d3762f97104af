"""Migrate format 1, which releases 0.1.0 and 0.2.0 wrote, to format 2."""

from __future__ import annotations

import html
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from pneumo.config.keys import JsonDict
from pneumo.config.preprocessing import CACHE_IMAGE_SIZE
from pneumo.config.schema import (
    CallbacksConfig,
    Config,
    ConfigSection,
    DataConfig,
    FeaturesConfig,
    ModelConfig,
    ReportConfig,
)
from pneumo.utils.files import compute_fingerprint

if TYPE_CHECKING:
    from pneumo.checkpoints.run_directory import RunDirectory

FORMAT_1_DECODING = {"trim": False, "robust_stretch": False, "blacken_padding": False}
TIMM_NETWORKS = ("pneumo.models.pretrained.", "pneumo.models.ensemble.", "pneumo.models.unet.")
INTERNAL_METRICS = ("n", "accuracy", "sensitivity", "specificity", "auroc", "dice")


def convert_config(config: JsonDict) -> JsonDict:
    def drop_unused(section: JsonDict, schema: type[ConfigSection], *new_keys: str) -> JsonDict:
        """Drop the keys that format 1 stored but ignored: those not in `schema`, and `new_keys`, which are read now."""
        return {key: value for key, value in section.items() if key in schema.model_fields and key not in new_keys}

    config = drop_unused(config, Config, "loss", "task", "debug", "trust")
    unused_model_keys = ["network"] if config["model"]["task"] == "classical" else ["estimator", "params"]
    config |= {
        "data": drop_unused(config["data"], DataConfig, "source", "sites", "test_site", "columns", "labels", "label"),
        "model": drop_unused(config["model"], ModelConfig, *unused_model_keys),
        "features": config["features"] and drop_unused(config["features"], FeaturesConfig),
        "callbacks": drop_unused(config["callbacks"], CallbacksConfig, "mode"),
        "report": drop_unused(config["report"], ReportConfig),
    }
    if config["model"].get("network", {}).get("_target_", "").startswith(TIMM_NETWORKS):
        config["model"]["network"] = {**config["model"]["network"], "match_statistics": False}
    if config["model"]["task"] in ("segment", "reconstruct"):  # which did not read it
        config["optim"] = {**config["optim"], "balance_classes": False}
    config["data"] |= {"laterals": "keep"}
    logger = {"tensorboard": {"_target_": "pneumo.training.loggers.TensorBoard"}}
    return {**config, "prevalence": "validation", "false_alarms": None, "logger": logger}


def convert_checkpoint(checkpoint: JsonDict, path: Path) -> JsonDict:
    metadata = dict(checkpoint["card"])
    hash_preprocessing = {"side": CACHE_IMAGE_SIZE, **FORMAT_1_DECODING}
    metadata |= {
        "config": convert_config(metadata["config"]),
        "preprocessing": {"side": metadata["preprocessing"]["side"], **FORMAT_1_DECODING},
        "trained_on": "drawn phantoms" if metadata["synthetic"] else _get_data_name(metadata["config"]["data"]),
        "has_normal": True,
        "seen": [
            {"split": split, "preprocessing": hash_preprocessing, "keys": keys}
            for split, keys in metadata["seen"].items()
        ],
        "familiarity": {"thumbnails": metadata["familiarity"]},
    }
    if path.name == "best.ckpt":
        with suppress(OSError, ValueError, KeyError):  # the weights do not depend on that file
            metadata |= _derive_metadata(metadata, json.loads((path.parent.parent / "metrics.json").read_bytes()))
    return {**checkpoint, "card": metadata}


def convert_metrics(metrics: JsonDict, directory: RunDirectory) -> JsonDict:
    metrics = {**metrics, "has_normal": "classes" in metrics}
    if "val" in metrics:
        return {**metrics, "data": _get_data_name(directory.read_config().data.model_dump())}
    model, data = _parse_report_title(directory)
    evaluation: JsonDict = {
        "model": model,
        "task": "classify" if "classes" in metrics else "segment",
        "run": "",
        "identity": compute_fingerprint([model, metrics["threshold"]]),
        "trained_on": "",
        "split": "all",
        "include_seen": True,
        "home": {},
    }
    return {**metrics, "data": data, "evaluation": evaluation}


def _get_data_name(data: JsonDict) -> str:
    if data.get("demo"):
        return "drawn phantoms"
    return Path(data["root"]).name if data["root"] else "the Kermany set"


def _derive_metadata(metadata: JsonDict, metrics: JsonDict) -> JsonDict:
    """Return the run's internal metrics, and the prevalence that its probabilities assume: that of validation."""
    split = "test" if "test" in metrics else "val"
    derived = {
        "home": {"split": split, **{key: metrics[split][key] for key in INTERNAL_METRICS if key in metrics[split]}}
    }
    if "confusion" in metrics["val"]:
        positives = sum(metrics["val"]["confusion"][1])
        derived["platt"] = {**metadata["platt"], "prevalence": positives / metrics["val"]["n"]}
    return derived


def _parse_report_title(directory: RunDirectory) -> tuple[str, str]:
    """Return the model and the data of an evaluation, which named them only in the title of its report."""
    report = directory.path / "report.html"
    title = re.search(r"<title>(.+?) on (.+?)</title>", report.read_text("utf-8")) if report.exists() else None
    if title is None:
        return directory.path.resolve().name, directory.path.resolve().name
    return html.unescape(title[1]), html.unescape(title[2])
