"""Lays out sequences as torch tensors: padded, packed or with shared prefixes. docs/reference/api.md lists them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rollout_service.errors import InvalidRequest
from rollout_service.images.tensors import image_starts, pixel_inputs, token_inputs
from rollout_service.images.vision import Vision
from rollout_service.records import (
    NO_VERSION,
    ROUTING,
    TEMPERATURES,
    TOKEN_INDEX,
    Array,
    Floats,
    Sample,
    Tensors,
    TokenSequence,
)

if TYPE_CHECKING:
    import torch

_FILLS = {"versions": NO_VERSION, TEMPERATURES: 1}  # on the prompt and on padding. All else has 0


class BatchSequence(NamedTuple):
    """One sequence of a batch, with its sample and that sample's index."""

    sample_index: int
    sample: Sample
    sequence: TokenSequence
    sequence_index: int = 0  # among its sample's

    @property
    def tokens(self) -> int:
        return len(self.sequence.prompt_ids) + len(self.sequence.logprobs)

    @property
    def advantages(self) -> Floats:
        """The advantage of each token of the response. If each turn has its own, the tokens between turns have 0."""
        sample = self.sample
        length = len(self.sequence.logprobs)
        if not sample.turn_advantages:
            return np.full(length, sample.advantage, np.float32)
        values = np.zeros(length, np.float32)
        spans = sample.turn_spans or [(0, 0, length)]
        for (index, start, stop), advantage in zip(spans, sample.turn_advantages, strict=True):
            if index == self.sequence_index:
                values[start:stop] = advantage
        return values


def members_of(samples: list[Sample]) -> list[BatchSequence]:
    return [
        BatchSequence(sample_index=sample_index, sample=sample, sequence=sequence, sequence_index=sequence_index)
        for sample_index, sample in enumerate(samples)
        for sequence_index, sequence in enumerate(sample.sequences)
    ]


def routing_of(routed_experts: Array) -> Array:
    """Returns the routing with a row for each token. The last token was never an input, and gets a placeholder."""
    return np.concatenate([routed_experts, _any_routing(routed_experts)])


