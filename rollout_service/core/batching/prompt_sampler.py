"""Which prompt comes next: those of discarded groups first, then each row once in every epoch.

Sets with weights are piles of their own, each with its own epochs. The next prompt comes from the pile that is
furthest behind its share of the accepted groups, so a set that is often rejected is drawn more often.
"""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from rollout_service.config.schema import Config
from rollout_service.core import seeds
from rollout_service.core.ledger import Issued, Ledger, Skipped


class Rows(Protocol):
    """What the core needs to know of a prompt set."""

    @property
    def starts(self) -> Sequence[int]:
        """Each source's first row."""

    def __len__(self) -> int: ...

    def name(self, row: int) -> str: ...

    def stored_bytes(self, row: int) -> int:
        """What a group keeps of its prompt: the row and the token ids."""

    def length(self, row: int) -> int | None:
        """The prompt's number of tokens, or None for one that no engine may be given."""


@dataclass
class _Pile:
    index: int
    rows: range
    weight: float
    cursor: int = 0
    epoch: int = -1
    order: NDArray[np.intp] = field(default_factory=lambda: np.arange(0))


class PromptSampler:
    def __init__(
        self,
        config: Config,
        rows: Rows,
        ledger: Ledger,
        record: Callable[[Skipped], None],
        likely_accepted: Callable[[int], float],
    ) -> None:
        self._config = config
        self._rows = rows
        self._ledger = ledger
        self._record = record
        self._likely_accepted = likely_accepted
        ends = [*rows.starts[1:], len(rows)]
        self._piles = [
            _Pile(index, range(rows.starts[index], ends[index]), source.weight)
            for index, source in enumerate(config.prompts)
            if source.weight
        ] or [_Pile(0, range(len(rows)), 1)]
        self.set_aside: dict[int, str] = {}  # the cause, by row
        self.barren: range | None = None  # rows that were all skipped or set aside

    def row_of(self, ticket: int) -> int:
        return ticket % len(self._rows)

    def source_of(self, row: int) -> int:
        return bisect.bisect(self._rows.starts, row) - 1

    def usable(self, row: int) -> bool:
        return row not in self.set_aside and self._rows.length(row) is not None

    def restore(self, row: int) -> None:
        """A row's quick failures may come in before its first slow success."""
        if self.set_aside.pop(row, None) is not None and self.barren:
            self.barren = None
            for pile in self._piles:
                pile.cursor = 0

    def peek(self) -> Issued | None:
        """The entry that would issue the next prompt, or None if there is none."""
        ledger = self._ledger
        config = self._config
        if ledger.reissue:
            return Issued(ledger.issued, ledger.reissue[0], None)
        pile = min(self._piles, key=lambda pile: (self._likely_accepted(pile.index) + 0.5) / pile.weight)
        pile.cursor = max(pile.cursor, ledger.cursor_of(pile.index))
        unusable = 0
        while unusable < 2 * len(pile.rows):  # from mid-epoch, it takes two to be sure of every row
            if self.barren or (config.epochs and pile.cursor >= len(pile.rows) * config.epochs):
                return None
            ticket = self._top_of(pile)
            if not self.usable(row := self.row_of(ticket)):
                unusable += 1
            elif config.skipping and ledger.history.should_skip(row, config.skipping):
                self._record(Skipped(row, pile.cursor + 1, pile.index))
                unusable = 0
            else:
                return Issued(ledger.issued, ticket, pile.cursor + 1, pile.index)
            pile.cursor += 1
        self.barren = pile.rows
        return None

    def _top_of(self, pile: _Pile) -> int:
        epoch, position = divmod(pile.cursor, len(pile.rows))
        if self._config.shuffle and epoch != pile.epoch:
            seed = seeds.derive("shuffle", self._config.seed, epoch) ^ pile.index
            pile.epoch = epoch
            pile.order = seeds.permutation(len(pile.rows), seed)
        return epoch * len(self._rows) + pile.rows[int(pile.order[position]) if self._config.shuffle else position]
