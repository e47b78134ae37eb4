"""A pool of processes for code that may raise, hang or crash. Each call ends in a value or in `CallFailed`."""

import asyncio
import time
from collections import deque
from typing import Any

from rollout_service.config.schema import Config
from rollout_service.usercode.calls import Traits
from rollout_service.usercode.process import (
    CallFailed,
    PendingCall,
    Process,
    ProcessLost,
    assignment_of,
    import_failure,
)

CALLS_AT_ONCE = 64  # in each process
# Calls are gathered for at least this long, and sent this much work at a time. Waking a process costs more than most.
BUNDLE_SECONDS = 0.01
GROW_AFTER_SECONDS = 0.25


class ProcessPool:
    """Runs the reward with this index, or the filter chain. It adds processes while calls have to wait."""

    def __init__(self, config: Config, reward: int | None) -> None:
        entries = config.filters if reward is None else [config.rewards[reward]]
        self.label = "the filter chain" if reward is None else f"the reward {entries[0].label}"
        self._most = 4 if reward is None else config.rewards[reward].processes
        timeout = max((entry.timeout_seconds or config.call_seconds for entry in entries), default=config.call_seconds)
        self._assignment = assignment_of(config, "filters" if reward is None else "reward", timeout, reward or 0)
        self._processes = [Process(self._assignment, self._freed)]
        self._retries = Process(self._assignment)
        self._retrying = asyncio.Lock()
        self._waiting: deque[PendingCall] = deque()
        self._starts: dict[Process, asyncio.Task[None]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self.gather_seconds = BUNDLE_SECONDS

    @property
    def traits(self) -> Traits:
        return self._processes[0].traits

    async def start(self) -> None:
        try:
            await self._processes[0].start()
        except CallFailed as error:
            raise import_failure(self.label, error) from None

    async def call(self, payload: bytes, row: bytes = b"") -> Any:
        try:
            try:
                return await self._submit(payload, row)
            except ProcessLost:  # once more, with no other call to share the blame
                if not self.traits.is_async:
                    return await self._submit(payload, row)
                async with self._retrying:
                    await self._retries.start()
                    return await self._retries.ask(payload, row)
        except CallFailed as error:
            raise CallFailed(f"{self.label} {error}") from None

    def close(self) -> None:
        self._most = 0
        for task in self._starts.values():
            task.cancel()
        for process in [*self._processes, self._retries]:
            process.stop()

    def _submit(self, payload: bytes, row: bytes) -> asyncio.Future[Any]:
        self._waiting.append(call := PendingCall.of(payload, row))
        self._dispatch_in(max(self.gather_seconds, BUNDLE_SECONDS))
        return call.answer

    def _freed(self, unbegun: list[PendingCall]) -> None:
        self._waiting.extendleft(reversed(unbegun))
        self._dispatch()

    def _dispatch_in(self, seconds: float) -> None:
        def due() -> None:
            self._timer = None
            self._dispatch()

        self._timer = self._timer or asyncio.get_running_loop().call_later(seconds, due)

    def _dispatch(self) -> None:
        if not self._waiting or not self._most:
            return
        for process in self._processes:
            if process.ready and (calls := self._take(self._room_in(process))):
                process.send(calls)
        if not self._waiting:
            return
        backed_up = time.monotonic() - self._waiting[0].since > GROW_AFTER_SECONDS + self.gather_seconds
        if backed_up and len(self._processes) < self._most and not self._starts:
            self._processes.append(Process(self._assignment, self._freed))
        for process in self._processes:
            if not process.ready and process not in self._starts:
                self._starts[process] = asyncio.create_task(self._start(process))
        self._dispatch_in(BUNDLE_SECONDS)

    @staticmethod
    def _room_in(process: Process) -> int:
        if process.traits.is_async:
            return CALLS_AT_ONCE - process.load
        return 0 if process.load else max(int(BUNDLE_SECONDS / max(process.mean_seconds, BUNDLE_SECONDS / 64)), 1)

    def _take(self, most: int) -> list[PendingCall]:
        calls: list[PendingCall] = []
        while self._waiting and len(calls) < most:
            if not (call := self._waiting.popleft()).answer.done():
                calls.append(call)
        return calls

    async def _start(self, process: Process) -> None:
        try:
            await process.start()
        except CallFailed as error:  # its code could be imported before, and the calls must not wait for ever
            for call in self._take(1):
                call.answer.set_exception(CallFailed(str(error)))
        finally:
            del self._starts[process]
