"""Carries an engine's `Progress`: reads its load while it has requests, and aborts those that are in doubt."""

import asyncio
import contextlib
import itertools
import secrets
from collections.abc import Callable
from typing import Any

from rollout_service.core.messages import Reading
from rollout_service.core.progress import Progress
from rollout_service.engines.api import Api, EngineFault, Refusal, Segment
from rollout_service.engines.clock import Clock


class Monitor:
    def __init__(self, api: Api, clock: Clock, timeout: float) -> None:
        self._api = api
        self._clock = clock
        self._timeout = timeout
        self.progress = Progress(timeout)
        self.on_reading: Callable[[Reading], float] = lambda _: 1.0  # returns the seconds until the next
        self._waits: dict[str, asyncio.Timeout] = {}
        self._watching: asyncio.Task[None] | None = None
        self._aborts: set[asyncio.Task[None]] = set()
        # SGLang aborts by prefix and remembers aborts, so ids have one length and are never reused.
        self.rids = map(f"{secrets.token_hex(8)}{{:016x}}".format, itertools.count())

    async def generate(self, body: dict[str, Any], empty_replies: int) -> Segment:
        rid = body["rid"]
        tokens = 0
        self.progress.sent(rid, body["sampling_params"]["max_new_tokens"], empty_replies, self._clock.now())
        if not self._watching or self._watching.done():
            self._watching = asyncio.create_task(self._watch())
        try:
            async with asyncio.timeout(None) as self._waits[rid]:
                segment = await self._api.generate(body)
            tokens = len(segment.ids)
            return segment
        except TimeoutError:
            self.abort(rid)
            raise EngineFault(f"a request got no reply, nor one to its abort in {self._timeout:g} s") from None
        except asyncio.CancelledError:
            self.abort(rid)  # SGLang takes seconds to notice a closed connection
            raise
        finally:
            del self._waits[rid]
            self.progress.ended(rid, tokens, self._clock.now())

    def abort(self, rid: str) -> None:
        """The request comes back with the tokens that it has."""

        async def send() -> None:
            with contextlib.suppress(EngineFault, Refusal, TimeoutError):
                async with asyncio.timeout(min(self._timeout, 120)):
                    await self._api.control("abort_request", rid=rid)

        if rid in self._waits:
            self.progress.aborted(rid, self._clock.now())
            self._aborts.add(task := asyncio.create_task(send()))
            task.add_done_callback(self._aborts.discard)

    async def _watch(self) -> None:
        """Readings have a task of their own, since those of a hung engine never come."""
        reading = asyncio.create_task(self._read())
        try:
            while True:
                await asyncio.sleep(min(self._timeout / 8, 1))
                if not self.progress:
                    return
                if not self._clock.halted:  # an abort during an update would lose its request's latest tokens
                    self._judge()
        finally:
            reading.cancel()

    def _judge(self) -> None:
        for rid in self.progress.lost(self._clock.now()):
            if not self._waits[rid].expired():
                self._waits[rid].reschedule(0)
        for rid in self.progress.in_doubt(self._clock.now()):
            self.abort(rid)

    async def _read(self) -> None:
        seconds = 0.1
        while True:
            await asyncio.sleep(min(seconds, self._timeout / 8))
            if self._clock.halted or not self.progress:
                continue
            try:
                async with asyncio.timeout(self._timeout):
                    reading = await self._api.reading()
            except (EngineFault, Refusal, TimeoutError):
                seconds = 1  # without readings, each request is judged by itself
                continue
            if not self._clock.halted:  # SGLang's counts are wrong during a pause
                self.progress.read(reading, self._clock.now())
                seconds = self.on_reading(reading)
