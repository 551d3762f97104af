"""Build a run's LightningModule: its network, its initial weights, and the checks before training."""

import logging
from pathlib import Path

import torch
from lightning.pytorch.utilities.model_summary import summarize
from torch import nn

from pneumo.config.instantiate import call_factory, instantiate_component, locate
from pneumo.config.keys import get_nested_value
from pneumo.config.problem import count_logits
from pneumo.config.schema import Config
from pneumo.data.samples import Samples
from pneumo.inference.predictor import Predictor
from pneumo.models.factory import Model, build_model, get_members
from pneumo.modules.autoencoder import Reconstruct
from pneumo.modules.base import BaseModule
from pneumo.modules.classification import Classify
from pneumo.modules.optimizers import get_plateau_monitor
from pneumo.modules.segmentation import Segment
from pneumo.training.init_weights import load_init_weights
from pneumo.training.processes import is_main_process
from pneumo.utils.errors import PneumoError, format_list

log = logging.getLogger(__name__)


MODULES: dict[str, type[BaseModule]] = {"classify": Classify, "segment": Segment, "reconstruct": Reconstruct}


def build_module(config: Config, samples: Samples, init_model: Predictor | None, is_resumed: bool) -> BaseModule:
    """Instantiate the LightningModule, initialize its weights, and validate it against the config.

    Args:
        config: The run's config.
        samples: The run's data, for its classes and its training-set statistics.
        init_model: The model of `init=`, whose weights are copied.
        is_resumed: A checkpoint will replace the weights, so no pretrained ones are loaded.
    """
    size, logit_count = config.data.size, count_logits(samples.classes, samples.findings)
    model = build_model(config.model, size, logit_count, fetch_weights=not is_resumed and init_model is None)
    if not is_resumed and config.rerun is None:
        _check_depth(model, config, init_model)
    if init_model is not None:
        load_init_weights(model, init_model.checkpoint, samples)
    module = _instantiate_module(config, model)
    _check_shapes(module, config, logit_count)
    if init_model is None:
        module.initialize_weights(samples, size)
    return module


def _instantiate_module(config: Config, model: Model) -> BaseModule:
    base_class = MODULES[config.model.task]
    module_class = locate(config.task.target, "task") if config.task.target else base_class
    if not (isinstance(module_class, type) and issubclass(module_class, base_class)):
        raise PneumoError(
            f"task: for model={config.model.name}, {config.task.target} must be a pneumo.{base_class.__name__}"
        )
    loss = instantiate_component(config.loss.model_dump(), "loss", nn.Module) if config.loss.target else None
    module: BaseModule = call_factory(
        module_class, "task", {**config.optim.model_dump(), **config.task.arguments}, model, loss
    )
    has_custom_metrics = config.task.target or config.callbacks.extra or config.debug.target
    if not has_custom_metrics:
        _check_metric_is_logged(config.callbacks.monitor, module, config)
    if plateau_monitor := get_plateau_monitor(config.optim.scheduler):
        _check_metric_is_logged(plateau_monitor, module, config)
    return module


def _check_metric_is_logged(metric: str, module: BaseModule, config: Config) -> None:
    stage, _, name = metric.partition("/")
    if stage not in ("train", "val") or name.rpartition("/")[2] not in module.metric_names:
        names = format_list(f"val/{name}" for name in module.metric_names)
        raise PneumoError(f"model={config.model.name} does not log {metric}; its metrics are {names}")


def _check_depth(model: Model, config: Config, init_model: Predictor | None) -> None:
    """Reject a depth above the network's. The constructor accepts one, since stored runs may have it."""
    if init_model is not None and _get_depth(init_model.config) == _get_depth(config):
        return
    for network in get_members(model):
        max_depth = getattr(network, "full_depth", None)
        if max_depth is not None and _get_depth(config) > max_depth:
            raise PneumoError(
                f"model.network.depth must be at most {max_depth} for this network, not {_get_depth(config)}"
            )


def _get_depth(config: Config) -> int:
    return get_nested_value(config.model.model_dump(), "network.depth") or 0


def _check_shapes(module: BaseModule, config: Config, logit_count: int) -> None:
    if config.data.early_size:
        try:
            _check_output_shape(module, config.data.early_size, logit_count)
        except PneumoError as error:
            raise PneumoError(f"{error}; data.early_size=null trains at one size") from None
    _check_output_shape(module, config.data.size, logit_count)


@torch.no_grad()
def _check_output_shape(module: BaseModule, size: int, logit_count: int) -> None:
    try:
        shape = module.model.eval()(torch.zeros(1, 1, size, size)).shape
    except (RuntimeError, AssertionError) as error:
        raise PneumoError(f"the network cannot take {size}×{size} images: {error}") from error
    module.model.train()
    expected_count = module.count_outputs(size, logit_count)
    if shape.numel() != expected_count:
        expected = "1 value" if expected_count == 1 else f"{expected_count} values"
        raise PneumoError(f"the network must return {expected} per image, not {list(shape)}")


def write_model_summary(module: BaseModule, size: int, path: Path) -> None:
    """Write each layer's shapes and parameter count at the input `size` to `path` and to train.log."""
    module.example_input_array = torch.zeros(1, 1, size, size)
    # The summary's FLOP counter fails on a layer whose input is a view of a trainable parameter, such as a query token.
    trainable_parameters = nn.ParameterList(parameter for parameter in module.parameters() if parameter.requires_grad)
    trainable_parameters.requires_grad_(False)
    summary = summarize(module, max_depth=-1)
    trainable_parameters.requires_grad_(True)
    log.debug(f"\n{summary}")
    if is_main_process():
        path.write_text(f"{summary}\n", encoding="utf-8")
    log.info(f"{sum(parameter.numel() for parameter in module.model.parameters()):,} parameters, {size}×{size} input")
