"""The one door into the core: events go in with the time, and commands and snapshots come out.

A change anywhere in `core/` must obey these rules.

1. No I/O. There are no files, sockets, threads or clocks here, and no chance that is not derived from the run's seed.
   The same events at the same times give the same commands, which is what lets tests play hours in a second.
2. One door. An actor calls `handle`, carries out what `take_commands` gives, in order, and decides nothing itself.
   If it needs to know something, that goes into a command or a snapshot.
3. What must survive a crash is a ledger entry. `Admission.record` applies it and emits it, and the journal applies the
   same entry. All else is lost with the assembler, so it must be something that a new `Run` can do without.
4. Ids, lengths, versions and scores only. Tokens and rows pass the core by.
5. Every wait ends: a trainer's call in one `Reply`, a command to an engine in one answer or in `EngineDown`, and a
   run that stands still in `RolloutStalled`.
6. An event may be late. One about a sample or a group that has been given up is ignored.
7. `handle` raises only to refuse an `UpdateProposed` or a `DrainRequested`, and nothing has changed then.
"""

import math
from collections.abc import Mapping, Sequence
from typing import assert_never

from rollout_service.config.schema import Config
from rollout_service.core import events, filters
from rollout_service.core.batching.admission import Admission
from rollout_service.core.batching.prompt_sampler import Rows
from rollout_service.core.commands import Command, Judge, Reply, SetPause
from rollout_service.core.control import Control, weights_needed
from rollout_service.core.dispatch import Dispatcher
from rollout_service.core.evaluation import Evaluations
from rollout_service.core.fleet import Fleet, FleetEngine
from rollout_service.core.ledger import Ledger, Paused
from rollout_service.core.messages import (
    EngineInfo,
    Faulted,
    Gauges,
    Generated,
    Recalled,
    Resumed,
    RowFailed,
    SampleEvent,
    Scored,
    Weights,
)
from rollout_service.core.open_group import OpenGroup
from rollout_service.core.snapshot import Activity, EngineState, Snapshot, describe_engines
from rollout_service.core.stats import ShownGroup
from rollout_service.core.stragglers import Stragglers
from rollout_service.errors import EngineFailed, RolloutError, RolloutStalled
from rollout_service.protocol import Acknowledge, Problem
from rollout_service.records import Status

OFTEN_IDLE = 0.06
IDLENESS_SECONDS = 30  # a share of the engines' places, and the time that it is averaged over


