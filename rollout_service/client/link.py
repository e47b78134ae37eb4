"""HTTP to the service. Every request is short and safe to repeat, so the link can ride out a restart."""

import functools
import http.client
import math
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import urlencode, urlsplit

import msgspec

from rollout_service import wire
from rollout_service.errors import InvalidRequest, RolloutError, ServiceUnavailable, describe
from rollout_service.protocol import Call, Page, PageQuery, Problem

T = TypeVar("T")
SOCKET_SECONDS = 30


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.cancelled: Callable[[], bool] = lambda: False


_this_thread = _ThisThread()


def calls_stop_on(event: threading.Event) -> None:
    _this_thread.cancelled = event.is_set


class Link:
    def __init__(self, url: str, token: str | None, reconnect_seconds: float) -> None:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
            raise InvalidRequest("The service's address should look like http://127.0.0.1:8080.")
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        self._open = functools.partial(kind, parts.netloc)
        self.url, self._prefix, self._reconnect_seconds = parts.geturl(), parts.path.rstrip("/"), reconnect_seconds
        self._headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {token}"} if token else {})
        self.check_alive: Callable[[], None] = lambda: None  # for a service that this process started
        self.local_address = "127.0.0.1"
        self.closed = False

    def get(self, route: str, kind: type[T], deadline: float | None = None) -> T:
        return msgspec.json.decode(self._request(route, None, deadline), type=kind)

    def page(self, query: PageQuery, deadline: float | None) -> Page:
        fields = {name: value for name, value in msgspec.structs.asdict(query).items() if value is not None}
        return wire.decode(self._request(f"/v1/batch?{urlencode(fields)}", None, deadline), Page)

    def call(self, call: Call, kind: Any = None, deadline: float | None = None) -> Any:
        return msgspec.json.decode(self._request("/v1/call", msgspec.json.encode(call), deadline), type=kind)

    def _request(self, route: str, body: bytes | None, deadline: float | None) -> bytes:
        """Without a deadline, a service that says it is starting is waited for: its start has a deadline itself."""
        heard_at = time.monotonic()
        while True:
            if self.closed or _this_thread.cancelled():
                raise ServiceUnavailable("The client has been closed, or the call cancelled.")
            give_up_at = heard_at + self._reconnect_seconds if deadline is None else deadline
            try:
                status, reply = self._exchange(route, body, min(max(give_up_at - time.monotonic(), 5), SOCKET_SECONDS))
            except (OSError, http.client.HTTPException) as error:
                self.check_alive()
                cause = describe(error)
            else:
                if status == 200:
                    return reply
                if status == 202:
                    heard_at = time.monotonic()
                    continue
                problem = _problem_in(status, reply)
                if isinstance(problem, ServiceUnavailable):
                    give_up_at = math.inf if deadline is None else deadline
                    heard_at = time.monotonic()
                elif status not in (502, 503, 504):  # those come from a proxy whose service is restarting
                    raise problem
                cause = str(problem)
            if time.monotonic() >= give_up_at:
                raise ServiceUnavailable(f"The service at {self.url} did not answer in time. Last seen: {cause}")
            time.sleep(0.1)

    def _exchange(self, route: str, body: bytes | None, timeout: float) -> tuple[int, bytes]:
        connection = self._open(timeout=timeout)
        try:
            connection.request("GET" if body is None else "POST", self._prefix + route, body, self._headers)
            self.local_address = connection.sock.getsockname()[0]
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()


def _problem_in(status: int, reply: bytes) -> RolloutError:
    try:
        return msgspec.json.decode(reply, type=Problem).exception()
    except msgspec.DecodeError:
        return RolloutError(f"The address answered {status}, not as a rollout service does: {reply[:100]!r}")
