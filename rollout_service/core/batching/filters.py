"""The built-in filters, which read scores and never tokens, and the reading of any filter's verdict."""

from collections.abc import Callable, Sequence
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from rollout_service.config.functions import FunctionConfig
from rollout_service.core.batching.advantages import TOLERANCE, varies
from rollout_service.core.messages import Scored
from rollout_service.errors import encodable, shorten
from rollout_service.records import ERROR_NOTE, Group, Verdict

Fraction = Annotated[float, Field(ge=0, le=1)]
BUILT_IN_REASONS = ("all_wrong", "all_right", "all_equal", "truncated", "too_hard", "too_easy")
_SHOWN_CHARACTERS = 60  # of a reason, which becomes a metric label, or of an answer that is none


class GroupScores(NamedTuple):
    """A group's scores without its tokens, as the core passes it to a built-in filter."""

    samples: Sequence[Scored]


ScoredGroup = Group | GroupScores  # a whole group from users' filters, or only its scores from the core


def nonzero_std(group: ScoredGroup, score: str | None = None, tolerance: Fraction = TOLERANCE) -> bool:
    """Keeps a group whose rewards, or whose values of the named score, differ. A group of one is kept."""
    return len(group.samples) == 1 or varies(_values(group, score), tolerance)


def zero_advantage(group: ScoredGroup) -> bool:
    """Rejects a group that would give no gradient."""
    return any(sample.advantage != 0 or any(sample.turn_advantages) for sample in group.samples)


def pass_rate(
    group: ScoredGroup, low: Fraction = 0.0, high: Fraction = 1.0, score: str | None = None, threshold: float = 1.0
) -> Verdict:
    """Keeps a group if the share of samples that reach `threshold` lies between `low` and `high`, inclusive."""
    rate = sum(value >= threshold - TOLERANCE for value in _values(group, score)) / len(group.samples)
    if rate < low:
        return Verdict(keep=False, reason="too_hard")
    if rate > high:
        return Verdict(keep=False, reason="too_easy")
    return Verdict(keep=True)


def max_truncated(group: ScoredGroup, fraction: Fraction = 0.5) -> Verdict:
    """Rejects a group if more than `fraction` of its samples ran into `max_new_tokens`."""
    keep = sum(sample.finish_reason == "length" for sample in group.samples) / len(group.samples) <= fraction
    return Verdict(keep, None if keep else "truncated")


BUILT_IN: dict[str, Callable[..., bool | Verdict]] = {
    function.__name__: function for function in (nonzero_std, zero_advantage, pass_rate, max_truncated)
}
NEED_VARIANCE = ("nonzero_std", "zero_advantage")  # the filters that reject a group for its equal rewards


def reason_of(answer: object, entry: FunctionConfig, group: ScoredGroup) -> str | None:
    """Returns the reason for which a filter's answer rejects the group, or None if it keeps the group."""
    keep = getattr(answer, "keep", answer)
    is_scalar_array = getattr(keep, "ndim", None) == 0
    if not isinstance(keep, bool | np.bool_) and not is_scalar_array:
        raise TypeError(f"returned {shorten(repr(answer), _SHOWN_CHARACTERS)}, where a bool or a Verdict is expected")
    if keep:
        return None
    if entry.function in NEED_VARIANCE:
        return _why_equal(group, entry.args.get("score"))
    return encodable(shorten(str(getattr(answer, "reason", None) or entry.label), _SHOWN_CHARACTERS))


def _values(group: ScoredGroup, score: str | None) -> list[float]:
    if score is None:
        return [sample.reward for sample in group.samples]
    lacking = [sample for sample in group.samples if score not in sample.scores]
    for sample in lacking:
        if ERROR_NOTE not in sample.notes:
            raise LookupError(f"there is no score called {score!r}, only {', '.join(sample.scores)}")
    # An episode that broke off lacks its further scores. Failing the group for that would leave it unpunished.
    lowest = min(sample.scores.get(score, 0.0) for sample in group.samples)
    return [sample.scores.get(score, lowest) for sample in group.samples]


def _why_equal(group: ScoredGroup, score: str | None) -> str:
    """Names the kind of a group whose rewards are all equal, since each calls for other advice. 1 counts as right."""
    value = _values(group, score)[0]
    if value > TOLERANCE:
        return "all_right" if value >= 1 - TOLERANCE else "all_equal"
    return "truncated" if all(sample.finish_reason == "length" for sample in group.samples) else "all_wrong"
