"""The one door into the core: events go in with the time, and commands and snapshots come out.

A change anywhere in `core/` must obey these rules.

1. No I/O. There are no files, sockets, threads or clocks here, and no chance that is not derived from the run's seed.
   The same events at the same times give the same commands, which is what lets tests play hours in a second.
2. One door. An actor calls `handle`, carries out what `take_commands` gives, in order, and decides nothing itself.
   If it needs to know something, that goes into a command or a snapshot. The only other question is
   `report_seconds`.
3. What must survive a crash is a ledger entry. `Admission.record` applies it and emits it, and the journal applies the
   same entry. All else is lost with the assembler, so it must be something that a new `Run` can do without.
4. Ids, lengths, versions and scores only. Tokens and rows pass the core by, but for an excerpt for errors, and the
   unread bytes of a sample that moves to another engine.
5. Every wait ends: a trainer's call in one `Reply`, a command to an engine in one answer or in `EngineDown`, and a
   run that stands still in `RolloutStalled`.
6. An event may be late. One about a sample or a group that has been given up is ignored.
7. `handle` raises only to refuse an `UpdateProposed`, `TensorsSent` or `DrainRequested`. Nothing has changed then.
"""

import math
from collections.abc import Mapping, Sequence
from typing import assert_never

from rollout_service.config.schema import Config
from rollout_service.core import events
from rollout_service.core.batching import filters
from rollout_service.core.batching.admission import Admission
from rollout_service.core.batching.missing_scores import lower_missing_scores, never_answered
from rollout_service.core.commands import Command, Judge, ScoreTokens, SetPause
from rollout_service.core.control.calls import Control, weights_needed
from rollout_service.core.control.evaluation import Evaluations
from rollout_service.core.control.steering import Steerer
from rollout_service.core.control.watchdog import Watchdog
from rollout_service.core.fleet.dispatch import Dispatcher
from rollout_service.core.fleet.engines import Fleet
from rollout_service.core.fleet.stragglers import Stragglers
from rollout_service.core.fleet.teachers import Teachers
from rollout_service.core.ledger import Ledger, Paused
from rollout_service.core.messages import (
    EngineInfo,
    Faulted,
    Gauges,
    Generated,
    Recalled,
    RequestsRefused,
    Resumed,
    RowFailed,
    SampleEvent,
    Scored,
    Weights,
)
from rollout_service.core.open_group import OpenGroup
from rollout_service.core.report.snapshot import Snapshot
from rollout_service.core.report.stats import RunStats
from rollout_service.core.report.view import RunView
from rollout_service.core.sets import Rows
from rollout_service.errors import RolloutError
from rollout_service.records import split_advantage

OFTEN_IDLE = 0.06  # the share of the engines' places that may be empty before reports are hurried
IDLENESS_SECONDS = 30  # the time that this share is averaged over

# How long a worker may gather events: a share of a mean sample's time, within bounds.
REPORT_SHARE = 1 / 4
HURRIED_REPORT_SHARE = 1 / 16
SHORTEST_REPORT_SECONDS = 0.05
UNHURRIED_REPORT_SECONDS = 0.3  # the least, while neither an engine nor a batch waits for the report
LONGEST_REPORT_SECONDS = 1


