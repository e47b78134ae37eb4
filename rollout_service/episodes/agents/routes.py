"""The HTTP server whose chat APIs a worker's agents call. An API key opens one episode, and nothing else."""

import asyncio
import contextlib
import itertools
import secrets
from collections.abc import Callable, Coroutine, Iterable, Iterator
from typing import NamedTuple

import msgspec
from aiohttp import web

from rollout_service.episodes.agents.apis import chat, messages, responses
from rollout_service.episodes.agents.apis.api import ChatApi, Event, Json
from rollout_service.episodes.agents.exchange import ApiError, ChatReply, ChatRequest, EpisodeOver
from rollout_service.errors import ConfigError
from rollout_service.model.messages import MAX_ARGUMENTS_DEPTH, is_deeper_than, without_lone_surrogates

Answer = Callable[[ChatRequest], Coroutine[None, None, ChatReply]]  # it is cancelled if the client hangs up
OnRefusal = Callable[[ApiError], None]

MAX_BODY_BYTES = 2**25
MAX_BODY_BYTES_WITH_IMAGES = 2**28  # an agent sends all its screenshots with each request
MAX_BODY_DEPTH = MAX_ARGUMENTS_DEPTH + 20
PING_SECONDS = 5  # of silence in a stream, which clients and proxies may take for a dead one
_APIS: dict[str, ChatApi] = {
    "/v1/chat/completions": chat,
    "/v1/responses": responses,
    "/v1/messages": messages,
    "/v1/v1/messages": messages,  # Anthropic's SDK adds /v1 to a base_url that has it
    "/v1/responses/input_tokens": responses,
    "/v1/messages/count_tokens": messages,
    "/v1/v1/messages/count_tokens": messages,
}
_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}


class _Episode(NamedTuple):
    answer: Answer
    on_refusal: OnRefusal | None
    given: responses.GivenItems


class _Stream:
    """The server-sent events of one reply."""

    def __init__(self, request: web.Request) -> None:
        self.response = web.StreamResponse(headers=_STREAM_HEADERS)
        self._request = request
        self._numbers = itertools.count()

    async def ping(self, events: Iterable[Event]) -> None:
        await self.response.prepare(self._request)
        await self.response.write(b"".join(map(self._encoded, events)) or b": ping\n\n")

    async def end(self, events: Iterable[Event]) -> None:
        await self.response.prepare(self._request)
        await self.response.write_eof(b"".join(map(self._encoded, events)))

    def _encoded(self, event: Event) -> bytes:
        name, data = event
        if isinstance(data, dict) and "sequence_number" in data:
            data = data | {"sequence_number": next(self._numbers)}
        encoded = data.encode() if isinstance(data, str) else msgspec.json.encode(data)
        return (f"event: {name}\n".encode() if name else b"") + b"data: " + encoded + b"\n\n"


