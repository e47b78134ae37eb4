"""A pool of processes for code that may raise, hang or crash. Each call ends in a value or in `CallFailed`.

A job that keeps no state is used through `call`, which any process may answer. One that does is used through `pin`.
"""

import asyncio
import contextlib
import itertools
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import AsyncIterator, Mapping
from typing import Any

from rollout_service import clock
from rollout_service.errors import ConfigError
from rollout_service.usercode import lifeline
from rollout_service.usercode.job import SPARE_DAEMONS, Assignment, JobLoader
from rollout_service.usercode.loading import import_path
from rollout_service.usercode.output import OutputLog
from rollout_service.usercode.process import STOPPED, CallFailed, Culprit, JobRefused, PendingCall, Process, ProcessLost
from rollout_service.usercode.variables import without_our_secrets

CALLS_AT_ONCE = 64  # the most that one process is sent, whether side by side or as a bundle
# Calls are gathered for at least this long, and sent this much work at a time. Waking a process costs more than most.
BUNDLE_SECONDS = 0.01
GROW_AFTER_SECONDS = 0.25  # a process is added once a call has waited this long, beyond the time for gathering
SETTLE_POLL_SECONDS = 0.02
LOSSES_BEFORE_ISOLATION = 3  # of shared processes, for work that was not seen to cause them


class PinnedProcess:
    """A handle for a series of calls to one process. It fails once that process dies, since its state is lost."""

    def __init__(self, subject: str, process: Process) -> None:
        self._subject = subject
        self._process = process
        self._starts = process.starts

    async def call(self, payload: bytes, row: bytes = b"") -> Any:
        """Sends one call at once, with no retry. Raises `Culprit`, `ProcessLost` or a plain `CallFailed`."""
        if not self._alive:
            raise ProcessLost(f"{self._subject}'s process was lost")
        try:
            return await self._process.ask(payload, row)
        except CallFailed as error:
            raise type(error)(f"{self._subject} {error}", error.misstep, error.trace) from None

    def notify(self, payload: bytes) -> None:
        """Makes a call whose answer nobody waits for, if the process lives."""
        if self._alive:
            self._process.ask(payload).cancel()

    @property
    def _alive(self) -> bool:
        return self._process.ready and self._process.starts == self._starts


