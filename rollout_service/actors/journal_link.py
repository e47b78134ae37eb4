"""The assembler's side of the journal: entries go to the queue in order, several to a write."""

import asyncio
import contextlib

from rollout_service import wire
from rollout_service.actors.calls import Actor, result_of
from rollout_service.actors.queue import Changes
from rollout_service.core.commands import RecordEvaluation, RecordHeldOut
from rollout_service.core.ledger import AnyEntry, Issued, Sealed, Steered
from rollout_service.errors import RolloutError
from rollout_service.records import Ids

GATHER_SECONDS = 0.5  # when nobody waits for the write


class JournalLink:
    """Gathers the core's ledger entries and groups, and has the queue commit them."""

    def __init__(self, queue: Actor) -> None:
        self._queue = queue
        self.changes = Changes()  # groups that are put here go with the next entry
        self._earlier: list[Changes] = []  # that wait for the next write too, each as a commit of its own
        self._due = asyncio.Event()
        self._urgent = asyncio.Event()
        self._next_write = asyncio.Event()  # each is set once its write has ended
        self._writing: asyncio.Event | None = None
        self.error: RolloutError | None = None

    def add(self, item: AnyEntry | RecordEvaluation) -> None:
        """Adds an item to the next write. A full batch is written at once, since a trainer may be waiting for it."""
        if isinstance(item, RecordEvaluation):
            self.changes.evaluations.append(item)
        else:
            self.changes.entries.append(item)
        if not isinstance(item, Issued):  # a crash forgets the work with the issue, so it can wait
            self._due.set()
        if isinstance(item, Sealed):
            self._urgent.set()
        if isinstance(item, Steered):  # the queue must know of added rows before it assembles a group of one
            self._earlier.append(self.changes)
            self.changes = Changes()

    def add_held_out(self, group: RecordHeldOut, prompt_ids: Ids) -> None:
        """Adds an evaluation's group and asks for a write, so that the queue need not hold a whole evaluation."""
        self.changes.held_out.append((group, prompt_ids))
        self._due.set()

    async def flush(self) -> None:
        """Returns once all that was added is durable, or `error` is set."""
        if self._due.is_set() and not self.error:
            self._urgent.set()
            await self._next_write.wait()
        elif self._writing:
            await self._writing.wait()

    async def run(self) -> None:
        """Writes until a write fails. Only one is under way at a time, which keeps them in order."""
        while True:
            await self._due.wait()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(GATHER_SECONDS):
                    await self._urgent.wait()
            commits = [wire.encode(changes) for changes in (*self._earlier, self.changes) if changes != Changes()]
            self._earlier = []
            self.changes = Changes()
            self._writing = self._next_write
            self._next_write = asyncio.Event()
            self._due.clear()
            self._urgent.clear()
            try:
                for commit in commits:
                    await result_of(self._queue.commit.remote(commit))
            except Exception as error:
                self.error = error if isinstance(error, RolloutError) else RolloutError(repr(error))
                self._next_write.set()
                raise
            finally:
                self._writing.set()
