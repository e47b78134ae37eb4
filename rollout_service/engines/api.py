"""SGLang's HTTP routes, as far as a worker uses them. The embedded engine speaks the same."""

import os
import struct
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from rollout_service.engines.http import HttpPool
from rollout_service.errors import describe, shorten
from rollout_service.records import Floats, Ids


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


@dataclass(slots=True)
class Piece:
    """The tokens of one request. A sample that was interrupted has several."""

    ids: Ids
    logprobs: Floats
    renormalized: Floats | None
    spans: list[Span]
    text: str
    finish: str


_decode_reply = msgspec.json.Decoder(_Reply).decode


class Api:
    def __init__(self, url: str, keys: Keys) -> None:
        self.url, self._keys, self._pool = url, keys, HttpPool(url)

    def close(self) -> None:
        self._pool.close()

    async def post(self, route: str, body: dict[str, Any]) -> bytes:
        return await self._request(route, body, self._keys.api)

    async def generate(self, body: dict[str, Any]) -> Piece:
        try:
            reply = _decode_reply(await self._request("generate", body, self._keys.api))
            meta, tokens = reply.meta_info, reply.meta_info.output_token_logprobs
            # struct reads a list in half the time that NumPy takes.
            ids = np.frombuffer(struct.pack(f"={len(reply.output_ids)}i", *reply.output_ids), np.int32)
            logprobs = np.frombuffer(struct.pack(f"={len(tokens)}f", *[token.logprob for token in tokens]), np.float32)
        except (msgspec.DecodeError, struct.error, OverflowError) as error:
            raise EngineFault(f"/generate gave a malformed reply, or a non-finite log-prob: {error}") from None
        if len(logprobs) != len(ids):  # JSON has no NaN, so each is finite
            raise EngineFault(f"/generate gave {len(logprobs)} log-probs for {len(ids)} tokens")
        sampled = meta.output_token_sampling_logprobs
        renormalized = np.array(sampled, np.float32) if sampled and len(sampled) == len(ids) else None
        return Piece(ids, logprobs, renormalized, meta.weight_versions, reply.text, meta.finish_reason.type)

    async def get(self, route: str) -> dict[str, Any]:
        try:
            return msgspec.json.decode(await self._request(route, None, self._keys.api), type=dict[str, Any])
        except msgspec.DecodeError:
            raise EngineFault(f"/{route} did not answer as SGLang does") from None

    async def control(self, route: str, **body: object) -> None:
        reply = await self._request(route, body, self._keys.admin or self._keys.api)
        if b'"success":false' in reply.replace(b" ", b""):
            raise Refusal(f"/{route}: {self._quote(reply)}")

    async def _request(self, route: str, body: dict[str, Any] | None, key: str | None) -> bytes:
        try:
            status, reply = await self._pool.request(route, None if body is None else msgspec.json.encode(body), key)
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
