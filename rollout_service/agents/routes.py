"""The HTTP server that a worker's agents call. A key names one episode, and opens nothing else."""

import asyncio
import contextlib
import functools
import secrets
from collections.abc import Callable, Coroutine, Iterable, Iterator
from typing import NamedTuple

import msgspec
from aiohttp import web

from rollout_service.agents.apis import chat, messages, responses
from rollout_service.agents.apis.api import ChatApi, Event, Json
from rollout_service.agents.exchange import ApiError, ChatReply, ChatRequest, EpisodeOver
from rollout_service.errors import ConfigError

Answer = Callable[[ChatRequest], Coroutine[None, None, ChatReply]]  # it is cancelled if the client hangs up
OnRefusal = Callable[[ApiError], None]

MAX_BODY_BYTES = 2**25
MAX_BODY_BYTES_WITH_IMAGES = 2**28  # an agent sends all its screenshots with each request
PING_SECONDS = 5  # of silence in a stream, which clients and proxies may take for a dead one
_APIS: dict[str, ChatApi] = {
    "/v1/chat/completions": chat,
    "/v1/responses": responses,
    "/v1/messages": messages,
    "/v1/v1/messages": messages,  # Anthropic's SDK adds /v1 to a base_url that has it
}
_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}


class _Episode(NamedTuple):
    answer: Answer
    on_refusal: OnRefusal | None


class Routes:
    """`model` is the name that replies carry. Requests may give any."""

    def __init__(self, model: str, *, takes_images: bool = False) -> None:
        self._model = model
        self._max_body_bytes = MAX_BODY_BYTES_WITH_IMAGES if takes_images else MAX_BODY_BYTES
        self._episodes: dict[str, _Episode] = {}  # by key
        self._runner: web.AppRunner | None = None

    async def start(self, host: str) -> int:
        """Gives the port. Raises `ConfigError`."""
        application = web.Application(client_max_size=self._max_body_bytes)
        for path, api in _APIS.items():
            application.router.add_post(path, functools.partial(self._complete, api))
        application.router.add_route("*", "/{path:.*}", self._other)
        self._runner = web.AppRunner(application, handler_cancellation=True, access_log=None, shutdown_timeout=0.1)
        await self._runner.setup()
        try:
            await web.TCPSite(self._runner, host, 0, backlog=4096).start()
        except OSError as error:
            raise ConfigError(f"agent.host: cannot listen on {host}: {error.strerror}.") from None
        return int(self._runner.addresses[0][1])

    @contextlib.contextmanager
    def open(self, answer: Answer, on_refusal: OnRefusal | None = None) -> Iterator[str]:
        """A key, whose requests go to `answer` until the block ends.

        `on_refusal` is told of every error that the key is given, but for `EpisodeOver`.
        """
        key = f"sk-{secrets.token_hex(24)}"
        self._episodes[key] = _Episode(answer, on_refusal)
        try:
            yield key
        finally:
            del self._episodes[key]

    async def close(self) -> None:
        if self._runner:
            await self._runner.cleanup()

    def _find(self, request: web.Request) -> _Episode | None:
        bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
        return self._episodes.get(bearer) or self._episodes.get(request.headers.get("X-Api-Key", ""))

    def _episode_of(self, request: web.Request) -> _Episode:
        if episode := self._find(request):
            return episode
        message = "The API key is not that of an open episode."
        raise ApiError(message, reason="bad_key", status=401, code="invalid_api_key")

    def _report(self, request: web.Request, error: ApiError) -> None:
        episode = self._find(request)
        if episode and episode.on_refusal and not isinstance(error, EpisodeOver):
            episode.on_refusal(error)

    def _refuse(self, api: ChatApi, request: web.Request, error: ApiError) -> web.Response:
        self._report(request, error)
        return _json(api.error(error), error.status)

    async def _complete(self, api: ChatApi, request: web.Request) -> web.StreamResponse:
        try:
            self._episode_of(request)  # before the body is read
            body, asked = await _read(api, request)
            answer = self._episode_of(request).answer
            if asked.stream:
                return await self._stream(api, request, body=body, reply=asyncio.create_task(answer(asked)))
            return _json(api.write(await answer(asked), self._model))
        except ApiError as error:
            return self._refuse(api, request, error)

    async def _stream(
        self, api: ChatApi, request: web.Request, *, body: Json, reply: asyncio.Task[ChatReply]
    ) -> web.StreamResponse:
        """The turn is sent when it is whole. An error that comes before the first ping has its own status."""
        stream = web.StreamResponse(headers=_STREAM_HEADERS)
        try:
            while not (await asyncio.wait([reply], timeout=PING_SECONDS))[0]:
                await stream.prepare(request)
                await stream.write(b": ping\n\n")
            try:
                events: Iterable[Event] = api.events(api.write(reply.result(), self._model), body)
            except ApiError as error:
                if not stream.prepared:
                    raise
                self._report(request, error)
                events = [("error", api.error(error))]
            await stream.prepare(request)
            await stream.write_eof(b"".join(map(_event, events)))
        except ConnectionError:
            pass  # the client has gone
        finally:
            reply.cancel()
        return stream

    async def _other(self, request: web.Request) -> web.Response:
        """The list of models has the fields of both makers' APIs."""
        api: ChatApi = messages if "Anthropic-Version" in request.headers else chat
        try:
            self._episode_of(request)
            if request.method != "GET" or request.path not in ("/v1/models", "/v1/v1/models"):
                message = f"{request.method} {request.path} is not supported in training."
                raise ApiError(message, reason="unknown_path", status=404)
        except ApiError as error:
            return self._refuse(api, request, error)
        as_openai = {"id": self._model, "object": "model", "created": 0, "owned_by": "rollout-service"}
        as_anthropic = {"type": "model", "display_name": self._model, "created_at": "1970-01-01T00:00:00Z"}
        return _json({"object": "list", "data": [as_openai | as_anthropic], "has_more": False})


async def _read(api: ChatApi, request: web.Request) -> tuple[Json, ChatRequest]:
    try:
        body = msgspec.json.decode(await request.read(), type=Json)
        asked = api.read(body)
    except web.HTTPRequestEntityTooLarge:
        message = f"The request has more than {request.client_max_size} bytes."
        raise ApiError(message, reason="too_large", status=413) from None
    except (msgspec.DecodeError, UnicodeError, RecursionError, web.RequestPayloadError) as error:
        raise ApiError(f"The request cannot be used: {error}.") from None
    asked.is_retry = request.headers.get("X-Stainless-Retry-Count", "0") != "0"  # both makers' SDKs send it
    return body, asked


def _json(body: Json, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")


def _event(event: Event) -> bytes:
    name, data = event
    encoded = data.encode() if isinstance(data, str) else msgspec.json.encode(data)
    return (f"event: {name}\n".encode() if name else b"") + b"data: " + encoded + b"\n\n"
