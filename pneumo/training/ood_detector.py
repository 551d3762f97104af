"""Fitting the out-of-distribution detector: on thumbnails before training, and on the network's features after it."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from pneumo.checkpoints.metadata import OodDetector
from pneumo.config.schema import Config
from pneumo.data.cache import iter_perturbed_images
from pneumo.data.io.decode import DecodedImage
from pneumo.data.samplers import subsample_evenly, subsample_stratified
from pneumo.data.samples import Samples
from pneumo.data.splits import compute_group_quantiles
from pneumo.evaluation.robustness import IMAGES_PER_PERTURBATION, score_images
from pneumo.inference.inputs import map_images
from pneumo.inference.ood import compute_thumbnails, fit_feature_model, fit_thumbnail_model
from pneumo.inference.outputs import ModelOutputs
from pneumo.inference.predictor import Predictor
from pneumo.utils.errors import PneumoError

MAX_THUMBNAILS, MAX_FEATURE_VECTORS = 4000, 1400
# The lung crop makes a model invariant to the first, and augment.local_contrast to the second.
FRAMING_PERTURBATIONS = ("loose", "screenshot", "turned")
CONTRAST_PERTURBATIONS = ("equalised", "clahe", "sharpened")


def split_for_ood_detector(config: Config, samples: Samples) -> Samples:
    """Return `samples` with "train" rows to fit the detector, and "val" rows to set its limit.

    A run that only recalibrates has no training set, so it divides its validation set by patient.
    """
    if not config.recalibrates:
        return samples
    table, val = samples.table, samples.rows("val")
    held_out_fraction = config.data.val_share * (table.split != "test").sum() / len(val)
    quantiles = compute_group_quantiles(val, [config.data.split_seed, "val"])
    is_fitted = table.index.isin(val.index[quantiles >= held_out_fraction])
    if samples.rows("train").empty and not is_fitted.any():
        raise PneumoError(f"{val.group.nunique()} validation patients are too few to recalibrate on: add more images")
    return replace(samples, table=table.assign(split=table.split.mask(is_fitted, "train")))


def fit_thumbnail_detector(config: Config, samples: Samples) -> OodDetector:
    """Fit the part of the detector that needs no trained network."""

    def read_thumbnails(rows: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(map_images(lambda images: compute_thumbnails(images).numpy(), samples.pixels, rows))

    train, val = map(split_for_ood_detector(config, samples).rows, ("train", "val"))
    train_thumbnails = read_thumbnails(_subsample_per_site(train, MAX_THUMBNAILS))
    return fit_thumbnail_model(train_thumbnails, read_thumbnails(val.index.to_numpy()), train, val.site.to_numpy(str))


def fit_feature_detector(
    model: Predictor, samples: Samples, perturbed: dict[int, DecodedImage]
) -> tuple[Predictor, ModelOutputs]:
    """Add the statistics of the trained network's intermediate features to the detector of `model`.

    Args:
        model: The trained model.
        samples: Its split data.
        perturbed: The result of `make_perturbed_images`. Only this model's training images are used.

    Returns:
        The model with the complete detector, and its outputs for the validation set.
    """
    train, held_out = map(split_for_ood_detector(model.config, samples).rows, ("train", "val"))
    val = samples.rows("val")
    detector = model.metadata.ood_detector.replace(layers=model.find_ood_layers())
    model = model.replace_metadata(ood_detector=detector)
    val_outputs = model.score_pixels(samples.pixels, val.index.to_numpy())
    train_features = model.score_pixels(
        samples.pixels, _subsample_per_site(train, MAX_FEATURE_VECTORS), fast=True
    ).features
    if images := [image for row, image in perturbed.items() if row in train.index]:
        train_features = torch.cat([train_features, score_images(model, images).features])
    held_out_features = val_outputs.features[torch.from_numpy(val.index.isin(held_out.index))]
    features = fit_feature_model(train_features, held_out_features, held_out.site.to_numpy(str))
    return model.replace_metadata(ood_detector=detector.replace(features=features)), val_outputs


def make_perturbed_images(config: Config, folds: list[Samples]) -> dict[int, DecodedImage]:
    """Perturb some training images in the ways to which the model is invariant, so that those are not flagged.

    Args:
        config: The run's config.
        folds: The data of a single run, or of each fold. The folds' training sets overlap, so they share the result.

    Returns:
        The preprocessed images, by row of the sample table.
    """
    preprocessing = folds[0].preprocessing
    if not preprocessing.lung_crop:
        return {}
    names = list(FRAMING_PERTURBATIONS)
    if config.model.task == "classify" and config.augment.local_contrast:
        names += CONTRAST_PERTURBATIONS
    training_sets = [split_for_ood_detector(config, samples).rows("train") for samples in folds]
    rows = pd.concat(training_sets)
    rows = rows[~rows.index.duplicated()].sort_index()
    rows = subsample_stratified(rows, IMAGES_PER_PERTURBATION * len(names) * len(rows) // min(map(len, training_sets)))
    files = {name: rows.file.iloc[index :: len(names)] for index, name in enumerate(names)}
    perturbed: dict[int, DecodedImage] = {}
    for paths, images in zip(files.values(), iter_perturbed_images(files, preprocessing), strict=True):
        perturbed.update(zip(paths.index, images, strict=True))
    return perturbed


def _subsample_per_site(rows: pd.DataFrame, max_count: int) -> np.ndarray:
    sites = rows.groupby("site").groups.values()
    return np.concatenate([subsample_evenly(members.to_numpy(), max_count // len(sites) + 1) for members in sites])
