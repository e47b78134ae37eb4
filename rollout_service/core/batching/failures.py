"""Tells one bad row from a fault that hits every row."""

from collections import Counter

STRIKES_FOR_A_ROW = 3
ENGINE_REASONS = ("refused", "engine")


class Failures:
    def __init__(self, limit: int, rows: int) -> None:
        self._limit = limit
        self._by_row = Counter[int]()
        self._has_scored = bytearray(rows)
        self.in_a_row = 0
        self.first_cause = ""

    @property
    def widespread(self) -> bool:
        return self.in_a_row >= self._limit

    def succeeded(self, row: int) -> None:
        self.in_a_row = 0
        self._has_scored[row] = True

    def failed(self, row: int, reason: str, cause: str) -> bool:
        """Returns whether to set the row aside. Rewards and filters can fail by chance, so they get more tries."""
        self.first_cause = self.first_cause if self.in_a_row else cause
        self.in_a_row += 1
        self._by_row[row] += 1
        return reason in ENGINE_REASONS or (self._by_row[row] >= STRIKES_FOR_A_ROW and not self._has_scored[row])
