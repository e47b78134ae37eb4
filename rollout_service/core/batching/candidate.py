"""Admission's record of one training group, which the budget and the placement share."""

from dataclasses import dataclass
from enum import Enum, auto

from rollout_service.core.ledger import Summary
from rollout_service.core.open_group import OpenGroup


class Fate(Enum):
    """The outcome of a group. The group is settled once this is no longer OPEN."""

    OPEN = auto()
    ACCEPTED = auto()
    REJECTED = auto()  # by a filter
    FAILED = auto()  # by an error


@dataclass(slots=True, eq=False, kw_only=True)
class Candidate:
    """A training group's claim on a batch, from its admission until it is placed, dropped or discarded."""

    group_id: int
    deadline: float  # the last step that it may be delivered in; infinite if there is none
    source: int
    group: OpenGroup | None = None  # None once its fate is in the ledger
    fate: Fate = Fate.OPEN
    reason: str = ""  # why it was rejected, or what failed
    example: str = ""  # the same in a sentence, for an error message
    summary: Summary | None = None  # from when it is settled until its fate is in the ledger
    chance: float = 1.0  # of being accepted; kept by `Placement`
    position: int = 0  # in the order of admission; kept by `Budget`
    within_budget: bool = False  # whether the budget's prefix has reached it
