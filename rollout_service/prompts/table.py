"""All the rows of a prompt set, packed into two arrays so that a million of them are cheap to hold and to pass on."""

import array
import bisect
import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from rollout_service.config.schema import PromptsConfig
from rollout_service.errors import ConfigError
from rollout_service.prompts import files, tasks
from rollout_service.prompts.fields import BadRow, BlankRow, key_column, placeholders, to_row
from rollout_service.wire import Row

MAX_NESTING = 64


@dataclass(frozen=True)
class Table:
    sources: Sequence[PromptsConfig]
    starts: list[int]  # each source's first row
    data: NDArray[np.uint8]
    offsets: NDArray[np.int64]
    duplicates: int
    blanks: dict[int, str]  # rows that have no content, and why

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def row(self, row: int) -> bytes:
        return self.data[self.offsets[row] : self.offsets[row + 1]].tobytes()

    def source_of(self, row: int) -> PromptsConfig:
        return self.sources[bisect.bisect(self.starts, row) - 1]

    def name(self, row: int) -> str:
        source = bisect.bisect(self.starts, row) - 1
        return f"{self.sources[source].label}:{row - self.starts[source] + 1}"

    def fingerprint(self) -> str:
        return hashlib.sha256(self.data.data).hexdigest()[:16]


def load_table(sources: Sequence[PromptsConfig], needs_answer: bool) -> Table:
    data, offsets, hashes, starts = bytearray(), array.array("q", [0]), array.array("q"), []
    blanks = {}
    for source in sources:
        starts.append(len(offsets) - 1)
        if source.template is not None and not placeholders(source.template):
            raise ConfigError(f"The template of {source.label} names no field. Write {{prompt}} where the prompt goes.")
        records = files.read_records(source.path, key_column(source)) if source.path else tasks.generate(source)
        for where, record in itertools.islice(records, source.limit):
            try:
                row = to_row(record, source, needs_answer)
                data += _encode(row)
                if needs_answer and row.answer in (None, "", []):
                    raise BlankRow("its answer is empty")
                hashes.append(hash(row.prompt if isinstance(row.prompt, str) else msgspec.json.encode(row.prompt)))
            except BlankRow as blank:
                blanks[len(offsets) - 1] = f"{blank} ({where})"
            except BadRow as error:
                raise ConfigError(f"{source.path or source.task}, {where}: {error}.") from None
            offsets.append(len(data))
        if len(offsets) - 1 == starts[-1]:
            raise ConfigError(f"{source.path}: has no prompts.")
    duplicates = len(hashes) - len(np.unique(hashes))
    return Table(sources, starts, np.frombuffer(data, np.uint8), np.frombuffer(offsets, np.int64), duplicates, blanks)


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
