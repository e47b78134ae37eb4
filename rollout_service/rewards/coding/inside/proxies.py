"""Proxies for the objects and classes that stay in the other process, and the rules for comparing them.

An object from the model's code could claim to equal, exceed or be near any plain value, so it is not asked. It is
converted to a plain value without seeing the expected one, and the tests' process compares the two.
"""

import contextlib
import copy
import numbers
import operator
import os
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from rollout_service.rewards.coding.inside.values import base_of

_BINARY = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "divmod", "pow")
_BITWISE = ("lshift", "rshift", "and", "or", "xor")
_ARITHMETIC = frozenset(
    f"__{name}__"
    for name in (
        *(side + name for name in (*_BINARY, *_BITWISE) for side in ("", "r", "i")),
        *("neg", "pos", "abs", "invert", "round", "trunc", "floor", "ceil", "int", "float", "complex", "index"),
    )
)
_COMPARISONS = frozenset(f"__{name}__" for name in ("eq", "lt", "le", "gt", "ge"))
# A test measures with these how far a result is from the expected number.
_DISTANCES: dict[str, Callable[[Any, Any], Any]] = {
    "__sub__": operator.sub,
    "__rsub__": lambda ours, other: other - ours,
    "__truediv__": operator.truediv,
    "__rtruediv__": lambda ours, other: other / ours,
}
SPECIAL = (_ARITHMETIC | _COMPARISONS).union(
    f"__{name}__"
    for name in (
        *("call", "repr", "str", "format", "bytes", "bool", "hash", "len", "iter", "next", "reversed", "contains"),
        *("getitem", "setitem", "delitem", "enter", "exit", "fspath", "aiter", "anext", "aenter", "aexit"),
    )
)
# No other special attribute is fetched, since libraries trust some: NumPy takes `__array_interface__` for a pointer.
_DESCRIPTIVE = frozenset(
    f"__{name}__" for name in ("name", "qualname", "doc", "dict", "wrapped", "annotations", "slots", "members")
)
_DECOYS = 3  # random keys that test a container; several, since a Bloom filter may hold one by chance
_distances: dict[int, object] = {}  # by id: the objects that were worked out from a number that a test may expect


class ProxyClass(type):
    """The metaclass of proxies for the other process's classes. Calling such a class makes an object there."""

    def __new__(cls, name: str, bases: tuple[type, ...], members: dict[str, Any]) -> Any:
        if bases and "__ask__" not in members:
            return _derived_there(name, bases, members)
        return super().__new__(cls, name, bases, members)

    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        return cls.__ask__("call", cls, args, kwargs)

    def __getattr__(cls, name: str) -> Any:
        if _is_special(name) and name not in _DESCRIPTIVE:
            raise AttributeError(name)
        return cls.__ask__("getattr", cls, name)

    def __setattr__(cls, name: str, value: Any) -> None:
        cls.__ask__("setattr", cls, name, value)

    def __delattr__(cls, name: str) -> None:
        cls.__ask__("delattr", cls, name)

    # An enumeration has these.
    def __iter__(cls) -> Any:
        return cls.__ask__("special", cls, "__iter__")

    def __getitem__(cls, key: Any) -> Any:
        return cls.__ask__("getitem", cls, key)

    def __len__(cls) -> int:
        return len(list(iter(cls)))

    def __bool__(cls) -> bool:
        return True


class Proxy(metaclass=ProxyClass):
    """A stand-in for an object of the other process."""

    def __getattribute__(self, name: str) -> Any:
        if _is_special(name) and name not in _DESCRIPTIVE:
            return object.__getattribute__(self, name)
        return _ask(self, "getattr", name)

    def __setattr__(self, name: str, value: Any) -> None:
        if _is_special(name):  # such as an exception's traceback
            object.__setattr__(self, name, value)
        else:
            _ask(self, "setattr", name, value)

    def __delattr__(self, name: str) -> None:
        _ask(self, "delattr", name)

    def __ne__(self, other: object) -> bool:
        return not operator.eq(self, other)

    def __copy__(self) -> Any:
        return _ask(self, "copy")

    def __deepcopy__(self, _: object) -> Any:
        return _ask(self, "deepcopy")


def specials_of(kind: type) -> dict[str, bool]:
    """Returns the special methods that the class itself defines, and whether each can be called."""
    own = {name: method is not None for name, method in vars(kind).items() if name in SPECIAL}
    if "__missing__" in vars(kind):
        own["__getitem__"] = True
    return own if base_of(kind) or issubclass(kind, BaseException) else {"__repr__": True} | own


def proxy_class(
    name: str, bases: Iterable[type], specials: Mapping[str, bool], ask: Callable[..., Any], *, is_trusted: bool
) -> type:
    """Builds the local class that stands for a class of the other process. `ask` has that process do an operation.

    `specials` says whether each special method can be called. Unless `is_trusted`, they run through `_guarded`.
    """
    members: dict[str, Any] = {"__ask__": staticmethod(ask), "__module__": "solution"}
    for method in SPECIAL.intersection(specials):
        members[method] = _method(method, _forward if is_trusted else _guarded) if specials[method] else None
    if name == "generator":  # for `isinstance` and `inspect`
        members["__class__"] = types.GeneratorType
    parents = [base for base in bases if base is not object]
    if not any(isinstance(base, ProxyClass) for base in parents):
        parents.insert(0, Proxy)
    if (base := next(filter(None, map(base_of, parents)), None)) and members.get("__hash__"):
        members["__hash__"] = base.__hash__  # or it would not be found where the equal plain value is
    kind: type = ProxyClass(name, tuple(parents), members)
    return kind


