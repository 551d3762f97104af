"""The full preprocessing pipeline: decode images, then crop them to the lungs in batches."""

import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import islice

import numpy as np
import torch
import torch.nn.functional as F

from pneumo.config.preprocessing import CropToLungs, Preprocessing
from pneumo.data.io.decode import DecodedImage, decode_images, measure_colorfulness
from pneumo.data.io.reader import ImageSource
from pneumo.transforms.lung_crop import PACKAGED_WEIGHTS, LungCrop, compose_crop_boxes, load_lung_segmenter
from pneumo.utils.threads import iter_batches

# Every batch is padded to this size. Torch selects convolution kernels by batch size, and their rounding differences
# move the crop box enough to change the uint8 value of some pixels. Below 16, it also selects by thread count.
BATCH_SIZE = 16


@lru_cache(1)
def get_default_lung_crop() -> CropToLungs:
    """Return the lung crop step with the packaged segmenter weights."""
    return CropToLungs(PACKAGED_WEIGHTS.read_bytes())


@lru_cache(4)
@torch.inference_mode(False)
def load_crop_module(step: CropToLungs) -> LungCrop:
    """Build the module that performs `step`."""
    return LungCrop(load_lung_segmenter(torch.load(io.BytesIO(step.weights), weights_only=True)))


def preprocess_images(
    sources: Sequence[ImageSource], preprocessing: Preprocessing, total_count: int | None = None
) -> list[DecodedImage]:
    """Apply all steps of `preprocessing` to `sources`: `decode_images`, which explains `total_count`, and the crop."""
    # Decoding and cropping run sequentially, because torch's spinning threads would occupy the decoders' cores.
    images = list(decode_images(sources, preprocessing, total_count))
    return list(crop_images(sources, images, preprocessing.lung_crop)) if preprocessing.lung_crop else images


def crop_images(
    sources: Sequence[ImageSource], images: Iterable[DecodedImage], step: CropToLungs
) -> Iterator[DecodedImage]:
    """Apply `step` to `images`, the decoded `sources`. An image without lungs stays uncropped, with `no_lungs` set."""
    crop_module, pairs = load_crop_module(step), zip(sources, images, strict=True)
    for indices in iter_batches(np.arange(len(sources)), BATCH_SIZE):
        batch = list(islice(pairs, len(indices)))
        padded = [image for _, image in batch] + [batch[0][1]] * (BATCH_SIZE - len(batch))
        pixels = torch.from_numpy(np.stack([image.pixels for image in padded]))
        crop_boxes = torch.tensor([image.crop_box for image in padded])
        original_sizes = (crop_boxes[:, 2:] - crop_boxes[:, :2]).amin(1)
        crops = crop_module(pixels[:, None].float().div_(255), original_sizes)
        is_incomplete = crop_module.detect_incomplete_lungs(crops.images[: len(batch)]).tolist()
        cropped = crops.images[:, 0].mul_(255).round_().byte().numpy()
        lung_boxes = compose_crop_boxes(crop_boxes, crops.boxes.double()).tolist()
        for index, (source, image) in enumerate(batch):
            if image.error or not crops.has_lungs[index]:
                yield replace(image, no_lungs=True)
                continue
            crop_box = tuple(lung_boxes[index])
            # The crop may have removed colored regions, such as a viewer's buttons or a photograph's background.
            colorfulness = measure_colorfulness(source, crop_box) if image.colorfulness else 0.0
            image = replace(image, pixels=cropped[index], crop_box=crop_box, colorfulness=colorfulness)
            yield replace(image, incomplete_lungs=is_incomplete[index])


def predict_lung_masks(pixels: np.ndarray) -> np.ndarray:
    """Segment the lungs in the uint8 N×S×S `pixels` with the packaged segmenter."""
    logits = load_crop_module(get_default_lung_crop()).segmenter(torch.from_numpy(pixels)[:, None].float().div_(255))
    return F.interpolate(logits, pixels.shape[1:], mode="bilinear")[:, 0].numpy() > 0
