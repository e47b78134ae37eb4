"""All the rows of a prompt set, packed into a scratch file so that a million of them take almost no memory."""

import array
import bisect
import functools
import hashlib
import itertools
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np
from numpy.typing import NDArray

from rollout_service.config.schema import PromptsConfig
from rollout_service.errors import ConfigError, storage_errors
from rollout_service.prompts import files, gym_tasks, hf_datasets, tasks
from rollout_service.prompts.fields import BadRow, BlankRow, key_column, placeholders, to_row
from rollout_service.wire import Row

MAX_NESTING = 64


@dataclass(frozen=True)
class Table:
    sources: Sequence[PromptsConfig]
    starts: list[int]  # each source's first row
    file: str
    offsets: NDArray[np.int64]
    duplicates: int
    blanks: dict[int, str]  # rows that have no content, and why
    fingerprint: str

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def row(self, row: int) -> bytes:
        start, end = self.offsets[row : row + 2].tolist()
        return os.pread(self._opened.fileno(), end - start, start)

    def size(self, row: int) -> int:
        return int(self.offsets[row + 1] - self.offsets[row])

    def row_named(self, name: str) -> int | None:
        label, _, number = name.rpartition(":")
        for source, start, end in zip(self.sources, self.starts, [*self.starts[1:], len(self)], strict=True):
            if source.label == label and re.fullmatch("[0-9]{1,18}", number) and 0 < int(number) <= end - start:
                return start + int(number) - 1
        return None

    def source_of(self, row: int) -> PromptsConfig:
        return self.sources[bisect.bisect(self.starts, row) - 1]

    def name(self, row: int) -> str:
        source = bisect.bisect(self.starts, row) - 1
        return f"{self.sources[source].label}:{row - self.starts[source] + 1}"

    @functools.cached_property
    def _opened(self) -> BinaryIO:
        return open(self.file, "rb", buffering=0)


def load_table(sources: Sequence[PromptsConfig], needs_answer: Callable[[str], bool], scratch: Path) -> Table:
    """`needs_answer` takes a source's name. The table's file is made in `scratch`, which must outlive it."""
    offsets = array.array("q", [0])
    hashes = array.array("q")
    digest = hashlib.sha256()
    starts = []
    blanks = {}
    with storage_errors(scratch), tempfile.NamedTemporaryFile(dir=scratch, delete=False) as file:
        for source in sources:
            starts.append(len(offsets) - 1)
            for encoded, prompt_hash, blank in _rows(source, needs_answer(source.label)):
                if blank:
                    blanks[len(offsets) - 1] = blank
                else:
                    hashes.append(prompt_hash)
                offsets.append(offsets[-1] + file.write(encoded))
                digest.update(encoded)
            if len(offsets) - 1 == starts[-1]:
                raise ConfigError(f"{source.path or source.dataset}: has no prompts.")
    duplicates = len(hashes) - len(np.unique(hashes))
    return Table(sources, starts, file.name, np.array(offsets), duplicates, blanks, digest.hexdigest()[:16])


def _rows(source: PromptsConfig, needs_answer: bool) -> Iterator[tuple[bytes, int, str | None]]:
    if source.template is not None and not placeholders(source.template):
        raise ConfigError(f"The template of {source.label} names no field. Write {{prompt}} where the prompt goes.")
    for where, record in itertools.islice(_records(source), source.limit):
        try:
            row = to_row(record, source, needs_answer)
            encoded = _encode(row)
        except BlankRow as blank:
            yield b"", 0, f"{blank} ({where})"
            continue
        except BadRow as error:
            raise ConfigError(f"{source.path or source.dataset or source.label}, {where}: {error}.") from None
        unanswered = needs_answer and row.answer in (None, "", [])
        prompt_hash = hash(row.prompt if isinstance(row.prompt, str) else msgspec.json.encode(row.prompt))
        yield encoded, prompt_hash, f"its answer is empty ({where})" if unanswered else None


def _records(source: PromptsConfig) -> Iterator[tuple[str, Any]]:
    if source.path:
        return files.read_records(source.path, key_column(source))
    if source.dataset:
        return hf_datasets.read_records(source)
    return gym_tasks.generate(source) if source.reasoning_gym else tasks.generate(source)


def _encode(row: Row) -> bytes:
    try:
        encoded = msgspec.json.encode(row, enc_hook=str)
    except UnicodeError:
        raise BadRow("holds half of a Unicode surrogate pair") from None
    except TypeError as error:
        raise BadRow(f"cannot be written as JSON ({error})") from None
    except RecursionError:
        raise BadRow(f"is nested more than {MAX_NESTING} deep") from None
    if len(encoded) > files.MAX_ROW_BYTES:
        raise BadRow(f"a row may have at most {files.MAX_ROW_BYTES >> 20} MiB")
    if encoded.count(b"{") + encoded.count(b"[") > MAX_NESTING and _too_deep([row.prompt, row.answer, row.metadata]):
        raise BadRow(f"is nested more than {MAX_NESTING} deep")
    return encoded


def _too_deep(level: list[Any]) -> bool:
    for _ in range(MAX_NESTING):
        nests = (
            value.values() if isinstance(value, dict) else value for value in level if isinstance(value, dict | list)
        )
        level = [item for nest in nests for item in nest]
    return any(isinstance(value, dict | list) for value in level)
