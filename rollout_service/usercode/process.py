"""The pool's handle on one process of users' code, which is killed when a call times out and can be restarted."""

import asyncio
import contextlib
import itertools
import math
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from rollout_service import clock, wire
from rollout_service.usercode import lifeline
from rollout_service.usercode.guards import share_mark
from rollout_service.usercode.job import HEADER, SAME_ROW, Assignment, LoadReport, Misstep, Outcome, frame

IMPORT_SECONDS = 300  # for loading the job, which does not count against a call's timeout
START_TRIES = 3
# A sync job does not begin a call that has waited this long behind another. After twice as long without an answer,
# such calls are taken back for other processes, so that a slow call holds up no other.
BEGIN_WITHIN_SECONDS = 0.1
TAKE_BACK_SECONDS = 2 * BEGIN_WITHIN_SECONDS
# An async call is timed inside its process, which harms no other call. The process is killed only when that deadline
# has passed by this much, since its event loop must then be blocked.
ASYNC_GRACE_SECONDS = 1
ASYNC_CHECK_SECONDS = 0.5  # seldom, as there are no calls to take back, only a deadline
NEWEST_CALL_SHARE = 0.1  # in the moving mean of a call's duration
STOPPED = "was stopped"


class CallFailed(Exception):
    """Users' code raised, hung, crashed or returned something unusable.

    `misstep` says which. It is None if the call is not to blame: the pool was closed, the code could not be imported,
    or it raised `InfrastructureError`.
    """

    def __init__(self, message: str, misstep: Misstep | None = None, trace: str = "") -> None:
        super().__init__(message)
        self.misstep = misstep
        self.trace = trace


class ProcessLost(CallFailed):
    """The process died during a call, which may not have been the cause."""


class Culprit(ProcessLost):
    """The process died or hung while this call, among an async job's calls, was the one running."""


class JobRefused(CallFailed):
    """The job's loader raised a `ConfigError`, and this error has its message."""


@dataclass(slots=True)
class PendingCall:
    """A call that has yet to be answered. Its value is plain data, whose shape only the job and its caller know."""

    payload: bytes
    row: bytes
    answer: asyncio.Future[Any] = field(default_factory=lambda: asyncio.get_running_loop().create_future())
    since: float = field(default_factory=clock.now)  # when it was made, or last sent


