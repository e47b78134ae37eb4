"""The client's HTTP link to the service. Every request is short and safe to retry, so it can outlast a restart."""

import contextlib
import copy
import http.client
import math
import os
import threading
import time
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar
from urllib.parse import urlencode

import msgspec

from rollout_service import clock, protocol, wire
from rollout_service.client.address import Address, link_to
from rollout_service.client.token_files import token_at
from rollout_service.errors import (
    PromptsExhausted,
    RolloutError,
    ServiceUnavailable,
    WeightsRefused,
    describe,
    error_named,
)
from rollout_service.protocol import MAX_ADAPTER_BYTES, Call, Page, PageQuery, Problem, token_from_environment

T = TypeVar("T")
SOCKET_SECONDS = 30
MIN_SOCKET_SECONDS = 5  # so that a call at its deadline still gets one fair try
RETRY_SECONDS = 0.1
WATCH_SECONDS = 3
_ASKED_FIRST = ("/v1/status", "/page/overview")  # by a client, and by an operator's command
# Each thread has its own value. Its requests give up once that event is set.
cancellation: ContextVar[threading.Event | None] = ContextVar("cancellation", default=None)


class Link:
    """Makes a client's requests. They raise the service's errors, or `ServiceUnavailable` after `reconnect_seconds`.

    Without a `token`, each request has that of the user's own service at the address, or else the one in the printed
    link or the environment.
    """

    def __init__(self, url: str | os.PathLike[str], token: str | None, reconnect_seconds: float) -> None:
        self._address = Address(url)
        self._reconnect_seconds = reconnect_seconds
        self._token = token
        self._fallback_token = self._address.token or token_from_environment()
        self.check_alive: Callable[[], None] = lambda: None  # for a service that this process started
        self.local_address = "127.0.0.1"  # from which the service was last reached
        self.page_link: str | None = None  # with the token, once that of the user's own service has been found
        self.closed = False
        self._knows_ending = False  # whether the trainer has been told of `_ending`
        self._ending: RolloutError | None = None

    @property
    def url(self) -> str:
        return self._address.url

    def watch_for_the_end(self) -> None:
        """Polls the service in a thread, so that the trainer learns why a run ended even if the service has exited."""
        threading.Thread(target=_watch, args=(weakref.ref(self),), name="rollout-service", daemon=True).start()

    def look_for_the_end(self) -> None:
        """Notes why the run has ended, if it has, for a later call that finds the service gone."""
        knew_before = self._knows_ending  # a call may meet the ending while this older answer is on its way
        try:
            ending = _ending_in(msgspec.json.decode(self._exchange("/health", None, SOCKET_SECONDS)[1]))
        except (OSError, http.client.HTTPException, ValueError, LookupError, TypeError):
            return
        run_again = ending is None or (self._ending is not None and str(ending) != str(self._ending))
        if knew_before and run_again:
            self._knows_ending = False
        self._ending = ending

    def _raise_missed_ending(self) -> None:
        """Raises the error that ended the run, once. A trainer that calls again is waiting for a restart."""
        if self._ending and not self._knows_ending:
            self._knows_ending = True
            raise self._ending from None

    def get(self, route: str, kind: type[T], deadline: float | None = None) -> T:
        return msgspec.json.decode(self._request(route, None, deadline), type=kind)

    def page(self, query: PageQuery, deadline: float | None) -> Page:
        fields = {name: value for name, value in msgspec.structs.asdict(query).items() if value is not None}
        return wire.decode(self._request(f"/v1/batch?{urlencode(fields)}", None, deadline), Page)

    def row(self, prompt_id: str) -> wire.Row:
        """Fetches a prompt's row. It works after `close` too, since a batch may outlive its client."""
        link = copy.copy(self)
        link.closed = False
        return link.get(f"/v1/row?{urlencode({'prompt_id': prompt_id})}", wire.Row)

    def call(self, call: Call, kind: Any = None, deadline: float | None = None) -> Any:
        """Makes a call, and returns its answer decoded as the type `kind`."""
        return msgspec.json.decode(self._request("/v1/call", msgspec.json.encode(call), deadline), type=kind)

    def upload_adapter(self, data: bytes) -> str:
        """Uploads a LoRA adapter, and returns the name by which a `SetWeights` refers to it."""
        if len(data) > MAX_ADAPTER_BYTES:
            raise WeightsRefused(f"An adapter may have at most {MAX_ADAPTER_BYTES >> 30} GiB.")
        return msgspec.json.decode(self._request("/v1/adapter", data, None, method="PUT"), type=str)

    def upload_rows(self, data: bytes) -> str:
        """Uploads rows, and returns the name by which an `AddRows` refers to them."""
        return msgspec.json.decode(self._request("/v1/rows", data, None, method="PUT"), type=str)

    def _request(self, route: str, body: bytes | None, deadline: float | None, *, method: str = "POST") -> bytes:
        """Retries a request until it is answered, and returns the answer's body.

        Without a `deadline`, it waits for as long as the service says that it is starting, which has its own timeout.
        """
        heard_at = clock.now()
        cancelled = cancellation.get()
        while True:
            if self.closed or (cancelled and cancelled.is_set()):
                raise ServiceUnavailable("The client has been closed, or the call cancelled.")
            give_up_at = heard_at + self._reconnect_seconds if deadline is None else deadline
            timeout = min(max(give_up_at - clock.now(), MIN_SOCKET_SECONDS), SOCKET_SECONDS)
            try:
                status, reply = self._exchange(route, body, timeout, method=method)
            except (OSError, http.client.HTTPException) as error:
                self.check_alive()
                if not isinstance(error, TimeoutError):
                    self._raise_missed_ending()
                cause = describe(error)
            else:
                if status == 200:
                    return reply
                if status == 202:  # the call is still running
                    heard_at = clock.now()
                    continue
                problem = _problem_in(status, reply)
                if isinstance(problem, ServiceUnavailable):
                    give_up_at = math.inf if deadline is None else deadline
                    heard_at = clock.now()
                elif status not in (502, 503, 504):  # those come from a proxy whose service is restarting
                    self._knows_ending = self._knows_ending or status in (404, 500)
                    raise problem
                cause = str(problem)
            if clock.now() >= give_up_at:
                raise ServiceUnavailable(f"The service at {self.url} did not answer in time. Last seen: {cause}")
            time.sleep(RETRY_SECONDS)

    def _exchange(self, route: str, body: bytes | None, timeout: float, *, method: str = "POST") -> tuple[int, bytes]:
        """Makes one request, and returns the answer's status and body. `method` is for a request with a body."""
        while True:
            connection, prefix = self._address.open(timeout)
            with contextlib.closing(connection):
                connection.connect()
                peer = connection.sock.getpeername()[:2]
                self.local_address = own_host = connection.sock.getsockname()[0]
                token = self._token_for(peer, own_host)
                headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {token}"} if token else {})
                connection.request("GET" if body is None else method, prefix + route, body, headers)
                response = connection.getresponse()
                is_greeting = route in _ASKED_FIRST and response.status == 200
                if is_greeting and response.getheader(protocol.PROTOCOL_HEADER) != protocol.PROTOCOL:
                    raise RolloutError(
                        f"The service at {self.url} speaks another protocol than this client. "
                        "Install the same release of rollout-service on both sides."
                    )
                # A service takes connections a moment before it has written its token.
                if response.status != 401 or self._token_for(peer, own_host) == token:
                    return response.status, response.read()

    def _token_for(self, peer: tuple[str, int], own_host: str) -> str | None:
        if self._token:
            return self._token
        found = token_at(peer, own_host)
        self.page_link = found and link_to(self.url, found)
        return found or self._fallback_token


def _watch(reference: "weakref.ref[Link]") -> None:
    while (link := reference()) and not link.closed:
        link.look_for_the_end()
        del link  # so that a client that nobody holds can be collected
        time.sleep(WATCH_SECONDS)


def _ending_in(health: dict[str, Any]) -> RolloutError | None:
    if health["activity"] == "failed":
        return error_named(health["error"], health["cause"].removeprefix(f"{health['error']}: "))
    if health["activity"] == "finished" and not health["groups"]["queued"]:
        return PromptsExhausted(f"The run has ended: its last batch was step {health['next_step'] - 1}.")
    return None


def _problem_in(status: int, reply: bytes) -> RolloutError:
    try:
        return msgspec.json.decode(reply, type=Problem).exception()
    except msgspec.DecodeError:
        return RolloutError(f"The address answered {status}, not as a rollout service does: {reply[:100]!r}")
