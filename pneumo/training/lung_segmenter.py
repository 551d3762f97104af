"""Train the lung segmenter, on images augmented with opacities, screenshots, photographs and empty backgrounds."""

import copy
import logging
import math
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pneumo.config.preprocessing import Preprocessing
from pneumo.config.schema import SourceConfig
from pneumo.data.samples import Samples, load_samples
from pneumo.data.sources.phantoms import draw_synthetic_image
from pneumo.data.sources.roots import open_roots
from pneumo.metrics.segmentation import compute_overlaps
from pneumo.models.layers import fold_batch_norm
from pneumo.modules.losses import DiceAndCrossEntropy
from pneumo.transforms.augmentation import resize
from pneumo.transforms.lung_crop import LungSegmenter
from pneumo.utils.errors import PneumoError
from pneumo.utils.files import write_atomically
from pneumo.utils.hardware import has_bfloat16
from pneumo.utils.log import iter_with_progress
from pneumo.utils.memory import enable_memory_reuse
from pneumo.utils.threads import iter_batches

log = logging.getLogger(__name__)

BATCH_SIZE = 32
LEARNING_RATE = 6e-3
IMAGE_SIZE = 96
# Images per batch. Synthetic images are included so that data=demo is cropped like real radiographs.
SYNTHETIC_COUNT, PSEUDO_LABELED_COUNT = 2, 12
# The fractions of training at which the segmenter pseudo-labels the images that have no mask.
PSEUDO_LABEL_SCHEDULE = (0.3, 0.6)

# Augmentation probabilities. Rotated and inverted images keep their masks, so that OOD detection can name the cause.
P_OPACITY = 0.5
P_ZOOM_OUT = 0.4
P_ABDOMEN = 0.4
P_BACKGROUND_ONLY = 0.14
P_QUARTER_TURN = 0.06
P_INVERT = 0.02


def fit_segmenter(images: Tensor, masks: Tensor, unmasked: Tensor, steps: int, seed: int = 0) -> nn.Module:
    """Train a segmenter, and fold its batch normalization.

    Args:
        images: N×1×IMAGE_SIZE×IMAGE_SIZE in [0, 1].
        masks: Their lung masks, in the same format.
        unmasked: Images to pseudo-label, in the same format. It may be empty.
        steps: The number of optimizer steps.
        seed: The random seed.
    """
    torch.manual_seed(seed)
    segmenter, loss = LungSegmenter(batch_norm=True).to(memory_format=torch.channels_last), DiceAndCrossEntropy()
    optimizer = torch.optim.AdamW(segmenter.parameters(), LEARNING_RATE, weight_decay=0.02, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, total_steps=steps, pct_start=0.1)
    annotated, synthetic = torch.cat([images, masks], 1), _draw_synthetic_pairs(seed)
    pools = [(annotated, BATCH_SIZE - SYNTHETIC_COUNT), (synthetic, SYNTHETIC_COUNT)]

    for (step,) in iter_with_progress(iter_batches(np.arange(steps), 1), "Training the lung segmenter", steps):
        if len(unmasked) and step in [int(fraction * steps) for fraction in PSEUDO_LABEL_SCHEDULE]:
            pseudo_labeled = _generate_pseudo_labels(copy.deepcopy(segmenter).eval(), unmasked)
            remaining_count = BATCH_SIZE - SYNTHETIC_COUNT - PSEUDO_LABELED_COUNT
            pools = [(annotated, remaining_count), (synthetic, SYNTHETIC_COUNT), (pseudo_labeled, PSEUDO_LABELED_COUNT)]
        batch = torch.cat([pool[torch.randint(len(pool), (count,))] for pool, count in pools])
        augmented, targets = _augment_batch(batch[:, :1], batch[:, 1:])
        with torch.autocast("cpu", torch.bfloat16, has_bfloat16(torch.device("cpu"))):
            logits = segmenter(augmented)
        optimizer.zero_grad()
        loss(logits, F.adaptive_avg_pool2d(targets, logits.shape[-1])).backward()
        optimizer.step()
        schedule.step()
    return fold_batch_norm(segmenter.eval(), images[:1])


