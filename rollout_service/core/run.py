"""One run's state machines, joined: events go in with the time, and `drain` gives the commands that follow."""

import math
from collections.abc import Mapping, Sequence

from rollout_service.config.schema import Config
from rollout_service.core import filters
from rollout_service.core.admission import Admission
from rollout_service.core.commands import Command, Judge, Reply
from rollout_service.core.control import Control, QueuedCall, weights_needed
from rollout_service.core.deck import Rows
from rollout_service.core.dispatch import Dispatcher
from rollout_service.core.evaluation import Evaluations
from rollout_service.core.figures import ShownGroup
from rollout_service.core.fleet import Engine, EngineInfo, Fleet
from rollout_service.core.ledger import Ledger, Paused
from rollout_service.core.messages import (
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
from rollout_service.core.snapshot import Activity, EngineState, Snapshot, describe_engines
from rollout_service.core.stragglers import Stragglers
from rollout_service.core.work import Work
from rollout_service.errors import EngineFailed, RolloutError, RolloutStalled
from rollout_service.protocol import Acknowledge, Problem
from rollout_service.records import Status

OFTEN_IDLE, IDLENESS_SECONDS = 0.06, 30  # a share of the engines' places, and the time that it is averaged over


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
        self._config, self._rows, self.ledger = config, rows, ledger
        self._commands: list[Command] = []
        self._emit = emit = self._commands.append
        self._dispatcher = Dispatcher(emit, whole_groups, config.batch.max_staleness == 0)
        self._admission = Admission(config, rows, ledger, emit, self._dispatcher.cancel, last_step)
        self._evaluations = Evaluations(config, held_out, emit, self._dispatcher.cancel)
        self.fleet = Fleet(config.engine, ledger.weights, emit, self)
        self._control = Control(self._admission, self.fleet, self._evaluations, emit)
        self._stragglers = Stragglers(config, self.fleet, self._dispatcher, self._admission, emit, whole_groups)
        self._gauges: dict[int, Gauges] = {}
        self._judging: dict[int, Work] = {}
        self._began = self._ticked = self._progressed = self._update_moved = now
        self._idleness = 0.0  # the share of the engines' places that has lately been empty
        if ledger.paused and not keep_pause:
            self._admission.record(Paused(None))
        self.fleet.pause = ledger.paused
        self._evaluations.start_due(ledger.weights, ledger.weights.version - 1)
        self.fleet.tick(now)

    @property
    def failure(self) -> RolloutError | None:
        return self._control.failure

    def report_seconds(self, engine: int) -> float:
        """How long a worker may gather events. A report costs as much CPU as several samples.

        While the engines stay full, a delay of part of a sample's time costs nothing. If they often have room
        that no work fills, the staleness bound is what limits the run, and every delay adds to each step.
        """
        if self._config.batch.max_staleness == 0:
            return 0.05
        sample_seconds = self._stragglers.sample_seconds(engine)
        if self._dispatcher.has_room or self._idleness > OFTEN_IDLE:
            return min(max(sample_seconds / 16, 0.05), 1)
        return min(max(sample_seconds / 4, 0.05 if self._admission.holding else 0.3), 1)

    def drain(self, now: float) -> list[Command]:
        self._control.advance(now)
        if self._admission.error:
            self.fail(self._admission.error)
        if not self.failure:
            self._dispatcher.fill(lambda: self._evaluations.next_work() or self._admission.admit())
        commands = self._commands.copy()
        self._commands.clear()
        return commands

    def fail(self, error: RolloutError) -> None:
        """Generation stops. The trainer can still fetch full batches, acknowledge them and send weights."""
        if not self.failure:
            self._control.failure = error
            self._admission.cancel_open()
            self._evaluations.abandon(error)

    def call(self, call: QueuedCall | Acknowledge, fingerprint: str = "") -> None:
        if not isinstance(call, Acknowledge):
            self._control.enqueue(call, fingerprint)
            return
        try:
            self._control.acknowledge(call)
            self._emit(Reply(call.id))
        except RolloutError as error:
            self._emit(Reply(call.id, error))

    def engine_connected(self, engine: int, info: EngineInfo, now: float) -> None:
        # Until its worker has seen some samples, it gets only as many as would fit at their longest.
        fitting = info.memory // self._config.sampling.max_new_tokens if info.memory else info.capacity
        self._dispatcher.set_places(engine, min(max(fitting, 1), info.capacity))
        self.fleet.connected(engine, info, now)

    def report(self, engine: int, events: Sequence[SampleEvent], now: float) -> None:
        places, finished = self._dispatcher.places(engine), 0
        for event in events:
            match event:
                case Generated(request):
                    self._dispatcher.moved(request, in_slot=False)
                    self.fleet.worked(engine)
                    finished += 1
                case Resumed(request):
                    self._dispatcher.moved(request, in_slot=True)
                    finished -= 1
                case Gauges():
                    self._gauges[engine], places = event, event.places
                    self._stragglers.measured(engine, event.speed)
                case Recalled(request, begun):
                    self._dispatcher.recalled(request, begun)
                case Scored() if work := self._dispatcher.scored(event):
                    self._admission.figures.scored(event)
                    self._stragglers.scored(event.tokens)
                    self._scored(work)
                case RowFailed(request, reason, cause) if work := self._dispatcher.work_of(request):
                    self._failed(work, reason, cause)
                case Faulted(request, cause) if work := self._dispatcher.retry(request):
                    self._failed(work, "engine", f"its samples keep failing on the engines: {cause}")
            if isinstance(event, Generated | Scored | RowFailed) or (isinstance(event, Gauges) and event.progressed):
                self._progressed = now
        self._dispatcher.set_places(engine, places, finished)

    def judged(self, group_id: int, reason: str | None, error: str | None, now: float) -> None:
        work, self._progressed = self._judging.pop(group_id), now
        if error and not work.cancelled:
            self._failed(work, "filter", error)
        elif not work.cancelled:
            self._admission.judged(work, reason)

    def engine_down(self, engine: int, cause: str, fatal: bool, now: float, its_fault: bool = True) -> None:
        self._gauges.pop(engine, None)
        self._stragglers.forget(engine)
        self.fleet.down(engine, cause, fatal, now, counts=not (its_fault and self._dispatcher.narrowing_down))
        for work in self._dispatcher.evacuate(engine, its_fault):
            self._failed(work, "engine", f"engines keep going down while they run it: {cause}")

    def engine_refused(self, engine: int, cause: str, holds: Weights | None, now: float) -> None:
        self.fleet.refused(engine, cause, holds, now)
        if holds != self.fleet.current:
            self._dispatcher.evacuate(engine, fault=False)

    def pause_refused(self, engine: int, cause: str, holds: Weights | None, now: float) -> None:
        self._control.pause_refused(f"Engine {engine} cannot be paused, so generation goes on: {cause}")
        self.fleet.done(engine, holds, now)

    def tick(self, now: float) -> None:
        self._stragglers.tick(now)
        self._idleness += (self._dispatcher.idleness - self._idleness) * min((now - self._ticked) / IDLENESS_SECONDS, 1)
        self._retire_the_drained()
        self.fleet.tick(now)
        activity, limit = self._activity(), self._config.budget.stall_seconds
        starting = self.fleet.starting  # starts and loads have deadlines of their own
        if activity == "loading_weights" or (activity == "starting" and starting):
            self._progressed = min(self._progressed + now - self._ticked, now)
        elif activity not in ("generating", "starting"):
            self._progressed = now
        self._ticked = now
        if not self.fleet.update_waits or starting:
            self._update_moved = now
        if all(engine.dead for engine in self.fleet.engines):
            cause = next(engine.first_cause for engine in self.fleet.engines if not engine.leaving)
            self.fail(EngineFailed(f"No engine is left. The first cause: {cause}"))
            self.fleet.withdraw("no engine is left", now)
        elif self._never_up and now - self._began > self._config.engine.start_seconds:
            self.fail(EngineFailed(f"No engine was ready within engine.start_seconds. Awaited: {self._awaited()}."))
        elif now - self._progressed > limit:
            self.fail(
                RolloutStalled(
                    f"Nothing has moved for {limit:g} s while filling batch {self.ledger.filling}. Awaited: "
                    f"{self._awaited()}. If that is only slow, raise budget.stall_seconds."
                )
            )
        if now - self._update_moved > limit:
            self.fleet.withdraw(f"no engine could take it within {limit:g} s. Awaited: {self._awaited()}", now)
        if self._evaluations.running and self.fleet.needs_weights:
            self._evaluations.abandon(weights_needed(self.fleet))

    def capacity_changed(self, engine: int, capacity: int) -> None:
        self._dispatcher.set_capacity(engine, capacity)

    def update_ended(self, weights: Weights, refusal: str | None) -> None:
        self._control.update_ended(weights, refusal)

    def snapshot(self, skipped_prompts: int = 0) -> Snapshot:
        ledger, admission, activity = self.ledger, self._admission, self._activity()
        problem = self.failure or (weights_needed(self.fleet) if activity == "needs_weights" else None)
        bound = self._config.batch.max_staleness
        ready, evaluations = ledger.filling - ledger.next_step, list(self._evaluations.results)
        settings = self._config.batch.groups, self._config.batch.group_size, bound, self._config.sampling.temperature
        return Snapshot(
            status=Status(ledger.next_step, ledger.weights.version, ready, ledger.balance(), evaluations, *settings),
            activity=activity,
            was_up=not self._never_up,
            lineage=ledger.weights.lineage,
            filling=ledger.filling,
            placed=len(ledger.placed),
            last_weighed_step=math.inf if bound is None else ledger.weights.version + bound,
            last_queued_step=admission.queue_room.last_step,
            counts={outcome: dict(reasons) for outcome, reasons in ledger.counts.items()},
            tokens=dict(ledger.tokens),
            queued_bytes=admission.queue_room.sealed_bytes,
            rates=admission.figures.rates(),
            distributions=admission.figures.distributions,
            update_seconds=self.fleet.update_seconds,
            budget_remaining=admission.budget.remaining,
            budget_limit=admission.budget.limit,
            engines=self._engines(),
            set_aside=[self._rows.name(row) for row in admission.deck.set_aside],
            skipped_prompts=skipped_prompts,
            history_skips=ledger.history.skips if self._config.skipping else None,
            problem=Problem.of(problem) if problem else None,
        )

    def shown_groups(self) -> list[ShownGroup]:
        return self._admission.figures.shown()

    def _retire_the_drained(self) -> None:
        for engine in self.fleet.engines:
            idle = not self._dispatcher.generating(engine.index) + self._dispatcher.scoring(engine.index)
            if engine.leaving and idle and not engine.dead and not (engine.info and engine.busy):
                self.fleet.retire(engine.index)

    @property
    def _never_up(self) -> bool:
        return not any(engine.was_up for engine in self.fleet.engines)

    def _engines(self) -> list[EngineState]:
        return [self._state_of(engine) for engine in self.fleet.engines]

    def _state_of(self, engine: Engine) -> EngineState:
        index, state = engine.index, self.fleet.state_of(engine)
        gauges = self._gauges.get(index, Gauges(0))
        slowness = self._stragglers.slowness(index) if state == "serving" else None
        return EngineState(
            state="slow" if slowness else state,
            generating=self._dispatcher.generating(index),
            scoring=self._dispatcher.scoring(index),
            capacity=self._dispatcher.places(index) if engine.info else 0,
            version=engine.holds.version if engine.holds else None,
            cause=slowness or engine.cause,
            speed=gauges.speed or None,
            memory_use=gauges.memory_use,
        )

    def _awaited(self) -> str:
        return describe_engines(self._engines())

    def _activity(self) -> Activity:
        states = {self.fleet.state_of(engine) for engine in self.fleet.engines}
        busy = self._admission.busy or self._evaluations.running
        if self.failure:
            return "failed"
        if self._admission.finished and not busy:
            return "finished"
        if self._never_up or (busy and "starting" in states and not states & {"serving", "needs_weights", "paused"}):
            return "starting"
        if self.fleet.pause:
            return "paused"
        if "loading" in states and "serving" not in states:
            return "loading_weights"
        if self.fleet.needs_weights:
            return "needs_weights"
        return "generating" if busy else "waiting_for_trainer"

    def _scored(self, work: Work) -> None:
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

    def _apply_built_in_filters(self, work: Work) -> None:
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

    def _failed(self, work: Work, reason: str, cause: str) -> None:
        if work.cancelled:
            return
        if work.evaluation:
            self._evaluations.settled(work, cause)
        else:
            self._admission.failed(work, reason, cause)
