"""Fills in the scores that a sample never got, which is possible only once its group is complete."""

from collections.abc import Iterable, Mapping

from rollout_service.core.open_group import OpenGroup


def never_answered(unanswered: Iterable[Mapping[str, str] | None]) -> str | None:
    """Returns the failure of a reward that hung or crashed on every one of the samples, or None if none did.

    No single completion is to blame for such a failure. `unanswered` has each sample's failures, by reward.
    """
    common: Mapping[str, str] | None = None
    for causes in unanswered:
        if not causes:
            return None
        common = causes if common is None else {name: cause for name, cause in common.items() if name in causes}
    return next(iter(common.values())) if common else None


def lower_missing_scores(group: OpenGroup) -> None:
    """Lowers each missing score to the group's worst, where that is a penalty, so that breaking off never pays.

    Under a negative coefficient, the worst score is the highest.
    """
    results = group.results.values()
    for result in results:
        if not result.missing:
            continue
        for name, coefficient in result.missing.items():
            scores = [each.scores[name] for each in results if name in each.scores]
            worst = min(scores) if coefficient > 0 else max(scores)
            if coefficient * worst < min(coefficient * result.scores[name], 0):
                result.reward += coefficient * (worst - result.scores[name])
                result.scores[name] = worst
                revision = group.revise(result)
                revision.reward = result.reward
                revision.scores[name] = worst
