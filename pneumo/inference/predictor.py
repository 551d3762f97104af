"""The base class of trained models. Training evaluates its result through it too."""

import copy
import logging
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor, nn

from pneumo.checkpoints import builtin
from pneumo.checkpoints.checkpoint import Checkpoint
from pneumo.data.io.decode import DecodedImage, ImageSource, map_to_original, read_display_pixels
from pneumo.data.io.pipeline import preprocess_images
from pneumo.inference.embeddings import find_bottleneck_layer, find_head_layer, pool_activations
from pneumo.inference.heatmaps import add_banner, draw_heatmap
from pneumo.inference.inputs import Inputs, find_inputs, is_single_input, to_images
from pneumo.inference.ood import (
    FeatureExtractor,
    compute_flags,
    compute_thumbnails,
    find_feature_layers,
    get_image_attributes,
    select_reasons,
    verify_transform_flags,
)
from pneumo.inference.outputs import Explanation, ModelOutputs, PredictionChunk, build_prediction_table
from pneumo.inference.postprocessing import Postprocessor
from pneumo.models.factory import Model, get_members, load_model
from pneumo.models.layers import fold_batch_norm, register_hooks
from pneumo.transforms.augmentation import resize
from pneumo.utils.errors import PneumoError
from pneumo.utils.hardware import disable_tf32, has_bfloat16
from pneumo.utils.threads import iter_batches, limit_threads

log = logging.getLogger(__name__)

CHUNK_SIZE = 256


