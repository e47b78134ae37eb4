"""Describes the run: what it is doing, the state of each engine, and the snapshot.

It decides nothing. But asking whether admission is busy looks for the next prompt, which records any skips on the way.
"""

import math

from rollout_service.config.schema import Config
from rollout_service.core.batching.admission import Admission
from rollout_service.core.control.calls import Control, weights_needed
from rollout_service.core.control.evaluation import Evaluations
from rollout_service.core.fleet.dispatch import Dispatcher
from rollout_service.core.fleet.engines import Fleet, FleetEngine
from rollout_service.core.fleet.stragglers import Stragglers
from rollout_service.core.fleet.teachers import Teachers
from rollout_service.core.ledger import Ledger
from rollout_service.core.messages import Gauges
from rollout_service.core.report.snapshot import Activity, EngineState, Snapshot, describe_awaited
from rollout_service.core.report.stats import RunStats
from rollout_service.core.report.streaks import Streak
from rollout_service.core.sets import current_limits
from rollout_service.protocol import Problem
from rollout_service.records import Status


class RunView:
    """Reads the parts of a `Run`."""

    def __init__(
        self,
        *,
        config: Config,
        ledger: Ledger,
        stats: RunStats,
        admission: Admission,
        evaluations: Evaluations,
        dispatcher: Dispatcher,
        fleet: Fleet,
        stragglers: Stragglers,
        control: Control,
        teachers: Teachers,
    ) -> None:
        self._config = config
        self._ledger = ledger
        self._stats = stats
        self._admission = admission
        self._evaluations = evaluations
        self._dispatcher = dispatcher
        self._fleet = fleet
        self._stragglers = stragglers
        self._control = control
        self._teachers = teachers

    def activity(self) -> Activity:
        """What the run as a whole is doing. The first that applies wins."""
        states = {self._fleet.state_of(engine) for engine in self._fleet.engines}
        busy = self._admission.busy or self._evaluations.running
        awaits_a_restart = "starting" in states and not states & {"serving", "needs_weights", "paused"}
        if self._control.failure:
            return "failed"
        if self._admission.finished and not busy:
            return "finished"
        if not self._fleet.was_up or not self._teachers.were_up or (busy and awaits_a_restart):
            return "starting"
        if self._fleet.pause:
            return "paused"
        if "loading" in states and "serving" not in states:
            return "loading_weights"
        if self._fleet.needs_weights:
            return "needs_weights"
        return "generating" if busy else "waiting_for_trainer"

    def awaited(self) -> str:
        """What the run waits for, in words for an error message."""
        return describe_awaited(self._engine_states(), self._teachers.states())

    def snapshot(self, skipped_prompts: int) -> Snapshot:
        ledger = self._ledger
        admission = self._admission
        activity = self.activity()
        bound = self._config.batch.max_staleness
        held_out = {entry.label for entry in self._config.evaluations}
        return Snapshot(
            status=self._status(),
            activity=activity,
            was_up=self._fleet.was_up and self._teachers.were_up,
            lineage=ledger.weights.lineage,
            filling=ledger.filling,
            placed=len(ledger.placed),
            last_weighed_step=math.inf if bound is None else ledger.weights.version + bound,
            last_queued_step=admission.last_queued_step,
            counts={outcome: dict(reasons) for outcome, reasons in ledger.counts.items()},
            tokens=dict(ledger.tokens),
            queued_bytes=admission.queued_bytes,
            rates=self._stats.rates(),
            last_batch=self._stats.last_batch,
            streak=self._streak(),
            distributions=self._stats.distributions,
            update_seconds=self._fleet.update_seconds,
            budget_remaining=admission.budget_remaining,
            budget_limit=self._config.max_resubmissions,
            engines=self._engine_states(),
            set_aside=admission.set_aside,
            skipped_prompts=skipped_prompts,
            history_skips=ledger.history.skips if self._config.skipping else None,
            problem=self._problem(activity),
            teachers=self._teachers.states(),
            earlier_evaluations=[each for name, each in ledger.evaluations.items() if name in held_out],
        )

    def _streak(self) -> Streak | None:
        """A set that only teachers score has the reward 0 throughout, and nothing is wrong with that."""
        streak = self._stats.streaks.current()
        if streak and streak.kind == "same_reward":
            return streak if all(self._config.has_reward(source.label) for source in self._config.prompts) else None
        return streak

    def _status(self) -> Status:
        ledger = self._ledger
        batch = self._config.batch
        return Status(
            next_step=ledger.next_step,
            version=ledger.weights.version,
            ready_batches=ledger.filling - ledger.next_step,
            groups=ledger.balance(),
            evaluations=list(self._evaluations.results),
            batch_groups=batch.groups,
            group_size=batch.group_size,
            max_staleness=batch.max_staleness,
            temperature=self._config.temperature,
            max_new_tokens=max(current_limits(self._config, ledger.steering).values()),
        )

    def _problem(self, activity: Activity) -> Problem | None:
        if self._control.failure:
            return Problem.of(self._control.failure)
        if activity == "needs_weights":
            return Problem.of(weights_needed(self._fleet))
        return None

    def _engine_states(self) -> list[EngineState]:
        return [self._state_of(engine) for engine in self._fleet.engines]

    def _state_of(self, engine: FleetEngine) -> EngineState:
        index = engine.index
        state = self._fleet.state_of(engine)
        gauges = engine.gauges or Gauges(places=0)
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
