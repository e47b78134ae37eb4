"""Reads and checks SGLang's replies to `/generate` and `/v1/loads`."""

import struct
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta, Struct

from rollout_service.core.messages import EngineLoad
from rollout_service.engines.errors import EngineFault, Refusal
from rollout_service.engines.tokens.backend import Segment, Span
from rollout_service.records import RENORMALIZED, Floats, Ids


class _Token(Struct, array_like=True, gc=False):
    logprob: float
    id: int | None = None  # the text that follows it is skipped


class _Finish(Struct):
    type: str


class _Meta(Struct):
    finish_reason: _Finish
    completion_tokens: int | None = None
    output_token_logprobs: list[_Token] = []
    output_token_sampling_logprobs: list[float] | None = None
    weight_versions: list[Span] | None = None
    weight_version: str | None = None  # the label at the request's end, which is all that older servers give
    total_retractions: int | None = None  # as those servers name it
    routed_experts: bytes | None = None  # in base64


class _Reply(Struct):
    meta_info: _Meta
    text: str = ""
    output_ids: list[int] = []
    prompt_token_ids: list[int] | None = None


class _Input(Struct, array_like=True, gc=False):
    logprob: float | None  # None for the first, and for one that is not finite
    id: int


class _ScoredMeta(Struct):
    input_token_logprobs: list[_Input]


class _Scored(Struct):
    meta_info: _ScoredMeta
    prompt_token_ids: list[int] | None = None


class _RankLoad(Struct):
    num_running_reqs: int
    num_waiting_reqs: int
    num_used_tokens: int
    total_prefill_steps: int = 0
    decode_moments: list[float] | None = None  # the first counts the steps


class _Loads(Struct):
    loads: Annotated[list[_RankLoad], Meta(min_length=1)]  # one for each data-parallel rank


_decode_reply = msgspec.json.Decoder(_Reply).decode
_decode_loads = msgspec.json.Decoder(_Loads).decode


def segment_in(answer: bytes, context_with_images: Ids | None) -> Segment:
    """Reads the reply to a request for tokens. If that had images, its context is compared with the server's."""
    try:
        reply = _decode_reply(answer)
        meta = reply.meta_info
        tokens = meta.output_token_logprobs
        # struct reads a list in half the time that NumPy takes.
        ids = np.frombuffer(struct.pack(f"={len(reply.output_ids)}I", *reply.output_ids), np.int32)
        logprobs = np.frombuffer(struct.pack(f"={len(tokens)}f", *[token.logprob for token in tokens]), np.float32)
    except (msgspec.DecodeError, struct.error, OverflowError) as error:
        raise EngineFault(f"/generate gave a malformed reply, or a non-finite log-prob: {error}") from None
    sampled = meta.output_token_sampling_logprobs
    segment = Segment(
        ids=ids,
        logprobs=logprobs,
        spans=meta.weight_versions or [Span(meta.weight_version or "", 0, len(ids))],
        finish=meta.finish_reason.type,
        text=reply.text,
        per_token={RENORMALIZED: np.array(sampled, np.float32)} if sampled and len(sampled) == len(ids) else {},
        routed_experts=meta.routed_experts or b"",
        spans_are_exact=bool(meta.weight_versions),
        never_retracted=meta.total_retractions == 0,
    )
    if len(ids):
        _check_consistent(reply)
        _check_expansion(context_with_images, reply.prompt_token_ids)
    return segment


def scores_in(answer: bytes, scored_ids: Ids, context_with_images: Ids | None) -> Floats:
    """Reads the reply to a request for the log-probs of `scored_ids`. A log-prob that is not finite becomes NaN."""
    try:
        reply = msgspec.json.decode(answer, type=_Scored)
    except msgspec.DecodeError as error:
        raise EngineFault(f"/generate gave a malformed reply: {error}") from None
    _check_expansion(context_with_images, reply.prompt_token_ids)
    tokens = reply.meta_info.input_token_logprobs[1:]
    ids = np.array([token.id for token in tokens])
    # SGLang gives the id 0 for an image's tokens, and for the last of the vocabulary.
    if len(ids) != len(scored_ids) or ((ids != scored_ids) & (ids != 0)).any():
        raise EngineFault("/generate scored other tokens than it was given")
    return np.array([token.logprob for token in tokens], np.float32)


def load_in(answer: bytes) -> EngineLoad:
    """Reads the reply to `/v1/loads`, and sums it over the server's ranks."""
    try:
        ranks = _decode_loads(answer).loads
    except msgspec.DecodeError:
        raise EngineFault("/v1/loads did not answer as SGLang does") from None
    return EngineLoad(
        running=sum(rank.num_running_reqs for rank in ranks),
        waiting=sum(rank.num_waiting_reqs for rank in ranks),
        used_tokens=sum(rank.num_used_tokens for rank in ranks),
        steps=sum(rank.total_prefill_steps + (rank.decode_moments or [0])[0] for rank in ranks),
    )


def _check_consistent(reply: _Reply) -> None:
    """Raises unless a reply that has tokens agrees with itself."""
    meta = reply.meta_info
    tokens = meta.output_token_logprobs
    if meta.completion_tokens not in (None, len(reply.output_ids)):
        raise EngineFault(f"/generate gave {len(reply.output_ids)} ids, but counted {meta.completion_tokens} tokens")
    if tokens[0].id is not None and [token.id for token in tokens] != reply.output_ids:
        raise EngineFault("/generate gave the log-probs of other tokens than its ids")
    if not meta.weight_versions and meta.weight_version is None:
        raise EngineFault("/generate does not say which weights made its tokens. Upgrade SGLang")


def _check_expansion(ids: Ids | None, seen: list[int] | None) -> None:
    """Refuses a reply whose prompt is not `ids`. Where SGLang cannot expand an image's token, it encodes text again."""
    if ids is None:
        return
    if seen is None:
        raise Refusal("it does not say which tokens it made of the images. They need SGLang 1.0")
    if not np.array_equal(ids, seen):
        raise Refusal(
            f"it made other tokens of the prompt and its images, {len(seen)} for our {len(ids)}. "
            "Its processor must have the settings in the model's folder: limit sizes by `max_pixels` instead"
        )