class Predictor(ABC):
    """A trained model. Threads may share one: a call registers hooks on the network, so it holds `lock`.

    Args:
        checkpoint: The weights and the metadata.
        device: Where the network runs.
    """

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self.checkpoint = checkpoint
        self.metadata = checkpoint.metadata
        self.stored_metadata = checkpoint.metadata  # without the changes of `replace_metadata`
        # The finding of heatmaps and summaries, unless a call names another. None unless the model is multi-label.
        self.default_finding = next(iter(self.findings), None)
        self.output_slice = slice(None)  # the logits in use; `select_finding` narrows it to one
        self.device = device
        self.config = self.metadata.config
        self.name = self.config.model.name
        self.title = builtin.NAME if self.metadata.builtin else self.name
        self.size = self.config.data.size
        # glibc maps each tensor of over 32 MB anew, which costs a fifth of a ResNet's CPU time at 160 pixels.
        cpu_batch_size = 32 if self.size < 128 else 16
        self.batch_size = cpu_batch_size if device.type == "cpu" else CHUNK_SIZE
        self.lock = threading.RLock()

    def replace_metadata(self, **changes: Any) -> Self:
        """Return a predictor with the same network, and with `changes` applied to the fields of its metadata."""
        predictor = copy.copy(self)
        predictor.metadata = self.metadata.replace(**changes)
        return predictor

    def resolve_finding(self, name: str | None) -> str | None:
        """Return the one of `findings` that `name` means, in any letter case; or `default_finding` for None."""
        if name is None or name in self.findings:
            return name or self.default_finding
        if not self.findings:
            raise PneumoError(f"finding={name} requires a multi-label model, got the classes {', '.join(self.classes)}")
        for finding in self.findings:
            if finding.casefold() == name.casefold():
                return finding
        raise PneumoError(f"the model has no finding {name}: choose one of {', '.join(self.findings)}")

    def select_finding(self, name: str | None = None) -> Self:
        """Return a binary classifier for the finding `name`, with the same network.

        None selects `default_finding`, or the whole of a model that is not multi-label.
        """
        if (name := self.resolve_finding(name)) is None:
            return self
        index = self.findings.index(name)
        fused_module = self.fused_module  # loaded before the copy, so that both use one network
        selected = copy.copy(self)
        selected.fused_module = fused_module
        selected.metadata = self.metadata.select_finding(name)
        selected.stored_metadata = self.stored_metadata.select_finding(name)
        selected.default_finding = None
        selected.output_slice = slice(index, index + 1)
        return selected

    @property
    def classes(self) -> tuple[str, ...]:
        return self.metadata.classes

    @property
    def findings(self) -> tuple[str, ...]:
        """The findings of a multi-label model, and otherwise empty."""
        return self.metadata.findings

    @property
    def threshold(self) -> float:
        return self.metadata.threshold

    @property
    def thresholds(self) -> dict[str, float]:
        """The threshold of each of `findings`."""
        return {name: self.metadata.select_finding(name).threshold for name in self.findings}

    @property
    def postprocessor(self) -> Postprocessor:
        return Postprocessor(self.metadata)

    @property
    def has_heatmaps(self) -> bool:
        return False

    @property
    def has_patch_heatmaps(self) -> bool:
        """Whether the heatmaps show the network's patch logits, whatever the prediction. Others use Grad-CAM."""
        return False

    @cached_property
    @torch.inference_mode(False)  # Grad-CAM needs gradients
    def module(self) -> Model:
        return load_model(self.checkpoint).to(self.device)

    @cached_property
    def fused_module(self) -> Model:
        """`module` with batch normalization folded into the convolutions, which is faster."""
        with disable_tf32():
            return cast(Model, fold_batch_norm(self.module, self.example_input))

    @cached_property
    @torch.inference_mode(False)
    def example_input(self) -> Tensor:
        return torch.rand(1, 1, self.size, self.size, generator=torch.Generator().manual_seed(0)).to(self.device)

    @contextmanager
    def _open_fused_module(self, fast: bool = False) -> Iterator[Model]:
        module = self.fused_module  # built outside autocast
        is_mixed = fast and has_bfloat16(self.device)
        with self.lock, torch.no_grad(), disable_tf32(), torch.autocast(self.device.type, torch.bfloat16, is_mixed):
            yield module

    def run_network(self, images: Tensor, fast: bool = False) -> Tensor:
        """Run the network on `images`, in float32 unless `fast` allows mixed precision. The result is on `device`."""
        with self._open_fused_module(fast) as module:
            return module(resize(images.to(self.device), self.size))

    @abstractmethod
    def compute_scores(self, images: Tensor, fast: bool = False) -> np.ndarray:
        """Return a row of raw scores for each of the N×1×H×W `images` in [0, 1]. `fast` allows mixed precision."""

    @abstractmethod
    def build_columns(self, scores: np.ndarray, images: list[DecodedImage]) -> dict[str, Any]:
        """Return the columns of `predict` that depend on the type of model, for `images` with these `scores`."""

    def compute_heatmaps(self, pixels: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Return a value in [0, 1] for each of `pixels`, given the images' `scores`; zeros unless `has_heatmaps`."""
        return np.zeros(pixels.shape, np.float32)

    def draw_overlay(
        self, pixels: np.ndarray, heatmap: np.ndarray, scores: np.ndarray
    ) -> tuple[np.ndarray, Image.Image]:
        """Return the final form of `heatmap`, and its overlay on the equally large `pixels`, given their `scores`."""
        return heatmap, Image.fromarray(pixels)

    def draw_abstention(self, pixels: np.ndarray, overlay: Image.Image, reason: str) -> Image.Image:
        """Return what replaces the `overlay` of `pixels` when the image is out of distribution for `reason`."""
        return add_banner(overlay, f"Unreliable: {reason}")

    def _find_member_layers(self, find_layers: Callable[[nn.Module, Tensor], list[str]]) -> list[str]:
        """Apply `find_layers` to each member network, and return the layers' names in `fused_module`."""
        names = {layer: name for name, layer in self.fused_module.named_modules()}
        layers = []
        for member in get_members(self.fused_module):
            layers += [f"{names[member]}.{name}" for name in find_layers(member, self.example_input)]
        return layers

    def find_ood_layers(self) -> list[str]:
        """Return the names, in `fused_module`, of the layers whose outputs are the OOD detector's features."""
        return self._find_member_layers(find_feature_layers)

    def find_embedding_layers(self) -> list[str]:
        """Return the names, in `fused_module`, of the layers at which `compute_embeddings` reads activations."""
        find_layer = find_head_layer if self.config.model.task == "classify" else find_bottleneck_layer
        with self.lock:
            return self._find_member_layers(lambda member, images: [find_layer(member, images)])

    def compute_embeddings(self, images: Tensor, layers: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the scores of `images`, and their embeddings at `layers`, from one forward pass."""
        activations: dict[str, list[Tensor]] = {name: [] for name in layers}

        def store_activations(name: str, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            activations[name].append(pool_activations(layer, inputs, output, self.config.model.task == "classify"))

        with self.lock, register_hooks(self.fused_module, layers, store_activations):
            scores = self.compute_scores(images)
        # A model that averages over a horizontal flip runs each layer twice.
        return scores, torch.cat([torch.stack(views).mean(0) for views in activations.values()], 1).cpu().numpy()

    def score_pixels(
        self, pixels: np.ndarray, rows: np.ndarray, fast: bool = False, embed: bool = False
    ) -> ModelOutputs:
        """Run the model on these `rows` of the preprocessed uint8 `pixels`.

        `fast` allows mixed precision. `embed` also stores the embeddings, and always uses float32.
        """
        layers = self.metadata.ood_detector.layers
        embedding_layers = self.find_embedding_layers() if embed else []
        extractor = FeatureExtractor()
        scores, thumbnails, features, embeddings = [], [], [], []
        with self.lock, register_hooks(self.fused_module if layers else nn.Identity(), layers, extractor):
            for batch in iter_batches(rows, self.batch_size):
                images = to_images(pixels[batch], self.device)
                if embed:
                    batch_scores, batch_embeddings = self.compute_embeddings(images, embedding_layers)
                    embeddings.append(batch_embeddings)
                else:
                    batch_scores = self.compute_scores(images, fast)
                scores.append(batch_scores)
                thumbnails.append(compute_thumbnails(images))
                features.append(extractor.collect_features(images))
        return ModelOutputs(
            np.concatenate(scores),
            torch.cat(thumbnails).cpu(),
            torch.cat(features).cpu(),
            lambda indices: pixels[rows[indices]],
            np.concatenate(embeddings, dtype=np.float32) if embed else None,
        )

    def _score_sources(
        self, sources: Sequence[ImageSource], embed: bool = False, total_count: int | None = None
    ) -> tuple[list[DecodedImage], ModelOutputs]:
        # The steps run in sequence: in parallel, torch's spinning threads would take the decoders' cores.
        images = preprocess_images(sources, self.metadata.preprocessing, total_count)
        pixels = np.stack([image.pixels for image in images])
        outputs = self.score_pixels(pixels, np.arange(len(images)), embed=embed)
        if outputs.embeddings is not None:
            outputs.embeddings[[bool(image.error) for image in images]] = np.nan
        return images, outputs

    def detect_ood(self, outputs: ModelOutputs, attributes: Mapping[str, Any], verify: bool = True) -> list[str]:
        """Return why each image is out of distribution, or "".

        Args:
            outputs: The result of `score_pixels`.
            attributes: A value for each image, for each of `ood.IMAGE_ATTRIBUTES`.
            verify: Name a transformation, such as "inverted", only if its inverse gives an in-distribution image.
                This changes the reasons, and never which images are flagged.
        """
        detector = self.metadata.ood_detector
        flags = compute_flags(detector, outputs)
        if verify:
            flags = verify_transform_flags(detector, flags, outputs, self._score_sources)
        return select_reasons(detector, flags, attributes)

    def iter_predictions(
        self, names: Sequence[str], sources: Sequence[ImageSource], embed: bool = False
    ) -> Iterator[PredictionChunk]:
        """Yield the predictions for `sources` in chunks, with `names` as paths, and with embeddings if `embed`."""
        for start in range(0, len(names), CHUNK_SIZE):
            rows = slice(start, start + CHUNK_SIZE)
            images, outputs = self._score_sources(sources[rows], embed, len(names))
            errors = [image.error for image in images]
            ood_reasons = self.detect_ood(outputs, get_image_attributes(images))
            columns = self.build_columns(outputs.scores, images)
            table = build_prediction_table(self.metadata, names[rows], errors, ood_reasons, columns)
            yield PredictionChunk(table, sources[rows], images, outputs)

    def iter_explanations(
        self,
        chunk: PredictionChunk,
        max_size: int | None = None,
        finding: str | None = None,
        is_demonstration: bool = False,
    ) -> Iterator[Explanation]:
        """Yield an explanation for each readable row of `chunk`.

        Args:
            chunk: This model's predictions.
            max_size: Reduce the images to this size. The default is their original size.
            finding: The finding that the heatmaps show, instead of `default_finding`.
            is_demonstration: Show the heatmap even on abstention, and do not fade it with the probability.
        """
        selected = self.select_finding(finding)
        scores = chunk.outputs.scores[:, selected.output_slice] if self.findings else chunk.outputs.scores
        for batch in iter_batches(chunk.readable_rows, 16):
            heatmaps = selected.compute_heatmaps(chunk.outputs.read_pixels(batch), scores[batch])
            for row, cropped_heatmap in zip(batch, heatmaps, strict=True):
                pixels = read_display_pixels(chunk.sources[row], max_size)
                heatmap = map_to_original(cropped_heatmap, chunk.images[row], (pixels.shape[1], pixels.shape[0]))
                heatmap, overlay = selected.draw_overlay(pixels, heatmap, scores[row])
                result = chunk.table.iloc[row].to_dict()
                if is_demonstration and self.has_patch_heatmaps:
                    overlay = draw_heatmap(pixels, heatmap, is_positive=True)
                elif result["unfamiliar"] and not is_demonstration:
                    overlay = self.draw_abstention(pixels, overlay, result["unfamiliar"])
                yield Explanation(heatmap, overlay, result)

    @limit_threads()
    def predict(self, inputs: Inputs) -> pd.DataFrame:
        """Score images.

        Args:
            inputs: A path, a directory, bytes, a PIL image or a NumPy array; or a list of them.

        Returns:
            A row for each image, with the columns of `pneumo predict`.

        Example:
            >>> pneumo.load("outputs/run").predict("scans/")[["path", "probability", "prediction"]]
        """
        return pd.concat([chunk.table for chunk in self.iter_predictions(*find_inputs(inputs))], ignore_index=True)

    @limit_threads()
    def embed(self, inputs: Inputs) -> np.ndarray:
        """Compute a feature vector for each image.

        It is the input of a classifier's last layer, the output of an autoencoder's or a U-Net's encoder, or the
        input of a classical estimator. The vectors of an ensemble's members or folds are concatenated.

        Args:
            inputs: As for `predict`.

        Returns:
            An N×D float32 array, in the order of the rows of `predict`. An unreadable file's row is NaN.

        Example:
            >>> pneumo.load("builtin").embed("scans/").shape
        """
        embeddings = []
        for chunk in self.iter_predictions(*find_inputs(inputs), embed=True):
            embeddings.append(cast(np.ndarray, chunk.outputs.embeddings))
            for row in chunk.table[chunk.table.error != ""].itertuples():
                log.warning(f"cannot read {row.path}, so its embedding is NaN: {row.error}")
        return np.concatenate(embeddings)

    @limit_threads()
    def explain(self, inputs: Inputs, finding: str | None = None) -> Explanation | list[Explanation]:
        """Score images, and compute their heatmaps.

        Args:
            inputs: As for `predict`.
            finding: The finding of a multi-label model that the heatmaps show. The default is its first.

        Returns:
            An Explanation for one image, and a list of them for a list or a directory.

        Example:
            >>> pneumo.load("outputs/run").explain("scan.dcm").overlay.save("heatmap.png")
        """
        if not self.has_heatmaps:
            raise PneumoError(f"heatmaps require a convolutional or transformer network, got model={self.name}")
        finding = self.resolve_finding(finding)
        explanations: list[Explanation] = []
        for chunk in self.iter_predictions(*find_inputs(inputs)):
            unreadable = chunk.table[chunk.table.error != ""]
            if len(unreadable):
                raise PneumoError(f"cannot read {unreadable.path.iloc[0]}: {unreadable.error.iloc[0]}")
            explanations += self.iter_explanations(chunk, finding=finding)
        is_directory = isinstance(inputs, str | os.PathLike) and Path(inputs).is_dir()
        return explanations[0] if is_single_input(inputs) and not is_directory else explanations
