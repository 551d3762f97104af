"""Fit a scikit-learn pipeline: features, then PCA or scaling, then a grid search by validation F1."""

import logging
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.decomposition import PCA
from sklearn.preprocessing import StandardScaler

from pneumo.checkpoints.checkpoint import Checkpoint
from pneumo.checkpoints.metadata import ModelMetadata
from pneumo.config.schema import Config, FeaturesConfig
from pneumo.data.fingerprints import find_leaked_rows
from pneumo.data.samplers import subsample_stratified
from pneumo.data.samples import Samples
from pneumo.inference.classifiers import PipelineClassifier
from pneumo.inference.inputs import map_images
from pneumo.models.classical import GradientLogistic, LabeledFeatures, Trial, dump_pipeline, expand_grid, fit_candidate
from pneumo.utils.errors import PneumoError
from pneumo.utils.log import iter_with_progress
from pneumo.utils.threads import iter_batches

log = logging.getLogger(__name__)


def fit_pipeline(metadata: ModelMetadata, samples: Samples, autoencoder: Checkpoint | None) -> Checkpoint:
    """Fit the pipeline of `metadata.config` on `samples`. `autoencoder` is for features=autoencoder."""
    config = metadata.config
    assert config.features is not None
    contents: dict[str, Any] = {}
    if autoencoder is not None:
        contents = _extract_encoder(autoencoder, metadata, samples)
        metadata = metadata.replace(
            training_fingerprints=[*metadata.training_fingerprints, *autoencoder.metadata.training_fingerprints]
        )
    unfitted = PipelineClassifier(Checkpoint(metadata, contents), torch.device("cpu"))
    train = _extract_features(unfitted, samples, "train")
    val = _extract_features(unfitted, samples, "val")
    transform = _build_transform(config.features, train.features.shape).fit(train.features)
    train = LabeledFeatures(transform.transform(train.features), train.labels)
    val = LabeledFeatures(transform.transform(val.features), val.labels)

    best, search_record = _search_grid(config, train, val)
    if isinstance(transform, PCA):
        search_record["variance_kept"] = transform.explained_variance_ratio_.cumsum().tolist()
    serialized = dump_pipeline(transform, best.estimator, train)
    pipeline_bytes = torch.from_numpy(np.frombuffer(serialized, np.uint8).copy())
    return Checkpoint(metadata, {**contents, "pipeline": pipeline_bytes, "search": search_record})


def check_autoencoder_leakage(autoencoder: Checkpoint, samples: Samples) -> None:
    """Reject an `autoencoder` that was trained on validation or test images or patients of `samples`."""
    if count := find_leaked_rows(autoencoder.metadata.training_fingerprints, samples).sum():
        raise PneumoError(
            f"the autoencoder of features.run was trained on {count} of this split's validation and test images or "
            "patients: use its data config, or omit features.run"
        )


def _extract_features(model: PipelineClassifier, samples: Samples, split: str) -> LabeledFeatures:
    rows = samples.rows(split)
    if model.config.optim.balance_classes:
        rows = _balance_within_sites(rows)
    return LabeledFeatures(
        map_images(model.extract_features, samples.pixels, rows.index.to_numpy()), rows.target.to_numpy()
    )


def _search_grid(config: Config, train: LabeledFeatures, val: LabeledFeatures) -> tuple[Trial, dict[str, Any]]:
    """Return the best trial, and the search record for the report."""
    grid = expand_grid(config.model.params or {}, len(train.labels))
    best: Trial | None = None
    best_criterion = (0.0, 0.0)
    scores = []
    for (index,) in iter_with_progress(iter_batches(np.arange(len(grid)), 1), "Searching", len(grid)):
        trial = fit_candidate(
            str(config.model.estimator), grid[index], train, val, config.seed, torch.get_num_threads()
        )
        scores.append({"params": trial.params, "train_f1": trial.train_f1, "val_f1": trial.val_f1})
        # With rare positives, every candidate may predict none, and have an F1 of 0. AUROC then decides.
        criterion = (trial.val_f1, val.compute_auroc(trial.estimator) if trial.val_f1 == 0 else 0.0)
        if best is None or criterion > best_criterion:
            best, best_criterion = trial, criterion
    assert best is not None
    if best.val_f1 == 0:
        log.info(f"Every candidate has an F1 of 0. Best validation AUROC {best_criterion[1]:.3f} at {best.params}")
    else:
        log.info(f"Best validation F1 {best.val_f1:.3f} at {best.params}")
    search_record: dict[str, Any] = {"trials": scores, "chosen": best.params}
    if isinstance(best.estimator, GradientLogistic):
        search_record["iterations"] = {
            "train": [train.compute_f1(predicted) for predicted in best.estimator.staged_predict(train.features)],
            "val": [val.compute_f1(predicted) for predicted in best.estimator.staged_predict(val.features)],
        }
    return best, search_record


def _balance_within_sites(rows: pd.DataFrame) -> pd.DataFrame:
    """With several sites, undersample each site's classes to its rarest one. KNN accepts no sample weights."""
    if rows.site.nunique() == 1:
        return rows
    parts = []
    for _, site in rows.groupby("site"):
        class_counts = site.target.value_counts()
        parts.append(subsample_stratified(site, class_counts.min() * len(class_counts)))
    return pd.concat(parts)


def _build_transform(features: FeaturesConfig, shape: tuple[int, ...]) -> PCA | StandardScaler:
    if features.name == "pca":
        image_count, pixel_count = shape
        components = min(features.components or image_count, image_count, pixel_count)
        if features.components and components < features.components:
            log.info(f"PCA keeps {components} components, the maximum for {image_count} images of {pixel_count} pixels")
        return PCA(components, svd_solver="randomized", random_state=0)
    return StandardScaler(with_std=features.name == "autoencoder")  # pixels already share one scale


def _extract_encoder(autoencoder: Checkpoint, metadata: ModelMetadata, samples: Samples) -> dict[str, Any]:
    autoencoder_config = autoencoder.metadata.config
    if autoencoder_config.model.task != "reconstruct" or autoencoder_config.model.network is None:
        raise PneumoError(f"features.run must be a run of model=autoencoder, got model={autoencoder_config.model.name}")
    if autoencoder_config.data.size != metadata.config.data.size:
        raise PneumoError(f"the autoencoder of features.run requires data.size={autoencoder_config.data.size}")
    crop = autoencoder.metadata.preprocessing.crop
    if crop != metadata.preprocessing.crop:
        raise PneumoError(
            f"the autoencoder of features.run requires data.crop={crop}, got {metadata.preprocessing.crop}: "
            "omit data.crop, or features.run"
        )
    check_autoencoder_leakage(autoencoder, samples)
    return {
        "encoder": {key: autoencoder_config.model.network.arguments[key] for key in ("hidden", "latent")},
        "state_dict": autoencoder.get_weights("model.network.encoder."),
    }
