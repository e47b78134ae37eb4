"""Builds the table of samples for the history or an export. Every sample of a run comes through here."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import numpy as np
import pyarrow as pa
from msgspec import Raw, Struct

from rollout_service import wire
from rollout_service.history.columns import EXPORT_SCHEMA, SAMPLE_SCHEMA, SEQUENCE_COLUMNS, TOKEN_COLUMNS, no_tokens
from rollout_service.records import NO_VERSION, RENORMALIZED, Array, Sample, TokenSequence
from rollout_service.wire import StoredGroup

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


class _UnreadRow(Struct):
    prompt: Raw
    answer: Raw
    metadata: Raw


def export_table(group: StoredGroup, step: int, *, accepted: bool) -> pa.Table:
    """Returns an export's rows for one group. A group that failed before it had any sample gets one row."""
    cells = _group_cells(group, lambda _: True) | {"step": step, "accepted": accepted}
    if not group.samples:
        return pa.Table.from_pylist([cells], EXPORT_SCHEMA)
    samples = _samples_of([group])
    columns = _group_columns([group], [cells]) | _sample_columns(samples) | _token_columns(samples)
    return pa.Table.from_pydict(columns, EXPORT_SCHEMA)


def history_table(settled: Sequence[SettledGroup], *, step: int, lineage: int, tokens: bool) -> pa.Table:
    """Returns the history's rows for these groups. A group with no sample gets one row, with nulls for the sample."""
    groups = [each.stored for each in settled]
    cells = []
    for each in settled:
        row = _group_cells(each.stored, lambda field: len(field) <= LARGE_FIELD_BYTES)
        fate = {"fate": each.fate, "accepted": each.fate == "delivered", "reason": each.reason, "cause": each.cause}
        cells.append(row | fate | {"step": step, "lineage": lineage, "surplus": False})
    samples = _samples_of(groups)
    columns = _group_columns(groups, cells) | _sample_columns(samples) | _version_columns(samples)
    columns |= _token_columns(samples) if tokens else no_tokens(len(samples))
    columns["sample"] = pa.array([index for group in groups for index in range(len(group.samples))], pa.int64())
    table = pa.Table.from_pydict(columns, SAMPLE_SCHEMA)
    if empty := [each for each, group in zip(cells, groups, strict=True) if not group.samples]:
        table = pa.concat_tables([table, pa.Table.from_pylist(empty, SAMPLE_SCHEMA)])
    return table


def _samples_of(groups: list[StoredGroup]) -> list[Sample]:
    samples = []
    for group in groups:
        for encoded in group.samples:
            sample = wire.decode_sample(encoded, copy=False)
            last = sample.sequences[-1]
            if group.prompt_ids is not None and not len(last.prompt_ids):
                last.prompt_ids = group.prompt_ids
            samples.append(sample)
    return samples


def _group_cells(group: StoredGroup, is_kept: Callable[[Raw], bool]) -> _Cells:
    """Returns the cells that a group's samples share. The answer and the metadata are null unless `is_kept`."""
    row = msgspec.json.decode(group.row, type=_UnreadRow)
    cells = {name: getattr(group, name) for name in ("group_id", "prompt_id", "source", "epoch", "rejected_for")}
    for name, field in (("prompt", row.prompt), ("answer", row.answer), ("metadata", row.metadata)):
        value = msgspec.json.decode(field) if name == "prompt" or is_kept(field) else None
        cells[name] = value if isinstance(value, str | None) else _json(value)
    return cells


def _group_columns(groups: list[StoredGroup], cells: list[_Cells]) -> _Columns:
    """Returns the columns that repeat each group's cells for its samples, and the advantages."""
    owners = pa.array(np.repeat(np.arange(len(groups)), [len(group.samples) for group in groups]))
    columns = {name: _column(name, [each[name] for each in cells]).take(owners) for name in cells[0]}
    return columns | {"advantage": _column("advantage", [value for group in groups for value in group.advantages])}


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
    kind = SEQUENCE_COLUMNS[name]
    present = [array for array in arrays if array is not None]
    offsets = pa.array(np.cumsum([0, *[0 if array is None else len(array) for array in arrays]]), pa.int32())
    missing = pa.array([array is None for array in arrays], pa.bool_()) if len(present) < len(arrays) else None
    values = _joined(present, _DTYPES[kind.value_type])
    return pa.ListArray.from_arrays(offsets, pa.array(values), kind, mask=missing)


def _joined(arrays: list[Array], dtype: np.dtype[Any]) -> Array:
    # `np.concatenate` would give up the GIL for each array, and wait for the queue's thread to hand it back.
    return np.frombuffer(b"".join([array.astype(dtype, copy=False).data for array in arrays]), dtype)


def _sequence_cells(sequence: TokenSequence) -> _Cells:
    cells = {name: getattr(sequence, name) for name in SEQUENCE_COLUMNS if name != RENORMALIZED}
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
