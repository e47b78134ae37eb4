"""From stored groups to a table of samples.

Every sample of a run comes through here, so its arrays stay bytes until a whole column is joined.
"""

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
from rollout_service.records import NO_VERSION, RENORMALIZED, Array
from rollout_service.wire import StoredGroup

LARGE_FIELD_BYTES = 2**16  # an answer or metadata above this, such as a task's test cases, is not in the history
SampleFate = Literal["delivered", "rejected", "failed", "evaluated"]
_DTYPES = {pa.from_numpy_dtype(name): np.dtype(name) for name in ("int32", "float32", "bool")}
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


class _Array(Struct, array_like=True, gc=False):
    """As `wire` encodes one."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes

    @classmethod
    def of(cls, array: Array) -> "_Array":
        return cls(wire.dtype_name(array.dtype), array.shape, array.tobytes())

    def values(self) -> Array:
        return np.frombuffer(self.data, wire.dtype_named(self.dtype))


class _Versions(Struct, kw_only=True, gc=False):
    versions: Any  # an `_Array`, as each `Any` below is


class _Sample(_Versions, kw_only=True):
    """An encoded `Sample`, less what `_Tokens` has."""

    text: str
    finish_reason: str
    seed: int
    reward: float
    scores: dict[str, float]
    messages: list[object] = []
    notes: dict[str, str] = {}
    earlier_sequences: list[_Versions] = []
    turn_spans: list[list[int]] = []
    turn_rewards: list[float] = []
    turn_advantages: list[float] = []


class _Sequence(_Versions, kw_only=True):
    prompt_ids: Any
    response_ids: Any
    logprobs: Any
    loss_mask: Any
    renormalized_logprobs: Any = None
    per_token: dict[str, Any] = {}
    routed_experts: Any = None

    @property
    def further(self) -> dict[str, _Array]:
        """The arrays that have no column of their own."""
        return self.per_token | ({"routed_experts": self.routed_experts} if self.routed_experts else {})


class _Tokens(_Sequence, kw_only=True):
    tensors: dict[str, Any] = {}
    earlier_sequences: list[_Sequence] = []


class _UnreadRow(Struct):
    prompt: Raw
    answer: Raw
    metadata: Raw


_decode_array = msgspec.msgpack.Decoder(_Array).decode
_decode_sample = msgspec.msgpack.Decoder(_Sample, ext_hook=lambda _, data: _decode_array(data)).decode
_decode_tokens = msgspec.msgpack.Decoder(_Tokens, ext_hook=lambda _, data: _decode_array(data)).decode


def export_table(group: StoredGroup, step: int, *, accepted: bool) -> pa.Table:
    """A group that failed before it had any sample gets one row, as in the history."""
    cells = _group_cells(group, lambda _: True) | {"step": step, "accepted": accepted}
    if not group.samples:
        return pa.Table.from_pylist([cells], EXPORT_SCHEMA)
    columns = _group_columns([group], [cells]) | _sample_columns(_samples_of([group])) | _token_columns([group])
    return pa.Table.from_pydict(columns, EXPORT_SCHEMA)


def history_table(settled: Sequence[SettledGroup], *, step: int, lineage: int, tokens: bool) -> pa.Table:
    """A group that failed before it had any sample gets one row, with nulls for the sample."""
    groups = [each.stored for each in settled]
    cells = []
    for each in settled:
        row = _group_cells(each.stored, lambda field: len(field) <= LARGE_FIELD_BYTES)
        fate = {"fate": each.fate, "accepted": each.fate == "delivered", "reason": each.reason, "cause": each.cause}
        cells.append(row | fate | {"step": step, "lineage": lineage, "surplus": False})
    samples = _samples_of(groups)
    columns = _group_columns(groups, cells) | _sample_columns(samples) | _version_columns(samples)
    columns |= _token_columns(groups) if tokens else no_tokens(len(samples))
    columns["sample"] = pa.array([index for group in groups for index in range(len(group.samples))], pa.int64())
    table = pa.Table.from_pydict(columns, SAMPLE_SCHEMA)
    if empty := [each for each, group in zip(cells, groups, strict=True) if not group.samples]:
        table = pa.concat_tables([table, pa.Table.from_pylist(empty, SAMPLE_SCHEMA)])
    return table


def _samples_of(groups: list[StoredGroup]) -> list[_Sample]:
    return [_decode_sample(sample) for group in groups for sample in group.samples]


def _group_cells(group: StoredGroup, is_kept: Callable[[Raw], bool]) -> _Cells:
    """`is_kept` is asked of the answer and the metadata."""
    row = msgspec.json.decode(group.row, type=_UnreadRow)
    cells = {name: getattr(group, name) for name in ("group_id", "prompt_id", "source", "epoch", "rejected_for")}
    for name, field in (("prompt", row.prompt), ("answer", row.answer), ("metadata", row.metadata)):
        value = msgspec.json.decode(field) if name == "prompt" or is_kept(field) else None
        cells[name] = value if isinstance(value, str | None) else _json(value)
    return cells


def _group_columns(groups: list[StoredGroup], cells: list[_Cells]) -> _Columns:
    """Each group's cells, repeated for its samples."""
    owners = pa.array(np.repeat(np.arange(len(groups)), [len(group.samples) for group in groups]))
    columns = {name: _column(name, [each[name] for each in cells]).take(owners) for name in cells[0]}
    return columns | {"advantage": _column("advantage", [value for group in groups for value in group.advantages])}


