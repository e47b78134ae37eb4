"""Writes the history in a thread of its own, so that no batch waits for it."""

import functools
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path

from rollout_service.config.schema import HistoryConfig
from rollout_service.errors import RolloutError, StorageError, describe
from rollout_service.history.folder import HistoryFolder
from rollout_service.history.sample_table import SettledGroup
from rollout_service.history.writer import Happening, HeldOutGroup, HistoryWriter

ROUND_SECONDS = 0.5  # quick steps share one write of the small tables
BACKLOG_BYTES = 256 * 2**20  # of groups that only the history still needs


class Recorder:
    """Queues the journal's changes for the thread that writes the history. Every wait raises that thread's error."""

    def __init__(self, run_dir: Path, config: HistoryConfig) -> None:
        self._folder = HistoryFolder(run_dir)
        self._config = config
        self._backlog: deque[Happening] = deque()
        self._backlog_bytes = 0
        self._changed = threading.Condition()
        self._told = 0
        self._durable = 0  # how many of those
        self._hurried = False
        self._closing = False
        self._error: RolloutError | None = None
        self._thread = threading.Thread(target=self._run, name="history", daemon=True)

    def open(self) -> None:
        with self._folder.errors():
            self._writer = HistoryWriter(self._folder, self._config)
        self._thread.start()

    def tell(self, change: Happening) -> None:
        with self._changed:
            self._backlog.append(change)
            self._backlog_bytes += _own_bytes(change)
            self._told += 1

    def barrier(self) -> Callable[[], None]:
        told = self._told
        return functools.partial(self._wait, lambda: self._durable >= told)

    def wait_for_room(self) -> None:
        """Blocks while the backlog is too large, so that a slow disk slows the run and does not fill memory."""
        self._wait(lambda: self._backlog_bytes <= BACKLOG_BYTES)

    def close(self) -> None:
        """Writes the whole backlog, and stops the thread."""
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        self._thread.join()
        if self._error:
            raise self._error

    def _wait(self, done: Callable[[], bool]) -> None:
        with self._changed:
            while not self._error and not done():
                if not self._hurried:
                    self._hurried = True
                    self._changed.notify_all()
                self._changed.wait()
            if self._error:
                raise self._error

    def _run(self) -> None:
        try:
            with self._folder.errors():
                while not self._round():
                    pass
        except Exception as error:
            if not isinstance(error, StorageError):
                error = StorageError(
                    f"The history could not be written ({describe(error)}). Run again with history=false."
                )
            with self._changed:
                self._error = error
                self._changed.notify_all()

    def _round(self) -> bool:
        """Writes the present backlog, and returns whether the recorder is closing."""
        with self._changed:
            self._changed.wait_for(lambda: self._hurried or self._closing, ROUND_SECONDS)
            is_last = self._closing
            count = len(self._backlog)
        for _ in range(count):
            happening = self._backlog.popleft()
            self._writer.take(happening)
            with self._changed:
                self._backlog_bytes -= _own_bytes(happening)
        self._writer.flush(everything=is_last)
        with self._changed:
            self._durable += count
            self._hurried = False
            self._changed.notify_all()
        return is_last


def _own_bytes(happening: Happening) -> int:
    """Returns the memory that only the backlog holds for this change.

    A batch's groups do not count: the queue has them too, and the journal's rewrite waits until they are written.
    """
    if isinstance(happening, HeldOutGroup):
        return happening.group.stored.size
    return happening.stored.size if isinstance(happening, SettledGroup) else 0
