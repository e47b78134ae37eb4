"""Loads a file and its overrides as a `Config`, or raises one error that says what to change."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from rollout_service.config.advice import advice_for, dotted, keys_at, section_at
from rollout_service.config.parsing import parse
from rollout_service.config.paths import with_absolute_paths
from rollout_service.config.schema import Config, HttpConfig
from rollout_service.config.values import ShortSection
from rollout_service.errors import ConfigError, shorten

MAX_CONFIG_BYTES = 2**20
MAX_ERRORS_SHOWN = 10
_SHIPPED = Path(__file__).parent


def load_config(source: str | os.PathLike[str] | Mapping[str, Any], overrides: Sequence[str] = ()) -> Config:
    """Loads a config from a YAML or JSON file, the name of a shipped one such as `demo`, or a dict of settings."""
    if isinstance(source, Mapping):
        settings = dict(source)
        folder = Path.cwd()
    else:
        path = _locate(Path(source))
        settings = _read(path)
        folder = path.parent
    for override in overrides:
        _override(settings, override)
    try:
        config = Config.model_validate({key: value for key, value in settings.items() if value is not None})
    except ValidationError as error:
        raise ConfigError(_explain(error.errors())) from None
    return with_absolute_paths(config, folder)


def load_http_config(overrides: Sequence[str]) -> HttpConfig:
    """Loads only the `http` section, for a command with no other settings. The default port is a free one."""
    settings: dict[str, Any] = {"http": {"port": 0}}
    for override in overrides:
        if not override.startswith(("http.host=", "http.port=")):
            raise ConfigError(f"Only http.host and http.port can be set here, not {override!r}.")
        _override(settings, override)
    try:
        return HttpConfig.model_validate(settings["http"])
    except ValidationError as error:
        raise ConfigError(_explain([each | {"loc": ("http", *each["loc"])} for each in error.errors()])) from None


def _locate(path: Path) -> Path:
    shipped = _SHIPPED / f"{path.name}.yaml"
    is_bare_name = str(path) == path.name
    return shipped if is_bare_name and not path.is_file() and shipped.is_file() else path


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
        if len(data) > MAX_CONFIG_BYTES:
            raise ConfigError(f"{path}: a config may have at most 1 MiB. Is this a data file?")
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ConfigError(f"Cannot read the config {path}: {error.strerror}.") from None
    except UnicodeError:
        raise ConfigError(f"{path}: not Unicode text. Save it as UTF-8.") from None
    settings = parse(text, str(path))
    if not isinstance(settings, dict):
        raise ConfigError(f"{path}: expected settings such as `model: ...`, at least model, prompts and rewards.")
    return settings


def _override(settings: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals or not key[:1].isalpha():
        raise ConfigError(f"{override!r} is not an override. Write key=value, as in batch.groups=4.")
    value = parse(text, f"The override of {key}")
    if "#" in text and text.lstrip()[:1] not in "\"'[{" and not isinstance(value, dict | list):
        value = text  # a shell has no YAML comments, but a prompt may well say ####
    settings.update(_replaced(settings, _path_of(key), value, key))


def _path_of(key: str) -> tuple[str, ...]:
    return tuple(key.replace("[", ".").replace("]", "").split("."))


def _replaced(node: Any, path: tuple[str, ...], value: object, key: str) -> Any:
    """Returns a copy of `node` with the value at `path`. The position just past a list's end adds an entry."""
    if not path:
        return value
    head = path[0]
    rest = path[1:]
    if isinstance(node, list):
        if not head.isdecimal() or int(head) > len(node):
            raise ConfigError(f"{key}: {head!r} is not a position in a list of {len(node)}. Count from 0.")
        index = int(head)
        return [*node[:index], _replaced((*node, None)[index], rest, value, key), *node[index + 1 :]]
    if head == "0":
        return _replaced([] if node is None else [node], path, value, key)
    section = section_at(_path_of(key)[: -len(path)])
    if isinstance(node, str) and section and issubclass(section, ShortSection):
        node = {section.main_key: node}
    if not isinstance(node, dict | None):
        raise ConfigError(f"{key}: there is nothing called {head!r} inside a plain value.")
    return {**(node or {}), head: _replaced((node or {}).get(head), rest, value, key)}


def _explain(errors: list[ErrorDetails]) -> str:
    # A misspelt key also makes the right one go missing; the typo is the one to report.
    typos = [error for error in errors if error["type"] == "extra_forbidden"]
    # A misspelt kind makes that kind's own keys unknown, in turn.
    typos = [error for error in errors if dotted(error["loc"]) == "engine.kind"] or typos
    return "\n".join(_explain_one(error) for error in (typos or errors)[:MAX_ERRORS_SHOWN])


def _explain_one(error: ErrorDetails) -> str:
    path = dotted(error["loc"])
    if error["type"] == "extra_forbidden":
        return f"{path}: unknown key. {advice_for(error['loc'])}"
    if error["type"] == "missing":
        return f"{path}: this setting is required."
    if error["type"] == "value_error":  # our own words; the value is left out, since it may hold a key
        return f"{path}: {error['ctx']['error']}.".removeprefix(": ")
    if error["type"] == "model_type":
        return f"{path}: expected a section with keys such as {', '.join(keys_at(error['loc'])[:3])}."
    return f"{path}: {error['msg']}, but it is {shorten(repr(error['input']), 80)}."