def _sample_columns(samples: list[_Sample]) -> _Columns:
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
    return columns | {"versions": _lists("versions", [sample.versions for sample in samples])}


def _token_columns(groups: list[StoredGroup]) -> _Columns:
    samples = []
    for group in groups:
        prompt_ids = None if group.prompt_ids is None else _Array.of(group.prompt_ids)
        for sample in map(_decode_tokens, group.samples):
            if prompt_ids and not sample.prompt_ids.data:
                sample.prompt_ids = prompt_ids
            samples.append(sample)
    values = {
        "tensors": [_named(sample.tensors) for sample in samples],
        "per_token": [_named(sample.further) for sample in samples],
        "earlier_sequences": [list(map(_sequence_cells, sample.earlier_sequences)) for sample in samples],
    }
    lists = [name for name in TOKEN_COLUMNS if name not in values]
    columns = {name: _column(name, each) for name, each in values.items()}
    return columns | {name: _lists(name, [getattr(sample, name) for sample in samples]) for name in lists}


def _version_columns(samples: list[_Sample]) -> _Columns:
    """Each sample's length, and the range of its versions. One more entry for each keeps any from being empty."""
    none = _Array.of(np.array([NO_VERSION], np.int32))
    parts = []
    lengths = []
    for sample in samples:
        own = [sequence.versions for sequence in (*sample.earlier_sequences, sample)]
        parts += [*own, none]
        lengths.append(sum([each.shape[0] for each in own]))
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
    """A sample that was never scored has NaN, which `from_pandas` makes null."""
    kind = SAMPLE_SCHEMA.field(name).type
    return pa.array(values, kind, from_pandas=kind == pa.float64())


def _lists(name: str, arrays: list[_Array | None]) -> pa.Array:
    kind = SEQUENCE_COLUMNS[name]
    present = [array for array in arrays if array]
    offsets = pa.array(np.cumsum([0, *[array.shape[0] if array else 0 for array in arrays]]), pa.int32())
    missing = pa.array([array is None for array in arrays], pa.bool_()) if len(present) < len(arrays) else None
    values = _joined(present, _DTYPES[kind.value_type])
    return pa.ListArray.from_arrays(offsets, pa.array(values), kind, mask=missing)


def _joined(arrays: list[_Array], dtype: np.dtype[Any]) -> Array:
    name = dtype.str
    pieces = [array.data if array.dtype == name else array.values().astype(dtype).tobytes() for array in arrays]
    return np.frombuffer(b"".join(pieces), dtype)


def _sequence_cells(sequence: _Sequence) -> _Cells:
    further = sequence.further
    arrays = {name: getattr(sequence, name) for name in SEQUENCE_COLUMNS} | {
        RENORMALIZED: further.pop(RENORMALIZED, None)
    }
    cells: _Cells = {name: array.values() if array else None for name, array in arrays.items()}
    return cells | {"per_token": _named(further)}


def _named(arrays: dict[str, _Array]) -> list[_Cells]:
    return [
        {"name": name, "dtype": each.dtype, "shape": each.shape, "data": each.data} for name, each in arrays.items()
    ]
