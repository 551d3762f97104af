"""Predictions and metrics of an autoencoder, beside those of the mean image and of PCA with as many components."""

from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from pneumo.data.samplers import subsample_evenly, subsample_stratified
from pneumo.data.samples import Samples, hash_rows
from pneumo.evaluation.run_predictions import AutoencoderPredictions, Example, RunInfo
from pneumo.evaluation.schema import ReconstructionMetrics, RunMetrics
from pneumo.inference.inputs import map_images, to_images
from pneumo.inference.predictor import Predictor
from pneumo.transforms.augmentation import resize

# This many training images take 1.3 GB at 256×256.
MAX_PCA_IMAGES = 5000
EXAMPLE_COUNT = 4
ERROR_KEYS = ("error", "pca_error", "mean_image_error")
type Reconstruction = Callable[[Tensor], Tensor]


def predict_reconstructions(
    model: Predictor, samples: Samples, splits: dict[str, pd.DataFrame], info: RunInfo, draw_examples: bool
) -> AutoencoderPredictions:
    """Add the errors of the two baselines to the rows of `splits`, which have the autoencoder's `error`."""
    assert model.config.model.network is not None
    mean, components = _fit_pca(samples, model.size, model.config.model.network.arguments.get("latent", 256))

    def apply_pca(images: Tensor) -> Tensor:
        return ((images.flatten(1) - mean) @ components @ components.T + mean).view_as(images)

    def get_mean_image(images: Tensor) -> Tensor:
        return mean.view_as(images[0]).expand_as(images)

    tables = {
        split: rows.assign(
            pca_error=_compute_errors(apply_pca, samples, rows, model.size),
            mean_image_error=_compute_errors(get_mean_image, samples, rows, model.size),
        )
        for split, rows in splits.items()
    }
    examples = {}
    if draw_examples:
        methods: dict[str, Reconstruction] = {"Input": torch.clone, "Autoencoder": model.run_network, "PCA": apply_pca}
        examples["reconstructions"] = _draw_reconstructions(methods, samples, splits["val"], model.size)
    return AutoencoderPredictions(info=info, splits=tables, pca_component_count=components.shape[1], examples=examples)


def compute_autoencoder_metrics(predictions: AutoencoderPredictions) -> RunMetrics[ReconstructionMetrics]:
    splits = {}
    for split, rows in predictions.splits.items():
        error, pca_error, mean_image_error = (float(rows[key].to_numpy().mean()) for key in ERROR_KEYS)
        splits[split] = ReconstructionMetrics(
            n=len(rows),
            images=hash_rows(rows),
            error=error,
            pca_error=pca_error,
            mean_image_error=mean_image_error,
            explained=1 - error / mean_image_error,
        )
    return RunMetrics[ReconstructionMetrics](pca_components=predictions.pca_component_count).replace(**splits)


def _fit_pca(samples: Samples, image_size: int, component_count: int) -> tuple[Tensor, Tensor]:
    """Return the mean and the principal components of the training images."""
    rows = subsample_evenly(samples.rows("train").index.to_numpy(), MAX_PCA_IMAGES)
    vectors = map_images(lambda images: resize(images, image_size).flatten(1).numpy(), samples.pixels, rows)
    matrix = torch.from_numpy(vectors)
    mean = matrix.mean(0)
    torch.manual_seed(0)
    _, _, directions = torch.svd_lowrank(matrix.sub_(mean), q=min(component_count + 32, *matrix.shape), niter=2)
    return mean, directions[:, :component_count].contiguous()


def _compute_errors(reconstruct: Reconstruction, samples: Samples, rows: pd.DataFrame, image_size: int) -> np.ndarray:
    def compute_batch_errors(images: Tensor) -> np.ndarray:
        images = resize(images, image_size)
        return (reconstruct(images) - images).square().mean((1, 2, 3)).numpy()

    return map_images(compute_batch_errors, samples.pixels, rows.index.to_numpy())


def _draw_reconstructions(
    methods: dict[str, Reconstruction], samples: Samples, rows: pd.DataFrame, image_size: int
) -> list[Example]:
    rows = subsample_stratified(rows, EXAMPLE_COUNT).head(EXAMPLE_COUNT)
    images = resize(to_images(samples.pixels[rows.index.to_numpy()]), image_size)
    examples = []
    for name, reconstruct in methods.items():
        for image, (_, row) in zip(reconstruct(images), rows.assign(method=name).iterrows(), strict=True):
            examples.append(Example(Image.fromarray((image[0].clamp(0, 1) * 255).byte().cpu().numpy()), row))
    return examples
