"""The two estimates that pace admission: a group's chance of being accepted, and how far the queue may fill."""

from collections.abc import Iterator

from rollout_service.config.schema import Config
from rollout_service.core.ledger import Ledger
from rollout_service.core.open_group import OpenGroup

FADE = 0.995  # with each group: acceptance drifts as the model learns
PRIOR_GROUPS = 2  # how many groups the first guess is worth
PRIOR_CHANCE = 0.75  # the first guess for a new group. It falls with each further sample whose reward is the same

_Stage = tuple[int, bool]  # samples finished, and whether their rewards differ
SIZE_SMOOTHING = 0.05  # the share that each new group has in the moving mean of their sizes


class Forecast:
    """One source's acceptance rates, by how many samples have finished and whether their rewards differ.

    Without filters, every group is accepted.
    """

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
            self._seen[stage] = (hits * FADE + accepted, total * FADE + 1)


def _stages(group: OpenGroup) -> Iterator[_Stage]:
    rewards = set()
    yield 0, False
    for finished, result in enumerate(group.results.values(), 1):
        rewards.add(result.reward)
        yield finished, len(rewards) > 1


class QueueLimit:
    """Turns `batch.max_queued` and `batch.max_queued_bytes` into the last step that may be filled."""

    def __init__(self, config: Config, ledger: Ledger) -> None:
        self._batch = config.batch
        self._ledger = ledger
        # Tensors may be of any size, so only one batch is begun until a group has shown it.
        self._group_bytes = 0.0 if config.engine.makes_tokens else None
        self._counted_for: tuple[int, int, int] | None = None  # the ledger's state when `_sealed_bytes` was summed
        self._sealed_bytes = 0

    def learn(self, group_bytes: int) -> None:
        """Updates the moving mean of the groups' sizes in bytes."""
        mean = self._group_bytes or group_bytes
        self._group_bytes = (1 - SIZE_SMOOTHING) * mean + SIZE_SMOOTHING * group_bytes

    @property
    def sealed_bytes(self) -> int:
        """The total size of the full batches. It changes only with a seal, an acknowledgement or a rewind."""
        ledger = self._ledger
        state = (ledger.next_step, ledger.filling, ledger.weights.lineage)
        if state != self._counted_for:
            self._counted_for = state
            self._sealed_bytes = sum(batch.stored_bytes for batch in ledger.batches.values())
        return self._sealed_bytes

    @property
    def last_step(self) -> int:
        """The last batch that may be filled. The batch that the trainer needs next is always allowed."""
        ledger = self._ledger
        batch = self._batch
        if self._group_bytes is None:
            return ledger.next_step
        batch_bytes = batch.groups * self._group_bytes + 1  # never 0
        more_batches = int((batch.max_queued_bytes - self.sealed_bytes) // batch_bytes)
        last_by_bytes = ledger.filling + more_batches - 1
        last_by_count = ledger.next_step + batch.queue_limit - 1
        return max(min(last_by_count, last_by_bytes), ledger.next_step)
