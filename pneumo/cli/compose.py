"""Compose a config with Hydra, resolve it, and convert Hydra's exceptions to one-line errors."""

import difflib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from pneumo.cli.arguments import get_key, parse_values
from pneumo.config.instantiate import has_parameter, locate
from pneumo.config.key_hints import find_key_hint
from pneumo.config.keys import JsonDict, find_nearest_key, format_unknown_key, is_under
from pneumo.config.schema import Config
from pneumo.training.run_config import create_run_config
from pneumo.utils.errors import PneumoError, format_install_hint
from pneumo.utils.files import CONFIG_DIRECTORY

# With a launcher, `folds=K` becomes a sweep over this key. It is not part of the validated config.
FOLD_JOB_KEY = "fold_job"
# Config sections whose additional keys are constructor arguments.
OPEN_SECTIONS = ("trainer", "model.network", "model.params", "loss", "task", "optim", "augment", "logger")
# The extra that installs each plugin's config.
PLUGIN_EXTRAS = {
    "hydra/sweeper/optuna": "optuna",
    "hydra/launcher/joblib": "joblib",
    "hydra/launcher/submitit_slurm": "slurm",
    "hydra/launcher/submitit_local": "slurm",
}


def compose_config(options: JsonDict, overrides: list[str]) -> DictConfig:
    """Compose the config, including its `hydra` node, from Hydra's command-line `options` and `overrides`."""
    for key, value in parse_values([override for override in overrides if not override.startswith("~")]).items():
        if not isinstance(value, str | list | dict) and (CONFIG_DIRECTORY / key).is_dir():  # Hydra raises a ValueError
            raise PneumoError(f"{key}= takes the name of a preset in conf/{key}/. To select none, write '~{key}'")
    directories = [options.get("config_path", CONFIG_DIRECTORY), options.get("config_dir")]
    search_path = [f"file://{directory}" for directory in directories if directory]
    # The caller may be a Hydra application. Hydra's initializers cannot be nested, and they overwrite its job name.
    caller_hydra = GlobalHydra.instance().hydra
    job_name = hydra.compose(return_hydra_config=True).hydra.job.name if caller_hydra else "train"
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_search_path(search_path, job_name):
            return hydra.compose(options.get("config_name", "train"), overrides, return_hydra_config=True)
    finally:
        if caller_hydra:
            GlobalHydra.instance().initialize(caller_hydra)


def resolve_config(hydra_config: DictConfig, overrides: list[str], is_sweep: bool = False) -> Config:
    """Resolve the interpolations of a composed config, and validate it.

    Args:
        hydra_config: The composed config.
        overrides: The overrides from which it was composed.
        is_sweep: Whether the run is a job of a sweep.
    """
    network = OmegaConf.select(hydra_config, "model.network")
    if OmegaConf.is_dict(network) and OmegaConf.is_missing(network, "name"):
        raise PneumoError("name the network, as in model.network.name=resnet50.a1_in1k")
    values: JsonDict = {}
    for key in hydra_config:
        if key not in ("hydra", FOLD_JOB_KEY):  # some of Hydra's values exist only in a sweep
            value = hydra_config[key]
            if OmegaConf.is_config(value):
                value = OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
            values[str(key)] = value
    if OmegaConf.is_dict(network):
        _describe_repositories(values["model"]["network"])
    return create_run_config(values, set(map(get_key, overrides)) - {FOLD_JOB_KEY}, is_sweep)


def dump_hydra_files(hydra_config: DictConfig) -> dict[str, str]:
    """Return the files that Hydra would write into .hydra/ for `hydra_config`, by name, except config.yaml."""
    overrides = [override for override in hydra_config.hydra.overrides.task if get_key(override) != FOLD_JOB_KEY]
    return {
        "overrides.yaml": OmegaConf.to_yaml(overrides),
        "hydra.yaml": OmegaConf.to_yaml(OmegaConf.masked_copy(hydra_config, "hydra")),
    }


@contextmanager
def convert_hydra_errors(overrides: Sequence[str]) -> Iterator[None]:
    """Re-raise config errors as `PneumoError`.

    Args:
        overrides: The command's overrides, used to report the full key of an unknown one.
    """
    try:
        yield
    except OverrideParseException as error:
        raise PneumoError(f"cannot read the override {error.override}: quote its value, as in \"key='a, b'\"") from None
    except MissingConfigException as error:
        raise PneumoError(_describe_missing_config(error)) from None
    except (HydraException, OmegaConfBaseException) as error:
        if isinstance(error.__cause__, ConfigAttributeError | ConfigKeyError):
            raise PneumoError(_describe_unknown_key(str(error.__cause__.full_key), overrides)) from None
        messages = [str(part) for part in (error, error.__cause__) if part is not None]
        raise PneumoError(" ".join(": ".join(filter(None, messages)).split())) from None


def _describe_repositories(network: JsonDict) -> None:
    """Add the description of each `hf-hub:` or `local-dir:` name to `network`, so that its run opens offline."""
    names = [network.get("name"), *(network["names"] if isinstance(network.get("names"), list) else [])]
    prefixed_names = [name for name in names if isinstance(name, str) and ":" in name]
    if prefixed_names and has_parameter(locate(str(network.get("_target_")), "model.network"), "repositories"):
        from pneumo.models.pretrained import fetch_repository  # imports torch

        network["repositories"] = [fetch_repository(name, bool(network.get("pretrained"))) for name in prefixed_names]


def _describe_missing_config(error: MissingConfigException) -> str:
    path = str(error.missing_cfg_file)
    if path in PLUGIN_EXTRAS:
        return f"the Hydra plugin for {path} is not installed: {format_install_hint(PLUGIN_EXTRAS[path])}"
    group, _, name = path.rpartition("/")
    presets = [option for option in error.options or () if not option.startswith("_")]  # _base is only included
    if not presets:
        return f"cannot find the config file {path} in conf/ or --config-dir"
    hint = ". For your own data, use data.root=DIR" if group == "data" else ""
    return f"there is no preset {group}={name}; choose one of {', '.join(presets)}{hint}"


def _describe_unknown_key(missing_prefix: str, overrides: Sequence[str]) -> str:
    """Name the full key. OmegaConf reports only `missing_prefix`, which ends at the first unknown component."""
    key = next((key for key in map(get_key, overrides) if is_under(key, [missing_prefix])), missing_prefix)
    is_typo = difflib.get_close_matches(key, [find_nearest_key(key)], cutoff=0.9)
    if is_typo or not is_under(key, OPEN_SECTIONS) or find_key_hint(key):
        return format_unknown_key(key)
    if is_under(key, ["trainer"]):
        is_argument = has_parameter(locate("lightning.Trainer", "trainer"), key.removeprefix("trainer."))
        return f"to pass {key} to Lightning's Trainer, write +{key}" if is_argument else format_unknown_key(key)
    return f"{format_unknown_key(key)}. To pass it as an argument, write +{key}"
