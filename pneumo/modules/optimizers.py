"""Optimizers and learning-rate schedules: the built-in ones, and those that the config names by `_target_`."""

import io
import math
import pickle
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LambdaLR, LRScheduler, OneCycleLR, ReduceLROnPlateau

from pneumo.config.instantiate import has_parameter, instantiate_component, locate
from pneumo.config.schema import OptimConfig, SchedulerConfig
from pneumo.models.factory import get_members
from pneumo.models.pretrained import get_head_layers
from pneumo.utils.errors import PneumoError

OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "sgd": partial(torch.optim.SGD, momentum=0.9, nesterov=True),
}
WARMUP_FRACTION = 0.15
SCHEDULER_KEY = "optim.scheduler"
# The arguments in which torch's schedulers take the training length.
LENGTH_ARGUMENTS = ("total_steps", "T_max")


def _compute_cosine_factor(progress: float) -> float:
    return (1 + math.cos(math.pi * min(progress, 1))) / 2


def _compute_one_cycle_factor(progress: float) -> float:
    if progress < WARMUP_FRACTION:
        return 1 - 0.96 * _compute_cosine_factor(progress / WARMUP_FRACTION)
    return _compute_cosine_factor((progress - WARMUP_FRACTION) / (1 - WARMUP_FRACTION))


# Learning-rate factors by the completed fraction of training. They are stateless, so a resumed run can be extended.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "one_cycle": _compute_one_cycle_factor,
    "cosine": _compute_cosine_factor,
    "constant": lambda progress: 1.0,
}


def configure_optimizer(
    config: OptimConfig,
    model: nn.Module,
    step_count: float,
    fused: bool = True,
    loss: nn.Module | None = None,
    epoch_count: int | None = None,
) -> Any:
    """Return the value of Lightning's `configure_optimizers`.

    Args:
        config: The `optim` section of the config.
        model: The network to train.
        step_count: The planned number of optimizer steps.
        fused: Use the fused implementation of a built-in optimizer.
        loss: The loss, whose parameters are trained too.
        epoch_count: The planned number of epochs.
    """
    groups = _build_parameter_groups(config, model)
    hyperparameters = {"lr": config.lr, "weight_decay": config.weight_decay}
    if loss is not None and (loss_parameters := list(loss.parameters())):
        groups = [*groups, {"params": loss_parameters}]
    if config.target:
        optimizer = instantiate_component(
            {"_target_": config.target, **config.arguments}, "optim", torch.optim.Optimizer, groups, **hyperparameters
        )
    else:
        optimizer = OPTIMIZERS[config.name](groups, **hyperparameters, fused=fused)
    return {"optimizer": optimizer, "lr_scheduler": _configure_scheduler(config, optimizer, step_count, epoch_count)}


def _configure_scheduler(
    config: OptimConfig, optimizer: Optimizer, step_count: float, epoch_count: int | None
) -> dict[str, Any]:
    """Return Lightning's `lr_scheduler` entry. A built-in schedule is constant if `step_count` is unbounded."""
    if config.scheduler.target:
        return _build_custom_scheduler(config.scheduler, optimizer, step_count, epoch_count)
    schedule = SCHEDULES[config.schedule if 0 < step_count < math.inf else "constant"]
    return {"scheduler": LambdaLR(optimizer, lambda step: schedule(step / max(step_count, 1))), "interval": "step"}


def get_plateau_monitor(config: SchedulerConfig) -> str | None:
    """Return the metric that the scheduler of `config` monitors, or None unless it is a ReduceLROnPlateau."""
    if config.target and _is_scheduler_type(config, ReduceLROnPlateau):
        return config.monitor or "val/loss"
    return None


def has_fixed_length(config: SchedulerConfig) -> bool:
    """Return whether the scheduler of `config` stores the training length, so that a run cannot be extended."""
    if not config.target:
        return False
    scheduler_class = locate(config.target, SCHEDULER_KEY)
    return any(has_parameter(scheduler_class, name) and name not in config.arguments for name in LENGTH_ARGUMENTS)


