"""The sizes of a Parquet column's pages. pyarrow unpacks a page whole, and has no way to ask for its size."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import pyarrow.parquet

# Types in Thrift's compact protocol, in which a page's header is written.
_BOOLEANS = (1, 2)
_INTEGERS = (4, 5, 6)
_BYTES = 8
_STRUCT = 12
_UNPACKED_SIZE = 2  # fields of the header
_PACKED_SIZE = 3


def page_sizes(path: Path, column: pyarrow.parquet.ColumnChunkMetaData) -> Iterator[tuple[int, int]]:
    """Yields each page's bytes, packed and unpacked. It stops at a header that it cannot read, for pyarrow to judge."""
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
    """Reads past a struct. Gives its own integers, by the number of their field."""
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
