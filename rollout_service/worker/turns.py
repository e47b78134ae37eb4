"""Has one sample's turns made by this worker's engine, or by the worker that the sample is relayed to."""

import asyncio
import contextlib
from collections.abc import Coroutine
from typing import Protocol

from rollout_service import wire
from rollout_service.core.messages import Generate, Generated, Recalled, Resumed
from rollout_service.engines.errors import EngineFault
from rollout_service.engines.responses import Interrupted, Request, Response
from rollout_service.worker.gate import Gate
from rollout_service.worker.outbox import Outbox


class Host(Protocol):
    """Another worker, whose engine makes the turns of a relayed sample."""

    def take_turn(self, group_id: int, request: Request) -> Coroutine[None, None, Response]:
        """Makes one turn, or raises `EngineFault`."""


class SampleTurns:
    """The turns of one attempt. It tells the assembler when the sample takes an engine's slot, and frees it."""

    def __init__(self, generate: Generate, attempt: int, *, gate: Gate, outbox: Outbox) -> None:
        self._generate = generate
        self._attempt = attempt
        self._priority = generate.group_id, attempt
        self._gate = gate
        self._outbox = outbox
        self._open_turns = 0  # an agent may have several
        self._main_turn: Request | None = None  # the open one that can be recalled or relayed
        self._unreported = 0  # tokens of turns that ended while others were open
        self._out_of_slot = False  # as far as the assembler has been told
        self._host: Host | None = None
        self._was_relayed = False
        self._hosts_call: asyncio.Task[Response] | None = None

    async def take(self, request: Request) -> Response:
        """Makes one turn. Raises `Interrupted` if the sample is recalled, and then hands its tokens back."""
        if self._out_of_slot:
            self._out_of_slot = False
            self._outbox.add(Resumed(self._attempt))
        if begun := self._generate.begun.pop(self._attempt, None):
            request.begun = wire.decode(begun, Response)
        self._open_turns += 1
        try:
            response = await (self._take_parallel(request) if self._main_turn else self._take_main(request))
        except Interrupted:
            self._outbox.add(Recalled(self._attempt, wire.encode(request.begun) if request.begun else b""))
            raise
        finally:
            self._open_turns -= 1
        self._unreported += len(response.ids)
        if not self._open_turns:
            self._out_of_slot = True
            self._outbox.add(Generated(self._attempt, self._unreported))
            self._unreported = 0
        return response

    def interrupt(self) -> None:
        """Makes the main turn, wherever it is, raise `Interrupted` soon."""
        if self._hosts_call:
            self._hosts_call.cancel()
        elif self._main_turn:
            self._gate.interrupt(self._priority, self._main_turn)

    def relay(self, host: Host | None) -> None:
        """Has `host` make the rest of the main turn, and all later ones. None stands for this worker."""
        if host != self._host or (host and not self._hosts_call):
            self._host = host
            self._was_relayed = True
            self.interrupt()

    def leave(self, *, finished: bool) -> None:
        """Frees the sample's share of the engine, after its last turn."""
        self._host = None
        self._was_relayed = False
        self._gate.leave(self._priority, finished)

    async def _take_main(self, request: Request) -> Response:
        self._main_turn = request
        try:
            while True:
                try:
                    if self._host:
                        return await self._take_at(self._host, request)
                    return await self._gate.sample(self._priority, request)
                except Interrupted:
                    if not self._was_relayed:
                        raise
                    request.interrupted = False  # it was stopped to go on with another engine
                    self._gate.leave(self._priority)
        except BaseException:
            self._gate.leave(self._priority)  # the sample may ask again, as an agent's that begins anew does
            raise
        finally:
            self._main_turn = None

    async def _take_parallel(self, request: Request) -> Response:
        """Makes a turn that an agent asks for while the main one is open. It stays on the engine where it begins."""
        if self._host:
            with contextlib.suppress(EngineFault):
                return await self._host.take_turn(self._generate.group_id, request)
        return await self._gate.sample_as_guest(self._generate.group_id, request)

    async def _take_at(self, host: Host, request: Request) -> Response:
        self._gate.leave(self._priority)
        self._hosts_call = call = asyncio.create_task(host.take_turn(self._generate.group_id, request))
        try:
            await asyncio.wait([call])
        finally:
            self._hosts_call = None
            call.cancel()
        if not call.cancelled():
            with contextlib.suppress(EngineFault):
                return call.result()
            self._host = None  # the assembler names one again
        raise Interrupted
