"""The built-in filters, and how any filter's answer becomes a reason. They read scores, never tokens."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple, Protocol

import numpy as np
from pydantic import Field

from rollout_service.config.schema import FunctionConfig
from rollout_service.core.advantages import TOLERANCE, varies
from rollout_service.errors import shorten
from rollout_service.records import Verdict

Fraction = Annotated[float, Field(ge=0, le=1)]


class ScoredSample(Protocol):
    @property
    def reward(self) -> float: ...
    @property
    def scores(self) -> Mapping[str, float]: ...
    @property
    def advantage(self) -> float: ...
    @property
    def finish_reason(self) -> str: ...


class ScoredGroup(Protocol):
    @property
    def samples(self) -> Sequence[ScoredSample]: ...


class SampleScores(NamedTuple):
    reward: float
    scores: Mapping[str, float]
    advantage: float
    finish_reason: str


class GroupScores(NamedTuple):
    samples: Sequence[SampleScores]


def nonzero_std(group: ScoredGroup, score: str | None = None, tolerance: Fraction = TOLERANCE) -> bool:
    """Keep a group whose rewards, or whose values of the named score, differ. A group of one is kept."""
    return len(group.samples) == 1 or varies(_values(group, score), tolerance)


def zero_advantage(group: ScoredGroup) -> bool:
    """Reject a group that would give no gradient."""
    return any(sample.advantage != 0 for sample in group.samples)


def pass_rate(
    group: ScoredGroup, low: Fraction = 0.0, high: Fraction = 1.0, score: str | None = None, threshold: float = 1.0
) -> Verdict:
    """Keep a group if the share of samples that reach `threshold` lies between `low` and `high`, inclusive."""
    rate = sum(value >= threshold - TOLERANCE for value in _values(group, score)) / len(group.samples)
    return Verdict(low <= rate <= high, "too_hard" if rate < low else "too_easy" if rate > high else None)


def max_truncated(group: ScoredGroup, fraction: Fraction = 0.5) -> Verdict:
    """Reject a group if more than `fraction` of its samples ran into `max_new_tokens`."""
    keep = sum(sample.finish_reason == "length" for sample in group.samples) / len(group.samples) <= fraction
    return Verdict(keep, None if keep else "truncated")


BUILT_IN: dict[str, Callable[..., bool | Verdict]] = {
    function.__name__: function for function in (nonzero_std, zero_advantage, pass_rate, max_truncated)
}
NEED_VARIANCE = ("nonzero_std", "zero_advantage")


def reason_of(answer: Any, entry: FunctionConfig, group: ScoredGroup) -> str | None:
    """Why the filter rejects the group, or None if it keeps it."""
    keep = getattr(answer, "keep", answer)
    if not isinstance(keep, bool | np.bool_) and getattr(keep, "ndim", None) != 0:
        raise TypeError(f"returned {shorten(repr(answer), 60)}, where a bool or a Verdict is expected")
    if keep:
        return None
    if entry.function in NEED_VARIANCE:
        return _why_equal(group, entry.args.get("score"))
    return shorten(str(getattr(answer, "reason", None) or entry.label), 60)


def _values(group: ScoredGroup, score: str | None) -> list[float]:
    if score is None:
        return [sample.reward for sample in group.samples]
    for sample in group.samples:
        if score not in sample.scores:
            raise LookupError(f"there is no score called {score!r}, only {', '.join(sample.scores)}")
    return [sample.scores[score] for sample in group.samples]


def _why_equal(group: ScoredGroup, score: str | None) -> str:
    value = _values(group, score)[0]
    if value > TOLERANCE:
        return "all_right" if value >= 1 - TOLERANCE else "all_equal"
    return "truncated" if all(sample.finish_reason == "length" for sample in group.samples) else "all_wrong"
