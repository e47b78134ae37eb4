"""The paths of a history's files, and the meaning of their names."""

import contextlib
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from rollout_service.errors import InvalidRequest, StorageError, describe, storage_errors

FORMAT = 1
STEPS_IN_A_GROUPS_FILE = 16


class SampleName(NamedTuple):
    """The parts of the name of a file of samples. In an evaluation's file, `step` is the version."""

    step: int
    lineage: int
    part: str = ""  # tells apart evaluations, and the files of a batch that is not full

    @classmethod
    def of(cls, path: Path) -> "SampleName":
        step, lineage, *part = path.stem.split("-")
        return cls(int(step), int(lineage), "".join(part))

    @classmethod
    def of_evaluation(cls, name: str, version: int, lineage: int) -> "SampleName":
        """Names an evaluation's file. The set's name is hashed, since it can be any text."""
        return cls(version, lineage, hashlib.sha256(name.encode()).hexdigest()[:12])

    def under(self, folder: Path) -> Path:
        part = f"-{self.part}" if self.part else ""
        return folder / f"{self.step:06}-{self.lineage}{part}.parquet"


class HistoryFolder:
    """The `history` folder of a run folder."""

    def __init__(self, run_dir: Path) -> None:
        self.path = run_dir / "history"
        self.format = self.path / "format"
        self.status = self.path / "status.json"
        self.logged = self.path / "logged.json"
        self.steps = self.path / "steps.parquet"
        self.evaluations = self.path / "evaluations.parquet"
        self.changes = self.path / "changes.parquet"
        self.groups = self.path / "groups"
        self.samples = self.path / "samples"
        self.filling = self.path / "filling"
        self.evaluation_samples = self.path / "evaluation_samples"

    def rewound(self, folder: Path) -> Path:
        """Returns the folder to which a rewind moves the files of `samples` or `evaluation_samples`."""
        return self.path / "rewound" / folder.name

    def is_rewound(self, file: Path) -> bool:
        return file.parent.parent != self.path

    @property
    def sample_folders(self) -> list[Path]:
        current = [self.samples, self.evaluation_samples]
        return [self.filling, *current, *map(self.rewound, current)]

    def groups_file(self, step: int) -> Path:
        return self.groups / f"{step - step % STEPS_IN_A_GROUPS_FILE:06}.parquet"

    def revision(self) -> str:
        """Returns a string that changes whenever the history has something new to read."""
        paths = (self.steps, self.evaluations, self.changes, self.filling)
        return "-".join(str(path.stat().st_mtime_ns) if path.exists() else "" for path in paths)

    def exists(self) -> bool:
        """Returns whether the run has a history. Raises `StorageError` if a newer release wrote it."""
        with self.errors():
            if not self.format.exists():
                return False
            version = int(self.format.read_text())
        if version > FORMAT:
            raise StorageError(f"{self.path} has format {version}, from a newer release. Upgrade to open it.")
        return True

    @contextlib.contextmanager
    def errors(self) -> Iterator[None]:
        """Raises the errors of a full disk or a damaged file as `StorageError`."""
        try:
            with storage_errors(self.path):
                yield
        except InvalidRequest:  # a `ValueError`, but not the files' fault
            raise
        except (pa.ArrowException, ValueError) as error:
            raise StorageError(
                f"{self.path} is damaged ({describe(error)}). Restore it, or move it away: the run goes on without it."
            ) from None


def sample_files(folder: Path, step: int | None = None) -> list[Path]:
    """Lists a folder's files of samples, of one step or of all, in the order of their steps."""
    prefix = "[0-9]*" if step is None else f"{step:06}"
    return sorted(folder.glob(f"{prefix}-[0-9]*.parquet"), key=SampleName.of)
