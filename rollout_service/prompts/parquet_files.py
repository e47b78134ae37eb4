"""Prompts in Parquet. The footer and the pages' headers say how large the rows are before they are unpacked."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow
import pyarrow.parquet

from rollout_service.errors import ConfigError
from rollout_service.prompts.arrow_values import as_written
from rollout_service.prompts.fields import MAX_ROW_BYTES
from rollout_service.prompts.sizes import MAX_TEXT_EXPANSION, Allowance, refuse_expansion, refuse_repetition
from rollout_service.prompts.text_files import ROW_TOO_LARGE

ROWS_AT_ONCE = 1024
BYTES_AT_ONCE = 2**26
MAX_EXPANSION = 1000  # higher than for text, since a column that repeats one system prompt takes almost no space
_MAX_MEAN_ROW_BYTES = 4 * MAX_ROW_BYTES  # below this, a row whose images are too large is only skipped
LARGE_PAGE_BYTES = 2**27  # reading a page takes up to five times its size
_MAX_SNAPPY_EXPANSION = 15  # of a large page. Snappy shrinks nothing by more than 21 times
_VALUE_BYTES = 8  # that each value takes in a Python list
# Types in Thrift's compact protocol, in which a page's header is written.
_BOOLEANS = (1, 2)
_INTEGERS = (4, 5, 6)
_BYTES = 8
_STRUCT = 12
_UNPACKED_SIZE = 2  # fields of the header
_PACKED_SIZE = 3


def measure(path: Path, allowance: Allowance) -> None:
    """Raises `ConfigError` if the file has too many rows."""
    with opened(path) as file:
        allowance.spend(path, file.metadata.num_rows)
        refuse_repetition(path, file.metadata.num_rows)


def read_rows(path: Path, encoding: str | None) -> Iterator[object]:
    """Yields each row as a dict, with its values as their author wrote them."""
    with opened(path) as file:
        yield from as_written(stored_rows(file, path), file.schema_arrow, encoding)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[pyarrow.parquet.ParquetFile]:
    """Opens a Parquet file, and raises pyarrow's errors as `ConfigError`."""
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            yield file
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise ConfigError(f"{path}: not a readable Parquet file: {error}") from None


def stored_rows(file: pyarrow.parquet.ParquetFile, path: Path) -> Iterator[dict[str, Any]]:
    """Yields each row with Arrow's own values. Raises `ConfigError` before it unpacks too much."""
    unpacked = 0
    rows = 0
    for index in range(file.metadata.num_row_groups):
        group = file.metadata.row_group(index)
        if not group.num_rows:
            continue
        columns = [group.column(number) for number in range(group.num_columns)]
        size = sum(column.total_uncompressed_size + _VALUE_BYTES * column.num_values for column in columns)
        if size > _MAX_MEAN_ROW_BYTES * group.num_rows:
            raise ConfigError(f"{path}: {ROW_TOO_LARGE}.")
        refuse_expansion(path, unpacked + size, MAX_EXPANSION)
        for column in columns:
            _refuse_giant_page(path, column)
        row_bytes = (size + sum(column.num_values * _dictionary_bytes(column) for column in columns)) / group.num_rows
        at_once = min(max(int(BYTES_AT_ONCE / max(row_bytes, 1)), 1), ROWS_AT_ONCE)
        for batch in file.iter_batches(at_once, row_groups=[index]):
            unpacked += batch.nbytes
            refuse_expansion(path, unpacked, MAX_EXPANSION)
            giant = _first_giant_row(batch)
            yield from batch.slice(0, giant).to_pylist()
            if giant is not None:
                raise ConfigError(f"{path}, row {rows + giant + 1}: {ROW_TOO_LARGE}.")
            rows += len(batch)


def _refuse_giant_page(path: Path, column: pyarrow.parquet.ColumnChunkMetaData) -> None:
    """Refuses a large page that unpacks to far more than its size. Real images and texts do not shrink so far."""
    if column.total_uncompressed_size <= LARGE_PAGE_BYTES:
        return
    times = _MAX_SNAPPY_EXPANSION if column.compression == "SNAPPY" else MAX_TEXT_EXPANSION
    for packed, unpacked in _page_sizes(path, column):
        if unpacked > max(LARGE_PAGE_BYTES, times * packed):
            raise ConfigError(
                f"{path}: a page of the column {column.path_in_schema!r} unpacks to {unpacked >> 20} MiB, over {times} "
                f"times its size, and {ROW_TOO_LARGE}. If no row is that large, save the file with smaller row groups."
            )


def _first_giant_row(batch: pyarrow.RecordBatch) -> int | None:
    """Finds a row that is too large, before Python makes further copies of it."""
    if batch.nbytes <= _MAX_MEAN_ROW_BYTES:
        return None
    # Each slice of a dictionary column counts the whole dictionary.
    columns = [column for column in batch.columns if not pyarrow.types.is_dictionary(column.type)]
    sizes = (sum(column.slice(row, 1).nbytes for column in columns) for row in range(len(batch)))
    return next((row for row, size in enumerate(sizes) if size > _MAX_MEAN_ROW_BYTES), None)


def _dictionary_bytes(column: pyarrow.parquet.ColumnChunkMetaData) -> float:
    """Estimates the size of a column's dictionary, which bounds the text that every row might repeat."""
    if column.physical_type != "BYTE_ARRAY" or not column.has_dictionary_page:
        return 0
    share = (column.data_page_offset - column.dictionary_page_offset) / max(column.total_compressed_size, 1)
    return float(share * column.total_uncompressed_size)


def _page_sizes(path: Path, column: pyarrow.parquet.ColumnChunkMetaData) -> Iterator[tuple[int, int]]:
    """Yields the packed and unpacked bytes of each of a column's pages, for which pyarrow has no call.

    It stops at a header that it cannot read, and leaves the error to pyarrow.
    """
    start = column.dictionary_page_offset or column.data_page_offset
    with path.open("rb") as file:
        file.seek(start)
        while file.tell() < start + column.total_compressed_size:
            try:
                header = _integers_of_struct(file)
                sizes = header[_PACKED_SIZE], header[_UNPACKED_SIZE]
            except (LookupError, ValueError, OSError, RecursionError):
                return
            yield sizes
            file.seek(sizes[0], io.SEEK_CUR)


def _integers_of_struct(file: BinaryIO) -> dict[int, int]:
    """Reads past a Thrift struct, and returns its own integers by the number of their field."""
    integers = {}
    field = 0
    while mark := file.read(1)[0]:
        step, kind = divmod(mark, 16)
        field = field + step if step else _varint(file) >> 1
        if kind in _INTEGERS:
            integers[field] = _varint(file) >> 1  # the lowest bit is the sign
        elif kind == _BYTES:
            file.seek(_varint(file), io.SEEK_CUR)
        elif kind == _STRUCT:
            _integers_of_struct(file)
        elif kind not in _BOOLEANS:
            raise ValueError(f"no page's header has the type {kind}")
    return integers


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 63, 7):
        byte = file.read(1)[0]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("a number is too long")
