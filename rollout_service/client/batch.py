"""The batch that a trainer gets, and its conversion to torch tensors. docs/reference/api.md lists the tensors."""

import numbers
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from msgspec.structs import replace

from rollout_service.client.micro_batches import plan
from rollout_service.errors import InvalidRequest
from rollout_service.images.tensors import pixel_inputs, token_inputs
from rollout_service.images.vision import Vision
from rollout_service.records import (
    NO_VERSION,
    TEMPERATURES,
    Array,
    BatchStats,
    Floats,
    Group,
    Metrics,
    Sample,
    Tensors,
    TokenSequence,
    shared_names,
    vision_among,
)

if TYPE_CHECKING:
    import torch

_NO_SAMPLE = -1  # a filler's `sample_index` and `group_ids`
_FILLER_TOKENS = 2  # so that a trainer's shift by one leaves something
_ROUTING = "routed_experts"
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


@dataclass(frozen=True, eq=False)
class Batch:
    """One step's groups. `stats`, `metrics` and `loss_tokens` are the whole batch's, also on a rank that has a part."""

    step: int
    groups: list[Group]
    stats: BatchStats
    loss_tokens: int
    metrics: Metrics = field(default_factory=dict)
    _lengths_by_rank: Sequence[Sequence[int]] = ()  # of every rank's sequences, if this is one rank's share
    _packs: bool = False  # whether the model is known to keep packed sequences apart

    @property
    def samples(self) -> list[Sample]:
        """The samples of all the batch's groups, in order."""
        return [sample for group in self.groups for sample in group.samples]

    def to_torch(
        self, *, packed: bool = False, pad_id: int = 0, device: "str | torch.device" = "cpu"
    ) -> "dict[str, torch.Tensor]":
        """Returns tensors with a row for each sequence, prompt first. Each per-token value is at its own token."""
        members = members_of(self.samples)
        return _tensors(
            members, _columns_of(members), vision_among(self.groups), packed=packed, pad_id=pad_id, device=device
        )

    def micro_batches(
        self, max_tokens: int, *, pack: bool | None = None, device: "str | torch.device" = "cpu"
    ) -> "Iterator[dict[str, torch.Tensor]]":
        """Splits the batch into packed tensors of about equal size, equally many on every rank.

        A sequence of over `max_tokens` goes alone. Sequences share a micro-batch only if the service's model is known
        to keep them apart, or with `pack=True`. A rank that has too few sequences gets fillers, which have no loss
        tokens and a `sample_index` of -1.
        """
        if isinstance(max_tokens, bool) or not isinstance(max_tokens, numbers.Integral) or max_tokens < 1:
            raise InvalidRequest(f"max_tokens must be a whole number from 1 on, not {max_tokens!r}.")
        if pack is not None and not isinstance(pack, bool):
            raise InvalidRequest(f"pack must be True, False or None, not {pack!r}.")
        members = members_of(self.samples)
        columns = _columns_of(members)
        packs = self._packs if pack is None else pack
        # No two sequences fit a limit of 0, so each goes alone.
        indices = plan([member.tokens for member in members], self._lengths_by_rank, max_tokens if packs else 0)
        vision = vision_among(self.groups)
        parts = ([members[index] for index in part] or [_filler(members[0], max_tokens, vision)] for part in indices)
        return (_tensors(part, columns, vision, packed=True, device=device) for part in parts)

    def __repr__(self) -> str:
        return f"Batch(step={self.step}, groups={self.groups})"


def members_of(samples: list[Sample]) -> list[BatchSequence]:
    return [
        BatchSequence(sample_index=sample_index, sample=sample, sequence=sequence, sequence_index=sequence_index)
        for sample_index, sample in enumerate(samples)
        for sequence_index, sequence in enumerate(sample.sequences)
    ]


def routing_of(routed_experts: Array) -> Array:
    """Returns the routing with a row for each token. The last token was never an input, and gets a placeholder."""
    return np.concatenate([routed_experts, _any_routing(routed_experts)])


