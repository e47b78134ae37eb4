"""Converts the values of Parquet and Arrow columns back to what their author wrote."""

import decimal
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from rollout_service.prompts.values import Unpadded, text_or_binary

_Restore = Callable[[Any], object]


class _PlainDecimal(decimal.Decimal):
    def __str__(self) -> str:
        return format(self, "f")  # never 1E-7


def as_written(rows: Iterable[dict[str, Any]], schema: pa.Schema, encoding: str | None) -> Iterator[dict[str, Any]]:
    """Yields the rows, changed in place, with the values that their author wrote. A column's own nulls stay."""
    restorers = _restorers(schema, encoding or "utf-8")
    for row in rows:
        yield _restored_fields(row, restorers)


def _restorers(fields: Iterable[pa.Field], encoding: str) -> dict[str, _Restore]:
    return {field.name: restore for field in fields if (restore := _restorer(field.type, encoding))}


def _restorer(kind: pa.DataType, encoding: str) -> _Restore | None:
    """Returns the function that restores values of this Arrow type, or None if they need no change."""
    if isinstance(kind, pa.BaseExtensionType):
        return _restorer(kind.storage_type, encoding)
    if pa.types.is_dictionary(kind):
        return _restorer(kind.value_type, encoding)
    if pa.types.is_struct(kind):
        return functools.partial(_struct, _restorers(kind, encoding))
    if pa.types.is_map(kind):
        return functools.partial(_map, _restorer(kind.key_type, encoding), _restorer(kind.item_type, encoding))
    if hasattr(kind, "value_type"):  # any kind of list
        restore = _restorer(kind.value_type, encoding)
        return None if restore is None else lambda items: [_restored(item, restore) for item in items]
    if kind in (pa.float16(), pa.float32()):
        return functools.partial(_float, np.float16 if kind == pa.float16() else np.float32)
    if pa.types.is_decimal(kind):
        return _decimal
    if kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(kind):
        return functools.partial(text_or_binary, encoding=encoding)
    return None


def _restored(value: object, restore: _Restore | None) -> object:
    return value if value is None or restore is None else restore(value)


def _restored_fields(fields: dict[str, Any], restorers: dict[str, _Restore]) -> dict[str, Any]:
    for name, restore in restorers.items():
        if fields.get(name) is not None:
            fields[name] = restore(fields[name])
    return fields


def _struct(restorers: dict[str, _Restore], value: object) -> object:
    if not isinstance(value, dict):  # `datasets` has decoded it, as it does audio
        return value
    return Unpadded(_restored_fields(value, restorers))


def _map(of_key: _Restore | None, of_item: _Restore | None, pairs: list[tuple[object, object]]) -> object:
    return {_restored(key, of_key): _restored(item, of_item) for key, item in pairs}


def _float(narrow: type[np.floating[Any]], number: float) -> float:
    """Returns the shortest decimal that gives the same narrow float, so that 0.1 stays 0.1.

    A whole number such as 2 ** 30 is kept exactly, unless the shortest decimal has only a few digits.
    """
    shortest = decimal.Decimal(str(narrow(number))).normalize()
    is_round = len(shortest.as_tuple().digits) < np.finfo(narrow).precision
    return number if number.is_integer() and abs(number) < 2**53 and not is_round else float(shortest)


def _decimal(number: decimal.Decimal) -> decimal.Decimal:
    """Strips the trailing zeros with which a decimal column pads its numbers."""
    digits = format(number, "f")
    return _PlainDecimal(digits.rstrip("0") if "." in digits else digits)
