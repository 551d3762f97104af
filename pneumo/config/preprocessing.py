"""The preprocessing steps that convert an image to a model input. The model metadata stores them."""

import hashlib
from dataclasses import dataclass, field, replace
from typing import Literal

# The size of cached images, unless a network's input is larger.
CACHE_IMAGE_SIZE = 256

ImageStep = Literal[
    "blacken_padding",  # set a DICOM image's declared padding to black
    "apply_shutter",  # hide the pixels outside a DICOM's display shutter
    "trim_margins",  # remove uniform margins
    "stretch_levels",  # normalize to 0–255 between percentiles, ignoring markers
    "squash",  # resize to a square of `image_size`
    "stretch_range",  # normalize to 0–255 between the minimum and the maximum
]


@dataclass(frozen=True)
class CropToLungs:
    """The batched lung crop step. It holds its segmenter, so that a model keeps the one that it was trained with."""

    weights: bytes = field(repr=False)  # a state dict, as torch.save writes it


Step = ImageStep | CropToLungs


@dataclass(frozen=True)
class Preprocessing:
    """An output size, and the steps in order of application."""

    image_size: int = CACHE_IMAGE_SIZE
    steps: tuple[Step, ...] = ("blacken_padding", "apply_shutter", "trim_margins", "stretch_levels", "squash")

    @property
    def lung_crop(self) -> CropToLungs | None:
        return next((step for step in self.steps if isinstance(step, CropToLungs)), None)

    @property
    def crop(self) -> Literal["lungs", "none"]:
        """The equivalent value of `data.crop`. It is "none" if a run requested the crop, but detected no lungs."""
        return "lungs" if self.lung_crop else "none"

    def append_step(self, step: Step) -> "Preprocessing":
        """Return a copy with `step` appended."""
        return replace(self, steps=(*self.steps, step))

    def drop_lung_crop(self) -> "Preprocessing":
        """Return a copy without the lung crop."""
        return replace(self, steps=tuple(step for step in self.steps if isinstance(step, str)))

    def compute_key(self) -> list[int | str]:
        """Return a JSON-serializable key, which is equal for preprocessings that produce the same pixels."""
        names = [step if isinstance(step, str) else hashlib.sha256(step.weights).hexdigest() for step in self.steps]
        return [self.image_size, *names]
