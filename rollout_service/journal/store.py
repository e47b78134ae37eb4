"""The ledger and its groups, on disk and in memory. Memory never runs ahead of the disk."""

from pathlib import Path

import msgspec
from msgspec import Struct

from rollout_service import wire
from rollout_service.core.ledger import Acknowledged, AnyEntry, Ledger, Rewound, Sealed, Updated
from rollout_service.journal.identity import Identity, check_same_run
from rollout_service.journal.lock import lock
from rollout_service.journal.log import Log
from rollout_service.wire import StoredGroup

SLACK_BYTES = 4 * 2**20
WRITER_PATIENCE = 30  # the writer of a service that was killed may take a moment to follow it


class Checkpoint(Struct):
    identity: Identity
    ledger: Ledger
    groups: list[StoredGroup]


class Commit(Struct):
    entries: list[AnyEntry]
    groups: list[StoredGroup]


class Store:
    def __init__(self, folder: Path, identity: Identity, start_step: int) -> None:
        self._lock = lock(folder / "journal.lock", WRITER_PATIENCE)
        self._log, self._identity = Log(folder / "journal"), identity
        self.ledger = Ledger.starting_at(start_step)
        self.groups: dict[int, StoredGroup] = {}
        try:
            stored = self._replay()
            if stored and (self.ledger.total("accepted") or self.ledger.weights.origin != "model"):
                check_same_run(stored, identity, folder)
            elif stored != identity:  # nothing worth keeping was made under the old settings
                self.ledger, self.groups = Ledger.starting_at(start_step), {}
            self._compact()
        except BaseException:
            self.close()
            raise

    def write(self, commit: Commit) -> None:
        """Blocks until the commit is durable. Follow it with `apply`."""
        if self._log.size > self._compact_at:
            self._compact()
        self._log.append(wire.encode(commit))

    def apply(self, commit: Commit) -> None:
        self.groups |= {group.group_id: group for group in commit.groups}
        for entry in commit.entries:
            self.ledger.apply(entry)
        if any(isinstance(entry, Sealed | Acknowledged | Updated | Rewound) for entry in commit.entries):
            ledger = self.ledger
            needed = {*ledger.queued, *ledger.unreported}.union(*(batch.dropped for batch in ledger.batches.values()))
            self.groups = {group_id: group for group_id, group in self.groups.items() if group_id in needed}

    def close(self) -> None:
        self._log.close()
        self._lock.close()

    def _replay(self) -> Identity | None:
        records = self._log.read()
        if (first := next(records, None)) is None:
            return None
        try:
            checkpoint = wire.decode(first, Checkpoint)
            self.ledger = checkpoint.ledger
            self.apply(Commit([], checkpoint.groups))
            for record in records:
                self.apply(wire.decode(record, Commit))
        except (msgspec.DecodeError, LookupError) as error:
            raise self._log.damaged(f"in its content ({error})") from None
        return checkpoint.identity

    def _compact(self) -> None:
        self._log.replace(wire.encode(Checkpoint(self._identity, self.ledger, list(self.groups.values()))))
        self._compact_at = 4 * self._log.size + SLACK_BYTES
