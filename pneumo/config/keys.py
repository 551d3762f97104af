"""Validate, look up and format config values by dotted key."""

import difflib
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from pneumo.config.key_hints import find_key_hint
from pneumo.config.schema import PATH, ComponentConfig, Config, ConfigSection, Policy, Role
from pneumo.utils.errors import PneumoError

JsonDict = dict[str, Any]


def validate_config[Section: ConfigSection](schema: type[Section], values: JsonDict, prefix: str = "") -> Section:
    """Validate `values` against `schema`. The error names the first invalid or unknown key, after `prefix`."""
    try:
        config = schema.model_validate(values)
    except ValidationError as error:
        raise PneumoError(format_validation_error(error, values, prefix)) from None
    if unknown_key := next(_iter_unknown_keys(config, prefix), None):
        raise PneumoError(format_unknown_key(unknown_key))
    return config


def format_validation_error(error: ValidationError, values: JsonDict, prefix: str = "") -> str:
    """Describe the first invalid key of `values` in pydantic's `error`. `prefix` precedes the key."""
    errors = error.errors()
    # Pydantic's location continues past the key, to name each branch of a union.
    names, value = [], values
    for name in errors[0]["loc"]:
        if not isinstance(value, dict) or name not in value:
            break
        names.append(str(name))
        value = value[name]
    key, error_type = prefix + ".".join(names), errors[0]["type"]
    if error_type == "extra_forbidden" or errors[0]["loc"][-1] == "[key]":
        return format_unknown_key(next(iter(flatten_config({key: value}))))
    if error_type.startswith("missing"):
        return f"{prefix}{'.'.join(map(str, errors[0]['loc']))} must be set"
    key_errors = [details for details in errors if list(map(str, details["loc"][: len(names)])) == names]
    requirements = [details["msg"].partition(" should ")[2] for details in key_errors]  # "Input should be …"
    return f"{key} must {' or '.join(dict.fromkeys(requirements))}, not {value}"


def format_unknown_key(key: str, known: Iterable[str] | None = None) -> str:
    """Return the error message for an unknown `key`, with its hint, or else the nearest of the `known` keys."""
    hint = find_key_hint(key) or f"the nearest is {find_nearest_key(key, known)}"
    return f"there is no config key {key}; {hint}"


def find_nearest_key(key: str, known: Iterable[str] | None = None) -> str:
    """Return the key in `known` that is most similar to `key`. By default, all keys of the schema are known."""
    names = list(known or [*_collect_annotations(), *(f"data.columns.{role}" for role in get_args(Role))])
    suffix_matches = [name for name in names if key.endswith(f".{name}") or name.endswith(f".{key}")]
    if suffix_matches:
        return max(suffix_matches, key=len)
    return difflib.get_close_matches(key, names, n=1, cutoff=0)[0]


@cache
def get_policy_keys(policy: Policy) -> tuple[str, ...]:
    """Return the keys that the schema annotates with `policy`."""
    return tuple(key for key, annotations in _collect_annotations().items() if policy in annotations)


def is_under(key: str, sections: Iterable[str]) -> bool:
    """Return whether `key` is one of `sections`, or is nested in one."""
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def flatten_config(values: JsonDict, prefix: str = "") -> JsonDict:
    """Return the leaves of the nested `values` by dotted key, after `prefix`."""
    flat: JsonDict = {}
    for key, value in values.items():
        if isinstance(value, dict) and value:
            flat |= flatten_config(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def get_set_values(config: Config) -> JsonDict:
    """Return the values of `config` by dotted key, except null and empty ones."""
    return {key: value for key, value in flatten_config(config.model_dump()).items() if value not in (None, {}, [])}


def get_nested_value(values: Any, key: str) -> Any:
    """Return the value at the dotted `key` of `values`, or None if it is missing."""
    for name in key.split("."):
        values = values.get(name) if isinstance(values, dict) else None
    return values


def set_nested_value(values: JsonDict, key: str, value: Any) -> None:
    """Set the dotted `key` of `values` to `value`, and create missing sections."""
    *sections, last = key.split(".")
    for name in sections:
        values = values.setdefault(name, {})
    values[last] = value


def format_value(key: str, value: Any) -> str:
    """Format the `value` of `key` for a report. Reports may be shared, so paths keep their last two components."""
    if key in get_policy_keys(PATH) and value is not None:
        return ", ".join("/".join(Path(path).parts[-2:]) for path in (value if isinstance(value, list) else [value]))
    return f"{value:.4g}" if isinstance(value, float) else str(value)


@cache
def _collect_annotations(schema: type[BaseModel] = Config, prefix: str = "") -> dict[str, list[Any]]:
    annotations = {}
    for name, field in schema.model_fields.items():
        key = prefix + (field.alias or name)
        annotations[key] = field.metadata
        for inner in (field.annotation, *get_args(field.annotation)[:1]):
            if isinstance(inner, type) and issubclass(inner, ConfigSection):
                annotations |= _collect_annotations(inner, f"{key}.")
    return annotations


def _iter_unknown_keys(value: Any, prefix: str) -> Iterator[str]:
    if isinstance(value, ComponentConfig):
        yield from flatten_config({key: value.arguments[key] for key in value.find_unknown_keys()}, prefix)
    if isinstance(value, ConfigSection):
        value = {name: getattr(value, name) for name in type(value).model_fields}
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _iter_unknown_keys(inner, f"{prefix}{name}.")
