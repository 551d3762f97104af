"""Detect out-of-distribution (OOD) images by their layout, their texture, the network's features and DICOM tags."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pneumo.checkpoints.metadata import Gaussian, OodDetector
from pneumo.data.io.decode import DecodedImage
from pneumo.inference.outputs import ModelOutputs
from pneumo.models.layers import as_grid, find_grid_layers
from pneumo.models.lung_evidence import EvidenceNetwork
from pneumo.transforms.augmentation import resize
from pneumo.utils.threads import iter_batches

THUMBNAIL_SIZE = 32
THUMBNAIL_COMPONENTS = 48
FEATURE_COMPONENTS = 256
MAX_COLORFULNESS = 0.02
# An image counts as rotated if the inverse rotation reduces its distance to less than this fraction.
ROTATION_DISTANCE_RATIO = 0.8
# An image whose correlation with the mean training image is below this counts as inverted.
INVERTED_CORRELATION = -0.6
# Age and view are checked only if this fraction of each site's training images has one. Other sites may contain any.
MIN_KNOWN_FRACTION = 0.5
AGE_MARGIN_YEARS = 5
# A site with fewer validation images contributes only to the pooled limit.
MIN_SITE_IMAGES = 50
# The checks keep several transformed copies of each image in memory.
CHECK_BATCH_SIZE = 256
IMAGE_ATTRIBUTES = ("colorfulness", "view", "age", "no_lungs", "incomplete_lungs")
NO_LUNGS = "no lungs found"
OUTLIER = "unlike the training images"
INCOMPLETE_LUNGS = "incomplete lungs"
# For each reason that names a transformation of the pixels, the candidates for its inverse.
INVERSE_TRANSFORMS: dict[str, list[Callable[[np.ndarray], np.ndarray]]] = {
    "inverted": [np.invert],
    "upside down": [partial(np.rot90, k=2), np.flipud],
    "on its side": [partial(np.rot90, k=1), partial(np.rot90, k=3)],
}

Flags = dict[str, np.ndarray]  # for each reason, a boolean per image


def compute_thumbnails(images: Tensor) -> Tensor:
    """Reduce `images` to vectors of zero mean and unit length, so that a dot product is a correlation."""
    thumbnails = resize(images, THUMBNAIL_SIZE).flatten(1)
    thumbnails = thumbnails - thumbnails.mean(1, keepdim=True)
    return thumbnails / thumbnails.norm(dim=1, keepdim=True).clamp(min=1e-4)


def find_feature_layers(network: Any, images: Tensor) -> list[str]:
    """Return the layers of `network` that provide OOD features, found by running it on `images`.

    The default is the last layer before the coarsest stage. Training collapses that stage onto the classes.
    """
    if hasattr(network, "familiarity_layers"):
        return network.familiarity_layers()
    grid_sizes = find_grid_layers(network, images)
    if isinstance(network, EvidenceNetwork):  # exclude its lung segmenter
        grid_sizes = {name: size for name, size in grid_sizes.items() if name.startswith("backbone.")}
    if not grid_sizes:
        return []
    names = list(grid_sizes)
    first_coarsest = min(names, key=lambda name: grid_sizes[name])
    finer_layers = names[: names.index(first_coarsest)]
    if len(finer_layers) < len(names) // 8:  # a transformer has one grid size throughout
        return [names[2 * len(names) // 3]]
    return [finer_layers[-1]] if finer_layers else [names[-1]]


class FeatureExtractor:
    """A forward hook that stores the pooled output of each layer's first call."""

    def __init__(self) -> None:
        self.activations: dict[str, Tensor] = {}

    def __call__(self, name: str, layer: nn.Module, inputs: Any, output: Tensor) -> None:
        if name not in self.activations:  # the second call is for the flipped image
            self.activations[name] = _pool_activations(output)

    def collect_features(self, images: Tensor) -> Tensor:
        """Return the stored activations, if any, and the texture features of the same `images`. Then reset."""
        activations = list(self.activations.values())
        self.activations = {}
        return torch.cat([*activations, _compute_texture_features(images)], 1)


