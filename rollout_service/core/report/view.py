"""Reads the parts of a run, and describes it: its activity, each engine's state, and the snapshot."""

import math
from dataclasses import dataclass

from rollout_service.config.schema import Config
from rollout_service.core.batching.admission import Admission
from rollout_service.core.control.calls import Control
from rollout_service.core.control.evaluation import Evaluations
from rollout_service.core.fleet.engines import Fleet, FleetEngine
from rollout_service.core.fleet.stragglers import Stragglers
from rollout_service.core.fleet.teachers import Teachers
from rollout_service.core.ledger import Ledger
from rollout_service.core.messages import Gauges
from rollout_service.core.report.snapshot import Activity, EngineState, Snapshot
from rollout_service.core.report.stats import RunStats
from rollout_service.core.report.streaks import Streak
from rollout_service.core.sets import current_limits
from rollout_service.protocol import Problem
from rollout_service.records import Status


@dataclass(frozen=True, kw_only=True)
class RunView:
    """A read-only view of the parts of a `Run`."""

    config: Config
    ledger: Ledger
    stats: RunStats
    admission: Admission
    evaluations: Evaluations
    fleet: Fleet
    stragglers: Stragglers
    control: Control
    teachers: Teachers

    def activity(self) -> Activity:
        """Returns what the run as a whole is doing. The first that applies wins."""
        states = {engine.status for engine in self.fleet.engines}
        busy = self.admission.busy or self.evaluations.running
        awaits_a_restart = "starting" in states and not states & {"serving", "needs_weights", "paused"}
        if self.control.failure:
            return "failed"
        if self.admission.finished and not busy:
            return "finished"
        if not self.fleet.was_up or not self.teachers.were_up or (busy and awaits_a_restart):
            return "starting"
        if self.ledger.paused:
            return "paused"
        if "loading" in states and "serving" not in states:
            return "loading_weights"
        if self.fleet.needs_weights:
            return "needs_weights"
        return "generating" if busy else "waiting_for_trainer"

    def snapshot(self, skipped_prompts: int) -> Snapshot:
        ledger = self.ledger
        admission = self.admission
        activity = self.activity()
        bound = self.config.batch.max_staleness
        held_out = {entry.label for entry in self.config.evaluations}
        return Snapshot(
            status=self._status(),
            activity=activity,
            was_up=self.fleet.was_up and self.teachers.were_up,
            lineage=ledger.weights.lineage,
            filling=ledger.filling,
            placed=len(ledger.placed),
            last_step_by_staleness=math.inf if bound is None else ledger.weights.version + bound,
            last_step_by_queue=admission.queue_limit.last_step,
            counts={outcome: dict(reasons) for outcome, reasons in ledger.counts.items()},
            tokens=dict(ledger.tokens),
            queued_bytes=admission.queue_limit.sealed_bytes,
            rates=self.stats.rates(),
            last_batch=self.stats.last_batch,
            streak=self._streak(),
            distributions=self.stats.distributions,
            update_seconds=self.fleet.update_seconds,
            budget_remaining=admission.budget.remaining,
            budget_limit=admission.budget.limit,
            engines=[self._state_of(engine) for engine in self.fleet.engines],
            set_aside=[admission.rows.name(row) for row in admission.sampler.set_aside],
            skipped_prompts=skipped_prompts,
            history_skips=ledger.history.skips if self.config.skipping else None,
            problem=self._problem(activity),
            teachers=self.teachers.states(),
            earlier_evaluations=[each for name, each in ledger.evaluations.items() if name in held_out],
        )

    def _streak(self) -> Streak | None:
        """Returns any streak that is worth a warning. A set that only teachers score rightly has the reward 0."""
        streak = self.stats.streaks.current()
        if streak and streak.kind == "same_reward":
            return streak if all(self.config.has_reward(source.label) for source in self.config.prompts) else None
        return streak

    def _status(self) -> Status:
        ledger = self.ledger
        config = self.config
        batch = config.batch
        sampling = config.training_samplings[0]
        return Status(
            next_step=ledger.next_step,
            version=ledger.weights.version,
            ready_batches=ledger.filling - ledger.next_step,
            groups=ledger.balance(),
            evaluations=list(self.evaluations.results),
            batch_groups=batch.groups,
            group_size=batch.group_size,
            max_staleness=batch.max_staleness,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            max_new_tokens=max(current_limits(config, ledger.steering).values()),
            mixes_temperatures=config.mixes_temperatures,
            advantage=config.advantage.function,
            has_agent=config.has_agent,
            images=self.admission.rows.may_show_images,
            routed_experts=config.routed_experts,
            teachers=[teacher.name for teacher in config.teachers],
            filters=[entry.label for entry in config.filters],
            evaluation_sets=[entry.label for entry in config.evaluations],
            prompts=len(self.admission.rows),
        )

    def _problem(self, activity: Activity) -> Problem | None:
        if self.control.failure:
            return Problem.of(self.control.failure)
        if activity == "needs_weights":
            return Problem.of(self.fleet.weights_needed())
        return None

    def _state_of(self, engine: FleetEngine) -> EngineState:
        gauges = engine.gauges or Gauges(room=0)
        slowness = self.stragglers.slowness(engine.index) if engine.status == "serving" else None
        return EngineState(
            state="slow" if slowness else engine.status,
            generating=len(engine.load.generating),
            scoring=len(engine.load.scoring),
            capacity=engine.load.room if engine.info else 0,
            version=engine.loaded_weights.version if engine.loaded_weights else None,
            cause=slowness or engine.cause,
            speed=gauges.speed or None,
            memory_use=gauges.memory_use,
        )
