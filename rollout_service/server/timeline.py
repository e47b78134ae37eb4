"""Keeps the run's load over the last seconds, and works out its bottleneck from that."""

import contextlib
import itertools
import time
from collections import Counter, deque
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from rollout_service.core.report.snapshot import Snapshot, TeacherState

POINT_SECONDS = 0.9  # a little under the time between two of the service's checks
WINDOW_SECONDS = 20
LOW_ACCEPTANCE = 0.33  # below this, the filter is the bottleneck
# Shares of the engines' capacity.
_MOSTLY_IDLE = 0.5
_WELL_USED = 0.8
_FULL = 0.9

Bottleneck = Literal["generation", "rewards", "teacher", "filter", "trainer"]


class Stopwatch:
    """Adds up the time during which at least one caller is inside `running`."""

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
        if not self.is_running:
            self._since = time.monotonic()
        self._inside += 1
        try:
            yield
        finally:
            self._inside -= 1
            if not self.is_running:
                self._total += time.monotonic() - self._since


class Point(Struct):
    """The run's load at one moment."""

    time: float  # monotonic
    acceptance_rate: float | None
    rated_groups: int
    generated_tokens: int  # so far
    generating: int  # this and the next two count samples, over all engines
    scoring: int
    capacity: int
    teacher: TeacherState | None  # the one that most samples wait for
    held_by: Bottleneck | None = None


class Timeline:
    """The run's load over the last `WINDOW_SECONDS`, about once a second."""

    def __init__(self) -> None:
        self._points: deque[Point] = deque()

    def add(self, snapshot: Snapshot, *, trainer_waits: bool) -> None:
        """Records a point from the snapshot, unless the last point is recent."""
        now = time.monotonic()
        if self._points and now - self._points[-1].time < POINT_SECONDS:
            return
        point = Point(
            time=now,
            acceptance_rate=snapshot.rates.acceptance,
            rated_groups=snapshot.rates.groups,
            generated_tokens=snapshot.distributions.generated_tokens,
            generating=sum(engine.generating for engine in snapshot.engines),
            scoring=sum(engine.scoring for engine in snapshot.engines),
            capacity=sum(engine.capacity for engine in snapshot.engines),
            teacher=max(snapshot.teachers, key=lambda teacher: teacher.samples, default=None),
        )
        point.held_by = _held_by(snapshot, point, trainer_waits=trainer_waits)
        self._points.append(point)
        while now - self._points[0].time > WINDOW_SECONDS:
            self._points.popleft()

    def sentence(self) -> str:
        """Returns a sentence that names the commonest bottleneck in the window."""
        points = [point for point in self._points if point.held_by]
        if not points:
            return "The run is starting."
        [(name, _)] = Counter(point.held_by for point in points).most_common(1)
        return _sentence(name, points)

    def tokens_a_second(self) -> float | None:
        """Returns the rate of tokens in the samples that were scored in the window, or None if it is too early."""
        if len(self._points) < 2:
            return None
        tokens = sum(max(b.generated_tokens - a.generated_tokens, 0) for a, b in itertools.pairwise(self._points))
        return tokens / (self._points[-1].time - self._points[0].time)


def _held_by(snapshot: Snapshot, point: Point, *, trainer_waits: bool) -> Bottleneck | None:
    """Returns the bottleneck at one moment. docs/reference/metrics.md has the rules as a table."""
    activity = snapshot.activity
    if activity in ("starting", "finished", "failed"):
        return None
    if activity in ("waiting_for_trainer", "paused", "needs_weights"):
        return "trainer"
    ready = snapshot.status.ready_batches
    mostly_idle = point.generating + point.scoring < _MOSTLY_IDLE * point.capacity
    if not trainer_waits and (ready > 1 or (ready and mostly_idle)):  # one full batch may be the one in training
        return "trainer"
    at_teacher = point.teacher.samples if point.teacher else 0
    if max(point.scoring, at_teacher) > point.generating and point.generating < _FULL * point.capacity:
        return "teacher" if at_teacher > point.scoring else "rewards"
    engines_are_empty = point.capacity > 0 and not point.generating
    being_filtered = activity == "generating" and engines_are_empty and snapshot.status.groups["open"] > 0
    if being_filtered or _is_low(point.acceptance_rate):
        return "filter"
    return "generation"


def _sentence(name: Bottleneck | None, points: list[Point]) -> str:
    if name == "filter":
        rate = points[-1].acceptance_rate
        if _is_low(rate):
            return f"The bottleneck is the filter: it kept {rate:.0%} of the last {points[-1].rated_groups} groups."
        return "The bottleneck is the filter: groups wait for its verdict."
    running = sum(min(point.generating, point.capacity) for point in points)
    use = running / max(sum(point.capacity for point in points), 1)
    engines = f"the engines were {use:.0%} full"
    window = f"in the last {WINDOW_SECONDS} s"
    if name == "trainer":
        return f"The bottleneck is the trainer: {window} work waited for it, and {engines}."
    if name == "rewards":
        scoring = sum(point.scoring for point in points) / len(points)
        waiting = f"{scoring:.0f} samples waited for a score or an environment"
        return f"The bottleneck is the rewards: {window} about {waiting}, and {engines}."
    if name == "teacher":
        teachers = [point.teacher for point in points if point.teacher and point.held_by == name]
        waiting = f"about {sum(teacher.samples for teacher in teachers) / len(teachers):.0f} samples waited for it"
        return f"The bottleneck is the teacher {teachers[-1].name}: {window} {waiting}, and {engines}."
    if use > _WELL_USED:
        return f"The bottleneck is generation: {window} {engines}."
    return f"The bottleneck is generation: {window} {engines}, and batches waited for their longest samples."


def _is_low(acceptance_rate: float | None) -> bool:
    return acceptance_rate is not None and acceptance_rate < LOW_ACCEPTANCE
