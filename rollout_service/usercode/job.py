"""The jobs that a pool's processes run, and the messages between a pool and its processes.

Each message is a frame: a header, a payload, and perhaps a prompt's row. The first call carries an `Assignment`, and
its value is a `LoadReport`. Each call is answered by an `Outcome`, in a frame with the call's number.
"""

import math
import struct
from collections.abc import Callable
from typing import Any, Literal, Protocol

from msgspec import Struct

from rollout_service.errors import describe, encodable, is_infrastructure, trace_of

# The call's number, the lengths of its payload and of the prompt's row after that, and the monotonic time after
# which it must not be begun. A row may have megabytes, so it is not copied into payloads, nor sent twice running.
HEADER = struct.Struct("<QQqd")
SAME_ROW = -1  # in place of the row's length: no row follows, and the last one stands
SPARE_DAEMONS = "--spare-daemons"  # a flag of the process

# What users' code did in a call that failed.
Misstep = Literal["timeout", "crash", "exception", "unusable"]


class Job(Protocol):
    """A wrapper around users' code that answers a pool's calls. Each process makes its own, and keeps it."""

    @property
    def is_async(self) -> bool:
        """Whether calls return awaitables, which run concurrently. Otherwise they run one at a time."""

    @property
    def traits(self) -> object:
        """Facts about users' code that callers need, since they must not import it. They get them as plain data."""

    def __call__(self, payload: bytes, row: bytes, /) -> Any:
        """Answers one call, with a value that `wire` can encode. If the call had no row, `row` is a stale one."""


# A function or class that a process can import by name. It raises `ConfigError` to refuse the code that it loads.
JobLoader = Callable[..., Job]


class PlayerTraits(Struct):
    """What an environment or an agent needs, as read from its functions' parameters."""

    needs_answer: bool = False  # so a prompt without one is refused at the start
    takes_workspace: bool = False  # so its episodes need a sandbox


class JobError(Exception):
    """A mistake of users' code. The message follows the code's name, as in "returned None, where ..."."""


class Assignment(Struct):
    """The first message to a new process, which names the job to run."""

    loader: str  # a `JobLoader`, as module:name
    arguments: dict[str, object]  # the loader's keywords
    import_path: list[str]
    timeout: float  # for one call


class LoadReport(Struct):
    """A new process's answer to its `Assignment`: the job's traits, or why it cannot be loaded."""

    is_async: bool = False
    traits: object = None
    refusal: str | None = None  # the loader's `ConfigError`


class Outcome(Struct, array_like=True):
    """The value that one call returned, or the error that ended it."""

    value: object = None
    error: str | None = None
    seconds: float = 0.0  # measured for sync jobs only
    begun: bool = True  # False if the process came to it too late, and left it for another
    misstep: Misstep | None = None  # with an error, unless that is an `InfrastructureError`
    trace: str = ""  # the end of an exception's traceback


def frame(number: int, payload: bytes, row_size: int = 0, begin_by: float = math.inf) -> bytes:
    """Encodes a header and its payload. The caller writes the row after them, so that the row is not copied."""
    return HEADER.pack(number, len(payload), row_size, begin_by) + payload


def outcome_of(error: BaseException) -> Outcome:
    """Describes an error that users' code raised, and says whether the code is to blame for it."""
    if isinstance(error, JobError):  # our own, so its traceback would say nothing
        return Outcome(error=encodable(str(error)), misstep="unusable")
    misstep: Misstep | None = None if is_infrastructure(error) else "exception"
    return Outcome(error=encodable(f"raised {describe(error)}"), misstep=misstep, trace=trace_of(error))
