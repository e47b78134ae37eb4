"""Reads prompt files as people save them. Every refusal names the file, the line and the cause."""

import os
import zlib
from collections.abc import Iterator
from pathlib import Path

from rollout_service.config.paths import is_pattern
from rollout_service.config.prompts import PromptsConfig
from rollout_service.errors import ConfigError
from rollout_service.prompts import csv_files, json_files
from rollout_service.prompts.fields import Records, key_column
from rollout_service.prompts.shards import FORMATS, format_of, shards_of
from rollout_service.prompts.text_files import TextFile

_PARQUET_MAGIC = b"PAR1"
_SPREADSHEET_MAGICS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # .xlsx, which is a zip archive, and .xls
_PARQUET_ROWS_AT_ONCE = 1024


def read_records(source: PromptsConfig, *, first_release: bool) -> Records:
    """Those of a file, or of the shards in a folder or a glob pattern. `first_release` is as for `to_row`."""
    path = source.path
    assert path
    if is_pattern(path) or os.path.isdir(path):
        for name, shard in shards_of(path).items():
            for where, record in _read_file(shard, source, first_release):
                yield f"{name}, {where}", record
    else:
        yield from _read_file(path, source, first_release)


def _read_file(path: Path, source: PromptsConfig, first_release: bool) -> Records:
    file = TextFile(path, source.encoding)
    try:
        try:
            yield from _read_by_format(file, key_column(source), first_release)
        except UnicodeError:
            raise file.undecodable() from None
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"Cannot read the prompts in {path}: {cause}.") from None


def _read_by_format(file: TextFile, column: str, first_release: bool) -> Records:
    """`column` is a field that each row has. It tells the rows from a title or a wrapper around them."""
    path = file.path
    suffix = format_of(path)
    with path.open("rb") as opened:
        magic = opened.read(4)
    if magic == _PARQUET_MAGIC or suffix == ".parquet":
        rows = _parquet_rows(path, file.encoding, first_release)
        return ((f"row {number}", row) for number, row in enumerate(rows, 1))
    if magic in _SPREADSHEET_MAGICS:
        raise ConfigError(f"{path}: this is a spreadsheet or a zip archive. Save the prompts as CSV or JSONL.")
    if suffix in (".jsonl", ".ndjson", ".json"):
        return json_files.read_records(file, column)
    if suffix in (".csv", ".tsv"):
        return csv_files.read_records(file, column, strip_quoted=first_release)
    if suffix == ".txt":
        return _read_plain(file)
    raise ConfigError(f"{path}: cannot tell the format. Name it {FORMATS}. Only gzip and zstd are decompressed.")


def _read_plain(file: TextFile) -> Records:
    file.refuse_if_garbled()
    for number, line in enumerate(file.lines(), 1):
        if prompt := line.strip():
            yield f"line {number}", prompt


def _parquet_rows(path: Path, encoding: str | None, first_release: bool) -> Iterator[object]:
    import pyarrow
    import pyarrow.parquet

    from rollout_service.prompts.arrow_values import as_written

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(_PARQUET_ROWS_AT_ONCE) for row in batch.to_pylist())
            yield from rows if first_release else as_written(rows, file.schema_arrow, encoding)
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise ConfigError(f"{path}: not a readable Parquet file: {error}") from None
