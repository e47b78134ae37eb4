"""The rows that were added to a live run: one file in the run folder, with a block for each call.

The ledger says where the blocks lie. One that it does not name was left by a call that failed, and is never read.
"""

import array
import functools
import os
import threading
import zlib
from pathlib import Path
from typing import BinaryIO

from msgspec import Struct

from rollout_service import wire
from rollout_service.core.changes import Addition, Block
from rollout_service.disk import sync_path
from rollout_service.errors import StorageError, storage_errors

_INDEX_SIZE_BYTES = 8
_appending = threading.Lock()  # only the service's own process appends


class BlockIndex(Struct, kw_only=True):
    """The index at the start of a block of added rows. Its own size precedes it, and the rows' JSON follows."""

    sizes: list[int]
    answer_types: bytes  # an `AnswerType` for each row
    blanks: dict[int, str]  # by position in the block: why the row has no content


class AddedRows:
    """The file of added rows. They are counted from 0, in the order in which their blocks are loaded."""

    def __init__(self, run_dir: Path) -> None:
        self.path = run_dir / "rows" / "added"
        self._offsets = array.array("q")
        self._sizes = array.array("q")

    def __len__(self) -> int:
        return len(self._sizes)

    def row(self, position: int) -> bytes:
        with storage_errors(self.path):
            return os.pread(self._opened.fileno(), self._sizes[position], self._offsets[position])

    def size(self, position: int) -> int:
        return self._sizes[position]

    def append(self, index: BlockIndex, rows: list[bytes]) -> Block:
        """Appends a block of rows, and syncs it. The rows are part of the run only once the ledger has the block."""
        encoded = wire.encode(index)
        pieces = [len(encoded).to_bytes(_INDEX_SIZE_BYTES, "little"), encoded, *rows]
        checksum = 0
        with _appending, storage_errors(self.path), self.path.open("ab") as file:
            offset = file.tell()
            for piece in pieces:
                file.write(piece)
                checksum = zlib.crc32(piece, checksum)
            file.flush()
            for path in (self.path, self.path.parent, self.path.parent.parent):
                sync_path(path)
        return Block(offset=offset, size=sum(map(len, pieces)), checksum=checksum, rows=len(rows))

    def load(self, addition: Addition) -> BlockIndex:
        """Makes an addition's rows readable, and returns their index. Raises `StorageError` if the block is damaged."""
        block = addition.block
        with storage_errors(self.path):
            content = memoryview(os.pread(self._opened.fileno(), block.size, block.offset))
        if zlib.crc32(content) != block.checksum:
            raise StorageError(
                f"{self.path} is damaged at the rows from {addition.set_name}:{addition.first_number} on. "
                "Restore the folder from a backup."
            )
        index_end = _INDEX_SIZE_BYTES + int.from_bytes(content[:_INDEX_SIZE_BYTES], "little")
        index = wire.decode(content[_INDEX_SIZE_BYTES:index_end], BlockIndex)
        offset = block.offset + index_end
        for size in index.sizes:
            self._offsets.append(offset)
            offset += size
        self._sizes.extend(index.sizes)
        return index

    @functools.cached_property
    def _opened(self) -> BinaryIO:
        return self.path.open("rb", buffering=0)
