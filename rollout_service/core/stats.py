"""What a run has been doing lately, for the metrics and the status page. Unlike the ledger, it is not durable."""

import bisect
from collections import deque
from collections.abc import Iterable, Sequence

from msgspec import Struct, field

from rollout_service.core.ledger import Summary
from rollout_service.core.messages import Scored
from rollout_service.core.open_group import OpenGroup

RECENT_GROUPS = 512
SHOWN_GROUPS = 8
SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)
_TOKENS = tuple(2**power for power in range(3, 17))
_STEPS = (0, 1, 2, 3, 4, 6, 8, 16)


class Histogram(Struct):
    bounds: Sequence[float]
    counts: list[int]  # for each bound, and beyond the last
    total: float = 0.0

    @classmethod
    def of(cls, bounds: Sequence[float]) -> "Histogram":
        return cls(bounds, [0] * (len(bounds) + 1))

    def add(self, values: Iterable[float]) -> None:
        for value in values:
            self.counts[bisect.bisect_left(self.bounds, value)] += 1
            self.total += value


class Distributions(Struct):
    lengths: dict[str, Histogram] = field(
        default_factory=lambda: {fate: Histogram.of(_TOKENS) for fate in ("delivered", "filtered", "wasted")}
    )
    staleness: Histogram = field(default_factory=lambda: Histogram.of(_STEPS))
    reward_seconds: Histogram = field(default_factory=lambda: Histogram.of(SECONDS))
    generated_tokens: int = 0


class Rates(Struct):
    """Over the last scored groups. Each is None until there is one."""

    acceptance: float | None
    reward_before_filter: float | None
    reward_after_filter: float | None
    acceptance_by_set: dict[str, float | None]


class ShownGroup(Struct):
    group_id: int
    row: int
    outcome: str
    reason: str | None
    samples: list[Scored]
    prompt_id: str = ""
    prompt: str = ""


class RunStats:
    def __init__(self, sets: Sequence[str]) -> None:
        self.distributions = Distributions()
        self._sets = sets
        self._verdicts: deque[tuple[bool, float]] = deque(maxlen=RECENT_GROUPS)
        self._verdicts_by_set: list[deque[bool]] = [deque(maxlen=RECENT_GROUPS) for _ in sets]
        self._shown: dict[bool, deque[ShownGroup]] = {kept: deque(maxlen=SHOWN_GROUPS) for kept in (True, False)}

    @property
    def any_scored(self) -> bool:
        return bool(self._verdicts)

    def scored(self, result: Scored) -> None:
        self.distributions.generated_tokens += result.tokens
        self.distributions.reward_seconds.add((result.reward_seconds,))

    def judged(self, work: OpenGroup, source: int, summary: Summary) -> None:
        kept = summary.rejected_for is None
        self._verdicts.append((kept, summary.mean_reward))
        self._verdicts_by_set[source].append(kept)
        outcome = "accepted" if kept else "rejected"
        self._shown[kept].append(ShownGroup(work.group_id, work.row, outcome, summary.rejected_for, work.in_order()))

    def failed(self, work: OpenGroup, cause: str) -> None:
        self._shown[False].append(ShownGroup(work.group_id, work.row, "failed", cause, list(work.results.values())))

    def placed(self, summary: Summary, step: int) -> None:
        self.distributions.lengths["delivered"].add(summary.lengths)
        self.distributions.staleness.add((step - summary.oldest_version,))

    def rates(self) -> Rates:
        return Rates(
            _mean([kept for kept, _ in self._verdicts]),
            _mean([reward for _, reward in self._verdicts]),
            _mean([reward for kept, reward in self._verdicts if kept]),
            dict(zip(self._sets, map(_mean, self._verdicts_by_set), strict=True)),
        )

    def shown(self) -> list[ShownGroup]:
        return [group for groups in self._shown.values() for group in reversed(groups)]


def _mean(values: Sequence[float]) -> float | None:
    return sum(values) / len(values) if values else None
