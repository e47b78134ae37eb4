"""Tells one bad row from a fault that hits every row."""

from collections import Counter

FAILURES_TO_SET_ASIDE = 3  # of a row that has never been scored
# An engine refuses the row, or keeps failing on it. It is set aside at once, and not charged to the budget.
ENGINE_REASONS = ("refused", "engine")


class Failures:
    """Counts failed groups by row, and in a row."""

    def __init__(self, limit: int, rows: int) -> None:
        self._limit = limit
        self._by_row = Counter[int]()
        self._has_scored = bytearray(rows)
        self.in_a_row = 0  # groups that have failed since one was last scored
        self.first_cause = ""  # that of the first of them

    @property
    def widespread(self) -> bool:
        """Whether so many have failed in a row that admission must stop."""
        return self.in_a_row >= self._limit

    def succeeded(self, row: int) -> None:
        """A group of this row has been scored and judged, whatever the verdict."""
        self.in_a_row = 0
        self._has_scored[row] = True

    def failed(self, row: int, reason: str, cause: str) -> bool:
        """Returns whether to set the row aside. Rewards and filters can fail by chance, so they get more tries."""
        if not self.in_a_row:
            self.first_cause = cause
        self.in_a_row += 1
        self._by_row[row] += 1
        if reason in ENGINE_REASONS:
            return True
        return self._by_row[row] >= FAILURES_TO_SET_ASIDE and not self._has_scored[row]
