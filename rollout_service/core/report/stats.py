"""A run's recent statistics, for the metrics and the status page. Unlike the ledger, they are not durable."""

import bisect
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal

from msgspec import Struct, field

from rollout_service.core.commands import Warn
from rollout_service.core.ledger import BatchRecord, Summary
from rollout_service.core.messages import EpisodeError, Scored
from rollout_service.core.report.streaks import Streaks
from rollout_service.core.report.summaries import error_shares, mean_scores
from rollout_service.records import BatchStats

RECENT_GROUPS = 512  # that `Rates` are taken over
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
        """Returns an empty histogram with these bounds."""
        return cls(bounds, [0] * (len(bounds) + 1))

    def add(self, values: Iterable[float]) -> None:
        for value in values:
            self.counts[bisect.bisect_left(self.bounds, value)] += 1
            self.total += value


class Distributions(Struct):
    """Histograms and counts of lengths, staleness, rewards' times and errors, since this assembler started."""

    lengths: dict[str, Histogram] = field(
        default_factory=lambda: {fate: Histogram.of(_TOKENS) for fate in ("delivered", "filtered", "wasted")}
    )
    staleness: Histogram = field(default_factory=lambda: Histogram.of(_STEPS))
    reward_seconds: Histogram = field(default_factory=lambda: Histogram.of(SECONDS))
    sequences: Histogram = field(default_factory=lambda: Histogram.of(_SEQUENCES))  # of each sample
    generated_tokens: int = 0
    malformed_calls: int = 0
    episode_errors: Counter[str] = field(default_factory=Counter)  # samples, by cause
    refused_requests: Counter[str] = field(default_factory=Counter)  # of agents, by `ApiError.reason`


class Rates(Struct):
    """The acceptance rate and mean rewards of the latest scored groups. Each is None until there is such a group."""

    groups: int
    acceptance: float | None
    reward_before_filter: float | None
    reward_after_filter: float | None
    acceptance_by_set: dict[str, float | None]
    scores_before_filter: dict[str, float]
    scores_after_filter: dict[str, float]
    episode_errors: dict[str, float] = {}  # the share of samples, by cause. A cause that none has is left out


class LastBatch(Struct):
    """The step and statistics of the newest batch that this assembler has filled."""

    step: int
    stats: BatchStats


class RunStats:
    """Gathers a run's statistics from each sample and group as it ends. `sets` names the training sets."""

    def __init__(self, sets: Sequence[str], emit: Callable[[Warn], None]) -> None:
        self.distributions = Distributions()
        self.streaks = Streaks()
        self.last_batch: LastBatch | None = None
        self._emit = emit
        self._warned_of_sequences = False
        self._recent: deque[Summary] = deque(maxlen=RECENT_GROUPS)
        self._verdicts_by_set: dict[str, deque[bool]] = {name: deque(maxlen=RECENT_GROUPS) for name in sets}
        self._rates: Rates | None = None

    def scored(self, result: Scored) -> None:
        self.distributions.generated_tokens += result.tokens
        self.distributions.reward_seconds.add((result.reward_seconds,))
        self.distributions.sequences.add((result.sequences,))
        self.distributions.malformed_calls += result.malformed_calls
        if result.error:
            self.distributions.episode_errors[result.error.cause] += 1
        if result.sequences >= MANY_SEQUENCES and not self._warned_of_sequences:
            self._warned_of_sequences = True
            self._emit(
                Warn(
                    f"A sample has {result.sequences} sequences, and the trainer computes each one's whole context. "
                    "Its agent rewrites or branches the conversation: see docs/agents.md."
                )
            )

    def refused(self, by_reason: Mapping[str, int]) -> None:
        self.distributions.refused_requests.update(by_reason)

    def filtered(self, summary: Summary, error_of_all: EpisodeError | None) -> None:
        self._recent.append(summary)
        self._verdicts_by_set[summary.source].append(summary.rejected_for is None)
        self._rates = None
        self.streaks.filtered(summary, error_of_all)

    def sealed(self, step: int, batch: BatchRecord) -> None:
        assert batch.stats
        self.last_batch = LastBatch(step, batch.stats)

    def ended(self, fate: Literal["filtered", "wasted"], lengths: list[int]) -> None:
        """Counts the response lengths of a group that will be in no batch."""
        self.distributions.lengths[fate].add(lengths)

    def placed(self, summary: Summary, step: int) -> None:
        self.distributions.lengths["delivered"].add(summary.lengths)
        self.distributions.staleness.add((step - summary.oldest_version,))

    def rates(self) -> Rates:
        if not self._rates:  # every waiting rank asks for a snapshot each second
            kept = [group for group in self._recent if group.rejected_for is None]
            self._rates = Rates(
                groups=len(self._recent),
                acceptance=len(kept) / len(self._recent) if self._recent else None,
                reward_before_filter=_mean([group.mean_reward for group in self._recent]),
                reward_after_filter=_mean([group.mean_reward for group in kept]),
                acceptance_by_set={name: _mean(verdicts) for name, verdicts in self._verdicts_by_set.items()},
                scores_before_filter=mean_scores(self._recent),
                scores_after_filter=mean_scores(kept),
                episode_errors=error_shares(self._recent),
            )
        return self._rates


def _mean(values: Sequence[float]) -> float | None:
    return sum(values) / len(values) if values else None