class Process:
    """The pool's handle on one child. It calls `on_free`, with any calls that it hands back, when it can take more."""

    def __init__(
        self,
        assignment: Assignment,
        spawn: Callable[[socket.socket], lifeline.Supervised],
        on_free: Callable[[list[PendingCall]], None] = lambda _: None,
    ) -> None:
        self._assignment = assignment
        self._spawn = spawn
        self._on_free = on_free
        self._call_numbers = itertools.count()
        self._starting = asyncio.Lock()
        # In the order of sending. None stands for a call that was taken back, until the child says that it left it.
        self._calls: dict[int, PendingCall | None] = {}
        self._reading: asyncio.Task[None] | None = None  # None while there is no child
        self._timer: asyncio.TimerHandle | None = None
        self._last_contact = 0.0  # when a frame last went either way
        self._last_row = b""
        self._closed = False
        self.ready = False
        self.is_async = False
        self.traits: object = None
        self.starts = 0
        self.mean_call_seconds = math.inf  # until one has been timed

    @property
    def open_calls(self) -> int:
        return len(self._calls)

    async def start(self) -> None:
        """Starts the child unless it runs, and waits until it has loaded its job. Raises `CallFailed`."""
        async with self._starting:
            for _ in range(START_TRIES - 1):  # being killed during the import need not be the code's fault
                with contextlib.suppress(ProcessLost):
                    return await self._start_once()
            return await self._start_once()

    def ask(self, payload: bytes, row: bytes = b"") -> asyncio.Future[Any]:
        """Sends one call at once, and returns the future of its answer."""
        call = PendingCall(payload, row)
        self.send([call])
        return call.answer

    def send(self, calls: list[PendingCall]) -> None:
        """Sends a bundle of calls in one write."""
        now = clock.now()
        self._last_contact = now
        frames = []
        for call in calls:
            waits_behind_another = self._calls and not self.is_async
            begin_by = time.monotonic() + BEGIN_WITHIN_SECONDS if waits_behind_another else math.inf
            number = next(self._call_numbers)
            self._calls[number] = call
            call.since = now
            if call.row is self._last_row or not call.row:  # a job that is given no row reads none
                frames.append(frame(number, call.payload, SAME_ROW, begin_by))
            else:
                frames.append(frame(number, call.payload, len(call.row), begin_by))
                frames.append(call.row)
                self._last_row = call.row
        self._writer.writelines(frames)
        if not self._timer:  # nothing can be taken back sooner than this
            self._timer = asyncio.get_running_loop().call_later(2 * self._check_seconds, self._check_deadlines)

    def stop(
        self, cause: str | None = None, blame: type[CallFailed] = ProcessLost, misstep: Misstep | None = None
    ) -> None:
        """Kills the child. Calls that it had begun fail with `blame`, and the others are handed back."""
        if not self._reading:
            return
        self._reading.cancel()
        self._reading = None
        if not self.ready:  # it was still importing
            misstep = None
        self.ready = False
        self._writer.close()
        code = lifeline.kill(self._child)
        cause = cause or f"crashed: {lifeline.how_it_ended(code)}"
        unbegun = self._take_back()
        for number, call in self._calls.items():
            if call and not call.answer.done():
                was_running = number and number in self._mark
                call.answer.set_exception(Culprit(cause, misstep) if was_running else blame(cause, misstep))
        self._calls.clear()
        self._on_free(unbegun)

    def close(self) -> None:
        """Kills the child, and prevents a restart."""
        self._closed = True
        self.stop(STOPPED)

    async def _start_once(self) -> None:
        if self._reading:
            return
        self._last_row = b""
        ours, theirs = socket.socketpair()
        with theirs:
            self._mark = share_mark(ours)
            reader, self._writer = await asyncio.open_connection(sock=ours)
            if self._closed:  # asked after the last wait, so that no child starts unseen by `close`
                self._writer.close()
                raise CallFailed(STOPPED)
            self._child = self._spawn(theirs)
        self._reading = asyncio.create_task(self._read(reader))
        try:
            report = msgspec.convert(await self.ask(wire.encode(self._assignment)), LoadReport)
            if report.refusal is not None:
                raise JobRefused(report.refusal)
        except BaseException:
            self.stop(STOPPED)
            raise
        self.is_async = report.is_async
        self.traits = report.traits
        self.ready = True
        self.starts += 1
        self.mean_call_seconds = math.inf

    async def _read(self, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                number, payload_size, _, _ = HEADER.unpack(await reader.readexactly(HEADER.size))
                self._on_outcome(number, wire.decode(await reader.readexactly(payload_size), Outcome))
        self.stop(misstep="crash")

    def _on_outcome(self, number: int, outcome: Outcome) -> None:
        call = self._calls.pop(number)
        self._last_contact = clock.now()
        if outcome.begun:
            self._record_duration(outcome.seconds)
        if call and not outcome.begun:
            self._on_free([call])
            return
        if call and not call.answer.done():
            if outcome.error:
                call.answer.set_exception(CallFailed(outcome.error, outcome.misstep, outcome.trace))
            else:
                call.answer.set_result(outcome.value)
        if self.is_async or not self._calls:
            self._on_free([])

    def _record_duration(self, seconds: float) -> None:
        if self.mean_call_seconds == math.inf:
            self.mean_call_seconds = seconds
        else:
            self.mean_call_seconds += NEWEST_CALL_SHARE * (seconds - self.mean_call_seconds)

    def _take_back(self) -> list[PendingCall]:
        """Withdraws the calls that have not begun: all but the first of a sync job, and none of an async one."""
        if self.is_async:
            return []
        unbegun = []
        for number, call in list(self._calls.items())[1:]:
            if call:
                unbegun.append(call)
                self._calls[number] = None
        return unbegun

    @property
    def _check_seconds(self) -> float:
        return ASYNC_CHECK_SECONDS if self.is_async else BEGIN_WITHIN_SECONDS

    def _check_deadlines(self) -> None:
        self._timer = None
        if not self._calls:
            return
        timeout = self._assignment.timeout if self.ready else IMPORT_SECONDS
        oldest = next(iter(self._calls.values()))
        if self.is_async and self.ready and oldest:
            waited = clock.now() - oldest.since
            overdue = waited > timeout + ASYNC_GRACE_SECONDS
            blame: type[CallFailed] = ProcessLost  # any of its calls may have blocked the loop
        else:
            waited = clock.now() - self._last_contact
            overdue = waited > timeout
            blame = CallFailed
        if overdue:
            self.stop(f"did not return within {timeout:g} s", blame, "timeout")
            return
        self._timer = asyncio.get_running_loop().call_later(self._check_seconds, self._check_deadlines)
        if waited > TAKE_BACK_SECONDS:
            unbegun = self._take_back()
            if unbegun:
                self._on_free(unbegun)
