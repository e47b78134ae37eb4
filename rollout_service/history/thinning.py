"""Keeps a history within its size limit by thinning its oldest samples. Steps and groups are never touched."""

from collections.abc import Collection
from enum import IntEnum
from pathlib import Path

from rollout_service.config.schema import HistoryConfig
from rollout_service.history.folder import HistoryFolder, SampleName, sample_files
from rollout_service.history.sample_file import SampleFile, row_groups, thinned_to
from rollout_service.history.sample_table import TOKENLESS_SCHEMA

KEPT_GROUP_IN = 16
TARGET = 0.9  # of the limit, so that the folder need not be measured again at every step


class _Level(IntEnum):
    NO_TOKENS = 1
    FEW_GROUPS = 2
    DELETED = 3


# Each pass goes from the oldest file on, and spares the newest that fill this share of the limit.
_PASSES = (
    (_Level.NO_TOKENS, 0.25),
    (_Level.FEW_GROUPS, 0.5),
    (_Level.DELETED, 0.5),
    (_Level.NO_TOKENS, 0),
    (_Level.FEW_GROUPS, 0),
    (_Level.DELETED, 0),
)


class Thinning:
    """The account of a history's size. New files of samples pass through it, so that it knows when to thin."""

    def __init__(self, folder: HistoryFolder, config: HistoryConfig) -> None:
        self._folder = folder
        self._max_bytes = config.max_bytes
        self._first_level = 0 if config.tokens else _Level.NO_TOKENS
        self._bytes = self._measure()  # never less than the true size
        self._levels: dict[Path, int] = {}  # of the files that have been looked at

    def new_file(self, path: Path, surplus: Collection[int] = ()) -> SampleFile:
        return SampleFile(path, self._first_level, surplus)

    def close_file(self, file: SampleFile) -> None:
        self._bytes += file.close()
        self._levels.pop(file.path, None)

    def keep_within_limit(self, grown: int) -> None:
        """Thins the history if it is too large, now that its small tables have `grown` by so many bytes."""
        self._bytes += grown
        if self._bytes <= self._max_bytes:
            return
        self._bytes = self._measure()
        paths = [path for folder in self._folder.sample_folders for path in sample_files(folder)]
        sizes = {path: path.stat().st_size for path in sorted(paths, key=self._worth)}
        self._levels = {path: level for path, level in self._levels.items() if path in sizes}
        for level, spared in _PASSES:
            for path in _all_but_the_newest(sizes, spared * self._max_bytes):
                if self._bytes <= TARGET * self._max_bytes:
                    return
                size = self._thin(path, level)
                self._bytes -= sizes[path] - size
                sizes[path] = size

    def _worth(self, path: Path) -> tuple[bool, SampleName]:
        """Returns a sort key that puts first the files to thin first: the rewound ones, and then the oldest."""
        return not self._folder.is_rewound(path), SampleName.of(path)

    def _measure(self) -> int:
        return sum(path.stat().st_size for path in self._folder.path.rglob("*.parquet"))

    def _thin(self, path: Path, level: _Level) -> int:
        """Thins a file to this level, and returns its new size."""
        if path not in self._levels:
            self._levels[path] = thinned_to(path)
        if self._levels[path] >= level:
            return path.stat().st_size
        self._levels[path] = level
        if level is _Level.DELETED:
            path.unlink()
            return 0
        kept = _few_groups(path) if level is _Level.FEW_GROUPS else None
        file = SampleFile(path, level)
        for table in row_groups(path, TOKENLESS_SCHEMA.names, kept):
            file.copy(table)
        return file.close()


def _all_but_the_newest(sizes: dict[Path, int], spared_bytes: float) -> list[Path]:
    paths = [path for path, size in sizes.items() if size]
    while paths and spared_bytes > 0:
        spared_bytes -= sizes[paths.pop()]
    return paths


def _few_groups(path: Path) -> list[int]:
    """Returns the ids of the groups that a thinned file keeps: one in `KEPT_GROUP_IN` of each fate."""
    by_fate: dict[str, dict[int, None]] = {}
    for table in row_groups(path, ["fate", "group_id"]):
        for row in table.to_pylist():
            by_fate.setdefault(row["fate"], {})[row["group_id"]] = None
    return [group for groups in by_fate.values() for group in list(groups)[::KEPT_GROUP_IN]]
