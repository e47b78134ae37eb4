"""A scored episode, in its two forms: the sample for the queue, and the few facts for the assembler."""

import numpy as np
from msgspec import Raw

from rollout_service import wire
from rollout_service.core.messages import Scored
from rollout_service.engines.errors import EngineUnusable
from rollout_service.engines.responses import Response
from rollout_service.records import RESERVED_NAMES, TokenSequence, sample_of
from rollout_service.worker.episodes import Episode
from rollout_service.worker.messages import GenerateRequest, Payload

EXCERPT_CHARACTERS = 200  # from each end of a sample's text
_BATCH_KEYS = RESERVED_NAMES | {"input_ids", "logprobs", "position_ids", "sample_index"}  # of `to_torch`
_THE_GROUPS = np.empty(0, np.int32)  # in place of a sample's prompt, which is stored once for its group


def report_of(
    episode: Episode, wanted: GenerateRequest, request: int, *, mask_truncated: bool, reward_seconds: float
) -> tuple[Scored, Payload | None]:
    """An evaluation's sample has no payload, since only its reward is kept."""
    response = episode.response
    _check_columns(response)
    loss_mask = response.versions >= 0
    if mask_truncated and response.finish_reason == "length":
        loss_mask[:] = False
    payload = None
    if not wanted.generate.evaluation:
        sequence = TokenSequence(
            prompt_ids=_THE_GROUPS if episode.prompt_ids is wanted.prompt.ids else episode.prompt_ids,
            response_ids=response.ids,
            logprobs=response.logprobs,
            versions=response.versions,
            loss_mask=loss_mask,
            per_token=response.per_token,
        )
        sample = sample_of(
            [sequence],
            group_id=wanted.generate.group_id,
            text=response.text,
            finish_reason=response.finish_reason,
            seed=wanted.generate.seeds[request],
            reward=episode.reward_sum.reward,
            scores=episode.reward_sum.scores,
            tensors=response.tensors,
        )
        payload = Payload(wanted.generate.group_id, request, Raw(wire.encode(sample)))
    scored = Scored(
        request=request,
        reward=episode.reward_sum.reward,
        scores=episode.reward_sum.scores,
        finish_reason=response.finish_reason,
        tokens=len(loss_mask),
        loss_tokens=int(np.count_nonzero(loss_mask)),
        oldest_version=response.oldest_version,
        excerpt=_excerpt(response.text),
        stored_bytes=len(payload.sample) if payload else 0,
        reward_seconds=reward_seconds,
    )
    return scored, payload


def _check_columns(response: Response) -> None:
    """Either mistake would change what the trainer gets without a word."""
    for name, column in response.per_token.items():
        if name in _BATCH_KEYS:
            raise EngineUnusable(f"a per-token column may not be called {name!r}, since a batch has its own")
        if len(column) != len(response.logprobs):
            raise EngineUnusable(f"the column {name!r} has {len(column)} entries for {len(response.logprobs)} tokens")


def _excerpt(text: str) -> str:
    if len(text) <= 2 * EXCERPT_CHARACTERS:
        return text
    return f"{text[:EXCERPT_CHARACTERS]} [...] {text[-EXCERPT_CHARACTERS:]}"
