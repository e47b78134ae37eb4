"""Turns the arguments of `steer` and `add_rows` into what is sent."""

import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from rollout_service.errors import InvalidRequest, describe, shorten
from rollout_service.protocol import LARGE_INTEGER, MAX_ROWS_BYTES, MAX_WEIGHT, TOO_MANY_ROWS

_LIST_HEADER_BYTES = 5  # at most, in MessagePack
RowSource = str | os.PathLike[str] | Iterable[Mapping[str, Any]]


def checked_weights(weights: Mapping[str, float]) -> dict[str, float]:
    """Takes NumPy's and torch's numbers too."""
    if not isinstance(weights, Mapping):
        raise InvalidRequest(f"weights must be a dict by the sets' names, not {_shown(weights)}.")
    checked = {}
    for name, given in weights.items():
        weight = _plain(given)
        if isinstance(weight, bool) or not isinstance(weight, int | float) or not 0 <= weight <= MAX_WEIGHT:
            raise InvalidRequest(f"The weight of {name} must be from 0 to {MAX_WEIGHT:g}, not {_shown(given)}.")
        checked[str(name)] = float(weight)
    return checked


def checked_limits(max_new_tokens: int | Mapping[str, int]) -> int | dict[str, int]:
    """One for all sets, or some by name."""
    if isinstance(max_new_tokens, Mapping):
        return {str(name): _checked_limit(tokens) for name, tokens in max_new_tokens.items()}
    return _checked_limit(max_new_tokens)


def upload_of(rows: RowSource) -> tuple[bytes, str | None]:
    """Its content, and the file's path if the rows are in one."""
    if not isinstance(rows, str | os.PathLike):
        return _encoded(rows), None
    path = Path(rows).expanduser().absolute()
    try:
        with path.open("rb") as file:
            content = file.read(MAX_ROWS_BYTES + 1)
    except OSError as error:
        raise InvalidRequest(f"Cannot read the rows in {path}: {error.strerror}.") from None
    if not content:
        raise InvalidRequest(f"{path} is empty.")
    if len(content) > MAX_ROWS_BYTES:
        raise InvalidRequest(f"{path}: {TOO_MANY_ROWS}")
    return content, str(path)


def _checked_limit(given: int) -> int:
    tokens = _plain(given)
    if isinstance(tokens, bool) or not isinstance(tokens, int) or not 0 < tokens < 2**31:
        raise InvalidRequest(f"max_new_tokens must be a whole number from 1 on, not {_shown(given)}.")
    return tokens


def _encoded(rows: Iterable[Mapping[str, Any]]) -> bytes:
    if isinstance(rows, Mapping) or not isinstance(rows, Iterable):
        raise InvalidRequest(f"rows must be a list of dicts, or a file's path, not {_shown(rows)}.")
    encoded = []
    size = _LIST_HEADER_BYTES
    for number, row in enumerate(rows, 1):
        if not isinstance(row, Mapping):
            raise InvalidRequest(f"Row {number} is {_shown(row)}, where a dict is expected. No row was added.")
        try:
            encoded.append(msgspec.Raw(msgspec.msgpack.encode(_plain(row))))
        except (TypeError, ValueError, OverflowError, RecursionError) as error:
            raise InvalidRequest(f"Row {number} cannot be sent ({describe(error)}). No row was added.") from None
        size += len(encoded[-1])
        if size > MAX_ROWS_BYTES:
            raise InvalidRequest(TOO_MANY_ROWS)
    return msgspec.msgpack.encode(encoded)


def _plain(value: Any) -> Any:
    """In the types that MessagePack has."""
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.path.abspath(value)
    if hasattr(value, "tolist") and not isinstance(value, memoryview):  # NumPy's and torch's arrays and numbers
        return _plain(value.tolist())
    if isinstance(value, int) and abs(value) > sys.maxsize:
        return msgspec.msgpack.Ext(LARGE_INTEGER, str(value).encode())
    return value


def _shown(value: object) -> str:
    return shorten(repr(value), 60)
