"""Finds engines that are far slower than the rest, and moves samples off them and off those that are being drained.

A slow engine gets only what it can finish in time, and its samples move once a batch might have to wait for them.
They keep their tokens. An episode cannot leave its environment, nor a sample the group that it is scored with,
so those stay with their worker, which has another engine make their tokens.
"""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass

from rollout_service.config.schema import Config
from rollout_service.core.batching.admission import Admission
from rollout_service.core.commands import Command, Warn
from rollout_service.core.fleet.engines import Fleet, FleetEngine
from rollout_service.core.open_group import OpenGroup

# Shares of the fleet's speed: an engine is slow from when it falls below the first until it reaches the second.
SLOW = 1 / 3
RECOVERED = 0.8
SLOW_SECONDS = 5  # of generating, so that a hiccup does not count
LOOK_SECONDS = 0.5  # between two looks at the fleet
# A slow engine that gets no samples is lent one now and then, for long enough to test its speed.
TEST_EVERY_SECONDS = 30
TEST_SECONDS = 2

MEAN_TOKENS_RATE = 0.02  # the share of each sample in the moving mean
MOST_TOKENS_FADE = 0.9995  # with each sample, so that the longest is forgotten in the end
USUAL_SPEED_FADE = 0.99  # with each look


@dataclass(slots=True)
class _Pace:
    """One engine's speed, and whether it counts as slow."""

    speed: float  # tokens a second for each sample
    behind_for: float = 0.0  # seconds of generating below `SLOW`
    slow: bool = False
    tested_at: float = 0.0  # when its latest speed test began


