"""Which prompt comes next: those of discarded groups first, then each row once in every epoch."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from rollout_service.config.schema import Config
from rollout_service.core import seeds
from rollout_service.core.ledger import Issued, Ledger, Skipped


class Rows(Protocol):
    """What the core needs to know of a prompt set."""

    def __len__(self) -> int: ...

    def name(self, row: int) -> str: ...

    def length(self, row: int) -> int | None:
        """The prompt's number of tokens, or None for one that no engine may be given."""


class Deck:
    def __init__(self, config: Config, rows: Rows, ledger: Ledger, record: Callable[[Skipped], None]) -> None:
        self._config, self._rows, self._ledger, self._record = config, rows, ledger, record
        self._end = len(rows) * config.epochs if config.epochs else None
        self._cursor = ledger.cursor
        self._epoch, self._order = -1, np.arange(0)
        self.set_aside: dict[int, str] = {}  # the cause, by row
        self.barren = False  # every row was skipped or set aside

    def row_of(self, ticket: int) -> int:
        return ticket % len(self._rows)

    def usable(self, row: int) -> bool:
        return row not in self.set_aside and self._rows.length(row) is not None

    def restore(self, row: int) -> None:
        """A row's quick failures may come in before its first slow success."""
        if self.set_aside.pop(row, None) is not None and self.barren:
            self.barren, self._cursor = False, self._ledger.cursor

    def peek(self) -> Issued | None:
        """The entry that would issue the next prompt, or None if there is none."""
        ledger = self._ledger
        if ledger.reissue:
            return Issued(ledger.issued, ledger.reissue[0], None)
        self._cursor = max(self._cursor, ledger.cursor)
        unusable = 0
        while unusable < 2 * len(self._rows):  # from mid-epoch, it takes two to be sure of every row
            if self.barren or (self._end is not None and self._cursor >= self._end):
                return None
            ticket = self._ticket_at(self._cursor)
            if not self.usable(row := self.row_of(ticket)):
                unusable += 1
            elif self._config.skipping and ledger.history.should_skip(row, self._config.skipping):
                self._record(Skipped(row, self._cursor + 1))
                unusable = 0
            else:
                return Issued(ledger.issued, ticket, self._cursor + 1)
            self._cursor += 1
        self.barren = True
        return None

    def _ticket_at(self, cursor: int) -> int:
        if not self._config.shuffle:
            return cursor
        epoch, position = divmod(cursor, len(self._rows))
        if epoch != self._epoch:
            self._epoch = epoch
            self._order = seeds.permutation(len(self._rows), seeds.derive("shuffle", self._config.seed, epoch))
        return epoch * len(self._rows) + int(self._order[position])
