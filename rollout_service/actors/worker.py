"""The worker actor: one engine, and the rewards for its samples.

A session lasts from `connect` until the engine goes down or another assembler connects. Calls for any other
session fail, so neither side can act on what the other has forgotten.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

import ray

from rollout_service import wire
from rollout_service.actors.calls import ActorLost, Tasks, result_of
from rollout_service.actors.run_spec import RunSpec
from rollout_service.core.messages import EngineInfo, Weights
from rollout_service.engines.api import EngineFault, EngineUnusable, Refusal
from rollout_service.engines.engine import EngineSpec
from rollout_service.engines.kinds import parts_of
from rollout_service.engines.responses import Request, Response
from rollout_service.errors import ConfigError, describe
from rollout_service.model.dialogue import Dialogue
from rollout_service.rewards.scorer import Scorer
from rollout_service.worker.episodes import Episodes
from rollout_service.worker.runner import Mail, Runner, WorkerParts

POLL_SECONDS = 5


@dataclass
class _Host:
    worker: Any

    async def take_turn(self, group_id: int, request: Request) -> Response:
        call = self.worker.take_turn.remote(group_id, replace(request, row=b""))
        try:
            response: Response = await result_of(call)
        except ActorLost as loss:
            raise EngineFault(str(loss)) from None
        except asyncio.CancelledError:
            ray.cancel(call)
            raise
        return response


class _Session:
    def __init__(self, name: str, queue: Any) -> None:
        self.name = name
        self.queue = queue
        self.runner: Runner | None = None
        self.fault: BaseException | None = None
        self.tasks = Tasks(self.end)
        self._early: dict[int, bytes] = {}
        self._received = 0

    def receive(self, number: int, messages: bytes) -> None:
        """Ray may reorder calls, and an abort must not overtake its order."""
        self._early[number] = messages
        while self._received in self._early and self.runner and not self.fault:
            self.runner.handle(wire.decode(self._early.pop(self._received), Mail))
            self._received += 1

    def end(self, fault: BaseException) -> None:
        self.fault = self.fault or fault
        self.tasks.cancel()
        if self.runner:
            self.runner.stop()


class Worker:
    def __init__(self, spec: RunSpec, index: int, url: str | None) -> None:
        spec.enter_process()
        self._config = config = spec.config_here()
        engine_spec = EngineSpec(index, url, spec.gpus, spec.keys, spec.run_id, spec.run_dir / "logs")
        dialogue = Dialogue(config, spec.model.vocabulary)
        self._engine, sampler, self._updates = parts_of(config, engine_spec, spec.model.vocabulary, dialogue.decode)
        self._episodes = Episodes(config, dialogue)
        self._scorer = Scorer(config)
        self._context = spec.model.context
        self._parts = WorkerParts(config, self._engine, sampler, self._episodes, self._scorer, spec.whole_groups)
        self._session = _Session("", None)
        self._engine_free = asyncio.Lock()

    async def connect(self, name: str, queue: Any) -> EngineInfo:
        self._session.end(ActorLost("another assembler took over"))
        self._session = session = _Session(name, queue)
        async with self._engine_free:
            try:
                await self._scorer.start()
                if self._episodes.environments:
                    await self._episodes.environments.start()
                info = await self._engine.connect()
            except ConfigError as error:
                raise EngineUnusable(str(error)) from None
            except EngineFault as fault:
                raise await self._take_down(session, fault) from None
        self._episodes.context = info.context or self._context or 2**31
        session.runner = Runner(self._parts, info, session.end)
        session.tasks.start(self._engine.watch())
        return info

    async def send(self, name: str, number: int, messages: bytes) -> None:
        if self._session.name == name:
            self._session.receive(number, messages)

    async def poll(self, name: str, number: int, messages: bytes, gather_seconds: float) -> bytes:
        """As `send`, and returns the next events. The samples that they tell of are in the queue by then."""
        session = self._current(name)
        assert session.runner
        session.receive(number, messages)
        events, payloads = await session.runner.news(0 if session.fault else POLL_SECONDS, gather_seconds)
        if session.fault:
            raise await self._take_down(session, session.fault)
        if payloads:
            await result_of(session.queue.store.remote(wire.encode(payloads)))
        return wire.encode(events)

    async def relay(self, name: str, hosts: dict[int, Any]) -> None:
        """By request, the worker whose engine is to make its further turns, or None for this one."""
        if self._session.name == name and self._session.runner:
            self._session.runner.relay({request: worker and _Host(worker) for request, worker in hosts.items()})

    async def take_turn(self, group_id: int, request: Request) -> Response:
        """For a sample that another worker relays."""
        if not self._session.runner or self._session.fault:
            raise EngineFault("its engine is down")
        return await self._session.runner.host(group_id, request)

    async def operate(self, name: str, operation: str, *args: object) -> tuple[Weights | None, str | None]:
        """Loads, pauses or transfers. Returns the weights that the engine holds then, and its refusal if any."""
        method: Callable[..., Awaitable[None]] = getattr(self._updates, operation)
        async with self._engine_free:
            session = self._current(name)
            try:
                await self._engine.within(max(self._config.budget.stall_seconds, 60), operation, method(*args))
            except Refusal as refusal:
                return self._engine.loaded_weights, str(refusal)
            except EngineFault as fault:
                raise await self._take_down(session, fault) from None
        return self._engine.loaded_weights, None

    async def give_up(self, name: str, cause: str) -> None:
        await self._take_down(self._current(name), EngineFault(cause))

    async def stop(self) -> None:
        self._session.end(ActorLost("the service is stopping"))
        self._scorer.close()
        await asyncio.sleep(0.1)  # for the aborts to reach a server that stays
        self._engine.stop()
        if environments := self._episodes.environments:
            await environments.settle(3)
            environments.close()

    def _current(self, name: str) -> _Session:
        if name != self._session.name:
            raise ActorLost("the worker actor was restarted")
        return self._session

    async def _take_down(self, session: _Session, fault: BaseException) -> BaseException:
        session.end(fault)
        if isinstance(fault, ActorLost):
            return fault
        cause = await self._engine.explain(fault) if isinstance(fault, EngineFault) else describe(fault)
        if session is self._session or not session.runner:
            self._engine.stop()
        return EngineUnusable(cause) if isinstance(fault, EngineUnusable) else EngineFault(cause)
