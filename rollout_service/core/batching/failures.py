"""Tells one bad row from a fault that hits every row."""

from collections import Counter

FAILURES_TO_SET_ASIDE = 3  # groups of one row, with none scored between them
# An engine keeps refusing the row, or failing on it. That is not charged to the budget.
ENGINE_REASONS = ("refused", "engine")


class Failures:
    """Counts failed groups by row, and in a row. A group in which every sample has an error counts in a row too."""

    def __init__(self, limit: int, rows: int, *, any_succeeded: bool) -> None:
        self._limit = limit
        self._by_row = Counter[int]()
        self._has_scored = bytearray(rows)
        self.any_succeeded = any_succeeded
        self.in_a_row = 0  # groups that have failed since one last succeeded
        self.first_cause = ""  # that of the first of them

    @property
    def widespread(self) -> bool:
        """Whether so many have failed in a row that admission must stop."""
        return self.in_a_row >= self._limit

    def succeeded(self, row: int) -> None:
        """A group of this row has been scored and judged, whatever the verdict, and a sample of it has no error."""
        self.in_a_row = 0
        self.any_succeeded = True
        self._scored(row)

    def all_errored(self, row: int, cause: str) -> None:
        """Counts a scored group whose samples all have an error. That may be the policy's doing, so the row stays."""
        self._add_in_a_row(cause)
        self._scored(row)

    def failed(self, row: int, reason: str, cause: str) -> bool:
        """Returns whether to set the row aside. An engine has tried each sample several times by now."""
        self._add_in_a_row(cause)
        if reason == "machine":  # such as a full disk, which says nothing of the row
            return False
        self._make_room_for(row)
        self._by_row[row] += 1
        repeated = self._by_row[row] >= FAILURES_TO_SET_ASIDE
        if reason == "engine":  # a further try would cost more restarts
            return True
        if reason == "refused":
            return repeated or not self._has_scored[row]
        return repeated and not self._has_scored[row]

    def _add_in_a_row(self, cause: str) -> None:
        if not self.in_a_row:
            self.first_cause = cause
        self.in_a_row += 1

    def _scored(self, row: int) -> None:
        self._make_room_for(row)
        self._has_scored[row] = True
        del self._by_row[row]

    def _make_room_for(self, row: int) -> None:
        """It may have been added since the start."""
        self._has_scored.extend(bytes(max(row + 1 - len(self._has_scored), 0)))
