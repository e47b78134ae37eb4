"""The run's last half hour, and what has been holding it back."""

import contextlib
import time
from collections import Counter, deque
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from rollout_service.core.snapshot import Snapshot

POINT_SECONDS = 2
KEPT_POINTS = 900
JUDGED_POINTS = 30
LOW_ACCEPTANCE = 0.33
Bottleneck = Literal["generation", "rewards", "filter", "trainer"]


class Stopwatch:
    """Runs while anyone is inside `running`."""

    def __init__(self) -> None:
        self.inside = 0
        self._total = 0.0
        self._since = 0.0

    @property
    def seconds(self) -> float:
        return self._total + (time.monotonic() - self._since if self.inside else 0)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._total = self.seconds
        self._since = time.monotonic()
        self.inside = self.inside + 1
        try:
            yield
        finally:
            self._total = self.seconds
            self._since = time.monotonic()
            self.inside = self.inside - 1


class Point(Struct):
    time: float
    acceptance_rate: float | None
    reward_before_filter: float | None
    reward_after_filter: float | None
    generated_tokens: int
    generating: int
    scoring: int
    capacity: int
    held_by: Bottleneck | None


class Timeline:
    def __init__(self) -> None:
        self.points: deque[Point] = deque(maxlen=KEPT_POINTS)

    def add(self, snapshot: Snapshot, trainer_waits: bool) -> None:
        now = time.time()
        rates = snapshot.rates
        if self.points and 0 <= now - self.points[-1].time < POINT_SECONDS:
            return
        load = [sum(getattr(e, name) for e in snapshot.engines) for name in ("generating", "scoring", "capacity")]
        generating, scoring, capacity = load
        held_by = _held_by(snapshot, trainer_waits, generating, scoring, capacity)
        rewards = rates.reward_before_filter, rates.reward_after_filter
        tokens = snapshot.distributions.generated_tokens
        self.points.append(Point(now, rates.acceptance, *rewards, tokens, generating, scoring, capacity, held_by))

    def bottleneck(self) -> tuple[Bottleneck | None, str]:
        """What has held the run back most often in the last minute, and a sentence on it."""
        recent = list(self.points)[-JUDGED_POINTS:]
        if not (votes := Counter(point.held_by for point in recent if point.held_by)):
            return None, "The run is starting."
        name = votes.most_common(1)[0][0]
        points = [point for point in recent if point.held_by == name]
        use = sum(min(p.generating, p.capacity) for p in points) / max(sum(p.capacity for p in points), 1)
        rate = points[-1].acceptance_rate
        if name == "filter":
            low = rate is not None and rate < LOW_ACCEPTANCE
            return name, "The bottleneck is the filter: " + (
                f"it keeps {rate:.0%} of groups, so most generation is thrown away."
                if low
                else "groups wait for its verdict."
            )
        scoring = sum(point.scoring for point in points) / len(points)
        return name, {
            "trainer": f"The bottleneck is the trainer: work waits for it, and the engines are {use:.0%} full.",
            "rewards": f"The bottleneck is the rewards: {scoring:.0f} samples wait for a score or an environment, and "
            f"the engines are {use:.0%} full.",
            "generation": f"The bottleneck is generation: the engines are {use:.0%} full"
            + ("." if use > 0.8 else ", and batches wait for their longest samples or for an engine."),
        }[name]


def _held_by(
    snapshot: Snapshot, trainer_waits: bool, generating: int, scoring: int, capacity: int
) -> Bottleneck | None:
    activity = snapshot.activity
    ready = snapshot.status.ready_batches
    rate = snapshot.rates.acceptance
    if activity in ("starting", "finished", "failed"):
        return None
    if activity in ("waiting_for_trainer", "paused", "needs_weights"):
        return "trainer"
    if not trainer_waits and (ready > 1 or (ready and generating + scoring < capacity / 2)):
        return "trainer"
    if scoring > generating and generating < 0.9 * capacity:
        return "rewards"
    being_judged = activity == "generating" and capacity and snapshot.status.groups["open"] and not generating
    return "filter" if being_judged or (rate is not None and rate < LOW_ACCEPTANCE) else "generation"
