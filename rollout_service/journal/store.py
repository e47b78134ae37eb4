"""The ledger and its groups, on disk and in memory. Memory never runs ahead of the disk."""

import itertools
from pathlib import Path

import msgspec
from msgspec import Struct

from rollout_service import wire
from rollout_service.core.ledger import Acknowledged, AnyEntry, Ledger, Rewound, Sealed, Updated
from rollout_service.journal.identity import Identity, check_same_run
from rollout_service.journal.lock import lock
from rollout_service.journal.log import Log
from rollout_service.journal.rewrite import Rewrite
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
        self._log = Log(folder / "journal")
        self._identity = identity
        self.ledger = Ledger.starting_at(start_step)
        self.groups: dict[int, StoredGroup] = {}
        self._rewrite: Rewrite | None = None
        self._rewrite_at = self._wait_at = 0  # sizes of the file
        try:
            stored = self._replay()
            if stored and (self.ledger.total("accepted") or self.ledger.weights.origin != "model"):
                check_same_run(stored, identity, folder)
            elif stored != identity:  # nothing worth keeping was made under the old settings
                self.ledger = Ledger.starting_at(start_step)
                self.groups = {}
            self._finish(self._begin_rewrite())
        except BaseException:
            self.close()
            raise

    def write(self, commit: Commit) -> None:
        """Blocks until the commit is durable. Follow it with `apply`."""
        if not self._rewrite and self._log.size > self._rewrite_at:
            self._rewrite = self._begin_rewrite()
            # One that the new records outrun is waited for, or the file would have no bound.
            self._wait_at = self._log.size + sum(group.size for group in self.groups.values()) + SLACK_BYTES // 2
        if self._rewrite and (self._rewrite.ready or self._log.size > self._wait_at):
            self._finish(self._rewrite)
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
        if self._rewrite:
            self._rewrite.abandon()
        self._log.close()
        self._lock.close()

    def _replay(self) -> Identity | None:
        records = self._log.read()
        if (first := next(records, None)) is None:
            return None
        try:
            checkpoint = wire.decode(first, Checkpoint)
            self.ledger = checkpoint.ledger
            later = (wire.decode(record, Commit) for record in records)
            for commit in itertools.chain([Commit([], checkpoint.groups)], later):
                for group in commit.groups:  # a sample that points into its record would keep all of that in memory
                    group.samples = [sample.copy() for sample in group.samples]
                self.apply(commit)
        except (msgspec.DecodeError, LookupError) as error:
            raise self._log.damaged(f"in its content ({error})") from None
        return checkpoint.identity

    def _begin_rewrite(self) -> Rewrite:
        """Each group has a record of its own, so that no second copy of the queue is ever made."""
        checkpoint = wire.encode(Checkpoint(self._identity, self.ledger, []))
        groups = (wire.encode(Commit([], [group])) for group in list(self.groups.values()))
        return Rewrite(self._log, itertools.chain([checkpoint], groups))

    def _finish(self, rewrite: Rewrite) -> None:
        self._rewrite = None
        rewrite.finish()
        # With what is added during the next rewrite, the file reaches about 4 times what is live, plus the slack.
        self._rewrite_at = 3 * rewrite.live_bytes + SLACK_BYTES // 2
