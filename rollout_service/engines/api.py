"""Requests to an engine's server, with its keys, and its HTTP errors as `EngineFault` or `Refusal`."""

import os
from dataclasses import dataclass, field
from typing import Any

import msgspec

from rollout_service.engines import variables
from rollout_service.engines.errors import EngineFault, Refusal
from rollout_service.engines.http import HttpPool
from rollout_service.errors import describe, shorten

_QUOTED_CHARACTERS = 400


@dataclass(frozen=True)
class Keys:
    """A server's bearer tokens: `admin` for the routes that pause it or change its weights, and `api` for the rest."""

    api: str | None = field(default=None, repr=False)
    admin: str | None = field(default=None, repr=False)

    @classmethod
    def from_environment(cls) -> "Keys":
        """Those of attached servers."""
        return cls(
            api=os.environ.get(variables.API_KEY, "").strip() or None,
            admin=os.environ.get(variables.ADMIN_KEY, "").strip() or None,
        )

    def scrub(self, text: str) -> str:
        """For a log or an error. SGLang prints its keys among its settings."""
        for key in filter(None, (self.api, self.admin)):
            text = text.replace(key, "***")
        return text


class Api:
    """One server. Routes are given without their leading slash."""

    def __init__(self, url: str, keys: Keys) -> None:
        self.url = url
        self._keys = keys
        self._pool = HttpPool(url)

    def close(self) -> None:
        self._pool.close()

    async def post(self, route: str, body: dict[str, object]) -> bytes:
        return await self._request(route, msgspec.json.encode(body), self._keys.api)

    async def get(self, route: str) -> dict[str, Any]:
        try:
            return msgspec.json.decode(await self._request(route, None, self._keys.api), type=dict[str, Any])
        except msgspec.DecodeError:
            raise EngineFault(f"/{route} did not answer as SGLang does") from None

    async def control(self, route: str, **body: object) -> bytes:
        """Posts to a route that needs the admin key. SGLang may report a refusal with the status 200."""
        reply = await self._request(route, msgspec.json.encode(body), self._keys.admin or self._keys.api)
        if b'"success":false' in reply.replace(b" ", b""):
            raise Refusal(f"/{route}: {self._quote(reply)}")
        return reply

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
        return shorten(self._keys.scrub(reply.decode(errors="replace")), _QUOTED_CHARACTERS)