def _pool_activations(output: Tensor) -> Tensor:
    """Average each channel, on a 4×4 grid if there are few channels. The square root compresses long tails."""
    grid = as_grid(output)
    if grid is not None:
        pooled_size = 4 if grid.shape[1] <= 64 else 1
        output = F.avg_pool2d(grid, max(grid.shape[-1] // pooled_size, 1))
    values = output.flatten(1).float()
    return values.sign() * values.abs().sqrt()


def _compute_texture_features(images: Tensor) -> Tensor:
    """Average first and second differences in x and y, in 6×6 regions at two scales. They vary by body and device."""
    scaled = resize(images, 64)
    magnitudes = []
    for region_size in (10, 5):
        before = slice(0, 6 * region_size)
        inner = slice(1, 1 + 6 * region_size)
        after = slice(2, 2 + 6 * region_size)
        center = scaled[..., inner, inner]
        left, right = scaled[..., inner, before], scaled[..., inner, after]
        above, below = scaled[..., before, inner], scaled[..., after, inner]
        differences = [right - center, below - center, right + left - 2 * center, below + above - 2 * center]
        magnitudes.append(F.avg_pool2d(torch.cat(differences, 1).abs(), region_size).flatten(1))
        scaled = F.avg_pool2d(scaled, 2)
    return (torch.cat(magnitudes, 1) + 2e-3).log() / 4  # scaled to about the variance of a network's features


def fit_thumbnail_model(train: Tensor, val: Tensor, train_rows: pd.DataFrame, val_sites: np.ndarray) -> OodDetector:
    """Fit the part of the detector that needs no trained network.

    Args:
        train: Thumbnails of training images.
        val: Thumbnails of validation images, which set the distance limit.
        train_rows: All training rows of the sample table, for their ages and views.
        val_sites: The site of each of `val`.
    """
    is_known = pd.DataFrame({"age": train_rows.age.notna(), "view": train_rows.view != ""})
    is_checked = is_known.groupby(train_rows.site).mean().min() >= MIN_KNOWN_FRACTION
    ages, views = train_rows.age.dropna(), train_rows.view[is_known["view"]]
    return OodDetector(
        thumbnails=_fit_limit(_fit_gaussian(train, THUMBNAIL_COMPONENTS), val, val_sites, quantile=0.99, margin=1.2),
        ages=(float(ages.min()), float(ages.max())) if is_checked["age"] else None,
        views=sorted(views.unique()) if is_checked["view"] else [],
    )


def fit_feature_model(train: Tensor, val: Tensor, val_sites: np.ndarray) -> Gaussian:
    """Fit a Gaussian to the `train` features, and its distance limit to the `val` features from `val_sites`."""
    return _fit_limit(_fit_gaussian(train, FEATURE_COMPONENTS), val, val_sites, quantile=0.98, margin=1.0)


def _fit_gaussian(train: Tensor, max_components: int) -> Gaussian:
    mean = train.mean(0)
    centered = (train - mean).double()
    variances, vectors = torch.linalg.eigh(centered.T @ centered / len(train))  # in ascending order
    variances, vectors = variances.float(), vectors.float()
    component_count = max(1, min(max_components, len(train) // 8, train.shape[1] * 3 // 4))
    residual_variance = max(float(variances[:-component_count].mean().nan_to_num()), 1e-9)
    return Gaussian(
        mean=mean,
        components=vectors[:, -component_count:].clone(),
        variances=variances[-component_count:].clamp(min=residual_variance),
        rest_variance=residual_variance,
        limit=float("inf"),
    )


def _fit_limit(gaussian: Gaussian, val: Tensor, sites: np.ndarray, quantile: float, margin: float) -> Gaussian:
    """Accept `quantile` of each site's validation images. The margin grows for small sets, which lack rare values."""
    distances = _compute_distances(gaussian, val)
    site_distances = [distances[torch.from_numpy(sites == site)] for site in np.unique(sites)]
    groups = [distances, *(group for group in site_distances if len(group) >= MIN_SITE_IMAGES)]
    return gaussian.replace(limit=max(float(group.quantile(quantile)) * (margin + 5 / len(group)) for group in groups))


def _compute_distances(gaussian: Gaussian, values: Tensor) -> Tensor:
    """Return the squared Mahalanobis distance of each row of `values`, within the components plus in the residual."""
    centered = values - gaussian.mean
    projections = centered @ gaussian.components
    residuals = (centered - projections @ gaussian.components.T).square().mean(1)
    # The two terms have equal weight. Weighted by dimensions, fine detail would dominate the layout.
    return (projections.square() / gaussian.variances).mean(1) + residuals / gaussian.rest_variance


def compute_distance_flags(detector: OodDetector, thumbnails: Tensor, features: Tensor) -> dict[str, Tensor]:
    """Return, for each reason, which `thumbnails` and `features` fail the `detector`. ONNX export traces this too."""
    gaussian = detector.thumbnails
    squares = thumbnails.view(-1, THUMBNAIL_SIZE, THUMBNAIL_SIZE)
    distances = _compute_distances(gaussian, thumbnails)
    inverted_distances = _compute_distances(gaussian, -thumbnails)

    correlations = thumbnails @ gaussian.mean / gaussian.mean.norm()
    # An inverted image may be cropped so badly that inverting it does not bring it within the limit.
    is_inverted = ((inverted_distances <= gaussian.limit) & (correlations < 0)) | (correlations < INVERTED_CORRELATION)

    def is_restored_by(*candidates: Tensor) -> Tensor:
        nearest = torch.stack([_compute_distances(gaussian, candidate.flatten(1)) for candidate in candidates]).amin(0)
        return (nearest < ROTATION_DISTANCE_RATIO * distances) & (nearest <= gaussian.limit)

    is_outlier = distances > gaussian.limit
    if detector.features is not None:
        is_outlier = is_outlier | (_compute_distances(detector.features, features) > detector.features.limit)
    return {
        "blank": thumbnails.norm(dim=1) < 0.5,
        "inverted": is_inverted & (inverted_distances < distances),
        "upside down": is_restored_by(squares.flip(1, 2), squares.flip(1)),
        "on its side": is_restored_by(squares.mT.flip(1), squares.mT.flip(2)),
        OUTLIER: is_outlier,
    }


def compute_flags(detector: OodDetector, outputs: ModelOutputs) -> Flags:
    """Apply `compute_distance_flags` to the images of `outputs`, in batches."""
    batches = zip(outputs.thumbnails.split(CHECK_BATCH_SIZE), outputs.features.split(CHECK_BATCH_SIZE), strict=True)
    batch_flags = [compute_distance_flags(detector, *batch) for batch in batches]
    return {reason: torch.cat([batch[reason] for batch in batch_flags]).numpy() for reason in batch_flags[0]}


def verify_transform_flags(
    detector: OodDetector,
    flags: Flags,
    outputs: ModelOutputs,
    score_sources: Callable[[Sequence[np.ndarray]], tuple[list[DecodedImage], ModelOutputs]],
) -> Flags:
    """Replace a flag such as "inverted" with OUTLIER, unless an inverse transformation gives an image without flags.

    Args:
        detector: The training set's statistics.
        flags: The result of `compute_flags` for `outputs`.
        outputs: The model's outputs for the images.
        score_sources: Preprocesses and scores images.
    """
    verified = {reason: values.copy() for reason, values in flags.items()}
    for reason, inverses in INVERSE_TRANSFORMS.items():
        if not flags[reason].any():
            continue
        for indices in iter_batches(np.flatnonzero(flags[reason]), CHECK_BATCH_SIZE):
            candidates = [inverse(pixels) for pixels in outputs.read_pixels(indices) for inverse in inverses]
            images, candidate_outputs = score_sources(candidates)
            lacks_lungs = np.array([image.no_lungs or image.incomplete_lungs for image in images])
            is_flagged = np.logical_or.reduce([*compute_flags(detector, candidate_outputs).values(), lacks_lungs])
            verified[reason][indices] = ~is_flagged.reshape(len(indices), -1).all(1)
            verified[OUTLIER][indices] = True
    return verified


def get_image_attributes(images: Sequence[DecodedImage]) -> dict[str, list[Any]]:
    """Return the values of IMAGE_ATTRIBUTES for `images`, in the form of the sample table's columns."""
    return {name: [getattr(image, name) for image in images] for name in IMAGE_ATTRIBUTES}


def select_reasons(detector: OodDetector, flags: Flags, attributes: Mapping[str, Any]) -> list[str]:
    """Return the first reason for which each image is out of distribution, or "".

    Args:
        detector: The training set's statistics.
        flags: The result of `compute_flags`.
        attributes: A value for each image, for each of IMAGE_ATTRIBUTES.
    """
    colorfulness, view, age, no_lungs, incomplete = (np.asarray(attributes[name]) for name in IMAGE_ATTRIBUTES)
    min_age, max_age = detector.ages or (-np.inf, np.inf)
    conditions = {
        "blank": flags["blank"],
        "colour picture": colorfulness > MAX_COLORFULNESS,
        "CT slice": view == "CT",
        "lateral view": (view == "LATERAL") & ("LATERAL" not in detector.views),
        "a view that training lacked": np.isin(view, ["AP", "PA"]) & ~np.isin(view, detector.views or ["AP", "PA"]),
        "an age that training lacked": (age < min_age - AGE_MARGIN_YEARS) | (age > max_age + AGE_MARGIN_YEARS),
        **{reason: flags[reason] for reason in INVERSE_TRANSFORMS},
        NO_LUNGS: no_lungs,
        OUTLIER: flags[OUTLIER],
        INCOMPLETE_LUNGS: incomplete,  # last, as the lung mask is reliable only on a frontal chest
    }
    return np.select(list(conditions.values()), list(conditions), "").tolist()
