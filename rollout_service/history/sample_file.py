"""Writes and reads a Parquet file of samples, a row group at a time, so that no step is ever in memory twice."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rollout_service.disk import draft_of, publish
from rollout_service.history.sample_table import SAMPLE_SCHEMA, SettledGroup, with_all_columns

ROW_GROUP_BYTES = 8 * 2**20  # about; a group of samples is never split
# Token arrays would take as long to compress as all the rest takes to write, and they are the first to be thinned.
_COMPRESSION = dict.fromkeys(SAMPLE_SCHEMA.names, "zstd") | {
    "prompt_ids.list.element": "zstd",
    "versions.list.element": "zstd",
}
_THINNED = b"thinned"
_REPEATED = ["prompt", "answer", "metadata", "prompt_id", "source", "fate", "reason", "cause", "finish_reason"]


class SampleFile:
    """A Parquet file of samples that is being written. It appears under its name only once it is closed.

    `thinned` is stored in the file, and says how far it has been thinned already.
    """

    def __init__(self, path: Path, thinned: int) -> None:
        self.path = path
        self._writer = pq.ParquetWriter(
            draft_of(path),
            SAMPLE_SCHEMA.with_metadata({_THINNED: str(int(thinned))}),
            compression=_COMPRESSION,
            use_dictionary=_REPEATED,
            write_statistics=["step", "group_id", "reward"],
            write_batch_size=2**16,
        )

    def write(self, table: pa.Table) -> None:
        if len(table):
            self._writer.write_table(table)

    def close(self) -> int:
        """Finishes and publishes the file, and returns its size in bytes."""
        self._writer.close()
        publish(draft_of(self.path), self.path)
        return self.path.stat().st_size

    def abandon(self) -> None:
        self._writer.close()
        draft_of(self.path).unlink(missing_ok=True)


def in_row_groups(groups: Iterable[SettledGroup]) -> Iterator[list[SettledGroup]]:
    chunk = []
    size = 0
    for group in groups:
        chunk.append(group)
        size += group.stored.size
        if size >= ROW_GROUP_BYTES:
            yield chunk
            chunk = []
            size = 0
    if chunk:
        yield chunk


def row_groups(
    path: Path, columns: Sequence[str] | None = None, group_ids: Collection[int] | None = None
) -> Iterator[pa.Table]:
    """Yields a file's row groups, with only the rows of `group_ids` if those are given.

    A file that has been thinned away or moved since it was listed yields nothing.
    """
    try:
        file = pq.ParquetFile(path, pre_buffer=False)
    except FileNotFoundError:
        return
    names = SAMPLE_SCHEMA.names if columns is None else list(columns)
    schema = pa.schema(map(SAMPLE_SCHEMA.field, names))

    def read(index: int) -> pa.Table:
        return with_all_columns(file.read_row_group(index, names, use_threads=False), schema)

    with file:
        for index in range(file.num_row_groups):
            if group_ids is None:
                yield read(index)
                continue
            present = file.read_row_group(index, ["group_id"], use_threads=False)["group_id"]
            wanted = pc.is_in(present, pa.array(group_ids, pa.int64()))
            if pc.any(wanted).as_py():
                yield read(index).filter(wanted)


def thinned_to(path: Path) -> int:
    return int(pq.read_metadata(path).metadata[_THINNED])
