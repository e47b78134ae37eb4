"""A pool of processes for code that may raise, hang or crash. Each call ends in a value or in `CallFailed`."""

import asyncio
import contextlib
import itertools
import os
import socket
import sys
from typing import Any

from rollout_service import wire
from rollout_service.config.schema import Config
from rollout_service.errors import ConfigError
from rollout_service.processes import lifeline
from rollout_service.rewards.child import Assignment, Outcome, frame, read_frame
from rollout_service.rewards.functions import IMPORT_PATH_VARIABLE

IMPORT_SECONDS = 300
START_TRIES = 3
ASYNC_CALLS = 64  # at once, in each process
GROW_AFTER_SECONDS = 0.25


class CallFailed(Exception):
    pass


class _ProcessLost(CallFailed):
    """The call may not be to blame."""


class _Process:
    """One process, which is started again when it has died."""

    def __init__(self, assignment: Assignment) -> None:
        self._assignment, self._numbers, self._starting = assignment, itertools.count(), asyncio.Lock()
        self._calls: dict[int, asyncio.Future[Outcome]] = {}
        self._reading: asyncio.Task[None] | None = None
        self.is_async = self.needs_answer = False

    async def start(self) -> None:
        async with self._starting:
            for _ in range(START_TRIES - 1):  # being killed during the import need not be the code's fault
                with contextlib.suppress(_ProcessLost):
                    return await self._start_once()
            return await self._start_once()

    async def _start_once(self) -> None:
        if self._reading:
            return
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", "rollout_service.rewards.child"]
            self._child = lifeline.spawn(command, stdout=theirs.fileno())
        reader, self._writer = await asyncio.open_connection(sock=ours)
        self._reading = asyncio.create_task(self._read(reader))
        try:
            self.is_async, self.needs_answer = await self._ask(wire.encode(self._assignment), IMPORT_SECONDS)
        except BaseException:
            self.stop("was stopped")
            raise

    async def call(self, payload: bytes) -> Any:
        await self.start()
        # An async function is timed inside the process; ours is the deadline for one that blocks its loop.
        return await self._ask(payload, self._assignment.timeout + self.is_async)

    def stop(self, cause: str | None = None) -> None:
        if not self._reading:
            return
        self._reading.cancel()
        self._reading = None
        self._writer.close()
        lifeline.kill(self._child)
        for call in self._calls.values():
            if not call.done():
                call.set_exception(_ProcessLost(cause or f"crashed: {lifeline.how_it_ended(self._child.returncode)}"))

    async def _ask(self, payload: bytes, timeout: float) -> Any:
        number, child = next(self._numbers), self._child
        self._calls[number] = asyncio.get_running_loop().create_future()
        self._writer.write(frame(number, payload))
        try:
            async with asyncio.timeout(timeout):
                outcome = await self._calls[number]
        except TimeoutError:
            cause = f"did not return within {timeout - self.is_async:g} s"
            if child is self._child:
                self.stop(cause)
            raise (_ProcessLost if self.is_async else CallFailed)(cause) from None
        finally:
            del self._calls[number]
        if outcome.error:
            raise CallFailed(outcome.error)
        return outcome.value

    async def _read(self, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                number, payload = await read_frame(reader)
                if (call := self._calls.get(number)) and not call.done():
                    call.set_result(wire.decode(payload, Outcome))
        self.stop()


class Sandbox:
    """Runs the reward with this index, or the filter chain. It adds processes while calls have to wait."""

    def __init__(self, config: Config, reward: int | None) -> None:
        entries = config.filters if reward is None else [config.rewards[reward]]
        self.label = "the filter chain" if reward is None else f"the reward {entries[0].label}"
        self._most = 4 if reward is None else config.rewards[reward].processes
        usual = min(60, config.budget.stall_seconds / 2)  # so that a call that hangs fails before the run stalls
        timeout = max((entry.timeout_seconds or usual for entry in entries), default=usual)
        import_path = [os.getcwd(), *sys.path, *os.environ.get(IMPORT_PATH_VARIABLE, "").split(os.pathsep)]
        self._assignment = Assignment(config.model_dump_json(), reward, import_path, timeout)
        self._processes = [_Process(self._assignment)]
        self._retries, self._retrying = _Process(self._assignment), asyncio.Lock()
        self._seats: asyncio.Queue[_Process] = asyncio.Queue()
        self._waiting_since: dict[object, float] = {}
        self._growing: asyncio.Task[None] | None = None
        self._calls: set[asyncio.Task[Any]] = set()
        self._open = False

    @property
    def needs_answer(self) -> bool:
        return self._processes[0].needs_answer

    async def start(self) -> None:
        try:
            await self._processes[0].start()
        except CallFailed as error:
            ours = str(error).startswith(("rewards.", "filters."))
            raise ConfigError(str(error) if ours else f"While being imported, {self.label} {error}.") from None
        if not self._open:
            self._open = True
            self._add_seats(self._processes[0])
            self._growing = asyncio.create_task(self._grow())

    async def call(self, payload: bytes) -> Any:
        self._waiting_since[ticket := object()] = asyncio.get_running_loop().time()
        try:
            process = await self._seats.get()
        finally:
            del self._waiting_since[ticket]
        # A cancelled call still runs in its process, so it keeps its seat until it ends.
        self._calls.add(call := asyncio.create_task(self._call_on(process, payload)))
        call.add_done_callback(self._calls.discard)
        result = await asyncio.shield(call)
        if isinstance(result, CallFailed):
            raise CallFailed(f"{self.label} {result}")
        return result

    def close(self) -> None:
        for task in filter(None, [self._growing, *self._calls]):
            task.cancel()
        for process in [*self._processes, self._retries]:
            process.stop()

    async def _call_on(self, process: _Process, payload: bytes) -> Any:
        try:
            try:
                return await process.call(payload)
            except _ProcessLost:  # once more, with no other call in the process to share the blame
                if not process.is_async:
                    return await process.call(payload)
                async with self._retrying:
                    return await self._retries.call(payload)
        except CallFailed as error:
            return error
        finally:
            self._seats.put_nowait(process)

    def _add_seats(self, process: _Process) -> None:
        for _ in range(ASYNC_CALLS if process.is_async else 1):
            self._seats.put_nowait(process)

    async def _grow(self) -> None:
        while len(self._processes) < self._most:
            await asyncio.sleep(GROW_AFTER_SECONDS)
            now = asyncio.get_running_loop().time()
            if now - next(iter(self._waiting_since.values()), now) > GROW_AFTER_SECONDS:
                self._processes.append(process := _Process(self._assignment))
                with contextlib.suppress(CallFailed):  # its first call tries again, and reports the cause
                    await process.start()
                self._add_seats(process)