def _draw_synthetic_pairs(seed: int) -> Tensor:
    rng = np.random.default_rng([seed, 1])
    examples = [draw_synthetic_image(rng, index % 2 == 1) for index in range(200)]
    pairs = np.array([(image / 255, lungs) for image, lungs, _ in examples], np.float32)
    return F.interpolate(torch.from_numpy(pairs), (IMAGE_SIZE, IMAGE_SIZE), mode="bilinear", antialias=True)


@torch.no_grad()
def _generate_pseudo_labels(segmenter: LungSegmenter, images: Tensor) -> Tensor:
    """Stack `images` with their masks, averaged over four augmentations. Drop the 10% with the highest variance."""
    pairs, uncertainties = [], []
    for batch in images.split(64):
        logits = [segmenter(batch**gamma) for gamma in (0.7, 1.4)]
        logits += [segmenter(batch.flip(-1) ** gamma).flip(-1) for gamma in (1.0, 2.0)]
        probabilities = torch.stack(logits).sigmoid()
        uncertainties.append(probabilities.std(0).sum((1, 2, 3)) / probabilities.mean(0).sum((1, 2, 3)))
        masks = F.interpolate(probabilities.mean(0), (IMAGE_SIZE, IMAGE_SIZE), mode="bilinear") > 0.5
        pairs.append(torch.cat([batch, masks], 1))
    uncertainty = torch.cat(uncertainties)
    return torch.cat(pairs)[uncertainty <= uncertainty.quantile(0.9)]


def train_lung_segmenter(masks: Path, unmasked: list[Path], output: Path, steps: int) -> None:
    """Train the lung segmenter on training rows only, and log its Dice score on the test split, if there is one.

    Args:
        masks: A data root with lung masks.
        unmasked: Data roots to pseudo-label.
        output: The weights file, which must not exist.
        steps: The number of optimizer steps.
    """
    if output.exists():
        raise PneumoError(f"{output} exists: move it, or choose another -o")
    enable_memory_reuse()
    annotated = load_samples(open_roots([masks], SourceConfig(), with_masks=True), Preprocessing(), with_masks=True)
    rows = _select_training_rows(annotated)
    images = _load_resized(annotated.pixels, rows) / 255
    lung_masks = _load_resized(annotated.masks, rows)
    unmasked_images = images[:0]
    if unmasked:
        samples = load_samples(open_roots(unmasked, SourceConfig()), Preprocessing())
        unmasked_images = _load_resized(samples.pixels, _select_training_rows(samples)) / 255
    log.info(f"Training on {len(images)} images with masks, and {len(unmasked_images)} without")

    segmenter = fit_segmenter(images, lung_masks, unmasked_images, steps)
    with write_atomically(output) as partial, partial.open("wb") as file:
        torch.save({name: values.half().contiguous() for name, values in segmenter.state_dict().items()}, file)
    if len(test := annotated.rows("test").index.to_numpy()):
        log.info(f"Dice on the {len(test)} test masks: {_compute_dice(segmenter, annotated, test):.3f}")
    log.info(f"Wrote {output}")


def _select_training_rows(samples: Samples) -> np.ndarray:
    table = samples.table
    held_out = table.group[table.split.isin(["val", "test"])]
    rows = table.index[(table.error == "") & ~table.group.isin(held_out)].to_numpy()
    if not len(rows):
        raise PneumoError(f"{samples.name} has no readable training images")
    return rows


def _load_resized(pixels: np.ndarray, rows: np.ndarray) -> Tensor:
    batches = (torch.from_numpy(pixels[batch])[:, None].float() for batch in iter_batches(rows, 64))
    return torch.cat([resize(batch, IMAGE_SIZE) for batch in batches])


