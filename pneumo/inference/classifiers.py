"""Predictors for classifiers: a network, a classical pipeline, and an ensemble of cross-validation folds."""

from abc import ABC
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from pneumo.checkpoints.checkpoint import Checkpoint
from pneumo.data.io.decode import DecodedImage
from pneumo.inference.heatmaps import add_banner, average_heatmaps, compute_grad_cam, draw_heatmap, find_heatmap_layer
from pneumo.inference.inputs import to_images
from pneumo.inference.postprocessing import Postprocessor
from pneumo.inference.predictor import Predictor
from pneumo.models.autoencoder import Encoder
from pneumo.models.factory import Model, get_members
from pneumo.models.pipeline import ArrayPipeline, compute_pipeline_scores, load_pipeline
from pneumo.transforms.augmentation import resize
from pneumo.utils.hardware import disable_tf32


class Classifier(Predictor, ABC):
    """A predictor whose raw scores are logits, which its `postprocessor` converts to predictions."""

    def postprocess(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Convert `scores` to the probability of "not negative", the class probabilities and the predicted class."""
        return self.postprocessor.classify_scores(scores)

    def build_columns(self, scores: np.ndarray, images: list[DecodedImage]) -> dict[str, Any]:
        return self.postprocessor.build_columns(scores)

    def compute_heatmaps(self, pixels: np.ndarray, scores: np.ndarray) -> np.ndarray:
        return self._explain_scores(pixels, scores, self.postprocessor)

    def _explain_scores(self, pixels: np.ndarray, scores: np.ndarray, postprocessor: Postprocessor) -> np.ndarray:
        """Return heatmaps for the predictions that `postprocessor`, which may be an ensemble's, makes of `scores`."""
        return np.zeros(pixels.shape, np.float32)

    def compute_positive_heatmaps(self, pixels: np.ndarray) -> np.ndarray:
        """Return heatmaps of `pixels` for the most probable disease, even where the prediction is negative."""
        return np.zeros(pixels.shape, np.float32)

    def draw_overlay(
        self, pixels: np.ndarray, heatmap: np.ndarray, scores: np.ndarray
    ) -> tuple[np.ndarray, Image.Image]:
        is_positive, opacity = self.postprocessor.choose_heatmap_style(scores, self.has_patch_heatmaps)
        return heatmap, draw_heatmap(pixels, heatmap * opacity, is_positive)

    def draw_abstention(self, pixels: np.ndarray, overlay: Image.Image, reason: str) -> Image.Image:
        """Omit the heatmap, which would be read as a prediction."""
        return add_banner(Image.fromarray(pixels), f"No prediction: {reason}")


class NetworkClassifier(Classifier):
    def compute_scores(self, images: Tensor, fast: bool = False) -> np.ndarray:
        return self.run_network(images, fast).reshape(len(images), -1)[:, self.output_slice].cpu().numpy()

    @cached_property
    def heatmap_layers(self) -> dict[nn.Module, Any]:
        with self.lock:
            return {member: find_heatmap_layer(member, self.example_input) for member in get_members(self.module)}

    @property
    def has_heatmaps(self) -> bool:
        return self.has_patch_heatmaps or all(layer is not None for layer in self.heatmap_layers.values())

    @property
    def has_patch_heatmaps(self) -> bool:
        return self.module.has_patch_logits

    def _explain_scores(self, pixels: np.ndarray, scores: np.ndarray, postprocessor: Postprocessor) -> np.ndarray:
        if self.has_patch_heatmaps:
            return self._compute_patch_heatmaps(pixels, postprocessor)
        return self.compute_grad_cam_heatmaps(pixels, postprocessor.classify_scores(scores)[2])

    def compute_positive_heatmaps(self, pixels: np.ndarray) -> np.ndarray:
        if self.has_patch_heatmaps:
            return self._compute_patch_heatmaps(pixels, self.postprocessor)
        class_probabilities = self.postprocess(self.compute_scores(to_images(pixels)))[1]
        return self.compute_grad_cam_heatmaps(pixels, 1 + class_probabilities[:, 1:].argmax(1))

    def _compute_patch_heatmaps(self, pixels: np.ndarray, postprocessor: Postprocessor) -> np.ndarray:
        with self._open_fused_module() as module:
            patch_logits = module.compute_patch_logits(resize(to_images(pixels, self.device), self.size))
            patch_logits = patch_logits._replace(cells=patch_logits.cells[:, self.output_slice])
            return postprocessor.compute_patch_heatmaps(patch_logits, pixels.shape[-1])[:, 0].cpu().numpy()

    @torch.inference_mode(False)
    def compute_grad_cam_heatmaps(self, pixels: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """Compute Grad-CAM at the size of `pixels`, for each image's index in `classes` against the other classes."""
        if not self.has_heatmaps:
            return np.zeros(pixels.shape, np.float32)
        class_count = len(self.classes)
        contrasts = np.eye(class_count, dtype=np.float32)[classes.astype(int)] * class_count - 1
        if class_count == 2:  # the only logit is that of class 1
            contrasts = contrasts[:, 1:]
        weights = torch.from_numpy(contrasts).to(self.device)

        def compute_target(images: Tensor) -> Tensor:
            logits = self.module(images).reshape(len(images), -1)[:, self.output_slice]
            return logits[:, : weights.shape[1]] * weights  # of several findings, only the first

        with self.lock, disable_tf32():
            images = resize(to_images(pixels, self.device), self.size)
            return compute_grad_cam(compute_target, self.heatmap_layers, images, pixels.shape[-1]).cpu().numpy()


class PipelineClassifier(Classifier):
    @cached_property
    def pipeline(self) -> ArrayPipeline:
        return load_pipeline(self.checkpoint.contents["pipeline"].numpy().tobytes())

    @cached_property
    def encoder(self) -> Encoder | None:
        if "encoder" not in self.checkpoint.contents:
            return None
        encoder = Encoder(self.size, **self.checkpoint.contents["encoder"])
        encoder.load_state_dict(self.checkpoint.contents["state_dict"])
        return encoder

    @torch.no_grad()
    def extract_features(self, images: Tensor) -> np.ndarray:
        """Return the pipeline's input for `images`: their pixels, or the encoder's latent vectors."""
        images = resize(images.cpu(), self.size)
        return (images.flatten(1) if self.encoder is None else self.encoder(images)).numpy()

    def compute_scores(self, images: Tensor, fast: bool = False) -> np.ndarray:
        return compute_pipeline_scores(self.pipeline, self.extract_features(images))

    def compute_embeddings(self, images: Tensor, layers: list[str]) -> tuple[np.ndarray, np.ndarray]:
        features = self.pipeline.transform_features(self.extract_features(images))
        return self.pipeline.score_transformed(features), features

    def find_ood_layers(self) -> list[str]:
        return []

    def find_embedding_layers(self) -> list[str]:
        return []


class FoldEnsemble(Classifier):
    """Averages the logits of the folds on a common scale. The OOD detector uses the first fold's network."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        super().__init__(checkpoint, device)
        member_class = PipelineClassifier if self.config.model.task == "classical" else NetworkClassifier
        self.members: list[Classifier] = [member_class(fold, device) for fold in checkpoint.folds]
        self.lock = self.members[0].lock  # the OOD detector's hooks are on that member's network

    def select_finding(self, name: str | None = None) -> Self:
        name = self.resolve_finding(name)
        selected = super().select_finding(name)
        selected.members = [member.select_finding(name) for member in self.members]
        return selected

    @cached_property
    def fused_module(self) -> Model:
        return self.members[0].fused_module

    @property
    def has_heatmaps(self) -> bool:
        return self.members[0].has_heatmaps

    @property
    def has_patch_heatmaps(self) -> bool:
        return self.members[0].has_patch_heatmaps

    def find_ood_layers(self) -> list[str]:
        return self.members[0].find_ood_layers()

    def find_embedding_layers(self) -> list[str]:
        return self.members[0].find_embedding_layers()

    def compute_embeddings(self, images: Tensor, layers: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Concatenate the folds' embeddings, whose coordinates do not correspond."""
        scores, embeddings = zip(*(member.compute_embeddings(images, layers) for member in self.members), strict=True)
        return self.average_logits(list(map(torch.from_numpy, scores))).numpy(), np.concatenate(embeddings, 1)

    def average_logits(self, fold_logits: list[Tensor]) -> Tensor:
        """Scale and average `fold_logits`, one N×outputs tensor per member. ONNX export traces this too."""
        scaled_logits = []
        for member, logits in zip(self.members, fold_logits, strict=True):
            contents = member.checkpoint.contents
            scale, shifts = (logits.new_tensor(contents[key]).reshape(-1) for key in ("scale", "shifts"))
            scaled_logits.append(logits * scale[self.output_slice] + shifts[self.output_slice])
        return torch.stack(scaled_logits).mean(0)

    def compute_scores(self, images: Tensor, fast: bool = False) -> np.ndarray:
        return self.average_logits(
            [torch.from_numpy(member.compute_scores(images, fast)) for member in self.members]
        ).numpy()

    def _explain_scores(self, pixels: np.ndarray, scores: np.ndarray, postprocessor: Postprocessor) -> np.ndarray:
        heatmaps = [torch.from_numpy(member._explain_scores(pixels, scores, postprocessor)) for member in self.members]
        return average_heatmaps(heatmaps).numpy()

    def compute_positive_heatmaps(self, pixels: np.ndarray) -> np.ndarray:
        heatmaps = [torch.from_numpy(member.compute_positive_heatmaps(pixels)) for member in self.members]
        return average_heatmaps(heatmaps).numpy()
