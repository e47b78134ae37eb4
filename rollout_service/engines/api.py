"""The HTTP client for an engine's server. It sends the keys, and raises errors as `EngineFault` or `Refusal`."""

import asyncio
import functools
import os
from dataclasses import dataclass, field
from typing import Any, Self

import aiohttp
import msgspec
from yarl import URL

from rollout_service.config.engines.base import EngineConfig
from rollout_service.engines.errors import EngineFault, Refusal
from rollout_service.errors import describe, shorten

KEY_VARIABLE = "_ROLLOUT_ENGINE_KEY"  # gives a started server its key, unless its command names another variable
IDLE_SECONDS = 2  # servers drop an idle connection at 5 s, and a request must not race that
SLOW_TO_PARSE_BYTES = 2**17  # about half a millisecond
# Routed experts make a reply tens of MB, and an update ends all requests at once. Beyond its first part, a reply
# waits in the server until few others are being read.
LARGE_BODY_BYTES = 2**20
LARGE_BODIES_AT_ONCE = 2
_QUOTED_CHARACTERS = 400
_closing: set[asyncio.Task[None]] = set()


@dataclass(frozen=True)
class Keys:
    """A server's bearer tokens: `admin` for the routes that pause it or change its weights, and `api` for the rest."""

    api: str | None = field(default=None, repr=False)
    admin: str | None = field(default=None, repr=False)

    @classmethod
    def of(cls, kind: EngineConfig | type[EngineConfig]) -> Self:
        """Reads the keys of a kind's attached servers from this process's environment."""
        return cls(*(os.environ.get(name, "").strip() or None for name in kind.key_variables))

    def scrub(self, text: str) -> str:
        """Hides the keys in a log line or an error, since a server may print them among its settings."""
        for key in filter(None, (self.api, self.admin)):
            text = text.replace(key, "***")
        return text


class Api:
    """The client for one server, with a connection for each open request. Routes have no leading slash.

    `key_advice` says what to do if the server refuses the keys.
    """

    def __init__(self, url: str, keys: Keys, key_advice: str = "") -> None:
        self.url = url
        self.keys = keys
        self.keep_alive = True  # whether connections stay open for later requests
        self._key_advice = key_advice
        self._url_of = functools.cache(lambda route: URL(f"{url}/{route}"))
        self._session: aiohttp.ClientSession | None = None
        self._open = 0
        self._reading_large = asyncio.Semaphore(LARGE_BODIES_AT_ONCE)
        self._parsing = asyncio.Lock()

    def close(self) -> None:
        """Closes the connections once no request is open, so that last aborts still reach the server."""
        self.keep_alive = False
        if self._session and not self._open:
            task = asyncio.create_task(self._session.close())
            _closing.add(task)
            task.add_done_callback(_closing.discard)
            self._session = None

    async def get(self, route: str) -> dict[str, Any]:
        try:
            return msgspec.json.decode(await self.request(route, None, self.keys.api), type=dict[str, Any])
        except msgspec.DecodeError:
            raise EngineFault(f"/{route} did not answer with a JSON object") from None

    async def post(self, route: str, body: dict[str, object]) -> bytes:
        return await self.request(route, msgspec.json.encode(body), self.keys.api)

    async def control(self, route: str, **body: object) -> bytes:
        """Posts to a route that needs the admin key."""
        return await self.request(route, msgspec.json.encode(body), self.keys.admin or self.keys.api)

    async def request(self, route: str, body: bytes | None, key: str | None) -> bytes:
        """Posts the JSON in `body`, or gets the route if there is none. Returns the reply if its status is 200."""
        data = None if body is None else aiohttp.BytesPayload(body, content_type="application/json")
        headers = {"Authorization": f"Bearer {key}"} if key else None
        session = self._session = self._session or _new_session()
        method = "GET" if body is None else "POST"
        url = self._url_of(route)
        self._open += 1
        try:
            async with session.request(method, url, data=data, headers=headers, allow_redirects=False) as response:
                is_small = (response.content_length or LARGE_BODY_BYTES) < LARGE_BODY_BYTES
                reply = await (response.read() if is_small else self._read_large(response))
        except (aiohttp.ClientError, OSError) as error:
            raise EngineFault(f"{self.url}/{route}: {self.keys.scrub(describe(error))}") from None
        finally:
            self._open -= 1
            if not self.keep_alive:
                self.close()
        if response.status != 200:
            raise self.error_for(route, response.status, reply)
        if len(reply) > SLOW_TO_PARSE_BYTES:
            # Long samples often end together. One is parsed in each pass of the loop, so that all else goes on.
            async with self._parsing:
                await asyncio.sleep(0)
        return reply

    def error_for(self, route: str, status: int, reply: bytes) -> Refusal | EngineFault:
        """Returns the error for a status other than 200: a `Refusal` for 4xx, and else an `EngineFault`."""
        if status in (401, 403):
            return Refusal(f"{self.url}/{route} answered {status}. {self._key_advice}".rstrip(), status)
        if 400 <= status < 500:
            return Refusal(f"/{route} answered {status}: {self.quote(reply)}", status)
        return EngineFault(f"{self.url}/{route} answered {status}: {self.quote(reply)}")

    def quote(self, reply: bytes) -> str:
        """Returns the start of a reply for an error message, without the keys."""
        return shorten(self.keys.scrub(reply.decode(errors="replace")), _QUOTED_CHARACTERS)

    async def _read_large(self, response: aiohttp.ClientResponse) -> bytes:
        """Reads a body that is large or of unknown length."""
        try:
            first = await response.content.readexactly(LARGE_BODY_BYTES)
        except asyncio.IncompleteReadError as whole:
            return whole.partial
        if response.connection and response.connection.protocol is not None:
            response.connection.protocol.force_close()  # no reuse: while the body waits, the server counts it as idle
        async with self._reading_large:
            return b"".join([first, *[part async for part in response.content.iter_any()]])


def _new_session() -> aiohttp.ClientSession:
    """Returns a session without limits, timeouts, cookies or compression, each of which would cost CPU per request."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_SECONDS),
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent"),
        auto_decompress=False,
    )
