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
from typing import BinaryIO, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from rollout_service.config.prompts import PromptsConfig
from rollout_service.core import changes
from rollout_service.core.ledger import Ledger
from rollout_service.errors import ConfigError, storage_errors
from rollout_service.prompts import fields, files, hf_datasets, tasks
from rollout_service.prompts.added import AddedRows, BlockIndex
from rollout_service.prompts.fields import MAX_ROW_BYTES, Records, answer_type, filled_prefix, to_row, with_prefix
from rollout_service.prompts.images import image_fields
from rollout_service.prompts.sizes import MAX_ROWS, Allowance
from rollout_service.prompts.text_files import ROW_TOO_LARGE
from rollout_service.prompts.values import BadRow, BlankRow, accepted_answers
from rollout_service.protocol import MAX_ROWS_BYTES, TOO_MANY_ROWS
from rollout_service.wire import AnswerType, Row

MAX_NESTING = 64
# Each blank row keeps its cause in memory. A source is refused for more than these, if under a tenth of it is of use.
MAX_BLANK_ROWS = 250_000
FINGERPRINT_DIGITS = 16
_ROW_NUMBER = re.compile("[0-9]{1,18}")  # `int` alone takes signs and spaces, and raises on very many digits


class _EncodedRow(msgspec.Struct):
    content: bytes = b""  # the JSON of the `Row`, which the fingerprint covers
    stored: bytes = b""  # with its own assistant_prefix too, which may change on a resume
    prompt_hash: int = 0
    has_images: bool = False
    blank: str | None = None  # why the row has no content
    answer_type: AnswerType = AnswerType.UNCHANGED


class _Span(NamedTuple):
    """Consecutive rows of one set: those of its files, or those that one call added."""

    source: PromptsConfig
    rows: range
    first_number: int  # in the first row's `prompt_id`


