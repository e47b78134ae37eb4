"""Carries an engine's `Progress`: reads its load while it has requests, and aborts those that are in doubt."""

import asyncio
import contextlib
import itertools
import secrets
from typing import Any

from rollout_service import clock
from rollout_service.engines.engine import MAX_TIMEOUT_SECONDS, Engine
from rollout_service.engines.errors import EngineFault, Refusal
from rollout_service.engines.sglang.api import Segment, SglangApi

LOOKS_IN_A_TIMEOUT = 8
FIRST_READING_SECONDS = 0.1


class Monitor:
    """It lasts from one `connect` to the next, as the engine's `progress` does."""

    def __init__(self, engine: Engine, api: SglangApi) -> None:
        self._engine = engine
        self._api = api
        self._clock = engine.clock
        self._timeout = engine.timeout
        self._progress = engine.progress
        self._waits: dict[str, asyncio.Timeout] = {}
        self._watching: asyncio.Task[None] | None = None
        self._aborts: set[asyncio.Task[None]] = set()
        # SGLang aborts by prefix and remembers aborts, so ids have one length and are never reused.
        self.rids = map(f"{secrets.token_hex(8)}{{:016x}}".format, itertools.count())

    async def generate(self, body: dict[str, Any], empty_replies: int) -> Segment:
        """`body` has a `rid` from `rids`. `empty_replies` counts those that the same sample has just had."""
        rid = body["rid"]
        tokens = 0
        max_new_tokens = body["sampling_params"]["max_new_tokens"]
        self._progress.sent(rid, max_new_tokens=max_new_tokens, empty_replies=empty_replies, now=self._clock.now())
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
            self._progress.ended(rid, tokens, self._clock.now())

    def abort(self, rid: str) -> None:
        """The request comes back with the tokens that it has."""

        async def send() -> None:
            with contextlib.suppress(EngineFault, Refusal, TimeoutError):
                async with clock.timeout(min(self._timeout, MAX_TIMEOUT_SECONDS)):
                    await self._api.control("abort_request", rid=rid)

        if rid in self._waits:
            self._progress.aborted(rid, self._clock.now())
            task = asyncio.create_task(send())
            self._aborts.add(task)
            task.add_done_callback(self._aborts.discard)

    async def _watch(self) -> None:
        """Readings have a task of their own, since those of a hung engine never come."""
        reading = asyncio.create_task(self._read())
        try:
            while True:
                await asyncio.sleep(min(self._timeout / LOOKS_IN_A_TIMEOUT, 1))
                if not self._progress:
                    return
                if not self._clock.halted:  # an abort during an update would lose its request's latest tokens
                    self._judge()
        finally:
            reading.cancel()

    def _judge(self) -> None:
        for rid in self._progress.lost(self._clock.now()):
            if not self._waits[rid].expired():
                self._waits[rid].reschedule(0)
        for rid in self._progress.in_doubt(self._clock.now()):
            self.abort(rid)

    async def _read(self) -> None:
        seconds = FIRST_READING_SECONDS
        while True:
            await asyncio.sleep(min(seconds, self._timeout / LOOKS_IN_A_TIMEOUT))
            if self._clock.halted or not self._progress:
                continue
            try:
                async with clock.timeout(self._timeout):
                    reading = await self._api.reading()
            except (EngineFault, Refusal, TimeoutError):
                seconds = 1  # without readings, each request is judged by itself
                continue
            if not self._clock.halted:  # SGLang's counts are wrong during a pause
                self._progress.read(reading, self._clock.now())
                seconds = self._engine.on_reading(reading)