@dataclass(frozen=True, kw_only=True)
class TensorMaker:
    """Makes tensors of any of one batch's sequences, always with the same keys.

    `columns` names the arrays of `per_token` to include. `temperature` is that of sequences with none of their own.
    """

    columns: list[str]
    vision: Vision | None
    temperature: float
    device: "str | torch.device"

    def padded(self, members: list[BatchSequence], pad_id: int) -> "dict[str, torch.Tensor]":
        """Returns a row for each sequence."""
        rows = [self._inputs(member.sequence) | self._loss_values(member) for member in members]
        return self._finished(_padded(rows, pad_id), members, _images_of(members))

    def packed(self, members: list[BatchSequence]) -> "dict[str, torch.Tensor]":
        """Returns one row, with one sequence after another."""
        rows = [self._inputs(member.sequence) | self._loss_values(member) for member in members]
        return self._finished(_packed(rows, members), members, _images_of(members))

    def shared(self, members: list[BatchSequence], shared: Sequence[int]) -> "dict[str, torch.Tensor]":
        """Returns a packed row whose model inputs leave out what each sequence has `shared` with the one before."""
        rows = []
        images = []
        index = np.arange(0)
        unique = 0
        for member, start in zip(members, shared, strict=True):
            sequence = member.sequence
            index = np.concatenate([index[:start], np.arange(unique, unique + member.tokens - start)])
            unique += member.tokens - start
            rows.append(self._inputs(sequence, start) | self._loss_values(member) | {TOKEN_INDEX: index})
            if self.vision and sequence.images:
                starts = image_starts(_ids_of(sequence), sequence.images, self.vision)
                images += sequence.images[np.count_nonzero(starts < start) :]
        return self._finished(_packed(rows, members), members, images)

    def _inputs(self, sequence: TokenSequence, start: int = 0) -> Tensors:
        """Returns what the model reads of a sequence, from this token on."""
        ids = _ids_of(sequence)
        if not len(ids):  # an engine that makes tensors gives none
            return {}
        inputs: Tensors = {"input_ids": ids[start:].astype(np.int64), "position_ids": np.arange(start, len(ids))}
        if self.vision:
            inputs |= {name: each[start:] for name, each in token_inputs(ids, sequence.images, self.vision).items()}
        if sequence.routed_experts is not None:
            inputs[ROUTING] = routing_of(sequence.routed_experts[start:])
        return inputs

    def _loss_values(self, member: BatchSequence) -> Tensors:
        """Returns what a loss needs of a sequence, with each value at its own token."""
        sequence = member.sequence
        values: Tensors = {
            "loss_mask": sequence.loss_mask,
            "logprobs": sequence.logprobs,
            "advantages": member.advantages,
            "versions": sequence.versions,
        }
        if self.temperature != 1 and len(sequence.prompt_ids):
            values[TEMPERATURES] = np.full(len(sequence.logprobs), self.temperature, np.float32)
        values |= {name: sequence.per_token[name] for name in self.columns}
        prompt = len(sequence.prompt_ids)
        return {
            name: np.concatenate([np.full((prompt, *each.shape[1:]), _FILLS.get(name, 0), each.dtype), each])
            for name, each in values.items()
        }

    def _finished(
        self, arrays: Tensors, members: list[BatchSequence], images: list[bytes]
    ) -> "dict[str, torch.Tensor]":
        """Adds the pixels and what each sequence's sample has, and moves all to the device."""
        if self.vision:
            arrays["position_ids"] = np.ascontiguousarray(arrays["position_ids"].transpose(2, 0, 1))
            arrays |= pixel_inputs(images, self.vision)
        owners = [member.sample for member in members]
        arrays["sample_index"] = np.array([member.sample_index for member in members], np.int64)
        arrays["rewards"] = np.array([sample.reward for sample in owners], np.float32)
        arrays["group_ids"] = np.array([sample.group_id for sample in owners], np.int64)
        for name in dict.fromkeys(name for sample in owners for name in sample.tensors):
            arrays[name] = _stacked(name, [sample.tensors.get(name) for sample in owners])
        return {name: _as_torch(array).to(self.device) for name, array in arrays.items()}


def _ids_of(sequence: TokenSequence) -> Array:
    return np.concatenate([sequence.prompt_ids, sequence.response_ids])


def _images_of(members: list[BatchSequence]) -> list[bytes]:
    return [image for member in members for image in member.sequence.images]


def _any_routing(like: Array) -> Array:
    """Returns placeholder expert ids for a token with no recorded routing.

    The ids differ from each other, or a replay would dispatch the token to too few experts.
    """
    return np.broadcast_to(np.arange(like.shape[-1], dtype=like.dtype), (1, *like.shape[1:]))


def _packed(rows: list[Tensors], members: list[BatchSequence]) -> Tensors:
    arrays = {name: np.concatenate([row[name] for row in rows])[None] for name in rows[0]}
    return arrays | {"cu_seqlens": np.cumsum([0, *(member.tokens for member in members)], dtype=np.int32)}


def _padded(rows: list[Tensors], pad_id: int) -> Tensors:
    lengths = np.array([len(row["logprobs"]) for row in rows])
    present = np.arange(lengths.max()) < lengths[:, None]
    fills: dict[str, int | Array] = {"input_ids": pad_id, **_FILLS}
    if ROUTING in rows[0]:
        fills[ROUTING] = _any_routing(rows[0][ROUTING])
    arrays = {"attention_mask": present.astype(np.int64)}
    for name, first in rows[0].items():
        arrays[name] = np.full((*present.shape, *first.shape[1:]), fills.get(name, 0), first.dtype)
        for padded, row in zip(arrays[name], rows, strict=True):
            padded[: len(row[name])] = row[name]
    return arrays


def _stacked(name: str, arrays: list[Array | None]) -> Array:
    """Stacks one tensor of each sample, padding its first dimension with zeros. Any other mismatch is refused."""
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
