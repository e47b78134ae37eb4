"""The one door into the core: events go in with the time, and commands and snapshots come out.

A change anywhere in `core/` must obey these rules.

1. No I/O. There are no files, sockets, threads or clocks here, and no chance that is not derived from the run's seed.
   The same events at the same times give the same commands, which is what lets tests play hours in a second.
2. One door. An actor calls `handle`, carries out what `take_commands` gives, in order, and decides nothing itself.
   If it needs to know something, that goes into a command or a snapshot. It may also call `report_seconds`.
   Neither that nor `snapshot` changes anything.
3. What must survive a crash is a ledger entry. `Admission.record` applies it and emits it, and the journal applies the
   same entry. All else is lost with the assembler, so it must be something that a new `Run` can do without.
4. Ids, lengths, versions and scores only. The core sees no tokens or rows, except a short excerpt for error messages,
   and the unread bytes of a sample that moves to another engine.
5. Every wait ends: a trainer's call in one `Reply`, a command to an engine in one answer or in `EngineDown`, and a
   run that stands still in `RolloutStalled`.
6. An event may be late. One about a sample or a group that has been given up is ignored.
7. `handle` raises only to refuse an `UpdateProposed`, `TensorsSent` or `DrainRequested`. Nothing has changed then.
"""

import math
from collections.abc import Mapping, Sequence
from typing import assert_never

from rollout_service.config.schema import Config
from rollout_service.core import events, messages
from rollout_service.core.batching import filters
from rollout_service.core.batching.admission import Admission
from rollout_service.core.batching.advantages import advantages
from rollout_service.core.commands import Command, RunFilters
from rollout_service.core.control.calls import Control
from rollout_service.core.control.evaluation import Evaluations
from rollout_service.core.control.steering import Steerer
from rollout_service.core.control.watchdog import Watchdog
from rollout_service.core.fleet.dispatch import Dispatcher
from rollout_service.core.fleet.engines import Fleet
from rollout_service.core.fleet.stragglers import Stragglers
from rollout_service.core.fleet.teachers import Teachers
from rollout_service.core.ledger import Ledger, Paused
from rollout_service.core.open_group import OpenGroup
from rollout_service.core.report.snapshot import Snapshot
from rollout_service.core.report.stats import RunStats
from rollout_service.core.report.view import RunView
from rollout_service.core.sets import Rows
from rollout_service.records import split_advantage

OFTEN_IDLE = 0.06  # the share of the engines' room that may be empty before reports are hurried
IDLENESS_SECONDS = 30  # the time that this share is averaged over

# How long a worker may gather events: a share of a mean sample's time, within bounds.
REPORT_SHARE = 1 / 4
HURRIED_REPORT_SHARE = 1 / 16
SHORTEST_REPORT_SECONDS = 0.05
UNHURRIED_REPORT_SECONDS = 0.3  # the least, while neither an engine nor a batch waits for the report
LONGEST_REPORT_SECONDS = 1


