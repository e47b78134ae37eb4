"""Typed errors. Each takes one message, so that it crosses Ray and HTTP as the type it was raised with."""

import contextlib
import errno
import re
import resource
import traceback
from collections.abc import Iterator
from pathlib import Path

TRACE_CHARACTERS = 2**14
SHOWN_TRACE_CHARACTERS = 1500  # how much of a traceback's end the message of a failed group shows
_CAUSES_FOLLOWED = 16  # a chain of them may be a loop
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class RolloutError(Exception):
    """The root of every error that the service or its client raises."""


class ConfigError(RolloutError):
    """A setting, a prompt file or a user's function cannot be used."""


class StorageError(RolloutError):
    """The run folder is in use, damaged or full."""


class EngineFailed(RolloutError):
    """No engine, or no server of a teacher, could be started or kept alive."""


class ResubmissionBudgetExceeded(RolloutError):
    """Too many groups were rejected, or failed, while filling one batch."""


class RolloutStalled(RolloutError):
    """There was work to do, and none of it moved for `budget.stall_seconds`."""


class PromptsExhausted(RolloutError):
    """The run has ended, and the step lies after its last batch."""


class InvalidRequest(RolloutError, ValueError):
    """The trainer's call makes no sense for this run. Nothing changed."""


class StepGone(RolloutError):
    """The step was acknowledged, so its batch is no longer kept."""


class BatchTimeout(RolloutError, TimeoutError):
    """A call for a batch reached its deadline. The run lives, and the call can be repeated."""


class WeightsRefused(RolloutError):
    """A weight update did not take effect. The version is unchanged."""


class WeightsNeeded(RolloutError):
    """No engine can reach the current weights. Sending the same version again mends it."""


class ClientSuperseded(RolloutError):
    """Another client rewound the run."""


class ServiceUnavailable(RolloutError, ConnectionError):
    """The service cannot be reached, or is not ready."""


class InfrastructureError(Exception):
    """A fault that is not the policy's, for users' code to raise. The group then fails, and nothing is scored."""


def error_named(name: str, message: str) -> RolloutError:
    """Rebuilds an error from its type's name and its message. An unknown name gives a plain `RolloutError`."""
    types = {error.__name__: error for error in RolloutError.__subclasses__()}
    return types.get(name, RolloutError)(message)


@contextlib.contextmanager
def storage_errors(path: Path) -> Iterator[None]:
    """Raises an `OSError` as a `StorageError` that names the path."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        advice = " The disk is full: free some space and run again, and the run resumes." if full else ""
        raise StorageError(f"Cannot use {path}: {error.strerror or error}.{advice}") from None


def describe(error: BaseException, limit: int = 500) -> str:
    """Returns an exception's type and text, shortened to quote in one of our messages."""
    text = shorten(f"{type(error).__name__}: {error}".removesuffix(": "), limit)
    return f"{text}. {open_files_advice()}" if _ran_out_of_files(error) else text


def open_files_advice() -> str:
    """Returns a sentence that gives this process's limit on open files, and how to raise it."""
    return f"The limit is {resource.getrlimit(resource.RLIMIT_NOFILE)[0]} open files: raise it with ulimit -n"


def trace_of(error: BaseException) -> str:
    """Returns the end of an exception's traceback, as text that can be sent."""
    return encodable("".join(traceback.format_exception(error))[-TRACE_CHARACTERS:])


def is_infrastructure(error: BaseException) -> bool:
    """Whether the error is an `InfrastructureError`, a lack of open files, or an exception group that holds either."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(is_infrastructure, error.exceptions))
    return isinstance(error, InfrastructureError) or _ran_out_of_files(error)


def _ran_out_of_files(error: BaseException | None) -> bool:
    """Whether the error or one of its causes is a lack of open files. HTTP clients wrap that error in their own."""
    for _ in range(_CAUSES_FOLLOWED):
        if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
            return True
        if error is not None:
            error = error.__cause__ or error.__context__
    return False


def printable(text: str) -> str:
    """Escapes control characters, so that a prompt's or a model's text cannot act on a terminal or a log."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def encodable(text: str) -> str:
    """Replaces lone surrogates, which cannot be encoded as UTF-8."""
    return text.encode(errors="replace").decode()


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def both_ends(text: str, each: int) -> str:
    """Returns the text without its middle, if it has more than `each` characters for each end."""
    return text if len(text) <= 2 * each else f"{text[:each]} [...] {text[-each:]}"
