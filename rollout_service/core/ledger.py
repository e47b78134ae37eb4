"""The durable state of a run, and the entries that change it.

The assembler and the journal each hold a `Ledger` and apply the same entries, so a resume sees what the assembler saw.
Invariant: issued = open + queued + delivered + rejected + failed + discarded.

A ticket numbers one visit of a row: epoch * rows in the prompt files + row. `changes.py` numbers those of added rows. A
source is a prompt set, or all sets together if they have no mixing ratios. Its cursor counts the visits made so far.

All of this is stored. Entries and summaries are arrays tagged by their class's name, so those names and the order of
their fields are fixed. `Ledger` and `BatchRecord` are stored by field name, so those names are fixed.
"""

import heapq
from collections import Counter
from typing import Literal

import numpy as np
from msgspec import Struct, field

from rollout_service.core.changes import FleetChange, LiveChange, Steering
from rollout_service.core.messages import PauseMode, Weights
from rollout_service.core.skipping import PromptHistory
from rollout_service.errors import ClientSuperseded
from rollout_service.records import BatchStats, Evaluation

REWINDABLE_GROUPS = 2**20  # how many delivered groups keep their tickets, so that a rewind can issue them again
_TICKET_DTYPE = "<i8"
DropOutcome = Literal["rejected", "failed"]
_ACKNOWLEDGED_THEN_REWOUND = "rewind_after_ack"


class Summary(Struct, array_like=True):
    """The statistics of an accepted, rejected or failed group.

    A failed group has only its prompt, and the lengths of the samples that it had finished.
    """

    least_version: int  # the version that was current when the group was admitted
    rejected_for: str | None = None  # also set in a filler: a rejected group that completes a batch
    mean_reward: float = 0.0
    oldest_version: int = 0  # of any of its tokens
    lengths: list[int] = []  # of each response
    prompt_tokens: int = 0
    loss_tokens: int = 0
    stored_bytes: int = 0
    # The rest is for metrics and the history. The first release's journals lack it.
    prompt_id: str = ""
    source: str = ""
    rewards: list[float] = []
    scores: dict[str, tuple[float, int]] = {}  # by name: the sum, and how many samples have it
    truncated: int = 0  # samples that reached the token limit
    turns: int = 0
    sampled_tokens: int = 0
    surprisal: float = 0.0
    passes: dict[str, int] = {}  # by the name of a score: the samples in which it is 1 or more
    errors: dict[str, int] = {}  # samples, by the cause of their error


class Entry(Struct, tag=True, array_like=True):
    """One change to the ledger."""


class Started(Entry):
    """Records that a new assembler has taken over. Every open group is discarded."""


class Issued(Entry):
    """Opens a group for a ticket. Group ids count up from 0, so they give the order of admission."""

    group_id: int
    ticket: int
    cursor: int | None  # the source's cursor afterwards; None if the ticket is the first of `Ledger.reissue`
    source: int = 0


class Accepted(Entry):
    """Moves an open group to the queue. It has no batch until it is `Placed`."""

    group_id: int
    summary: Summary


class Dropped(Entry):
    """Closes an open group that was rejected or has failed. Its ticket is not issued again."""

    group_id: int
    outcome: DropOutcome
    reason: str
    summary: Summary


class Discarded(Entry):
    """Throws away an open or queued group that is not at fault. Its ticket is issued again."""

    group_id: int
    reason: str
    open_tokens: int = 0  # made for a group that is still open


class Reported(Entry):
    """Records the tokens generated so far for open groups. Any that end up in no sample are counted as wasted."""

    tokens: dict[int, int]  # by group


class Exhausted(Entry):
    """Records that the run has drawn the last prompt of its `epochs`.

    With mixing ratios, the cursors alone cannot show this.
    """

    epochs: int


class Placed(Entry):
    """Adds a queued group to the batch that is filling."""

    group_id: int


class Sealed(Entry):
    """Closes the batch that is filling.

    Dropped groups that were admitted before `least_version` were surplus, and no later batch reports them.
    """

    least_version: int
    last: bool  # no batch follows, so this one reports every dropped group


