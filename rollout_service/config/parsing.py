"""YAML that means what it says: no key silently replaces another, and `007`, `1:30` or `no` stay text."""

import contextlib
import json
import re
from collections import Counter
from typing import Any

import yaml

from rollout_service.errors import ConfigError

MAX_VALUES = 100_000

# The core schema of YAML 1.2, less its octal, hex and infinite numbers. PyYAML's own is that of 1.1.
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: dict[Any, Any] = {}

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} appears twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


for _kind, _pattern in _SCALARS.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_kind}", re.compile(f"^(?:{_pattern})$"), None)


def parse(text: str, where: str) -> object:
    """Parses YAML or JSON. `where` names the text in a `ConfigError`."""
    try:
        if text.lstrip().startswith(("{", "[", '"')):  # YAML misreads JSON's tabs and surrogate pairs
            with contextlib.suppress(json.JSONDecodeError):
                return _checked(json.loads(text, object_pairs_hook=_without_repeats), where)
        documents = [document for document in yaml.load_all(text, _Loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        line = f", line {mark.line + 1}" if mark and "\n" in text else ""
        hint = " Indent with spaces, not tabs." if "\\t" in str(error.problem) else ""
        raise ConfigError(f"{where}{line}: not valid YAML: {error.problem}.{hint}") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:
        raise ConfigError(f"{where}: not valid YAML: {error}") from None
    except RecursionError:
        raise ConfigError(f"{where}: nested too deeply to be a config.") from None
    if len(documents) > 1:
        raise ConfigError(f"{where}: holds {len(documents)} YAML documents, where one is expected.")
    return _checked(documents[0] if documents else None, where)


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if twice := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"the key {twice[0]!r} appears twice")
    return dict(pairs)


def _checked(value: object, where: str) -> object:
    """Refuses broken Unicode, and a value that YAML's aliases have made enormous or endless."""
    pending = [value]
    for _ in range(MAX_VALUES):
        if not pending:
            return value
        item = pending.pop()
        if isinstance(item, str) and re.search("[\0\ud800-\udfff]", item):
            raise ConfigError(f"{where}: {item[:40]!r} holds a NUL, or half of a Unicode surrogate pair.")
        if isinstance(item, dict):
            pending += item.values()
        elif isinstance(item, list):
            pending += item
        if len(pending) > MAX_VALUES:
            break
    raise ConfigError(f"{where}: holds more than {MAX_VALUES:,} values once its aliases are expanded.")
