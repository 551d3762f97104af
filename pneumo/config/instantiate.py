"""Instantiate the `_target_`s of a config, and check that a stored config names only trusted ones."""

import importlib
import inspect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from pydantic import ValidationError

from pneumo.config.keys import JsonDict, flatten_config, format_unknown_key, format_validation_error, is_under
from pneumo.utils.errors import CustomCodeError, PneumoError

# A stored config may name classes from these modules without `trust`.
TRUSTED_MODULES = ("pneumo.models", "pneumo.modules", "pneumo.training.loggers", "pneumo.training.trackers")
# When a constructor from these packages raises, the config is invalid, so one line replaces the traceback.
LIBRARY_PACKAGES = ("pneumo", "torch", "torchvision", "lightning", "timm")


def locate(target: str, key: str) -> Any:
    """Import the object at the dotted path `target`. `key` is the config key for error messages."""
    if not all(name.isidentifier() for name in target.split(".")):
        raise PneumoError(f"{key}: cannot import {target}, which is not a dotted path such as mine.Network")
    # pkgutil.resolve_name would suppress an ImportError that a submodule raises.
    path, *names = target.split(".")
    try:
        located = importlib.import_module(path)
        for name in names:
            path += f".{name}"
            located = getattr(located, name) if hasattr(located, name) else importlib.import_module(path)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and is_under(target, [str(error.name)]):
            raise PneumoError(
                f"{key}: cannot import {target}: {error.name} was not found; is it on PYTHONPATH?"
            ) from None
        raise CustomCodeError(f"{key}: importing {path} raised {type(error).__name__}: {error}") from error
    return located


def has_parameter(factory: Any, name: str) -> bool:
    """Return whether the signature of `factory` has the parameter `name`."""
    return name in inspect.signature(factory).parameters


def call_factory(factory: Any, key: str, arguments: JsonDict, /, *args: Any, **optional: Any) -> Any:
    """Call `factory`, after validating `arguments` against its signature.

    Args:
        factory: A class or a function.
        key: The config key of `arguments`, for error messages.
        arguments: Keyword arguments from the config.
        args: Positional arguments.
        optional: Keyword arguments that are passed only if `factory` declares them and `arguments` lacks them.
    """
    if not callable(factory):
        raise PneumoError(f"{key}._target_ must name a class or a function, got a {type(factory).__name__}")
    signature = inspect.signature(factory)
    parameters = signature.parameters
    if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values()):
        unknown = sorted(arguments.keys() - parameters.keys())
        if unknown:
            known = [f"{key}.{name}" for name in [*parameters, "_target_"]]
            raise PneumoError(format_unknown_key(f"{key}.{unknown[0]}", known))
    keywords = {name: value for name, value in optional.items() if name in parameters} | arguments
    try:
        signature.bind(*args, **keywords)
    except TypeError as error:
        raise PneumoError(f"{key} does not fit {_get_name(factory)}: {error}") from None
    with _convert_errors([factory], key, arguments):
        return factory(*args, **keywords)


def instantiate_component(
    spec: JsonDict, key: str, expected: type | tuple[type, ...], /, *args: Any, **optional: Any
) -> Any:
    """Instantiate a component. Hydra instantiates its nested targets.

    Args:
        spec: The `_target_` and its keyword arguments.
        key: The config key of `spec`, for error messages.
        expected: The type, or types, that the result must have.
        args: Positional arguments.
        optional: Keyword arguments that are passed only if the target declares them and `spec` lacks them.
    """
    arguments = {
        name: _instantiate_nested(value, f"{key}.{name}") for name, value in spec.items() if name != "_target_"
    }
    instance = call_factory(locate(spec["_target_"], key), key, arguments, *args, **optional)
    if not isinstance(instance, expected):
        names = " or ".join(map(_get_name, expected if isinstance(expected, tuple) else [expected]))
        raise PneumoError(f"{key}: {spec['_target_']} must return a {names}, got a {type(instance).__name__}")
    return instance


def iter_targets(values: JsonDict) -> Iterator[tuple[str, str]]:
    """Yield (component key, target) for each `_target_` that is set in `values`, at any depth."""
    for key, value in flatten_config(values).items():
        if isinstance(value, list):
            yield from iter_targets({f"{key}.{index}": item for index, item in enumerate(value)})
        elif key.endswith("_target_") and value:
            yield key.removesuffix("._target_"), str(value)


def check_trusted(stored: JsonDict, trust: Iterable[str]) -> None:
    """Reject the `stored` config if it names a `_target_` outside pneumo and outside the modules in `trust`."""
    for _, target in iter_targets(stored):
        if not is_under(target, trust) and not _is_builtin_class(target):
            module = target.rpartition(".")[0] or target
            raise PneumoError(
                f"this run would import {module}, which is not part of pneumo. If you trust that code, allow it: "
                f"--trust {module}, or 'trust=[{module}]' in training, or trust=['{module}'] in pneumo.load"
            )


def _instantiate_nested(value: Any, key: str) -> Any:
    targets = dict(iter_targets({key: value}))
    if not targets:
        return value
    if "${" in repr(value):  # a composed config is resolved already, so this is from a file
        raise PneumoError("a stored config value contains ${…}, which pneumo does not resolve")
    from hydra.utils import instantiate

    factories = [locate(target, target_key) for target_key, target in targets.items()]
    # Stored targets have passed `check_trusted`. Hydra also checks the class of each callable result.
    packages = {target.partition(".")[0] for target in targets.values()}.union(LIBRARY_PACKAGES)
    whitelist = [*targets.values(), *(f"{package}.*" for package in packages)]
    with _convert_errors(factories, key, value):
        return instantiate(value, _convert_="all", _execution_whitelist_=whitelist)


@contextmanager
def _convert_errors(factories: list[Any], key: str, arguments: JsonDict) -> Iterator[None]:
    """Raise `CustomCodeError` if one of `factories` is custom code, and otherwise report invalid `arguments`."""
    names = ", ".join(map(_get_name, factories))
    try:
        yield
    except PneumoError:
        raise
    except Exception as error:
        if not all(is_under(str(getattr(factory, "__module__", "")), LIBRARY_PACKAGES) for factory in factories):
            raise CustomCodeError(f"{key}: {names} raised {type(error).__name__}: {error}") from error
        if isinstance(error, ValidationError):
            raise PneumoError(format_validation_error(error, arguments, f"{key}.")) from None
        if isinstance(error, ImportError):  # such as a Lightning logger without its library
            raise PneumoError(f"{key}: {names} cannot start: {' '.join(str(error).split())}") from None
        if isinstance(error, TypeError | ValueError | AssertionError):
            raise PneumoError(f"{key} does not fit {names}: {' '.join(str(error).split())}") from error
        raise


def _get_name(factory: Any) -> str:
    return str(getattr(factory, "__name__", factory))


def _is_builtin_class(target: str) -> bool:
    module, _, name = target.rpartition(".")
    if not is_under(module, TRUSTED_MODULES):
        return False
    try:
        member = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        return False
    return isinstance(member, type) and member.__module__ == module  # excludes names that the module imports
