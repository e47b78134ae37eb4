"""The scores that a sample never got, which can be settled only once its group is complete."""

from collections.abc import Iterable, Mapping

from rollout_service.core.open_group import OpenGroup


def never_answered(unanswered: Iterable[Mapping[str, str] | None]) -> str | None:
    """The failure of a reward that hung or crashed on each of these samples, so that no completion is to blame."""
    common: Mapping[str, str] | None = None
    for causes in unanswered:
        if not causes:
            return None
        common = causes if common is None else {name: cause for name, cause in common.items() if name in causes}
    return next(iter(common.values())) if common else None


def lower_missing_scores(group: OpenGroup) -> None:
    """Lowers each missing score to the group's worst, where that is a penalty, so that breaking off never pays.

    Under a negative weight, the worst score is the highest.
    """
    results = group.results.values()
    for result in results:
        if not result.missing:
            continue
        for name, weight in result.missing.items():
            scores = [each.scores[name] for each in results if name in each.scores]
            worst = min(scores) if weight > 0 else max(scores)
            if weight * worst < min(weight * result.scores[name], 0):
                result.reward += weight * (worst - result.scores[name])
                result.scores[name] = worst
                revision = group.revise(result)
                revision.reward = result.reward
                revision.scores[name] = worst
