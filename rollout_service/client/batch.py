"""A batch, and its tensors. docs/trainers.md lists them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from rollout_service.errors import InvalidRequest
from rollout_service.records import NO_VERSION, Array, BatchStats, Group, Sample, Tensors, TokenSequence, shared_names

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, eq=False)
class Batch:
    """One step's groups. `stats` and `loss_tokens` are those of the whole batch, also on a rank that has a part."""

    step: int
    groups: list[Group]
    stats: BatchStats
    loss_tokens: int

    @property
    def samples(self) -> list[Sample]:
        """Those of all its groups, in order."""
        return [sample for group in self.groups for sample in group.samples]

    def to_torch(
        self, *, packed: bool = False, pad_id: int = 0, device: "str | torch.device" = "cpu"
    ) -> "dict[str, torch.Tensor]":
        """A row for each sequence: prompt, then response, with every per-token value at its own token's position."""
        samples = self.samples
        indexed = [(index, sequence) for index, sample in enumerate(samples) for sequence in sample.sequences]
        columns = shared_names([sequence.per_token for _, sequence in indexed])
        rows = [_row(sequence, samples[index].advantage, columns) for index, sequence in indexed]
        arrays = _packed(rows) if packed else _padded(rows, pad_id)
        owners = [samples[index] for index, _ in indexed]
        arrays["sample_index"] = np.array([index for index, _ in indexed], np.int64)
        arrays["rewards"] = np.array([sample.reward for sample in owners], np.float32)
        arrays["group_ids"] = np.array([sample.group_id for sample in owners], np.int64)
        for name in dict.fromkeys(name for sample in owners for name in sample.tensors):
            arrays[name] = _stacked(name, [sample.tensors.get(name) for sample in owners])
        return {name: _as_torch(array).to(device) for name, array in arrays.items()}

    def __repr__(self) -> str:
        return f"Batch(step={self.step}, groups={self.groups})"


def _row(sequence: TokenSequence, advantage: float, columns: list[str]) -> Tensors:
    def after_prompt(values: Array, fill: int = 0) -> Array:
        on_the_prompt = np.full((len(sequence.prompt_ids), *values.shape[1:]), fill, values.dtype)
        return np.concatenate([on_the_prompt, values])

    row: Tensors = {}
    ids = np.concatenate([sequence.prompt_ids, sequence.response_ids]).astype(np.int64)
    if len(ids):  # an engine that makes tensors gives none
        row["input_ids"] = ids
        row["position_ids"] = np.arange(len(ids), dtype=np.int64)
    row["loss_mask"] = after_prompt(sequence.loss_mask)
    row["logprobs"] = after_prompt(sequence.logprobs)
    row["advantages"] = after_prompt(np.full(len(sequence.logprobs), advantage, np.float32))
    row["versions"] = after_prompt(sequence.versions, NO_VERSION)
    return row | {name: after_prompt(sequence.per_token[name]) for name in columns}


def _packed(rows: list[Tensors]) -> Tensors:
    arrays = {name: np.concatenate([row[name] for row in rows])[None] for name in rows[0]}
    lengths = [len(row["logprobs"]) for row in rows]
    return arrays | {"cu_seqlens": np.cumsum([0, *lengths], dtype=np.int32)}


def _padded(rows: list[Tensors], pad_id: int) -> Tensors:
    lengths = np.array([len(row["logprobs"]) for row in rows])
    present = np.arange(lengths.max()) < lengths[:, None]
    fills = {"input_ids": pad_id, "versions": NO_VERSION}
    arrays = {"attention_mask": present.astype(np.int64)}
    for name, first in rows[0].items():
        arrays[name] = np.full((*present.shape, *first.shape[1:]), fills.get(name, 0), first.dtype)
        arrays[name][present] = np.concatenate([row[name] for row in rows])
    return arrays


def _stacked(name: str, arrays: list[Array | None]) -> Array:
    """Arrays that differ only in their first dimension are padded with zeros, as log-probs are."""
    present = [array for array in arrays if array is not None]
    if len(present) < len(arrays) or len({(array.dtype, array.ndim, array.shape[1:]) for array in present}) > 1:
        raise InvalidRequest(f"The samples' {name!r} differ in dtype or shape. Read them from sample.tensors.")
    stacked = np.zeros((len(present), *max(array.shape for array in present)), present[0].dtype)
    for index, array in enumerate(present):
        stacked[(slice(index, index + 1), *(slice(size) for size in array.shape))] = array
    return stacked


def _as_torch(array: Array) -> "torch.Tensor":
    import torch

    if not array.dtype.type.__module__.startswith("ml_dtypes"):
        return torch.from_numpy(array if array.dtype.isnative else array.byteswap().view(array.dtype.newbyteorder()))
    # torch cannot take bfloat16 or float8 from NumPy, so their bits cross as integers.
    dtype = getattr(torch, array.dtype.name, None)
    if not isinstance(dtype, torch.dtype):
        raise InvalidRequest(f"torch has no dtype {array.dtype.name}. Read that array from sample.tensors.")
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)
