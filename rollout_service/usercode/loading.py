"""Finds the function that a config names, and checks that it can be called as configured."""

import difflib
import functools
import importlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, get_args, get_type_hints

from pydantic import PydanticSchemaGenerationError, TypeAdapter, ValidationError

from rollout_service.config.functions import FunctionConfig
from rollout_service.config.variables import IMPORT_PATH_VARIABLE
from rollout_service.errors import ConfigError, describe

Function = Callable[..., Any]


def import_path() -> list[str]:
    """Returns the folders in which users' modules are looked for, after a process's own `sys.path`."""
    return [os.getcwd(), *sys.path, *os.environ.get(IMPORT_PATH_VARIABLE, "").split(os.pathsep)]


def resolve(entry: FunctionConfig, built_in: Mapping[str, Function]) -> Function:
    """Imports the function or class that a config entry names. Call it only in a process that can be killed."""
    if entry.built_in:
        return _find_built_in(entry, built_in)
    found = find(entry.function)
    if not callable(found):
        where, _, name = entry.function.rpartition(":")
        raise ConfigError(f"{where} has no function called {name!r}.")
    return found


def find(path: str) -> object:
    """Imports the object named `file.py:name` or `module:name`. Returns None if the module has no such name."""
    where, _, name = path.rpartition(":")
    if not where:
        raise ConfigError(f"write {path!r} as file.py:name or module:name.")
    try:
        found: object = _import_file(Path(where)) if where.endswith(".py") else importlib.import_module(where)
    except BaseException as error:  # a script may call sys.exit
        raise ConfigError(f"cannot import {where}: {describe(error)}") from None
    for part in name.split("."):
        found = getattr(found, part, None)
    return found


def is_async(function: object) -> bool:
    """Whether a callable is an async function, or an object whose `__call__` is one."""
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def is_required(function: Function, name: str) -> bool:
    """Whether the function declares this parameter, with no default."""
    parameter = inspect.signature(function).parameters.get(name)
    return parameter is not None and parameter.default is parameter.empty


def wanted_of(function: Function, offered: Iterable[str], entry: FunctionConfig | None = None) -> list[str]:
    """Returns the offered keywords that the function accepts, less those that its entry's `args` give."""
    declared = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared.values())
    configured = entry.args if entry else {}
    return [name for name in offered if (takes_all or name in declared) and name not in configured]


def declared_of(function: Function, offered: Iterable[str], entry: FunctionConfig | None = None) -> list[str]:
    """Returns the offered keywords that the function names as parameters, less those that its entry's `args` give.

    Unlike in `wanted_of`, `**kwargs` asks for none of them.
    """
    return [name for name in wanted_of(function, offered, entry) if name in inspect.signature(function).parameters]


def check_call(function: Function, entry: FunctionConfig, *args: object, **offered: object) -> None:
    """Raises `ConfigError` unless the function takes these arguments together with its entry's `args`."""
    try:
        inspect.signature(function).bind(*args, **offered, **entry.args)
    except TypeError as error:
        raise ConfigError(f"{entry.label}{inspect.signature(function)} cannot be called: {error}.") from None


def check_args(built_in: Function, entry: FunctionConfig) -> None:
    """Raises `ConfigError` unless the entry's `args` fit a built-in's annotations, which are their schema."""
    annotations = get_type_hints(built_in, include_extras=True)
    for name, value in entry.args.items():
        if name in annotations:
            _check_argument(name, value, annotations[name])


def _find_built_in(entry: FunctionConfig, built_in: Mapping[str, Function]) -> Function:
    if entry.function not in built_in:
        close = difflib.get_close_matches(entry.function, built_in, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"The built-ins are {', '.join(built_in)}."
        raise ConfigError(f"{entry.function!r} is not built in. {hint} For your own, write file.py:name.")
    check_args(built_in[entry.function], entry)
    return built_in[entry.function]


def _check_argument(name: str, value: Any, annotation: Any) -> None:
    try:
        TypeAdapter(annotation).validate_python(value, strict=True)
        if re.Pattern[str] in get_args(annotation):
            re.compile(value)
    except PydanticSchemaGenerationError:
        pass  # no setting has such a type: the parameter is for what the service passes
    except ValidationError as error:
        raise ConfigError(f"args.{name}: {error.errors()[-1]['msg']}, but it is {value!r}.") from None
    except re.error as error:
        raise ConfigError(f"args.{name}: {error}, but it is {value!r}.") from None


@functools.cache
def _import_file(path: Path) -> ModuleType:
    name = path.stem
    if name in sys.modules:  # a file called math.py must not replace that module
        name = f"{name}_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    assert spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    sys.path.append(str(path.parent))  # for the files beside it
    spec.loader.exec_module(module)
    return module
