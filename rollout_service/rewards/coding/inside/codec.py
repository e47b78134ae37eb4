"""Turns what passes between the two processes into JSON and back. Nothing is unpickled.

A plain value is copied. A container is copied too, and then kept equal on both sides for as long as both hold it, so
a change in place is seen by the other. Anything else stays where it is, and the other side gets a proxy.
"""

import contextlib
import functools
import importlib
import itertools
import operator
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rollout_service.rewards.coding.inside.proxies import ProxyClass, proxy_class, specials_of
from rollout_service.rewards.coding.inside.values import (
    CONSTANTS,
    CONTAINERS,
    SCALARS,
    base_of,
    constant,
    empty,
    name_of,
    plain_type,
)

TESTS_MODULE = "__main__"
_REVEALING = (types.FrameType, types.CodeType, types.TracebackType)
_NAMEABLE = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType)
_TEST_RUNNERS = ("unittest", "_pytest", "pytest", "rollout_service")  # their exceptions skip a test, or end a run
_UNHELD = 2  # references to a container that nobody uses: its entry's, and that of `getrefcount`


@dataclass
class _Shared:
    value: Any
    kind: type
    seen: list[Any]  # its content, as the other side last had it

    def content(self) -> list[Any]:
        return CONTAINERS[name_of(self.kind)].content(self.kind, self.value)


class Codec:
    """Encodes and decodes one process's messages, and numbers the objects that it shares with the other.

    The tests' side gives even numbers, and the model's side odd ones.
    """

    def __init__(self, ask: Callable[..., Any], *, has_tests: bool) -> None:
        self._ask = ask
        self._has_tests = has_tests
        self._fresh = itertools.count(0 if has_tests else 1, 2)
        self._numbers: dict[int, int] = {}  # by an object's id
        self._objects: dict[int, Any] = {}
        self._shared: dict[int, _Shared] = {}
        self._lent: set[int] = set()  # the ids of the objects that the other side has proxies of

    def is_lent(self, value: object) -> bool:
        return id(value) in self._lent

    def pack(self, value: Any) -> list[Any]:
        """Encodes a value, with the shared containers that have changed and those that this side no longer holds."""
        encoded = self._encode(value)
        changed = []
        dropped = []
        for number in list(self._shared):
            if self._has_changed(entry := self._shared[number]):
                changed.append([number, self._encode_all(entry.seen)])
            if sys.getrefcount(entry.value) <= _UNHELD:
                dropped.append(number)
        # A later change may have named a container, so none is forgotten before all are encoded.
        for number in dropped:
            self._forget(number)
        return [encoded, changed, dropped]

    def unpack(self, message: list[Any]) -> Any:
        encoded, changed, dropped = message
        value = self._decode(encoded)
        for number, content in changed:
            self._fill(self._shared[number], content)
        for number in dropped:
            self._forget(number)
        return value

    @staticmethod
    def _has_changed(entry: _Shared) -> bool:
        now = entry.content()
        if len(now) == len(entry.seen) and all(map(operator.is_, now, entry.seen)):
            return False
        is_array = entry.kind.__name__ in ("ndarray", "array")  # whose items are new objects each time
        if is_array and SCALARS.issuperset(map(type, now)) and now == entry.seen:
            return False
        entry.seen = now
        return True

    def _forget(self, number: int) -> None:
        del self._numbers[id(self._shared.pop(number).value)]

    def _encode_all(self, values: list[Any]) -> list[Any]:
        return values if SCALARS.issuperset(map(type, values)) else [self._encode(value) for value in values]

    def _encode(self, value: Any) -> Any:
        kind = type(value)
        if kind in SCALARS:
            return value
        if id(value) in self._numbers:
            return ["known", self._numbers[id(value)]]
        if plain_type(name := name_of(kind)) is kind and kind is not object:
            if name in CONSTANTS:
                return ["constant", name, self._encode_all(CONSTANTS[name](value))]
            return ["container", name, *self._share(value, kind)]
        if self._has_tests and (path := _path_of(value)):
            return ["named", *path, None if isinstance(value, type) else self._keep(value, next(self._fresh))]
        if self._has_tests and isinstance(value, _REVEALING):
            return None
        if isinstance(value, type):
            return self._encode_class(value)
        if isinstance(value, types.CoroutineType):
            return ["coroutine", self._encode(functools.partial(_finish, value))]
        return self._encode_object(value)

    def _encode_class(self, kind: type) -> Any:
        if id(kind) in self._numbers:
            return ["known", self._numbers[id(kind)]]
        bases = [self._encode_class(base) for base in kind.__bases__]
        number = self._keep(kind, next(self._fresh))
        if not self._has_tests or kind.__module__ == TESTS_MODULE:  # a library's class could open files, say
            self._lent.add(id(kind))
        return ["class", number, str(kind.__module__), kind.__qualname__, bases, specials_of(kind)]

    def _encode_object(self, value: Any) -> Any:
        kind = self._encode_class(type(value))
        base = base_of(type(value))
        parts: list[Any] = []
        if isinstance(value, BaseException):
            is_ours = type(value).__module__ in (TESTS_MODULE, "solution")
            parts = [tuple(value.args if is_ours else value.__reduce__()[1]), value.__cause__]
            parts.append({} if is_ours else {key: item for key, item in vars(value).items() if key[0] != "_"})
        elif base and name_of(base) in CONSTANTS:
            parts = CONSTANTS[name_of(base)](value)
        parts = self._encode_all(parts)
        self._lent.add(id(value))
        if base and name_of(base) in CONTAINERS:
            shared = self._share(value, base)
            self._keep(value, shared[0])
            return ["subcontainer", kind, *shared]
        return ["object", kind, parts, self._keep(value, next(self._fresh))]

    def _share(self, value: Any, kind: type) -> list[Any]:
        settings = self._encode_all(CONTAINERS[name_of(kind)].settings(value))
        number = self._numbers[id(value)] = next(self._fresh)
        entry = self._shared[number] = _Shared(value, kind, [])
        entry.seen = entry.content()
        return [number, settings, self._encode_all(entry.seen)]

    def _keep(self, value: Any, number: int) -> int:
        self._objects[number] = value
        self._numbers.setdefault(id(value), number)
        return number

    def _decode_all(self, nodes: list[Any]) -> list[Any]:
        return nodes if SCALARS.issuperset(map(type, nodes)) else [self._decode(node) for node in nodes]

    def _decode(self, node: Any) -> Any:
        if type(node) in SCALARS:
            return node
        tag, *fields = node
        if tag == "known":
            return self._shared[fields[0]].value if fields[0] in self._shared else self._objects[fields[0]]
        if tag == "constant" and fields[0] in CONSTANTS:
            return constant(plain_type(fields[0]), self._decode_all(fields[1]))
        if tag == "container" and fields[0] in CONTAINERS:
            return self._decode_container(plain_type(fields[0]), None, *fields[1:])
        if tag == "subcontainer":
            kind = self._decode(fields[0])
            return self._decode_container(base_of(kind), kind, *fields[1:])
        if tag == "named" and not self._has_tests:
            return self._decode_named(*fields)
        if tag == "coroutine":
            return _awaited(self._decode(fields[0]))
        decoders: dict[str, Callable[..., Any]] = {"class": self._decode_class, "object": self._decode_object}
        return decoders[tag](*fields)

    def _decode_named(self, module: str, names: list[str], number: int | None) -> Any:
        value = functools.reduce(getattr, names, importlib.import_module(module))
        if number is not None:  # a class has none, since its objects need a proxy class
            self._keep(value, number)
        return value

    def _decode_container(
        self, kind: type, subclass: type | None, number: int, settings: list[Any], content: list[Any]
    ) -> Any:
        value = empty(kind, self._decode_all(settings), subclass)
        self._numbers[id(value)] = number
        self._shared[number] = _Shared(value, kind, [])
        if subclass:
            self._keep(value, number)
        self._fill(self._shared[number], content)
        return value

    def _fill(self, entry: _Shared, content: list[Any]) -> None:
        CONTAINERS[name_of(entry.kind)].fill(entry.kind, entry.value, self._decode_all(content))
        entry.seen = entry.content()

    def _decode_class(self, number: int, module: str, name: str, bases: list[Any], specials: dict[str, bool]) -> type:
        parents = self._decode_all(bases)
        kind = _common_class(module, name)
        if kind is None:
            parents = [base for base in parents if _can_derive_from(base)]
            kind = proxy_class(name.rpartition(".")[2], parents, specials, self._ask, is_trusted=not self._has_tests)
        self._keep(kind, number)
        return kind

    def _decode_object(self, class_node: Any, part_nodes: list[Any], number: int) -> Any:
        kind = self._decode(class_node)
        parts = self._decode_all(part_nodes)
        value: Any
        if issubclass(kind, BaseException):
            value = _exception(kind, *parts)
        elif not isinstance(kind, ProxyClass):
            value = object()  # as a test's sentinel is
        elif base := base_of(kind):
            value = constant(base, parts, kind)
        else:
            value = object.__new__(kind)  # type: ignore[arg-type]
        self._keep(value, number)
        return value


