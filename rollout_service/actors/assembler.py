"""The assembler actor: feeds events to the core, and carries out its commands."""

import asyncio
import logging
import time
from typing import Any

from msgspec.structs import replace

from rollout_service import wire
from rollout_service.actors.calls import ActorLost, Tasks, result_of
from rollout_service.actors.journal_link import JournalLink
from rollout_service.actors.plan import Plan
from rollout_service.actors.queue import Assembly
from rollout_service.actors.trainer_calls import TrainerCalls
from rollout_service.actors.worker_link import WorkerLink
from rollout_service.core import commands
from rollout_service.core.figures import ShownGroup
from rollout_service.core.fleet import EngineInfo
from rollout_service.core.ledger import Ledger
from rollout_service.core.messages import Generate
from rollout_service.core.run import Run
from rollout_service.core.snapshot import Snapshot
from rollout_service.episodes.episode import Prompt
from rollout_service.errors import RolloutError, describe, printable
from rollout_service.prompts.prompt_set import PromptSet
from rollout_service.prompts.table import Table
from rollout_service.rewards.process import CallFailed
from rollout_service.rewards.sandbox import Sandbox

TICK_SECONDS = 0.25
_log = logging.getLogger(__name__)


class Assembler:
    def __init__(self, plan: Plan, tables: dict[str | None, Table], queue: Any, workers: list[Any]) -> None:
        plan.enter_process()
        self._plan, self._tables, self._queue, self._workers = plan, tables, queue, workers
        self._tasks, self._journal = Tasks(self._crashed), JournalLink(queue)
        self._filters = Sandbox(plan.config, None)
        self._draining = False

    async def start(self, keep_pause: bool) -> None:
        plan, config = self._plan, self._plan.config
        self._sets = {name: PromptSet(table, plan.model, config.sampling) for name, table in self._tables.items()}
        for prompts in self._sets.values():
            prompts.first_usable()
        ledger = wire.decode(await result_of(self._queue.open.remote()), Ledger)
        if not all(entry.built_in for entry in config.filters):
            await self._filters.start()
        held_out = {name: rows for name, rows in self._sets.items() if name}
        options = plan.last_step, keep_pause, plan.whole_groups
        self._run = Run(config, self._sets[None], held_out, ledger, time.monotonic(), *options)
        self._links: list[WorkerLink] = []
        for index, worker in enumerate(self._workers):
            await self.add_engine(index, worker)
        self._calls = TrainerCalls(config, self._run, self._links, self._changed)
        self._tasks.start(self._journal.run())
        self._tasks.start(self._keep_time())

    async def snapshot(self) -> Snapshot:
        """All that it tells of is durable, unless it tells of a failure."""
        await self._drain()
        snapshot = self._run.snapshot(len(self._sets[None].skipped))
        await self._journal.flush()
        if isinstance(self._journal.error, ActorLost):
            raise self._journal.error
        return snapshot

    async def shown_groups(self) -> list[ShownGroup]:
        table = self._tables[None]
        return [
            replace(group, prompt_id=table.name(group.row), prompt=_as_text(table.row(group.row)))
            for group in self._run.shown_groups()
        ]

    async def add_engine(self, index: int, worker: Any) -> None:
        """`worker` is None for an engine that has been drained."""
        if index < len(self._links):
            return  # this assembler was started with it
        self._links.append(WorkerLink(index, worker, self._run, self._changed, self._prompt_of))
        if index == len(self._run.fleet.engines):
            self._run.fleet.add()
        if worker is None:
            self._run.fleet.retire(index)

    async def drain_engine(self, index: int) -> None:
        self._run.fleet.drain(index, time.monotonic())

    async def call(self, call: Any) -> object:
        result = await self._calls.handle(call)
        await self._journal.flush()
        if self._journal.error:
            raise self._journal.error
        return result

    def _changed(self) -> None:
        """Events that arrive together are answered together."""
        if not self._draining:
            self._draining = True
            self._tasks.start(self._drain())

    async def _drain(self) -> None:
        self._draining = False
        for command in self._run.drain(time.monotonic()):
            self._carry_out(command)

    async def _keep_time(self) -> None:
        while True:
            self._run.tick(time.monotonic())
            self._changed()
            await asyncio.sleep(TICK_SECONDS)

    def _carry_out(self, command: commands.Command) -> None:
        match command:
            case commands.Send(engine, message):
                self._links[engine].send(message)
            case commands.Relay(engine, hosts):
                workers = {request: None if at is None else self._links[at].worker for request, at in hosts.items()}
                self._links[engine].relay(workers)
            case commands.Assemble():
                if command.kept or self._plan.keep_rejected:
                    self._journal.add(self._assembly(command))
            case commands.Judge(group):
                self._tasks.start(self._judge(group))
            case commands.Retire(engine):
                self._links[engine].close()
            case commands.Connect(engine):
                self._links[engine].connect(self._queue, self._plan.config.engine.start_seconds, self._connected)
            case commands.Load(engine, weights):
                self._links[engine].start(self._links[engine].load, weights)
            case commands.SetPause(engine, mode):
                self._links[engine].start(self._links[engine].set_pause, mode)
            case commands.Transfer():
                self._calls.begin_transfer(command)
            case commands.Reply():
                self._calls.reply(command)
            case commands.Warn(text):
                _log.warning("%s", printable(text))
            case _:
                self._journal.add(command)

    def _connected(self, info: EngineInfo) -> None:
        for prompts in self._sets.values():
            prompts.fit(info.context)

    def _prompt_of(self, generate: Generate) -> Prompt:
        prompts = self._sets[generate.evaluation]
        row, table = generate.row, prompts.table
        return Prompt(prompts.ids(row), table.row(row), table.source_of(row).label)

    def _assembly(self, order: commands.Assemble) -> Assembly:
        prompts = self._sets[None]
        return Assembly(order, prompts.ids(order.ticket % len(prompts)))

    async def _judge(self, order: commands.Assemble) -> None:
        reason = failure = None
        try:
            if group := await result_of(self._queue.group.remote(wire.encode(self._assembly(order)))):
                reason = await self._filters.call(group)
        except CallFailed as error:
            failure = str(error)
        self._run.judged(order.group_id, reason, failure, time.monotonic())
        self._changed()

    def _crashed(self, error: BaseException) -> None:
        if isinstance(error, ActorLost):
            return  # the service starts a new queue and a new assembler
        if not isinstance(error, RolloutError):
            _log.error("The assembler met an unexpected error.", exc_info=error)
            error = RolloutError(f"The assembler met an unexpected error: {describe(error)}")
        self._run.fail(error)


def _as_text(row: bytes) -> str:
    prompt = wire.decode_row(row).prompt
    text = prompt if isinstance(prompt, str) else "\n".join(f"{m['role']}: {m['content']}" for m in prompt)
    return text if len(text) <= 1000 else f"{text[:300]} [...] {text[-700:]}"
