"""The worker actor: one engine, and the episodes and rewards of its samples."""

import asyncio
from collections.abc import Awaitable
from dataclasses import dataclass, replace

import ray

from rollout_service import wire
from rollout_service.actors.calls import Actor, ActorLost, result_of
from rollout_service.actors.run_spec import RunSpec
from rollout_service.actors.server import ServerActor, Session
from rollout_service.core.commands import Load, Operation, SetPause
from rollout_service.core.events import EngineAnswered
from rollout_service.core.messages import EngineInfo, TransferBucket, TransferEnd, TransferRole
from rollout_service.engines.engine import Engine, within
from rollout_service.engines.errors import EngineFault, Refusal
from rollout_service.engines.kinds import engine_class
from rollout_service.engines.responses import Request, Response
from rollout_service.episodes.messages import WorkerMessage
from rollout_service.episodes.play import Episodes
from rollout_service.model.dialogue import Dialogue
from rollout_service.model.files import NO_LIMIT, check_tokenizer
from rollout_service.rewards.scorer import Scorer
from rollout_service.usercode.output import OutputLog
from rollout_service.worker.runner import Runner, WorkerParts

POLL_SECONDS = 5  # the longest that a poll waits for an event
CLOSE_SECONDS = 3  # for environments, when the service stops


@dataclass
class _Host:
    """Another worker, whose engine makes the turns of a relayed sample."""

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


class _WorkerSession(Session):
    """A session with the samples that are running in it."""

    def __init__(self, name: str = "", queue: Actor | None = None) -> None:
        super().__init__(name, queue)
        self.runner: Runner | None = None
        self._early: dict[int, bytes] = {}  # calls that overtook an earlier one, by number
        self._received = 0

    def receive(self, number: int, messages: bytes) -> None:
        """Hands messages to the runner in the order of their calls, which Ray does not keep."""
        self._early[number] = messages
        while self._received in self._early and self.runner and not self.fault:
            self.runner.handle(wire.decode(self._early.pop(self._received), list[WorkerMessage]))
            self._received += 1

    def end(self, fault: BaseException) -> None:
        super().end(fault)
        if self.runner:
            self.runner.stop()


class Worker(ServerActor):
    """Makes and scores samples on one engine. `name` is always that of the caller's session."""

    _server: Engine
    _session: _WorkerSession

    def __init__(self, spec: RunSpec, index: int, url: str | None) -> None:
        spec.enter_process()
        self._config = config = spec.config_here()
        self._index = index
        self._model = model = spec.model_here()
        self._has_the_copy = model.folder != spec.model.folder
        dialogue = Dialogue(config.model_copy(update={"model": model.folder}) if self._has_the_copy else config, model)
        engine_spec = spec.engine_spec(index, url, decode=dialogue.decode)
        super().__init__(engine_class(config.engine)(engine_spec), _WorkerSession())
        agent_log = engine_spec.logs / f"agents-{index}.log"
        self._episodes = Episodes(config, dialogue, agent_log=agent_log, address=ray.util.get_node_ip_address())
        self._scorer = Scorer(config, OutputLog(engine_spec.logs / f"rewards-{index}.log"), spec.run_dir)
        self._parts = WorkerParts(
            config=config,
            engine=self._server,
            episodes=self._episodes,
            scorer=self._scorer,
            whole_groups=spec.whole_groups,
        )

    async def connect(self, name: str, queue: Actor) -> EngineInfo:
        """Begins the session of this name, and returns once the engine is up."""
        session = _WorkerSession(name, queue)
        info = await self._begin(session, self._start_parts)
        info.capacity = self._episodes.turns_at_once(info.capacity)
        self._episodes.context = info.context or self._model.context or NO_LIMIT
        session.runner = Runner(self._parts, info, session.end)
        return info

    async def send(self, name: str, number: int, messages: bytes) -> None:
        """Takes encoded `WorkerMessage`s. `number` counts the session's calls of this and of `poll`."""
        if self._session.name == name:
            self._session.receive(number, messages)

    async def poll(self, name: str, number: int, messages: bytes, *, gather_seconds: float) -> bytes:
        """Takes messages as `send` does, and returns the next events, once the queue has their samples."""
        self._check_session(name)
        session = self._session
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
        """Sets for each attempt the worker whose engine is to make its further turns. None means this one."""
        if self._session.name == name and self._session.runner:
            self._session.runner.relay({each: _Host(host) if host else None for each, host in hosts.items()})

    async def take_turn(self, group_id: int, request: Request) -> Response:
        """Makes one turn of a sample that another worker relays."""
        if not self._session.runner or self._session.fault:
            raise EngineFault("its engine is down")
        return await self._session.runner.host(group_id, request)

    async def operate(self, name: str, operation: Operation) -> EngineAnswered:
        """Has the engine load weights, change its pause or take a step of a transfer: one at a time, with a timeout."""
        async with self._server_free:
            self._check_session(name)
            session = self._session
            try:
                await within(self._config.update_seconds, *self._call_for(operation))
            except Refusal as refusal:
                return EngineAnswered(self._index, self._server.loaded_weights, str(refusal))
            except EngineFault as fault:
                raise await self._take_down(session, fault) from None
        return EngineAnswered(self._index, self._server.loaded_weights)

    async def give_up(self, name: str, cause: str) -> None:
        """Takes the engine down, because the assembler has given up on it."""
        self._check_session(name)
        await self._take_down(self._session, EngineFault(cause))

    async def stop(self) -> None:
        self._session.end(ActorLost("the service is stopping"))
        self._scorer.close()
        await asyncio.sleep(0.1)  # for the aborts to reach a server that stays
        self._server.stop()
        await self._episodes.close(CLOSE_SECONDS)

    async def _start_parts(self) -> EngineInfo:
        if self._model.folder and not self._has_the_copy:
            await asyncio.to_thread(check_tokenizer, self._config.model, self._model)
        await self._scorer.start()
        await self._episodes.start()
        return await self._server.connect()

    def _call_for(self, operation: Operation) -> tuple[str, Awaitable[None]]:
        """Returns an operation's name for messages, and the engine's call that carries it out."""
        match operation:
            case Load(_, weights):
                return "loading weights", self._server.load(weights)
            case SetPause(_, mode):
                return "pausing" if mode else "resuming", self._server.set_pause(mode)
            case TransferRole():
                return "beginning a transfer", self._server.begin_transfer(operation)
            case TransferBucket(tensors, weights):
                return "receiving tensors", self._server.receive(tensors, weights)
            case TransferEnd(weights):
                return "ending a transfer", self._server.end_transfer(weights)
