"""Create the validated config of a new, a fine-tuned, a repeated or a resumed run.

`values` is a config as nested dictionaries. `overridden_keys` holds the keys and config groups that the command sets.
"""

import copy
import math
from operator import attrgetter
from pathlib import Path

from pneumo.checkpoints.builtin import check_same_weights, get_stored_name, is_builtin, reject_builtin
from pneumo.checkpoints.run_directory import RunDirectory
from pneumo.config.instantiate import check_trusted
from pneumo.config.keys import (
    JsonDict,
    flatten_config,
    get_nested_value,
    get_policy_keys,
    is_under,
    set_nested_value,
    validate_config,
)
from pneumo.config.schema import DEFAULT_EPOCHS, INIT, PATH, RESUME, CallbacksConfig, Config, TrainerConfig
from pneumo.config.unused_keys import check_all_used
from pneumo.utils.errors import PneumoError

# These keys control how a run is started, and not what it computes.
LAUNCH_KEYS = ("hydra", "launcher")
FINE_TUNING_LR_FACTOR = 0.3
# If the command overrides the `_target_` of one of these, the init model's arguments for it are dropped.
COMPONENT_KEYS = ("task", "loss", "optim", "optim.scheduler", "augment")


def create_run_config(values: JsonDict, overridden_keys: set[str], is_sweep: bool = False) -> Config:
    """Fill in the defaults that depend on other keys, and validate the config.

    Args:
        values: The composed and resolved config.
        overridden_keys: The keys and config groups that the command sets.
        is_sweep: Whether the run is a job of a sweep, in which an unused override is only a warning.
    """
    if "format" in values or "rerun" not in values:
        raise PneumoError("that config does not extend conf/train.yaml. To repeat a stored run, use rerun=RUN")
    if "task" not in values.get("model", {}):
        raise PneumoError("a model's YAML must start with the line '# @package _global_', and set model.task")
    if values["resume"] is not None:
        raise PneumoError("resume=RUN must be set on the command line, not in a config file")
    if values["rerun"] is not None:
        return _create_rerun_config(values, overridden_keys)

    values = copy.deepcopy(values) if values["init"] is None else _merge_init_config(values, overridden_keys)
    if values["model"]["task"] != "classical":
        values["features"] = None
    elif values["data"]["size"] is None:
        values["data"]["size"] = values["features"]["size"]
    if values["data"]["crop"] is None:
        values["data"]["crop"] = _get_default_crop(values)
    if values["folds"] and values["data"]["split_from"]:
        values["data"] |= _read_validation_keys(values["data"]["split_from"], overridden_keys)
    _resolve_max_epochs(values, overridden_keys)
    config = _finalize_config(values)
    if config.features and config.init and not config.recalibrates:
        raise PneumoError("a scikit-learn model cannot be fine-tuned: add trainer.max_epochs=0 to recalibrate it")
    if config.model.task == "reconstruct" and str(config.loss.target).startswith("pneumo."):
        raise PneumoError(f"{config.loss.target} is for logits, and an autoencoder outputs pixels: leave out loss")
    check_all_used(config, overridden_keys, is_sweep)
    return config


def create_resume_config(directory: RunDirectory, overrides: JsonDict) -> Config:
    """Return the config of the run in `directory`, with the values of `overrides` by dotted key."""
    stored = _read_stored_config(directory)
    config = _apply_overrides(stored, overrides, get_policy_keys(RESUME), "resume continues a run in its directory")
    epochs, stored_epochs = config.trainer.max_epochs, stored.trainer.max_epochs
    if epochs < stored_epochs or (epochs > 0 and stored_epochs == 0):
        raise PneumoError(f"resume can only lengthen training, and this run has {stored_epochs} epochs: use init=RUN")
    if epochs == stored_epochs:
        return config
    from pneumo.modules.optimizers import has_fixed_length  # imports torch

    scheduler = config.optim.scheduler
    if has_fixed_length(scheduler):
        raise PneumoError(f"{scheduler.target} was planned for {stored_epochs} epochs: for more, use init=RUN")
    return config.model_copy(update={"default_epochs": None})


def create_autoencoder_config(config: Config) -> Config:
    """Return the config of the autoencoder for `config.features`. It has the same split, and no sweep's seed."""
    assert config.features is not None
    sections = {"data", "optim", "trainer", "callbacks", "logger", "report", "debug"}
    values = config.model_dump(include={"rerun", "default_epochs", "min_epoch_size", *sections})
    for key, value in flatten_config(config.features.training or {}).items():
        if not is_under(key, ("trainer", "default_epochs", "data.size")):
            set_nested_value(values, key, value)
    return _finalize_config(values | {"test": False})


