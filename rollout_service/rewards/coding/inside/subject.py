"""The tests' handle on the process with the model's code, and the reporting of their verdict."""

import builtins
import contextlib
import json
import os
import signal
import sys
import time
import warnings
from typing import IO, Any, NoReturn

from rollout_service.rewards.coding.inside.codec import TESTS_MODULE
from rollout_service.rewards.coding.inside.link import Channel, ObjectLink

NOTE_CHARACTERS = 200
_EXIT_SECONDS = 1  # for a process that has closed its socket to end


class Subject:
    """The tests' handle on the process with the model's code. That code starts when the tests first need it."""

    has_tests = True

    def __init__(self, job: dict[str, Any], pid: int, channel: Channel, outputs: list[IO[bytes]]) -> None:
        self._job = job
        self._pid = pid
        self._channel = channel
        self._outputs = outputs
        self._report = os.dup(1)
        self._module: Any = None
        self.has_begun = False  # until then, nothing that goes wrong is the model's doing
        self.has_raised = False
        self.has_exited = False  # by `SystemExit`, which a test may expect
        self.may_stop_iteration = False

    def module(self) -> Any:
        """Returns a proxy of the code's module. Code that cannot be loaded fails at once, whatever the tests catch."""
        if not self.has_begun:
            self._begin(is_program=False)
            try:
                self._module = ObjectLink(self._channel, self).ask("load", self._classes())
            except BaseException as error:
                self.fail(error)
        return self._module

    def output_for(self, given: str) -> str:
        """Runs the code as a program on this input, and returns what it prints. An exit code other than 0 fails it."""
        if not self.has_begun:
            self._begin(is_program=True)
        for file in self._outputs:
            os.ftruncate(file.fileno(), 0)
            os.lseek(file.fileno(), 0, os.SEEK_SET)
        self._channel.send(given)
        if code := self._channel.receive():
            self.end("failed", self._why_it_ended(code))
        return self._written(0)

    def fail(self, error: BaseException) -> NoReturn:
        """Ends the tests because of an exception. The code is to blame if it has started, and otherwise the row."""
        if isinstance(error, SystemExit) and self.has_exited:
            self.end("failed", self._why_it_ended(error.code or 0))
        self.end("failed" if self.has_begun else "broken", describe(error))

    def end(self, verdict: str, note: str = "") -> NoReturn:
        """Reports `passed`, `failed` or `broken`, and exits. A password keeps the model's code from forging this."""
        os.write(self._report, f"\n{self._job['password']}{json.dumps([verdict, note[:NOTE_CHARACTERS]])}\n".encode())
        os._exit(0)

    def printed(self) -> list[str]:
        return []

    def show(self, printed: list[str]) -> None:
        for stream, text in zip((sys.stdout, sys.stderr), printed, strict=True):
            if text:
                stream.write(text)

    def serve(self, request: str, *args: Any) -> Any:
        return _SERVICES[request](*args)

    def raised(self, error: BaseException, operation: str) -> BaseException:
        self.has_raised |= operation != "getattr"
        self.has_exited |= isinstance(error, SystemExit)
        if isinstance(error, StopIteration) and operation != "special" and not self.may_stop_iteration:
            return RuntimeError("the code raised StopIteration")  # which would end a `map` over the tests in silence
        return error

    def lost(self, error: Exception) -> NoReturn:
        if isinstance(error, EOFError | OSError):
            deadline = time.monotonic() + _EXIT_SECONDS
            while time.monotonic() < deadline:
                pid, status = os.waitpid(self._pid, os.WNOHANG)
                if pid:
                    self.end("failed", self._why_it_ended(os.waitstatus_to_exitcode(status)))
                time.sleep(0.002)
        self.end("failed", f"a value could not be passed between the code and the tests: {describe(error)}")

    def _classes(self) -> dict[str, type]:
        """Returns the classes that the tests have defined for the code to use, such as a `ListNode`."""
        return {
            name: kind
            for name, kind in vars(sys.modules[TESTS_MODULE]).items()
            if type(kind) is type and kind.__module__ == TESTS_MODULE and "__init__" in vars(kind)
            if not any(member.startswith("test") for member in dir(kind))
        }

    def _begin(self, *, is_program: bool) -> None:
        self.has_begun = True
        self._channel.send(self._job["code"] | {"is_program": is_program})

    def _written(self, stream: int) -> str:
        descriptor = self._outputs[stream].fileno()
        size = min(os.fstat(descriptor).st_size, self._job["code"]["file_bytes"])
        return os.pread(descriptor, size, 0).decode(errors="replace")

    def _why_it_ended(self, code: object) -> str:
        if code == -signal.SIGXFSZ:
            return f"it wrote more than {self._job['code']['file_bytes']} bytes"
        last_line = self._written(1).strip().rpartition("\n")[2]
        return last_line if code == 1 and last_line else f"it exited with code {code} before the tests had passed"


# Each is looked up when it is asked for, since a test may have replaced it.
_SERVICES: dict[str, Any] = {
    "input": lambda *prompt: builtins.input(*prompt),
    "read": lambda size: sys.stdin.read(size),
    "readline": lambda size: sys.stdin.readline(size),
    "warn": lambda text, category: warnings.warn(str(text), category, stacklevel=1),
}


def describe(error: BaseException) -> str:
    """Returns an exception's class and message, or only its class if the model's code raises while giving that."""
    with contextlib.suppress(Exception):
        return f"{type(error).__name__}: {error}".removesuffix(": ")
    return type(error).__name__
