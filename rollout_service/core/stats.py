"""What a run has been doing lately, for the metrics and the status page. Unlike the ledger, it is not durable."""

import bisect
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from msgspec import Struct, field

from rollout_service.core.commands import Warn
from rollout_service.core.ledger import DropOutcome, Summary
from rollout_service.core.messages import Scored
from rollout_service.core.open_group import OpenGroup

RECENT_GROUPS = 512  # that `Rates` are taken over
SHOWN_GROUPS = 8  # accepted ones, and as many others
MANY_SEQUENCES = 3  # in one sample: worth a warning

# The bounds of histograms.
SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)
_TOKENS = tuple(2**power for power in range(3, 17))
_STEPS = (0, 1, 2, 3, 4, 6, 8, 16)
_SEQUENCES = (1, 2, 4, 8, 16, 32)


class Histogram(Struct):
    """Counts of values up to and including each bound. They are not cumulative."""

    bounds: Sequence[float]
    counts: list[int]  # for each bound, and beyond the last
    total: float = 0.0  # the sum of the values

    @classmethod
    def of(cls, bounds: Sequence[float]) -> "Histogram":
        """An empty one."""
        return cls(bounds, [0] * (len(bounds) + 1))

    def add(self, values: Iterable[float]) -> None:
        for value in values:
            self.counts[bisect.bisect_left(self.bounds, value)] += 1
            self.total += value


class Distributions(Struct):
    """Since this assembler started: responses' lengths by fate, groups' staleness in steps, and rewards' times."""

    lengths: dict[str, Histogram] = field(
        default_factory=lambda: {fate: Histogram.of(_TOKENS) for fate in ("delivered", "filtered", "wasted")}
    )
    staleness: Histogram = field(default_factory=lambda: Histogram.of(_STEPS))
    reward_seconds: Histogram = field(default_factory=lambda: Histogram.of(SECONDS))
    sequences: Histogram = field(default_factory=lambda: Histogram.of(_SEQUENCES))  # of each sample
    generated_tokens: int = 0
    malformed_calls: int = 0


class Rates(Struct):
    """Over the last scored groups. Each is None until there is one."""

    acceptance: float | None
    reward_before_filter: float | None
    reward_after_filter: float | None
    acceptance_by_set: dict[str, float | None]


class ShownGroup(Struct):
    """A recent group, for the status page. The actor fills in the prompt, which the core never sees."""

    group_id: int
    row: int
    outcome: str  # accepted, rejected or failed
    reason: str | None  # why it was rejected, or the cause of its failure
    samples: list[Scored]
    prompt_id: str = ""
    prompt: str = ""


class RunStats:
    """Is told of each sample and group as it ends. `sets` names the prompt sources."""

    def __init__(self, sets: Sequence[str], emit: Callable[[Warn], None]) -> None:
        self.distributions = Distributions()
        self._sets = sets
        self._emit = emit
        self._warned_of_sequences = False
        self._verdicts: deque[tuple[bool, float]] = deque(maxlen=RECENT_GROUPS)  # whether kept, and mean reward
        self._verdicts_by_set: list[deque[bool]] = [deque(maxlen=RECENT_GROUPS) for _ in sets]
        self._shown_accepted: deque[ShownGroup] = deque(maxlen=SHOWN_GROUPS)
        self._shown_dropped: deque[ShownGroup] = deque(maxlen=SHOWN_GROUPS)

    @property
    def any_scored(self) -> bool:
        """Whether any training group has got as far as a verdict."""
        return bool(self._verdicts)

    def scored(self, result: Scored) -> None:
        self.distributions.generated_tokens += result.tokens
        self.distributions.reward_seconds.add((result.reward_seconds,))
        self.distributions.sequences.add((result.sequences,))
        self.distributions.malformed_calls += result.malformed_calls
        if result.sequences >= MANY_SEQUENCES and not self._warned_of_sequences:
            self._warned_of_sequences = True
            self._emit(
                Warn(
                    f"A sample has {result.sequences} sequences, and the trainer computes each one's whole context. "
                    "Its agent rewrites or branches the conversation: see docs/agents.md."
                )
            )

    def judged(self, group: OpenGroup, source: int, summary: Summary) -> None:
        kept = summary.rejected_for is None
        self._verdicts.append((kept, summary.mean_reward))
        self._verdicts_by_set[source].append(kept)
        shown = self._shown_accepted if kept else self._shown_dropped
        shown.append(
            ShownGroup(
                group_id=group.group_id,
                row=group.row,
                outcome="accepted" if kept else "rejected",
                reason=summary.rejected_for,
                samples=group.in_order(),
            )
        )

    def failed(self, group: OpenGroup, cause: str) -> None:
        samples = list(group.results.values())
        self._shown_dropped.append(
            ShownGroup(group_id=group.group_id, row=group.row, outcome="failed", reason=cause, samples=samples)
        )

    def dropped(self, outcome: DropOutcome, lengths: list[int]) -> None:
        self.distributions.lengths["wasted" if outcome == "failed" else "filtered"].add(lengths)

    def discarded(self, lengths: list[int]) -> None:
        self.distributions.lengths["wasted"].add(lengths)

    def placed(self, summary: Summary, step: int) -> None:
        self.distributions.lengths["delivered"].add(summary.lengths)
        self.distributions.staleness.add((step - summary.oldest_version,))

    def rates(self) -> Rates:
        return Rates(
            acceptance=_mean([kept for kept, _ in self._verdicts]),
            reward_before_filter=_mean([reward for _, reward in self._verdicts]),
            reward_after_filter=_mean([reward for kept, reward in self._verdicts if kept]),
            acceptance_by_set=dict(zip(self._sets, map(_mean, self._verdicts_by_set), strict=True)),
        )

    def shown(self) -> list[ShownGroup]:
        """The accepted groups and then the others, each with the newest first."""
        return [*reversed(self._shown_accepted), *reversed(self._shown_dropped)]


def _mean(values: Sequence[float]) -> float | None:
    return sum(values) / len(values) if values else None
