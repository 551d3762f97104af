"""Parse the arguments of a training command, and quote them for Hydra's override grammar."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString

from pneumo.checkpoints.run_directory import RunDirectory
from pneumo.config.keys import JsonDict, get_policy_keys, is_under
from pneumo.config.label_overrides import encode_label_override
from pneumo.config.schema import PATH
from pneumo.utils.errors import PneumoError

# These mappings take any key, so their overrides need no `+`.
OPEN_MAPPING_KEYS = ("data.labels", "data.sites")
DIRECTORY_KEYS = ("hydra.run.dir", "hydra.sweep.dir", "resume")
# Hydra's options with their aliases. Hydra validates the values.
FLAG_OPTIONS = (
    "--multirun -m",
    "--run -r",
    "--help -h",
    "--hydra-help",
    "--version",
    "--resolve",
    "--shell-completion -sc",
)
VALUE_OPTIONS = (
    "--config-dir -cd",
    "--config-name -cn",
    "--config-path -cp",
    "--cfg -c",
    "--package -p",
    "--experimental-rerun",
)
CONFIG_OPTIONS = {"config_dir", "config_name", "config_path"}


@dataclass(frozen=True)
class Arguments:
    overrides: list[str]  # KEY=VALUE
    options: JsonDict  # Hydra's options that were passed, such as {"config_dir": "my_conf"}

    @property
    def flags(self) -> list[str]:
        """The options as command-line arguments."""
        flags = {"--" + name.replace("_", "-"): value for name, value in self.options.items()}
        return [flag if value is True else f"{flag}={value}" for flag, value in flags.items()]

    @property
    def starts_jobs(self) -> bool:
        """Whether Hydra runs jobs. Options such as --help and --cfg only print."""
        return self.options.keys() <= {"multirun", "run", *CONFIG_OPTIONS}

    @property
    def is_resume(self) -> bool:
        return any(override.startswith("resume=") and override != "resume=null" for override in self.overrides)


def parse_arguments(argv: Sequence[str]) -> Arguments:
    """Split `argv` into overrides and Hydra's options, which may be in any order."""
    parser = argparse.ArgumentParser(add_help=False, exit_on_error=False)
    for names in FLAG_OPTIONS:
        parser.add_argument(*names.split(), action="store_true")
    for names in VALUE_OPTIONS:
        parser.add_argument(*names.split())
    parser.add_argument("--info", "-i", nargs="?", const="all")
    try:
        parsed, overrides = parser.parse_known_args([_escape_override(argument) for argument in argv])
    except argparse.ArgumentError as error:
        raise PneumoError(str(error)) from None
    unknown = [argument for argument in overrides if argument.startswith("-")]
    if unknown:
        raise PneumoError(
            f"there is no option {unknown[0]}: an override is written KEY=VALUE, as in trainer.max_epochs=2"
        )
    options = {name: value for name, value in vars(parsed).items() if value}
    for name in options.keys() & {"config_dir", "config_path"}:
        directory = Path(options[name]).absolute()
        if not directory.is_dir():
            raise PneumoError(f"--{name.replace('_', '-')}: there is no directory {directory}")
        options[name] = str(directory)
    if "experimental_rerun" in options:
        raise PneumoError("to repeat a run, use rerun=RUN")
    if run_directory := _find_run_directory(options):
        other_options = {name: value for name, value in options.items() if name not in CONFIG_OPTIONS}
        return Arguments([f"rerun={quote_value(str(run_directory))}", *overrides], other_options)
    return Arguments(overrides, options)


def get_key(override: str) -> str:
    """Return the key of `override`, without its `+` or `~` prefix."""
    return override.lstrip("+~").partition("=")[0]


def parse_values(overrides: Sequence[str]) -> JsonDict:
    """Return the typed values of `overrides`, by key."""
    return {
        override.key_or_group: override.value()
        for override in OverridesParser.create().parse_overrides(list(overrides))
    }


def is_sweep_override(override: str) -> bool:
    """Return whether `override` has several values, as `seed=0,1` does."""
    return OverridesParser.create().parse_overrides([override])[0].is_sweep_override()


def find_swept_keys(overrides: Sequence[str], search_keys: Sequence[str]) -> set[str]:
    """Return the keys that `overrides` sweep over, and the sweeper's `search_keys` that they do not fix."""
    keys = set(search_keys)
    for override in overrides:
        if is_sweep_override(override):
            keys.add(get_key(override))
        else:
            keys.discard(get_key(override))
    return keys


def _escape_override(argument: str) -> str:
    """Quote paths. Hydra's grammar rejects accents and brackets in a bare value, and reads a comma as a sweep."""
    key, _, value = argument.partition("=")
    if is_under(key.lstrip("+"), OPEN_MAPPING_KEYS):
        return "++" + encode_label_override(argument.lstrip("+"))
    takes_path = key in DIRECTORY_KEYS or key in get_policy_keys(PATH)
    if not takes_path or value in ("", "null") or value.startswith(("'", '"')):
        return argument
    has_multiple_values = "," in value or value.startswith("[")
    if key in DIRECTORY_KEYS or not has_multiple_values or os.path.exists(value):  # noqa: PTH110 (takes any text)
        return f"{key}={quote_value(value)}"
    items = value[1:-1]
    if value.startswith("[") and value.endswith("]") and not any(character in items for character in "[]'\""):
        paths = ",".join(quote_value(path.strip()) for path in items.split(","))
        return f"{key}=[{paths}]"
    return argument


def quote_value(text: str) -> str:
    """Quote `text` as the value of a Hydra override."""
    return QuotedString(text, Quote.single).with_quotes()


def _find_run_directory(options: JsonDict) -> Path | None:
    """Return the run whose .hydra/config.yaml `options` name, which is Hydra's usual way to repeat a run."""
    for option in ("config_path", "config_dir"):
        if option in options and "config_name" in options:
            file = (Path(options[option]) / options["config_name"]).with_suffix(".yaml").resolve()
            if file == RunDirectory(file.parent.parent).config:
                return file.parent.parent
    return None
