"""The worker actor: one engine, and the rewards for its samples.

A session lasts from `connect` until the engine goes down or another assembler connects. Calls for any other
session fail, so neither side can act on what the other has forgotten.
"""

import asyncio
from collections.abc import Coroutine
from dataclasses import dataclass, replace
from functools import partial

import ray

from rollout_service import wire
from rollout_service.actors.calls import Actor, ActorLost, Tasks, result_of
from rollout_service.actors.run_spec import RunSpec
from rollout_service.core.events import EngineAnswered
from rollout_service.core.messages import EngineInfo, PauseMode, TransferRole, Weights
from rollout_service.engines.engine import EngineSpec, within
from rollout_service.engines.errors import EngineFault, EngineUnusable, Refusal
from rollout_service.engines.kinds import engine_class
from rollout_service.engines.responses import Request, Response
from rollout_service.episodes.messages import WorkerMessage
from rollout_service.episodes.play import Episodes
from rollout_service.errors import ConfigError, describe
from rollout_service.model.dialogue import Dialogue
from rollout_service.model.files import NO_LIMIT, check_tokenizer
from rollout_service.protocol import TensorSpec
from rollout_service.rewards.scorer import Scorer
from rollout_service.usercode.output import OutputLog
from rollout_service.weights.receive.adapter_store import AdapterStore
from rollout_service.worker.runner import Runner, WorkerParts

POLL_SECONDS = 5  # the longest that a poll waits for an event
CLOSE_SECONDS = 3  # for environments, when the service stops


@dataclass
class _Host:
    """Another worker, as the `Host` of a relayed sample."""

    worker: Actor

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
    def __init__(self, name: str, queue: Actor | None) -> None:
        self.name = name
        self.queue = queue
        self.runner: Runner | None = None
        self.fault: BaseException | None = None
        self.tasks = Tasks(self.end)
        self._early: dict[int, bytes] = {}  # calls that came before their turn, by number
        self._received = 0

    def receive(self, number: int, messages: bytes) -> None:
        """Ray may reorder calls, and an abort must not overtake its `Generate`."""
        self._early[number] = messages
        while self._received in self._early and self.runner and not self.fault:
            self.runner.handle(wire.decode(self._early.pop(self._received), list[WorkerMessage]))
            self._received += 1

    def end(self, fault: BaseException) -> None:
        self.fault = self.fault or fault
        self.tasks.cancel()
        if self.runner:
            self.runner.stop()


