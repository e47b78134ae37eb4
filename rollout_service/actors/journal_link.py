"""The assembler's side of the journal: entries go to the queue in order, several to a write."""

import asyncio
import contextlib

from rollout_service import wire
from rollout_service.actors.calls import Actor, result_of
from rollout_service.actors.queue import Assembly
from rollout_service.core.ledger import AnyEntry, Issued, Sealed
from rollout_service.errors import RolloutError

GATHER_SECONDS = 0.5  # when nobody waits for the write


class JournalLink:
    def __init__(self, queue: Actor) -> None:
        self._queue = queue
        self._entries: list[AnyEntry] = []
        self._assemblies: list[Assembly] = []
        self._due = asyncio.Event()
        self._urgent = asyncio.Event()
        self._next_write = asyncio.Event()  # each is set once its write has ended
        self._writing: asyncio.Event | None = None
        self.error: RolloutError | None = None

    def add(self, item: AnyEntry | Assembly) -> None:
        """A full batch is written at once, since a trainer may be waiting for it."""
        if isinstance(item, Assembly):
            self._assemblies.append(item)
            return
        self._entries.append(item)
        if not isinstance(item, Issued):  # a crash forgets the work with the issue, so it can wait
            self._due.set()
        if isinstance(item, Sealed):
            self._urgent.set()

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
            changes = wire.encode((self._entries, self._assemblies))
            self._entries = []
            self._assemblies = []
            self._writing = self._next_write
            self._next_write = asyncio.Event()
            self._due.clear()
            self._urgent.clear()
            try:
                await result_of(self._queue.commit.remote(changes))
            except Exception as error:
                self.error = error if isinstance(error, RolloutError) else RolloutError(repr(error))
                self._next_write.set()
                raise
            finally:
                self._writing.set()