def extend_epochs(config: Config, image_count: int) -> Config:
    """Raise `trainer.max_epochs` until a training set of `image_count` images fills `trainer.min_samples`."""
    epochs, min_samples, batch_size = config.trainer.max_epochs, config.trainer.min_samples, config.data.batch_size
    if not config.trains_network or config.min_epoch_size or epochs == 0 or epochs * image_count >= min_samples:
        return config
    # Counted in steps: an epoch drops its last partial batch, and a set smaller than one batch takes one step.
    extended_epochs = math.ceil(min_samples / batch_size / max(image_count // batch_size, 1))
    if extended_epochs <= epochs:
        return config
    return _replace_epochs(
        config.model_copy(update={"default_epochs": config.default_epochs or epochs}), extended_epochs
    )


def restore_default_epochs(config: Config) -> Config:
    """Undo `extend_epochs`, so that runs of one configuration are equal whatever the size of their training sets."""
    return _replace_epochs(config, config.default_epochs) if config.default_epochs else config


def _replace_epochs(config: Config, epochs: int) -> Config:
    """The default `callbacks.patience` scales with the epoch count, so that it spans the same fraction of training."""
    assert config.default_epochs is not None
    patience, default_patience = config.callbacks.patience, CallbacksConfig().patience
    if patience == default_patience * config.trainer.max_epochs // config.default_epochs:
        patience = default_patience * epochs // config.default_epochs
    trainer = config.trainer.model_copy(update={"max_epochs": epochs})
    callbacks = config.callbacks.model_copy(update={"patience": patience})
    return config.model_copy(update={"trainer": trainer, "callbacks": callbacks})


def _resolve_max_epochs(values: JsonDict, overridden_keys: set[str]) -> None:
    """Set `trainer.max_epochs` in `values`. An explicit epoch count disables the default `trainer.min_samples`."""
    trainer = values["trainer"]
    if trainer["max_epochs"] is None:
        trainer["max_epochs"] = values["default_epochs"] = values.get("default_epochs") or DEFAULT_EPOCHS
        return
    values["default_epochs"] = None
    if "trainer.min_samples" not in overridden_keys and trainer["min_samples"] == TrainerConfig().min_samples:
        trainer["min_samples"] = 0


def _read_validation_keys(split_from: str, overridden_keys: set[str]) -> JsonDict:
    """Return the data keys that reproduce the folds' validation sets of a run. Its split.csv has only the folds."""
    directory = RunDirectory(Path(str(split_from)).expanduser())
    if not directory.config.is_file() or not (stored := directory.read_config()).folds:
        return {}
    names = [name for name in ("val_share", "split_seed") if f"data.{name}" not in overridden_keys]
    return {name: getattr(stored.data, name) for name in names}


def _get_default_crop(values: JsonDict) -> str:
    """Return the default `data.crop`. A trained autoencoder needs the crop that it was trained with."""
    autoencoder_run = get_nested_value(values, "features.run")
    if autoencoder_run and Path(str(autoencoder_run)).expanduser().exists():
        from pneumo.checkpoints.checkpoint import load_checkpoint  # imports torch

        return load_checkpoint(Path(str(autoencoder_run))).metadata.preprocessing.crop
    return "none" if values["model"]["task"] == "segment" else "lungs"


def _merge_init_config(values: JsonDict, overridden_keys: set[str]) -> JsonDict:
    """Return `values` with the init model's values for the `INIT` keys, except for `overridden_keys`."""
    if values["trainer"]["max_epochs"] is not None:  # the init model's min_samples must not raise it
        overridden_keys = overridden_keys | {"trainer.min_samples"}
    if values["debug"]["overfit"]:
        overridden_keys = overridden_keys | {"optim.average_weights", "callbacks.monitor"}
    init_values = _load_init_values(values, overridden_keys)
    inherited = {key: get_nested_value(init_values, key) for key in get_policy_keys(INIT)}

    is_recalibration = values["trainer"]["max_epochs"] == 0
    instantiated = {key: value for key, value in inherited.items() if key not in overridden_keys}
    check_trusted({**({} if is_recalibration else instantiated), "model": init_values["model"]}, _get_trust(values))

    merged = copy.deepcopy(values)
    for key, value in inherited.items():
        set_nested_value(merged, key, copy.deepcopy(value))
    for key in sorted(overridden_keys - {"model", "features"}):
        if is_under(key, inherited):
            set_nested_value(merged, key, get_nested_value(values, key))
    model_keys = ("model", "data.size", "data.crop")
    if is_recalibration and any(
        get_nested_value(merged, key) != get_nested_value(init_values, key) for key in model_keys
    ):
        raise PneumoError("trainer.max_epochs=0 keeps the model as it is: leave out data.size, data.crop and model.*")
    return merged


def _load_init_values(values: JsonDict, overridden_keys: set[str]) -> JsonDict:
    """Load the config of the init model, and adjust it for fine-tuning."""
    from pneumo.checkpoints.checkpoint import load_checkpoint  # imports torch

    metadata = load_checkpoint(Path(str(values["init"]))).metadata
    config, model_name = metadata.config, metadata.config.model.name
    if "experiment" in overridden_keys or ("model" in overridden_keys and values["model"]["name"] != model_name):
        raise PneumoError(f"init continues a {model_name} with its config: leave out model= and experiment=")
    init_values = config.model_dump()
    init_values["data"]["crop"] = metadata.preprocessing.crop
    if config.init is None and not metadata.builtin:  # otherwise the learning rate is low already
        init_values["optim"]["lr"] *= FINE_TUNING_LR_FACTOR
    init_values["default_epochs"] = config.default_epochs or config.trainer.max_epochs
    if config.trainer.max_epochs == 0:  # the init model was only recalibrated
        init_values["default_epochs"] = values.get("default_epochs")
        init_values["trainer"]["min_samples"] = values["trainer"]["min_samples"]
    for key in COMPONENT_KEYS:
        if f"{key}._target_" in overridden_keys:
            section = get_nested_value(init_values, key)
            section["_target_"] = None
            for name in attrgetter(key)(config).arguments:
                del section[name]
    return init_values


def _create_rerun_config(values: JsonDict, overridden_keys: set[str]) -> Config:
    reject_builtin(values["rerun"], "rerun")
    stored = _read_stored_config(RunDirectory(Path(str(values["rerun"])).expanduser()))
    keys = sorted(overridden_keys | {"rerun"})
    overrides = {key: get_nested_value(values, key) for key in keys if not is_under(key, LAUNCH_KEYS)}
    if overrides.get("trainer.max_epochs", stored.trainer.max_epochs) != stored.trainer.max_epochs:
        trainer = stored.trainer.model_copy(update={"min_samples": 0})
        stored = stored.model_copy(update={"trainer": trainer, "default_epochs": None, "min_epoch_size": None})
    return _apply_overrides(stored, overrides, ("rerun", "seed", *get_policy_keys(RESUME)), "rerun repeats a run")


def _read_stored_config(directory: RunDirectory) -> Config:
    if not directory.config.is_file():
        raise PneumoError(f"{directory.path} is not a run directory")
    return directory.read_config()


def _apply_overrides(stored: Config, overrides: JsonDict, allowed_keys: tuple[str, ...], error_prefix: str) -> Config:
    values: JsonDict = stored.model_dump() | {"trust": []}  # only the command can trust a module
    # Any key under a mapping, such as data.labels, is allowed too.
    allowed_mappings = [key for key in allowed_keys if isinstance(get_nested_value(values, key), dict)]
    for key, value in overrides.items():
        if key not in allowed_keys and not is_under(key, allowed_mappings):
            changeable = ", ".join(name for name in allowed_keys if name != "rerun")
            raise PneumoError(f"{error_prefix}, and can change {changeable}, but not {key}")
        set_nested_value(values, key, value)
    config = _finalize_config(values)
    check_trusted(values, config.trust)
    if (config.init is None) != (stored.init is None):
        raise PneumoError(f"{error_prefix}, so init= can only set the new path of its init model")
    if stored.init and config.init != stored.init and is_builtin(stored.init):
        check_same_weights(stored.init, str(config.init))
    return config


def _finalize_config(values: JsonDict) -> Config:
    """Make the paths in `values` absolute, so that the run resumes from any working directory, and validate it."""
    for key in get_policy_keys(PATH):
        value = get_nested_value(values, key)
        if isinstance(value, list):
            set_nested_value(values, key, [_normalize_path(key, path) for path in value])
        elif value is not None:
            set_nested_value(values, key, _normalize_path(key, value))
    for overrides in values["data"].get("sites", {}).values():
        if isinstance(overrides, dict) and overrides.get("images"):
            overrides["images"] = _normalize_path("data.images", overrides["images"])
    return validate_config(Config, values | {"trust": _get_trust(values)})


def _get_trust(values: JsonDict) -> list[str]:
    trust = values.get("trust") or []
    return trust if isinstance(trust, list) else [trust]


def _normalize_path(key: str, value: object) -> str | None:
    if value == "":
        return None
    path = Path(str(value))
    if key == "init":
        return get_stored_name(path)
    reject_builtin(path, key)
    return str(path.expanduser().absolute())
