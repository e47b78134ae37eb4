"""SGLang's `/generate` and `/v1/loads`, as far as a worker reads them. The embedded engine answers the same."""

import asyncio
import struct
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy as np
import orjson
from msgspec import Meta, Struct

from rollout_service.core.messages import EngineLoad
from rollout_service.engines.api import Api, Keys
from rollout_service.engines.errors import EngineFault, Refusal
from rollout_service.records import RENORMALIZED, Array, Columns, Floats, Ids

LARGE_REPLY_BYTES = 2**17  # it takes about half a millisecond to read
MAX_LOGPROB = 1e-3  # that of a certain token may be rounded to just above 0
FULL_QUEUE_SECONDS = 0.25  # before asking again


class Span(Struct):
    """The tokens from `start` up to `end` were made by the weights with this label."""

    version: str
    start: int
    end: int


class _Token(Struct, array_like=True, gc=False):
    logprob: float
    id: int | None = None  # the text that follows it is skipped


class _Finish(Struct):
    type: str
    message: str | None = None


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


class _RankLoad(Struct):
    num_running_reqs: int
    num_waiting_reqs: int
    num_used_tokens: int
    total_prefill_steps: int = 0
    decode_moments: list[float] | None = None  # the first counts the steps


class _Loads(Struct):
    loads: Annotated[list[_RankLoad], Meta(min_length=1)]  # one for each data-parallel rank


@dataclass(slots=True, kw_only=True)
class Segment:
    """The tokens of one request. A response that was interrupted has several."""

    ids: Ids
    logprobs: Floats
    per_token: Columns
    spans: list[Span]
    spans_are_exact: bool  # or else earlier tokens may be of older weights than their span says
    never_retracted: bool  # whether a server without exact spans says that it computed each token only once
    text: str
    finish: str  # stop, length or abort
    largest_id: int
    prompt_ids: list[int] | None  # as the engine saw them, if it was asked
    routed_experts: bytes  # as `routing_in` reads them


_decode_reply = msgspec.json.Decoder(_Reply).decode
_decode_loads = msgspec.json.Decoder(_Loads).decode


class SglangApi(Api):
    def __init__(self, url: str, keys: Keys) -> None:
        super().__init__(url, keys)
        self._large_reply = asyncio.Lock()

    async def generate(self, body: dict[str, Any]) -> Segment:
        """`body` may have NumPy arrays in it."""
        request = orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)
        answer = await self._request("generate", request, self._keys.api)
        if len(answer) > LARGE_REPLY_BYTES:
            # Long samples often end together. One is read in each pass of the loop, so that all else goes on.
            async with self._large_reply:
                await asyncio.sleep(0)
        try:
            return _segment_of(_decode_reply(answer))
        except (msgspec.DecodeError, struct.error, OverflowError) as error:
            raise EngineFault(f"/generate gave a malformed reply, or a non-finite log-prob: {error}") from None

    async def reading(self) -> EngineLoad:
        """The load of all the server's ranks together."""
        try:
            ranks = _decode_loads(await self._request("v1/loads", None, self._keys.api)).loads
        except msgspec.DecodeError:
            raise EngineFault("/v1/loads did not answer as SGLang does") from None
        return EngineLoad(
            running=sum(rank.num_running_reqs for rank in ranks),
            waiting=sum(rank.num_waiting_reqs for rank in ranks),
            used_tokens=sum(rank.num_used_tokens for rank in ranks),
            steps=sum(rank.total_prefill_steps + (rank.decode_moments or [0])[0] for rank in ranks),
        )


def _segment_of(reply: _Reply) -> Segment:
    meta = reply.meta_info
    tokens = meta.output_token_logprobs
    # struct reads a list in half the time that NumPy takes.
    ids = np.frombuffer(struct.pack(f"={len(reply.output_ids)}I", *reply.output_ids), np.int32)
    logprobs = np.frombuffer(struct.pack(f"={len(tokens)}f", *[token.logprob for token in tokens]), np.float32)
    columns = _columns_of(reply)
    if len(logprobs) != len(ids):  # JSON has no NaN, so each is finite
        raise EngineFault(f"/generate gave {len(logprobs)} log-probs for {len(ids)} tokens")
    if len(ids):
        _check_consistent(reply)
        if _largest(logprobs) > MAX_LOGPROB or (
            RENORMALIZED in columns and _largest(columns[RENORMALIZED]) > MAX_LOGPROB
        ):
            raise EngineFault("/generate gave a log-prob above 0")
    return Segment(
        ids=ids,
        logprobs=logprobs,
        per_token=columns,
        spans=meta.weight_versions or [Span(meta.weight_version or "", 0, len(ids))],
        spans_are_exact=bool(meta.weight_versions),
        never_retracted=meta.total_retractions == 0,
        text=reply.text,
        finish=meta.finish_reason.type,
        largest_id=int(_largest(ids.view(np.uint32))) if len(ids) else 0,
        prompt_ids=reply.prompt_token_ids,
        routed_experts=meta.routed_experts or b"",
    )


def _largest(values: Array) -> float:
    """For short arrays this takes a third of the time of `max`."""
    return float(values[values.argmax()])


def _check_consistent(reply: _Reply) -> None:
    """For a reply that has tokens."""
    meta = reply.meta_info
    tokens = meta.output_token_logprobs
    if meta.completion_tokens not in (None, len(reply.output_ids)):
        raise EngineFault(f"/generate gave {len(reply.output_ids)} ids, but counted {meta.completion_tokens} tokens")
    if tokens[0].id is not None and [token.id for token in tokens] != reply.output_ids:
        raise EngineFault("/generate gave the log-probs of other tokens than its ids")
    if not meta.weight_versions and meta.weight_version is None:
        raise EngineFault("/generate does not say which weights made its tokens. Upgrade SGLang")


def _columns_of(reply: _Reply) -> Columns:
    """Further arrays with an entry for each token. What is added here reaches the trainer under its name."""
    columns: Columns = {}
    sampled = reply.meta_info.output_token_sampling_logprobs
    if sampled and len(sampled) == len(reply.output_ids):
        columns[RENORMALIZED] = np.array(sampled, np.float32)
    return columns


def raise_unless_queue_is_full(refusal: Refusal) -> None:
    """One of `/generate` is raised as it is if the request is to blame, and else as an `EngineFault`."""
    if refusal.status in (400, 413):
        raise refusal
    if refusal.status not in (429, 503):
        raise EngineFault(str(refusal)) from None
