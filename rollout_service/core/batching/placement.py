"""Holds the groups that have no batch yet, and decides which of them is placed next.

A group overtakes earlier, open ones only if all of them would still meet their deadlines were they accepted. So the
groups that get delivered are those that first come, first served would deliver, whatever their length.
"""

import heapq
import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from operator import attrgetter

from rollout_service.core.ledger import Summary
from rollout_service.core.open_group import OpenGroup

RoomUntil = Callable[[float], float]  # how many more groups fit in the batches up to and including a step
_ID = attrgetter("group_id")
_DEADLINE = attrgetter("deadline")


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


@dataclass(slots=True)
class _Cohort:
    """The groups that share a deadline, and how many of them are likely to be accepted."""

    groups: int = 0
    mean: float = 0.0
    variance: float = 0.0


class Placement:
    """The open and accepted groups that have no batch yet, with the number likely to be accepted for each deadline."""

    def __init__(self) -> None:
        self._open: list[Candidate] = []  # by admission, and so by deadline
        self._accepted: list[tuple[int, Candidate]] = []  # a heap, by group id
        self._cohorts: dict[float, _Cohort] = {}  # by deadline
        self.likely_accepted: defaultdict[int, float] = defaultdict(float)  # by source, with those already placed

    def __len__(self) -> int:
        return len(self._open) + len(self._accepted)

    @property
    def has_accepted(self) -> bool:
        return bool(self._accepted)

    def add(self, candidate: Candidate) -> None:
        """Adds an open group, which must be newer than all the others."""
        self._open.append(candidate)
        self._count(candidate, 1)

    def set_chance(self, candidate: Candidate, chance: float) -> None:
        self._count(candidate, -1)
        candidate.chance = chance
        self._count(candidate, 1)

    def accept(self, candidate: Candidate) -> None:
        """Marks an open group as accepted, so that it waits to be placed."""
        self.remove(candidate)
        candidate.chance = 1.0
        heapq.heappush(self._accepted, (candidate.group_id, candidate))
        self._count(candidate, 1)

    def remove(self, candidate: Candidate) -> None:
        """Removes an open group from the candidates for a batch."""
        del self._open[bisect_left(self._open, candidate.group_id, key=_ID)]
        self._count(candidate, -1)

    def next_to_place(self, room_until: RoomUntil) -> Candidate | None:
        """Returns the earliest accepted group, if placing it now leaves room for every earlier open group."""
        if not self._accepted:
            return None
        candidate = self._accepted[0][1]
        earlier = bisect_left(self._open, candidate.group_id, key=_ID)
        # For each deadline among the earlier open groups, all that are due by then must fit beside this one.
        due = 0
        while due < earlier:
            deadline = self._open[due].deadline
            due = bisect_right(self._open, deadline, due, earlier, key=_DEADLINE)
            if due >= room_until(deadline):
                return None
        return candidate

    def place_next(self) -> Candidate:
        """Removes and returns the group that `next_to_place` gave. It still counts towards its source's share."""
        candidate = self._take_next()
        self.likely_accepted[candidate.source] += 1
        return candidate

    def _take_next(self) -> Candidate:
        candidate = heapq.heappop(self._accepted)[1]
        self._count(candidate, -1)
        return candidate

    def expire(self, step: int) -> list[Candidate]:
        """Removes and returns the groups that cannot be delivered in `step` or later."""
        expired = self._open[: bisect_left(self._open, step, key=_DEADLINE)]
        for candidate in reversed(expired):
            self.remove(candidate)
        while self._accepted and self._accepted[0][1].deadline < step:
            expired.append(self._take_next())
        return expired

    def likely_placed(self, room_until: RoomUntil, before: float) -> tuple[float, float]:
        """Estimates how many of these groups will be placed ahead of a new one whose deadline is `before`.

        Returns the mean and the standard deviation.
        """
        taken = 0.0
        variance = 0.0
        for deadline, cohort in sorted(self._cohorts.items()):
            taken += cohort.mean
            variance += cohort.variance
            if deadline < before:
                taken = min(taken, room_until(deadline))  # the rest will expire
        return taken, math.sqrt(max(variance, 0))  # rounding can leave it below 0

    def _count(self, candidate: Candidate, sign: int) -> None:
        """Adds the group to the sums with a `sign` of 1, or takes it out with -1."""
        cohort = self._cohorts.setdefault(candidate.deadline, _Cohort())
        self.likely_accepted[candidate.source] += sign * candidate.chance
        cohort.groups += sign
        cohort.mean += sign * candidate.chance
        cohort.variance += sign * candidate.chance * (1 - candidate.chance)
        if not cohort.groups:
            del self._cohorts[candidate.deadline]
