"""Reads prompt files as people save them. Every refusal names the file, the line and the cause."""

import zlib
from pathlib import Path

from rollout_service.errors import ConfigError
from rollout_service.prompts import csv_files, json_files
from rollout_service.prompts.fields import Records
from rollout_service.prompts.text_files import read_lines, undecodable_line

_PARQUET_MAGIC = b"PAR1"
_SPREADSHEET_MAGICS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # .xlsx, which is a zip archive, and .xls
_PARQUET_ROWS_AT_ONCE = 1024


def read_records(path: Path, column: str) -> Records:
    """`column` is a field that each row has. It tells the rows from a title or a wrapper around them."""
    try:
        yield from _read_by_format(path, column)
    except UnicodeError:
        raise ConfigError(f"{path}, line {undecodable_line(path)}: not Unicode text. Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"Cannot read the prompts in {path}: {cause}.") from None


def _read_by_format(path: Path, column: str) -> Records:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    with path.open("rb") as file:
        magic = file.read(4)
    if magic == _PARQUET_MAGIC or suffix == ".parquet":
        return _read_parquet(path)
    if magic in _SPREADSHEET_MAGICS:
        raise ConfigError(f"{path}: this is a spreadsheet or a zip archive. Save the prompts as CSV or JSONL.")
    if suffix in (".jsonl", ".ndjson", ".json"):
        return json_files.read_records(path, column)
    if suffix in (".csv", ".tsv"):
        return csv_files.read_records(path, column)
    if suffix == ".txt":
        return _read_plain(path)
    raise ConfigError(f"{path}: cannot tell the format. Name it .jsonl, .json, .parquet, .csv, .tsv or .txt.")


def _read_plain(path: Path) -> Records:
    for number, line in enumerate(read_lines(path), 1):
        if prompt := line.strip():
            yield f"line {number}", prompt


def _read_parquet(path: Path) -> Records:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(_PARQUET_ROWS_AT_ONCE)
        rows = (row for batch in batches for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield f"row {number}", row
    except pyarrow.ArrowException as error:
        raise ConfigError(f"{path}: not a readable Parquet file: {error}") from None