@dataclass(kw_only=True)
class Stragglers:
    """Compares the engines' speeds, and tells the dispatcher which engines to spare and which samples to move."""

    config: Config
    fleet: Fleet
    admission: Admission
    emit: Callable[[Command], None]
    pinned: bool  # whether samples must stay with their worker

    def __post_init__(self) -> None:
        self.ledger = self.fleet.ledger
        self.dispatcher = self.fleet.dispatcher
        self._paces: dict[int, _Pace] = {}  # of the engines whose speed is known
        self._fleet_speed = 0.0
        # Fading sums for the usual speed, in which each engine counts by the tokens that it makes.
        self._weighted_speeds = 0.0
        self._total_throughput = 0.0
        self._mean_tokens = 0.0
        self._most_tokens = float(self.config.max_new_tokens)
        self._batch_seconds = 0.0  # how long the last batch took to fill
        self._filling = self.ledger.filling
        self._filling_since: float | None = None  # None for the first batch, whose beginning was not seen
        self._looked_at = -math.inf

    def measured(self, engine: int, speed: float) -> None:
        """Records an engine's speed, in tokens a second for each sample. 0 means that it is unknown."""
        if speed:
            self._paces.setdefault(engine, _Pace(speed)).speed = speed

    def scored(self, tokens: int) -> None:
        """Learns how long samples are."""
        self._mean_tokens += (tokens - self._mean_tokens) * (MEAN_TOKENS_RATE if self._mean_tokens else 1)
        self._most_tokens = max(self._most_tokens * MOST_TOKENS_FADE, tokens)

    def forget(self, engine: int) -> None:
        """Clears the record of an engine that has gone down."""
        self._paces.pop(engine, None)
        self.dispatcher.set_quota(engine, None)

    def sample_seconds(self, engine: int) -> float:
        """Returns how long a sample of mean length takes on this engine, or 0 while that is unknown."""
        return self._mean_tokens / self._paces[engine].speed if engine in self._paces else 0.0

    def slowness(self, engine: int) -> str | None:
        """Returns in words how slow the engine is, or None if it is not slow."""
        pace = self._paces.get(engine)
        if not pace or not pace.slow:
            return None
        return f"it makes {pace.speed:.3g} tokens a second for each sample, and the others {self._fleet_speed:.3g}"

    def tick(self, now: float) -> None:
        """Compares the engines' speeds, sets the quotas of slow ones, and moves samples."""
        if now - self._looked_at < LOOK_SECONDS:
            return
        self._looked_at = now
        self._time_the_batches(now)
        self._fleet_speed = self._measure_fleet_speed()
        for engine in self.fleet.engines:
            slow = engine.index in self._paces and self._check_pace(engine, now)
            self.dispatcher.set_quota(engine.index, self._quota(engine, now) if slow else None)
            self._move_samples(engine, slow, now)

    def _time_the_batches(self, now: float) -> None:
        filled = self.ledger.filling - self._filling  # negative after a rewind
        if not filled:
            return
        if filled > 0 and self._filling_since is not None:
            self._batch_seconds = (now - self._filling_since) / filled
        self._filling = self.ledger.filling
        self._filling_since = now

    def _measure_fleet_speed(self) -> float:
        """Returns the healthy engines' median speed, capped at their usual speed, since idle ones are faster."""
        speeds = {}
        for engine in self.fleet.engines:
            pace = self._paces.get(engine.index)
            if pace and not pace.slow and engine.status in ("serving", "loading", "paused"):
                speeds[engine.index] = pace.speed
        if not speeds:
            return 0.0
        throughputs = {index: speed * len(self.fleet.engines[index].load.generating) for index, speed in speeds.items()}
        if any(throughputs.values()):
            weighted = sum(speeds[index] * throughputs[index] for index in speeds)
            self._weighted_speeds = self._weighted_speeds * USUAL_SPEED_FADE + weighted
            self._total_throughput = self._total_throughput * USUAL_SPEED_FADE + sum(throughputs.values())
        usual = self._weighted_speeds / self._total_throughput if self._total_throughput else 0.0
        return min(statistics.median_high(speeds.values()), usual)

    def _check_pace(self, engine: FleetEngine, now: float) -> bool:
        """Returns whether the engine is slow, as of this look."""
        pace = self._paces[engine.index]
        if pace.speed >= self._fleet_speed * (RECOVERED if pace.slow else SLOW):
            pace.slow = False
            pace.behind_for = 0.0
        elif not pace.slow and engine.load.generating and not self.ledger.paused:
            pace.behind_for += LOOK_SECONDS
            if pace.behind_for >= SLOW_SECONDS:
                pace.slow = True
                pace.tested_at = now - TEST_SECONDS  # as if a test had just ended, so its samples may move at once
                self.emit(Warn(f"{engine.name} is slow: {self.slowness(engine.index)}."))
        return pace.slow

    def _move_samples(self, engine: FleetEngine, slow: bool, now: float) -> None:
        gives_up_due_samples = slow and now - self._paces[engine.index].tested_at >= TEST_SECONDS

        def must_move(group: OpenGroup) -> bool:
            # A weight update waits for an evaluation, so its groups have no time to spare.
            batches = 0 if group.evaluation else self.admission.batches_to_spare(group.least_version)
            return gives_up_due_samples and self._seconds_to_spare(batches) <= 0

        if self.pinned:
            self.dispatcher.relay(engine.index, must_move)
        elif engine.leaving:
            self.dispatcher.recall(engine.index, lambda _: True)
        elif gives_up_due_samples:
            self.dispatcher.recall(engine.index, must_move)

    def _quota(self, engine: FleetEngine, now: float) -> float:
        """Returns how many new samples a slow engine may have: any if they would be in time, or else one for a test."""
        pace = self._paces[engine.index]
        batches = self.admission.batches_to_spare(self.ledger.weights.version)
        if self._seconds_to_spare(batches) >= self.sample_seconds(engine.index):
            return math.inf
        test_is_due = engine.load.quota == 1 or now - pace.tested_at > TEST_EVERY_SECONDS
        if test_is_due and not engine.load.generating:  # or it would keep due samples from moving
            pace.tested_at = now  # the test has yet to begin
            return 1
        return 0

    def _seconds_to_spare(self, batches: float) -> float:
        """Returns how long a sample can be delayed, and still be made in time by a healthy engine if it proves long."""
        if batches == math.inf:
            return math.inf
        return batches * self._batch_seconds - self._most_tokens / self._fleet_speed
