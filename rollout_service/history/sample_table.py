"""The table of samples in the history and in an export: its columns, and how stored groups become its rows."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import numpy as np
import pyarrow as pa
from msgspec import Raw

from rollout_service import wire
from rollout_service.records import NO_VERSION, RENORMALIZED, Array, Sample, TokenSequence
from rollout_service.wire import StoredGroup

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
    "turn_spans": pa.list_(pa.list_(pa.int64())),
    "turn_rewards": pa.list_(pa.float64()),
    "turn_advantages": pa.list_(pa.float64()),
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
SAMPLE_SCHEMA = pa.schema(_EXPORT_COLUMNS | _HISTORY_COLUMNS)
# The large columns, which thinning removes first. `versions` is not among them, since it compresses to nothing.
TOKEN_COLUMNS = (
    *(name for name in _SEQUENCE_COLUMNS if name != "versions"),
    "tensors",
    "per_token",
    "earlier_sequences",
)
TOKENLESS_SCHEMA = pa.schema(field for field in SAMPLE_SCHEMA if field.name not in TOKEN_COLUMNS)
LARGE_FIELD_BYTES = 2**16  # an answer or metadata above this, such as a task's test cases, is not in the history
SampleFate = Literal["delivered", "rejected", "failed", "evaluated"]
_DTYPES = {pa.from_numpy_dtype(name): np.dtype(name) for name in ("int32", "float32", "bool")}
_Cells = dict[str, object]
_Columns = dict[str, pa.Array]
_json = json.JSONEncoder(ensure_ascii=False, default=str, skipkeys=True).encode  # a message may hold bytes, or a date


@dataclass(frozen=True)
class SettledGroup:
    """A stored group with its outcome: delivered, rejected, failed or evaluated."""

    stored: StoredGroup
    fate: SampleFate
    reason: str | None = None  # a filter's, or the part that failed
    cause: str | None = None  # of a failure, for people to read


def export_table(group: StoredGroup, step: int, *, accepted: bool) -> pa.Table:
    """Returns an export's rows for one group. A group that failed before it had any sample gets one row."""
    return _table([group], [_group_cells(group) | {"step": step, "accepted": accepted}], EXPORT_SCHEMA)


def history_table(settled: Sequence[SettledGroup], *, step: int, lineage: int, tokens: bool) -> pa.Table:
    """Returns the history's rows for these groups. Without `tokens`, the table lacks the `TOKEN_COLUMNS`."""
    cells = []
    for each in settled:
        row = _group_cells(each.stored, LARGE_FIELD_BYTES)
        fate = {"fate": each.fate, "accepted": each.fate == "delivered", "reason": each.reason, "cause": each.cause}
        cells.append(row | fate | {"step": step, "lineage": lineage, "surplus": False})
    return _table([each.stored for each in settled], cells, SAMPLE_SCHEMA if tokens else TOKENLESS_SCHEMA)


def with_column(table: pa.Table, name: str, values: object) -> pa.Table:
    """Replaces a column with an array, or with one value for all rows."""
    field = table.field(name)
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        values = pa.repeat(pa.scalar(values, field.type), len(table))
    return table.set_column(table.schema.get_field_index(name), field, values)