class Run:
    def __init__(
        self,
        config: Config,
        rows: Rows,
        held_out: Mapping[str, Rows],
        ledger: Ledger,
        now: float,
        last_step: float = math.inf,
        keep_pause: bool = False,
        whole_groups: bool = False,
    ) -> None:
        self._config = config
        self._rows = rows
        self._ledger = ledger
        self._commands: list[Command] = []
        self._emit = emit = self._commands.append
        self._dispatcher = Dispatcher(emit, whole_groups, config.batch.max_staleness == 0)
        self._admission = Admission(config, rows, ledger, emit, self._dispatcher.cancel, last_step)
        self._evaluations = Evaluations(config, held_out, emit, self._dispatcher.cancel)
        self._fleet = Fleet(
            config=config.engine,
            current=ledger.weights,
            emit=emit,
            capacity_changed=self._dispatcher.set_capacity,
            update_ended=self._update_ended,
        )
        self._control = Control(
            engine=config.engine, admission=self._admission, fleet=self._fleet, evaluations=self._evaluations, emit=emit
        )
        self._stragglers = Stragglers(config, self._fleet, self._dispatcher, self._admission, emit, whole_groups)
        self._gauges: dict[int, Gauges] = {}
        self._judging: dict[int, OpenGroup] = {}
        self._began = self._ticked = self._progressed = self._update_moved = now
        self._idleness = 0.0  # the share of the engines' places that has lately been empty
        if ledger.paused and not keep_pause:
            self._admission.record(Paused(None))
        self._fleet.pause = ledger.paused
        self._evaluations.start_due(ledger.weights, ledger.weights.version - 1)
        self._fleet.tick(now)

    def handle(self, event: events.Event, now: float) -> None:
        """`now` is in seconds, and never goes back."""
        match event:
            case events.EngineReported(engine, samples):
                self._report(engine, samples, now)
            case events.Tick():
                self._tick(now)
            case events.Called(call, fingerprint):
                self._call(call, fingerprint)
            case events.UpdateProposed(call):
                self._control.check_update(call)
            case events.Judged():
                self._judged(event, now)
            case events.EngineAdded():
                self._engine_added(event)
            case events.DrainRequested(engine):
                self._fleet.drain(engine, now)
            case events.EngineConnected(engine, info):
                self._engine_connected(engine, info, now)
            case events.EngineAnswered():
                self._engine_answered(event, now)
            case events.EngineDown():
                self._engine_down(event, now)
            case events.Crashed(error):
                self._fail(error)
            case _:
                assert_never(event)

    def take_commands(self, now: float) -> list[Command]:
        """What follows from the events so far. Events that arrive together should be answered by one call."""
        self._control.advance(now)
        if self._admission.error:
            self._fail(self._admission.error)
        if not self._control.failure:
            self._dispatcher.fill(lambda: self._evaluations.next_work() or self._admission.admit())
        commands = self._commands.copy()
        self._commands.clear()
        return commands

    def snapshot(self, skipped_prompts: int = 0) -> Snapshot:
        ledger = self._ledger
        admission = self._admission
        activity = self._activity()
        problem = self._control.failure or (weights_needed(self._fleet) if activity == "needs_weights" else None)
        bound = self._config.batch.max_staleness
        ready = ledger.filling - ledger.next_step
        evaluations = list(self._evaluations.results)
        settings = self._config.batch.groups, self._config.batch.group_size, bound, self._config.sampling.temperature
        return Snapshot(
            status=Status(ledger.next_step, ledger.weights.version, ready, ledger.balance(), evaluations, *settings),
            activity=activity,
            was_up=not self._never_up,
            lineage=ledger.weights.lineage,
            filling=ledger.filling,
            placed=len(ledger.placed),
            last_weighed_step=math.inf if bound is None else ledger.weights.version + bound,
            last_queued_step=admission.queue_limit.last_step,
            counts={outcome: dict(reasons) for outcome, reasons in ledger.counts.items()},
            tokens=dict(ledger.tokens),
            queued_bytes=admission.queue_limit.sealed_bytes,
            rates=admission.stats.rates(),
            distributions=admission.stats.distributions,
            update_seconds=self._fleet.update_seconds,
            budget_remaining=admission.budget.remaining,
            budget_limit=admission.budget.limit,
            engines=self._engines(),
            set_aside=[self._rows.name(row) for row in admission.prompt_sampler.set_aside],
            skipped_prompts=skipped_prompts,
            history_skips=ledger.history.skips if self._config.skipping else None,
            problem=Problem.of(problem) if problem else None,
        )

    def shown_groups(self) -> list[ShownGroup]:
        return self._admission.stats.shown()

    def report_seconds(self, engine: int) -> float:
        """How long a worker may gather events. A report costs as much CPU as several samples.

        While the engines stay full, a delay of part of a sample's time costs nothing. If they often have room
        that no work fills, the staleness bound is what limits the run, and every delay adds to each step.
        """
        if self._config.batch.max_staleness == 0:
            return 0.05
        sample_seconds = self._stragglers.sample_seconds(engine)
        if self._dispatcher.has_free_places or self._idleness > OFTEN_IDLE:
            return min(max(sample_seconds / 16, 0.05), 1)
        return min(max(sample_seconds / 4, 0.05 if self._admission.holding else 0.3), 1)

    def _fail(self, error: RolloutError) -> None:
        """Generation stops. The trainer can still fetch full batches, acknowledge them and send weights."""
        if not self._control.failure:
            self._control.failure = error
            self._admission.cancel_open()
            self._evaluations.abandon(error)

    def _call(self, call: events.TrainerCall, fingerprint: str) -> None:
        if not isinstance(call, Acknowledge):
            self._control.enqueue(call, fingerprint)
            return
        try:
            self._control.acknowledge(call)
            self._emit(Reply(call.id))
        except RolloutError as error:
            self._emit(Reply(call.id, error))

    def _engine_connected(self, engine: int, info: EngineInfo, now: float) -> None:
        # Until its worker has seen some samples, it gets only as many as would fit at their longest.
        fitting = info.memory // self._config.sampling.max_new_tokens if info.memory else info.capacity
        self._dispatcher.set_places(engine, min(max(fitting, 1), info.capacity))
        self._fleet.connected(engine, info, now)

    def _report(self, engine: int, samples: Sequence[SampleEvent], now: float) -> None:
        places = self._dispatcher.places(engine)
        finished = 0
        for event in samples:
            match event:
                case Generated(request):
                    self._dispatcher.moved(request, in_slot=False)
                    self._fleet.worked(engine)
                    finished += 1
                case Resumed(request):
                    self._dispatcher.moved(request, in_slot=True)
                    finished -= 1
                case Gauges():
                    self._gauges[engine] = event
                    places = event.places
                    self._stragglers.measured(engine, event.speed)
                case Recalled(request, begun):
                    self._dispatcher.recalled(request, begun)
                case Scored() if work := self._dispatcher.scored(event):
                    self._admission.stats.scored(event)
                    self._stragglers.scored(event.tokens)
                    self._scored(work)
                case RowFailed(request, reason, cause) if work := self._dispatcher.work_of(request):
                    self._failed(work, reason, cause)
                case Faulted(request, cause) if work := self._dispatcher.retry(request):
                    self._failed(work, "engine", f"its samples keep failing on the engines: {cause}")
            if isinstance(event, Generated | Scored | RowFailed) or (isinstance(event, Gauges) and event.progressed):
                self._progressed = now
        self._dispatcher.set_places(engine, places, finished)

    def _judged(self, event: events.Judged, now: float) -> None:
        work = self._judging.pop(event.group_id)
        self._progressed = now
        if event.error and not work.cancelled:
            self._failed(work, "filter", event.error)
        elif not work.cancelled:
            self._admission.judged(work, event.reason)

    def _engine_added(self, event: events.EngineAdded) -> None:
        if event.engine == len(self._fleet.engines):  # those of the config are there from the start
            self._fleet.add()
        if event.drained:
            self._fleet.retire(event.engine)

    def _engine_answered(self, event: events.EngineAnswered, now: float) -> None:
        engine = event.engine
        if not event.refusal:
            self._fleet.done(engine, event.loaded_weights, now)
        elif isinstance(self._fleet.engines[engine].busy, SetPause):
            self._control.pause_refused(f"Engine {engine} cannot be paused, so generation goes on: {event.refusal}")
            self._fleet.done(engine, event.loaded_weights, now)
        else:
            self._fleet.refused(engine, event.refusal, event.loaded_weights, now)
            if event.loaded_weights != self._fleet.current:
                self._dispatcher.evacuate(engine, fault=False)

    def _engine_down(self, event: events.EngineDown, now: float) -> None:
        self._gauges.pop(event.engine, None)
        self._stragglers.forget(event.engine)
        # Crashes that narrow down the search for a poisonous row do not use up the engine's restarts.
        counts = not (event.its_fault and self._dispatcher.narrowing_down)
        self._fleet.down(event.engine, event.cause, fatal=event.fatal, now=now, counts=counts)
        for work in self._dispatcher.evacuate(event.engine, event.its_fault):
            self._failed(work, "engine", f"engines keep going down while they run it: {event.cause}")

    def _tick(self, now: float) -> None:
        self._stragglers.tick(now)
        self._idleness += (self._dispatcher.idleness - self._idleness) * min((now - self._ticked) / IDLENESS_SECONDS, 1)
        self._retire_the_drained()
        self._fleet.tick(now)
        activity = self._activity()
        limit = self._config.budget.stall_seconds
        starting = self._fleet.starting  # starts and loads have deadlines of their own
        if activity == "loading_weights" or (activity == "starting" and starting):
            self._progressed = min(self._progressed + now - self._ticked, now)
        elif activity not in ("generating", "starting"):
            self._progressed = now
        self._ticked = now
        if not self._fleet.update_waits or starting:
            self._update_moved = now
        if all(engine.dead for engine in self._fleet.engines):
            cause = next(engine.first_cause for engine in self._fleet.engines if not engine.leaving)
            self._fail(EngineFailed(f"No engine is left. The first cause: {cause}"))
            self._fleet.withdraw("no engine is left", now)
        elif self._never_up and now - self._began > self._config.engine.start_seconds:
            self._fail(EngineFailed(f"No engine was ready within engine.start_seconds. Awaited: {self._awaited()}."))
        elif now - self._progressed > limit:
            self._fail(
                RolloutStalled(
                    f"Nothing has moved for {limit:g} s while filling batch {self._ledger.filling}. Awaited: "
                    f"{self._awaited()}. If that is only slow, raise budget.stall_seconds."
                )
            )
        if now - self._update_moved > limit:
            self._fleet.withdraw(f"no engine could take it within {limit:g} s. Awaited: {self._awaited()}", now)
        if self._evaluations.running and self._fleet.needs_weights:
            self._evaluations.abandon(weights_needed(self._fleet))

    def _update_ended(self, weights: Weights, refusal: str | None) -> None:
        self._control.update_ended(weights, refusal)

    def _retire_the_drained(self) -> None:
        for engine in self._fleet.engines:
            idle = not self._dispatcher.generating(engine.index) + self._dispatcher.scoring(engine.index)
            if engine.leaving and idle and not engine.dead and not (engine.info and engine.busy):
                self._fleet.retire(engine.index)

    @property
    def _never_up(self) -> bool:
        return not any(engine.was_up for engine in self._fleet.engines)

    def _engines(self) -> list[EngineState]:
        return [self._state_of(engine) for engine in self._fleet.engines]

    def _state_of(self, engine: FleetEngine) -> EngineState:
        index = engine.index
        state = self._fleet.state_of(engine)
        gauges = self._gauges.get(index, Gauges(0))
        slowness = self._stragglers.slowness(index) if state == "serving" else None
        return EngineState(
            state="slow" if slowness else state,
            generating=self._dispatcher.generating(index),
            scoring=self._dispatcher.scoring(index),
            capacity=self._dispatcher.places(index) if engine.info else 0,
            version=engine.loaded_weights.version if engine.loaded_weights else None,
            cause=slowness or engine.cause,
            speed=gauges.speed or None,
            memory_use=gauges.memory_use,
        )

    def _awaited(self) -> str:
        return describe_engines(self._engines())

    def _activity(self) -> Activity:
        states = {self._fleet.state_of(engine) for engine in self._fleet.engines}
        busy = self._admission.busy or self._evaluations.running
        if self._control.failure:
            return "failed"
        if self._admission.finished and not busy:
            return "finished"
        if self._never_up or (busy and "starting" in states and not states & {"serving", "needs_weights", "paused"}):
            return "starting"
        if self._fleet.pause:
            return "paused"
        if "loading" in states and "serving" not in states:
            return "loading_weights"
        if self._fleet.needs_weights:
            return "needs_weights"
        return "generating" if busy else "waiting_for_trainer"

    def _scored(self, work: OpenGroup) -> None:
        if work.evaluation:
            if work.complete:
                self._evaluations.settled(work)
        elif not work.complete:
            self._admission.sample_scored(work)
        elif all(entry.built_in for entry in self._config.filters):
            self._apply_built_in_filters(work)
        else:
            self._judging[work.group_id] = work
            self._emit(Judge(self._admission.assembly(work)))

    def _apply_built_in_filters(self, work: OpenGroup) -> None:
        pairs = zip(work.in_order(), self._admission.assembly(work).advantages, strict=True)
        group = filters.GroupScores([filters.SampleScores(s.reward, s.scores, a, s.finish_reason) for s, a in pairs])
        reason = None
        for entry in self._config.filters:
            try:
                reason = filters.reason_of(filters.BUILT_IN[entry.function](group, **entry.args), entry, group)
            except LookupError as error:
                self._failed(work, "filter", f"the filter {entry.label}: {error}")
                return
            if reason:
                break
        self._admission.judged(work, reason)

    def _failed(self, work: OpenGroup, reason: str, cause: str) -> None:
        if work.cancelled:
            return
        if work.evaluation:
            self._evaluations.settled(work, cause)
        else:
            self._admission.failed(work, reason, cause)
