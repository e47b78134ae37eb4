"""Watches an engine's open requests: it reads the engine's load, and aborts those that `Progress` doubts."""

import asyncio
import contextlib

from rollout_service import clock
from rollout_service.engines.engine import MAX_TIMEOUT_SECONDS, Engine
from rollout_service.engines.errors import EngineFault, Refusal
from rollout_service.engines.tokens.backend import Backend, Segment, SegmentRequest

CHECKS_IN_A_TIMEOUT = 8
FIRST_READING_SECONDS = 0.1


class Monitor:
    """Sends an engine's requests for tokens, and times them out. Each `connect` makes a new one."""

    def __init__(self, engine: Engine, backend: Backend) -> None:
        self._engine = engine
        self._backend = backend
        self._clock = engine.clock
        self._timeout = engine.timeout
        self._progress = engine.progress
        self._waits: dict[str, asyncio.Timeout] = {}
        self._watching: asyncio.Task[None] | None = None
        self._aborts: set[asyncio.Task[None]] = set()

    async def generate(self, request: SegmentRequest, empty_replies: int) -> Segment:
        """Sends one request. `empty_replies` counts the replies with no tokens that its sample has just had."""
        rid = request.id
        tokens = 0
        self._progress.sent(rid, request.max_new_tokens, empty_replies, self._clock.now())
        if not self._watching or self._watching.done():
            self._watching = asyncio.create_task(self._watch())
        try:
            async with asyncio.timeout(None) as self._waits[rid]:
                segment = await self._backend.generate(request)
            tokens = len(segment.ids)
            return segment
        except TimeoutError:
            self.abort(rid)
            raise EngineFault(f"a request got no reply, nor one to its abort in {self._timeout:g} s") from None
        except asyncio.CancelledError:
            self.abort(rid)  # a server takes seconds to notice a closed connection
            raise
        finally:
            del self._waits[rid]
            self._progress.ended(rid, tokens, self._clock.now())

    def abort(self, rid: str) -> None:
        """Makes a request come back with the tokens that it has."""

        async def send() -> None:
            with contextlib.suppress(EngineFault, Refusal, TimeoutError):
                async with clock.timeout(min(self._timeout, MAX_TIMEOUT_SECONDS)):
                    await self._backend.abort(rid)

        if rid in self._waits:
            self._progress.aborted(rid, self._clock.now())
            task = asyncio.create_task(send())
            self._aborts.add(task)
            task.add_done_callback(self._aborts.discard)

    async def _watch(self) -> None:
        """Checks on the open requests until there are none. Another task reads the load, since that may hang."""
        reading = asyncio.create_task(self._read())
        try:
            while True:
                await asyncio.sleep(min(self._timeout / CHECKS_IN_A_TIMEOUT, 1))
                if not self._progress:
                    return
                if not self._clock.halted:  # an abort during an update would lose its request's latest tokens
                    self._act_on_doubts()
        finally:
            reading.cancel()

    def _act_on_doubts(self) -> None:
        for rid in self._progress.lost(self._clock.now()):
            if not self._waits[rid].expired():
                self._waits[rid].reschedule(0)
        for rid in self._progress.in_doubt(self._clock.now()):
            self.abort(rid)

    async def _read(self) -> None:
        seconds = FIRST_READING_SECONDS
        while True:
            await asyncio.sleep(min(seconds, self._timeout / CHECKS_IN_A_TIMEOUT))
            if self._clock.halted or not self._progress:
                continue
            try:
                async with clock.timeout(self._timeout):
                    reading = await self._backend.read_load()
            except (EngineFault, Refusal, TimeoutError):
                seconds = 1  # without readings, each request has its own timeout
                continue
            if not self._clock.halted:  # a server's counts are wrong during a pause
                self._progress.read(reading, self._clock.now())
                seconds = self._engine.on_reading(reading)
