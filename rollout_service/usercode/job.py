"""What a pool's processes run. The pool knows a job by this protocol alone."""

import math
import struct
from collections.abc import Callable
from typing import Any, Literal, Protocol

from msgspec import Struct

# The call's number, the lengths of its payload and of the prompt's row after that, and the monotonic time after
# which it must not be begun. A row may have megabytes, so it is not copied into payloads, nor sent twice running.
HEADER = struct.Struct("<QQqd")
SAME_ROW = -1  # in place of the row's length: no row follows, and the last one stands
SPARE_DAEMONS = "--spare-daemons"  # a flag of the process

# What users' code did in a call that failed.
Misstep = Literal["timeout", "crash", "exception", "unusable"]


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


class Assignment(Struct):
    """Tells a new process which job to run."""

    loader: str  # a `JobLoader`, as module:name
    arguments: dict[str, object]  # the loader's keywords
    import_path: list[str]
    timeout: float  # for one call


class LoadReport(Struct):
    """What a process found when it loaded its job."""

    is_async: bool = False
    traits: object = None
    refusal: str | None = None  # the loader's `ConfigError`


class Outcome(Struct, array_like=True):
    """How one call ended."""

    value: object = None
    error: str | None = None
    seconds: float = 0.0  # measured for sync jobs only
    begun: bool = True  # False if the process came to it too late, and left it for another
    misstep: Misstep | None = None  # with an error, unless that is an `InfrastructureError`
    trace: str = ""  # the end of an exception's traceback


def frame(number: int, payload: bytes, row_size: int = 0, begin_by: float = math.inf) -> bytes:
    """A header and its payload. The row is written after it, so that it is not copied."""
    return HEADER.pack(number, len(payload), row_size, begin_by) + payload
