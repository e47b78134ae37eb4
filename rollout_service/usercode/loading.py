"""Finds the function that a config names, and checks that it can be called as configured."""

import difflib
import functools
import importlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, get_type_hints

from pydantic import TypeAdapter, ValidationError

from rollout_service.config.schema import FunctionConfig
from rollout_service.errors import ConfigError, describe

Function = Callable[..., Any]
IMPORT_PATH_VARIABLE = "_ROLLOUT_SERVICE_IMPORT_PATH"  # the sys.path of a program that calls `launch`


def resolve(entry: FunctionConfig, built_in: Mapping[str, Function]) -> Function:
    """Imports users' code, so it belongs in a sandbox."""
    if entry.built_in:
        if entry.function not in built_in:
            close = difflib.get_close_matches(entry.function, built_in, 1)
            hint = f"Did you mean {close[0]}?" if close else f"The built-ins are {', '.join(built_in)}."
            raise ConfigError(f"{entry.function!r} is not built in. {hint} For your own, write file.py:name.")
        _check_types(built_in[entry.function], entry)
        return built_in[entry.function]
    where, _, name = entry.function.rpartition(":")
    try:
        module = _import_file(Path(where)) if where.endswith(".py") else importlib.import_module(where)
    except BaseException as error:
        raise ConfigError(f"cannot import {where}: {describe(error)}") from None
    function = functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module)
    if not callable(function):
        raise ConfigError(f"{where} has no function called {name!r}.")
    return function  # type: ignore[no-any-return]


def is_async(function: Function) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def wanted_of(function: Function, offered: Iterable[str], entry: FunctionConfig | None = None) -> list[str]:
    """Those of the offered keywords that the function takes, and that its entry's `args` do not give."""
    declared = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared.values())
    return [name for name in offered if (takes_all or name in declared) and not (entry and name in entry.args)]


def check_call(function: Function, entry: FunctionConfig, *args: object, **offered: object) -> None:
    try:
        inspect.signature(function).bind(*args, **offered, **entry.args)
    except TypeError as error:
        raise ConfigError(f"{entry.label}{inspect.signature(function)} cannot be called: {error}.") from None


def _check_types(function: Function, entry: FunctionConfig) -> None:
    hints = get_type_hints(function, include_extras=True)
    for name in entry.args.keys() & hints.keys() - {"group", "response_ids", "image"}:
        try:
            TypeAdapter(hints[name]).validate_python(entry.args[name], strict=True)
            if name == "pattern":
                re.compile(entry.args[name])
        except (ValidationError, re.error) as error:
            cause = error.errors()[-1]["msg"] if isinstance(error, ValidationError) else error
            raise ConfigError(f"args.{name}: {cause}, but it is {entry.args[name]!r}.") from None


@functools.cache
def _import_file(path: Path) -> Any:
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    assert spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # for the files beside it
    spec.loader.exec_module(module)
    return module