class Routes:
    """The server of the chat APIs. Its replies carry the name `model`, whichever model a request names."""

    def __init__(self, model: str, *, takes_images: bool = False) -> None:
        self._model = model
        self._max_body_bytes = MAX_BODY_BYTES_WITH_IMAGES if takes_images else MAX_BODY_BYTES
        self._episodes: dict[str, _Episode] = {}  # by key
        self._runner: web.AppRunner | None = None

    async def start(self, host: str) -> int:
        """Listens on a free port of this host, and returns the port. Raises `ConfigError`."""
        application = web.Application(client_max_size=self._max_body_bytes)
        application.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(application, handler_cancellation=True, access_log=None, shutdown_timeout=0.1)
        await self._runner.setup()
        try:
            await web.TCPSite(self._runner, host, 0, backlog=4096).start()
        except OSError as error:
            raise ConfigError(f"agent.host: cannot listen on {host}: {error.strerror}.") from None
        return int(self._runner.addresses[0][1])

    @contextlib.contextmanager
    def open(self, answer: Answer, on_refusal: OnRefusal | None = None) -> Iterator[str]:
        """Yields a new API key, whose requests go to `answer` until the block ends.

        `on_refusal` is called with every error that those requests get, but for `EpisodeOver`.
        """
        key = f"sk-{secrets.token_hex(24)}"
        self._episodes[key] = _Episode(answer, on_refusal, responses.GivenItems())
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

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        """Answers any request, or refuses it in the words of its API."""
        api = _APIS.get(request.path) if request.method == "POST" else None
        try:
            given = self._episode_of(request).given
            return await self._answer(api, request, given) if api else self._models(request)
        except ApiError as error:
            self._report(request, error)
            api = api or (messages if "Anthropic-Version" in request.headers else chat)
            return _json(api.error(error), error.status)

    async def _answer(self, api: ChatApi, request: web.Request, given: responses.GivenItems) -> web.StreamResponse:
        body, asked = await _read(api, request, given)
        answering = self._episode_of(request).answer(asked)  # the episode may have ended since
        if asked.only_counts:
            kind = {"object": "response.input_tokens"} if api is responses else {}
            return _json({**kind, "input_tokens": (await answering).prompt_tokens})
        if body.get("stream"):
            return await self._stream(api, request, body=body, reply=asyncio.create_task(answering), given=given)
        written = api.write(await answering, self._model)
        given.add(written)
        return _json(written)

    async def _stream(
        self,
        api: ChatApi,
        request: web.Request,
        *,
        body: Json,
        reply: asyncio.Task[ChatReply],
        given: responses.GivenItems,
    ) -> web.StreamResponse:
        """Streams pings until the turn is whole, then the turn. An error before any ping keeps its HTTP status."""
        stream = _Stream(request)
        blank: Json = {}  # what the stream has begun with, under an id of its own
        pings = itertools.count(1)
        try:
            while not (await asyncio.wait([reply], timeout=PING_SECONDS))[0]:
                if not blank:
                    blank = api.write(ChatReply(id=secrets.token_hex(12)), self._model)
                    await stream.ping(api.opening(blank))
                await stream.ping(api.ping(blank, next(pings)))
            try:
                written = api.write(reply.result(), self._model)
            except ApiError as error:
                if not blank:
                    raise
                self._report(request, error)
                await stream.end(api.failure(blank, error))
            else:
                given.add(written, streamed_as=blank.get("id"))
                if blank:
                    await stream.end(api.events(written | {"id": blank["id"]}, body))
                else:
                    await stream.end([*api.opening(written), *api.events(written, body)])
        except ConnectionError:
            pass  # the client has gone
        finally:
            reply.cancel()
        return stream.response

    def _models(self, request: web.Request) -> web.Response:
        """Lists the models, with the fields of both OpenAI's and Anthropic's APIs, and refuses any other path."""
        if request.method != "GET" or request.path not in ("/v1/models", "/v1/v1/models"):
            message = f"{request.method} {request.path} is not supported in training."
            raise ApiError(message, reason="unknown_path", status=404)
        as_openai = {"id": self._model, "object": "model", "created": 0, "owned_by": "rollout-service"}
        as_anthropic = {"type": "model", "display_name": self._model, "created_at": "1970-01-01T00:00:00Z"}
        return _json({"object": "list", "data": [as_openai | as_anthropic], "has_more": False})


async def _read(api: ChatApi, request: web.Request, given: responses.GivenItems) -> tuple[Json, ChatRequest]:
    try:
        if (request.content_length or 0) > request.client_max_size:
            raise _too_large(request.client_max_size, "bytes")
        body = _decoded(await request.read())
        if is_deeper_than(body, MAX_BODY_DEPTH):
            raise ApiError(f"The request is nested more than {MAX_BODY_DEPTH} deep.")
        given.resolve(body)
        asked = api.read(body)
    except web.HTTPRequestEntityTooLarge:
        raise _too_large(request.client_max_size, "bytes") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError, web.RequestPayloadError) as error:
        raise ApiError(f"The request cannot be used: {error}.") from None
    if sum(_text_length(message["content"]) for message in asked.messages) > MAX_BODY_BYTES:  # the rest is for images
        raise _too_large(MAX_BODY_BYTES, "characters of text")
    asked.is_retry = request.headers.get("X-Stainless-Retry-Count", "0") != "0"  # both makers' SDKs send it
    asked.only_counts = request.path.endswith("_tokens")
    return body, asked


def _decoded(body: bytes) -> Json:
    try:
        return msgspec.json.decode(body, type=Json)
    except (msgspec.DecodeError, UnicodeError):
        return msgspec.json.decode(without_lone_surrogates(body.decode(errors="surrogatepass")), type=Json)


def _text_length(content: str | list[Json]) -> int:
    return len(content) if isinstance(content, str) else sum(len(part.get("text", "")) for part in content)


def _too_large(limit: int, unit: str) -> ApiError:
    return ApiError(f"The request has more than {limit} {unit}.", reason="too_large", status=413)


def _json(body: Json, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")
