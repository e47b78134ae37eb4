"""The types whose values are copied between the two processes, and how each is taken apart and rebuilt.

The tests compare such copies, so no method of the model's takes part in that comparison.
"""

import collections
import importlib
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

SCALARS = frozenset((type(None), bool, int, float, str))  # which JSON has


class Container(NamedTuple):
    """How to read and refill one mutable type. The functions take the type first, to bypass a subclass's methods."""

    content: Callable[[Any, Any], list[Any]]
    fill: Callable[[Any, Any, list[Any]], object]
    settings: Callable[[Any], list[Any]] = lambda _: []  # the arguments that make an empty one


def _items(kind: Any, value: Any) -> list[Any]:
    return list(kind.__iter__(value))


def _pairs(kind: Any, value: Any) -> list[Any]:
    return list(itertools.chain.from_iterable(kind.items(value)))


def _fill_sequence(kind: Any, value: Any, content: list[Any]) -> None:
    kind.clear(value)
    (set.update if kind is set else kind.extend)(value, content)


def _fill_mapping(kind: Any, value: Any, content: list[Any]) -> None:
    kind.clear(value)
    for key, item in zip(content[::2], content[1::2], strict=True):
        kind.__setitem__(value, key, item)


def _fill_array(_: Any, array: Any, content: list[Any]) -> None:
    for place, item in enumerate(content):
        array.flat[place] = item


def _attributes(*names: str) -> Callable[[Any], list[Any]]:
    return lambda value: [getattr(value, name) for name in names]


_CLOCK = ("hour", "minute", "second", "microsecond", "tzinfo")
CONTAINERS = {
    "builtins.list": Container(_items, _fill_sequence),
    "builtins.set": Container(_items, _fill_sequence),
    "builtins.bytearray": Container(_items, _fill_sequence),
    "builtins.dict": Container(_pairs, _fill_mapping),
    "collections.Counter": Container(_pairs, _fill_mapping),
    "collections.OrderedDict": Container(_pairs, _fill_mapping),
    "collections.defaultdict": Container(_pairs, _fill_mapping, _attributes("default_factory")),
    "collections.deque": Container(_items, _fill_sequence, lambda value: [(), value.maxlen]),
    "array.array": Container(_items, lambda _, value, content: _refill(value, content), _attributes("typecode")),
    "numpy.ndarray": Container(
        lambda kind, value: kind.view(value, kind).ravel().tolist(),
        _fill_array,
        lambda value: [value.shape, value.dtype.descr if value.dtype.names else value.dtype.str],
    ),
}
# For each type that cannot change, the arguments that make an equal value.
CONSTANTS: dict[str, Callable[[Any], list[Any]]] = {
    "builtins.int": lambda value: [int.__int__(value)],
    "builtins.float": lambda value: [float.__float__(value)],
    "builtins.str": lambda value: [str.__str__(value)],
    "builtins.bytes": lambda value: [bytes.decode(value, "latin-1"), "latin-1"],
    "builtins.tuple": lambda value: _items(tuple, value),
    "builtins.frozenset": lambda value: _items(frozenset, value),
    "builtins.complex": _attributes("real", "imag"),
    "builtins.range": _attributes("start", "stop", "step"),
    "builtins.slice": _attributes("start", "stop", "step"),
    "builtins.ellipsis": lambda _: [],
    "builtins.NotImplementedType": lambda _: [],
    "decimal.Decimal": lambda value: [str(value)],
    "fractions.Fraction": _attributes("numerator", "denominator"),
    "datetime.date": _attributes("year", "month", "day"),
    "datetime.time": _attributes(*_CLOCK),
    "datetime.datetime": _attributes("year", "month", "day", *_CLOCK),
    "datetime.timedelta": _attributes("days", "seconds", "microseconds"),
    "datetime.timezone": lambda value: [value.utcoffset(None), value.tzname(None)],
    "zoneinfo.ZoneInfo": _attributes("key"),
    "uuid.UUID": _attributes("hex"),
    "pathlib.PosixPath": lambda value: [str(value)],
    "pathlib.PurePosixPath": lambda value: [str(value)],
    **{
        f"numpy.{name}": lambda value: [value.item()]
        for name in (
            *("bool", "bool_", "str_", "longlong", "float16", "float32", "float64", "complex64", "complex128"),
            *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
        )
    },
}
_UNNAMED: dict[str, type] = {
    f"builtins.{kind.__name__}": kind for kind in (type(None), type(...), type(NotImplemented), bool, object)
}
# A subclass of one of these is copied too, and keeps its own methods in the process that it came from.
BASES = frozenset(
    (int, float, str, bytes, tuple, frozenset, list, set, dict, bytearray),
) | {collections.Counter, collections.OrderedDict, collections.defaultdict, collections.deque}


def name_of(kind: type) -> str:
    """Returns a class's name with only its top package, since Python's releases move classes among private modules."""
    return f"{str(kind.__module__).partition('.')[0]}.{kind.__qualname__}"


def plain_type(name: str) -> Any:
    """Returns the type of this name if its values are copied between the processes, and else None."""
    if name in _UNNAMED or not (name in CONSTANTS or name in CONTAINERS):
        return _UNNAMED.get(name)
    module, _, member = name.partition(".")
    return getattr(importlib.import_module(module), member)


def base_of(kind: type) -> Any:
    """Returns the nearest of `BASES` that the class derives from, or None."""
    return next((each for each in kind.__mro__ if each in BASES), None)


def constant(kind: Any, parts: list[Any], subclass: type | None = None) -> Any:
    """Builds an immutable value of `kind` from its parts, as an instance of `subclass` if that is given."""
    arguments = [parts] if kind in (tuple, frozenset) else parts
    return kind.__new__(subclass, *arguments) if subclass else kind(*arguments)


def empty(kind: Any, settings: list[Any], subclass: type | None = None) -> Any:
    """Builds an empty container of `kind`, as an instance of `subclass` if that is given."""
    if name_of(kind) == "numpy.ndarray":  # its own constructor would take any bytes for pointers
        shape, dtype = settings
        return importlib.import_module("numpy").zeros(shape, dtype)
    if not subclass:
        return kind(*settings)
    value = kind.__new__(subclass)
    if settings:
        kind.__init__(value, *settings)
    return value


def _refill(array: Any, content: list[Any]) -> None:
    del array[:]
    array.extend(content)