def infer_monitor_mode(metric: str) -> str:
    """Return "min" for a loss or an error, and otherwise "max".

    Args:
        metric: A logged key. Only the name after its last slash counts, since a site's name may precede it.
    """
    name = metric.rpartition("/")[2].lower()
    return "min" if re.search(r"(loss|losses|errors?)(?![a-z])", name) else "max"


def _build_custom_scheduler(
    config: SchedulerConfig, optimizer: Optimizer, step_count: float, epoch_count: int | None
) -> dict[str, Any]:
    interval = config.interval or ("step" if _is_scheduler_type(config, OneCycleLR, CyclicLR) else "epoch")
    monitor = get_plateau_monitor(config)
    if monitor and interval == "step":
        raise PneumoError(f"{config.target} monitors an epoch metric: omit {SCHEDULER_KEY}.interval")
    if config.monitor and not monitor:
        raise PneumoError(f"{SCHEDULER_KEY}.monitor would have no effect, as only ReduceLROnPlateau uses it")

    defaults: dict[str, Any] = {"max_lr": [group["lr"] for group in optimizer.param_groups]}
    length = step_count if interval == "step" else epoch_count
    if length and 0 < length < math.inf and "steps_per_epoch" not in config.arguments:
        defaults |= dict.fromkeys(LENGTH_ARGUMENTS, int(length))
    if monitor:
        defaults["mode"] = infer_monitor_mode(monitor)
    scheduler = instantiate_component(
        {"_target_": config.target, **config.arguments}, SCHEDULER_KEY, LRScheduler, optimizer, **defaults
    )
    if isinstance(scheduler, OneCycleLR) and length and scheduler.total_steps < length:
        raise PneumoError(
            f"{SCHEDULER_KEY} plans {scheduler.total_steps} steps, and training takes {length}: omit the length"
        )
    _check_storable(scheduler)
    return {"scheduler": scheduler, "interval": interval, "monitor": monitor}


def _is_scheduler_type(config: SchedulerConfig, *classes: type) -> bool:
    scheduler_class = locate(str(config.target), SCHEDULER_KEY)
    return isinstance(scheduler_class, type) and issubclass(scheduler_class, classes)


def _check_storable(scheduler: LRScheduler) -> None:
    """Check that the scheduler's state can be read from last.ckpt with `weights_only=True`."""
    buffer = io.BytesIO()
    try:
        torch.save(scheduler.state_dict(), buffer)
        torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError):
        raise PneumoError(
            f"{SCHEDULER_KEY}: {type(scheduler).__name__}.state_dict() may contain only built-in values and tensors"
        ) from None


def _build_parameter_groups(config: OptimConfig, model: nn.Module) -> list[Any]:
    if config.layer_decay == 1 and config.head_lr_factor is None:
        return [{"params": [parameter for parameter in model.parameters() if parameter.requires_grad]}]
    return [group for member in get_members(model) for group in _build_timm_groups(config, member)]


def _build_timm_groups(config: OptimConfig, network: Any) -> list[dict[str, Any]]:
    from timm.optim import param_groups_layer_decay

    if not hasattr(getattr(network, "backbone", None), "get_classifier"):
        raise PneumoError("optim.layer_decay and optim.head_lr_factor need a timm network")
    groups: list[dict[str, Any]] = [
        {"params": [parameter for parameter in network.parameters() if parameter.requires_grad]}
    ]
    if config.layer_decay != 1:
        groups = param_groups_layer_decay(network.backbone, config.weight_decay, layer_decay=config.layer_decay)
        groups = [{**group, "lr": config.lr * group["lr_scale"]} for group in groups]
    if config.head_lr_factor is None:
        return groups
    head = [parameter for layer in get_head_layers(network.backbone) for parameter in layer.parameters()]
    in_head = set(head)
    for group in groups:
        group["params"] = [parameter for parameter in group["params"] if parameter not in in_head]
    return [*groups, {"params": head, "lr": config.lr * config.head_lr_factor}]
