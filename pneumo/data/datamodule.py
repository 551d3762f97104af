"""The LightningDataModule: loads and splits a dataset, and serves batches from the pixel cache."""

import copy
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from lightning import LightningDataModule
from torch.utils.data import DataLoader

from pneumo.checkpoints.run_directory import RunDirectory
from pneumo.config.keys import validate_config
from pneumo.config.preprocessing import CACHE_IMAGE_SIZE, CropToLungs, Preprocessing
from pneumo.config.schema import AugmentConfig, DataConfig
from pneumo.data.io.pipeline import get_default_lung_crop
from pneumo.data.loader import BatchDataset, GroupedLoader, RowBatchSampler
from pneumo.data.patients import describe_patients
from pneumo.data.samplers import (
    compute_sampling_weights,
    describe_undersampled_sites,
    exclude_single_class_sites,
    mask_views,
)
from pneumo.data.samples import Samples, load_samples
from pneumo.data.sources.listing import format_count
from pneumo.data.sources.roots import open_sources
from pneumo.data.splits import (
    SPLITS,
    add_fold_column,
    check_folds,
    check_splits,
    describe_leakage,
    pool_table,
    split_fold,
    split_random_images,
    split_table,
)
from pneumo.data.stored_split import restore_split, split_from_run
from pneumo.utils.errors import PneumoError

# The fraction of the epochs that runs at `early_size`.
EARLY_EPOCH_FRACTION = 0.7
# If no lungs are found in a larger fraction of the training images, the lung segmenter does not suit the data.
MAX_NO_LUNGS_FRACTION = 0.1


