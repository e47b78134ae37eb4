"""Rejected and failed groups that wait for the batch that reports them.

After a moment they are written as part of the batch that is filling. So they take no memory, and can be read even
if that batch never fills.
"""

import itertools
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import pyarrow as pa

from rollout_service.history.columns import with_column
from rollout_service.history.folder import SampleName, sample_files
from rollout_service.history.sample_file import ROW_GROUP_BYTES, SampleFile, in_row_groups, row_groups
from rollout_service.history.sample_table import SettledGroup, history_table
from rollout_service.history.thinning import first_level

HELD_SECONDS = 2


class DroppedGroups:
    """The dropped groups that no full batch has reported yet, in memory or spilled to files.

    `close` is called to close each file, and `tokens` says whether the token arrays are kept.
    """

    def __init__(self, folder: Path, tokens: bool, close: Callable[[SampleFile], None]) -> None:
        self._folder = folder
        self._tokens = tokens
        self._close = close
        self._held: list[SettledGroup] = []
        self._held_since = 0.0
        self._parts = sample_files(folder)
        numbers = [int(SampleName.of(path).part) for path in self._parts]
        self._numbers = itertools.count(max(numbers, default=-1) + 1)

    def add(self, group: SettledGroup) -> None:
        if not self._held:
            self._held_since = time.monotonic()
        self._held.append(group)

    @property
    def should_spill(self) -> bool:
        """Whether the groups in memory are old or large enough to be written."""
        is_old = bool(self._held) and time.monotonic() - self._held_since > HELD_SECONDS
        return is_old or sum(group.stored.size for group in self._held) > ROW_GROUP_BYTES

    def spill(self, step: int, lineage: int) -> None:
        for groups in in_row_groups(self._held):
            self._write_part(history_table(groups, step=step, lineage=lineage, tokens=self._tokens), step, lineage)
        self._held = []

    def take_held(self, group_ids: Collection[int]) -> list[SettledGroup]:
        """Removes and returns those of these groups that are still in memory."""
        taken = [group for group in self._held if group.stored.group_id in group_ids]
        self._held = [group for group in self._held if group.stored.group_id not in group_ids]
        return taken

    def spilled(self, group_ids: Collection[int]) -> Iterator[pa.Table]:
        """Yields these groups' rows from the files. A group comes once, even if a crash left it in two files."""
        wanted = set(group_ids)
        for path in self._parts:
            for found in row_groups(path, group_ids=wanted):
                wanted -= set(found["group_id"].to_pylist())
                yield found

    def move_on(self, step: int, lineage: int, keep: Callable[[int], bool]) -> None:
        """Moves the spilled groups that `keep` accepts to the step that is now filling, and deletes the others."""
        old = self._parts
        self._parts = []
        seen: set[int] = set()
        for path in old:
            present = {group_id for table in row_groups(path, ["group_id"]) for group_id in table[0].to_pylist()}
            kept = set(filter(keep, present)) - seen
            seen |= kept
            for table in row_groups(path, group_ids=kept):
                self._write_part(with_column(table, "step", step), step, lineage)
            path.unlink(missing_ok=True)

    def clear(self) -> None:
        self._held = []
        for path in self._parts:
            path.unlink(missing_ok=True)
        self._parts = []

    def _write_part(self, table: pa.Table, step: int, lineage: int) -> None:
        if len(table):
            file = SampleFile(
                SampleName(step, lineage, f"{next(self._numbers):06}").under(self._folder), first_level(self._tokens)
            )
            file.write(table)
            self._close(file)
            self._parts.append(file.path)
