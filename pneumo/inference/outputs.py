"""The values that a predictor returns: raw outputs, the prediction table and explanations."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image
from torch import Tensor

from pneumo.checkpoints.metadata import ModelMetadata
from pneumo.data.io.decode import DecodedImage, ImageSource
from pneumo.utils.log import INTENDED_USE


@dataclass(frozen=True)
class ModelOutputs:
    """The raw scores and the OOD detector's inputs for some images. They do not depend on calibration."""

    scores: np.ndarray
    thumbnails: Tensor
    features: Tensor
    read_pixels: Callable[[np.ndarray], np.ndarray]  # returns the scored images at an array of indices
    embeddings: np.ndarray | None = None

    def select(self, indices: np.ndarray) -> "ModelOutputs":
        """Return the outputs of the images at `indices`."""
        return ModelOutputs(
            self.scores[indices],
            self.thumbnails[indices],
            self.features[indices],
            lambda inner_indices: self.read_pixels(indices[inner_indices]),
            None if self.embeddings is None else self.embeddings[indices],
        )


@dataclass(frozen=True)
class PredictionChunk:
    """Consecutive rows of the prediction table, with the source, the preprocessed image and the scores of each."""

    table: pd.DataFrame
    sources: Sequence[ImageSource]
    images: list[DecodedImage]
    outputs: ModelOutputs

    @property
    def readable_rows(self) -> np.ndarray:
        return np.flatnonzero(self.table.error == "")


@dataclass
class Explanation:
    """The result of `explain` for one image.

    Args:
        heatmap: Values in [0, 1], or a U-Net's mask, at the size of the original image.
        overlay: The image under the heatmap. If `result["unfamiliar"]` is set, it has a banner with the reason, and a
            classifier's overlay shows no heatmap.
        result: The image's row of `predict`.
    """

    heatmap: np.ndarray
    overlay: Image.Image
    result: dict[str, Any]

    def _repr_png_(self) -> bytes | None:
        return self.overlay._repr_png_()


def build_prediction_table(
    metadata: ModelMetadata, paths: Sequence[str], errors: list[str], ood_reasons: list[str], columns: Mapping[str, Any]
) -> pd.DataFrame:
    """Assemble rows of `pneumo predict`. Unreadable images get no values, and out-of-distribution ones no prediction.

    Args:
        metadata: The model's metadata.
        paths: The name of each image.
        errors: Why each image could not be read, or "".
        ood_reasons: Why each image is out of distribution, or "".
        columns: The columns that depend on the type of model.
    """
    is_readable = np.array(errors) == ""
    unfamiliar = np.where(is_readable, ood_reasons, "")
    model_columns = {name: pd.Series(values).where(is_readable) for name, values in columns.items()}
    for name in model_columns:
        if name.startswith("prediction"):
            model_columns[name] = model_columns[name].where(unfamiliar == "")

    # Programs read these columns by index, so the order is fixed.
    table: dict[str, Any] = {"path": paths}
    table |= {name: model_columns[name] for name in ("probability", "prediction", "area") if name in model_columns}
    table |= {"error": errors, "unfamiliar": unfamiliar}
    if metadata.synthetic:
        table["trained_on"] = "synthetic phantoms"
    table |= {"threshold": model_columns["threshold"]} if metadata.findings else model_columns
    if metadata.builtin:  # its users may never have seen the disclaimer of a report
        table["use"] = INTENDED_USE
    return pd.DataFrame(table | model_columns)  # the findings come last
