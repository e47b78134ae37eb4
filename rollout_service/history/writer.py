"""Writes the history's files from what the journal and the queue report. A repeated report changes nothing."""

import itertools
import shutil
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import assert_never

from rollout_service.config.schema import HistoryConfig
from rollout_service.core.messages import Weights
from rollout_service.disk import replacing, sync_path
from rollout_service.history.folder import FORMAT, HistoryFolder, SampleName, sample_files
from rollout_service.history.sample_file import ROW_GROUP_BYTES, SampleFile, row_groups
from rollout_service.history.sample_table import SettledGroup
from rollout_service.history.tables import Tables
from rollout_service.history.thinning import Thinning
from rollout_service.journal.follower import Change, EndedEvaluation, FullBatch, MadeChange, Position, Replayed

HELD_SECONDS = 2  # for which a dropped group stays in memory


@dataclass(frozen=True)
class HeldOutGroup:
    """A group of an evaluation. The `first` of a round discards what an abandoned round has left."""

    group: SettledGroup
    weights: Weights
    first: bool
    last: bool


Happening = Change | SettledGroup | HeldOutGroup  # a `SettledGroup` is one that was dropped


class _DroppedGroups:
    """The rejected and failed groups that no full batch has reported yet.

    After a moment they are spilled to files of the batch that is filling. So they take no memory, and can be read even
    if that batch never fills.
    """

    def __init__(self, folder: Path, thinning: Thinning) -> None:
        self._folder = folder
        self._thinning = thinning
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
        if self._held:
            file = self._new_part(step, lineage)
            for group in self._held:
                file.add(group)
            self._thinning.close_file(file)
        self._held = []

    def add_to(self, file: SampleFile, group_ids: Collection[int]) -> None:
        """Adds these groups to a full batch's file. Each comes once, even if a crash left it in two files."""
        for group in self._held:
            if group.stored.group_id in group_ids:
                file.add(group)
        self._held = [group for group in self._held if group.stored.group_id not in group_ids]
        wanted = set(group_ids)
        for path in self._parts:
            for found in row_groups(path, group_ids=wanted):
                wanted -= set(found["group_id"].to_pylist())
                file.copy(found)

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
                file = self._new_part(step, lineage)
                file.copy(table)
                self._thinning.close_file(file)
            path.unlink(missing_ok=True)

    def clear(self) -> None:
        self._held = []
        for path in self._parts:
            path.unlink(missing_ok=True)
        self._parts = []

    def _new_part(self, step: int, lineage: int) -> SampleFile:
        self._parts.append(SampleName(step, lineage, f"{next(self._numbers):06}").under(self._folder))
        return self._thinning.new_file(self._parts[-1])


