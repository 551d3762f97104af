"""The sampler, dataset and loader. They need no worker processes, since the images are decoded already."""

import math
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from pneumo.config.schema import AugmentConfig
from pneumo.data.samples import Samples
from pneumo.data.sources.columns import FINDING_PREFIX
from pneumo.transforms.augmentation import augment, split_augment
from pneumo.utils.threads import iter_batches

# Arrays up to this size are copied to an accelerator once, instead of once per batch.
MAX_RESIDENT_BYTES = 3 * 2**30
# On a GPU, batches are augmented together up to this many pixels. A single batch takes as long.
MAX_GROUP_PIXELS = 2**25


class Batch(NamedTuple):
    images: Tensor  # N×1×size×size, in [0, 1]
    targets: Tensor  # class indices; N×findings with NaN for unknown; or masks shaped like the images
    rows: Tensor  # labels of `data.samples.table`: use `table.loc[rows.tolist()]`, not `iloc`
    sites: Tensor  # indices into `data.samples.sites`
    boxes: Tensor | None = None  # for an evidence network: masks like the images, and NaN where they are unknown


class RowBatchSampler(DistributedSampler):  # this base class stops Lightning from adding a distributed sampler
    """Yields the rows of each batch of one rank.

    Args:
        rows: The index labels of the split. An epoch has this many samples.
        batch_size: It is reduced if a rank has fewer rows.
        rank: The rank of this process.
        world_size: The number of processes.
        seed: Shuffle, and drop the last partial batch. The order depends only on seed and epoch, so a run can resume.
        strata: Pairs of rows and their fraction of an epoch. Each is sampled without replacement, across epochs.
    """

    def __init__(
        self,
        rows: np.ndarray,
        batch_size: int,
        rank: int = 0,
        world_size: int = 1,
        seed: int | None = None,
        strata: list[tuple[np.ndarray, float]] | None = None,
    ) -> None:
        self.rows = rows
        self.rank = rank
        self.world_size = world_size
        self.strata = strata
        self.shuffle = seed is not None
        self.seed = seed or 0
        self.epoch = 0
        self.batch_size = max(1, min(batch_size, len(rows) // world_size))

    def __len__(self) -> int:
        if not self.shuffle:  # every row once, without padding
            return math.ceil(len(self.rows[self.rank :: self.world_size]) / self.batch_size)
        return len(self.rows) // (self.batch_size * self.world_size)  # full batches, equally many per rank

    def __iter__(self) -> Iterator[np.ndarray]:
        rows = self.rows
        if self.shuffle:
            if self.strata:
                rows = np.concatenate(
                    [self._sample_stratum(index, *stratum) for index, stratum in enumerate(self.strata)]
                )
            rows = np.random.default_rng([self.seed, self.epoch]).permutation(rows)
        # A generator: on resuming, Lightning calls `iter` before it sets the epoch.
        yield from iter_batches(rows[self.rank :: self.world_size][: len(self) * self.batch_size], self.batch_size)

    def _sample_stratum(self, stratum_index: int, members: np.ndarray, fraction: float) -> np.ndarray:
        """Return this epoch's slice of an infinite sequence of `members`, which is reshuffled for each pass."""
        count = math.ceil(fraction * len(self.rows))
        first_pass, start = divmod(self.epoch * count, len(members))
        last_pass = first_pass + (start + count) // len(members)
        passes = [
            np.random.default_rng([self.seed, pass_index, stratum_index, 1]).permutation(members)
            for pass_index in range(first_pass, last_pass + 1)
        ]
        return np.concatenate(passes)[start : start + count]


class BatchDataset(Dataset[Batch]):
    """Maps the rows of a whole batch to the augmented `Batch`.

    Args:
        samples: The pixels and masks.
        rows: The rows of `samples.table` in this split.
        config: The augmentation.
        get_size: Returns the current image size.
        device: Where batches are augmented.
        with_boxes: Fill `Batch.boxes`.
    """

    def __init__(
        self,
        samples: Samples,
        rows: pd.DataFrame,
        config: AugmentConfig,
        get_size: Callable[[], int],
        device: torch.device,
        with_boxes: bool = False,
    ) -> None:
        self.config, self.transform = split_augment(config, device)
        self.get_size = get_size
        self.device = device
        self.index = rows.index.to_numpy()
        sites = rows.site.map({site: index for index, site in enumerate(samples.sites)})
        self.row_metadata = torch.tensor(np.stack([rows.target, self.index, sites]), device=device)
        self.finding_targets = None
        if samples.findings:
            columns = [FINDING_PREFIX + finding for finding in samples.findings]
            self.finding_targets = torch.tensor(rows[columns].to_numpy(np.float32), device=device)
        self.lacks_box = None
        masks = samples.masks
        if with_boxes:
            masks = samples.boxes
            is_annotated = (rows.target == 0) | ((rows.target > 0) & (rows.boxes.map(len) > 0))
            self.lacks_box = torch.tensor(~is_annotated.to_numpy(), device=device)
        self.arrays = [array for array in (samples.pixels, masks) if array is not None]
        size_in_bytes = len(self.arrays) * len(rows) * samples.preprocessing.image_size**2
        self.is_resident = device.type != "cpu" and size_in_bytes <= MAX_RESIDENT_BYTES
        if self.is_resident:
            self.arrays = [torch.from_numpy(array[self.index]).to(device) for array in self.arrays]

    def __getitem__(self, rows: np.ndarray) -> Batch:
        positions = torch.from_numpy(np.searchsorted(self.index, rows))
        positions = positions.to(self.device, non_blocking=self.device.type == "cuda")
        if self.is_resident:
            pixels, *masks = (array[positions] for array in self.arrays)
        else:
            pixels, *masks = (torch.from_numpy(array[rows]).to(self.device) for array in self.arrays)
        images, augmented_masks = augment(self.config, pixels, self.get_size(), *masks)
        if self.transform is not None:
            images, augmented_masks = self.transform(images, augmented_masks)
        targets, row_labels, sites = self.row_metadata[:, positions]
        if self.finding_targets is not None:
            targets = self.finding_targets[positions]
        if self.lacks_box is not None and augmented_masks is not None:
            boxes = augmented_masks.masked_fill(self.lacks_box[positions, None, None, None], torch.nan)
            return Batch(images, targets, row_labels, sites, boxes)
        return Batch(images, targets if augmented_masks is None else augmented_masks, row_labels, sites)


class GroupedLoader(DataLoader[Batch]):
    """Augments several batches in one call, and yields them one at a time."""

    dataset: BatchDataset
    sampler: RowBatchSampler

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        image_size = self.dataset.arrays[0].shape[-1]
        group_size = max(1, MAX_GROUP_PIXELS // (self.sampler.batch_size * image_size**2))
        batch_rows = iter(self.sampler)
        while group := list(islice(batch_rows, group_size)):
            # Interleave the batches, since some augmentations apply to a leading fraction of the images.
            joined = self.dataset[np.stack(group, axis=1).ravel()]
            fields = [_split_interleaved(field, len(group)) for field in joined]
            yield from map(Batch._make, zip(*fields, strict=True))


def _split_interleaved(field: Tensor | None, count: int) -> list[Tensor | None]:
    if field is None:
        return [None] * count
    return list(field.unflatten(0, (-1, count)).transpose(0, 1).contiguous())
