"""The order in which one source's rows take their turns, over all epochs.

Added rows come at the end of the epoch that they join, and are shuffled in with the others from the next one on. So an
addition changes nothing up to that epoch's former end, and a stored cursor keeps its meaning.
"""

import bisect
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from rollout_service.core import seeds


@dataclass(frozen=True, kw_only=True)
class _Part:
    """Rows that came together. Their first turns are followed by whole epochs, until the next part begins."""

    rows: range
    epoch: int  # of their first turns
    cursor: int  # at the first of those
    earlier: int  # how many rows the parts before it have

    @property
    def size(self) -> int:
        """Of the source, with this part."""
        return self.earlier + len(self.rows)


class TurnOrder:
    """A cursor counts the turns that have been taken. Without a `seed`, nothing is shuffled."""

    def __init__(self, rows: range, *, source: int, seed: int | None) -> None:
        self._parts = [_Part(rows=rows, epoch=0, cursor=0, earlier=0)]
        self._source = source
        self._seed = seed
        self._shuffled: tuple[int, range] | None = None  # the epoch and the positions that `_permutation` is for
        self._permutation = np.arange(0)

    def __len__(self) -> int:
        return self._parts[-1].size

    def extend(self, rows: range, epoch: int) -> None:
        """`epoch` must not be before that of the last rows, nor that of any turn that has been taken."""
        last = self._parts[-1]
        end = last.cursor + len(last.rows) + (epoch - last.epoch) * last.size
        self._parts.append(_Part(rows=rows, epoch=epoch, cursor=end, earlier=last.size))

    def epoch_at(self, cursor: int) -> int:
        epoch, _, _ = self._locate(cursor)
        return epoch

    def row_at(self, cursor: int) -> int:
        epoch, positions, index = self._locate(cursor)
        if self._seed is not None:
            if self._shuffled != (epoch, positions):
                seed = (seeds.derive("shuffle", self._seed, epoch) ^ self._source) + positions.start
                self._shuffled = (epoch, positions)
                self._permutation = seeds.permutation(len(positions), seed % 2**64)
            index = int(self._permutation[index])
        position = positions[index]
        part = self._parts[bisect.bisect(self._parts, position, key=attrgetter("earlier")) - 1]
        return part.rows[position - part.earlier]

    def _locate(self, cursor: int) -> tuple[int, range, int]:
        """The turn's epoch, the positions in the source that are shuffled together there, and its index among them."""
        part = self._parts[bisect.bisect(self._parts, cursor, key=attrgetter("cursor")) - 1]
        turns = cursor - part.cursor
        if turns < len(part.rows):
            return part.epoch, range(part.earlier, part.size), turns
        epochs, index = divmod(turns - len(part.rows), part.size)
        return part.epoch + 1 + epochs, range(part.size), index
