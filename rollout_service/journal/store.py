"""The ledger and its groups, on disk and in memory. Memory never runs ahead of the disk."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from rollout_service import wire
from rollout_service.config.prompts import PromptsConfig
from rollout_service.core.ledger import Acknowledged, AnyEntry, Ledger, Rewound, Sealed, Steered, Summary, Updated
from rollout_service.core.report.summaries import batch_metrics
from rollout_service.journal.follower import (
    Change,
    EndedEvaluation,
    Follower,
    FullBatch,
    MadeChange,
    Position,
    Replayed,
)
from rollout_service.journal.identity import Identity, check_same_run
from rollout_service.journal.lock import lock
from rollout_service.journal.log import Log, Rewrite
from rollout_service.journal.migration import migrated
from rollout_service.journal.shards import repeated_share
from rollout_service.records import Metrics
from rollout_service.wire import StoredGroup

SLACK_BYTES = 4 * 2**20  # what the file may hold beyond its bound, so that a small one is not rewritten all the time
LOCK_TIMEOUT_SECONDS = 30  # the writer of a service that was killed may take a moment to follow it


class Checkpoint(Struct):
    """A journal's first record. Only format 1 has groups in it."""

    identity: Identity
    ledger: Ledger
    groups: list[StoredGroup]
    metrics: dict[int, Metrics] = {}


class Commit(Struct):
    """A journal's record after the first: ledger entries, and the groups that they settle."""

    entries: list[AnyEntry]
    groups: list[StoredGroup]
    time: float = 0.0  # since the epoch; 0 in older journals
    waits: dict[int, float] = {}  # by step: the seconds since the trainer first asked for a batch that was not full
    evaluations: list[EndedEvaluation] = []


