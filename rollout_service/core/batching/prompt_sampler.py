"""Chooses the next prompt: those of discarded groups first, then each row once in every epoch.

With mixing ratios, each set is a source with its own epochs. The next prompt comes from the source that is furthest
behind its share of the accepted groups, so one that is often rejected is drawn more often. Without mixing ratios, all
rows form one source.
"""

import bisect
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from rollout_service.config.schema import Config
from rollout_service.core import seeds
from rollout_service.core.changes import addition_of, ticket_of, visit_of
from rollout_service.core.ledger import Issued, Ledger, Skipped
from rollout_service.core.sets import Rows, current_ratios


@dataclass(frozen=True, kw_only=True)
class _Part:
    """Rows that joined a source together. Their first visits are followed by whole epochs, until the next part."""

    rows: range
    epoch: int  # of their first visits
    cursor: int  # at the first of those
    earlier: int  # how many rows the parts before it have

    @property
    def size(self) -> int:
        """The number of rows in the source once this part has joined."""
        return self.earlier + len(self.rows)


class VisitOrder:
    """The order in which one source's rows are visited over all epochs, shuffled if there is a `seed`.

    A cursor counts the visits made. Added rows come at the end of the epoch that they join, and are shuffled in with
    the others from the next one on. So an addition changes nothing up to that epoch's former end, and a stored cursor
    keeps its meaning.
    """

    def __init__(self, rows: range, *, source: int, seed: int | None) -> None:
        self._parts = [_Part(rows=rows, epoch=0, cursor=0, earlier=0)]
        self._source = source
        self._seed = seed
        self._shuffled: tuple[int, range] | None = None  # the epoch and the positions that `_permutation` is for
        self._permutation = np.arange(0)

    def __len__(self) -> int:
        return self._parts[-1].size

    def extend(self, rows: range, epoch: int) -> None:
        """Adds rows at the end of `epoch`, which must not precede the last addition's epoch or any visit made."""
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
        """Returns a visit's epoch, the positions in the source that are shuffled with it, and its index among them."""
        part = self._parts[bisect.bisect(self._parts, cursor, key=attrgetter("cursor")) - 1]
        visits = cursor - part.cursor
        if visits < len(part.rows):
            return part.epoch, range(part.earlier, part.size), visits
        epochs, index = divmod(visits - len(part.rows), part.size)
        return part.epoch + 1 + epochs, range(part.size), index


@dataclass(kw_only=True)
class _Source:
    """Rows that go through their epochs together."""

    index: int
    order: VisitOrder
    ratio: float
    cursor: int = 0  # visits made over all epochs. It is ahead of the ledger's by the unusable rows just passed
    baseline: float = 0  # its groups from under earlier mixing ratios, which do not count towards its share


