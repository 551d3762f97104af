"""The files of a run."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING

import yaml

from pneumo.checkpoints.migrations import FORMAT, migrate_config, migrate_metrics
from pneumo.checkpoints.migrations.format_2 import convert_split
from pneumo.config.keys import JsonDict, validate_config
from pneumo.config.schema import Config
from pneumo.utils.errors import PneumoError
from pneumo.utils.files import write_json, write_text

if TYPE_CHECKING:
    import pandas as pd

# What parsing or migrating a damaged file raises.
PARSE_ERRORS = (yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError)


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.hydra_directory = path / ".hydra"
        self.config = self.hydra_directory / "config.yaml"
        self.lock = self.hydra_directory / "lock"
        self.slurm_job = self.hydra_directory / "slurm_job"
        self.log = path / "train.log"
        self.failure = path / "error.txt"
        self.best = path / "checkpoints" / "best.ckpt"
        self.last = path / "checkpoints" / "last.ckpt"
        self.split = path / "split.csv"
        self.exclusions = path / "left_out.csv"
        self.predictions = path / "predictions.csv"
        self.model_summary = path / "model_summary.txt"
        self.validation = path / "validation.csv"  # with folds, predictions.csv does not have validation's
        self.fitted = path / "checkpoints" / "fitted"  # marks a fold whose training has ended
        self.perturbations = path / "changed.csv"
        self.metrics = path / "metrics.json"

    def get_fold_directory(self, index: int) -> RunDirectory:
        """Return the directory of one fold's checkpoints and logs."""
        return RunDirectory(self.path / "folds" / str(index))

    @property
    def is_started(self) -> bool:
        """False if an attempt failed before its first checkpoint, so that the directory can be reused."""
        has_checkpoint = self.best.exists() or self.last.exists() or any(self.path.glob("folds/*/checkpoints/*.ckpt"))
        return has_checkpoint or (self.is_finished and self.config.exists())

    @property
    def is_finished(self) -> bool:
        """metrics.json is written last."""
        return self.metrics.exists()

    def read_config(self) -> Config:
        try:
            return validate_config(Config, migrate_config(yaml.safe_load(self.config.read_bytes()), self.config))
        except PARSE_ERRORS:
            raise PneumoError(f"{self.config} is damaged, or is not a pneumo config") from None

    def write_config(self, config: Config) -> None:
        write_text(self.config, yaml.safe_dump({"format": FORMAT, **config.model_dump()}, sort_keys=False))

    def read_metrics(self) -> JsonDict:
        try:
            return migrate_metrics(json.loads(self.metrics.read_bytes()), self)
        except PARSE_ERRORS:
            raise PneumoError(f"{self.metrics} is damaged") from None

    def write_metrics(self, metrics: JsonDict) -> None:
        write_json(self.metrics, {"format": FORMAT, **metrics})

    def read_split(self) -> pd.DataFrame:
        """Read split.csv as `read_table` does. `digest` is empty where the run did not record it."""
        try:
            return convert_split(read_table(self.split)).astype({"group": int})
        except PARSE_ERRORS:
            raise PneumoError(f"{self.split} is damaged") from None


def read_table(file: Path) -> pd.DataFrame:
    """Read one of a run's CSV files as text. `site` is empty where the data has only one."""
    import pandas as pd  # slow to import

    table = pd.read_csv(file, dtype=str, keep_default_na=False)
    return table if "site" in table else table.assign(site="")
