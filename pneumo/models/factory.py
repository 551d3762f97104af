"""Build a network from its config or its checkpoint, wrapped with its input normalization."""

from typing import Any

import torch
from torch import Tensor, nn

from pneumo.checkpoints.checkpoint import Checkpoint
from pneumo.config.instantiate import call_factory, has_parameter, locate
from pneumo.config.schema import ModelConfig
from pneumo.models.layers import standardize
from pneumo.models.lung_evidence import EvidenceNetwork, PatchLogits
from pneumo.models.pretrained import DOWNLOAD_OPTIONS
from pneumo.utils.errors import PneumoError


class Model(nn.Module):
    """A network that takes N×1×size×size images in [0, 1], in training, prediction and export.

    Args:
        network: The wrapped network.
        standardise: Normalize each image to mean 0 and variance 1.
        flip_average: In eval mode, average the outputs of each image and of its horizontal flip.
    """

    def __init__(self, network: nn.Module, standardise: bool, flip_average: bool) -> None:
        super().__init__()
        self.network = network
        self.standardise = standardise
        self.flip_average = flip_average

    @property
    def has_patch_logits(self) -> bool:
        return isinstance(self.network, EvidenceNetwork)

    def forward(self, images: Tensor) -> Tensor:
        if self.has_patch_logits:
            return self.compute_patch_logits(images).pool_logits()
        images = self._standardize(images)
        outputs = self.network(images).float()
        if self.flip_average and not self.training:
            flipped_outputs = self.network(images.flip(-1)).float()
            if flipped_outputs.ndim == 4:  # a mask or an image, which must be flipped back
                flipped_outputs = flipped_outputs.flip(-1)
            outputs = (outputs + flipped_outputs) / 2
        return outputs

    def compute_patch_logits(self, images: Tensor) -> PatchLogits:
        """Return the patch logits of `images`. The network must be an `EvidenceNetwork`."""
        assert isinstance(self.network, EvidenceNetwork)
        images = self._standardize(images)
        patch_logits = self.network.compute_patch_logits(images)
        if self.flip_average and not self.training:
            return patch_logits.average_with_flipped(self.network.compute_patch_logits(images.flip(-1)))
        return patch_logits

    def _standardize(self, images: Tensor) -> Tensor:
        return standardize(images) if self.standardise else images


def get_members(model: nn.Module) -> list[Any]:
    """Return the member networks of `model`: several for an ensemble, and otherwise one."""
    network = model.network if isinstance(model, Model) else model
    return list(getattr(network, "ensemble_members", [network]))


def build_model(config: ModelConfig, size: int, logit_count: int = 1, fetch_weights: bool = False) -> Model:
    """Instantiate the network of `config`.

    Args:
        config: It may come from a checkpoint, so it can name only an nn.Module, and no nested `_target_` is built.
        size: The input size in pixels.
        logit_count: The number of outputs of a classifier.
        fetch_weights: Load pretrained weights if `config` requests them.
    """
    assert config.network is not None
    target, arguments = str(config.network.target), config.network.arguments
    network_class = locate(target, "model.network")
    if not (isinstance(network_class, type) and issubclass(network_class, nn.Module)):
        raise PneumoError(f"the network {target} is not an nn.Module")
    if not fetch_weights:
        if "pretrained" in arguments or has_parameter(network_class, "pretrained"):
            arguments["pretrained"] = False
        if target.startswith("pneumo.") and isinstance(options := arguments.get("options"), dict):
            arguments["options"] = {
                key: value for key, value in options.items() if not key.startswith(DOWNLOAD_OPTIONS)
            }
    if config.task == "classify" and logit_count > 1:
        if not has_parameter(network_class, "outputs"):
            raise PneumoError(f"for {logit_count} logits, {target} needs an argument `outputs`, their number")
        arguments["outputs"] = logit_count
    network = call_factory(network_class, "model.network", arguments, size=size, standardised=config.standardise)
    return Model(network, config.standardise, config.flip_average).to(memory_format=torch.channels_last)


def load_model(checkpoint: Checkpoint) -> Model:
    """Build the network of `checkpoint` with its weights, on the CPU and in eval mode."""
    metadata = checkpoint.metadata
    with torch.random.fork_rng([]):  # preserves the caller's random state
        model = build_model(metadata.config.model, metadata.config.data.size, metadata.output_count)
    try:
        model.load_state_dict(checkpoint.get_weights())
    except RuntimeError:
        raise PneumoError(
            f"the stored weights do not match their network; they were saved with {metadata.environment}"
        ) from None
    return model.eval().requires_grad_(False)
