"""Predicts from a prompt's earlier visits whether its rewards will all be equal, so that it can be skipped.

A prompt's record is its last seven visits, as the bits of a byte below a leading 1. The chance that the next visit is
informative is not assumed: it is counted, over all prompts, for each kind of record.
"""

from msgspec import Struct

from rollout_service.config.schema import SkippingConfig

_FADE = 0.998  # of a kind's counts, with each visit of that kind
_PRIOR_VISITS = 4  # counted as half informative, so that a kind of record is seen a few times before it is skipped
_REMEMBERED_VISITS = 7
_EMPTY_RECORD = 1  # only the leading 1
_LEADING_BIT = 1 << _REMEMBERED_VISITS  # of a full record
_INFORMATIVE_LEVELS = 4  # none, one, two, and three or more informative visits


class PromptHistory(Struct):
    """Each prompt's record of visits. The ledger stores it, so its fields' names and the kinds' numbers are fixed."""

    records: bytearray = bytearray()  # by row; 0 for one that has had no visit
    skips_in_a_row: bytearray = bytearray()  # by row
    outcomes: dict[int, tuple[float, float]] = {}  # informative and total visits, both fading, by kind of record
    skips: int = 0

    def visit(self, row: int, informative: bool) -> None:
        """Counts the outcome for the kind of record that the row had, and adds it to that record."""
        self._extend_to(row)
        record = self.records[row] or _EMPTY_RECORD
        kind = _kind(record)
        hits, total = self.outcomes.get(kind, (0.0, 0.0))
        self.outcomes[kind] = (hits * _FADE + informative, total * _FADE + 1)
        record = 2 * record + informative
        if record >= 2 * _LEADING_BIT:  # the oldest visit gives way to the leading 1
            record = _LEADING_BIT | (record % _LEADING_BIT)
        self.records[row] = record
        self.skips_in_a_row[row] = 0

    def skip(self, row: int) -> None:
        """Counts a visit that was skipped."""
        self.skips_in_a_row[row] += 1
        self.skips += 1

    def should_skip(self, row: int, config: SkippingConfig) -> bool:
        """Returns whether records like this row's are too rarely followed by an informative visit."""
        if row >= len(self.records) or not self.records[row] or self.skips_in_a_row[row] >= config.max_in_a_row:
            return False
        hits, total = self.outcomes.get(_kind(self.records[row]), (0.0, 0.0))
        return (hits + _PRIOR_VISITS / 2) / (total + _PRIOR_VISITS) < config.below

    def _extend_to(self, row: int) -> None:
        for column in (self.records, self.skips_in_a_row):
            column.extend(bytes(max(row + 1 - len(column), 0)))


def _kind(record: int) -> int:
    """Returns a record's kind, from its latest run of uninformative visits and its number of informative ones."""
    uninformative_streak = (record & -record).bit_length() - 1  # the trailing zeros
    informative_visits = record.bit_count() - 1
    return uninformative_streak * _INFORMATIVE_LEVELS + min(informative_visits, _INFORMATIVE_LEVELS - 1)
