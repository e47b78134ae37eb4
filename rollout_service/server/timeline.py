"""The run's last half hour, and what has been holding it back."""

import contextlib
import time
from collections import Counter, deque
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from rollout_service.core.snapshot import Snapshot

POINT_SECONDS = 2
KEPT_POINTS = 900  # half an hour
JUDGED_POINTS = 30  # a minute
LOW_ACCEPTANCE = 0.33  # below this, the filter is the bottleneck
# Shares of the engines' capacity.
_MOSTLY_IDLE = 0.5
_WELL_USED = 0.8
_FULL = 0.9

Bottleneck = Literal["generation", "rewards", "filter", "trainer"]


class Stopwatch:
    """Runs while anyone is inside `running`."""

    def __init__(self) -> None:
        self._inside = 0
        self._total = 0.0  # up to `_since`
        self._since = 0.0

    @property
    def is_running(self) -> bool:
        return self._inside > 0

    @property
    def seconds(self) -> float:
        if self.is_running:
            return self._total + (time.monotonic() - self._since)
        return self._total

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._update_total()
        self._inside += 1
        try:
            yield
        finally:
            self._update_total()
            self._inside -= 1

    def _update_total(self) -> None:
        self._total = self.seconds
        self._since = time.monotonic()


class Point(Struct):
    """One moment in the status page's charts."""

    time: float
    acceptance_rate: float | None
    reward_before_filter: float | None
    reward_after_filter: float | None
    generated_tokens: int  # so far
    generating: int  # this and the next two count samples, over all engines
    scoring: int
    capacity: int
    held_by: Bottleneck | None = None


class Timeline:
    """Keeps a point every `POINT_SECONDS`, and names the bottleneck from the latest."""

    def __init__(self) -> None:
        self.points: deque[Point] = deque(maxlen=KEPT_POINTS)

    def add(self, snapshot: Snapshot, *, trainer_waits: bool) -> None:
        """Does nothing if the last point is recent."""
        now = time.time()
        if self.points and 0 <= now - self.points[-1].time < POINT_SECONDS:  # the clock may be set back
            return
        point = Point(
            time=now,
            acceptance_rate=snapshot.rates.acceptance,
            reward_before_filter=snapshot.rates.reward_before_filter,
            reward_after_filter=snapshot.rates.reward_after_filter,
            generated_tokens=snapshot.distributions.generated_tokens,
            generating=sum(engine.generating for engine in snapshot.engines),
            scoring=sum(engine.scoring for engine in snapshot.engines),
            capacity=sum(engine.capacity for engine in snapshot.engines),
        )
        point.held_by = _held_by(snapshot, point, trainer_waits=trainer_waits)
        self.points.append(point)

    def bottleneck(self) -> tuple[Bottleneck | None, str]:
        """What has held the run back most often in the last minute, and a sentence on it."""
        recent = list(self.points)[-JUDGED_POINTS:]
        votes = Counter(point.held_by for point in recent if point.held_by)
        if not votes:
            return None, "The run is starting."
        [(name, _)] = votes.most_common(1)
        return name, _sentence(name, [point for point in recent if point.held_by == name])


def _held_by(snapshot: Snapshot, point: Point, *, trainer_waits: bool) -> Bottleneck | None:
    """The bottleneck at one moment. docs/monitoring.md has the rules as a table."""
    activity = snapshot.activity
    if activity in ("starting", "finished", "failed"):
        return None
    if activity in ("waiting_for_trainer", "paused", "needs_weights"):
        return "trainer"
    ready = snapshot.status.ready_batches
    mostly_idle = point.generating + point.scoring < _MOSTLY_IDLE * point.capacity
    if not trainer_waits and (ready > 1 or (ready and mostly_idle)):  # one full batch may be the one in training
        return "trainer"
    if point.scoring > point.generating and point.generating < _FULL * point.capacity:
        return "rewards"
    engines_are_empty = point.capacity > 0 and not point.generating
    being_judged = activity == "generating" and engines_are_empty and snapshot.status.groups["open"] > 0
    if being_judged or _is_low(point.acceptance_rate):
        return "filter"
    return "generation"


def _sentence(name: Bottleneck, points: list[Point]) -> str:
    """`points` are those at which `name` was the bottleneck."""
    if name == "filter":
        rate = points[-1].acceptance_rate
        if _is_low(rate):
            return f"The bottleneck is the filter: it keeps {rate:.0%} of groups, so most generation is thrown away."
        return "The bottleneck is the filter: groups wait for its verdict."
    running = sum(min(point.generating, point.capacity) for point in points)
    capacity = sum(point.capacity for point in points)
    use = running / max(capacity, 1)
    engines = f"the engines are {use:.0%} full"
    if name == "trainer":
        return f"The bottleneck is the trainer: work waits for it, and {engines}."
    if name == "rewards":
        scoring = sum(point.scoring for point in points) / len(points)
        waiting = f"{scoring:.0f} samples wait for a score or an environment"
        return f"The bottleneck is the rewards: {waiting}, and {engines}."
    if use > _WELL_USED:
        return f"The bottleneck is generation: {engines}."
    return f"The bottleneck is generation: {engines}, and batches wait for their longest samples or for an engine."


def _is_low(acceptance_rate: float | None) -> bool:
    return acceptance_rate is not None and acceptance_rate < LOW_ACCEPTANCE
