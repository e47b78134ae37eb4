"""Tells one bad row from a fault that hits every row."""

from collections import Counter

FAILURES_TO_SET_ASIDE = 3  # groups of one row, with none scored between them
# An engine keeps refusing the row, or failing on it. That is not charged to the budget.
ENGINE_REASONS = ("refused", "engine")


class Failures:
    """Counts failed groups, both for each row and consecutively.

    A scored group in which every sample has an error adds to the consecutive count too.
    """

    def __init__(self, limit: int, rows: int, *, any_succeeded: bool) -> None:
        self._limit = limit
        self._by_row = Counter[int]()
        self._has_scored = bytearray(rows)
        self.any_succeeded = any_succeeded
        self.in_a_row = 0  # groups that have failed since one last succeeded
        self.first_cause = ""  # of the first of those failures

    @property
    def widespread(self) -> bool:
        """Whether so many consecutive groups have failed that admission must stop."""
        return self.in_a_row >= self._limit

    def succeeded(self, row: int) -> None:
        """Counts a group that was scored and filtered, whatever the verdict, and has a sample without an error."""
        self.in_a_row = 0
        self.any_succeeded = True
        self._scored(row)

    def all_errored(self, row: int, cause: str) -> None:
        """Counts a scored group whose samples all have an error. That may be the policy's doing, so the row stays."""
        self._add_in_a_row(cause)
        self._scored(row)

    def failed(self, row: int, reason: str, cause: str) -> bool:
        """Counts a failed group, and returns whether to set its row aside."""
        self._add_in_a_row(cause)
        if reason == "machine":  # such as a full disk, which says nothing of the row
            return False
        self._make_room_for(row)
        self._by_row[row] += 1
        repeated = self._by_row[row] >= FAILURES_TO_SET_ASIDE
        if reason == "engine":  # each sample has been tried several times, and a further try would cost more restarts
            return True
        if reason == "refused":
            return repeated or not self._has_scored[row]
        return repeated and not self._has_scored[row]

    def explain(self) -> str:
        """Explains the failure of a run that is ended early, because group after group has failed."""
        return (
            f"The last {self.in_a_row} groups all errored, and none is left that could succeed.\n"
            f"The first cause: {self.first_cause}\n"
            "What to change: mend that error. Running again on the same run_dir resumes."
        )

    def _add_in_a_row(self, cause: str) -> None:
        if not self.in_a_row:
            self.first_cause = cause
        self.in_a_row += 1

    def _scored(self, row: int) -> None:
        self._make_room_for(row)
        self._has_scored[row] = True
        del self._by_row[row]

    def _make_room_for(self, row: int) -> None:
        """Grows the per-row flags to hold a row that was added during the run."""
        self._has_scored.extend(bytes(max(row + 1 - len(self._has_scored), 0)))
