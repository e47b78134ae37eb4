"""Which prompt comes next: those of discarded groups first, then each row once in every epoch.

Sources with weights are drawn from separately, each with its own epochs. The next prompt comes from the one that is
furthest behind its share of the accepted groups, so a source that is often rejected is drawn more often.
Without weights, all rows are drawn from as one source.
"""

import bisect
from collections.abc import Callable
from dataclasses import dataclass

from rollout_service.config.schema import Config
from rollout_service.core.batching.visit_order import TurnOrder
from rollout_service.core.changes import addition_of, ticket_of, turn_of
from rollout_service.core.ledger import Issued, Ledger, Skipped
from rollout_service.core.rows import Rows
from rollout_service.core.sets import current_weights


@dataclass(kw_only=True)
class _Source:
    """Rows that go through their epochs together."""

    index: int
    order: TurnOrder
    weight: float
    cursor: int = 0  # turns taken over all epochs. It is ahead of the ledger's by the unusable rows just passed
    baseline: float = 0  # its groups that do not count towards its share, since they came under earlier weights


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
        self._names = [entry.label for entry in config.prompts]
        self._file_rows = len(rows) - sum(ledger.steering.added.values())
        self.weighted = config.prompts[0].weight is not None
        bounds = [*rows.starts, self._file_rows] if self.weighted else [0, self._file_rows]
        seed = config.seed if config.shuffle else None
        self._sources = []
        for index, weight in enumerate(self._weights()):
            order = TurnOrder(range(bounds[index], bounds[index + 1]), source=index, seed=seed)
            self._sources.append(_Source(index=index, order=order, weight=weight))
        self._known_changes = 0
        self._known_additions = 0
        self._reweigh_due = False
        self.set_aside: dict[int, str] = {}  # the cause, by row
        self.unusable_source: int | None = None  # one with no usable row, which stops all the others too

    def row_of(self, ticket: int) -> int:
        _, row = turn_of(ticket, self._file_rows)
        return row

    def source_of(self, row: int) -> int:
        """The index of the row's entry in `prompts`, with or without weights."""
        if addition := addition_of(row, self._ledger.steering.additions):
            return self._names.index(addition.set_name)
        return bisect.bisect(self._rows.starts, row) - 1

    def usable(self, row: int) -> bool:
        """Whether an engine may be given the row."""
        return row not in self.set_aside and self._rows.length(row) is not None

    def restore(self, row: int) -> None:
        """Takes back a row that was set aside: its quick failures may come in before its first slow success."""
        cause = self.set_aside.pop(row, None)
        if cause is not None and self.unusable_source is not None:
            self._look_again()

    def recount(self) -> None:
        """`likely_accepted` begins again from nothing."""
        for source in self._sources:
            source.baseline = 0
        self._reweigh_due = self._ledger.steering.changes > 0

    def current_epoch(self, set_name: str) -> int:
        """That of the latest turn among the rows that are drawn together with this set's."""
        self._follow_changes()
        source = self._source_named(set_name)
        return source.order.epoch_at(max(self._ledger.cursor_of(source.index) - 1, 0))

    def peek(self) -> Issued | None:
        """The entry that would issue the next prompt, or None if there is none. Skips on the way are recorded."""
        ledger = self._ledger
        config = self._config
        self._follow_changes()
        if ledger.reissue:
            return Issued(group_id=ledger.issued, ticket=ledger.reissue[0], cursor=None)
        if config.epochs and config.epochs <= ledger.exhausted_epochs:
            return None
        if self._reweigh_due:  # only now, since what is issued again was drawn under earlier weights
            self._reweigh()
        source = min((each for each in self._sources if each.weight), key=self._share_served)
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
                self._record(Skipped(row=row, cursor=source.cursor + 1, source=source.index))
                unusable = 0
            else:
                ticket = ticket_of(epoch, row, self._file_rows)
                return Issued(group_id=ledger.issued, ticket=ticket, cursor=source.cursor + 1, source=source.index)
            source.cursor += 1
        self.unusable_source = source.index
        return None

    def _source_named(self, set_name: str) -> _Source:
        return self._sources[self._names.index(set_name) if self.weighted else 0]

    def _weights(self) -> list[float]:
        """By source."""
        weights = current_weights(self._config, self._ledger.steering)
        return [weights[name] for name in self._names] if self.weighted else [1]

    def _follow_changes(self) -> None:
        steering = self._ledger.steering
        if steering.changes == self._known_changes:
            return
        for addition in steering.additions[self._known_additions :]:
            self._source_named(addition.set_name).order.extend(addition.rows, addition.epoch)
        self._known_changes = steering.changes
        self._known_additions = len(steering.additions)
        self._reweigh_due = self._reweigh_due or self._weights() != [source.weight for source in self._sources]
        self._look_again()

    def _look_again(self) -> None:
        """At the rows that were passed over as unusable since the last one that was issued."""
        self.unusable_source = None
        for source in self._sources:
            source.cursor = 0  # `peek` takes up the ledger's again

    def _reweigh(self) -> None:
        """Takes up the ledger's weights, and counts the shares from here on.

        A source stays owed up to one group. Otherwise a light one would never be drawn if weights changed often.
        """
        served = [self._likely_accepted(source.index) - source.baseline for source in self._sources]
        for_each_weight = sum(served) / sum(source.weight for source in self._sources)
        for source, groups, weight in zip(self._sources, served, self._weights(), strict=True):
            owed = min(max(source.weight * for_each_weight - groups, -1), 1) if weight else 0
            source.baseline += groups + owed
            source.weight = weight
        self._reweigh_due = False

    def _share_served(self, source: _Source) -> float:
        """Its groups for each unit of weight. Half of the next one counts, so the heaviest source goes first."""
        return (self._likely_accepted(source.index) - source.baseline + 0.5) / source.weight
