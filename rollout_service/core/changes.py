"""The changes that were made to a live run, as the ledger keeps them. A rewind undoes none of them.

All of this is stored. A change is an array tagged by its class's name, so those names and the order of its fields are
fixed. For `Steering`, the names of the fields are.

Added rows are numbered on from the files' rows, in the order in which they came, whatever their set. Their tickets
have a range of their own, so that those of the files' rows keep their meaning.
"""

import bisect
from operator import attrgetter

from msgspec import Struct

from rollout_service.protocol import REMEMBERED_CALLS, AddedRange

_FIRST_ADDED_TICKET = 2**62
_ADDED_TICKETS_IN_AN_EPOCH = 2**31


class Block(Struct, array_like=True, frozen=True, kw_only=True):
    """The position of one call's rows in the run folder's file of added rows."""

    offset: int
    size: int
    checksum: int
    rows: int


class _Change(Struct, tag=True, array_like=True, frozen=True, kw_only=True):
    pass


class Addition(_Change, frozen=True, kw_only=True):
    """A change that adds rows to a set."""

    set_name: str
    first_row: int  # among all rows
    first_number: int  # in its set, from 1, as in a prompt id
    epoch: int  # the first that has them
    block: Block

    @property
    def rows(self) -> range:
        return range(self.first_row, self.first_row + self.block.rows)


class Mix(_Change, frozen=True, kw_only=True):
    """A change of the sets' mixing ratios. It has all of them, by name."""

    weights: dict[str, float]
    configured: dict[str, float]  # the config's at the time, to tell whether it has been edited since


class ResponseLimit(_Change, frozen=True, kw_only=True):
    """A change of one set's `max_new_tokens`."""

    set_name: str
    tokens: int
    configured: int  # as in `Mix`


class FleetChange(_Change, frozen=True, kw_only=True):
    """A change of the engines in use, by their numbers. `actors/roster.py` decides which ones a run starts with."""

    before: list[int]
    after: list[int]


LiveChange = Addition | Mix | ResponseLimit | FleetChange


class Steering(Struct, omit_defaults=True):
    """The part of the ledger that holds the live changes in force."""

    changes: int = 0  # how many there have been
    additions: list[Addition] = []
    added: dict[str, int] = {}  # rows, by set
    mix: Mix | None = None  # None while the config's ratios hold
    limits: dict[str, ResponseLimit] = {}  # of the sets whose limit is not the config's
    engines: list[int] | None = None  # those in use, if that has ever changed
    answers: dict[str, AddedRange | None] = {}  # to the latest calls, by id, so that one that is repeated does nothing

    def apply(self, call: str | None, changes: list[LiveChange]) -> None:
        """Puts changes in force, and remembers the answer under `call`, the id of the call that asked for them."""
        answer = None
        for change in changes:
            self.changes += 1
            match change:
                case Addition():
                    self.additions.append(change)
                    self.added[change.set_name] = self.added.get(change.set_name, 0) + change.block.rows
                    answer = AddedRange(change.set_name, change.first_number, change.block.rows)
                case Mix():
                    self.mix = None if change.weights == change.configured else change
                case ResponseLimit():
                    self.limits[change.set_name] = change
                    if change.tokens == change.configured:
                        del self.limits[change.set_name]
                case FleetChange():
                    self.engines = change.after
        if call:
            self.answers[call] = answer
            if len(self.answers) > REMEMBERED_CALLS:
                del self.answers[next(iter(self.answers))]


def addition_of(row: int, additions: list[Addition]) -> Addition | None:
    """Returns the addition that brought this row, or None for a row of the prompt files."""
    if not additions or row < additions[0].first_row:
        return None
    return additions[bisect.bisect(additions, row, key=attrgetter("first_row")) - 1]


def ticket_of(epoch: int, row: int, file_rows: int) -> int:
    """Returns the ticket of a row's visit in an epoch. `file_rows` counts the rows of the prompt files."""
    if row < file_rows:
        return epoch * file_rows + row
    return _FIRST_ADDED_TICKET + epoch * _ADDED_TICKETS_IN_AN_EPOCH + row


def visit_of(ticket: int, file_rows: int) -> tuple[int, int]:
    """Returns the epoch and the row of a ticket. It is the inverse of `ticket_of`."""
    if ticket < _FIRST_ADDED_TICKET:
        return divmod(ticket, file_rows)
    return divmod(ticket - _FIRST_ADDED_TICKET, _ADDED_TICKETS_IN_AN_EPOCH)