@dataclass(frozen=True)
class Table:
    """The rows of one or more sets, end to end, and then those that were added to the live run.

    A table is sent to the actors, and each opens its files for itself.
    """

    sources: Sequence[PromptsConfig]
    starts: list[int]  # each source's first row
    file: str
    offsets: NDArray[np.int64]  # where each row starts in the file, and where the last one ends
    duplicates: int  # rows whose prompt an earlier row has too
    blanks: dict[int, str]  # rows that have no content, and why
    fingerprint: str  # of the rows' content, which a resumed run must share
    answer_types: bytearray  # an `AnswerType` for each row
    need_answers: frozenset[str]  # the names of the sources whose rows must have one
    has_images: bool  # whether a row of the files has a field for them that is not empty
    added: AddedRows | None = None  # for a run's training prompts

    def __len__(self) -> int:
        return self._file_rows + len(self.added or ())

    def follow(self, ledger: Ledger) -> None:
        """Loads any added rows that the ledger names and this table lacks. It is cheap if there are none."""
        for addition in ledger.steering.additions[len(self._spans) - len(self.sources) :]:
            assert self.added is not None
            source = next((each for each in self.sources if each.label == addition.set_name), None)
            if source is None:
                raise ConfigError(
                    f"prompts: rows were added to the set {addition.set_name!r}, so it must keep that name."
                )
            index = self.added.load(addition)
            self._spans.append(_Span(source, addition.rows, addition.first_number))
            self.answer_types.extend(index.answer_types)
            self.blanks.update({addition.first_row + position: cause for position, cause in index.blanks.items()})

    def store(self, source: PromptsConfig, records: Records, *, origin: str) -> changes.Block:
        """Checks added records as a set's own are checked, and writes all or none. Raises `ConfigError`."""
        assert self.added is not None
        rows = []
        size = 0
        for row in _encoded(records, source, origin=origin, needs_answer=source.label in self.need_answers):
            rows.append(row)
            size += len(row.stored)
            if size > MAX_ROWS_BYTES:
                raise ConfigError(f"{origin}: {TOO_MANY_ROWS}")
        if not rows:
            raise ConfigError(f"{origin}: there are none.")
        index = BlockIndex(
            sizes=[len(row.stored) for row in rows],
            answer_types=bytes(row.answer_type for row in rows),
            blanks={position: row.blank for position, row in enumerate(rows) if row.blank},
        )
        return self.added.append(index, [row.stored for row in rows])

    def visit_of(self, ticket: int) -> tuple[int, int]:
        """Returns the epoch and the row that a ticket stands for."""
        return changes.visit_of(ticket, self._file_rows)

    def row(self, row: int) -> bytes:
        """Returns a row as the JSON of a `Row`."""
        if self.added and row >= self._file_rows:
            return self.added.row(row - self._file_rows)
        start, end = self.offsets[row : row + 2].tolist()
        return os.pread(self._opened.fileno(), end - start, start)

    def size(self, row: int) -> int:
        """Returns the bytes of a row's JSON."""
        if self.added and row >= self._file_rows:
            return self.added.size(row - self._file_rows)
        return int(self.offsets[row + 1] - self.offsets[row])

    def row_named(self, name: str) -> int | None:
        """Returns the row that has this `prompt_id`, or None if none has."""
        label, _, number = name.rpartition(":")
        if not _ROW_NUMBER.fullmatch(number):
            return None
        for span in self._spans:
            if span.source.label == label and 0 <= int(number) - span.first_number < len(span.rows):
                return span.rows[int(number) - span.first_number]
        return None

    def rows_of(self, label: str) -> list[range]:
        """Returns one set's rows: a range for its files, and one for each addition."""
        return [span.rows for span in self._spans if span.source.label == label]

    def source_of(self, row: int) -> PromptsConfig:
        return self._span_of(row).source

    def name(self, row: int) -> str:
        """Returns the row's `prompt_id`: its set's name and its number there, counted from 1, as in `train:17`."""
        span = self._span_of(row)
        return f"{span.source.label}:{span.first_number + row - span.rows.start}"

    @property
    def _file_rows(self) -> int:
        return len(self.offsets) - 1

    @functools.cached_property
    def _spans(self) -> list[_Span]:
        """A span for each source. `follow` appends one for each addition."""
        ranges = itertools.starmap(range, itertools.pairwise([*self.starts, self._file_rows]))
        return [_Span(source, rows, 1) for source, rows in zip(self.sources, ranges, strict=True)]

    def _span_of(self, row: int) -> _Span:
        return self._spans[bisect.bisect(self._spans, row, key=lambda span: span.rows.start) - 1]

    @functools.cached_property
    def _opened(self) -> BinaryIO:
        return open(self.file, "rb", buffering=0)


def load_table(
    sources: Sequence[PromptsConfig], needs_answer: Callable[[str], bool], scratch: Path, *, shows_images: bool = True
) -> Table:
    """Reads the sets into a table, whose file is made in `scratch`. `needs_answer` takes a set's name."""
    offsets = array.array("q", [0])
    hashes = array.array("q")
    digest = hashlib.sha256()
    starts = []
    blanks = {}
    answer_types = bytearray()
    has_images = False
    with storage_errors(scratch), tempfile.NamedTemporaryFile(dir=scratch, delete=False) as file:
        for source in sources:
            starts.append(len(offsets) - 1)
            records = itertools.islice(_records(source, shows_images=shows_images), source.limit)
            origin = str(source.path or source.dataset or source.label)
            for row in _encoded(records, source, origin=origin, needs_answer=needs_answer(source.label)):
                if row.blank:
                    blanks[len(offsets) - 1] = row.blank
                else:
                    hashes.append(row.prompt_hash)
                has_images |= row.has_images
                answer_types.append(row.answer_type)
                offsets.append(offsets[-1] + file.write(row.stored))
                digest.update(row.content)
            if len(offsets) - 1 == starts[-1]:
                raise ConfigError(f"{source.path or source.dataset}: has no prompts.")
    return Table(
        sources=sources,
        starts=starts,
        file=file.name,
        offsets=np.array(offsets),
        duplicates=len(hashes) - len(np.unique(hashes)),
        blanks=blanks,
        fingerprint=digest.hexdigest()[:FINGERPRINT_DIGITS],
        answer_types=answer_types,
        need_answers=frozenset(source.label for source in sources if needs_answer(source.label)),
        has_images=has_images,
    )


