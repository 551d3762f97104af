"""The weights that a run takes from its init model, with an output layer for the run's classes or findings."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pneumo.checkpoints.checkpoint import Checkpoint
from pneumo.checkpoints.metadata import ModelMetadata
from pneumo.config.problem import count_logits
from pneumo.data.class_mapping import find_model_finding, has_model_classes, match_model_findings
from pneumo.data.samples import Samples
from pneumo.data.sources.vocabulary import get_finding_key
from pneumo.models.factory import Model, build_model, get_members
from pneumo.models.pretrained import TimmNetwork, get_head_layers
from pneumo.utils.errors import PneumoError


def load_init_weights(model: Model, init: Checkpoint, samples: Samples) -> None:
    """Copy the weights of `init` to `model`, which is about to be trained on `samples`."""
    metadata, logit_count = init.metadata, count_logits(samples.classes, samples.findings)
    weights = Checkpoint(metadata, select_init_state(init, samples)).get_weights()
    if metadata.output_count != logit_count:  # for other classes, keep the new output layer
        for key, initial_value in model.state_dict().items():
            if key in weights and _is_output_layer(initial_value, weights[key], logit_count):
                weights[key] = initial_value
    try:
        model.load_state_dict(weights)
    except RuntimeError:
        raise PneumoError(
            "the init model's weights do not match the network: keep its data.size and model.network"
        ) from None
    if metadata.config.model.task != "classify" or metadata.findings or samples.findings:
        return
    if not has_model_classes(samples, metadata.classes, metadata.problem_type):
        _zero_timm_heads(model)


def select_init_state(init: Checkpoint, samples: Samples) -> dict[str, Any]:
    """Return the model state of `init` with a logit for each finding of `samples`. A new finding's weights are 0."""
    if not (init.metadata.findings or samples.findings):
        return init.get_model_state()
    return select_logits(init, match_logits(init.metadata, samples))


def select_logits(checkpoint: Checkpoint, indices: Sequence[int | None]) -> dict[str, Any]:
    """Return the model state of `checkpoint` with only the logits at `indices`. None adds one with weights of 0."""
    metadata = checkpoint.metadata
    if indices == list(range(metadata.output_count)):
        return checkpoint.get_model_state()
    with torch.random.fork_rng([]):  # the tensors whose shape depends on the logit count form the output layer
        wider = build_model(metadata.config.model, metadata.config.data.size, metadata.output_count + 1).state_dict()

    def select_rows(values: Tensor) -> Tensor:
        return torch.stack([torch.zeros_like(values[0]) if index is None else values[index] for index in indices])

    def select_state(member: Checkpoint) -> dict[str, Any]:
        weights = {
            f"model.{key}": values if values.shape == wider[key].shape else select_rows(values)
            for key, values in member.get_weights().items()
        }
        scaling: dict[str, Any] = {
            key: select_rows(torch.tensor(member.contents[key]).expand(metadata.output_count)).tolist()
            for key in ("scale", "shifts")
            if key in member.contents
        }
        return {"state_dict": weights, **scaling}

    return {"folds": list(map(select_state, checkpoint.folds))} if checkpoint.folds else select_state(checkpoint)


def match_logits(init: ModelMetadata, samples: Samples) -> list[int | None]:
    """Return the index of the `init` model's logit for each logit that `samples` need. One of them is multi-label."""
    if not init.findings:
        shared = match_model_findings(samples.findings, init) if init.output_count == 1 else []
        return [0 if name in shared else None for name in samples.findings]
    index_by_key = {get_finding_key(name): index for index, name in enumerate(init.findings)}
    if samples.findings:
        return [index_by_key.get(get_finding_key(name)) for name in samples.findings]
    if len(samples.classes) > 2:
        return [None] * len(samples.classes)
    return [index_by_key.get(get_finding_key(find_model_finding(samples, init.findings) or ""))]


def _zero_timm_heads(model: Model) -> None:
    """Reset the output layers. For new classes, a zero head trains better than the init model's."""
    for network in get_members(model):
        if isinstance(network, TimmNetwork):
            for layer in get_head_layers(network.backbone):
                for parameter in layer.parameters():
                    nn.init.zeros_(parameter)


def _is_output_layer(new: Tensor, stored: Tensor, output_count: int) -> bool:
    """Return whether the tensor now has one row per output, and the stored tensor has a different row count."""
    return new.ndim > 0 and len(new) == output_count and len(stored) != output_count
