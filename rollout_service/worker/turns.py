"""Has each of a sample's turns made: by this worker's engine once the gate opens, or by the host it is relayed to."""

import asyncio
import contextlib
import itertools
from collections.abc import Coroutine
from typing import Protocol

from rollout_service.engines.engine import Engine
from rollout_service.engines.errors import EngineFault, Refusal
from rollout_service.engines.responses import Interrupted, Request, Response
from rollout_service.worker.gate import Gate
from rollout_service.worker.scheduler import Due

# Before each further try. An engine that has run out of memory may do better once other samples have ended.
REFUSAL_WAIT_SECONDS = (0.2, 0.8)


class Host(Protocol):
    """Another worker."""

    def take_turn(self, group_id: int, request: Request) -> Coroutine[None, None, Response]:
        """Raises `EngineFault` if it cannot."""


class Turns:
    def __init__(self, gate: Gate, engine: Engine) -> None:
        self._gate = gate
        self._engine = engine
        self._open: dict[Due, Request] = {}
        self._hosts: dict[Due, Host | None] = {}  # only for samples that are relayed, or were
        self._relayed: dict[Due, asyncio.Task[Response]] = {}
        self._guests = itertools.count(-1, -1)  # in place of requests: they come before the same group's own

    async def take(self, due: Due, request: Request) -> Response:
        """Raises `Interrupted` if the sample is recalled. `request.begun` then has its tokens."""
        if due in self._open:
            return await self._beside(due, request)
        self._open[due] = request
        try:
            while True:
                try:
                    if self._hosts.get(due):
                        return await self._there(due, request)
                    return await self._here(due, request)
                except Interrupted:
                    if due not in self._hosts:
                        raise
                    request.interrupted = False  # it was stopped to go on with another engine
                    self._gate.leave(due)
        except BaseException:
            self._gate.leave(due)  # the sample may ask again, as an agent's that begins anew does
            raise
        finally:
            del self._open[due]

    async def take_for_another(self, group_id: int, request: Request) -> Response:
        """One turn of a sample that another worker relays here."""
        due = group_id, next(self._guests)
        try:
            return await self._here(due, request)
        finally:
            self._gate.leave(due)

    def leave(self, due: Due, finished: bool) -> None:
        """The sample wants no more turns."""
        self._hosts.pop(due, None)
        self._gate.leave(due, finished)

    def interrupt(self, due: Due) -> None:
        """Has the sample's present turn, wherever it is, raise `Interrupted` soon."""
        if due in self._relayed:
            self._relayed[due].cancel()
        elif self._gate.is_waiting(due):
            self._gate.leave(due)
        elif request := self._open.get(due):
            self._engine.interrupt(request)

    def relay(self, due: Due, host: Host | None) -> None:
        """Has `host` make the rest of the present turn, and all later ones. None is this worker."""
        if host != self._hosts.get(due) or (host and due not in self._relayed):
            self._hosts[due] = host
            self.interrupt(due)

    async def _beside(self, due: Due, request: Request) -> Response:
        """An agent has asked for several turns at once. The further ones stay where they begin."""
        if host := self._hosts.get(due):
            with contextlib.suppress(EngineFault):
                return await host.take_turn(due[0], request)
        return await self.take_for_another(due[0], request)

    async def _here(self, due: Due, request: Request) -> Response:
        before = request.made
        await self._gate.enter(due, len(request.prompt_ids) + before)
        response = await self._sample(request)
        self._gate.turn_ended(due, len(response.ids) - before)
        return response

    async def _sample(self, request: Request) -> Response:
        for seconds in REFUSAL_WAIT_SECONDS:
            with contextlib.suppress(Refusal):
                return await self._engine.sample(request)
            await asyncio.sleep(seconds)
        return await self._engine.sample(request)

    async def _there(self, due: Due, request: Request) -> Response:
        host = self._hosts[due]
        assert host
        self._gate.leave(due)
        self._relayed[due] = call = asyncio.create_task(host.take_turn(due[0], request))
        try:
            await asyncio.wait([call])
        finally:
            self._relayed.pop(due).cancel()
        if not call.cancelled():
            with contextlib.suppress(EngineFault):
                return call.result()
            self._hosts[due] = None  # the assembler names one again
        raise Interrupted
