"""The changes that the journal reports to the history. A replay repeats them, so the history survives a crash."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from rollout_service.core.changes import LiveChange
from rollout_service.core.ledger import Summary
from rollout_service.records import Evaluation, Metrics
from rollout_service.wire import StoredGroup


@dataclass(frozen=True, kw_only=True)
class FullBatch:
    """A batch that has just filled, with the dropped groups that it reports."""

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
    """An evaluation's result, as the journal stores it."""

    result: Evaluation
    lineage: int
    time: float


@dataclass(frozen=True, kw_only=True)
class Position:
    """The run's position after a trainer's call. Steps of older lineages from `filling` on have been rewound."""

    lineage: int
    next_step: int
    filling: int


@dataclass(frozen=True, kw_only=True)
class MadeChange:
    """A change that was made to the live run, such as new mixing ratios or added rows."""

    change: LiveChange
    number: int  # from 1, in the order in which they were made
    step: int  # the batch that was filling
    lineage: int
    time: float


@dataclass(frozen=True)
class Replayed:
    """The signal that the stored journal has been read to its end."""

    is_new: bool  # whether the run starts afresh
    unreported: frozenset[int]  # dropped groups that a later batch will report


Change = FullBatch | EndedEvaluation | MadeChange | Position | Replayed


class Follower(Protocol):
    def open(self) -> None:
        """Opens the follower's files. The journal's lock is held by then, so no earlier writer is left."""

    def tell(self, change: Change) -> None:
        """Takes one change, without blocking."""

    def barrier(self) -> Callable[[], None]:
        """Returns a function that blocks until every change that has been told so far is durable."""
