"""Checks and encodes the arguments of `steer` and `add_rows`, and the numbers that other calls take."""

import contextlib
import operator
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


def whole_number(name: str, value: int, *, least: int = 0) -> int:
    """Returns an argument as an int, or raises `InvalidRequest`. NumPy's and torch's integers are taken."""
    with contextlib.suppress(TypeError):
        if least <= operator.index(value) < 2**31 and not isinstance(_plain(value), bool):
            return operator.index(value)
    raise InvalidRequest(f"{name} must be a whole number from {least} on, not {_shown(value)}.")


def checked_weights(weights: Mapping[str, float]) -> dict[str, float]:
    """Returns the sets' mixing ratios as floats, or raises `InvalidRequest`. NumPy's and torch's numbers are taken."""
    if not isinstance(weights, Mapping):
        raise InvalidRequest(f"weights must be a dict by the sets' names, not {_shown(weights)}.")
    checked = {}
    for name, given in weights.items():
        ratio = _plain(given)
        if isinstance(ratio, bool) or not isinstance(ratio, int | float) or not 0 <= ratio <= MAX_WEIGHT:
            raise InvalidRequest(f"The weight of {name} must be from 0 to {MAX_WEIGHT:g}, not {_shown(given)}.")
        checked[str(name)] = float(ratio)
    return checked


def checked_limits(max_new_tokens: int | Mapping[str, int]) -> int | dict[str, int]:
    """Returns one token limit for all sets, or limits by set name. Raises `InvalidRequest`."""
    if isinstance(max_new_tokens, Mapping):
        return {str(name): whole_number("max_new_tokens", each, least=1) for name, each in max_new_tokens.items()}
    return whole_number("max_new_tokens", max_new_tokens, least=1)


def upload_of(rows: RowSource) -> tuple[bytes, str | None]:
    """Returns the bytes to upload for these rows, and the file's path if they came from a file."""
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
    """Converts a value, and all that it holds, to types that MessagePack can encode."""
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