class HistoryWriter:
    """A history's only writer. A step's samples are durable at once, and all else only after `flush`."""

    def __init__(self, folder: HistoryFolder, config: HistoryConfig) -> None:
        self._folder = folder
        self._config = config
        self._rounds: dict[str, SampleFile] = {}  # of the evaluations that are still running, by name
        self._lineage: int | None = None
        self._filling = 0
        self._replaying = True
        self._unreported: frozenset[int] | None = None  # from the replay's end until the next `Position`
        self._is_open = False  # a history that is yet to be made begins where the replay ends
        if folder.exists():
            self._open()

    def take(self, happening: Happening) -> None:
        if not self._is_open and not isinstance(happening, Replayed):
            return
        match happening:
            case SettledGroup():
                self._dropped.add(happening)
                if self._dropped.should_spill:
                    self._spill()
            case HeldOutGroup():
                self._held_out(happening)
            case FullBatch():
                self._batch(happening)
            case EndedEvaluation():
                self._tables.add_evaluation(happening)
            case MadeChange():
                self._tables.add_change(happening)
            case Position():
                self._move_to(happening)
            case Replayed():
                self._replayed(happening)
            case _:
                assert_never(happening)

    def flush(self, *, everything: bool = False) -> None:
        """Writes the small tables, and thins the history. Recent dropped groups are written only with `everything`."""
        if not self._is_open:
            return
        if everything or self._dropped.should_spill:
            self._spill()
        self._thinning.keep_within_limit(self._tables.flush())

    def _open(self) -> None:
        folder = self._folder
        for path in (folder.groups, *folder.sample_folders):
            path.mkdir(parents=True, exist_ok=True)
            for draft in path.glob(".*.new"):
                draft.unlink()
        with replacing(folder.format) as draft:
            draft.write_text(f"{FORMAT}\n")
        sync_path(folder.path.parent)
        self._tables = Tables(folder)
        self._thinning = Thinning(folder, self._config)
        self._dropped = _DroppedGroups(folder.filling, self._thinning)
        self._is_open = True

    def _replayed(self, replayed: Replayed) -> None:
        folder = self._folder
        if replayed.is_new and self._is_open:
            if folder.steps.exists():  # of a run whose journal has been removed
                folder.path.rename(folder.path.with_name(f"history-until-{time.strftime('%Y%m%d-%H%M%S')}"))
            else:
                shutil.rmtree(folder.path)
        if replayed.is_new or not self._is_open:
            self._open()
        self._lineage = None
        self._unreported = replayed.unreported

    def _move_to(self, position: Position) -> None:
        may_be_rewound = position.lineage != self._lineage
        self._lineage = position.lineage
        self._filling = position.filling
        self._tables.move_to(position)
        if self._unreported is not None:
            self._dropped.move_on(position.filling, position.lineage, self._unreported.__contains__)
            self._unreported = None
            self._replaying = False
        elif may_be_rewound and not self._replaying:
            self._dropped.clear()
        if may_be_rewound:
            self._set_aside_rewound(position)

    def _set_aside_rewound(self, position: Position) -> None:
        """Moves the files of rewound steps to their own folder. Marking their rows would rewrite gigabytes."""
        firsts = {self._folder.samples: position.filling, self._folder.evaluation_samples: position.filling + 1}
        for folder, first in firsts.items():
            for path in sample_files(folder):
                name = SampleName.of(path)
                if name.lineage < position.lineage and name.step >= first:
                    path.replace(name.under(self._folder.rewound(folder)))
            sync_path(folder)

    def _batch(self, batch: FullBatch) -> None:
        if self._tables.has(batch):
            return
        leaving = batch.summaries.keys() | batch.surplus.keys()
        path = SampleName(batch.step, batch.lineage).under(self._folder.samples)
        if not path.exists():  # or a crash came between it and its row
            file = self._thinning.new_file(path, batch.surplus)
            for group in batch.groups:
                file.add(SettledGroup(group, "delivered", group.rejected_for))
            self._dropped.add_to(file, leaving)
            self._thinning.close_file(file)
        self._dropped.move_on(batch.step + 1, batch.lineage, lambda group_id: group_id not in leaving)
        self._tables.add_batch(batch)
        self._filling = batch.step + 1

    def _spill(self) -> None:
        if self._lineage is not None:
            self._dropped.spill(self._filling, self._lineage)

    def _held_out(self, held_out: HeldOutGroup) -> None:
        name = held_out.group.stored.source
        weights = held_out.weights
        if held_out.first:
            if name in self._rounds:
                self._rounds[name].abandon()
            file = SampleName.of_evaluation(name, weights.version, weights.lineage)
            self._rounds[name] = self._thinning.new_file(file.under(self._folder.evaluation_samples))
        self._rounds[name].add(held_out.group)
        if held_out.last:
            self._end_round(self._rounds.pop(name))

    def _end_round(self, ended: SampleFile) -> None:
        self._thinning.close_file(ended)
        new = ended.name
        folder = self._folder.evaluation_samples
        for path in sample_files(folder, new.step):  # of the version that the run was rewound to
            if (old := SampleName.of(path)).part == new.part and old.lineage < new.lineage:
                path.replace(old.under(self._folder.rewound(folder)))