class Acknowledged(Entry):
    """Records that the trainer is done with every batch before `next_step`."""

    next_step: int


class Updated(Entry):
    """Makes new weights current, and acknowledges the batches that they were trained on."""

    weights: Weights
    digest: str = ""


class Rewound(Entry):
    """Takes the run back to older weights. Every group of a later batch is discarded, even a delivered one."""

    weights: Weights
    call: str  # its id, so that a call that is repeated does not rewind twice
    digest: str = ""


class Paused(Entry):
    """Pauses generation, or resumes it if `mode` is None."""

    mode: PauseMode | None


class Visited(Entry):
    """Records whether the filters kept a row's group, so that `skipping` can pass over uninformative rows."""

    row: int
    informative: bool


class Skipped(Entry):
    """Skips a row's visit in this epoch, because rows with its history are rarely informative."""

    row: int
    cursor: int
    source: int = 0


class Steered(Entry):
    """Applies changes that were made to the live run."""

    changes: list[LiveChange]
    call: str | None = None  # its id, if it may be repeated


_GroupEntry = Issued | Accepted | Dropped | Discarded | Placed | Reported
_TrainerEntry = Acknowledged | Updated | Rewound | Paused | Steered
AnyEntry = Started | _GroupEntry | Sealed | _TrainerEntry | Visited | Skipped | Exhausted


class BatchRecord(Struct):
    """A batch that has not been acknowledged. All but `groups` is filled in when it is sealed."""

    groups: list[int] = []
    dropped: list[int] = []  # the rejected and failed groups that its stats cover
    stats: BatchStats | None = None
    stored_bytes: int = 0


