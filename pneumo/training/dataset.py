"""Build a run's DataModule, and apply `init` and `debug` to its split."""

from dataclasses import replace
from functools import partial

import pandas as pd

from pneumo.checkpoints.checkpoint import Checkpoint
from pneumo.checkpoints.run_directory import RunDirectory
from pneumo.config.schema import Config
from pneumo.data.class_mapping import has_model_classes
from pneumo.data.datamodule import XrayDataModule, build_preprocessing
from pneumo.data.fingerprints import find_leaked_rows, get_patient_patterns
from pneumo.data.samplers import subsample_stratified
from pneumo.data.samples import Samples
from pneumo.data.splits import NO_FOLD, exclude_rows
from pneumo.inference.classifiers import Classifier
from pneumo.inference.predictor import Predictor
from pneumo.training.calibration import describe_uncalibrated_findings
from pneumo.training.init_weights import match_logits
from pneumo.utils.errors import PneumoError, format_list


def build_datamodule(
    config: Config,
    directory: RunDirectory,
    init_model: Predictor | None,
    reference: Checkpoint | None,
    samples: Samples | None = None,
) -> XrayDataModule:
    """Return the run's DataModule, with its data loaded and split.

    Args:
        config: The run's config.
        directory: The run directory, whose split.csv is restored if there is a `reference`.
        init_model: The model of `init=`, whose training patients are excluded from validation and test.
        reference: A checkpoint of the run that is resumed or repeated, whose classes and preprocessing are kept.
        samples: Samples that another run has loaded and split.
    """
    is_autoencoder = config.model.task == "reconstruct"
    # An autoencoder has no calibration, and fits its baselines on the training set.
    calibration_only = config.recalibrates and not is_autoencoder
    if reference is not None:
        known_classes, preprocessing = reference.metadata.classes, reference.metadata.preprocessing
    elif init_model is not None:
        known_classes = init_model.classes
        preprocessing = build_preprocessing(config.data, init_model.metadata.preprocessing.lung_crop)
    else:
        known_classes, preprocessing = (), build_preprocessing(config.data)
    create_datamodule = partial(
        XrayDataModule,
        **config.data.model_dump(),
        # An autoencoder trains on the unaugmented images that it later encodes.
        augment=None if config.debug.overfit or is_autoencoder else config.augment.model_dump(),
        balance_classes=config.optim.balance_classes,
        seed=config.seed,
        masks=config.model.task == "segment",
        preprocessing=preprocessing,
        known_classes=known_classes,
        known_patterns=get_patient_patterns(init_model.metadata.training_fingerprints) if init_model else (),
        revise=partial(_revise_split, config=config, init_model=init_model, calibration_only=calibration_only),
        resume=directory.path if reference and directory.split.exists() else None,
        folds=config.folds,
        min_epoch_size=config.min_epoch_size or 0,
        calibration_only=calibration_only,
    )
    samples = create_datamodule(samples=samples).samples
    warnings = _check_init_model(config, samples, init_model, calibration_only) if init_model else []
    if not config.folds:
        warnings += describe_uncalibrated_findings(samples.findings, [samples.rows("val")])
    return create_datamodule(samples=replace(samples, warnings=(*samples.warnings, *warnings)))


def _revise_split(
    samples: Samples, config: Config, init_model: Predictor | None, calibration_only: bool
) -> pd.DataFrame:
    """Apply `init` and `debug` to the split of `samples`, and return the table."""
    table = samples.table
    if init_model is not None:
        table = _exclude_leaked_rows(samples, init_model)
        if calibration_only:
            table = _move_to_validation(replace(samples, table=table), init_model)
    max_count = config.debug.images
    if max_count is None and config.debug.overfit:
        max_count = config.data.batch_size
    if not max_count:
        return table
    groups = table.groupby(["split", "fold"] if config.folds else "split")
    subset = pd.concat(subsample_stratified(rows, max_count) for _, rows in groups)
    return table.assign(split=table.split.where(table.index.isin(subset.index), ""))


def _check_init_model(config: Config, samples: Samples, init_model: Predictor, calibration_only: bool) -> list[str]:
    """Validate `samples` against `init_model`, and return warnings."""
    classes, metadata = init_model.classes, init_model.metadata
    if metadata.findings or samples.findings:
        names = samples.findings or samples.classes[1:]
        new_names = [name for name, index in zip(names, match_logits(metadata, samples), strict=False) if index is None]
        known_names = format_list(metadata.findings or classes[1:])
        problem = f"has no output for {format_list(new_names)}, only for {known_names}"
        if new_names and config.recalibrates:
            raise PneumoError(f"the init model {problem}: fine-tune, with trainer.max_epochs above 0")
        if not config.recalibrates:
            return [f"The init model {problem}, so this run adds one."] if new_names else []
    if config.recalibrates:
        if metadata.preprocessing.lung_crop and not samples.preprocessing.lung_crop:
            raise PneumoError(
                "trainer.max_epochs=0 keeps the model's crop, and no lungs are found in many of these images: "
                "fine-tune, with trainer.max_epochs above 0"
            )
        if calibration_only and not config.folds and (train_count := len(samples.rows("train"))):
            return [
                f"The {train_count} training images fit only the out-of-distribution detector: the weights are the "
                "init model's, and its training patients cannot calibrate it."
            ]
    elif isinstance(init_model, Classifier) and not has_model_classes(samples, classes, metadata.problem_type):
        return [
            f"The init model has the classes {format_list(classes)}, and this run learns other classes: "
            f"{format_list(samples.classes)}. If they mean the same, rename them with data.labels.OLD=NEW."
        ]
    return []


def _exclude_leaked_rows(samples: Samples, init_model: Predictor) -> pd.DataFrame:
    """Exclude the init model's training images and patients from validation and test. They may still be trained on."""
    table = samples.table
    if "fold" in table:
        is_pooled = table.fold != NO_FOLD
        all_as_test = replace(samples, table=table.assign(split=table.split.mask(is_pooled, "test")))
        was_trained_on = find_leaked_rows(init_model.metadata.training_fingerprints, all_as_test)
        if is_pooled.any() and was_trained_on[is_pooled].all():
            raise PneumoError(
                f"the init model has seen all {is_pooled.sum()} images or their patients, so no fold can test any: "
                "add new images, or omit init"
            )
        table = table.assign(fold=table.fold.mask(was_trained_on, NO_FOLD))
        is_leaked = was_trained_on & ~is_pooled
    else:
        is_leaked = find_leaked_rows(init_model.metadata.training_fingerprints, samples)
    return exclude_rows(table, is_leaked, "the starting model has learnt from it")


def _move_to_validation(samples: Samples, init_model: Predictor) -> pd.DataFrame:
    """Move training rows to validation, except those of `init_model`, on which its scores are overconfident."""
    table = samples.table
    is_train = table.split == "train"
    calibration_table = table.assign(split=table.split.mask(is_train, "val"))
    was_trained_on = find_leaked_rows(
        init_model.metadata.training_fingerprints, replace(samples, table=calibration_table)
    )
    return table.assign(split=table.split.mask(is_train & ~was_trained_on, "val"))
