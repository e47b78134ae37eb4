"""The scores that a sample never got, which can be settled only once its group is complete."""

from collections.abc import Mapping, Sequence

from rollout_service.core.open_group import OpenGroup


def never_answered(unanswered: Sequence[Mapping[str, str]]) -> str | None:
    """The failure of a reward that hung or crashed on each of these samples, so that no completion is to blame."""
    return next((cause for name, cause in unanswered[0].items() if all(name in each for each in unanswered)), None)


def lower_missing_scores(group: OpenGroup) -> None:
    """Lowers each missing score to the group's worst, where that is a penalty, so that breaking off never pays.

    Under a negative weight, the worst score is the highest.
    """
    results = group.results.values()
    for result in results:
        for name, weight in result.missing.items():
            scores = [each.scores[name] for each in results if name in each.scores]
            worst = min(scores) if weight > 0 else max(scores)
            if weight * worst < min(weight * result.scores[name], 0):
                result.reward += weight * (worst - result.scores[name])
                result.scores[name] = worst
                revision = group.revise(result)
                revision.reward = result.reward
                revision.scores[name] = worst
