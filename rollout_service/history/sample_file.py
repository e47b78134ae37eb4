"""Writes and reads a Parquet file of samples, a row group at a time, so that no step is ever in memory twice."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rollout_service.disk import draft_of, publish
from rollout_service.history import sample_table
from rollout_service.history.folder import SampleName
from rollout_service.history.sample_table import SAMPLE_SCHEMA, SettledGroup, with_all_columns, with_column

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

    `thinned` is stored in the file, and says how far it has been thinned already. Above 0, it gets no token arrays.
    The rows of the groups in `surplus` are marked as such.
    """

    def __init__(self, path: Path, thinned: int, surplus: Collection[int] = ()) -> None:
        self.path = path
        self.name = SampleName.of(path)
        self._tokens = not thinned
        self._surplus = pa.array(surplus, pa.int64())
        self._held: list[SettledGroup] = []  # for the next row group
        self._held_bytes = 0
        self._writer = pq.ParquetWriter(
            draft_of(path),
            SAMPLE_SCHEMA.with_metadata({_THINNED: str(int(thinned))}),
            compression=_COMPRESSION,
            use_dictionary=_REPEATED,
            write_statistics=["step", "group_id", "reward"],
            write_batch_size=2**16,
        )

    def add(self, group: SettledGroup) -> None:
        self._held.append(group)
        self._held_bytes += group.stored.size
        if self._held_bytes >= ROW_GROUP_BYTES:
            self._write_held()

    def copy(self, table: pa.Table) -> None:
        """Adds rows of another file, as rows of this file's step. Columns that they lack become null."""
        self._write_held()
        self._write(with_column(table, "step", self.name.step))

    def close(self) -> int:
        """Finishes and publishes the file, and returns its size in bytes."""
        self._write_held()
        self._writer.close()
        publish(draft_of(self.path), self.path)
        return self.path.stat().st_size

    def abandon(self) -> None:
        self._writer.close()
        draft_of(self.path).unlink(missing_ok=True)

    def _write_held(self) -> None:
        if self._held:
            step, lineage, _ = self.name
            self._write(sample_table.history_table(self._held, step=step, lineage=lineage, tokens=self._tokens))
        self._held = []
        self._held_bytes = 0

    def _write(self, table: pa.Table) -> None:
        if len(self._surplus):
            table = with_column(table, "surplus", pc.is_in(table["group_id"], self._surplus))
        self._writer.write_table(with_all_columns(table, SAMPLE_SCHEMA))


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