class XrayDataModule(LightningDataModule):
    """Labeled radiographs, split by patient, as batches for a Lightning Trainer or a custom loop.

    Args:
        root: A directory, a label table or a MedMNIST file, or a list of them with one site each.
        size: The width and height of the images in a batch, in pixels.
        augment: Keys as in conf/augment/, such as `{"flip": True}`. By default nothing is augmented.
        balance_classes: Sample each class of each site equally often in training.
        seed: The seed of the order of the training batches. The split uses `split_seed`.
        masks: Use masks as targets instead of classes. By default, the LightningModule decides.
        preprocessing: How files are converted to pixels. Pass a trained model's to continue training it.
        known_classes: A trained model's classes, which determine the class order if the data has them.
        known_patterns: A trained model's patient patterns.
        revise: Receives the samples after the split, and returns a modified table.
        resume: The directory of a run whose split is restored.
        folds: Assign the patients to this many folds, for `select_fold`.
        min_epoch_size: Repeat a smaller training set up to this many images per epoch.
        calibration_only: No weights are trained, so the training set may be empty.
        samples: Samples that are loaded and split already. Nothing is read then.
        **settings: Any key under `data` in a run's config, such as `batch_size=16` or `crop="lungs"`.

    Example:
        >>> data = XrayDataModule("chest_xray", size=64, batch_size=16)
        >>> data.setup()
        >>> batch = next(iter(data.train_dataloader()))
        >>> batch.images.shape
        torch.Size([16, 1, 64, 64])
        >>> paths = data.samples.table.path.loc[batch.rows.tolist()]
    """

    def __init__(
        self,
        root: str | Path | list[str] | list[Path] | None = None,
        *,
        size: int = 224,
        augment: dict[str, Any] | None = None,
        balance_classes: bool = True,
        seed: int = 0,
        masks: bool | None = None,
        preprocessing: Preprocessing | None = None,
        known_classes: tuple[str, ...] = (),
        known_patterns: tuple[str, ...] = (),
        revise: Callable[[Samples], pd.DataFrame] | None = None,
        resume: Path | None = None,
        folds: int | None = None,
        min_epoch_size: int = 0,
        calibration_only: bool = False,
        samples: Samples | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        settings = {key: _convert_paths(value) for key, value in {"root": root, "size": size, **settings}.items()}
        self.config = validate_config(DataConfig, settings, "data.")
        self.augment = validate_config(AugmentConfig, augment or {}, "augment.")
        self.balance_classes = balance_classes
        self.seed = seed
        self.masks = masks
        self.preprocessing = preprocessing or build_preprocessing(self.config)
        self.known_classes = known_classes
        self.known_patterns = known_patterns
        self.revise = revise
        self.resume = resume
        self.folds = folds
        self.min_epoch_size = min_epoch_size
        self.calibration_only = calibration_only
        self._fitted_splits = ("train", "val") if calibration_only else ("train",)
        self._required_splits = ("val", "test") if calibration_only else SPLITS
        if self.config.split == "random_images":
            if folds:
                raise PneumoError("folds splits by patient: remove it, or data.split=random_images")
            self._required_splits = ("train", "val")
        self._with_masks = bool(masks)
        self._with_boxes = False
        self._loaded = self._samples = samples

    @property
    def samples(self) -> Samples:
        """The images after the split: `table` has the rows in use, and `left_out` the excluded ones."""
        self.setup()
        assert self._samples is not None
        return self._samples

    def request_targets(self, masks: bool, boxes: bool) -> None:
        """Select the targets of the batches. pneumo's LightningModules call this before `prepare_data`.

        Args:
            masks: Use masks as targets, unless the constructor's `masks` is set.
            boxes: Add the label table's bounding boxes to the training batches.
        """
        self._with_boxes = boxes
        if self.masks is None and masks != self._with_masks:
            self._with_masks = masks
            self._loaded = self._samples = None

    def prepare_data(self) -> None:
        """Download the data, and decode the images that are not cached yet."""
        if self._loaded is None:
            self._loaded = self._load_samples(self.preprocessing)

    def setup(self, stage: str | None = None) -> None:
        """Load and split the data, once for all stages."""
        if self._samples is not None:
            return
        samples = self._split_samples(self._loaded or self._load_samples(self.preprocessing))
        no_lungs = samples.table.no_lungs[samples.table.split.isin(self._fitted_splits)]
        if self.preprocessing.lung_crop and no_lungs.mean() > MAX_NO_LUNGS_FRACTION:
            warning = (
                f"No lungs were found in {no_lungs.sum()} of the {len(no_lungs)} training images, "
                "so this run uses the whole image, as data.crop=none does."
            )
            samples = self._split_samples(self._load_samples(self.preprocessing.drop_lung_crop()))
            samples = replace(samples, warnings=(*samples.warnings, warning))
        self._loaded = self._samples = samples

    def select_fold(self, fold: int) -> "XrayDataModule":
        """Return a DataModule whose test set is fold number `fold`. It reuses the loaded samples."""
        if not self.folds or fold not in range(self.folds):
            raise PneumoError(f"there is no fold {fold} with folds={self.folds}")
        table = split_fold(self.samples.table, fold, self.folds, self.config)
        if self.balance_classes:
            table = exclude_single_class_sites(table, self._fitted_splits)
        check_splits(table, self.samples.classes, self._required_splits)
        datamodule = copy.copy(self)
        datamodule._samples, datamodule.folds = replace(self.samples, table=table[table.split.isin(SPLITS)]), None
        return datamodule

    def train_dataloader(self) -> DataLoader:
        rows, (rank, world_size, device) = self.samples.rows("train"), self._get_process_info()
        epoch_rows, strata = rows.index.to_numpy(), self._compute_strata(rows)
        if len(rows) < self.min_epoch_size:  # sampling from a stratum repeats all rows equally often
            strata = strata or [(epoch_rows, 1.0)]
            epoch_rows = np.resize(epoch_rows, self.min_epoch_size)
        sampler = RowBatchSampler(epoch_rows, self.config.batch_size, rank, world_size, self.seed, strata)
        with_boxes = self._with_boxes and self.samples.boxes is not None and any(rows.boxes[rows.target > 0])
        dataset = BatchDataset(
            self.samples, rows, self.augment, lambda: self._get_training_size(sampler.epoch), device, with_boxes
        )
        if device.type == "cuda" and dataset.transform is None:  # a custom transform receives single batches
            return GroupedLoader(dataset, None, sampler=sampler)
        return _create_loader(dataset, sampler)

    def val_dataloader(self) -> DataLoader:
        return self._create_evaluation_loader("val")

    def test_dataloader(self) -> DataLoader:
        return self._create_evaluation_loader("test")

    def predict_dataloader(self) -> DataLoader:
        return self._create_evaluation_loader("test")

    def _load_samples(self, preprocessing: Preprocessing) -> Samples:
        sources = open_sources(self.config, self._with_masks)
        return load_samples(sources, preprocessing, self._with_masks, self.known_classes, self.known_patterns)

    def _split_samples(self, loaded: Samples) -> Samples:
        """Split `loaded`, validate the split, and move the excluded rows to `left_out`."""
        readable = loaded.select_readable(self.config.skip_unreadable, "data.skip_unreadable=true")
        table, warnings = self._assign_splits(replace(loaded, table=readable[~readable.unwanted_lateral]))
        warnings += describe_leakage(table, self.config)
        included = table[table.split.isin(SPLITS)]
        if self.folds:
            check_folds(included, self.folds, loaded.classes)
        else:
            check_splits(table, loaded.classes if loaded.masks is None else (), self._required_splits)

        laterals = readable[readable.unwanted_lateral]
        excluded = pd.concat(
            [
                laterals.assign(reason="it is a lateral view (data.laterals=keep takes those)"),
                loaded.table.drop(readable.index).assign(reason="it cannot be read"),
                table[table.reason != ""],
            ]
        )
        for reason, count in excluded.reason.value_counts().items():
            warnings.append(f"Excluded {format_count(count, 'image')}, because {reason} (see left_out.csv).")
        if self.balance_classes and loaded.masks is None and not self.calibration_only:
            warnings += describe_undersampled_sites(included[included.split == "train"])
        warnings = [*loaded.warnings, *describe_patients(included), *warnings]
        return replace(loaded, table=included, excluded=excluded, warnings=tuple(warnings))

    def _assign_splits(self, samples: Samples) -> tuple[pd.DataFrame, list[str]]:
        """Return the table with each row's split or exclusion reason, and warnings for the report."""
        # After files were renamed, a new split may still equal the stored one. The metadata's fingerprints check that.
        if self.resume:
            restored = restore_split(samples.table, RunDirectory(self.resume), self.config)
            if restored is not None:
                return restored, []
        if self.config.split_from:
            table, warnings = split_from_run(samples.table, self.config, self.folds)
        elif self.config.split == "random_images":
            table, warnings = split_random_images(samples.table, self.config), []
        elif self.folds:
            table, warnings = pool_table(samples.table, self.config), []
        else:
            table, warnings = split_table(samples.table, self.config), []
        if self.folds:
            table = add_fold_column(table, self.folds, self.config.split_seed)
        elif self.balance_classes and samples.masks is None:
            table = exclude_single_class_sites(table)
        if self.revise:
            table = self.revise(replace(samples, table=table))
        return table, warnings

    def _create_evaluation_loader(self, split: str) -> DataLoader:
        rows, (rank, world_size, device) = self.samples.rows(split), self._get_process_info()
        sampler = RowBatchSampler(rows.index.to_numpy(), self.config.batch_size, rank, world_size)
        dataset = BatchDataset(self.samples, rows, AugmentConfig(), lambda: self.config.size, device)
        return _create_loader(dataset, sampler)

    def _get_process_info(self) -> tuple[int, int, torch.device]:
        """Return the rank, the world size and the device."""
        if self.trainer is None:
            return 0, 1, torch.device("cpu")
        return self.trainer.global_rank, self.trainer.world_size, self.trainer.strategy.root_device

    def _compute_strata(self, rows: pd.DataFrame) -> list[tuple[np.ndarray, float]] | None:
        if not self.balance_classes:
            return None
        if self.samples.masks is not None:  # balance empty against non-empty masks
            rows = rows.assign(target=self.samples.has_target(rows))
        return compute_sampling_weights(mask_views(rows, self.config))

    def _get_training_size(self, epoch: int) -> int:
        max_epochs = (self.trainer.max_epochs or 0) if self.trainer else 0
        if self.config.early_size and epoch + 1 <= EARLY_EPOCH_FRACTION * max_epochs:
            return self.config.early_size
        return self.config.size


def build_preprocessing(config: DataConfig, crop: CropToLungs | None = None) -> Preprocessing:
    """Return the preprocessing of a new model. With `config.crop == "lungs"`, `crop` replaces the default lung crop."""
    decoding = Preprocessing(image_size=max(CACHE_IMAGE_SIZE, config.size))
    return decoding.append_step(crop or get_default_lung_crop()) if config.crop == "lungs" else decoding


def _create_loader(dataset: BatchDataset, sampler: RowBatchSampler) -> DataLoader:
    # Without a separate generator, starting an epoch would advance the one that augmentation uses.
    return DataLoader(dataset, None, sampler=sampler, generator=torch.Generator())


def _convert_paths(value: object) -> object:
    if isinstance(value, list):
        return [_convert_paths(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value