def _encoded(records: Records, source: PromptsConfig, *, origin: str, needs_answer: bool) -> Iterator[_EncodedRow]:
    """Checks and encodes records as rows. Blank rows keep their numbers. `origin` names the records in an error."""
    prefix = source.assistant_prefix or ""
    blanks = 0
    for number, (where, record) in enumerate(records, 1):
        if number > MAX_ROWS:  # a stream or a table with stray quotes, whose rows could not be counted beforehand
            raise ConfigError(f"{origin}: {Allowance.refusal}")
        if blanks > MAX_BLANK_ROWS and blanks > 0.9 * number:
            raise ConfigError(f"{origin}: {blanks:,} of its first {number - 1:,} rows have no prompt, or no answer.")
        try:
            row = to_row(record, source, needs_answer=needs_answer)
            content = encode_row(row)
            stored = with_prefix(content, filled_prefix(prefix, record, source)) if "{" in prefix else content
            if len(stored) > MAX_ROW_BYTES:
                raise BadRow(ROW_TOO_LARGE)
        except BlankRow as blank:
            blanks += 1
            yield _EncodedRow(blank=f"{blank} ({where})")
            continue
        except BadRow as error:
            raise ConfigError(f"{origin}, {where}: {error}.") from None
        if lacks_answer := needs_answer and _is_blank(row.answer):
            blanks += 1
        images = image_fields(row, source)
        yield _EncodedRow(
            content=content,
            stored=stored,
            prompt_hash=_hash_of(row, images),
            has_images=any(images),
            blank=f"its answer is empty ({where})" if lacks_answer else None,
            answer_type=answer_type(record, row, source),
        )


def _is_blank(answer: object) -> bool:
    return answer is None or not any(accepted_answers(answer))


def _hash_of(row: Row, images: list[object]) -> int:
    """Hashes a row's prompt and images, to count duplicates. The same question about another image is none."""
    return hash(row.prompt if isinstance(row.prompt, str) and not images else encode_row(Row(row.prompt, images, {})))


def _records(source: PromptsConfig, *, shows_images: bool) -> Records:
    if source.template is not None and not fields.parse_template(source.template).fields:
        raise ConfigError(f"The template of {source.label} names no field. Write {{prompt}} where the prompt goes.")
    is_bounded = source.limit is not None and source.limit <= MAX_ROWS
    if source.path:
        return files.read_records(source, None if is_bounded else Allowance())
    if source.reasoning_gym and source.limit and not is_bounded:
        raise ConfigError(f"{source.label}: {Allowance.refusal}")
    if source.dataset:
        return hf_datasets.read_records(source, shows_images=shows_images)
    return tasks.generate(source)


def encode_row(row: Row) -> bytes:
    """Returns a row's JSON, as the fingerprint covers it. Raises `BadRow` if it has none."""
    try:
        encoded = msgspec.json.encode(
            row, enc_hook=lambda value: bytes(value) if isinstance(value, bytes) else str(value)
        )
    except UnicodeError:
        raise BadRow("holds half of a Unicode surrogate pair") from None
    except TypeError as error:
        raise BadRow(f"cannot be written as JSON ({error})") from None
    except RecursionError:
        raise BadRow(f"is nested more than {MAX_NESTING} deep") from None
    brackets = encoded.count(b"{") + encoded.count(b"[")  # a bound on the depth, which spares most rows the walk
    if brackets > MAX_NESTING and _is_too_deep(row):
        raise BadRow(f"is nested more than {MAX_NESTING} deep")
    return encoded


def _is_too_deep(row: Row) -> bool:
    level: list[object] = [row.prompt, row.answer, row.metadata]
    for _ in range(MAX_NESTING):
        below: list[object] = []
        for value in level:
            if isinstance(value, dict):
                below += value.values()
            elif isinstance(value, list):
                below += value
        level = below
    return any(isinstance(value, dict | list) for value in level)
