"""One process that runs users' code. It is killed when a call is overdue, and can be started again."""

import asyncio
import contextlib
import itertools
import math
import os
import socket
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from rollout_service import wire
from rollout_service.config.schema import Config
from rollout_service.errors import ConfigError
from rollout_service.usercode import lifeline
from rollout_service.usercode.calls import HEADER, SAME_ROW, Assignment, Outcome, Traits, frame
from rollout_service.usercode.loading import IMPORT_PATH_VARIABLE

IMPORT_SECONDS = 300
START_TRIES = 3
LINE_SECONDS = 0.1  # a call that has waited this long behind another is handed back


class CallFailed(Exception):
    pass


class ProcessLost(CallFailed):
    """The call may not be to blame."""


@dataclass(slots=True)
class PendingCall:
    payload: bytes
    row: bytes
    answer: asyncio.Future[Any]
    since: float

    @classmethod
    def of(cls, payload: bytes, row: bytes) -> "PendingCall":
        return cls(payload, row, asyncio.get_running_loop().create_future(), time.monotonic())


def assignment_of(
    config: Config, job: Literal["reward", "filters", "environment"], timeout: float, index: int = 0
) -> Assignment:
    import_path = [os.getcwd(), *sys.path, *os.environ.get(IMPORT_PATH_VARIABLE, "").split(os.pathsep)]
    return Assignment(config.model_dump_json(), job, index, import_path, timeout)


def import_failure(label: str, error: CallFailed) -> ConfigError:
    ours = str(error).startswith(("rewards.", "filters.", "environment:"))
    return ConfigError(str(error) if ours else f"While being imported, {label} {error}.")


class Process:
    """`freed` is called whenever it may take more, with the calls that it hands back unbegun."""

    def __init__(self, assignment: Assignment, freed: Callable[[list[PendingCall]], None] = lambda _: None) -> None:
        self._assignment = assignment
        self._freed = freed
        self._numbers = itertools.count()
        self._starting = asyncio.Lock()
        self._calls: dict[
            int, PendingCall | None
        ] = {}  # in order. None: handed back, though the process has yet to say so
        self._reading: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._heard_at = 0.0
        self._last_row = b""
        self.traits = Traits()
        self.ready = False
        self.starts = 0
        self.mean_seconds = math.inf  # of a call

    @property
    def load(self) -> int:
        return len(self._calls)

    @property
    def _look_seconds(self) -> float:
        """An async function has no line to hand back, only a deadline."""
        return 0.5 if self.traits.is_async else LINE_SECONDS

    async def start(self) -> None:
        async with self._starting:
            for _ in range(START_TRIES - 1):  # being killed during the import need not be the code's fault
                with contextlib.suppress(ProcessLost):
                    return await self._start_once()
            return await self._start_once()

    def ask(self, payload: bytes, row: bytes = b"") -> asyncio.Future[Any]:
        self.send([call := PendingCall.of(payload, row)])
        return call.answer

    def send(self, calls: list[PendingCall]) -> None:
        self._heard_at = now = time.monotonic()
        frames = []
        for call in calls:
            begin_by = now + LINE_SECONDS if self._calls and not self.traits.is_async else math.inf
            self._calls[number := next(self._numbers)] = call
            call.since = now
            if call.row is self._last_row or not call.row:  # a job that is given no row reads none
                frames.append(frame(number, call.payload, SAME_ROW, begin_by))
            else:
                frames += frame(number, call.payload, len(call.row), begin_by), call.row
                self._last_row = call.row
        self._writer.writelines(frames)
        self._timer = self._timer or asyncio.get_running_loop().call_later(2 * self._look_seconds, self._look)

    def stop(self, cause: str | None = None, blame: type[CallFailed] = ProcessLost) -> None:
        if not self._reading:
            return
        self._reading.cancel()
        self._reading = None
        self.ready = False
        self._writer.close()
        lifeline.kill(self._child)
        unbegun = self._take_back()
        for call in self._calls.values():
            if call and not call.answer.done():
                call.answer.set_exception(blame(cause or f"crashed: {lifeline.how_it_ended(self._child.returncode)}"))
        self._calls.clear()
        self._freed(unbegun)

    async def _start_once(self) -> None:
        if self._reading:
            return
        self._last_row = b""
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", "rollout_service.usercode.child"]
            self._child = lifeline.spawn(command, stdout=theirs.fileno())
        reader, self._writer = await asyncio.open_connection(sock=ours)
        self._reading = asyncio.create_task(self._read(reader))
        try:
            self.traits = msgspec.convert(await self.ask(wire.encode(self._assignment)), Traits)
        except BaseException:
            self.stop("was stopped")
            raise
        self.ready = True
        self.starts = self.starts + 1
        self.mean_seconds = math.inf

    async def _read(self, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                number, length, _, _ = HEADER.unpack(await reader.readexactly(HEADER.size))
                self._answered(number, wire.decode(await reader.readexactly(length), Outcome))
        self.stop()

    def _answered(self, number: int, outcome: Outcome) -> None:
        call = self._calls.pop(number)
        self._heard_at = time.monotonic()
        if outcome.begun:
            known = self.mean_seconds if self.mean_seconds < math.inf else outcome.seconds
            self.mean_seconds = 0.9 * known + 0.1 * outcome.seconds
        if call and outcome.begun and not call.answer.done():
            if outcome.error:
                call.answer.set_exception(CallFailed(outcome.error))
            else:
                call.answer.set_result(outcome.value)
        if (call and not outcome.begun) or not self._calls or self.traits.is_async:
            self._freed([call] if call and not outcome.begun else [])

    def _take_back(self) -> list[PendingCall]:
        """A sync function runs the first call. The others have not begun."""
        numbers = [] if self.traits.is_async else list(self._calls)[1:]
        calls = [call for number in numbers if (call := self._calls[number])]
        self._calls |= dict.fromkeys(numbers)
        return calls

    def _look(self) -> None:
        self._timer = None
        if not self._calls:
            return
        is_async = self.traits.is_async and self.ready
        first = next(iter(self._calls.values()))
        waited = time.monotonic() - (first.since if is_async and first else self._heard_at)
        limit = self._assignment.timeout if self.ready else IMPORT_SECONDS
        # An async function is timed inside the process; ours is the deadline for one that blocks its loop.
        if waited > limit + is_async:
            self.stop(f"did not return within {limit:g} s", ProcessLost if is_async else CallFailed)
            return
        self._timer = asyncio.get_running_loop().call_later(self._look_seconds, self._look)
        if waited > 2 * LINE_SECONDS and (unbegun := self._take_back()):
            self._freed(unbegun)
