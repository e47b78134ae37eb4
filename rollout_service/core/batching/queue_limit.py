"""How far ahead of the trainer the queue may fill, in batches and in bytes."""

from rollout_service.config.schema import Config
from rollout_service.core.ledger import Ledger

SIZE_WEIGHT = 0.05  # of each group in the moving mean of their sizes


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
        """A group has turned out to be of this size."""
        mean = self._group_bytes or group_bytes
        self._group_bytes = (1 - SIZE_WEIGHT) * mean + SIZE_WEIGHT * group_bytes

    @property
    def sealed_bytes(self) -> int:
        """The size of the full batches. It changes only with a seal, an acknowledgement or a rewind."""
        ledger = self._ledger
        state = (ledger.next_step, ledger.filling, ledger.weights.lineage)
        if state != self._counted_for:
            self._counted_for = state
            self._sealed_bytes = sum(batch.stored_bytes for batch in ledger.batches.values())
        return self._sealed_bytes

    @property
    def last_step(self) -> int:
        """The last batch that may be filled. The one that the trainer needs next always may."""
        ledger = self._ledger
        batch = self._batch
        if self._group_bytes is None:
            return ledger.next_step
        batch_bytes = batch.groups * self._group_bytes + 1  # never 0
        more_batches = int((batch.max_queued_bytes - self.sealed_bytes) // batch_bytes)
        last_by_bytes = ledger.filling + more_batches - 1
        last_by_count = ledger.next_step + batch.queue_limit - 1
        return max(min(last_by_count, last_by_bytes), ledger.next_step)
