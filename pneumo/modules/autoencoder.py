"""The LightningModule for autoencoders."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pneumo.data.samples import Samples
from pneumo.models.autoencoder import Autoencoder
from pneumo.modules.base import BaseModule
from pneumo.transforms.augmentation import to_input
from pneumo.utils.threads import iter_batches


class Reconstruct(BaseModule):
    """Trains an autoencoder to reconstruct its input. It logs the loss for each epoch.

    Args:
        model: Takes N×1×size×size images in [0, 1], and returns images of the same shape and range.
        loss: Maps (outputs, images) to a scalar. The default is the mean squared error.
        **optim: Settings of `optim`, such as `lr=1e-3`.

    Example:
        >>> network = nn.Sequential(nn.Conv2d(1, 8, 4, 4), nn.ReLU(), nn.ConvTranspose2d(8, 1, 4, 4), nn.Sigmoid())
        >>> Trainer(max_epochs=5).fit(Reconstruct(network), XrayDataModule("chest_xray", size=64))
    """

    default_loss = nn.MSELoss

    def step(self, batch: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        images = batch[0]
        return self.loss(self(images).float(), images), images.new_zeros(len(images), 1)

    def predict_step(self, batch: Sequence[Tensor]) -> Tensor:
        return self(batch[0])

    def initialize_weights(self, samples: Samples, size: int) -> None:
        rows = samples.rows("train").index.to_numpy()
        batches = (to_input(torch.from_numpy(samples.pixels[indices]), size) for indices in iter_batches(rows, 32))
        pixel_sum = sum((batch.sum(0) for batch in batches), start=torch.zeros(()))
        for layer in self.modules():
            if isinstance(layer, Autoencoder):
                layer.initialize_from_mean(pixel_sum / len(rows))
