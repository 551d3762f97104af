"""Predictors for networks with one output per pixel: the U-Net and the autoencoder."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from pneumo.data.io.decode import DecodedImage, ImageSource
from pneumo.inference.heatmaps import draw_contours
from pneumo.inference.inputs import to_images
from pneumo.inference.outputs import PredictionChunk
from pneumo.inference.predictor import Predictor
from pneumo.transforms.augmentation import resize
from pneumo.utils.errors import PneumoError


class Segmenter(Predictor):
    """A U-Net. Its score is the fraction of the preprocessed image that its mask covers, before `min_area` applies."""

    def _predict_probabilities(self, images: Tensor, fast: bool = False) -> Tensor:
        return F.interpolate(self.run_network(images, fast), images.shape[2:], mode="bilinear")[:, 0].sigmoid()

    def compute_scores(self, images: Tensor, fast: bool = False) -> np.ndarray:
        masks = self._predict_probabilities(images, fast) >= self.threshold
        return masks.float().mean((1, 2))[:, None].cpu().numpy()

    def build_columns(self, scores: np.ndarray, images: list[DecodedImage]) -> dict[str, Any]:
        left, top, right, bottom = np.array([image.crop_box for image in images], float).T
        original_areas = [max(image.width * image.height, 1) for image in images]  # an unreadable image has no size
        crop_fractions = (right - left) * (bottom - top) / original_areas
        mask_fractions = np.where(scores[:, 0] < self.metadata.min_area, 0, scores[:, 0])
        return {"area": mask_fractions * crop_fractions}

    @property
    def has_heatmaps(self) -> bool:
        return True

    def compute_heatmaps(self, pixels: np.ndarray, scores: np.ndarray | None = None) -> np.ndarray:
        probabilities = self._predict_probabilities(to_images(pixels, self.device)).cpu().numpy()
        mask_fractions = (probabilities >= self.threshold).mean((1, 2))
        probabilities[mask_fractions < self.metadata.min_area] = 0
        return probabilities

    def predict_masks(self, pixels: np.ndarray) -> np.ndarray:
        """Return a boolean mask for each of the preprocessed images in `pixels`."""
        return self.compute_heatmaps(pixels) >= self.threshold

    def draw_overlay(
        self, pixels: np.ndarray, heatmap: np.ndarray, scores: np.ndarray
    ) -> tuple[np.ndarray, Image.Image]:
        mask = heatmap >= self.threshold
        return mask, draw_contours(pixels, mask)


class Reconstructor(Predictor):
    """An autoencoder. Its score is the mean squared error of the reconstruction."""

    def compute_scores(self, images: Tensor, fast: bool = False) -> np.ndarray:
        images = resize(images.to(self.device), self.size)
        return (self.run_network(images, fast) - images).square().mean((2, 3)).cpu().numpy()

    def build_columns(self, scores: np.ndarray, images: list[DecodedImage]) -> dict[str, Any]:
        return {}

    def iter_predictions(
        self, names: Sequence[str], sources: Sequence[ImageSource], embed: bool = False
    ) -> Iterator[PredictionChunk]:
        if not embed:
            raise PneumoError(
                "an autoencoder predicts nothing: use --embeddings, or train on it with model=svm features=autoencoder"
            )
        return super().iter_predictions(names, sources, embed)
