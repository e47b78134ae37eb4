"""Samples as Arrow tables: the export's columns, and those that the history adds."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import msgspec
import numpy as np
import pyarrow as pa
from msgspec import Raw, Struct

from rollout_service import wire
from rollout_service.records import NO_VERSION, RENORMALIZED, Array, Group, Sample, Tensors, TokenSequence
from rollout_service.wire import Row, StoredGroup

LARGE_FIELD_BYTES = 2**16  # an answer or metadata above this, such as a task's test cases, is not in the history
SampleFate = Literal["delivered", "rejected", "failed", "evaluated"]

_SEQUENCE_COLUMNS = {
    "prompt_ids": pa.list_(pa.int32()),
    "response_ids": pa.list_(pa.int32()),
    "logprobs": pa.list_(pa.float32()),
    "renormalized_logprobs": pa.list_(pa.float32()),
    "versions": pa.list_(pa.int32()),
    "loss_mask": pa.list_(pa.bool_()),
}
_TENSORS = pa.large_list(
    pa.struct({"name": pa.string(), "dtype": pa.string(), "shape": pa.list_(pa.int64()), "data": pa.large_binary()})
)
_EXPORT_COLUMNS = {
    "step": pa.int64(),
    "accepted": pa.bool_(),
    "prompt": pa.string(),
    "answer": pa.string(),
    "metadata": pa.string(),
    "scores": pa.string(),
    "group_id": pa.int64(),
    "prompt_id": pa.string(),
    "source": pa.string(),
    "epoch": pa.int64(),
    "rejected_for": pa.string(),
    "text": pa.string(),
    "reward": pa.float64(),
    "advantage": pa.float64(),
    "finish_reason": pa.string(),
    "seed": pa.int64(),
    **_SEQUENCE_COLUMNS,
    "tensors": _TENSORS,
    "per_token": _TENSORS,
    "messages": pa.large_string(),
    "earlier_sequences": pa.large_list(pa.struct(_SEQUENCE_COLUMNS | {"per_token": _TENSORS})),
    "notes": pa.string(),
}
_HISTORY_COLUMNS = {
    "lineage": pa.int64(),
    "fate": pa.string(),
    "reason": pa.string(),
    "cause": pa.string(),
    "surplus": pa.bool_(),
    "sample": pa.int64(),
    "response_tokens": pa.int64(),
    "oldest_version": pa.int64(),
    "newest_version": pa.int64(),
}
EXPORT_SCHEMA = pa.schema(_EXPORT_COLUMNS, metadata={"rollout_service_format": "1"})
_TYPES = _EXPORT_COLUMNS | _HISTORY_COLUMNS
SAMPLE_SCHEMA = pa.schema(_TYPES)
ARRAY_COLUMNS = (*_SEQUENCE_COLUMNS, "tensors", "per_token", "earlier_sequences")

_NUMBERS = ("reward", "advantage")
_NO_VERSIONS = np.array([NO_VERSION], np.int32)
_Cells = dict[str, object]
_Columns = dict[str, pa.Array]
_json = json.JSONEncoder(ensure_ascii=False, default=str, skipkeys=True).encode  # a message may hold bytes, or a date


@dataclass(frozen=True)
class SettledGroup:
    """A group, and what became of it."""

    stored: StoredGroup
    fate: SampleFate
    reason: str | None = None  # a filter's, or the part that failed
    cause: str | None = None  # of a failure, for people to read


class _UnreadRow(Struct):
    prompt: Raw
    answer: Raw
    metadata: Raw


def export_table(groups: Sequence[Group], step: int, *, accepted: bool) -> pa.Table:
    """Its text must stay below 2 GiB."""
    cells = [_group_cells(group) | {"step": step, "accepted": accepted} for group in groups]
    samples = [sample for group in groups for sample in group.samples]
    columns = _group_columns(groups, cells) | _sample_columns(samples, [sample.sequences for sample in samples])
    return pa.Table.from_pydict(columns, EXPORT_SCHEMA)


def history_table(settled: Sequence[SettledGroup], *, step: int, lineage: int) -> pa.Table:
    """As `export_table`. A group that failed before it had any sample gets one row, with nulls for the sample."""
    groups = [wire.open_group(each.stored, _small_row(each.stored.row)) for each in settled]
    cells = []
    for each, group in zip(settled, groups, strict=True):
        fate = {"fate": each.fate, "accepted": each.fate == "delivered", "reason": each.reason, "cause": each.cause}
        cells.append(_group_cells(group) | fate | {"step": step, "lineage": lineage, "surplus": False})
    samples = [sample for group in groups for sample in group.samples]
    sequences = [sample.sequences for sample in samples]
    columns = _group_columns(groups, cells) | _sample_columns(samples, sequences) | _version_columns(sequences)
    columns["sample"] = pa.array([index for group in groups for index in range(len(group.samples))], pa.int64())
    table = pa.Table.from_pydict(columns, SAMPLE_SCHEMA)
    if empty := [each for each, group in zip(cells, groups, strict=True) if not group.samples]:
        table = pa.concat_tables([table, pa.Table.from_pylist(empty, SAMPLE_SCHEMA)])
    return table


def with_column(table: pa.Table, name: str, values: object) -> pa.Table:
    """Replaces a column with an array, or with one value for all rows."""
    field = table.field(name)
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        values = pa.repeat(pa.scalar(values, field.type), len(table))
    return table.set_column(table.schema.get_field_index(name), field, values)


def _group_columns(groups: Sequence[Group], cells: list[_Cells]) -> _Columns:
    """Each group's cells, repeated for its samples."""
    owners = pa.array(np.repeat(np.arange(len(groups)), [len(group.samples) for group in groups]))
    return {name: pa.array([each[name] for each in cells], _TYPES[name]).take(owners) for name in cells[0]}


