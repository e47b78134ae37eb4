"""How far ahead of the trainer the queue may fill, in batches and in bytes."""

from rollout_service.config.schema import Config
from rollout_service.core.ledger import Ledger


class QueueLimit:
    def __init__(self, config: Config, ledger: Ledger) -> None:
        self._batch = config.batch
        self._ledger = ledger
        # Tensors may be of any size, so only one batch is begun until a group has shown it.
        self._group_bytes = 0.0 if config.engine.makes_tokens else None
        self._counted_for = (0, 0, -1)
        self._sealed_bytes = 0

    def learn(self, group_bytes: int) -> None:
        self._group_bytes = 0.95 * (self._group_bytes or group_bytes) + 0.05 * group_bytes

    @property
    def sealed_bytes(self) -> int:
        ledger = self._ledger
        if (now := (ledger.next_step, ledger.filling, ledger.weights.lineage)) != self._counted_for:
            self._counted_for = now
            self._sealed_bytes = sum(batch.stored_bytes for batch in ledger.batches.values())
        return self._sealed_bytes

    @property
    def last_step(self) -> int:
        """The batch that the trainer needs next always has room."""
        ledger = self._ledger
        batch = self._batch
        if self._group_bytes is None:
            return ledger.next_step
        more = int((batch.max_queued_bytes - self.sealed_bytes) // (batch.groups * self._group_bytes + 1))
        return max(min(ledger.next_step + batch.queue_limit, ledger.filling + more) - 1, ledger.next_step)
