"""A batch, and its tensors. docs/trainers.md lists them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from rollout_service.errors import InvalidRequest
from rollout_service.records import BatchStats, Group, Sample

if TYPE_CHECKING:
    import torch

_Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True, eq=False)
class Batch:
    """`stats` and `loss_tokens` are those of the whole batch, also on a rank that has a part of it."""

    step: int
    groups: list[Group]
    stats: BatchStats
    loss_tokens: int

    @property
    def samples(self) -> list[Sample]:
        return [sample for group in self.groups for sample in group.samples]

    def to_torch(
        self, *, packed: bool = False, pad_id: int = 0, device: "str | torch.device" = "cpu"
    ) -> "dict[str, torch.Tensor]":
        """Prompt and response side by side, with every per-token value at the position of its own token."""
        samples = self.samples
        renormalized = all(sample.renormalized_logprobs is not None for sample in samples)
        rows = [_per_token(sample, renormalized) for sample in samples]
        arrays = _packed(rows) if packed else _padded(rows, pad_id)
        arrays["rewards"] = np.array([sample.reward for sample in samples], np.float32)
        arrays["group_ids"] = np.array([sample.group_id for sample in samples], np.int64)
        for name in dict.fromkeys(name for sample in samples for name in sample.tensors):
            arrays[name] = _stacked(name, [sample.tensors.get(name) for sample in samples])
        return {name: _as_torch(array).to(device) for name, array in arrays.items()}

    def __repr__(self) -> str:
        return f"Batch(step={self.step}, groups={self.groups})"


def _per_token(sample: Sample, renormalized: bool) -> _Arrays:
    def after_prompt(values: NDArray[Any], fill: int = 0) -> NDArray[Any]:
        return np.concatenate([np.full(len(sample.prompt_ids), fill, values.dtype), values])

    ids = np.concatenate([sample.prompt_ids, sample.response_ids]).astype(np.int64)
    row: _Arrays = {"input_ids": ids, "position_ids": np.arange(len(ids), dtype=np.int64)} if len(ids) else {}
    row |= {
        "loss_mask": after_prompt(sample.loss_mask),
        "logprobs": after_prompt(sample.logprobs),
        "advantages": after_prompt(np.full(len(sample.logprobs), sample.advantage, np.float32)),
        "versions": after_prompt(sample.versions, -1),
    }
    if renormalized and sample.renormalized_logprobs is not None:
        row["renormalized_logprobs"] = after_prompt(sample.renormalized_logprobs)
    return row


def _packed(rows: list[_Arrays]) -> _Arrays:
    arrays = {name: np.concatenate([row[name] for row in rows])[None] for name in rows[0]}
    return arrays | {"cu_seqlens": np.cumsum([0, *(len(row["logprobs"]) for row in rows)], dtype=np.int32)}


def _padded(rows: list[_Arrays], pad_id: int) -> _Arrays:
    lengths = np.array([len(row["logprobs"]) for row in rows])
    present = np.arange(lengths.max()) < lengths[:, None]
    arrays = {"attention_mask": present.astype(np.int64)}
    for name, first in rows[0].items():
        arrays[name] = np.full(present.shape, {"input_ids": pad_id, "versions": -1}.get(name, 0), first.dtype)
        arrays[name][present] = np.concatenate([row[name] for row in rows])
    return arrays


def _stacked(name: str, arrays: list[NDArray[Any] | None]) -> NDArray[Any]:
    """Arrays that differ only in their first dimension are padded with zeros, as log-probs are."""
    present = [array for array in arrays if array is not None]
    if len(present) < len(arrays) or len({(array.dtype, array.ndim, array.shape[1:]) for array in present}) > 1:
        raise InvalidRequest(f"The samples' {name!r} differ in dtype or shape. Read them from sample.tensors.")
    stacked = np.zeros((len(present), *max(array.shape for array in present)), present[0].dtype)
    for index, array in enumerate(present):
        stacked[(slice(index, index + 1), *(slice(size) for size in array.shape))] = array
    return stacked


def _as_torch(array: NDArray[Any]) -> "torch.Tensor":
    import torch

    if not array.dtype.type.__module__.startswith("ml_dtypes"):
        return torch.from_numpy(array if array.dtype.isnative else array.byteswap().view(array.dtype.newbyteorder()))
    if not isinstance(dtype := getattr(torch, array.dtype.name, None), torch.dtype):
        raise InvalidRequest(f"torch has no dtype {array.dtype.name}. Read that array from sample.tensors.")
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)
