"""The assembler actor: feeds events to the core, and carries out its commands."""

import asyncio
import logging
from functools import partial

from rollout_service import clock, wire
from rollout_service.actors.calls import Actor, ActorLost, Tasks, result_of
from rollout_service.actors.links import JournalLink, TeacherLink, WorkerLink
from rollout_service.actors.queue import Assembly
from rollout_service.actors.run_spec import RunSpec
from rollout_service.actors.trainer_calls import ForwardedCall, TrainerCalls
from rollout_service.core import commands, events
from rollout_service.core.changes import Block
from rollout_service.core.ledger import Ledger
from rollout_service.core.messages import EngineInfo, Generate
from rollout_service.core.report.snapshot import Snapshot
from rollout_service.core.run import Run
from rollout_service.episodes.messages import Prompt, prompt_of
from rollout_service.errors import RolloutError, describe, printable
from rollout_service.prompts.prompt_set import PromptSet
from rollout_service.prompts.table import Table
from rollout_service.rewards.filter_chain import FilterChain
from rollout_service.usercode.output import OutputLog
from rollout_service.usercode.process import CallFailed

TICK_SECONDS = 0.25
_log = logging.getLogger(__name__)


class Assembler:
    """Runs the core. `tables` has the evaluations' prompts by name, and the training prompts under None."""

    def __init__(
        self,
        spec: RunSpec,
        *,
        tables: dict[str | None, Table],
        queue: Actor,
        workers: list[Actor | None],
        teachers: list[Actor | None],
    ) -> None:
        spec.enter_process()
        self._spec = spec
        self._tables = tables
        self._queue = queue
        self._workers = workers
        self._teachers = [
            TeacherLink(index=index, actor=actor, queue=queue, config=spec.config, handle=self._handle)
            for index, actor in enumerate(teachers)
        ]
        self._tasks = Tasks(self._crashed)
        self._journal = JournalLink(queue)
        self._filters = FilterChain(spec.config, OutputLog(spec.run_dir / "logs" / "filters.log"))
        self._links: list[WorkerLink] = []
        self._commands_due = False

    async def start(self, keep_pause: bool) -> None:
        """Starts the core from the journal. `keep_pause` keeps a pause, for a restart under the same trainer."""
        spec = self._spec
        config = self._spec.config
        played = config.played_sets
        model = spec.model_here()
        self._sets = {
            name: PromptSet(table, model, config.sampling, played=played) for name, table in self._tables.items()
        }
        ledger = wire.decode(await result_of(self._queue.open.remote()), Ledger)
        self._calls = TrainerCalls(
            spec=spec,
            ledger=ledger,
            links=self._links,
            journal=self._journal,
            prompts=self._sets[None],
            handle=self._handle,
        )
        for prompts in self._sets.values():
            prompts.first_usable()
        if config.has_own_filter_or_advantage:
            await self._filters.start()
        held_out = {name: rows for name, rows in self._sets.items() if name}
        self._run = Run(
            config=config,
            rows=self._sets[None],
            held_out=held_out,
            ledger=ledger,
            now=clock.now(),
            last_step=spec.last_step,
            keep_pause=keep_pause,
            whole_groups=spec.whole_groups,
        )
        for index, worker in enumerate(self._workers):
            await self.add_engine(index, worker)
        self._tasks.start(self._journal.run())
        self._tasks.start(self._keep_time())

    async def ping(self) -> None:
        pass

    async def snapshot(self) -> Snapshot:
        """Returns the run's state, once all of it is in the journal or the journal has failed."""
        await self._carry_out_commands()
        snapshot = self._run.snapshot(len(self._sets[None].skipped))
        await self._journal.flush()
        if isinstance(self._journal.error, ActorLost):
            raise self._journal.error
        return snapshot

    async def add_engine(self, index: int, worker: Actor | None) -> None:
        """Links the core to one more engine. `worker` is None for an engine that has been drained."""
        if index < len(self._links):
            return  # this assembler was started with it
        link = WorkerLink(
            index=index,
            actor=worker,
            queue=self._queue,
            config=self._spec.config,
            handle=self._handle,
            report_seconds=self._run.report_seconds,
            prompt_of=self._prompt_of,
            connected=self._connected,
        )
        self._links.append(link)
        self._handle(events.EngineAdded(index, drained=worker is None))

    async def row(self, prompt_id: str) -> bytes | None:
        table = self._sets[None].table
        row = table.row_named(prompt_id)
        return None if row is None else table.row(row)

    async def call(self, call: ForwardedCall, block: Block | None = None) -> object:
        """Carries out a trainer's call, and returns its result once its effect is durable."""
        return await self._calls.carry_out(call, block)

    def _handle(self, event: events.Event) -> None:
        """Gives the core an event. Its commands are taken soon after, once for all events that arrive together."""
        self._run.handle(event, clock.now())
        if not self._commands_due:
            self._commands_due = True
            self._tasks.start(self._carry_out_commands())

    async def _carry_out_commands(self) -> None:
        self._commands_due = False
        for command in self._run.take_commands(clock.now()):
            self._carry_out(command)

    async def _keep_time(self) -> None:
        while True:
            self._handle(events.Tick())
            await asyncio.sleep(TICK_SECONDS)

    def _carry_out(self, command: commands.Command) -> None:
        match command:
            case commands.Send(engine, message):
                self._links[engine].send(message)
            case commands.Relay(engine, hosts):
                workers = {attempt: None if at is None else self._links[at].actor for attempt, at in hosts.items()}
                self._links[engine].relay(workers)
            case commands.Assemble():
                if command.kept or self._spec.keep_rejected or self._spec.config.history:
                    self._journal.changes.assemblies.append(self._assembly(command))
            case commands.RecordFailure():
                if self._spec.keep_failed or self._spec.config.history:
                    self._record_failure(command)
            case commands.RecordHeldOut():
                if self._spec.config.history:
                    self._journal.add_held_out(command, self._sets[command.evaluation].ids(command.row))
            case commands.RunFilters(group):
                self._tasks.start(self._run_filters(group))
            case commands.ConnectTeacher(server):
                self._teachers[server].connect()
            case commands.ScoreTokens(server, group):
                link = self._teachers[server]
                link.start(partial(link.score, group.group_id, wire.encode(self._assembly(group))))
            case commands.Retire(engine):
                self._links[engine].close()
            case commands.Connect(engine):
                self._links[engine].connect()
            case commands.Load() | commands.SetPause():
                worker = self._links[command.engine]
                worker.start(partial(worker.carry_out, command))
            case commands.BeginTransfer():
                self._calls.begin_transfer(command)
            case commands.Reply():
                self._calls.reply(command)
            case commands.Warn(text):
                _log.warning("%s", printable(text))
            case _:  # a ledger entry, or an evaluation's result
                self._journal.add(command)

    def _record_failure(self, command: commands.RecordFailure) -> None:
        prompts = self._sets[None]
        row = self._row_of(command.ticket)
        self._journal.changes.failures.append((command, None if row in prompts.skipped else prompts.ids(row)))

    def _connected(self, info: EngineInfo) -> None:
        for prompts in self._sets.values():
            prompts.fit(info.context)
        self._calls.engine_connected()

    def _row_of(self, ticket: int) -> int:
        _, row = self._sets[None].table.visit_of(ticket)
        return row

    def _prompt_of(self, generate: Generate) -> Prompt:
        return prompt_of(self._sets[generate.evaluation], generate.row, self._spec.config)

    def _assembly(self, command: commands.Assemble) -> Assembly:
        return Assembly(command, self._sets[None].ids(self._row_of(command.ticket)))

    async def _run_filters(self, command: commands.Assemble) -> None:
        answer = events.Filtered(command.group_id)
        try:
            if group := await result_of(self._queue.group.remote(wire.encode(self._assembly(command)))):
                answer_type = self._sets[None].answer_type(self._row_of(command.ticket))
                answer.advantages = await self._filters.advantages_of(group)
                answer.reason = await self._filters.reason_against(group, answer_type, answer.advantages)
        except CallFailed as error:
            answer.error = str(error)
        self._handle(answer)

    def _crashed(self, error: BaseException) -> None:
        if isinstance(error, ActorLost):
            return  # the service starts a new queue and a new assembler
        if not isinstance(error, RolloutError):
            _log.error("The assembler met an unexpected error.", exc_info=error)
            error = RolloutError(f"The assembler met an unexpected error: {describe(error)}")
        # No commands are taken here: that may be what crashed.
        self._run.handle(events.Crashed(error), clock.now())
