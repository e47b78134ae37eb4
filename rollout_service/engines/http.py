"""HTTP/1.1 to one server, on llhttp. It is here for its CPU cost, which docs/measurements.md sets beside aiohttp's."""

import asyncio
import itertools
import ssl
import time
from urllib.parse import urlsplit

import httptools

IDLE_SECONDS = 2  # SGLang drops an idle connection at 5 s, and a request must not race that
# Routed experts make a reply tens of MB, and an update ends all requests at once. Beyond its first part, a reply
# waits in the server until few others are being read.
LARGE_BODY_BYTES = 2**20
LARGE_BODIES_AT_ONCE = 2
_Answer = tuple[int, bytes]  # the status and the body


class _LargeBodies:
    """The connections that are in the middle of one. Only the first few are read."""

    def __init__(self) -> None:
        self._transports: dict[asyncio.Transport, None] = {}  # in order of arrival

    def join(self, transport: asyncio.Transport) -> None:
        if transport not in self._transports:
            self._transports[transport] = None
            if len(self._transports) > LARGE_BODIES_AT_ONCE:
                transport.pause_reading()

    def leave(self, transport: asyncio.Transport) -> None:
        if transport in self._transports:
            del self._transports[transport]
            for each in [transport, *itertools.islice(self._transports, LARGE_BODIES_AT_ONCE)]:
                if not each.is_closing():
                    each.resume_reading()


class _Connection(asyncio.Protocol):
    """One request at a time. The parser calls the methods that begin with `on_`."""

    def __init__(self, large_bodies: _LargeBodies) -> None:
        self._large_bodies = large_bodies
        self._parser = httptools.HttpResponseParser(self)
        self._answer: asyncio.Future[_Answer] | None = None
        self._body: list[bytes] = []
        self._body_bytes = 0
        self.reusable = True
        self.idle_since = 0.0

    def send(self, request: bytes) -> "asyncio.Future[_Answer]":
        self._answer = asyncio.get_running_loop().create_future()
        self._transport.write(request)
        return self._answer

    def close(self) -> None:
        self.reusable = False
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport: asyncio.Transport = transport  # type: ignore[assignment]

    def connection_lost(self, error: Exception | None) -> None:
        self._large_bodies.leave(self._transport)
        self._fail(error or ConnectionError("the server closed the connection"))

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._fail(ConnectionError(f"the answer is not HTTP: {error}"))

    def on_body(self, chunk: bytes) -> None:
        self._body.append(chunk)
        self._body_bytes += len(chunk)
        if self._body_bytes > LARGE_BODY_BYTES:
            self._large_bodies.join(self._transport)

    def on_message_complete(self) -> None:
        body = b"".join(self._body)
        self._body = []
        self._large_bodies.leave(self._transport)
        # While a large body waited, the server has been counting the connection as idle.
        self.reusable = self.reusable and self._parser.should_keep_alive() and self._body_bytes <= LARGE_BODY_BYTES
        self._body_bytes = 0
        if self._answer and not self._answer.done():
            self._answer.set_result((self._parser.get_status_code(), body))
        self._answer = None

    def _fail(self, error: Exception) -> None:
        self.reusable = False
        if self._answer and not self._answer.done():
            self._answer.set_exception(error)


class HttpPool:
    """As many connections as there are requests at once. Every failure is an `OSError`."""

    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        self._host = parts.hostname or ""
        self._port = parts.port or (443 if self._tls else 80)
        self._prefix = parts.path
        self._authority = parts.netloc
        self._idle: list[_Connection] = []  # the longest idle first
        self._large_bodies = _LargeBodies()

    async def request(self, route: str, body: bytes | None, key: str | None) -> _Answer:
        """A POST, or a GET if there is no body."""
        head = f"{'GET' if body is None else 'POST'} {self._prefix}/{route} HTTP/1.1\r\nHost: {self._authority}\r\n"
        if key:
            head += f"Authorization: Bearer {key}\r\n"
        if body is not None:
            head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n"
        connection = self._take_idle() or await self._open()
        try:
            answer = await connection.send(f"{head}\r\n".encode() + (body or b""))
        except BaseException:
            connection.close()
            raise
        connection.idle_since = time.monotonic()
        self._idle.append(connection)
        return answer

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _take_idle(self) -> _Connection | None:
        stale = time.monotonic() - IDLE_SECONDS
        while self._idle and self._idle[0].idle_since < stale:
            self._idle.pop(0).close()
        while self._idle:
            connection = self._idle.pop()
            if connection.reusable:
                return connection
            connection.close()
        return None

    async def _open(self) -> _Connection:
        loop = asyncio.get_running_loop()
        _, connection = await loop.create_connection(
            lambda: _Connection(self._large_bodies), self._host, self._port, ssl=self._tls
        )
        return connection
