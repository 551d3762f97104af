"""Migrate format 2, which release 0.3.0 wrote, to format 3."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from pneumo.checkpoints.run_ids import RunIds, get_compared_values, hash_test_files
from pneumo.config.keys import JsonDict
from pneumo.utils.files import compute_fingerprint

if TYPE_CHECKING:
    import pandas as pd

    from pneumo.checkpoints.run_directory import RunDirectory

# Format 2's, then format 1's. A record of format 1 may be in metadata of format 2, through init=.
OLD_PATIENT_FORMS = [
    "dicom:$dicom",
    "name:$name",
    "$root:$patient_key",
    "$root:$site:$patient_key",
    ["", "$patient"],
    ["$root", "$patient"],
]
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xlsm")


def convert_config(config: JsonDict) -> JsonDict:
    data = {**_convert_data_config(config["data"]), "crop": "none"}
    return {**config, "data": data, "trainer": {**config["trainer"], "min_samples": 0}}


def _convert_data_config(data: JsonDict) -> JsonDict:
    """Format 2 ignored the keys that had no effect, which are now rejected, and a `finding` column."""
    roots = data["root"] if isinstance(data["root"], list) else [data["root"]]
    paths = [Path(root) for root in roots if root]
    label_tables = [path for path in paths if path.suffix.lower() in TABLE_SUFFIXES]
    if not label_tables and not data.get("source", {}).get("_target_"):
        return {key: value for key, value in data.items() if key not in ("columns", "uncertain", "other_findings")}
    data = {**data, "columns": {**data.get("columns", {}), "finding": ""}}
    # Label tables of one directory were separate sites, named after their files. data.sites keeps them so.
    has_common_directory = len({path.parent for path in label_tables}) < len(label_tables)
    if has_common_directory and len({path.stem for path in paths}) == len(paths):
        data["sites"] = {path.stem: {} for path in label_tables} | data.get("sites", {})
    return data


def convert_checkpoint(checkpoint: JsonDict, path: Path) -> JsonDict:
    metadata = dict(checkpoint["card"])
    metadata["config"] = convert_config(metadata["config"])
    metadata["own_metrics"] = metadata.pop("home", None) or None
    metadata["preprocessing"] = _convert_preprocessing(metadata["preprocessing"])
    metadata["seen"] = [_convert_fingerprints(record, metadata["config"]["data"]) for record in metadata["seen"]]
    return {**checkpoint, "card": metadata}


def _convert_fingerprints(record: JsonDict, data: JsonDict) -> JsonDict:
    """Hashes cannot be converted, so `record` gets the key forms and patterns that produced them."""
    import torch  # migrating a config or metrics does not load torch

    signatures = record.get("signatures", torch.empty(0, dtype=torch.uint8))
    sources = [data, *data.get("sites", {}).values()]
    return {
        **record,
        "preprocessing": _convert_preprocessing(record["preprocessing"]),
        "signatures": signatures.reshape(len(signatures), 64),
        "patient_forms": OLD_PATIENT_FORMS,
        "id_forms": [],
        "patient_patterns": [str(source["patient_pattern"]) for source in sources if source.get("patient_pattern")],
    }


def _convert_preprocessing(flags: JsonDict) -> JsonDict:
    steps = []
    if flags["blacken_padding"]:
        steps.append("blacken_padding")
    if flags["trim"]:
        steps.append("trim_margins")
    steps += ["stretch_levels", "squash"] if flags["robust_stretch"] else ["squash", "stretch_range"]
    return {"side": flags["side"], "steps": tuple(steps)}


def convert_metrics(metrics: JsonDict, directory: RunDirectory) -> JsonDict:
    if "evaluation" in metrics:
        return metrics
    config = directory.read_config()
    ids = RunIds(
        format=metrics["format"],
        data=None,
        test_files=hash_test_files(directory.read_split(), config),
        # Format 2 stored no hash of the data, so its name is used.
        recipe=compute_fingerprint([metrics["format"], get_compared_values(config), metrics["data"]]),
    )
    return {**metrics, "ids": asdict(ids)}


def convert_split(table: pd.DataFrame) -> pd.DataFrame:
    """split.csv has no format number, so the format is detected from its columns."""
    if "group" not in table:
        group_keys = ("patient " + table.patient).where(table.patient != "", "image " + table.path)
        table = table.assign(group=(table.site + ": " + group_keys).factorize()[0])
    if "digest" not in table:
        table = table.assign(digest="")
    return table