class Store:
    """A run folder's one writer. Opening it replays the journal, checks the settings, and writes it anew."""

    def __init__(
        self,
        folder: Path,
        identity: Identity,
        start_step: int,
        follower: Follower | None = None,
        sources: Sequence[PromptsConfig] = (),
    ) -> None:
        self._lock = lock(folder / "journal.lock", LOCK_TIMEOUT_SECONDS)
        self._log = Log(folder / "journal")
        self._identity = identity
        self.ledger = Ledger.starting_at(start_step)
        self._follower = follower
        self.groups: dict[int, StoredGroup] = {}
        self.metrics: dict[int, Metrics] = {}  # of the full batches, by step
        self._rewrite: Rewrite | None = None
        self._rewrite_at = 0  # the file's size at which a rewrite begins
        self._wait_at = 0  # and at which `write` waits for it to end
        try:
            if follower:
                follower.open()
            self._resume(folder, start_step, sources)
            self._finish_rewrite(self._begin_rewrite())
        except BaseException:
            self.close()
            raise

    def write(self, commit: Commit) -> None:
        """Appends a commit to the journal, and blocks until it is durable. Follow it with `apply`."""
        if not self._rewrite and self._log.size > self._rewrite_at:
            self._rewrite = self._begin_rewrite()
            # One that the new records outrun is waited for, or the file would have no bound.
            live_bytes = sum(group.size for group in self.groups.values())
            self._wait_at = self._log.size + live_bytes + SLACK_BYTES // 2
        if self._rewrite and (self._rewrite.ready or self._log.size > self._wait_at):
            self._finish_rewrite(self._rewrite)
        self._log.append(wire.encode(commit))

    def apply(self, commit: Commit) -> None:
        """Applies a commit that is on disk to the ledger and the groups in memory, and tells the history."""
        self.groups |= {group.group_id: group for group in commit.groups}
        for evaluation in commit.evaluations:  # first, since a rewind may follow it
            self.ledger.evaluated(evaluation.result)
            self._tell(evaluation)
        for entry in commit.entries:
            if isinstance(entry, Sealed):
                self._seal(entry, commit)
            elif isinstance(entry, Steered):
                self._steer(entry, commit)
            else:
                self.ledger.apply(entry)
            if isinstance(entry, Acknowledged | Updated | Rewound):
                self._tell_position()
        if any(isinstance(entry, Sealed | Acknowledged | Updated | Rewound) for entry in commit.entries):
            self._forget_unneeded_groups()

    def check_in_place(self) -> None:
        """Raises `StorageError` if the journal is no longer in the run folder."""
        self._log.check_in_place()

    def close(self) -> None:
        if self._rewrite:
            self._rewrite.abandon()
        self._log.close()
        self._lock.close()

    def _resume(self, folder: Path, start_step: int, sources: Sequence[PromptsConfig]) -> None:
        stored = self._replay()
        ledger = self.ledger
        has_progress = ledger.total("accepted") > 0 or ledger.weights.origin != "model" or ledger.steering.additions
        is_new = False
        if stored and has_progress:
            check_same_run(migrated(stored, self._identity, sources), self._identity, folder)
        elif stored != self._identity:  # nothing worth keeping was made under the old settings
            self.ledger = Ledger.starting_at(start_step)
            self.groups = {}
            is_new = True
        self._tell(Replayed(is_new, frozenset(self.ledger.unreported)))
        self._tell_position()
        for step in range(self.ledger.next_step, self.ledger.filling):  # for a history that begins here
            if step not in self.metrics:
                self._measure(step, [])
            self._tell_batch(step, dropped={}, surplus={}, at=time.time())

    def _seal(self, entry: Sealed, commit: Commit) -> None:
        ledger = self.ledger
        step = ledger.filling
        unreported = dict(ledger.unreported)
        ledger.apply(entry)
        dropped = {group_id: unreported.pop(group_id) for group_id in ledger.batches[step].dropped}
        surplus = {group_id: summary for group_id, summary in unreported.items() if group_id not in ledger.unreported}
        self._measure(step, list(dropped.values()))
        self.metrics[step]["trainer_wait_seconds"] = commit.waits.get(step, 0.0)
        self._tell_batch(step, dropped=dropped, surplus=surplus, at=commit.time or time.time())

    def _steer(self, entry: Steered, commit: Commit) -> None:
        ledger = self.ledger
        lineage = ledger.weights.lineage
        for number, change in enumerate(entry.changes, ledger.steering.changes + 1):
            self._tell(MadeChange(change=change, number=number, step=ledger.filling, lineage=lineage, time=commit.time))
        ledger.apply(entry)

    def _measure(self, step: int, dropped: list[Summary]) -> None:
        batch = self.ledger.batches[step]
        assert batch.stats
        kept = [self.ledger.queued[group_id][1] for group_id in batch.groups]
        self.metrics[step] = batch_metrics(step, batch.stats, kept=kept, dropped=dropped)
        if (share := repeated_share([self.groups[group_id] for group_id in batch.groups])) is not None:
            self.metrics[step]["repeated_tokens"] = share

    def _tell_batch(self, step: int, *, dropped: dict[int, Summary], surplus: dict[int, Summary], at: float) -> None:
        ledger = self.ledger
        kept = {group_id: ledger.queued[group_id][1] for group_id in ledger.batches[step].groups}
        batch = FullBatch(
            step=step,
            lineage=ledger.weights.lineage,
            restarts=ledger.starts - 1,
            time=at,
            metrics=self.metrics[step],
            groups=[self.groups[group_id] for group_id in kept],
            summaries=kept | dropped,
            surplus=surplus,
        )
        self._tell(batch)

    def _tell_position(self) -> None:
        ledger = self.ledger
        self._tell(Position(lineage=ledger.weights.lineage, next_step=ledger.next_step, filling=ledger.filling))

    def _tell(self, change: Change) -> None:
        if self._follower:
            self._follower.tell(change)

    def _forget_unneeded_groups(self) -> None:
        """Keeps only what a trainer can still ask for: queued groups, and the dropped ones that a batch reports."""
        needed = {*self.ledger.queued, *self.ledger.unreported}
        for batch in self.ledger.batches.values():
            needed.update(batch.dropped)
        self.groups = {group_id: group for group_id, group in self.groups.items() if group_id in needed}
        self.metrics = {step: metrics for step, metrics in self.metrics.items() if step in self.ledger.batches}

    def _replay(self) -> Identity | None:
        """Loads the journal. Returns the settings that it was made under, or None if there is no journal."""
        records = self._log.read()
        first = next(records, None)
        if first is None:
            return None
        try:
            checkpoint = wire.decode(first, Checkpoint)
            self.ledger = checkpoint.ledger
            self.metrics = checkpoint.metrics
            later = (wire.decode(record, Commit) for record in records)
            for commit in itertools.chain([Commit([], checkpoint.groups)], later):
                for group in commit.groups:  # a sample that points into its record would keep all of that in memory
                    group.samples = [sample.copy() for sample in group.samples]
                self.apply(commit)
        except (msgspec.DecodeError, LookupError) as error:
            raise self._log.damaged(f"in its content ({error})") from None
        return checkpoint.identity

    def _begin_rewrite(self) -> Rewrite:
        """Starts to compact the journal. Each group gets its own record, so that the queue is never copied whole."""
        checkpoint = Checkpoint(identity=self._identity, ledger=self.ledger, groups=[], metrics=self.metrics)
        barrier = self._follower.barrier() if self._follower else None
        return Rewrite(self._log, _records(wire.encode(checkpoint), list(self.groups.values()), barrier))

    def _finish_rewrite(self, rewrite: Rewrite) -> None:
        self._rewrite = None
        rewrite.finish()
        # With what is added during the next rewrite, the file reaches about 4 times what is live, plus the slack.
        self._rewrite_at = 3 * rewrite.live_bytes + SLACK_BYTES // 2


def _records(checkpoint: bytes, groups: list[StoredGroup], barrier: Callable[[], None] | None) -> Iterator[bytes]:
    yield checkpoint
    for group in groups:
        yield wire.encode(Commit([], [group]))
    if barrier:  # the old file must stay for as long as the history may need a replay of it
        barrier()