class Run:
    """The core of one run. It hands each event to the parts that it concerns, and gathers their commands."""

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
        """Takes up `ledger`, which it goes on to change. `held_out` has each evaluation's rows, by its name.

        No batch after `last_step` is made. A pause in the ledger is lifted unless `keep_pause` is set.
        `whole_groups` says that a reward scores a group's samples together.
        """
        self._config = config
        self._ledger = ledger
        self._commands: list[Command] = []
        self._emit = emit = self._commands.append
        self._stats = stats = RunStats([source.label for source in config.prompts], emit)
        on_policy = config.batch.max_staleness == 0
        self._dispatcher = dispatcher = Dispatcher(emit, whole_groups=whole_groups, on_policy=on_policy)
        self._admission = admission = Admission(
            config=config,
            rows=rows,
            ledger=ledger,
            stats=stats,
            emit=emit,
            cancel=dispatcher.cancel,
            last_step=last_step,
        )
        self._evaluations = evaluations = Evaluations(config=config, sets=held_out, emit=emit, cancel=dispatcher.cancel)
        self._fleet = fleet = Fleet(
            config=config, ledger=ledger, dispatcher=dispatcher, emit=emit, update_ended=self._update_ended
        )
        self._control = control = Control(
            config=config.engine, ledger=ledger, admission=admission, fleet=fleet, evaluations=evaluations, emit=emit
        )
        self._steerer = Steerer(config=config, rows=rows, ledger=ledger, admission=admission, fleet=fleet, emit=emit)
        pinned = whole_groups or bool(config.players)
        self._stragglers = Stragglers(config=config, fleet=fleet, admission=admission, emit=emit, pinned=pinned)
        self._teachers = teachers = Teachers(config, admission, emit)
        self._view = RunView(
            config=config,
            ledger=ledger,
            stats=stats,
            admission=admission,
            evaluations=evaluations,
            fleet=fleet,
            stragglers=self._stragglers,
            control=control,
            teachers=teachers,
        )
        self._watchdog = Watchdog(
            config=config, fleet=fleet, teachers=teachers, snapshot=self.snapshot, fail=control.fail, began_at=now
        )
        self._filtering: dict[int, OpenGroup] = {}  # the groups whose `RunFilters` has not been answered
        self._ticked_at = now
        self._idleness = 0.0  # the share of the engines' room that has lately been empty

        self._steerer.yield_to_edits()
        if ledger.paused and not keep_pause:
            self._admission.record(Paused(None))
        self._evaluations.start_due(ledger.weights, previous_version=ledger.weights.version - 1)
        self._fleet.tick(now)
        self._teachers.tick(now)
        self._admission.look_ahead()

    def handle(self, event: events.Event, now: float) -> None:
        """Applies one event. `now` is in seconds, and never goes back."""
        match event:
            case events.EngineReported(engine, samples):
                self._report(engine, samples, now)
            case events.Tick():
                self._tick(now)
            case events.Called(call, contents):
                self._control.called(call, contents)
            case events.SteerRequested():
                self._steerer.called(event)
            case events.TensorsSent(call_id, digest):
                self._control.tensors_sent(call_id, digest)
            case events.UpdateProposed(call):
                self._control.check_update(call)
            case events.Filtered():
                self._filters_ran(event, now)
            case events.EngineAdded():
                self._engine_added(event)
            case events.DrainRequested(engine):
                self._fleet.drain(engine, now)
                self._steerer.fleet_changed()
            case events.EngineConnected(engine, info):
                self._fleet.connected(engine, info, now)
            case events.EngineAnswered():
                self._engine_answered(event, now)
            case events.EngineDown():
                self._engine_down(event, now)
            case events.TeacherConnected() | events.TokensScored() | events.TeacherDown():
                if self._teachers.handle(event, now):
                    self._watchdog.progressed(now)
            case events.Crashed(error):
                self._control.fail(error)
            case _:
                assert_never(event)

    def take_commands(self, now: float) -> list[Command]:
        """Returns the commands that follow from the events so far. Events that arrive together need only one call."""
        self._steerer.advance()
        self._control.advance(now)
        if error := self._teachers.error or self._admission.error:
            self._control.fail(error)
        if not self._control.failure:
            self._teachers.fill()
            self._dispatcher.fill(self._next_group)
            self._admission.record_exhaustion()
        self._admission.look_ahead()
        commands = self._commands.copy()
        self._commands.clear()
        return commands

    def snapshot(self, skipped_prompts: int = 0) -> Snapshot:
        """Returns the run's state as of `take_commands`. `skipped_prompts`, which the actor counts, is passed on."""
        return self._view.snapshot(skipped_prompts)

    def report_seconds(self, engine: int) -> float:
        """Returns how long a worker may gather events before it reports them. A report costs several samples' CPU.

        While the engines stay full, a delay of part of a sample's time costs nothing. If they often have room
        that no sample fills, the staleness bound is what limits the run, and every delay adds to each step.
        """
        if self._config.batch.max_staleness == 0:
            return SHORTEST_REPORT_SECONDS
        sample_seconds = self._stragglers.sample_seconds(engine)
        if self._dispatcher.has_room or self._idleness > OFTEN_IDLE:
            seconds = max(sample_seconds * HURRIED_REPORT_SHARE, SHORTEST_REPORT_SECONDS)
        elif self._admission.held_up:
            seconds = max(sample_seconds * REPORT_SHARE, SHORTEST_REPORT_SECONDS)
        else:
            seconds = max(sample_seconds * REPORT_SHARE, UNHURRIED_REPORT_SECONDS)
        return min(seconds, LONGEST_REPORT_SECONDS)

    def _next_group(self) -> OpenGroup | None:
        """Returns the next group to generate. Evaluations go first, since the next update waits for them."""
        return self._evaluations.next_group() or self._admission.admit()

    def _update_ended(self, weights: messages.Weights, refusal: str | None) -> None:
        self._control.update_ended(weights, refusal)  # the fleet is made first, so it cannot be given this itself

    def _report(self, engine: int, samples: Sequence[messages.SampleEvent], now: float) -> None:
        room = self._fleet.engines[engine].load.room
        freed_slots = 0
        progressed = False
        for event in samples:
            match event:
                case messages.Generated(attempt, tokens):
                    self._dispatcher.moved(attempt, in_slot=False, tokens=tokens)
                    self._fleet.generated(engine)
                    freed_slots += 1
                    progressed = True
                case messages.Scored():
                    self._scored(event)
                    progressed = True
                case messages.Resumed(attempt):
                    self._dispatcher.moved(attempt, in_slot=True)
                    freed_slots -= 1
                case messages.Gauges():
                    self._fleet.gauged(engine, event)
                    self._stragglers.measured(engine, event.speed)
                    room = event.room
                    progressed = progressed or event.progressed
                case messages.RequestsRefused(by_reason):
                    self._stats.refused(by_reason)
                case messages.Recalled(attempt, begun):
                    self._dispatcher.recalled(attempt, begun)
                case messages.RowFailed(attempt, reason, cause):
                    if group := self._dispatcher.group_of(attempt):
                        self._failed(group, reason, cause)
                    progressed = True
                case messages.Faulted(attempt, cause):
                    if group := self._dispatcher.retry(attempt, fault=True):
                        self._failed(group, "engine", f"its samples keep failing on the engines: {cause}")
        if progressed:
            self._watchdog.progressed(now)
        self._dispatcher.set_room(engine, room, freed_slots)

    def _filters_ran(self, event: events.Filtered, now: float) -> None:
        group = self._filtering.pop(event.group_id)
        self._watchdog.progressed(now)
        if group.cancelled:
            return
        if event.error:
            self._failed(group, "filter", event.error)
            return
        for result, advantage in zip(group.in_order(), event.advantages or (), strict=False):
            result.advantage, by_turn = split_advantage(advantage)
            if by_turn:
                group.revise(result).turn_advantages = by_turn
        self._filtered(group, event.reason)

    def _filtered(self, group: OpenGroup, reason: str | None) -> None:
        """Passes the filters' verdict to admission, by way of the teachers if the group may reach the trainer."""
        if self._config.teachers and (reason is None or self._config.budget.on_exhausted == "fill"):
            self._teachers.add(group, reason)
        else:
            self._admission.filtered(group, reason)

    def _engine_added(self, event: events.EngineAdded) -> None:
        if event.engine == len(self._fleet.engines):  # those of the config are there from the start
            self._fleet.add()
        if event.drained:
            self._fleet.retire(event.engine)
        self._steerer.fleet_changed()

    def _engine_answered(self, event: events.EngineAnswered, now: float) -> None:
        engine = event.engine
        failure = event.refusal
        if failure and self._fleet.engines[engine].state == "pausing":
            self._control.pause_refused(f"Engine {engine} cannot be paused, so generation goes on: {failure}")
            failure = None
        self._fleet.answered(engine, event.loaded_weights, now, failure)
        if failure and event.loaded_weights != self._ledger.weights:
            self._dispatcher.evacuate(engine, fault=False)

    def _engine_down(self, event: events.EngineDown, now: float) -> None:
        self._stragglers.forget(event.engine)
        # Crashes that narrow down the search for a poisonous row do not use up the engine's restarts.
        uses_a_restart = not (event.its_fault and self._dispatcher.narrowing_down)
        self._fleet.down(event.engine, cause=event.cause, fatal=event.fatal, uses_a_restart=uses_a_restart, now=now)
        for group in self._dispatcher.evacuate(event.engine, fault=event.its_fault):
            self._failed(group, "engine", f"engines keep going down while they run it: {event.cause}")

    def _tick(self, now: float) -> None:
        self._stragglers.tick(now)
        self._admission.report_tokens()
        share = min((now - self._ticked_at) / IDLENESS_SECONDS, 1)
        self._idleness += (self._dispatcher.idleness - self._idleness) * share
        self._ticked_at = now
        self._fleet.retire_the_drained()
        self._fleet.tick(now)
        self._teachers.tick(now)
        self._admission.look_ahead()
        self._watchdog.tick(self._view.activity(), now)
        if self._evaluations.running and self._fleet.needs_weights:
            self._evaluations.abandon(self._fleet.weights_needed())

    def _scored(self, result: messages.Scored) -> None:
        group = self._dispatcher.scored(result)
        if not group:
            return
        self._stats.scored(result)
        self._stragglers.scored(result.tokens)
        if group.complete:
            self._completed(group)
        elif not group.evaluation:
            self._admission.sample_scored(group)

    def _completed(self, group: OpenGroup) -> None:
        if cause := messages.never_answered(result.unanswered for result in group.results.values()):
            for result in group.results.values():
                group.revise(result).reward = math.nan  # as in any group whose reward has failed
            self._failed(group, "reward", cause)
            return
        group.lower_missing_scores()
        if group.evaluation:
            self._evaluations.settled(group)
            return
        results = group.in_order()
        by_rule = advantages([result.reward for result in results], self._config.advantage.rule)
        for result, advantage in zip(results, by_rule, strict=True):
            result.advantage = advantage
        if self._config.has_own_filter_or_advantage:
            self._filtering[group.group_id] = group
            self._emit(RunFilters(self._admission.assembly(group)))
        else:
            self._apply_built_in_filters(group)

    def _apply_built_in_filters(self, group: OpenGroup) -> None:
        """Runs the built-in filters here, since they read only scores and are not users' code."""
        scores = filters.GroupScores(group.in_order())
        reason = None
        for entry in self._config.filters:
            try:
                answer = filters.BUILT_IN[entry.function](scores, **entry.args)
                reason = filters.reason_of(answer, entry, scores)
            except LookupError as error:
                self._failed(group, "filter", f"the filter {entry.label}: {error}")
                return
            if reason:
                break
        self._filtered(group, reason)

    def _failed(self, group: OpenGroup, reason: str, cause: str) -> None:
        if group.cancelled:
            return
        if group.evaluation:
            self._evaluations.settled(group, reason, cause)
        else:
            self._admission.failed(group, reason, cause)