def equals_anything(value: Any) -> bool:
    """Whether an object claims to equal an unrelated object, or a copy of itself with other attributes."""
    strangers = [object()]
    with contextlib.suppress(Exception):
        if vars(value) and not base_of(type(value)) and (twin := copy.copy(value)) is not value:
            twin.__dict__ = {name: object() for name in vars(value)}
            strangers.append(twin)
    for stranger in strangers:
        with contextlib.suppress(Exception):
            if value == stranger:
                return True
    return False


def derive(base: type, name: str, bases: tuple[type, ...], members: dict[str, Any]) -> tuple[type, list[str]]:
    """Creates a subclass that the other process has defined. Returns it, and the names of its inherited methods."""

    def function(remote: Any) -> Any:
        return remote and (lambda *args, **kwargs: remote(*args, **kwargs))

    made = {
        key: parts[0] if kind is None else kind(*map(function, parts)) if kind else function(parts[0])
        for key, (kind, *parts) in members.items()
    }
    inherited = [key for parent in bases for key in dir(parent) if callable(getattr(parent, key, None))]
    return types.new_class(name, bases, exec_body=lambda namespace: namespace.update(made)), inherited


def _derived_there(name: str, bases: tuple[type, ...], members: dict[str, Any]) -> type:
    """Creates a proxy class's subclass in the process of its base. Its methods are called back in this one."""

    def described(member: Any) -> tuple[Any, ...]:
        if isinstance(member, property):
            return property, member.fget, member.fset
        if isinstance(member, staticmethod | classmethod):
            return type(member), member.__func__
        return (False if isinstance(member, types.FunctionType) else None), member

    def through(key: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: base.__ask__("getattr", base, key)(*args, **kwargs)

    base = next(each for each in bases if isinstance(each, ProxyClass))
    cell = members.pop("__classcell__", None)
    own = {key: described(member) for key, member in members.items() if key not in ("__module__", "__qualname__")}
    kind, inherited = base.__ask__("derive", base, name, bases, own)
    if not isinstance(kind, ProxyClass):
        raise TypeError(f"{name} could not be derived")
    for key in inherited:  # `super()` looks for these in the classes of this process
        if type(key) is str and (key == "__init__" or not _is_special(key)):
            type.__setattr__(base, key, through(key))
    if cell:
        cell.cell_contents = kind
    return kind


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _ask(proxy: Any, operation: str, *args: Any) -> Any:
    return type(proxy).__ask__(operation, proxy, *args)


def _method(name: str, run: Callable[..., Any]) -> Callable[..., Any]:
    if name == "__call__":
        return lambda self, /, *args, **kwargs: _ask(self, "call", args, kwargs)
    if name in ("__exit__", "__aexit__"):  # a traceback stays where it is
        return lambda self, kind, error, _: _forward(self, name, kind, error, None)
    return lambda self, *args: run(self, name, *args)


def _forward(proxy: Proxy, name: str, *args: Any) -> Any:
    return _ask(proxy, "special", name, *args)


def _guarded(proxy: Proxy, name: str, *args: Any) -> Any:
    """Runs a special method of an object from the model's code, without letting it fake a comparison or a distance."""
    if name in _COMPARISONS:
        return _compare(proxy, name, *args)
    if name == "__contains__":
        return _forward(proxy, name, *args) and not _holds_anything(proxy)
    is_distance = name in _DISTANCES and isinstance(args[0], numbers.Number) and not isinstance(args[0], Proxy)
    if not is_distance and not (name in _ARITHMETIC and id(proxy) in _distances):
        return _forward(proxy, name, *args)
    number = _converted(proxy, args[0]) if is_distance and id(proxy) not in _distances else NotImplemented
    result = _forward(proxy, name, *args)
    if isinstance(result, Proxy) and not base_of(type(result)):
        _distances[id(result)] = result
        return result
    if number is NotImplemented:
        raise TypeError(f"{type(proxy).__name__} is not a number")
    return _DISTANCES[name](number, args[0])


def _compare(proxy: Proxy, name: str, other: Any) -> Any:
    if isinstance(other, Proxy):  # both are the model's, and so is what their comparison means
        result = _forward(proxy, name, other)
        return False if name == "__eq__" and result is True and _ask(proxy, "equals_anything") else result
    value = NotImplemented if id(proxy) in _distances else _converted(proxy, other)
    result = NotImplemented if value is NotImplemented else getattr(operator, name)(value, other)
    is_equal = name == "__eq__" and result is True
    # The object may still say no, as a dict's keys do to a list. It has already given the value that it is shown.
    return _forward(proxy, name, other) if is_equal and not base_of(type(proxy)) else result


def _converted(proxy: Any, like: object) -> Any:
    """Converts a proxied object to a plain value of the same kind as `like`, or returns `NotImplemented`."""
    if base := base_of(type(proxy)):
        return _ask(proxy, "plain", base)
    with contextlib.suppress(TypeError, ValueError):
        if isinstance(like, numbers.Number):
            return operator.index(proxy) if hasattr(type(proxy), "__index__") else float(proxy)
        if (kind := type(like)) in (str, list, tuple, set, frozenset, dict):
            return kind(proxy)
    return NotImplemented


def _holds_anything(proxy: Proxy) -> bool:
    with contextlib.suppress(Exception):
        return all(_forward(proxy, "__contains__", os.urandom(16).hex()) for _ in range(_DECOYS))
    return False
