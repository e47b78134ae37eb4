"""The connection between the tests' process and the model's, over which each uses the objects that the other lent.

The tests' side trusts nothing that it reads. It does only the operations listed here, on the objects that the tests
have passed as arguments, and on their public attributes.
"""

import copy
import json
import operator
import socket
import threading
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

from rollout_service.rewards.coding.inside.codec import Codec
from rollout_service.rewards.coding.inside.proxies import SPECIAL, derive, equals_anything
from rollout_service.rewards.coding.inside.values import CONSTANTS, CONTAINERS, constant, empty, name_of

MESSAGE_BYTES = 2**28


class Channel:
    """Sends and receives lines of JSON over a socket."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._reader = connection.makefile("rb")

    def send(self, message: object) -> None:
        self._socket.sendall(json.dumps(message, check_circular=False).encode() + b"\n")

    def receive(self) -> Any:
        """Returns the next message. Raises `EOFError` if the other side has ended."""
        if not (line := self._reader.readline(MESSAGE_BYTES)):
            raise EOFError
        return json.loads(line)


class Side(Protocol):
    """The behaviour in which the tests' end of an `ObjectLink` differs from the model's."""

    has_tests: bool

    def printed(self) -> list[str]:
        """Returns what this process has written to stdout and stderr since the last message."""

    def show(self, printed: list[str]) -> None:
        """Handles what the other process has written to stdout and stderr."""

    def serve(self, request: str, *args: Any) -> Any:
        """Answers a request that concerns no lent object, such as loading the code or reading input."""

    def raised(self, error: BaseException, operation: str) -> BaseException:
        """Returns the exception to raise in this process for one that the other has raised."""

    def lost(self, error: Exception) -> NoReturn:
        """Ends this process, because the other has ended or sent a message that cannot be read."""


class ObjectLink:
    """Remote calls in both directions: while it waits for an answer, it serves the other process's requests."""

    def __init__(self, channel: Channel, side: Side) -> None:
        self._channel = channel
        self._side = side
        self._codec = Codec(self.ask, has_tests=side.has_tests)
        self._lock = threading.RLock()

    def ask(self, operation: str, *args: Any) -> Any:
        with self._lock:
            self._send((operation, *args))
            outcome, value = self.answer_requests()
        if outcome == "raised":
            raise self._side.raised(value, operation)
        return value

    def answer_requests(self) -> tuple[str, Any]:
        """Serves the other side until it sends an answer of its own."""
        while True:
            try:
                packed, printed = self._channel.receive()
                operation, *args = self._codec.unpack(packed)
                self._side.show(printed)
                if operation in ("returned", "raised"):
                    [value] = args
                    return operation, value
            except Exception as error:
                self._side.lost(error)
            try:
                answer = ("returned", self._do(operation, *args))
            except BaseException as error:
                answer = ("raised", error.with_traceback(None))
            del args, packed  # so that the codec sees which containers are no longer held
            self._send(answer)
            del answer

    def _send(self, message: tuple[Any, ...]) -> None:
        try:
            self._channel.send([self._codec.pack(message), self._side.printed()])
        except Exception as error:  # the two sides' numbers may no longer agree
            self._side.lost(error)

    def _do(self, operation: str, *args: Any) -> Any:
        if operation not in _OPERATIONS:
            return self._side.serve(operation, *args)
        if self._side.has_tests:
            self._check(operation, *args)
        return _OPERATIONS[operation](*args)

    def _check(self, operation: str, target: Any, *args: Any) -> None:
        if not self._codec.is_lent(target) or operation in ("plain", "equals_anything", "derive"):
            raise TypeError("the tests have not passed this object")
        if operation.endswith("attr"):
            name = args[0]
            is_own = not isinstance(target, type) and name in getattr(target, "__dict__", ())
            is_open = type(name) is str and (not name.startswith("_") or (is_own and not name.startswith("__")))
            if operation == "getattr" and type(name) is str and name in ("__name__", "__qualname__", "__doc__"):
                return
            if not is_open or (operation != "getattr" and isinstance(target, type)):
                raise AttributeError(name)


def _attribute(target: Any, name: str) -> Any:
    return dict(vars(target)) if name == "__dict__" else getattr(target, name)


def _special(target: Any, name: str, *args: Any) -> Any:
    if type(name) is not str or name not in SPECIAL or not hasattr(type(target), name):
        raise TypeError(f"{type(target).__name__} has no {name}")
    return getattr(type(target), name)(target, *args)


def _plain(target: Any, base: type) -> Any:
    """Copies an instance of a subclass into a plain value of its built-in `base` type."""
    if name_of(base) in CONSTANTS:
        return constant(base, CONSTANTS[name_of(base)](target))
    container = CONTAINERS[name_of(base)]
    value = empty(base, container.settings(target))
    container.fill(base, value, container.content(base, target))
    return value


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "call": lambda target, args, kwargs: target(*args, **kwargs),
    "getattr": _attribute,
    "setattr": setattr,
    "delattr": delattr,
    "getitem": operator.getitem,
    "special": _special,
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "derive": derive,
    "plain": _plain,
    "equals_anything": equals_anything,
}
