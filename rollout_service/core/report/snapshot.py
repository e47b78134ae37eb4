"""The assembler's state at one moment: the one source of `/health`, `/metrics` and `status()`."""

from typing import Literal, get_args

from msgspec import Struct

from rollout_service.core.report.stats import Distributions, Histogram, LastBatch, Rates
from rollout_service.core.report.streaks import Streak
from rollout_service.protocol import Problem
from rollout_service.records import Evaluation, Status

Activity = Literal[
    "starting", "generating", "loading_weights", "paused", "waiting_for_trainer", "needs_weights", "finished", "failed"
]
ACTIVITIES: tuple[Activity, ...] = get_args(Activity)
_DESCRIBED_ENGINES = 4  # at most, in one message


class EngineState(Struct):
    """One engine's state and load, as `/health` and the status page show them."""

    state: str  # starting, serving, slow, loading, paused, needs_weights, down, dead, draining or drained
    generating: int  # samples that have a slot, or wait for one
    scoring: int  # samples that wait for a reward or an environment
    capacity: int  # samples that it could run now
    version: int | None  # None while its weights are unknown
    cause: str | None  # why it is down, slow or without the weights
    speed: float | None = None  # tokens a second for each sample
    memory_use: float | None = None  # the share of its KV memory

    @property
    def healthy(self) -> bool:
        """Whether the engine is up and lacks no weights. It may still be slow."""
        return self.state in ("serving", "loading", "paused", "draining", "slow")

    @property
    def slow(self) -> bool:
        return self.state == "slow"


class TeacherState(Struct, kw_only=True):
    """One teacher's health and backlog, summed over its servers."""

    name: str
    servers: int
    up: int  # of those
    samples: int  # that wait for its scores
    cause: str | None  # why a server is down


class Snapshot(Struct):
    """A run's state at one moment: all that can be known of it from outside the core."""

    status: Status
    activity: Activity
    was_up: bool  # whether any engine has been ready
    lineage: int
    filling: int  # the first batch that is not full
    placed: int  # the groups that it has
    last_step_by_staleness: float  # the last batch that the current weights may fill
    last_step_by_queue: int  # the last batch that the queue's limits allow
    counts: dict[str, dict[str, int]]  # groups, by outcome and reason
    tokens: dict[str, int]  # response tokens, by fate
    queued_bytes: int  # of the full batches
    rates: Rates
    last_batch: LastBatch | None
    streak: Streak | None
    distributions: Distributions
    update_seconds: Histogram  # until the first engine had the weights
    budget_remaining: int  # resubmissions
    budget_limit: int
    engines: list[EngineState]
    set_aside: list[str]  # prompts that are no longer issued, because they fail
    skipped_prompts: int  # those that were too long, or could not be rendered
    history_skips: int | None  # visits that `skipping` passed over; None while skipping is off
    problem: Problem | None  # why the run has failed, or needs weights
    teachers: list[TeacherState] = []
    earlier_evaluations: list[Evaluation] = []  # the latest of each set when the assembler started

    @property
    def awaited(self) -> str:
        """What the run waits for, in words: samples, rewards, servers that are not ready, or else the filters."""
        parts = []
        if generating := sum(engine.generating for engine in self.engines):
            parts.append(f"{generating} samples from the engines")
        if scoring := sum(engine.scoring for engine in self.engines):
            parts.append(f"rewards for {scoring} samples")
        unready = [(index, each) for index, each in enumerate(self.engines) if each.state not in ("serving", "drained")]
        for index, engine in unready[:_DESCRIBED_ENGINES]:
            cause = f": {engine.cause}" if engine.cause else ""
            parts.append(f"engine {index} ({engine.state}{cause})")
        for teacher in self.teachers:
            if teacher.samples or not teacher.up:
                state = f"for {teacher.samples} samples" if teacher.up else "which is not up"
                cause = f" ({teacher.cause})" if teacher.cause else ""
                parts.append(f"the teacher {teacher.name}, {state}{cause}")
        return ", ".join(parts) or "the filters"
