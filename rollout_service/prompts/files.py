"""Reads prompt files as people save them. Every refusal names the file, the line and the cause."""

import contextlib
import os
import stat
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from rollout_service.config.paths import is_pattern
from rollout_service.config.prompts import PromptsConfig
from rollout_service.errors import ConfigError
from rollout_service.prompts import csv_files, json_files
from rollout_service.prompts.fields import Records, key_column
from rollout_service.prompts.shards import FORMATS, format_of, shards_of
from rollout_service.prompts.sizes import Allowance, Layout, measure_text
from rollout_service.prompts.text_files import TextFile

_PARQUET_MAGIC = b"PAR1"
_SPREADSHEET_MAGICS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # .xlsx, which is a zip archive, and .xls

_Kind = Literal["parquet", "json", "csv", "plain"]


def files_of(source: PromptsConfig) -> dict[str, TextFile]:
    """Returns a set's shards by name, or its one file under an empty name. A set with no `path` has none."""
    if not (path := source.path):
        return {}
    shards = shards_of(path) if is_pattern(path) or os.path.isdir(path) else {"": path}
    return {name: TextFile(shard, source.encoding) for name, shard in shards.items()}


def read_records(source: PromptsConfig, allowance: Allowance | None) -> Records:
    """Yields the records of all a set's files. An `allowance` is checked against all of them before any is parsed."""
    files = files_of(source)
    if allowance:
        for file in files.values():
            with _reading(file):
                _measure(file, allowance)
    for name, file in files.items():
        with _reading(file):
            records = records_in(file, source)
            yield from ((f"{name}, {where}", record) for where, record in records) if name else records


@contextlib.contextmanager
def _reading(file: TextFile) -> Iterator[None]:
    try:
        try:
            yield
        except UnicodeError:
            raise file.undecodable() from None
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"Cannot read the prompts in {file.path}: {cause}.") from None


def kind_of(path: Path) -> _Kind:
    """Tells a file's format by its first bytes and its suffix. Raises `ConfigError` if it is none that we read."""
    if not stat.S_ISREG(path.stat().st_mode):  # it is read more than once, and again on a resume
        raise ConfigError(f"{path}: this is a pipe or a device. Save the prompts in a file.")
    suffix = format_of(path)
    with path.open("rb") as opened:
        magic = opened.read(4)
    if magic == _PARQUET_MAGIC or suffix == ".parquet":
        return "parquet"
    if magic in _SPREADSHEET_MAGICS:
        raise ConfigError(f"{path}: this is a spreadsheet or a zip archive. Save the prompts as CSV or JSONL.")
    if suffix in (".jsonl", ".ndjson", ".json"):
        return "json"
    if suffix in (".csv", ".tsv"):
        return "csv"
    if suffix == ".txt":
        return "plain"
    raise ConfigError(f"{path}: cannot tell the format. Name it {FORMATS}. Only gzip and zstd are decompressed.")


def _measure(file: TextFile, allowance: Allowance) -> None:
    kind = kind_of(file.path)
    if kind == "parquet":
        from rollout_service.prompts import parquet_files  # here, since pyarrow is slow to import

        parquet_files.measure(file.path, allowance)
        return
    layout: Layout = "table" if kind == "csv" else "lines"
    if kind == "json" and json_files.is_document(file):
        layout = "document"
    measure_text(file, layout, allowance)


def records_in(file: TextFile, source: PromptsConfig) -> Records:
    """Yields the records of one file, whatever its format."""
    column = key_column(source)  # it tells the rows from a title or a wrapper around them
    match kind_of(file.path):
        case "parquet":
            from rollout_service.prompts import parquet_files

            rows = parquet_files.read_rows(file.path, file.encoding)
            return ((f"row {number}", row) for number, row in enumerate(rows, 1))
        case "json":
            return json_files.read_records(file, column)
        case "csv":
            return csv_files.read_records(file, column)
        case "plain":
            return _read_plain(file)


def _read_plain(file: TextFile) -> Records:
    file.refuse_if_garbled()
    for number, line in enumerate(file.lines(), 1):
        if prompt := line.strip():
            yield f"line {number}", prompt