def _sample_columns(samples: list[Sample], sequences: list[list[TokenSequence]]) -> _Columns:
    values = {
        "scores": [_json(sample.scores) for sample in samples],
        "text": [sample.text for sample in samples],
        "reward": [sample.reward for sample in samples],
        "advantage": [sample.advantage for sample in samples],
        "finish_reason": [sample.finish_reason for sample in samples],
        "seed": [sample.seed for sample in samples],
        "tensors": [_arrays(sample.tensors) if sample.tensors else [] for sample in samples],
        "per_token": [_further_arrays(each[-1]) if each[-1].per_token else [] for each in sequences],
        "messages": [_as_text(sample.messages or None) for sample in samples],
        "earlier_sequences": [[_sequence_cells(earlier) for earlier in each[:-1]] for each in sequences],
        "notes": [_as_text(sample.notes or None) for sample in samples],
    }
    # A sample that was never scored has NaN, which `from_pandas` makes null.
    columns = {name: pa.array(each, _TYPES[name], from_pandas=name in _NUMBERS) for name, each in values.items()}
    for name, kind in _SEQUENCE_COLUMNS.items():
        columns[name] = _lists([getattr(sample, name) for sample in samples], kind)
    return columns


def _version_columns(sequences: list[list[TokenSequence]]) -> _Columns:
    """Each sample's length, and the range of its versions. One more entry for each keeps any from being empty."""
    parts = [part for each in sequences for part in (*(sequence.versions for sequence in each), _NO_VERSIONS)]
    versions = np.concatenate([_NO_VERSIONS, *parts], dtype=np.int32)[1:]
    lengths = np.array([sum(len(sequence.versions) for sequence in each) for each in sequences], np.int64)
    starts = np.cumsum(lengths + 1) - lengths - 1
    newest = np.maximum.reduceat(versions, starts)
    oldest = np.minimum.reduceat(versions.view(np.uint32), starts)  # unsigned, `NO_VERSION` is the largest
    return {
        "response_tokens": pa.array(lengths),
        "oldest_version": pa.array(oldest, pa.int64(), mask=newest == NO_VERSION),
        "newest_version": pa.array(newest, pa.int64(), mask=newest == NO_VERSION),
    }


def _lists(arrays: list[Array | None], kind: pa.ListType) -> pa.Array:
    """Several times faster than letting Arrow convert each array."""
    present = [array for array in arrays if array is not None]
    if not present:
        return pa.nulls(len(arrays), kind)
    offsets = pa.array(np.cumsum([0, *(0 if array is None else len(array) for array in arrays)]), pa.int32())
    missing = pa.array([array is None for array in arrays])
    return pa.ListArray.from_arrays(offsets, pa.array(np.concatenate(present), kind.value_type), kind, mask=missing)


def _small_row(row: bytes) -> Row:
    unread = msgspec.json.decode(row, type=_UnreadRow)
    answer, metadata = (
        msgspec.json.decode(field) if len(field) <= LARGE_FIELD_BYTES else None
        for field in (unread.answer, unread.metadata)
    )
    return Row(msgspec.json.decode(unread.prompt), answer, metadata)  # type: ignore[arg-type]


def _group_cells(group: Group) -> _Cells:
    cells = {name: getattr(group, name) for name in ("group_id", "prompt_id", "source", "epoch", "rejected_for")}
    return cells | {name: _as_text(getattr(group, name)) for name in ("prompt", "answer", "metadata")}


def _sequence_cells(sequence: TokenSequence) -> _Cells:
    cells = {name: getattr(sequence, name) for name in _SEQUENCE_COLUMNS if name != RENORMALIZED}
    return cells | {RENORMALIZED: sequence.per_token.get(RENORMALIZED), "per_token": _further_arrays(sequence)}


def _further_arrays(sequence: TokenSequence) -> list[_Cells]:
    return _arrays({name: array for name, array in sequence.per_token.items() if name != RENORMALIZED})


def _arrays(arrays: Tensors) -> list[_Cells]:
    return [
        {"name": name, "dtype": wire.dtype_name(array.dtype), "shape": array.shape, "data": array.tobytes()}
        for name, array in arrays.items()
    ]


def _as_text(value: object) -> str | None:
    return value if isinstance(value, str | None) else _json(value)