def _columns_of(members: list[BatchSequence]) -> list[str]:
    return shared_names([member.sequence.per_token for member in members])


def _filler(like: BatchSequence, max_tokens: int, vision: Vision | None) -> BatchSequence:
    """Returns a placeholder sequence for a rank that has too few: a short prompt, with a real one's keys and dtypes."""
    real = like.sequence
    ids = np.concatenate([real.prompt_ids, real.response_ids])[: min(_FILLER_TOKENS, max_tokens)]
    if vision:  # it has no pixels
        ids[ids == vision.image_token] = vision.end_token
    sequence = TokenSequence(
        prompt_ids=ids,
        response_ids=real.response_ids[:0],
        logprobs=real.logprobs[:0],
        versions=real.versions[:0],
        loss_mask=real.loss_mask[:0],
        per_token={name: column[:0] for name, column in real.per_token.items()},
        routed_experts=None if real.routed_experts is None else real.routed_experts[: len(ids) - 1],
    )
    return BatchSequence(_NO_SAMPLE, replace(like.sample, group_id=_NO_SAMPLE, reward=0.0), sequence)


def _tensors(
    members: list[BatchSequence],
    columns: list[str],
    vision: Vision | None,
    *,
    packed: bool,
    pad_id: int = 0,
    device: "str | torch.device",
) -> "dict[str, torch.Tensor]":
    rows = [_row(member.sequence, member.advantages, columns) for member in members]
    if vision:
        for row, member in zip(rows, members, strict=True):
            row |= token_inputs(row["input_ids"], member.sequence.images, vision)
    arrays = _packed(rows) if packed else _padded(rows, pad_id)
    if vision:
        arrays["position_ids"] = np.ascontiguousarray(arrays["position_ids"].transpose(2, 0, 1))
        arrays |= pixel_inputs([image for member in members for image in member.sequence.images], vision)
    owners = [member.sample for member in members]
    arrays["sample_index"] = np.array([member.sample_index for member in members], np.int64)
    arrays["rewards"] = np.array([sample.reward for sample in owners], np.float32)
    arrays["group_ids"] = np.array([sample.group_id for sample in owners], np.int64)
    for name in dict.fromkeys(name for sample in owners for name in sample.tensors):
        arrays[name] = _stacked(name, [sample.tensors.get(name) for sample in owners])
    return {name: _as_torch(array).to(device) for name, array in arrays.items()}


def _row(sequence: TokenSequence, advantages: Floats, columns: list[str]) -> Tensors:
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
    row["advantages"] = after_prompt(advantages)
    row["versions"] = after_prompt(sequence.versions, NO_VERSION)
    if sequence.routed_experts is not None:
        row[_ROUTING] = routing_of(sequence.routed_experts)
    return row | {name: after_prompt(sequence.per_token[name], _FILLS.get(name, 0)) for name in columns}


def _any_routing(like: Array) -> Array:
    """Returns placeholder expert ids for a token with no recorded routing.

    The ids differ from each other, or a replay would dispatch the token to too few experts.
    """
    return np.broadcast_to(np.arange(like.shape[-1], dtype=like.dtype), (1, *like.shape[1:]))


def _packed(rows: list[Tensors]) -> Tensors:
    arrays = {name: np.concatenate([row[name] for row in rows])[None] for name in rows[0]}
    lengths = [len(row["logprobs"]) for row in rows]
    return arrays | {"cu_seqlens": np.cumsum([0, *lengths], dtype=np.int32)}


def _padded(rows: list[Tensors], pad_id: int) -> Tensors:
    lengths = np.array([len(row["logprobs"]) for row in rows])
    present = np.arange(lengths.max()) < lengths[:, None]
    fills: dict[str, int | Array] = {"input_ids": pad_id, **_FILLS}
    if _ROUTING in rows[0]:
        fills[_ROUTING] = _any_routing(rows[0][_ROUTING])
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
