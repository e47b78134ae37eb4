"""SGLang's HTTP routes, as far as a worker uses them. The embedded engine speaks the same."""

import os
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import aiohttp
import msgspec
import numpy as np
from msgspec import Struct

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
_LOGPROB = attrgetter("logprob")


class Api:
    def __init__(self, url: str, keys: Keys) -> None:
        self.url, self._keys = url, keys
        # No cap on connections, and idle ones are dropped before SGLang drops them, at 5 s.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
        self._session = aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(total=None))

    async def close(self) -> None:
        await self._session.close()

    async def generate(self, body: dict[str, Any]) -> Piece:
        try:
            reply = _decode_reply(await self._request("POST", "generate", body, self._keys.api))
            ids = np.fromiter(reply.output_ids, np.int32, len(reply.output_ids))
        except (msgspec.DecodeError, OverflowError) as error:
            raise EngineFault(f"/generate gave a malformed reply, or a non-finite log-prob: {error}") from None
        meta, tokens = reply.meta_info, reply.meta_info.output_token_logprobs
        logprobs = np.fromiter(map(_LOGPROB, tokens), np.float32, len(tokens))
        if len(logprobs) != len(ids) or not np.isfinite(logprobs).all():
            raise EngineFault(f"/generate gave {np.isfinite(logprobs).sum()} finite log-probs for {len(ids)} tokens")
        sampled = meta.output_token_sampling_logprobs
        renormalized = np.array(sampled, np.float32) if sampled and len(sampled) == len(ids) else None
        return Piece(ids, logprobs, renormalized, meta.weight_versions, reply.text, meta.finish_reason.type)

    async def get(self, route: str) -> dict[str, Any]:
        try:
            return msgspec.json.decode(await self._request("GET", route, None, self._keys.api), type=dict[str, Any])
        except msgspec.DecodeError:
            raise EngineFault(f"/{route} did not answer as SGLang does") from None

    async def control(self, route: str, **body: object) -> None:
        reply = await self._request("POST", route, body, self._keys.admin or self._keys.api)
        if b'"success":false' in reply.replace(b" ", b""):
            raise Refusal(f"/{route}: {self._quote(reply)}")

    async def _request(self, method: str, route: str, body: dict[str, Any] | None, key: str | None) -> bytes:
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        data = None if body is None else msgspec.json.encode(body)
        try:
            url = f"{self.url}/{route}"
            async with self._session.request(
                method, url, data=data, headers=headers, allow_redirects=False
            ) as response:
                reply, status = await response.read(), response.status
        except (aiohttp.ClientError, OSError) as error:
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
