"""What the journal tells the history. A replay tells the same again, which is how the history survives a crash."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from rollout_service.core.changes import LiveChange
from rollout_service.core.ledger import Summary
from rollout_service.records import Evaluation, Metrics
from rollout_service.wire import StoredGroup


@dataclass(frozen=True, kw_only=True)
class FullBatch:
    step: int
    lineage: int
    restarts: int  # of the service or its assembler, so far
    time: float
    metrics: Metrics
    groups: list[StoredGroup]
    summaries: dict[int, Summary]  # by group: of those, and of the dropped groups that the metrics cover
    surplus: dict[int, Summary]  # dropped groups that no batch's metrics will cover


@dataclass(frozen=True)
class EndedEvaluation:
    """It is journalled."""

    result: Evaluation
    lineage: int
    time: float


@dataclass(frozen=True, kw_only=True)
class Position:
    """Where the run stands, after the trainer's call. What older lineages made from `filling` on has been rewound."""

    lineage: int
    next_step: int
    filling: int


@dataclass(frozen=True, kw_only=True)
class MadeChange:
    """The live run has been changed."""

    change: LiveChange
    number: int  # from 1, in the order in which they were made
    step: int  # the batch that was filling
    lineage: int
    time: float


@dataclass(frozen=True)
class Replayed:
    """The journal has been read."""

    is_new: bool  # whether the run starts afresh
    unreported: frozenset[int]  # dropped groups that a later batch will report


Change = FullBatch | EndedEvaluation | MadeChange | Position | Replayed


class Follower(Protocol):
    def open(self) -> None:
        """The journal's lock is held, so no earlier writer is left."""

    def tell(self, change: Change) -> None:
        """Returns at once."""

    def barrier(self) -> Callable[[], None]:
        """Gives a function that blocks until all that has been told so far is durable."""