def _path_of(value: Any) -> tuple[str, list[str]] | None:
    """Returns the import path of a library's module, class or function, so that the model's process uses its own."""
    if type(value) is types.ModuleType:
        return value.__name__, []
    if isinstance(value, _NAMEABLE):
        module = getattr(getattr(value, "__objclass__", value), "__module__", None)
        names = value.__qualname__.split(".")
        with contextlib.suppress(KeyError, AttributeError):
            if module and module != TESTS_MODULE and functools.reduce(getattr, names, sys.modules[module]) is value:
                return module, names
    return None


def _common_class(module: str, name: str) -> type | None:
    """Returns the class of this name if both processes have it: a copied type, or a library's exception."""
    package = module.partition(".")[0]
    kind: type | None = plain_type(f"{package}.{name}")
    if kind or package in (TESTS_MODULE, "solution", *_TEST_RUNNERS) or module not in sys.modules:
        return kind
    found: Any = vars(sys.modules[module]).get(name)
    is_exception = type(found) is type and issubclass(found, BaseException)
    return found if is_exception and found.__module__ == module and found.__name__ == name else None


def _can_derive_from(kind: type) -> bool:
    return isinstance(kind, ProxyClass) or base_of(kind) is kind or issubclass(kind, BaseException)


def _exception(
    kind: Any, args: tuple[Any, ...], cause: BaseException | None, attributes: dict[str, Any]
) -> BaseException:
    error: BaseException | None = None
    if not isinstance(kind, ProxyClass):
        with contextlib.suppress(Exception):
            error = kind(*args)
    if error is None:
        error = next(base for base in kind.__mro__ if base.__module__ == "builtins").__new__(kind, *args)
        object.__setattr__(error, "args", args)
    if not isinstance(kind, ProxyClass):
        vars(error).update({key: item for key, item in attributes.items() if not hasattr(kind, key)})
    if cause is not None:
        error.__cause__ = cause
    return error


async def _awaited(finish: Callable[[], Any]) -> Any:
    return finish()


def _finish(coroutine: Any) -> Any:
    """Runs a coroutine for the other side, on a thread of its own, since this one may be in an event loop."""
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, coroutine).result()
