"""The assembler's state at one moment: the one source of `/health`, `/metrics` and `status()`."""

from typing import Literal, get_args

from msgspec import Struct

from rollout_service.core.stats import Distributions, Histogram, Rates
from rollout_service.protocol import Problem
from rollout_service.records import Status

Activity = Literal[
    "starting", "generating", "loading_weights", "paused", "waiting_for_trainer", "needs_weights", "finished", "failed"
]
ACTIVITIES: tuple[Activity, ...] = get_args(Activity)


class EngineState(Struct):
    state: str
    generating: int
    scoring: int  # or waiting for their environment
    capacity: int
    version: int | None
    cause: str | None
    speed: float | None = None  # tokens a second for each sample
    memory_use: float | None = None

    @property
    def healthy(self) -> bool:
        return self.state in ("serving", "loading", "paused", "draining", "slow")

    @property
    def slow(self) -> bool:
        return self.state == "slow"


class Snapshot(Struct):
    status: Status
    activity: Activity
    was_up: bool  # whether any engine has been ready
    lineage: int
    filling: int
    placed: int
    last_weighed_step: float  # the last batch that the current weights may fill
    last_queued_step: int  # the last batch that the queue has room for
    counts: dict[str, dict[str, int]]
    tokens: dict[str, int]
    queued_bytes: int  # of the full batches
    rates: Rates
    distributions: Distributions
    update_seconds: Histogram
    budget_remaining: int
    budget_limit: int
    engines: list[EngineState]
    set_aside: list[str]
    skipped_prompts: int
    history_skips: int | None  # None while skipping is off
    problem: Problem | None  # why the run has failed, or needs weights

    @property
    def awaited(self) -> str:
        return describe_engines(self.engines)


def describe_engines(engines: list[EngineState]) -> str:
    generating = sum(engine.generating for engine in engines)
    scoring = sum(engine.scoring for engine in engines)
    parts = [f"{generating} samples from the engines"] if generating else []
    parts += [f"rewards for {scoring} samples"] if scoring else []
    parts += [
        f"engine {index} ({engine.state}{f': {engine.cause}' if engine.cause else ''})"
        for index, engine in enumerate(engines)
        if engine.state not in ("serving", "drained")
    ][:4]
    return ", ".join(parts) or "the filters"