class Ledger(Struct):
    """The state of every group and prompt in a run. It changes only through `apply` and `evaluated`."""

    weights: Weights  # the current ones
    next_step: int  # the first batch that has not been acknowledged
    filling: int  # the first batch that is not full
    starts: int = 0  # of an assembler
    issued: int = 0  # groups, and so the next group's id
    cursor: int = 0  # visits that the first source has made, over all epochs
    reissue: list[int] = []  # a heap of tickets
    open: dict[int, int] = {}  # tickets, by group
    queued: dict[int, tuple[int, Summary]] = {}  # ticket and summary, by group, whether it is placed or not
    unreported: dict[int, Summary] = {}  # dropped groups that no batch's stats cover yet
    batches: dict[int, BatchRecord] = {}  # by step
    delivered: dict[int, bytes] = {}  # tickets of recent acknowledged steps, oldest first, for rewinds
    counts: dict[str, dict[str, int]] = {}  # by outcome and reason; these only grow
    last_rewind: str | None = None  # the id of its call
    paused: PauseMode | None = None
    history: PromptHistory = field(default_factory=PromptHistory)
    more_cursors: dict[int, int] = {}  # of the sources after the first
    tokens: dict[str, int] = {}  # response tokens, by fate
    digest: str = ""  # of the current weights, if they came in an update that had one
    reported: dict[int, int] = {}  # tokens, by open group
    exhausted_epochs: int = 0
    steering: Steering = field(default_factory=Steering)
    broken: int = 0  # accepted and rejected groups in which every sample has an error
    first_error: str = ""  # of those groups
    evaluations: dict[str, Evaluation] = {}  # the latest result of each held-out set

    @classmethod
    def starting_at(cls, step: int) -> "Ledger":
        """Returns the ledger of a new run whose first batch is `step`."""
        return cls(Weights(step), next_step=step, filling=step)

    def cursor_of(self, source: int) -> int:
        """Returns how many visits the source's rows have had, over all epochs."""
        return self.more_cursors.get(source, 0) if source else self.cursor

    def total(self, outcome: str) -> int:
        """Returns how many groups have ever had this outcome, for any reason."""
        return sum(self.counts.get(outcome, {}).values())

    def balance(self) -> dict[str, int]:
        """Returns the terms of the invariant. A delivered group that was rewound counts as discarded only."""
        taken_back = self.counts.get("discarded", {}).get(_ACKNOWLEDGED_THEN_REWOUND, 0)
        closed = {outcome: self.total(outcome) for outcome in ("delivered", "rejected", "failed", "discarded")}
        closed["delivered"] -= taken_back
        return {"issued": self.issued, "open": len(self.open), "queued": len(self.queued), **closed}

    @property
    def placed(self) -> list[int]:
        """The groups of the batch that is filling."""
        return self.batches[self.filling].groups if self.filling in self.batches else []

    @property
    def earliest_rewind(self) -> int:
        """The earliest step that the run can be rewound to, which is the first whose tickets are still kept."""
        return next(iter(self.delivered), self.next_step)

    def evaluated(self, result: Evaluation) -> None:
        """Stores a held-out set's latest result, unless none of its prompts was scored."""
        if result.prompts:
            self.evaluations[result.name] = result

    def check_lineage(self, lineage: int | None) -> None:
        """Raises `ClientSuperseded` for a client that has missed the latest rewind. A new client gives None."""
        if lineage is not None and lineage != self.weights.lineage:
            raise ClientSuperseded(
                "Another client has rewound the run since this one last used it. If this trainer is meant to go on, "
                "connect again and continue from status().next_step."
            )

    def apply(self, entry: AnyEntry) -> None:
        """Applies one entry. The result depends only on the ledger and the entry, so a replay gives the same state."""
        match entry:
            case Issued():
                self._issue(entry)
            case Accepted(group_id, summary):
                self.queued[group_id] = (self.open.pop(group_id), summary)
                self._count("accepted", "filler" if summary.rejected_for else "")
                self._count_lost_tokens(group_id, summary.sampled_tokens)
                self._count_if_broken(summary)
            case Dropped(group_id, outcome, reason, summary):
                del self.open[group_id]
                self.unreported[group_id] = summary
                self._count(outcome, reason)
                if outcome == "rejected":
                    self._count_if_broken(summary)
                self._count_tokens("filtered" if outcome == "rejected" else "wasted", sum(summary.lengths))
                self._count_lost_tokens(group_id, summary.sampled_tokens or sum(summary.lengths))
            case Discarded(group_id, reason, open_tokens):
                self._discard(group_id, reason, open_tokens)
            case Reported(tokens):
                self.reported |= tokens
            case Exhausted(epochs):
                self.exhausted_epochs = epochs
            case Placed(group_id):
                self.batches.setdefault(self.filling, BatchRecord()).groups.append(group_id)
            case Sealed(least_version, last):
                self._seal(least_version, last)
            case Acknowledged(next_step):
                self._acknowledge(next_step)
            case Updated(weights, digest):
                self.weights = weights
                self.digest = digest
                self._acknowledge(weights.version)
            case Rewound(weights, call, digest):
                self._rewind(weights)
                self.digest = digest
                self.last_rewind = call
            case Paused(mode):
                self.paused = mode
            case Visited(row, informative):
                self.history.visit(row, informative)
            case Skipped(row, cursor, source):
                self.history.skip(row)
                self._move_cursor(source, cursor)
            case Steered(changes, call):
                self.steering.apply(call, changes)
                if not all(isinstance(change, FleetChange) for change in changes):
                    self.exhausted_epochs = 0
            case Started():
                self.starts += 1
                for group_id in list(self.open):
                    self._discard(group_id, "restart")

    def _count(self, outcome: str, reason: str, groups: int = 1) -> None:
        reasons = self.counts.setdefault(outcome, {})
        reasons[reason] = reasons.get(reason, 0) + groups

    def _count_if_broken(self, summary: Summary) -> None:
        if summary.errors and sum(summary.errors.values()) == len(summary.lengths):
            self.broken += 1
            self.first_error = self.first_error or next(iter(summary.errors))

    def _count_tokens(self, fate: str, tokens: int) -> None:
        self.tokens[fate] = self.tokens.get(fate, 0) + tokens

    def _count_lost_tokens(self, group_id: int, counted: int) -> None:
        """Counts as wasted the tokens reported for a closed group beyond the `counted` ones in its samples."""
        self._count_tokens("wasted", max(self.reported.pop(group_id, 0) - counted, 0))

    def _move_cursor(self, source: int, cursor: int) -> None:
        if source:
            self.more_cursors[source] = cursor
        else:
            self.cursor = cursor

    def _issue(self, entry: Issued) -> None:
        if entry.cursor is None:
            heapq.heappop(self.reissue)
        else:
            self._move_cursor(entry.source, entry.cursor)
        self.open[entry.group_id] = entry.ticket
        self.issued += 1

    def _dequeue(self, group_id: int, fate: str) -> int:
        """Removes a group from the queue, counts its tokens under `fate`, and returns its ticket."""
        ticket, summary = self.queued.pop(group_id)
        self._count_tokens(fate, sum(summary.lengths))
        return ticket

    def _discard(self, group_id: int, reason: str, open_tokens: int = 0) -> None:
        self._count_tokens("wasted", max(self.reported.pop(group_id, 0), open_tokens))
        ticket = self.open.pop(group_id) if group_id in self.open else self._dequeue(group_id, "wasted")
        heapq.heappush(self.reissue, ticket)
        self._count("discarded", reason)

    def _seal(self, least_version: int, last: bool) -> None:
        batch = self.batches[self.filling]
        # A batch reports the groups that were dropped before its last one, in order of admission.
        newest = self.issued if last else max(batch.groups)
        batch.dropped = sorted(group_id for group_id in self.unreported if group_id < newest)
        dropped = [self.unreported.pop(group_id) for group_id in batch.dropped]
        kept = [self.queued[group_id][1] for group_id in batch.groups]
        batch.stats = _stats(self.filling, kept, dropped)
        batch.stored_bytes = sum(summary.stored_bytes for summary in kept)
        self.unreported = {
            group_id: summary for group_id, summary in self.unreported.items() if summary.least_version >= least_version
        }
        self.filling += 1

    def _acknowledge(self, next_step: int) -> None:
        for step in range(self.next_step, next_step):
            tickets = [self._dequeue(group_id, "delivered") for group_id in self.batches.pop(step).groups]
            self.delivered[step] = np.array(tickets, _TICKET_DTYPE).tobytes()
            self._count("delivered", "", len(tickets))
            if len(self.delivered) * len(tickets) > REWINDABLE_GROUPS:
                del self.delivered[self.earliest_rewind]
        self.next_step = max(self.next_step, next_step)

    def _rewind(self, weights: Weights) -> None:
        self._acknowledge(weights.version)
        for group_id in [*self.open, *self.queued]:
            self._discard(group_id, "rewind")
        for step in range(weights.version, self.next_step):
            tickets = np.frombuffer(self.delivered.pop(step), _TICKET_DTYPE).tolist()
            self.reissue += tickets
            self._count("discarded", _ACKNOWLEDGED_THEN_REWOUND, len(tickets))
        heapq.heapify(self.reissue)
        self.batches = {}
        self.unreported = {}
        self.weights = weights
        self.next_step = weights.version
        self.filling = weights.version


def _stats(step: int, kept: list[Summary], dropped: list[Summary]) -> BatchStats:
    """Computes a batch's statistics. Fillers are among the `kept`, but count as rejected."""
    rejected = [summary for summary in dropped if summary.rejected_for]
    reasons = Counter(summary.rejected_for for summary in kept + rejected if summary.rejected_for)
    return BatchStats(
        reward_before_filter=float(np.mean([summary.mean_reward for summary in kept + rejected])),
        reward_after_filter=float(np.mean([summary.mean_reward for summary in kept])),
        acceptance_rate=1 - reasons.total() / len(kept + rejected),
        rejected=dict(reasons),
        failed=len(dropped) - len(rejected),
        mean_response_tokens=_mean_length(kept),
        mean_rejected_response_tokens=_mean_length(rejected) if rejected else None,
        max_staleness=step - min(summary.oldest_version for summary in kept),
    )


def _mean_length(groups: list[Summary]) -> float:
    return sum(sum(group.lengths) for group in groups) / sum(len(group.lengths) for group in groups)
