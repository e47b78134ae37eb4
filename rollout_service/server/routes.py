"""The routes. docs/http.md describes them."""

import hmac
import ipaddress
import socket
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from pathlib import Path

import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from rollout_service import errors
from rollout_service.config.schema import HttpConfig
from rollout_service.core.stats import ShownGroup
from rollout_service.errors import ConfigError, InvalidRequest, RolloutError, ServiceUnavailable
from rollout_service.protocol import MAX_ADAPTER_BYTES, TOKEN_VARIABLE, AnyCall, PageQuery, Problem
from rollout_service.server.gateway import Gateway, StillRunning
from rollout_service.server.health import health_of
from rollout_service.server.metrics import exposition
from rollout_service.server.overview import overview_of

MAX_REQUEST_BYTES = 4 * 2**20
LISTEN_BACKLOG = 4096
_STATUSES: dict[type[RolloutError], HTTPStatus] = {
    InvalidRequest: HTTPStatus.BAD_REQUEST,
    errors.WeightsRefused: HTTPStatus.UNPROCESSABLE_ENTITY,
    errors.StepGone: HTTPStatus.GONE,
    errors.PromptsExhausted: HTTPStatus.NOT_FOUND,
    errors.ClientSuperseded: HTTPStatus.CONFLICT,
    errors.WeightsNeeded: HTTPStatus.CONFLICT,
}
_PAGE_FOLDER = Path(__file__).with_name("page")
_PAGE_HEADERS = {"Content-Security-Policy": "default-src 'self'; img-src data:", "Cache-Control": "no-cache"}
_decode_call = msgspec.json.Decoder(AnyCall).decode
_Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


def listen(config: HttpConfig, token: str | None) -> socket.socket:
    """Opens the service's port. Without a token, only a loopback address is allowed."""
    try:
        family, *_, address = socket.getaddrinfo(config.host, config.port, type=socket.SOCK_STREAM)[0]
        if not token and not ipaddress.ip_address(address[0]).is_loopback:
            raise ConfigError(
                f"http.host: {config.host} is reachable from other machines, so the trainer's routes need a token. "
                f"Set {TOKEN_VARIABLE} to a secret, for the service and for the trainer."
            )
        return socket.create_server(address, family=family, backlog=LISTEN_BACKLOG)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(
            f"Cannot listen on {config.host}:{config.port}: {cause}. Set http.port or http.host."
        ) from None


def url_of(listener: socket.socket, own_address: str | None = None) -> str:
    """A listener on all addresses is named by `own_address`, or else by loopback."""
    host, port = listener.getsockname()[:2]
    if host == "0.0.0.0":
        host = own_address or "127.0.0.1"
    elif host == "::":
        host = own_address or "::1"
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def application(gateway: Gateway, token: str | None) -> web.Application:
    """All routes. Those that show a sample's text or change the run need the token, if there is one."""

    async def health(request: web.Request) -> web.Response:
        await gateway.refresh()
        report = health_of(gateway, authorized=_authorized(request, token))
        is_up = report["status"] in ("ok", "degraded")
        return _json(report, HTTPStatus.OK if is_up else HTTPStatus.SERVICE_UNAVAILABLE)

    async def metrics(_: web.Request) -> web.Response:
        await gateway.refresh()
        return web.Response(body=exposition(gateway), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def overview(request: web.Request) -> web.Response:
        return _json(overview_of(gateway, authorized=_authorized(request, token)))

    async def recent(_: web.Request) -> web.Response:
        return _json([_shown(group) for group in await gateway.shown_groups()])

    async def status(_: web.Request) -> web.Response:
        return _json(await gateway.status())

    async def batch(request: web.Request) -> web.Response:
        query = msgspec.convert(dict(request.query), PageQuery, strict=False)
        return web.Response(body=await gateway.page(query), content_type="application/msgpack")

    async def row(request: web.Request) -> web.Response:
        return web.Response(body=gateway.row(request.query.get("prompt_id", "")), content_type="application/json")

    async def call(request: web.Request) -> web.Response:
        if request.content_type != "application/json":  # which a web page cannot send to another origin unasked
            raise InvalidRequest("A call needs the header Content-Type: application/json.")
        decoded = _decode_call(await request.read())
        return _json(await gateway.call(decoded))

    async def adapter(request: web.Request) -> web.Response:
        if not 0 < (request.content_length or 0) <= MAX_ADAPTER_BYTES:
            raise InvalidRequest(f"An adapter needs a Content-Length, of at most {MAX_ADAPTER_BYTES >> 30} GiB.")
        return _json(await gateway.receive_adapter(request.content.iter_any()))

    app = web.Application(client_max_size=MAX_REQUEST_BYTES)
    app.add_routes(
        [
            web.get("/health", health),
            web.get("/metrics", metrics),
            web.get("/v1/status", _guarded(status, token)),
            web.get("/v1/batch", _guarded(batch, token)),
            web.get("/v1/row", _guarded(row, token)),
            web.post("/v1/call", _guarded(call, token)),
            web.put("/v1/adapter", _guarded(adapter, token)),
            web.get("/", _page_file("index.html")),
            web.get("/page/page.css", _page_file("page.css")),
            web.get("/page/page.js", _page_file("page.js")),
            web.get("/page/chart.js", _page_file("chart.js")),
            web.get("/page/overview", overview),
            web.get("/page/recent", _guarded(recent, token)),
        ]
    )
    return app


def _page_file(name: str) -> _Handler:
    async def handle(_: web.Request) -> web.StreamResponse:
        return web.FileResponse(_PAGE_FOLDER / name, headers=_PAGE_HEADERS)

    return handle


def _shown(group: ShownGroup) -> dict[str, object]:
    """The group, with only those fields of its samples that the page shows."""
    samples = [
        {"reward": each.reward, "tokens": each.tokens, "finish_reason": each.finish_reason, "excerpt": each.excerpt}
        for each in group.samples
    ]
    return msgspec.structs.asdict(group) | {"samples": samples}


def _authorized(request: web.Request, token: str | None) -> bool:
    given = request.headers.get("Authorization", "").encode(errors="replace")
    return not token or hmac.compare_digest(given, f"Bearer {token}".encode())


def _guarded(handler: _Handler, token: str | None) -> _Handler:
    """Asks for the token, and turns errors into answers that the client raises as the same type."""

    async def handle(request: web.Request) -> web.StreamResponse:
        if not _authorized(request, token):
            message = f"The token is missing or wrong. Set {TOKEN_VARIABLE}, or pass token=."
            return _problem(InvalidRequest(message), HTTPStatus.UNAUTHORIZED)
        try:
            return await handler(request)
        except StillRunning:
            return _json(None, HTTPStatus.ACCEPTED)
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            message = f"Malformed request: {errors.shorten(str(error), 200)}"
            return _problem(InvalidRequest(message), HTTPStatus.BAD_REQUEST)
        except web.HTTPRequestEntityTooLarge:
            message = f"A request may have at most {MAX_REQUEST_BYTES >> 20} MiB."
            return _problem(InvalidRequest(message), HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
        except ServiceUnavailable as error:  # a subclass's name would mean nothing to the client
            return _problem(ServiceUnavailable(str(error)), HTTPStatus.SERVICE_UNAVAILABLE)
        except RolloutError as error:
            return _problem(error, _STATUSES.get(type(error), HTTPStatus.INTERNAL_SERVER_ERROR))

    return handle


def _problem(error: RolloutError, status: HTTPStatus) -> web.Response:
    return _json(Problem.of(error), status)


def _json(body: object, status: HTTPStatus = HTTPStatus.OK) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")