class Worker:
    """`name` is always that of the caller's session. The methods that `Engine` has too are as it describes them."""

    def __init__(self, spec: RunSpec, index: int, url: str | None) -> None:
        spec.enter_process()
        self._config = config = spec.config_here()
        self._index = index
        self._model = model = spec.model_here()
        self._has_the_copy = model.folder != spec.model.folder
        dialogue = Dialogue(config.model_copy(update={"model": model.folder}) if self._has_the_copy else config, model)
        engine_spec = EngineSpec(
            config=config,
            index=index,
            url=url,
            gpus=spec.gpus,
            keys=spec.keys,
            run_id=spec.run_id,
            logs=spec.run_dir / "logs",
            adapters=AdapterStore(spec.run_dir).folder,
            vocabulary=spec.model.vocabulary,
            decode=dialogue.decode,
            experts=spec.experts,
            model=spec.model,
        )
        self._engine = engine_class(config.engine)(engine_spec)
        agent_log = engine_spec.logs / f"agents-{index}.log"
        self._episodes = Episodes(config, dialogue, agent_log=agent_log, address=ray.util.get_node_ip_address())
        self._scorer = Scorer(config, OutputLog(engine_spec.logs / f"rewards-{index}.log"), spec.run_dir)
        self._context = spec.model.context
        self._parts = WorkerParts(
            config=config,
            engine=self._engine,
            episodes=self._episodes,
            scorer=self._scorer,
            whole_groups=spec.whole_groups,
        )
        self._session = _Session("", None)
        self._engine_free = asyncio.Lock()

    async def connect(self, name: str, queue: Actor) -> EngineInfo:
        self._session.end(ActorLost("another assembler took over"))
        self._session = session = _Session(name, queue)
        async with self._engine_free:
            try:
                if self._model.folder and not self._has_the_copy:
                    await asyncio.to_thread(check_tokenizer, self._config.model, self._model)
                await self._scorer.start()
                await self._episodes.start()
                info = await self._engine.connect()
            except ConfigError as error:
                raise EngineUnusable(str(error)) from None
            except EngineFault as fault:
                raise await self._take_down(session, fault) from None
        info.capacity = self._episodes.turns_at_once(info.capacity)
        self._episodes.context = info.context or self._context or NO_LIMIT
        session.runner = Runner(self._parts, info, session.end)
        session.tasks.start(self._engine.watch())
        return info

    async def ping(self) -> None:
        pass

    async def send(self, name: str, number: int, messages: bytes) -> None:
        """Takes encoded `WorkerMessage`s. `number` counts the session's calls of this and of `poll`."""
        if self._session.name == name:
            self._session.receive(number, messages)

    async def poll(self, name: str, number: int, messages: bytes, *, gather_seconds: float) -> bytes:
        """As `send`, and returns the next events. The samples that they tell of are in the queue by then."""
        session = self._current(name)
        assert session.runner
        assert session.queue
        session.receive(number, messages)
        bundle = await session.runner.take_bundle(0 if session.fault else POLL_SECONDS, gather_seconds)
        if session.fault:
            raise await self._take_down(session, session.fault)
        if bundle.payloads:
            await result_of(session.queue.store.remote(wire.encode(bundle.payloads)))
        return wire.encode(bundle.events)

    async def relay(self, name: str, hosts: dict[int, Actor | None]) -> None:
        """By request, the worker whose engine is to make its further turns, or None for this one."""
        if self._session.name == name and self._session.runner:
            self._session.runner.relay(
                {request: _Host(worker) if worker else None for request, worker in hosts.items()}
            )

    async def take_turn(self, group_id: int, request: Request) -> Response:
        """For a sample that another worker relays."""
        if not self._session.runner or self._session.fault:
            raise EngineFault("its engine is down")
        return await self._session.runner.host(group_id, request)

    async def load(self, name: str, weights: Weights) -> EngineAnswered:
        return await self._operate(name, partial(self._engine.load, weights))

    async def set_pause(self, name: str, mode: PauseMode | None) -> EngineAnswered:
        return await self._operate(name, partial(self._engine.set_pause, mode))

    async def begin_transfer(self, name: str, role: TransferRole) -> EngineAnswered:
        return await self._operate(name, partial(self._engine.begin_transfer, role))

    async def receive(self, name: str, tensors: list[TensorSpec], weights: Weights) -> EngineAnswered:
        return await self._operate(name, partial(self._engine.receive, tensors, weights))

    async def end_transfer(self, name: str, weights: Weights | None) -> EngineAnswered:
        return await self._operate(name, partial(self._engine.end_transfer, weights))

    async def give_up(self, name: str, cause: str) -> None:
        await self._take_down(self._current(name), EngineFault(cause))

    async def stop(self) -> None:
        self._session.end(ActorLost("the service is stopping"))
        self._scorer.close()
        await asyncio.sleep(0.1)  # for the aborts to reach a server that stays
        self._engine.stop()
        await self._episodes.close(CLOSE_SECONDS)

    async def _operate(self, name: str, operation: partial[Coroutine[None, None, None]]) -> EngineAnswered:
        """One at a time, and within a deadline."""
        async with self._engine_free:
            session = self._current(name)
            try:
                await within(self._config.update_seconds, operation.func.__name__, operation())
            except Refusal as refusal:
                return EngineAnswered(self._index, self._engine.loaded_weights, str(refusal))
            except EngineFault as fault:
                raise await self._take_down(session, fault) from None
        return EngineAnswered(self._index, self._engine.loaded_weights)

    def _current(self, name: str) -> _Session:
        if name != self._session.name:
            raise ActorLost("the worker actor was restarted")
        return self._session

    async def _take_down(self, session: _Session, fault: BaseException) -> BaseException:
        """Ends the session, and gives the error that tells the assembler why."""
        session.end(fault)
        if isinstance(fault, ActorLost):
            return fault
        cause = await self._engine.explain(fault) if isinstance(fault, EngineFault) else describe(fault)
        if session is self._session or not session.runner:  # or a later session is using the engine
            self._engine.stop()
        return EngineUnusable(cause) if isinstance(fault, EngineUnusable) else EngineFault(cause)
