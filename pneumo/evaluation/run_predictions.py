"""The result of the prediction stage: all that metrics and reports need, so that neither runs a model."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import pandas as pd
from PIL import Image

from pneumo.checkpoints.metadata import InternalMetrics
from pneumo.config.schema import Config
from pneumo.evaluation.predictions import Predictions


class Example(NamedTuple):
    """An image for a report's gallery."""

    image: Image.Image
    row: pd.Series  # of the predictions


@dataclass(frozen=True, kw_only=True)
class RunInfo:
    """The description of the model and the data. All fields are optional."""

    title: str = ""
    data_name: str = ""
    sites: tuple[str, ...] = ()  # of the whole data set
    classes: tuple[str, ...] = ()  # of the data
    warnings: tuple[str, ...] = ()
    cohort: pd.DataFrame | None = None  # the included rows of the sample table, under their reported splits
    exclusions: dict[tuple[str, str], int] = field(default_factory=dict)  # images per reason and source split

    trained_on: str = ""
    synthetic: bool = False
    builtin: bool = False
    prevalence: float | None = None  # assumed by the probabilities
    threshold: float | None = None  # of the stored model; the folds of a cross-validation each have their own
    threshold_rule: str | None = None  # "sensitivity" or "f1", if the threshold was chosen on validation
    target_sensitivity: float | None = None
    balances_views: bool = True
    has_heatmaps: bool = False
    has_patch_heatmaps: bool = False  # otherwise they are Grad-CAM

    # Training runs only.
    config: Config | None = None
    environment: str = ""
    history: list[dict[str, float]] = field(default_factory=list)
    best_epoch: int | None = None
    search: dict[str, Any] = field(default_factory=dict)
    held_out_site: str | None = None
    min_fold_positives: int | None = None  # positive patients in the smallest validation set of any fold

    # External validation only.
    is_external: bool = False
    has_training_source: bool = False  # the model was trained on a part of this data set
    includes_seen: bool = False  # the metrics include images or patients that it was trained or tuned on
    # At the threshold in use, and of the comparable population. If its `site` is set, that site was selected because
    # its `ages` cover those of the cohort. If it has `sites`, none could be selected: compare with each, not the pool.
    internal_metrics: InternalMetrics | None = None
    # For suggested commands such as f"pneumo train {init_argument} {data_arguments}". Both are quoted for the shell.
    init_argument: str = ""  # such as "init=builtin"
    data_arguments: str = ""  # data.root and the options that read it; empty if the images cannot be split for training
    needs_folds: bool = False  # the default test set would be too small, and the images suffice for folds=5
    can_fine_tune: bool = True  # False for a scikit-learn model, for which `init` requires trainer.max_epochs=0

    @property
    def recalibrates(self) -> bool:
        return self.config is not None and self.config.recalibrates

    @property
    def is_multisite(self) -> bool:
        return len(self.sites) > 1


@dataclass(frozen=True, kw_only=True)
class RunPredictions:
    info: RunInfo = field(default_factory=RunInfo)
    examples: dict[str, list[Example]] = field(default_factory=dict)  # per gallery; empty with report.images=false


@dataclass(frozen=True, kw_only=True)
class ClassifierPredictions(RunPredictions):
    splits: dict[str, Predictions]  # a subset of "val", "out_of_fold" and "test", in that order
    # Multi-label only. Per finding of the model and per split, for every image: an unknown label has a negative target.
    finding_outputs: dict[str, dict[str, Predictions]] = field(default_factory=dict)
    # Per split and perturbation. The index of the rows pairs them with those of `splits`.
    perturbed: dict[str, dict[str, Predictions]] = field(default_factory=dict)
    folds: list[Predictions] = field(default_factory=list)  # each fold's part of "out_of_fold"
    suspects: pd.DataFrame | None = None  # the out-of-fold rows, by increasing probability of their label

    # For the final split only.
    lungs_masked: Predictions | None = None
    box_hits: pd.DataFrame | None = None
    init_model: Predictions | None = None

    @property
    def final(self) -> Predictions:
        return list(self.splits.values())[-1]

    @cached_property
    def findings(self) -> dict[str, dict[str, Predictions]]:
        """Binary predictions per finding and split, where the label is known. `splits` equals the first finding's."""
        labeled = {
            name: {split: known for split, table in splits.items() if len(known := table.select_labeled())}
            for name, splits in self.finding_outputs.items()
        }
        return {name: splits for name, splits in labeled.items() if splits}

    @property
    def abstained_rows(self) -> pd.DataFrame:
        """The final split's images on which the model abstains: `path`, `key` if any, `label` and `unfamiliar`."""
        return self.final.rows[self.final.abstained].filter(["path", "key", "label", "unfamiliar"])


@dataclass(frozen=True, kw_only=True)
class SegmenterPredictions(RunPredictions):
    splits: dict[str, pd.DataFrame]  # with the columns of `compute_overlaps`, and `unfamiliar`
    baseline: dict[str, pd.DataFrame]  # the same for the mean training target
    perturbed: dict[str, pd.DataFrame]  # of the final split, per out-of-distribution perturbation
    threshold: float
    min_area: float


@dataclass(frozen=True, kw_only=True)
class AutoencoderPredictions(RunPredictions):
    splits: dict[str, pd.DataFrame]  # with `error`, `pca_error` and `mean_image_error`
    pca_component_count: int
