"""An open group's chance of being accepted, learned from how earlier groups looked at the same point."""

from collections.abc import Iterator

from rollout_service.core.open_group import OpenGroup

_MEMORY = 0.995  # acceptance drifts as the model learns
_Stage = tuple[int, bool]  # samples finished, and whether their rewards differ


class Forecast:
    def __init__(self, filtered: bool) -> None:
        self._filtered = filtered
        self._seen: dict[_Stage, tuple[float, float]] = {}  # accepted and total, both fading

    def chance(self, work: OpenGroup) -> float:
        if not self._filtered:
            return 1.0
        rewards = {result.reward for result in work.results.values()}
        finished = len(work.results)
        mixed = len(rewards) > 1
        accepted, total = self._seen.get((finished, mixed), (0.0, 0.0))
        prior = 1.0 if mixed else 0.75 / max(finished, 1)
        return (accepted + 2 * prior) / (total + 2)

    def learn(self, work: OpenGroup, accepted: bool) -> None:
        for stage in _stages(work):
            hits, total = self._seen.get(stage, (0.0, 0.0))
            self._seen[stage] = (hits * _MEMORY + accepted, total * _MEMORY + 1)


def _stages(work: OpenGroup) -> Iterator[_Stage]:
    rewards = set()
    yield 0, False
    for finished, result in enumerate(work.results.values(), 1):
        rewards.add(result.reward)
        yield finished, len(rewards) > 1
