"""Reads prompt files as people save them. Every refusal names the file, the line and the cause."""

import csv
import gzip
import io
import itertools
import json
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

import msgspec

from rollout_service.config.text import encoding_of
from rollout_service.errors import ConfigError, shorten
from rollout_service.prompts.fields import normal

MAX_ROW_BYTES = 16 * 2**20
MAX_DOCUMENT_CHARACTERS = 2**30
_HEADER_WITHIN = 30  # lines

Records = Iterator[tuple[str, Any]]  # where in the file, and what stands there


def read_records(path: Path, column: str) -> Records:
    """`column` is one that a table's header must have; it tells the header from a title above it."""
    try:
        yield from _reader_for(path)(path, column)
    except UnicodeError:
        raise ConfigError(f"{path}, line {_undecodable_line(path)}: not Unicode text. Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise ConfigError(f"Cannot read the prompts in {path}: {getattr(error, 'strerror', None) or error}.") from None


def _reader_for(path: Path) -> Callable[[Path, str], Records]:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    with path.open("rb") as file:
        magic = file.read(4)
    if magic == b"PAR1" or suffix == ".parquet":
        return _parquet
    if magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        raise ConfigError(f"{path}: this is a spreadsheet or a zip archive. Save the prompts as CSV or JSONL.")
    readers = {".jsonl": _json, ".ndjson": _json, ".json": _json, ".csv": _table, ".tsv": _table, ".txt": _plain}
    if suffix not in readers:
        raise ConfigError(f"{path}: cannot tell the format. Name it .jsonl, .json, .parquet, .csv, .tsv or .txt.")
    return readers[suffix]


def _open(path: Path, errors: str = "strict") -> TextIO:
    with path.open("rb") as file:
        opener: Any = gzip.open if file.read(2) == b"\x1f\x8b" else open
    with opener(path, "rb") as file:
        encoding = encoding_of(file.read(4))
    return io.TextIOWrapper(opener(path, "rb"), encoding, errors)


def _lines(path: Path) -> Iterator[str]:
    with _open(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_BYTES + 1), ""), 1):
            if len(line) > MAX_ROW_BYTES:
                raise ConfigError(f"{path}, line {number}: a row may have at most {MAX_ROW_BYTES >> 20} MiB.")
            yield line.removeprefix("\ufeff")  # files that were joined have marks in the middle


def _undecodable_line(path: Path) -> int:
    with _open(path, errors="replace") as file:
        return next((number for number, line in enumerate(file, 1) if "\ufffd" in line), 1)


def _plain(path: Path, column: str) -> Records:
    for number, line in enumerate(_lines(path), 1):
        if line.strip():
            yield f"line {number}", line.strip()


def _json(path: Path, column: str) -> Records:
    with _open(path) as file:
        first_line = file.read(MAX_ROW_BYTES).lstrip().partition("\n")[0].strip()
    if first_line.startswith("[") or (first_line.startswith("{") and not first_line.endswith("}")):
        yield from _json_document(path, column)
        return
    for number, line in enumerate(_lines(path), 1):
        if line.strip():
            try:
                record = msgspec.json.decode(line)
            except (msgspec.DecodeError, RecursionError):
                record = _parse_slowly(line.rstrip(), path, number)
            yield from _rows_in(record, column, f"line {number}") if number == 1 else [(f"line {number}", record)]


