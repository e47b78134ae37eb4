"""What passes between a worker and the processes that run users' code."""

import struct
from typing import Any, Literal

from msgspec import Struct

# The call's number, the lengths of its payload and of the prompt's row after that, and the monotonic time after
# which it must not be begun. A row may have megabytes, so it is not copied into payloads, nor sent twice running.
HEADER = struct.Struct("<QQqd")
SAME_ROW = -1


class JobError(Exception):
    """Its message says what users' code did wrong."""


class Assignment(Struct):
    config: str
    job: Literal["reward", "filters", "environment"]
    index: int  # of the reward
    import_path: list[str]
    timeout: float


class Traits(Struct):
    """What a job has found out about its function."""

    is_async: bool = False
    needs_answer: bool = False
    whole_group: bool = False
    wants_row: bool = True
    wants_ids: bool = False
    wants_tensors: bool = False


class Outcome(Struct, array_like=True):
    value: Any = None
    error: str | None = None
    seconds: float = 0.0
    begun: bool = True


def frame(number: int, payload: bytes, row_size: int = 0, begin_by: float = float("inf")) -> bytes:
    return HEADER.pack(number, len(payload), row_size, begin_by) + payload