class ProcessPool:
    """Up to `size` processes, started on demand, each of which runs the job that `job(**arguments)` makes.

    `arguments` must be plain data, `timeout` is for one call, and `subject` begins each error message. The
    processes print to `log`, or else to our standard error. By default their `variables` are ours, without the
    service's own secrets. All that a process starts ends with it, but `spare_daemons` spares what has left its process
    group.
    """

    def __init__(
        self,
        *,
        subject: str,
        job: JobLoader,
        arguments: dict[str, object],
        size: int,
        timeout: float,
        log: OutputLog | None = None,
        variables: Mapping[str, str] | None = None,
        spare_daemons: bool = False,
    ) -> None:
        self._subject = subject
        self._size = size
        self._assignment = Assignment(
            loader=f"{job.__module__}:{job.__qualname__}",
            arguments=arguments,
            import_path=import_path(),
            timeout=timeout,
        )
        self._variables = without_our_secrets() if variables is None else variables
        self._log = log
        self._flags = [SPARE_DAEMONS] if spare_daemons else []
        self._shared = [Process(self._assignment, self._spawn, self._on_free)]
        # One more process, which serves one caller at a time, so that a crash there has only one cause.
        self._isolated = Process(self._assignment, self._spawn)
        self._isolated_lock = asyncio.Lock()
        self._pin_numbers = itertools.count()
        self._backlog: deque[PendingCall] = deque()
        self._starting: dict[Process, asyncio.Task[None]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._closed = False
        self.gather_seconds = BUNDLE_SECONDS  # how long a call may wait for others to be sent with

    @property
    def traits(self) -> object:
        """The job's `traits` as plain data, once the pool has started."""
        return self._shared[0].traits

    async def start(self) -> None:
        """Starts the first process. Raises `ConfigError` if the job cannot be loaded."""
        try:
            await self._shared[0].start()
        except JobRefused as error:
            raise ConfigError(str(error)) from None
        except CallFailed as error:
            raise ConfigError(f"While being imported, {self._subject} {error}.") from None

    async def call(self, payload: bytes, row: bytes = b"") -> Any:
        """Returns the job's answer as plain data, from any process. The call is retried if its process dies."""
        try:
            return await self._call_until_blamed(payload, row)
        except CallFailed as error:
            raise CallFailed(f"{self._subject} {error}", error.misstep, error.trace) from None

    @contextlib.asynccontextmanager
    async def pin(self, *, alone: bool) -> AsyncIterator[PinnedProcess]:
        """Lends one process of an async job: a shared one, by round robin, or with `alone` one that is not shared."""
        index = next(self._pin_numbers) % self._size
        async with self._isolated_lock if alone else contextlib.nullcontext():
            if self._closed:
                raise CallFailed(f"{self._subject} {STOPPED}")
            while not alone and len(self._shared) <= index:
                self._add_process()
            process = self._isolated if alone else self._shared[index]
            try:
                await asyncio.shield(process.start())  # others may be waiting for the same start
            except CallFailed as error:
                raise CallFailed(f"{self._subject} {error}") from None
            assert process.is_async, "a sync job's waiting calls are handed to other processes"
            yield PinnedProcess(self._subject, process)

    async def settle(self, seconds: float) -> None:
        """Waits up to this long for the calls that have been sent to finish."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and any(process.open_calls for process in self._processes):
            await asyncio.sleep(SETTLE_POLL_SECONDS)

    def close(self) -> None:
        """Kills the processes. Calls that are open fail, and so do later ones."""
        self._closed = True
        for task in self._starting.values():
            task.cancel()
        for process in self._processes:
            process.close()
        for call in self._take(len(self._backlog)):
            call.answer.set_exception(CallFailed(STOPPED))

    @property
    def _processes(self) -> list[Process]:
        return [*self._shared, self._isolated]

    def _spawn(self, link: socket.socket) -> lifeline.Supervised:
        # With -P, files in the working directory cannot shadow the modules that the child itself imports.
        command = [sys.executable, "-P", "-m", "rollout_service.usercode.child", *self._flags]
        stderr = subprocess.PIPE if self._log else None
        child = lifeline.spawn_kept(command, env=self._variables, stdout=link.fileno(), stderr=stderr)
        if self._log and child.stderr:
            self._log.follow(child.stderr)
        return child

    def _add_process(self) -> None:
        self._shared.append(Process(self._assignment, self._spawn, self._on_free))

    def _submit(self, payload: bytes, row: bytes) -> asyncio.Future[Any]:
        if self._closed:
            raise CallFailed(STOPPED)
        call = PendingCall(payload, row)
        self._backlog.append(call)
        self._dispatch_in(max(self.gather_seconds, BUNDLE_SECONDS))
        return call.answer

    async def _call_until_blamed(self, payload: bytes, row: bytes) -> Any:
        """Retries a call whose process dies, at last in a process of its own, where no other call can be the cause.

        A sync job runs one call at a time anyway, so its call is retried only once.
        """
        for _ in range(LOSSES_BEFORE_ISOLATION):
            try:
                return await self._submit(payload, row)
            except Culprit:
                break
            except ProcessLost:
                if not self._shared[0].is_async:
                    return await self._submit(payload, row)
        async with self._isolated_lock:
            await self._isolated.start()
            return await self._isolated.ask(payload, row)

    def _on_free(self, unbegun: list[PendingCall]) -> None:
        self._backlog.extendleft(reversed(unbegun))
        self._dispatch()

    def _dispatch_in(self, seconds: float) -> None:
        if not self._timer:
            self._timer = asyncio.get_running_loop().call_later(seconds, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self._dispatch()

    def _dispatch(self) -> None:
        if not self._backlog or self._closed:
            return
        for process in self._shared:
            calls = self._take(_calls_to_send(process))
            if calls:
                process.send(calls)
        if self._backlog:
            self._start_more()
            self._dispatch_in(BUNDLE_SECONDS)

    def _take(self, most: int) -> list[PendingCall]:
        """Removes and returns the backlog's oldest calls, and skips any that were cancelled."""
        calls: list[PendingCall] = []
        while self._backlog and len(calls) < most:
            call = self._backlog.popleft()
            if not call.answer.done():
                calls.append(call)
        return calls

    def _start_more(self) -> None:
        """Restarts the processes that died, and adds one at a time while calls have to wait."""
        waited = clock.now() - self._backlog[0].since
        backed_up = waited > GROW_AFTER_SECONDS + self.gather_seconds
        if backed_up and len(self._shared) < self._size and not self._starting:
            self._add_process()
        for process in self._shared:
            if not process.ready and process not in self._starting:
                self._starting[process] = asyncio.create_task(self._start_for_backlog(process))

    async def _start_for_backlog(self, process: Process) -> None:
        try:
            await process.start()
        except CallFailed as error:  # its code could be imported before, and the calls must not wait for ever
            for call in self._take(1):
                call.answer.set_exception(CallFailed(str(error)))
        finally:
            del self._starting[process]


def _calls_to_send(process: Process) -> int:
    """Returns how many calls a process can take now. An idle sync job gets about `BUNDLE_SECONDS` of work."""
    if not process.ready:
        return 0
    if process.is_async:
        return CALLS_AT_ONCE - process.open_calls
    if process.open_calls:
        return 0
    call_seconds = max(process.mean_call_seconds, BUNDLE_SECONDS / CALLS_AT_ONCE)
    return max(int(BUNDLE_SECONDS / call_seconds), 1)