class Run:
    """The assembler's decisions. It hands each event to the parts that it concerns, and gathers their commands."""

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
        self._commands: list[Command] = []
        self._emit = self._commands.append
        self._stats = RunStats([source.label for source in config.prompts], self._emit)
        self._dispatcher = Dispatcher(self._emit, whole_groups=whole_groups, on_policy=config.batch.max_staleness == 0)
        self._admission = Admission(
            config=config,
            rows=rows,
            ledger=ledger,
            stats=self._stats,
            emit=self._emit,
            cancel=self._dispatcher.cancel,
            last_step=last_step,
        )
        self._evaluations = Evaluations(config=config, sets=held_out, emit=self._emit, cancel=self._dispatcher.cancel)
        self._fleet = Fleet(
            config=config.engine,
            current=ledger.weights,
            emit=self._emit,
            capacity_changed=self._dispatcher.set_capacity,
            update_ended=self._update_ended,
        )
        self._control = Control(
            config=config.engine,
            ledger=ledger,
            admission=self._admission,
            fleet=self._fleet,
            evaluations=self._evaluations,
            emit=self._emit,
        )
        self._steerer = Steerer(
            config=config, rows=rows, ledger=ledger, admission=self._admission, fleet=self._fleet, emit=self._emit
        )
        self._stragglers = Stragglers(
            config=config,
            ledger=ledger,
            fleet=self._fleet,
            dispatcher=self._dispatcher,
            admission=self._admission,
            emit=self._emit,
            whole_groups=whole_groups,
        )
        self._teachers = Teachers(
            config=config,
            emit=self._emit,
            command_for=lambda server, group: ScoreTokens(server, self._admission.assembly(group)),
            scored=self._admission.judged,
            failed=lambda group, cause: self._failed(group, "teacher", cause),
        )
        self._view = RunView(
            config=config,
            ledger=ledger,
            stats=self._stats,
            admission=self._admission,
            evaluations=self._evaluations,
            dispatcher=self._dispatcher,
            fleet=self._fleet,
            stragglers=self._stragglers,
            control=self._control,
            teachers=self._teachers,
        )
        self._watchdog = Watchdog(
            config=config,
            ledger=ledger,
            fleet=self._fleet,
            teachers=self._teachers,
            view=self._view,
            fail=self._fail,
            now=now,
        )
        self._users_code_judges = config.users_code_judges
        self._judging: dict[int, OpenGroup] = {}  # the groups whose `Judge` has not been answered
        self._ticked_at = now
        self._idleness = 0.0  # the share of the engines' places that has lately been empty

        if ledger.paused and not keep_pause:
            self._admission.record(Paused(None))
        self._fleet.pause = ledger.paused
        self._evaluations.start_due(ledger.weights, previous_version=ledger.weights.version - 1)
        self._fleet.tick(now)
        self._teachers.tick(now)

    def handle(self, event: events.Event, now: float) -> None:
        """`now` is in seconds, and never goes back."""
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
            case events.Judged():
                self._judged(event, now)
            case events.EngineAdded():
                self._engine_added(event)
            case events.DrainRequested(engine):
                self._fleet.drain(engine, now)
                self._steerer.fleet_changed = True
            case events.EngineConnected(engine, info):
                self._engine_connected(engine, info, now)
            case events.EngineAnswered():
                self._engine_answered(event, now)
            case events.EngineDown():
                self._engine_down(event, now)
            case events.TeacherConnected() | events.TokensScored() | events.TeacherDown():
                if self._teachers.handle(event, now):
                    self._watchdog.progressed(now)
            case events.Crashed(error):
                self._fail(error)
            case _:
                assert_never(event)

    def take_commands(self, now: float) -> list[Command]:
        """What follows from the events so far. Events that arrive together should be answered by one call."""
        self._steerer.advance()
        self._control.advance(now)
        if error := self._teachers.error or self._admission.error:
            self._fail(error)
        if not self._control.failure:
            self._teachers.fill()
            self._dispatcher.fill(self._next_group)
            self._admission.note_the_end()
        commands = self._commands.copy()
        self._commands.clear()
        return commands

    def snapshot(self, skipped_prompts: int = 0) -> Snapshot:
        """The run as it stands. `skipped_prompts`, which only the prompt set knows, is passed through."""
        return self._view.snapshot(skipped_prompts)

    def report_seconds(self, engine: int) -> float:
        """How long a worker may gather events. A report costs as much CPU as several samples.

        While the engines stay full, a delay of part of a sample's time costs nothing. If they often have free places
        that no sample fills, the staleness bound is what limits the run, and every delay adds to each step.
        """
        if self._config.batch.max_staleness == 0:
            return SHORTEST_REPORT_SECONDS
        sample_seconds = self._stragglers.sample_seconds(engine)
        if self._dispatcher.has_free_places or self._idleness > OFTEN_IDLE:
            seconds = max(sample_seconds * HURRIED_REPORT_SHARE, SHORTEST_REPORT_SECONDS)
        elif self._admission.held_up:
            seconds = max(sample_seconds * REPORT_SHARE, SHORTEST_REPORT_SECONDS)
        else:
            seconds = max(sample_seconds * REPORT_SHARE, UNHURRIED_REPORT_SECONDS)
        return min(seconds, LONGEST_REPORT_SECONDS)

    def _next_group(self) -> OpenGroup | None:
        """Evaluations go first, since the next update waits for them."""
        return self._evaluations.next_group() or self._admission.admit()

    def _fail(self, error: RolloutError) -> None:
        """Generation stops. The trainer can still fetch full batches, acknowledge them and send weights."""
        if not self._control.failure:
            self._control.failure = error
            self._admission.cancel_open()
            self._evaluations.abandon(error)

    def _engine_connected(self, engine: int, info: EngineInfo, now: float) -> None:
        # Until its worker has seen some samples, it gets only as many as would fit at their longest.
        fitting = info.memory // self._config.max_new_tokens if info.memory else info.capacity
        self._dispatcher.set_places(engine, min(max(fitting, 1), info.capacity))
        self._fleet.connected(engine, info, now)

    def _report(self, engine: int, samples: Sequence[SampleEvent], now: float) -> None:
        places = self._dispatcher.places(engine)
        freed_slots = 0
        progressed = False
        for event in samples:
            match event:
                case Generated(request, tokens):
                    if group := self._dispatcher.group_of(request):
                        group.generated_tokens += tokens
                    self._dispatcher.moved(request, in_slot=False)
                    self._fleet.generated(engine)
                    freed_slots += 1
                    progressed = True
                case Scored():
                    self._scored(event)
                    progressed = True
                case Resumed(request):
                    self._dispatcher.moved(request, in_slot=True)
                    freed_slots -= 1
                case Gauges():
                    self._fleet.gauged(engine, event)
                    self._stragglers.measured(engine, event.speed)
                    places = event.places
                    progressed = progressed or event.progressed
                case RequestsRefused(by_reason):
                    self._stats.refused(by_reason)
                case Recalled(request, begun):
                    self._dispatcher.recalled(request, begun)
                case RowFailed(request, reason, cause):
                    if group := self._dispatcher.group_of(request):
                        self._failed(group, reason, cause)
                    progressed = True
                case Faulted(request, cause):
                    if group := self._dispatcher.retry(request, fault=True):
                        self._failed(group, "engine", f"its samples keep failing on the engines: {cause}")
        if progressed:
            self._watchdog.progressed(now)
        self._dispatcher.set_places(engine, places, freed_slots)

    def _judged(self, event: events.Judged, now: float) -> None:
        group = self._judging.pop(event.group_id)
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
        """Teachers score every group that may reach the trainer, as a rejected one may if it is needed as a filler."""
        if self._config.teachers and (reason is None or self._config.budget.on_exhausted == "fill"):
            self._admission.foresee(group, accepted=reason is None)
            self._teachers.add(group, reason)
        else:
            self._admission.judged(group, reason)

    def _engine_added(self, event: events.EngineAdded) -> None:
        if event.engine == len(self._fleet.engines):  # those of the config are there from the start
            self._fleet.add()
        if event.drained:
            self._fleet.retire(event.engine)
        self._steerer.fleet_changed = True

    def _engine_answered(self, event: events.EngineAnswered, now: float) -> None:
        engine = event.engine
        if not event.refusal:
            self._fleet.answered(engine, event.loaded_weights, now)
        elif isinstance(self._fleet.engines[engine].busy_with, SetPause):
            self._control.pause_refused(f"Engine {engine} cannot be paused, so generation goes on: {event.refusal}")
            self._fleet.answered(engine, event.loaded_weights, now)
        else:
            self._fleet.load_failed(engine, cause=event.refusal, loaded_weights=event.loaded_weights, now=now)
            if event.loaded_weights != self._fleet.current:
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
        weight = min((now - self._ticked_at) / IDLENESS_SECONDS, 1)
        self._idleness += (self._dispatcher.idleness - self._idleness) * weight
        self._ticked_at = now
        self._retire_the_drained()
        self._fleet.tick(now)
        self._teachers.tick(now)
        self._watchdog.tick(now)
        if self._evaluations.running and self._fleet.needs_weights:
            self._evaluations.abandon(weights_needed(self._fleet))

    def _update_ended(self, weights: Weights, refusal: str | None) -> None:
        """The fleet and `Control` need each other, and the fleet is made first."""
        self._control.update_ended(weights, refusal)

    def _retire_the_drained(self) -> None:
        for engine in self._fleet.engines:
            if not engine.leaving or engine.dead:
                continue
            has_samples = self._dispatcher.generating(engine.index) or self._dispatcher.scoring(engine.index)
            owes_an_answer = engine.info and engine.busy_with
            if not has_samples and not owes_an_answer:
                self._fleet.retire(engine.index)

    def _scored(self, result: Scored) -> None:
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
        if cause := never_answered(result.unanswered for result in group.results.values()):
            for result in group.results.values():
                group.revise(result).reward = math.nan  # as in any group whose reward has failed
            self._failed(group, "reward", cause)
            return
        lower_missing_scores(group)
        if group.evaluation:
            self._evaluations.settled(group)
        elif not self._users_code_judges:
            self._apply_built_in_filters(group)
        else:
            self._judging[group.group_id] = group
            self._emit(Judge(self._admission.assembly(group)))

    def _apply_built_in_filters(self, group: OpenGroup) -> None:
        """They read only scores and are not users' code, so they need no `Judge`."""
        scores = filters.GroupScores.of(group.in_order(), self._admission.assembly(group).advantages)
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
