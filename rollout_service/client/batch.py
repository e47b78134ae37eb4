"""The batch that a trainer gets, whole or in micro-batches."""

import numbers
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from rollout_service.client.micro_batches import plan, plan_shared
from rollout_service.client.tensors import BatchSequence, TensorMaker, members_of
from rollout_service.errors import InvalidRequest
from rollout_service.images.vision import Vision
from rollout_service.prefixes import prefix_tree
from rollout_service.records import BatchStats, Group, Metrics, Sample, TokenSequence, shared_names, vision_among

if TYPE_CHECKING:
    import torch

_NO_SAMPLE = -1  # a filler's `sample_index` and `group_ids`
_FILLER_TOKENS = 2  # so that a trainer's shift by one leaves something


@dataclass(frozen=True, eq=False)
class Batch:
    """One step's groups. `stats`, `metrics` and `loss_tokens` are the whole batch's, also on a rank that has a part."""

    step: int
    groups: list[Group]
    stats: BatchStats
    loss_tokens: int
    metrics: Metrics = field(default_factory=dict)
    # The rest is what the service's `Page` says.
    _lengths_by_rank: Sequence[Sequence[int]] = ()  # if this is one rank's share
    _shared_by_rank: Sequence[Sequence[int]] = ()
    _packs: bool = False
    _shares: bool = True
    _temperature: float = 1.0

    @property
    def samples(self) -> list[Sample]:
        """The samples of all the batch's groups, in order."""
        return [sample for group in self.groups for sample in group.samples]

    def to_torch(
        self, *, packed: bool = False, pad_id: int = 0, device: "str | torch.device" = "cpu"
    ) -> "dict[str, torch.Tensor]":
        """Returns tensors with a row for each sequence, prompt first. Each per-token value is at its own token."""
        members = members_of(self.samples)
        maker = self._tensor_maker(members, device)
        return maker.packed(members) if packed else maker.padded(members, pad_id)

    def micro_batches(
        self,
        max_tokens: int,
        *,
        share_prefixes: bool = False,
        pack: bool | None = None,
        device: "str | torch.device" = "cpu",
    ) -> "Iterator[dict[str, torch.Tensor]]":
        """Splits the batch into packed tensors, equally many on every rank.

        With `share_prefixes`, `input_ids` has each shared token once, and `max_tokens` counts those. Give such tensors
        to `token_logprobs`.

        A sequence of over `max_tokens` goes alone. Sequences share a micro-batch only if the service's model is known
        to keep them apart, or with `pack=True`. A rank that has too few micro-batches gets fillers, which have no loss
        tokens and a `sample_index` of -1.
        """
        if isinstance(max_tokens, bool) or not isinstance(max_tokens, numbers.Integral) or max_tokens < 1:
            raise InvalidRequest(f"max_tokens must be a whole number from 1 on, not {max_tokens!r}.")
        if pack is not None and not isinstance(pack, bool):
            raise InvalidRequest(f"pack must be True, False or None, not {pack!r}.")
        if not isinstance(share_prefixes, bool):
            raise InvalidRequest(f"share_prefixes must be True or False, not {share_prefixes!r}.")
        members = members_of(self.samples)
        maker = self._tensor_maker(members, device)
        if pack is None:
            pack = self._shares if share_prefixes else self._packs
        limit = int(max_tokens) if pack else -1  # no two sequences fit that, so each goes alone
        filler = _filler(members[0], max_tokens, maker.vision)
        if not share_prefixes:
            parts = plan([member.tokens for member in members], self._lengths_by_rank, limit)
            return (maker.packed([members[index] for index in part] or [filler]) for part in parts)

        if not filler.tokens:
            raise InvalidRequest("share_prefixes is for tokens, and this run's engine makes none.")
        tree = prefix_tree([member.sequence for member in members], maker.vision)
        trees = [tree.part(places) for places in plan_shared(tree.lengths, tree.shared, limit)]
        ranks = zip(self._lengths_by_rank, self._shared_by_rank, strict=True)
        count = max((len(plan_shared(lengths, shared, limit)) for lengths, shared in ranks), default=0)
        # The rank with the most sets the pace. To split this one's further would only read more tokens.
        fillers = [([filler], [0])] * (count - len(trees))
        real = [([members[index] for index in each.order], each.shared) for each in trees]
        return (maker.shared(*part) for part in real + fillers)

    def _tensor_maker(self, members: list[BatchSequence], device: "str | torch.device") -> TensorMaker:
        columns = shared_names([member.sequence.per_token for member in members])
        vision = vision_among(self.groups)
        return TensorMaker(columns=columns, vision=vision, temperature=self._temperature, device=device)

    def __repr__(self) -> str:
        return f"Batch(step={self.step}, groups={self.groups})"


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