def _parse_slowly(text: str, path: Path, line: int) -> Any:
    """Python's parser takes the NaN that Python writes, and says where an error is."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path}, line {line}: not valid JSON: {error.msg} (column {error.colno}).") from None
    except (RecursionError, ValueError):
        raise ConfigError(f"{path}, line {line}: nested too deeply, or a number is too long.") from None


def _json_document(path: Path, column: str) -> Records:
    """One value that holds the rows, or several values that each span lines."""
    with _open(path) as file:
        text = file.read(MAX_DOCUMENT_CHARACTERS + 1)
    if len(text) > MAX_DOCUMENT_CHARACTERS:
        raise ConfigError(f"{path}: a JSON document may have at most 1 GiB. Save it as JSONL or Parquet.")
    decoder = json.JSONDecoder()
    values = []
    position = 0
    try:
        while (position := json.decoder.WHITESPACE.match(text, position).end()) < len(text):  # type: ignore[attr-defined]
            value, position = decoder.raw_decode(text, position)
            values.append(value)
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path}, line {error.lineno}: not valid JSON: {error.msg} (column {error.colno}).") from None
    except (RecursionError, ValueError):
        raise ConfigError(f"{path}: nested too deeply, or a number is too long.") from None
    yield from _rows_in(values[0] if len(values) == 1 else values, column, "row 1")


def _rows_in(value: Any, column: str, where: str) -> Records:
    """Exports often wrap their rows, as in {"data": [...]}."""
    if isinstance(value, dict) and normal(column) not in map(normal, value):
        lists = [item for item in value.values() if _is_list_of_rows(item, column)]
        value = lists[0] if len(lists) == 1 else value
    if isinstance(value, list) and not (value and isinstance(value[0], dict) and {"role", "content"} <= set(value[0])):
        yield from ((f"row {number}", row) for number, row in enumerate(value, 1))
    else:
        yield where, value


def _is_list_of_rows(value: Any, column: str) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and normal(column) in map(normal, first)


def _table(path: Path, column: str) -> Records:
    csv.field_size_limit(MAX_ROW_BYTES)
    skipped, delimiter, header = _find_header(path, column)
    lines = itertools.islice(_lines(path), skipped, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    if delimiter == "\t" and not _is_quoted(path, skipped):
        reader = csv.reader(lines, delimiter=delimiter, quoting=csv.QUOTE_NONE)
    needed = max(index for index, name in enumerate(header) if name) + 1
    line = skipped + 1
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(cells[len(header) :]) or (any(cells) and len(cells) < needed):
                raise ConfigError(
                    f"{path}, line {line}: has {len(cells)} cells where the header has {needed}. "
                    f"A cell that holds {delimiter!r} or a line break needs double quotes around it."
                )
            if any(cells) and cells != header:
                yield f"line {line}", {name: cell for name, cell in zip(header, cells, strict=False) if name}
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise ConfigError(f"{path}, line {line}: badly quoted ({error}). Double any quote inside a cell.") from None


def _is_quoted(path: Path, skipped: int) -> bool:
    """Some tools quote TSV cells as CSV does. Others never do, and a cell of theirs may begin with a quote."""
    try:
        rows = csv.reader(itertools.islice(_lines(path), skipped, None), delimiter="\t", strict=True)
        has_joined_rows = any("\n" in cell and "\t" in cell for cells in rows for cell in cells)
    except csv.Error:
        return False
    widths = {line.count("\t") for line in itertools.islice(_lines(path), skipped, None) if line.strip()}
    return not (has_joined_rows and len(widths) == 1)


def _find_header(path: Path, column: str) -> tuple[int, str, list[str]]:
    head = list(itertools.islice(_lines(path), _HEADER_WITHIN))
    delimiters = "\t,;|" if ".tsv" in path.name.lower() else ",;\t|"
    readings = [(number, each, _cells(line, each)) for number, line in enumerate(head, 1) for each in delimiters]
    headers = [each for each in readings if normal(column) in (normal(name.partition(".")[0]) for name in each[2])]
    if headers:  # a title may hold the column's name too, but has fewer cells that read like names
        number, delimiter, header = max(
            headers, key=lambda each: sum(name.isidentifier() + bool(name) for name in each[2])
        )
        if twice := next((name for name in header if name and header.count(name) > 1), None):
            raise ConfigError(f"{path}, line {number}: two columns are called {twice!r}.")
        return number, delimiter, header
    first = next((line.strip() for line in head if line.strip()), None)
    if first is None:
        raise ConfigError(f"{path}: has no prompts.")
    raise ConfigError(
        f"{path}: no header with a column {column!r} in its first {_HEADER_WITHIN} lines, which begin "
        f"{shorten(first, 80)!r}. Add a header, or set prompt_field to the column's name."
    )


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def _parquet(path: Path, column: str) -> Records:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(1024)
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    except pyarrow.ArrowException as error:
        raise ConfigError(f"{path}: not a readable Parquet file: {error}") from None
