"""Which prompt comes next: those of discarded groups first, then each row once in every epoch.

Sources with weights are drawn from separately, each with its own epochs. The next prompt comes from the one that is
furthest behind its share of the accepted groups, so a source that is often rejected is drawn more often.
Without weights, all rows are drawn from as one source.
"""

import bisect
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from rollout_service.config.schema import Config
from rollout_service.core import seeds
from rollout_service.core.ledger import Issued, Ledger, Skipped
from rollout_service.core.rows import Rows


@dataclass(kw_only=True)
class _Source:
    """Rows that go through their epochs together."""

    index: int
    rows: range
    weight: float
    cursor: int = 0  # turns taken over all epochs. It is ahead of the ledger's by the unusable rows just passed
    shuffled_epoch: int = -1  # the epoch that `permutation` is for
    permutation: NDArray[np.intp] = field(default_factory=lambda: np.arange(0))


class PromptSampler:
    """Proposes the next prompt. Its position is the ledger's, so it moves on only when the prompt is issued."""

    def __init__(
        self,
        *,
        config: Config,
        rows: Rows,
        ledger: Ledger,
        record: Callable[[Skipped], None],
        likely_accepted: Callable[[int], float],
    ) -> None:
        """`likely_accepted` gives the number of a source's groups that have been accepted, or are expected to be."""
        self._config = config
        self._rows = rows
        self._ledger = ledger
        self._record = record
        self._likely_accepted = likely_accepted
        ends = [*rows.starts[1:], len(rows)]
        self._sources = [
            _Source(index=index, rows=range(rows.starts[index], ends[index]), weight=entry.weight)
            for index, entry in enumerate(config.prompts)
            if entry.weight
        ]
        if not self._sources:
            self._sources = [_Source(index=0, rows=range(len(rows)), weight=1)]
        self.set_aside: dict[int, str] = {}  # the cause, by row
        self.unusable_rows: range | None = None  # those of a source with no usable row, which stops all the others too

    def row_of(self, ticket: int) -> int:
        return ticket % len(self._rows)

    def source_of(self, row: int) -> int:
        """The index of the row's entry in `prompts`, with or without weights."""
        return bisect.bisect(self._rows.starts, row) - 1

    def usable(self, row: int) -> bool:
        """Whether an engine may be given the row."""
        return row not in self.set_aside and self._rows.length(row) is not None

    def restore(self, row: int) -> None:
        """Takes back a row that was set aside: its quick failures may come in before its first slow success."""
        cause = self.set_aside.pop(row, None)
        if cause is not None and self.unusable_rows:
            self.unusable_rows = None
            for source in self._sources:
                source.cursor = 0  # `peek` takes up the ledger's again

    def peek(self) -> Issued | None:
        """The entry that would issue the next prompt, or None if there is none. Skips on the way are recorded."""
        ledger = self._ledger
        config = self._config
        if ledger.reissue:
            return Issued(group_id=ledger.issued, ticket=ledger.reissue[0], cursor=None)
        if config.epochs and config.epochs <= ledger.exhausted_epochs:
            return None
        source = min(self._sources, key=self._share_served)
        source.cursor = max(source.cursor, ledger.cursor_of(source.index))
        unusable = 0
        while unusable < 2 * len(source.rows):  # from mid-epoch, it takes two epochs to be sure of every row
            if self.unusable_rows or (config.epochs and source.cursor >= len(source.rows) * config.epochs):
                return None
            ticket = self._ticket_at_cursor(source)
            row = self.row_of(ticket)
            if not self.usable(row):
                unusable += 1
            elif config.skipping and ledger.history.should_skip(row, config.skipping):
                self._record(Skipped(row=row, cursor=source.cursor + 1, source=source.index))
                unusable = 0
            else:
                return Issued(group_id=ledger.issued, ticket=ticket, cursor=source.cursor + 1, source=source.index)
            source.cursor += 1
        self.unusable_rows = source.rows
        return None

    def _share_served(self, source: _Source) -> float:
        """Its groups for each unit of weight. Half of the next one counts, so the heaviest source goes first."""
        return (self._likely_accepted(source.index) + 0.5) / source.weight

    def _ticket_at_cursor(self, source: _Source) -> int:
        epoch, position = divmod(source.cursor, len(source.rows))
        if self._config.shuffle:
            if epoch != source.shuffled_epoch:
                seed = seeds.derive("shuffle", self._config.seed, epoch) ^ source.index
                source.shuffled_epoch = epoch
                source.permutation = seeds.permutation(len(source.rows), seed)
            position = int(source.permutation[position])
        return epoch * len(self._rows) + source.rows[position]
