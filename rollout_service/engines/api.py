"""SGLang's HTTP routes, as far as a worker uses them. The embedded engine speaks the same."""

import asyncio
import os
import struct
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec
import numpy as np
import orjson
from msgspec import Meta, Struct

from rollout_service.core.messages import Reading
from rollout_service.engines.http import HttpPool
from rollout_service.errors import describe, shorten
from rollout_service.records import Floats, Ids

LARGE_REPLY_BYTES = 2**17  # it takes about half a millisecond to read


class EngineFault(Exception):
    """The engine did not answer as a working one does."""


class EngineUnusable(EngineFault):
    """Trying again would not help."""


class Refusal(Exception):
    """The engine works, and turned the request down."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Keys:
    api: str | None = field(default=None, repr=False)
    admin: str | None = field(default=None, repr=False)

    @classmethod
    def from_environment(cls) -> "Keys":
        return cls(*(os.environ.get(name, "").strip() or None for name in ("SGLANG_API_KEY", "SGLANG_ADMIN_API_KEY")))

    def scrub(self, text: str) -> str:
        for key in filter(None, (self.api, self.admin)):
            text = text.replace(key, "***")
        return text


class Span(Struct):
    version: str
    start: int
    end: int


class _Token(Struct, array_like=True, gc=False):
    logprob: float


class _Finish(Struct):
    type: str
    message: str | None = None


class _Meta(Struct):
    finish_reason: _Finish
    output_token_logprobs: list[_Token] = []
    output_token_sampling_logprobs: list[float] | None = None
    weight_versions: list[Span] = []


class _Reply(Struct):
    meta_info: _Meta
    text: str = ""
    output_ids: list[int] = []


class _RankLoad(Struct):
    num_running_reqs: int
    num_waiting_reqs: int
    num_used_tokens: int
    total_prefill_steps: int = 0
    decode_moments: list[float] | None = None  # the first counts the steps


class _Loads(Struct):
    loads: Annotated[list[_RankLoad], Meta(min_length=1)]  # one for each data-parallel rank


@dataclass(slots=True)
class Segment:
    """The tokens of one request. A sample that was interrupted has several."""

    ids: Ids
    logprobs: Floats
    renormalized: Floats | None
    spans: list[Span]
    text: str
    finish: str
    largest_id: int


_decode_reply = msgspec.json.Decoder(_Reply).decode
_decode_loads = msgspec.json.Decoder(_Loads).decode


class Api:
    def __init__(self, url: str, keys: Keys) -> None:
        self.url = url
        self._keys = keys
        self._pool = HttpPool(url)
        self._turnstile = asyncio.Lock()

    def close(self) -> None:
        self._pool.close()

    async def post(self, route: str, body: dict[str, Any]) -> bytes:
        return await self._request(route, msgspec.json.encode(body), self._keys.api)

    async def generate(self, body: dict[str, Any]) -> Segment:
        request = orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)
        if len(answer := await self._request("generate", request, self._keys.api)) > LARGE_REPLY_BYTES:
            # Long samples often end together. One is read in each pass of the loop, so that all else goes on.
            async with self._turnstile:
                await asyncio.sleep(0)
        try:
            reply = _decode_reply(answer)
            meta = reply.meta_info
            tokens = reply.meta_info.output_token_logprobs
            # struct reads a list in half the time that NumPy takes.
            ids = np.frombuffer(struct.pack(f"={len(reply.output_ids)}I", *reply.output_ids), np.int32)
            logprobs = np.frombuffer(struct.pack(f"={len(tokens)}f", *[token.logprob for token in tokens]), np.float32)
        except (msgspec.DecodeError, struct.error, OverflowError) as error:
            raise EngineFault(f"/generate gave a malformed reply, or a non-finite log-prob: {error}") from None
        if len(logprobs) != len(ids):  # JSON has no NaN, so each is finite
            raise EngineFault(f"/generate gave {len(logprobs)} log-probs for {len(ids)} tokens")
        sampled = meta.output_token_sampling_logprobs
        renormalized = np.array(sampled, np.float32) if sampled and len(sampled) == len(ids) else None
        largest_id = max(reply.output_ids, default=0)
        return Segment(
            ids, logprobs, renormalized, meta.weight_versions, reply.text, meta.finish_reason.type, largest_id
        )

    async def reading(self) -> Reading:
        try:
            ranks = _decode_loads(await self._request("v1/loads", None, self._keys.api)).loads
        except msgspec.DecodeError:
            raise EngineFault("/v1/loads did not answer as SGLang does") from None
        return Reading(
            running=sum(rank.num_running_reqs for rank in ranks),
            waiting=sum(rank.num_waiting_reqs for rank in ranks),
            used_tokens=sum(rank.num_used_tokens for rank in ranks),
            steps=sum(rank.total_prefill_steps + (rank.decode_moments or [0])[0] for rank in ranks),
        )

    async def get(self, route: str) -> dict[str, Any]:
        try:
            return msgspec.json.decode(await self._request(route, None, self._keys.api), type=dict[str, Any])
        except msgspec.DecodeError:
            raise EngineFault(f"/{route} did not answer as SGLang does") from None

    async def control(self, route: str, **body: object) -> None:
        reply = await self._request(route, msgspec.json.encode(body), self._keys.admin or self._keys.api)
        if b'"success":false' in reply.replace(b" ", b""):
            raise Refusal(f"/{route}: {self._quote(reply)}")

    async def _request(self, route: str, body: bytes | None, key: str | None) -> bytes:
        try:
            status, reply = await self._pool.request(route, body, key)
        except OSError as error:
            raise EngineFault(f"{self.url}/{route}: {self._keys.scrub(describe(error))}") from None
        if status == 200:
            return reply
        if status in (401, 403):
            raise Refusal(
                f"{self.url}/{route} answered {status}. Set SGLANG_API_KEY and SGLANG_ADMIN_API_KEY to the server's "
                "keys; SGLang 1.0 takes weight updates only if it was started with an admin key",
                status,
            )
        if 400 <= status < 500 or (status == 503 and b"queue is full" in reply):
            raise Refusal(f"/{route} answered {status}: {self._quote(reply)}", status)
        raise EngineFault(f"{self.url}/{route} answered {status}: {self._quote(reply)}")

    def _quote(self, reply: bytes) -> str:
        return shorten(self._keys.scrub(reply.decode(errors="replace")), 400)
