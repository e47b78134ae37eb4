"""What earlier visits say about a prompt, for skipping those that will have no variance.

A prompt's record is its last seven visits, as the bits of a byte below a leading 1. The chance that the next visit is
informative is not assumed: it is counted, over all prompts, for each kind of record.
"""

from msgspec import Struct

from rollout_service.config.schema import SkippingConfig

_MEMORY = 0.998
_PRIOR_VISITS = 4  # counted as half informative, so that a kind of record is seen a few times before it is skipped


class History(Struct):
    records: bytearray = bytearray()
    skips_in_a_row: bytearray = bytearray()
    outcomes: dict[int, tuple[float, float]] = {}  # informative and total visits, both fading, by kind of record
    skips: int = 0

    def visit(self, row: int, informative: bool) -> None:
        self._reach(row)
        record = self.records[row] or 1
        hits, total = self.outcomes.get(_kind(record), (0.0, 0.0))
        self.outcomes[_kind(record)] = (hits * _MEMORY + informative, total * _MEMORY + 1)
        record = record << 1 | informative
        self.records[row] = record if record < 256 else record & 127 | 128
        self.skips_in_a_row[row] = 0

    def skip(self, row: int) -> None:
        self.skips_in_a_row[row] += 1
        self.skips += 1

    def should_skip(self, row: int, config: SkippingConfig) -> bool:
        if row >= len(self.records) or not self.records[row] or self.skips_in_a_row[row] >= config.max_in_a_row:
            return False
        hits, total = self.outcomes.get(_kind(self.records[row]), (0.0, 0.0))
        return (hits + _PRIOR_VISITS / 2) / (total + _PRIOR_VISITS) < config.below

    def _reach(self, row: int) -> None:
        for column in (self.records, self.skips_in_a_row):
            column.extend(bytes(max(row + 1 - len(column), 0)))


def _kind(record: int) -> int:
    """How many of the latest visits in a row taught nothing, and how many of those remembered taught something."""
    barren_streak = (record & -record).bit_length() - 1
    return barren_streak * 4 + min(record.bit_count() - 1, 3)
