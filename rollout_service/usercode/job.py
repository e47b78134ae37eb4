"""What a pool's processes run. The pool knows a job by this protocol alone."""

from collections.abc import Callable
from typing import Any, Protocol

from msgspec import Struct


class Job(Protocol):
    """Wraps users' code. Each process makes its own, which lives as long as the process does."""

    @property
    def is_async(self) -> bool:
        """Whether calls give awaitables, which run side by side. Otherwise they run one at a time."""

    @property
    def traits(self) -> object:
        """What callers need to know of the code, which they must not import. They get it as plain data."""

    def __call__(self, payload: bytes, row: bytes, /) -> Any:
        """Answers one call, with a value that `wire` can encode. If the call had no row, `row` is a stale one."""


# A function or class that a process can import by name. It raises `ConfigError` to refuse the code that it loads.
JobLoader = Callable[..., Job]


class PlayerTraits(Struct):
    """What the parameters of an environment or an agent say of it."""

    needs_answer: bool = False  # so a prompt without one is refused at the start
    takes_workspace: bool = False  # so its episodes need a sandbox


class JobError(Exception):
    """Says what users' code did wrong, in words that follow the pool's label: "returned None, where ..."."""
