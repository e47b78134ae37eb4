"""A limit on a reward's concurrent calls that holds across a run's workers, on however many machines.

A slot is a file in the run folder, and is taken by locking it. The system frees the slots of a worker that dies.
"""

import asyncio
import contextlib
import fcntl
import random
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import IO, TypeVar

from rollout_service.errors import describe
from rollout_service.usercode.process import CallFailed
from rollout_service.usercode.shortages import spare_files

T = TypeVar("T")
POLL_SECONDS = 0.02
TRIED_AT_ONCE = 16  # slots in one poll, since a lock on shared storage costs a round trip


class Slots:
    """A semaphore of `count` slots, shared by every instance with the same `folder`, or private without one."""

    def __init__(self, count: int, folder: Path | None) -> None:
        self._folder = folder
        self._not_ours = set(range(count))
        self._here = asyncio.Semaphore(min(count, spare_files() // 8))  # each is an open file
        self._next_in_line = asyncio.Lock()
        self._calls: set[asyncio.Task[object]] = set()

    async def run(self, call: Callable[[], Coroutine[None, None, T]]) -> T:
        """Waits for a slot, for however long, and makes the call in it. Raises `CallFailed`."""
        with contextlib.ExitStack() as held:
            await self._here.acquire()
            held.callback(self._here.release)
            if self._folder:
                await self._take_shared(self._folder, held)
            task = asyncio.create_task(call())
            slot = held.pop_all()
        self._calls.add(task)
        task.add_done_callback(self._forget)
        task.add_done_callback(lambda _: slot.close())
        # A process goes on with a call that nobody waits for, so its slot stays taken.
        return await asyncio.shield(task)

    def _forget(self, task: asyncio.Task[T]) -> None:
        self._calls.discard(task)
        if not task.cancelled():
            task.exception()  # or it would be logged, if its caller has gone

    async def _take_shared(self, folder: Path, held: contextlib.ExitStack) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError:  # this node does not have the run folder, so there is none to share the slots through
            return
        try:
            async with self._next_in_line:
                # A worker waits here while another looks for a slot, so none takes back each one that it frees.
                with (folder / "turn").open("ab") as queue_lock:
                    while not _try_lock(queue_lock):
                        await asyncio.sleep(POLL_SECONDS)
                    while not self._take_any(folder, held):
                        await asyncio.sleep(POLL_SECONDS)
        except OSError as error:
            raise CallFailed(f"no slot could be locked in {folder}: {describe(error)}") from None

    def _take_any(self, folder: Path, held: contextlib.ExitStack) -> bool:
        for number in random.sample([*self._not_ours], min(len(self._not_ours), TRIED_AT_ONCE)):
            with contextlib.ExitStack() as opened:
                if _try_lock(opened.enter_context((folder / str(number)).open("ab"))):
                    held.push(opened.pop_all())
                    self._not_ours.remove(number)
                    held.callback(self._not_ours.add, number)
                    return True
        return False


def _try_lock(file: IO[bytes]) -> bool:
    """Tries to lock a file until it is closed. Returns False if it is locked already."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
