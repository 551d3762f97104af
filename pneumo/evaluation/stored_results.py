"""Find and load finished runs and evaluations."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from pneumo.checkpoints.builtin import reject_builtin
from pneumo.checkpoints.run_directory import RunDirectory, read_table
from pneumo.checkpoints.run_ids import RunIds
from pneumo.config.keys import JsonDict
from pneumo.config.problem import get_finding_classes
from pneumo.config.schema import Config
from pneumo.data.splits import OUT_OF_FOLD
from pneumo.utils.errors import PneumoError
from pneumo.utils.files import escape_formulas


class TaskSpec(NamedTuple):
    title: str  # of a table of such models
    objective: str  # the validation metric that a sweep maximizes
    compared: tuple[str, ...]


CLASSIFIERS = TaskSpec("Classifiers", "hard_auroc", ("accuracy", "f1", "sensitivity", "specificity", "auroc"))
TASKS = {
    "classify": CLASSIFIERS,
    "classical": CLASSIFIERS,
    "segment": TaskSpec("U-Nets", "dice", ("dice", "iou")),
    "reconstruct": TaskSpec("Autoencoders", "explained", ("explained",)),
}


@dataclass(eq=False)
class StoredResult:
    """The directory of a run or an evaluation, with the contents of its metrics.json."""

    directory: RunDirectory
    metrics: JsonDict
    task: TaskSpec

    @property
    def splits(self) -> list[str]:
        return [split for split in ("val", OUT_OF_FOLD, "test") if split in self.metrics]

    @property
    def findings(self) -> list[str]:
        """The findings that a multi-label model was scored on, in order."""
        return list(dict.fromkeys(name for split in self.splits for name in self.metrics[split].get("findings", ())))

    @property
    def main_metric(self) -> str:
        return "auroc" if "auroc" in self.task.compared else self.task.objective

    def get_metric(self, *keys: str) -> float:
        """Return the number at `keys` in metrics.json, or NaN if it is absent or undefined."""
        section = self.metrics
        for key in keys[:-1]:
            section = section.get(key) or {}
        value = section.get(keys[-1])
        return math.nan if value is None else float(value)


@dataclass(eq=False)
class StoredEvaluation(StoredResult):
    image_paths: frozenset[str]

    @property
    def seen_count(self) -> int:
        """The number of its images that the model was trained or tuned on."""
        return self.metrics["test"]["trained_on"] + self.metrics["test"]["tuned_on"]


@dataclass(eq=False)
class StoredRun(StoredResult):
    config: Config
    ids: RunIds
    finding: str | None = None  # set by `select_finding`

    @property
    def classes(self) -> list[str]:
        return self.metrics.get("classes", [])

    @property
    def has_negative_class(self) -> bool:
        return self.metrics.get("has_normal", False)

    @property
    def class_key(self) -> tuple[str, ...]:
        """Equal for runs that predict the same classes, however they name the negative one."""
        return tuple(name.casefold() for name in self.classes[1 if self.has_negative_class else 0 :])

    @property
    def reported_metrics(self) -> list[str]:
        return [metric for metric in self.task.compared if metric in self.metrics["val"]]

    @cached_property
    def images(self) -> pd.DataFrame:
        return self.directory.read_split()

    @cached_property
    def predictions(self) -> pd.DataFrame:
        files = [self.directory.validation] if self.config.folds else []
        return pd.concat(map(self.read_predictions, [*files, self.directory.predictions]), ignore_index=True)

    def select_finding(self, finding: str) -> Self | None:
        """Return this run as a binary run for `finding`, or None if it does not predict that finding."""
        names = {name.casefold(): name for name in self.findings}
        if name := names.get(finding.casefold()):
            splits = {split: self.metrics[split].get("findings", {}).get(name) for split in self.splits}
            metrics = {split: values for split, values in splits.items() if values}
            return replace(
                self, finding=name, metrics=metrics | {"classes": get_finding_classes(name), "has_normal": True}
            )
        return self if self.has_negative_class and self.class_key == (finding.casefold(),) else None

    def get_predictions(self, split: str) -> pd.DataFrame:
        """Return the predictions for the labeled images of `split`."""
        return self.predictions[self.predictions.split == split]

    def read_predictions(self, file: Path) -> pd.DataFrame:
        """Read the predictions in `file`, with each image's label, group and digest from split.csv."""
        columns = ["label", "group", "digest"]
        images = self.images[["site", "path", *columns]].drop_duplicates(["site", "path"])
        rows = read_table(file).drop(columns=columns, errors="ignore").merge(images, on=["site", "path"])
        if self.finding:
            rows = rows.assign(**{key: rows[f"{key}_{self.finding}"] for key in ("label", "probability", "prediction")})
        return rows[rows.label != ""] if self.classes else rows

    def encode_classes(self, names: pd.Series) -> np.ndarray:
        """Return the indices of the class `names`. With a negative class, all other classes are 1."""
        escaped_classes = escape_formulas(pd.DataFrame({"name": self.classes})).name
        indices = names.map({name: index for index, name in enumerate(escaped_classes)}).to_numpy(int)
        return indices.clip(max=1) if self.has_negative_class else indices

    def encode_scores(self, rows: pd.DataFrame) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the site indices, labels and scores of the predictions `rows`, for `compute_stratified_auroc`.

        If no site has two classes, all sites count as one.
        """
        sites, labels = pd.factorize(rows.site)[0], self.encode_classes(rows.label)
        if pd.Series(labels).groupby(sites).nunique().max() < 2:
            sites = np.zeros_like(sites)
        columns = "probability" if self.has_negative_class else [f"probability_{label}" for label in self.classes]
        return sites, labels, rows[columns].to_numpy(float)


@dataclass
class Results:
    runs: list[StoredRun] = field(default_factory=list)
    evaluations: list[StoredEvaluation] = field(default_factory=list)
    excluded: list[tuple[str, str]] = field(default_factory=list)  # each directory with its status


def load_results(paths: list[Path]) -> Results:
    """Load every run and evaluation in or below `paths`. Failed, unfinished and damaged ones are `excluded`."""
    directories: dict[Path, RunDirectory] = {}
    for path in paths:
        reject_builtin(path, "compare")
        matches = {directory.path.resolve(): directory for directory in _find_result_directories(path)}
        if not matches:
            raise PneumoError(f"there is no run or evaluation in {path}")
        directories |= matches
    results = Results()
    for directory in directories.values():
        if not directory.is_finished:
            failure = directory.failure.read_text("utf-8", "replace") if directory.failure.exists() else ""
            status = f"failed: {failure.splitlines()[0]}" if failure else "unfinished"
            results.excluded.append((str(directory.path), status))
            continue
        try:
            metrics = directory.read_metrics()
            # Up to format 3, data=demo had this name.
            metrics["data"] = metrics["data"].replace("drawn phantoms", "the synthetic demo set")
            if "evaluation" in metrics:
                results.evaluations.append(_load_evaluation(directory, metrics))
            else:
                results.runs.append(_load_run(directory, metrics))
        except (PneumoError, OSError, ValueError, KeyError, AttributeError, TypeError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
            results.excluded.append((str(directory.path), f"damaged: {reason}"))
    return results


def _load_run(directory: RunDirectory, metrics: JsonDict) -> StoredRun:
    config = directory.read_config()
    run = StoredRun(directory, metrics, TASKS[config.model.task], config, RunIds(**metrics["ids"]))
    if any(len(run.get_predictions(split)) != metrics[split]["n"] for split in {"val", *run.splits}):
        raise ValueError("predictions.csv does not match metrics.json")
    return run


def _load_evaluation(directory: RunDirectory, metrics: JsonDict) -> StoredEvaluation:
    rows = read_table(directory.predictions)
    paths = rows.path[rows.label != ""] if "findings" in metrics["test"] else rows.path
    if len(paths) != metrics["test"]["n"]:
        raise ValueError("predictions.csv does not match metrics.json")
    return StoredEvaluation(directory, metrics, TASKS[metrics["evaluation"]["task"]], frozenset(paths))


def _find_result_directories(path: Path) -> Iterator[RunDirectory]:
    for parent, subdirectories, _ in os.walk(path):
        directory = RunDirectory(Path(parent))
        if directory.hydra_directory.is_dir():
            subdirectories.clear()
        if directory.hydra_directory.is_dir() or (directory.is_finished and directory.predictions.exists()):
            yield directory
        subdirectories.sort()
