"""A group on its way through the engines and the batches."""

from dataclasses import dataclass, field
from enum import Enum, auto

from rollout_service.core.ledger import Summary
from rollout_service.core.messages import Scored


@dataclass(slots=True, eq=False)
class OpenGroup:
    """Samples of one prompt, for training or for an evaluation."""

    group_id: int
    row: int
    seeds: list[int]
    lineage: int
    least_version: int
    evaluation: str | None = None
    results: dict[int, Scored] = field(default_factory=dict)  # by sample, in order of arrival
    requests: set[int] = field(default_factory=set)
    cancelled: bool = False

    @property
    def complete(self) -> bool:
        return len(self.results) == len(self.seeds)

    @property
    def lengths(self) -> list[int]:
        """Of the samples that have been scored."""
        return [result.tokens for result in self.results.values()]

    def in_order(self) -> list[Scored]:
        return [self.results[index] for index in range(len(self.seeds))]


class Fate(Enum):
    OPEN = auto()
    ACCEPTED = auto()
    REJECTED = auto()
    FAILED = auto()


@dataclass(slots=True, eq=False)
class Candidate:
    """A training group's claim on a batch. `deadline` is the last step that it may be delivered in."""

    group_id: int
    deadline: float
    source: int
    work: OpenGroup | None = None  # None once it is settled and recorded
    fate: Fate = Fate.OPEN
    reason: str = ""
    example: str = ""
    summary: Summary | None = None
    chance: float = 1.0
    position: int = 0
    within_budget: bool = False
