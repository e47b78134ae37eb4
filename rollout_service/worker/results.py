"""Turns a scored episode into the sample for the queue, and into the lengths and scores for the assembler."""

from collections.abc import Callable

import numpy as np

from rollout_service import wire
from rollout_service.core.messages import Scored
from rollout_service.engines.errors import EngineUnusable
from rollout_service.engines.responses import Response
from rollout_service.episodes.messages import GenerateRequest, Payload
from rollout_service.episodes.transcript import Branch, Episode
from rollout_service.errors import both_ends
from rollout_service.images.tensors import IMAGE_KEYS
from rollout_service.records import RESERVED_NAMES, TEMPERATURES, Sample, TokenSequence

EXCERPT_CHARACTERS = 200  # from each end of a sample's text
_BATCH_KEYS = RESERVED_NAMES | IMAGE_KEYS | {"input_ids", "logprobs", "position_ids", "sample_index"}  # of `to_torch`
_THE_GROUPS = np.empty(0, np.int32)  # in place of a sample's prompt, which is stored once for its group


def report_of(
    episode: Episode,
    wanted: GenerateRequest,
    attempt: int,
    *,
    mask_truncated: bool,
    reward_seconds: float,
    temperature: float | None = None,
    sent_images: Callable[[int], set[bytes]] = lambda _: set(),
) -> tuple[Scored, Payload]:
    """Returns what the assembler is told of an episode, and the encoded sample for the queue.

    The reward is NaN if the episode could not be scored, and only the history then uses the sample. `temperature` is
    given if the trainer must be told it. `sent_images` returns the keys of the images that the queue already has for a
    group, and this function adds to them.
    """
    episode.note_error()
    generate = wanted.generate
    response = episode.last.response
    sequences = _sequences_of(episode, mask_truncated=mask_truncated, temperature=temperature)
    prompt_ids = episode.last.prompt_ids
    if prompt_ids is wanted.prompt.ids or np.array_equal(prompt_ids, wanted.prompt.ids):
        sequences[-1].prompt_ids = _THE_GROUPS
    sample = Sample(
        group_id=generate.group_id,
        sequences=sequences,
        text=response.text,
        finish_reason=response.finish_reason,
        seed=generate.seeds[attempt],
        reward=episode.reward_sum.reward,
        scores=episode.reward_sum.scores,
        tensors=response.tensors,
        messages=episode.messages,
        notes=episode.reward_sum.notes,
    )
    if episode.tokens:
        sample.turn_spans = episode.turn_spans
        sample.turn_rewards = episode.turn_rewards
    payload = Payload(generate.group_id, attempt, wire.encode_sample(sample))
    if generate.evaluation:
        payload.held_out = (generate.evaluation, generate.row)
    elif episode.last.images or len(episode.branches) > 1:
        images = [image for branch in episode.branches for image in branch.images]
        sent = sent_images(generate.group_id)
        payload.images = {image.key: image.png for image in images if image.key not in sent}
        sent.update(payload.images)
    tokens = sum(len(sequence.loss_mask) for sequence in sequences)
    scored = Scored(
        attempt=attempt,
        reward=episode.reward_sum.reward,
        scores=episode.reward_sum.scores,
        finish_reason=response.finish_reason,
        tokens=tokens,
        loss_tokens=sum(int(np.count_nonzero(sequence.loss_mask)) for sequence in sequences),
        oldest_version=episode.oldest_version,
        excerpt=both_ends(response.text, EXCERPT_CHARACTERS),
        stored_bytes=len(payload.sample) + sum(map(len, payload.images.values())),
        reward_seconds=reward_seconds,
        sequences=len(sequences),
        malformed_calls=episode.malformed_calls,
        turns=episode.turns,
        sampled_tokens=episode.tokens.sampled if episode.tokens else tokens,
        surprisal=-sum(float(sequence.logprobs.sum()) for sequence in sequences),  # other tokens have 0
        error=episode.reward_sum.error,
        missing=episode.reward_sum.missing or None,
        unanswered=episode.reward_sum.unanswered or None,
    )
    return scored, payload


def _sequences_of(episode: Episode, *, mask_truncated: bool, temperature: float | None) -> list[TokenSequence]:
    sequences = [_sequence_of(branch, mask_truncated) for branch in episode.branches]
    if mask_truncated and episode.last.response.finish_reason == "length":
        for sequence in sequences:
            sequence.loss_mask[:] = False
    if temperature is not None:
        for sequence in sequences:  # greedy tokens have the log-probs of temperature 1
            column = np.full(len(sequence.logprobs), temperature or 1, np.float32)
            sequence.per_token = sequence.per_token | {TEMPERATURES: column}
    return sequences


def _sequence_of(branch: Branch, mask_truncated: bool) -> TokenSequence:
    response = branch.response
    _check_columns(response)
    loss_mask = response.versions >= 0
    if mask_truncated:
        for turn in branch.cut_turns:
            loss_mask[turn] = False
    return TokenSequence(
        prompt_ids=branch.prompt_ids,
        response_ids=response.ids,
        logprobs=response.logprobs,
        versions=response.versions,
        loss_mask=loss_mask,
        per_token=response.per_token,
        images=[image.key for image in branch.images],  # the group has their content
        routed_experts=response.routed_experts,
    )


def _check_columns(response: Response) -> None:
    """Refuses a per-token column with a reserved name or a wrong length, which would silently corrupt a batch."""
    for name, column in response.per_token.items():
        if name in _BATCH_KEYS:
            raise EngineUnusable(f"a per-token column may not be called {name!r}, since a batch has its own")
        if len(column) != len(response.logprobs):
            raise EngineUnusable(f"the column {name!r} has {len(column)} entries for {len(response.logprobs)} tokens")
