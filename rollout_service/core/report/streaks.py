"""Notices that group after group ends in the same bad way, long before the budget does."""

from collections import Counter
from typing import Literal

from msgspec import Struct

from rollout_service.core.ledger import Summary
from rollout_service.core.messages import EpisodeError

FAILURES = 3  # in a row
LEAST_GROUPS = 16  # in a row
# A streak counts once it is so long that, at the rate before it, this many groups would have broken it.
# That happens by chance about once in e ** 7, or a thousand, streaks.
EXPECTED_BREAKS = 7


class Streak(Struct):
    """A run of consecutive groups that have all failed, all had the same reward, or all been rejected.

    A group in which every sample has an error counts as failed, with the reason `episodes`.
    """

    kind: Literal["failed", "same_reward", "rejected"]
    groups: int
    reason: str = ""  # the commonest
    cause: str = ""  # of the latest failure. It may quote a sample
    reward: float = 0.0
    truncated: float = 0.0  # the share of the samples with that reward


class _Series:
    """Counts the latest groups of one kind, and how often such a series has been broken before."""

    def __init__(self) -> None:
        self.length = 0
        self._groups = 0
        self._breaks = 0

    def add(self, continues: bool) -> None:
        self._groups += 1
        if continues:
            self.length += 1
        else:
            self.length = 0
            self._breaks += 1

    @property
    def unlikely(self) -> bool:
        rate = self._breaks / (self._groups - self.length) if self._breaks else 1
        return self.length >= max(LEAST_GROUPS, EXPECTED_BREAKS / rate)


class Streaks:
    """Watches the training groups as they end, for a `Streak`."""

    def __init__(self) -> None:
        self._failures = Counter[str]()  # by reason, since a sample was last scored without an error
        self._cause = ""
        self._same = _Series()
        self._reward = 0.0
        self._truncated = 0.0  # summed over the groups of `_same`
        self._rejected = _Series()
        self._reasons = Counter[str]()

    def failed(self, reason: str, cause: str) -> None:
        self._failures[reason] += 1
        self._cause = cause

    def filtered(self, group: Summary, error_of_all: EpisodeError | None) -> None:
        if error_of_all:
            self.failed("episodes", error_of_all.message)
        else:
            self._failures.clear()
        reward = group.rewards[0]
        same = all(each == reward for each in group.rewards) and (reward == self._reward or not self._same.length)
        self._same.add(same)
        self._reward = reward
        self._truncated = self._truncated + group.truncated / len(group.rewards) if same else 0.0
        self._rejected.add(bool(group.rejected_for))
        if group.rejected_for:
            self._reasons[group.rejected_for] += 1
        else:
            self._reasons.clear()

    def current(self) -> Streak | None:
        if self._failures.total() >= FAILURES:
            return Streak("failed", self._failures.total(), reason=_commonest(self._failures), cause=self._cause)
        if self._same.unlikely:
            groups = self._same.length
            return Streak("same_reward", groups, reward=self._reward, truncated=self._truncated / groups)
        if self._rejected.unlikely:
            return Streak("rejected", self._rejected.length, reason=_commonest(self._reasons))
        return None


def _commonest(reasons: Counter[str]) -> str:
    return reasons.most_common(1)[0][0]