def with_all_columns(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Adds, as nulls, the schema's columns that a table lacks, as one of an earlier release may."""
    present = set(table.column_names)
    for index, field in enumerate(schema):
        if field.name not in present:
            table = table.add_column(index, field, pa.nulls(len(table), field.type))
    return table


def _table(groups: list[StoredGroup], cells: list[_Cells], schema: pa.Schema) -> pa.Table:
    """Returns a row for each sample, with its group's `cells`. A group with no sample gets one row of those alone."""
    samples = [sample for group in groups for sample in wire.samples_of(group, copy=False)]
    owners = pa.array(np.repeat(np.arange(len(groups)), [len(group.samples) for group in groups]))
    columns = {name: _column(name, [each[name] for each in cells]).take(owners) for name in cells[0]}
    columns["advantage"] = _column("advantage", [value for group in groups for value in group.advantages])
    columns |= _sample_columns(samples)
    if "sample" in schema.names:
        columns["sample"] = _column("sample", [index for group in groups for index in range(len(group.samples))])
        columns |= _version_columns(samples)
    if "logprobs" in schema.names:
        columns |= _token_columns(samples)
    empty = [each for each, group in zip(cells, groups, strict=True) if not group.samples]
    table = pa.Table.from_pydict(columns, schema)
    return pa.concat_tables([table, pa.Table.from_pylist(empty, schema)]) if empty else table


def _group_cells(group: StoredGroup, field_bytes: float = math.inf) -> _Cells:
    """Returns the cells that a group's samples share. An answer or metadata of more than `field_bytes` is null."""
    row = msgspec.json.decode(group.row, type=dict[str, Raw])
    cells = {name: getattr(group, name) for name in ("group_id", "prompt_id", "source", "epoch", "rejected_for")}
    for name in ("prompt", "answer", "metadata"):
        value = msgspec.json.decode(row[name]) if name == "prompt" or len(row[name]) <= field_bytes else None
        cells[name] = value if isinstance(value, str | None) else _json(value)
    return cells


def _sample_columns(samples: list[Sample]) -> _Columns:
    values = {
        "scores": [msgspec.json.format(msgspec.json.encode(sample.scores), indent=0) for sample in samples],
        "text": [sample.text for sample in samples],
        "reward": [sample.reward for sample in samples],
        "finish_reason": [sample.finish_reason for sample in samples],
        "seed": [sample.seed for sample in samples],
        "messages": [_json(sample.messages) if sample.messages else None for sample in samples],
        "notes": [_json(sample.notes) if sample.notes else None for sample in samples],
        "turn_spans": [sample.turn_spans or None for sample in samples],
        "turn_rewards": [sample.turn_rewards or None for sample in samples],
        "turn_advantages": [sample.turn_advantages or None for sample in samples],
    }
    columns = {name: _column(name, each) for name, each in values.items()}
    return columns | {"versions": _lists("versions", [sample.sequences[-1].versions for sample in samples])}


def _token_columns(samples: list[Sample]) -> _Columns:
    """Returns the large columns. They hold a sample's last sequence, and `earlier_sequences` holds any others."""
    lasts = [sample.sequences[-1] for sample in samples]
    values = {
        "tensors": [_named(sample.tensors) for sample in samples],
        "per_token": [_further_arrays(last) for last in lasts],
        "earlier_sequences": [list(map(_sequence_cells, sample.sequences[:-1])) for sample in samples],
    }
    columns = {name: _column(name, each) for name, each in values.items()}
    columns[RENORMALIZED] = _lists(RENORMALIZED, [last.per_token.get(RENORMALIZED) for last in lasts])
    others = [name for name in TOKEN_COLUMNS if name not in columns]
    return columns | {name: _lists(name, [getattr(last, name) for last in lasts]) for name in others}


def _version_columns(samples: list[Sample]) -> _Columns:
    """Returns the columns of each sample's response tokens, and of its oldest and newest version."""
    none = np.array([NO_VERSION], np.int32)  # after each sample, since `reduceat` cannot take an empty range
    parts = []
    lengths = []
    for sample in samples:
        own = [sequence.versions for sequence in sample.sequences]
        parts += [*own, none]
        lengths.append(sum(map(len, own)))
    versions = _joined(parts, np.dtype(np.int32))
    sizes = np.array(lengths, np.int64) + 1
    starts = np.cumsum(sizes) - sizes
    newest = np.maximum.reduceat(versions, starts)
    oldest = np.minimum.reduceat(versions.view(np.uint32), starts)  # unsigned, `NO_VERSION` is the largest
    return {
        "response_tokens": pa.array(lengths, pa.int64()),
        "oldest_version": pa.array(oldest, pa.int64(), mask=newest == NO_VERSION),
        "newest_version": pa.array(newest, pa.int64(), mask=newest == NO_VERSION),
    }


def _column(name: str, values: object) -> pa.Array:
    """Returns the values as an array of the column's type. The NaN of an unscored sample becomes null."""
    kind = SAMPLE_SCHEMA.field(name).type
    return pa.array(values, kind, from_pandas=kind == pa.float64())


def _lists(name: str, arrays: Sequence[Array | None]) -> pa.Array:
    kind = _SEQUENCE_COLUMNS[name]
    present = [array for array in arrays if array is not None]
    offsets = pa.array(np.cumsum([0, *[0 if array is None else len(array) for array in arrays]]), pa.int32())
    missing = pa.array([array is None for array in arrays], pa.bool_()) if len(present) < len(arrays) else None
    values = _joined(present, _DTYPES[kind.value_type])
    return pa.ListArray.from_arrays(offsets, pa.array(values), kind, mask=missing)


def _joined(arrays: list[Array], dtype: np.dtype[Any]) -> Array:
    # `np.concatenate` would give up the GIL for each array, and wait for the queue's thread to hand it back.
    return np.frombuffer(b"".join([array.astype(dtype, copy=False).data for array in arrays]), dtype)


def _sequence_cells(sequence: TokenSequence) -> _Cells:
    cells = {name: getattr(sequence, name) for name in _SEQUENCE_COLUMNS if name != RENORMALIZED}
    return cells | {RENORMALIZED: sequence.per_token.get(RENORMALIZED), "per_token": _further_arrays(sequence)}


def _further_arrays(sequence: TokenSequence) -> list[_Cells]:
    """Returns the cell `per_token`: the sequence's arrays that have no column of their own."""
    arrays = {name: array for name, array in sequence.per_token.items() if name != RENORMALIZED}
    if sequence.routed_experts is not None:
        arrays["routed_experts"] = sequence.routed_experts
    return _named(arrays)


def _named(arrays: dict[str, Array]) -> list[_Cells]:
    return [
        {"name": name, "dtype": wire.dtype_name(array.dtype), "shape": array.shape, "data": array.tobytes()}
        for name, array in arrays.items()
    ]
