"""An open group's chance of being accepted, learned from how earlier groups looked at the same point."""

from collections.abc import Iterator

from rollout_service.core.open_group import OpenGroup

FADE = 0.995  # with each group: acceptance drifts as the model learns
PRIOR_GROUPS = 2  # how many groups the first guess is worth
PRIOR_CHANCE = 0.75  # the first guess for a new group. It falls with each further sample whose reward is the same

_Stage = tuple[int, bool]  # samples finished, and whether their rewards differ


class Forecast:
    """One source's rate of acceptance at each stage. Unless it is `filtered`, every group is accepted."""

    def __init__(self, *, filtered: bool) -> None:
        self._filtered = filtered
        self._seen: dict[_Stage, tuple[float, float]] = {}  # accepted and total, both fading

    def chance(self, group: OpenGroup) -> float:
        if not self._filtered:
            return 1.0
        rewards = {result.reward for result in group.results.values()}
        finished = len(group.results)
        mixed = len(rewards) > 1
        accepted, total = self._seen.get((finished, mixed), (0.0, 0.0))
        prior = 1.0 if mixed else PRIOR_CHANCE / max(finished, 1)
        return (accepted + PRIOR_GROUPS * prior) / (total + PRIOR_GROUPS)

    def learn(self, group: OpenGroup, *, accepted: bool) -> None:
        """Counts the verdict for every stage that the group went through."""
        for stage in _stages(group):
            hits, total = self._seen.get(stage, (0.0, 0.0))
            hits *= FADE
            if accepted:
                hits += 1
            self._seen[stage] = (hits, total * FADE + 1)


def _stages(group: OpenGroup) -> Iterator[_Stage]:
    rewards = set()
    yield 0, False
    for finished, result in enumerate(group.results.values(), 1):
        rewards.add(result.reward)
        yield finished, len(rewards) > 1