@torch.no_grad()
def _compute_dice(segmenter: nn.Module, samples: Samples, rows: np.ndarray) -> float:
    scores = []
    for batch in iter_batches(rows, 64):
        logits = segmenter(_load_resized(samples.pixels, batch) / 255)
        logits = F.interpolate(logits, samples.pixels.shape[1:], mode="bilinear")
        scores += compute_overlaps(logits[:, 0].numpy() > 0, samples.masks[batch] > 0).dice.tolist()
    return float(np.nanmean(scores))


def _augment_batch(images: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
    """Augment N×1×S×S `images` and their lung `masks`, both in [0, 1], and resample them to IMAGE_SIZE."""
    count = len(images)
    images = _augment_intensity(_add_opacities(images, masks))
    images = torch.where(_sample_bernoulli(count, P_INVERT), 1 - images, images)
    grid, has_radiograph = _sample_grid(count), ~_sample_bernoulli(count, P_BACKGROUND_ONLY)
    masks = F.grid_sample(masks, grid, align_corners=False) * has_radiograph
    images = F.grid_sample(images, grid, padding_mode="border", align_corners=False)

    # Extend some bodies below the image, with dark patches that simulate abdominal gas.
    x, y = grid[:, None, :, :, 0], grid[:, None, :, :, 1]
    gas = (_sample_smooth_noise(count, 10) - _sample_uniform(count, 0.3, 2)).clamp(0, 0.7) * (y - 0.9).clamp(0, 0.2) * 5
    covered = (x.abs() < 1) & (y > -1) & ((y < 1) | _sample_bernoulli(count, P_ABDOMEN)) & has_radiograph
    augmented = torch.where(covered, images * (1 - gas), _draw_backgrounds(count))
    illumination = _sample_smooth_noise(count, 3) * _sample_uniform(count, 0, 0.25) * _sample_bernoulli(count, 0.4)
    noise = torch.randn_like(augmented) * _sample_uniform(count, 0, 0.06) * _sample_bernoulli(count, 0.3)
    augmented = augmented * (1 + illumination) + noise
    is_text = _draw_text_mask(count) & _draw_rectangle_mask(count, 0.2) & _sample_bernoulli(count, 0.3)
    return torch.where(is_text, 1.0, augmented).clamp(0, 1), masks


def _add_opacities(images: Tensor, masks: Tensor) -> Tensor:
    """Brighten parts of the lungs up to the intensity of soft tissue, so that opaque lungs are segmented too."""
    count, size = len(images), images.shape[-1]
    patches = (_sample_smooth_noise(count, 3, size) * 1.5 + _sample_uniform(count, -0.8, 0.6)).clamp(0, 1)
    strength = patches * F.avg_pool2d(masks, 5, 1, 2) * _sample_uniform(count, 0.4, 1)
    strength = strength * _sample_bernoulli(count, P_OPACITY)
    return images + strength * (_sample_uniform(count, 0.6, 0.9) - images).relu()


def _augment_intensity(images: Tensor) -> Tensor:
    count, size = len(images), images.shape[-1]
    images = images.clamp(min=1e-4) ** _sample_uniform(count, -0.8, 0.8).exp()
    regional = F.interpolate(F.adaptive_avg_pool2d(images, 6), (size, size), mode="bilinear")
    equalized = 0.5 + (images - 0.5) + _sample_uniform(count, 0.5, 1.5) * (images - regional) - 0.5 * (regional - 0.5)
    images = torch.where(_sample_bernoulli(count, 0.25), equalized, images).clamp(0, 1)
    return images * _sample_uniform(count, 0.55, 1) + _sample_uniform(count, 0, 0.2) * _sample_bernoulli(count, 0.3)


def _sample_grid(count: int) -> Tensor:
    """Sample a grid that zooms in, keeps the framing, or zooms out beyond the image."""
    is_zoomed_out = _sample_bernoulli(count, P_ZOOM_OUT)
    extent = torch.where(is_zoomed_out, _sample_uniform(count, 1.1, 2.2), _sample_uniform(count, 0.5, 1.15))
    stretch = torch.where(is_zoomed_out, _sample_uniform(count, -0.3, 0.4), _sample_uniform(count, -0.22, 0.22)).exp()
    width, height = extent * stretch, extent / stretch
    left, top = ((size - 1).abs().add(0.08) * _sample_uniform(count, -1, 1) for size in (width, height))
    quarter_turns = torch.randint(1, 4, (count, 1, 1, 1)) * _sample_bernoulli(count, P_QUARTER_TURN)
    angle = torch.randn(count, 1, 1, 1) * math.radians(7) + quarter_turns * math.pi / 2
    width = width * _sample_uniform(count, -1, 1).sign()

    x, y = _make_coordinates()
    tilt = x * _sample_uniform(count, -0.08, 0.08) + y * _sample_uniform(count, -0.08, 0.08)
    perspective = 1 + is_zoomed_out * tilt
    x, y = x * width / perspective + left, y * height / perspective + top
    return torch.stack([x * angle.cos() - y * angle.sin(), x * angle.sin() + y * angle.cos()], -1)[:, 0]


def _draw_backgrounds(count: int) -> Tensor:
    """Draw uniform or textured backgrounds, with bright limb-like shapes and a viewer's panels and text."""
    background = _sample_uniform(count, -0.5, 1).relu().expand(count, 1, IMAGE_SIZE, IMAGE_SIZE)
    for cells in (3, 7, 20):
        texture = _sample_smooth_noise(count, cells) * _sample_uniform(count, 0, 0.25)
        background = background + texture * _sample_bernoulli(count, 0.4)
    for cells in (3, 4, 8):
        shapes = (_sample_smooth_noise(count, cells) * _sample_uniform(count, 1, 8)).clamp(0, 1)
        background = background + shapes * _sample_uniform(count, -0.4, 0.6) * _sample_bernoulli(count, 0.3)
    panels = _sample_bernoulli(count, 0.6)
    for _ in range(4):
        panel = _draw_rectangle_mask(count, 0.7) & panels
        background = torch.where(panel, _sample_uniform(count, 0, 1), background)
    return torch.where(panel & _draw_text_mask(count), _sample_uniform(count, 0, 1), background).clamp(0, 1)


def _draw_rectangle_mask(count: int, max_half_size: float) -> Tensor:
    x, y = _make_coordinates()
    inside_x = (x - _sample_uniform(count, -1, 1)).abs() < _sample_uniform(count, 0.03, max_half_size)
    inside_y = (y - _sample_uniform(count, -1, 1)).abs() < _sample_uniform(count, 0.03, max_half_size)
    return inside_x & inside_y


def _draw_text_mask(count: int) -> Tensor:
    """Draw rows of random pixels, which is how text appears at this resolution."""
    return (torch.rand(count, 1, IMAGE_SIZE, IMAGE_SIZE) < 0.5) & (torch.arange(IMAGE_SIZE)[:, None] % 4 < 2)


def _make_coordinates() -> tuple[Tensor, Tensor]:
    positions = (torch.arange(IMAGE_SIZE) * 2 + 1) / IMAGE_SIZE - 1
    return positions[None, :], positions[:, None]


def _sample_smooth_noise(count: int, cells: int, size: int = IMAGE_SIZE) -> Tensor:
    upsampling = F.interpolate(torch.eye(cells)[None, None], (size, cells), mode="bicubic")[0, 0]
    return upsampling @ torch.randn(count, 1, cells, cells) @ upsampling.T


def _sample_uniform(count: int, low: float, high: float) -> Tensor:
    return low + torch.rand(count, 1, 1, 1) * (high - low)


def _sample_bernoulli(count: int, probability: float) -> Tensor:
    return torch.rand(count, 1, 1, 1) < probability