@dataclass(kw_only=True)
class PromptSampler:
    """Proposes the next prompt. Its position is the ledger's, so it moves on only when the prompt is issued."""

    config: Config
    rows: Rows
    ledger: Ledger
    record: Callable[[Skipped], None]
    likely_accepted: Callable[[int], float]  # gives a source's number of accepted groups, actual and expected

    def __post_init__(self) -> None:
        config = self.config
        self._names = [entry.label for entry in config.prompts]
        self._file_rows = len(self.rows) - sum(self.ledger.steering.added.values())
        self.has_ratios = config.prompts[0].weight is not None
        bounds = [*self.rows.starts, self._file_rows] if self.has_ratios else [0, self._file_rows]
        seed = config.seed if config.shuffle else None
        self._sources = []
        for index, ratio in enumerate(self._ratios()):
            order = VisitOrder(range(bounds[index], bounds[index + 1]), source=index, seed=seed)
            self._sources.append(_Source(index=index, order=order, ratio=ratio))
        self._known_changes = 0
        self._known_additions = 0
        self._ratios_changed = False
        self.set_aside: dict[int, str] = {}  # the cause, by row
        self.unusable_source: int | None = None  # one with no usable row, which stops all the others too

    def row_of(self, ticket: int) -> int:
        _, row = visit_of(ticket, self._file_rows)
        return row

    def source_of(self, row: int) -> int:
        """Returns the index in `config.prompts` of the set that the row belongs to."""
        if addition := addition_of(row, self.ledger.steering.additions):
            return self._names.index(addition.set_name)
        return bisect.bisect(self.rows.starts, row) - 1

    def usable(self, row: int) -> bool:
        """Whether an engine may be given the row."""
        return row not in self.set_aside and self.rows.length(row) is not None

    def put_aside(self, row: int, cause: str) -> None:
        """Stops issuing a row whose groups keep failing."""
        self.set_aside[row] = cause

    def restore(self, row: int) -> None:
        """Lets a row that was set aside be issued again, because one of its groups has been scored after all."""
        cause = self.set_aside.pop(row, None)
        if cause is not None and self.unusable_source is not None:
            self._retry_unusable()

    def recount(self) -> None:
        """Restarts the count of each source's share, after `likely_accepted` has been reset to zero."""
        for source in self._sources:
            source.baseline = 0
        self._ratios_changed = self.ledger.steering.changes > 0

    def current_epoch(self, set_name: str) -> int:
        """Returns the epoch that this set is in, which is that of its source's latest visit."""
        self._follow_changes()
        source = self._source_named(set_name)
        return source.order.epoch_at(max(self.ledger.cursor_of(source.index) - 1, 0))

    def peek(self) -> Issued | None:
        """Returns the entry that would issue the next prompt, or None if there is none. Skipped rows are recorded."""
        ledger = self.ledger
        config = self.config
        self._follow_changes()
        if ledger.reissue:
            return Issued(group_id=ledger.issued, ticket=ledger.reissue[0], cursor=None)
        if config.epochs and config.epochs <= ledger.exhausted_epochs:
            return None
        if self._ratios_changed:  # only now, since what is issued again was drawn under earlier ratios
            self._adopt_ratios()
        source = min((each for each in self._sources if each.ratio), key=self._share_served)
        source.cursor = max(source.cursor, ledger.cursor_of(source.index))
        unusable = 0
        while unusable < 2 * len(source.order):  # from mid-epoch, it takes two epochs to be sure of every row
            epoch = source.order.epoch_at(source.cursor)
            if self.unusable_source is not None or (config.epochs and epoch >= config.epochs):
                return None
            row = source.order.row_at(source.cursor)
            if not self.usable(row):
                unusable += 1
            elif config.skipping and ledger.history.should_skip(row, config.skipping):
                self.record(Skipped(row=row, cursor=source.cursor + 1, source=source.index))
                unusable = 0
            else:
                ticket = ticket_of(epoch, row, self._file_rows)
                return Issued(group_id=ledger.issued, ticket=ticket, cursor=source.cursor + 1, source=source.index)
            source.cursor += 1
        self.unusable_source = source.index
        return None

    def _source_named(self, set_name: str) -> _Source:
        return self._sources[self._names.index(set_name) if self.has_ratios else 0]

    def _ratios(self) -> list[float]:
        """Returns each source's current mixing ratio."""
        ratios = current_ratios(self.config, self.ledger.steering)
        return [ratios[name] for name in self._names] if self.has_ratios else [1]

    def _follow_changes(self) -> None:
        steering = self.ledger.steering
        if steering.changes == self._known_changes:
            return
        for addition in steering.additions[self._known_additions :]:
            self._source_named(addition.set_name).order.extend(addition.rows, addition.epoch)
        self._known_changes = steering.changes
        self._known_additions = len(steering.additions)
        self._ratios_changed = self._ratios_changed or self._ratios() != [source.ratio for source in self._sources]
        self._retry_unusable()

    def _retry_unusable(self) -> None:
        """Moves the cursors back, so that the rows passed over as unusable since the last issue are tried again."""
        self.unusable_source = None
        for source in self._sources:
            source.cursor = 0  # `peek` takes up the ledger's again

    def _adopt_ratios(self) -> None:
        """Adopts the ledger's mixing ratios, and counts the shares from here on.

        A source stays owed up to one group. Otherwise a rare source would never be drawn if the ratios changed often.
        """
        served = [self.likely_accepted(source.index) - source.baseline for source in self._sources]
        groups_per_unit = sum(served) / sum(source.ratio for source in self._sources)
        for source, groups, ratio in zip(self._sources, served, self._ratios(), strict=True):
            owed = min(max(source.ratio * groups_per_unit - groups, -1), 1) if ratio else 0
            source.baseline += groups + owed
            source.ratio = ratio
        self._ratios_changed = False

    def _share_served(self, source: _Source) -> float:
        """Returns the source's groups divided by its mixing ratio.

        Half of the next group is counted too, so that the source with the largest ratio goes first.
        """
        return (self.likely_accepted(source.index) - source.baseline + 0.5) / source.ratio
