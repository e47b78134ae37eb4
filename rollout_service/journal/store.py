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

SLACK_BYTES = 4 * 2**20  # what the file may hold beyond its bound, so that a small one is not rewritten all the time
LOCK_TIMEOUT_SECONDS = 30  # the writer of a service that was killed may take a moment to follow it


class Checkpoint(Struct):
    """A journal's first record. Only format 1 has groups in it."""

    identity: Identity
    ledger: Ledger
    groups: list[StoredGroup]


class Commit(Struct):
    """Each later record: ledger entries, and the groups that they settle."""

    entries: list[AnyEntry]
    groups: list[StoredGroup]


class Store:
    """A run folder's one writer. Opening it replays the journal, checks the settings, and writes it anew."""

    def __init__(self, folder: Path, identity: Identity, start_step: int) -> None:
        self._lock = lock(folder / "journal.lock", LOCK_TIMEOUT_SECONDS)
        self._log = Log(folder / "journal")
        self._identity = identity
        self.ledger = Ledger.starting_at(start_step)
        self.groups: dict[int, StoredGroup] = {}
        self._rewrite: Rewrite | None = None
        self._rewrite_at = 0  # the file's size at which a rewrite begins
        self._wait_at = 0  # and at which `write` waits for it to end
        try:
            stored = self._replay()
            has_progress = self.ledger.total("accepted") > 0 or self.ledger.weights.origin != "model"
            if stored and has_progress:
                check_same_run(stored, identity, folder)
            elif stored != identity:  # nothing worth keeping was made under the old settings
                self.ledger = Ledger.starting_at(start_step)
                self.groups = {}
            self._finish_rewrite(self._begin_rewrite())
        except BaseException:
            self.close()
            raise

    def write(self, commit: Commit) -> None:
        """Blocks until the commit is durable. Follow it with `apply`."""
        if not self._rewrite and self._log.size > self._rewrite_at:
            self._rewrite = self._begin_rewrite()
            # One that the new records outrun is waited for, or the file would have no bound.
            live_bytes = sum(group.size for group in self.groups.values())
            self._wait_at = self._log.size + live_bytes + SLACK_BYTES // 2
        if self._rewrite and (self._rewrite.ready or self._log.size > self._wait_at):
            self._finish_rewrite(self._rewrite)
        self._log.append(wire.encode(commit))

    def apply(self, commit: Commit) -> None:
        """Brings memory up to a commit that is on disk."""
        self.groups |= {group.group_id: group for group in commit.groups}
        for entry in commit.entries:
            self.ledger.apply(entry)
        if any(isinstance(entry, Sealed | Acknowledged | Updated | Rewound) for entry in commit.entries):
            self._forget_unneeded_groups()

    def close(self) -> None:
        if self._rewrite:
            self._rewrite.abandon()
        self._log.close()
        self._lock.close()

    def _forget_unneeded_groups(self) -> None:
        """A trainer can still ask for queued groups, and for the rejected ones that are reported with a batch."""
        needed = {*self.ledger.queued, *self.ledger.unreported}
        for batch in self.ledger.batches.values():
            needed.update(batch.dropped)
        self.groups = {group_id: group for group_id, group in self.groups.items() if group_id in needed}

    def _replay(self) -> Identity | None:
        """Loads the journal. Returns the settings that it was made under, or None if there is no journal."""
        records = self._log.read()
        first = next(records, None)
        if first is None:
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

    def _finish_rewrite(self, rewrite: Rewrite) -> None:
        self._rewrite = None
        rewrite.finish()
        # With what is added during the next rewrite, the file reaches about 4 times what is live, plus the slack.
        self._rewrite_at = 3 * rewrite.live_bytes + SLACK_BYTES // 2
