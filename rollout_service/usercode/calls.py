"""What passes between a pool and its processes.

Each message is a frame: a header, a payload, and perhaps a prompt's row. The first call carries an `Assignment`, and
its value is a `LoadReport`. Each call is answered by an `Outcome`, in a frame with the call's number.
"""

import math
import struct
from typing import Literal

from msgspec import Struct

# The call's number, the lengths of its payload and of the prompt's row after that, and the monotonic time after
# which it must not be begun. A row may have megabytes, so it is not copied into payloads, nor sent twice running.
HEADER = struct.Struct("<QQqd")
SAME_ROW = -1  # in place of the row's length: no row follows, and the last one stands

# What users' code did in a call that failed.
Misstep = Literal["timeout", "crash", "exception", "unusable"]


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
