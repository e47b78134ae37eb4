"""The service's listening socket and HTTP routes. docs/reference/http.md describes the routes."""

import socket
from http import HTTPStatus

import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from rollout_service.config.schema import HttpConfig
from rollout_service.errors import ConfigError, InvalidRequest, shorten
from rollout_service.protocol import MAX_ADAPTER_BYTES, MAX_ROWS_BYTES, AnyCall, PageQuery
from rollout_service.server.answers import MAX_REQUEST_BYTES, guarded, json_answer
from rollout_service.server.credentials import Credentials
from rollout_service.server.gateway import Gateway
from rollout_service.server.metrics import exposition
from rollout_service.server.overview import health_of
from rollout_service.server.redaction import PublicNames
from rollout_service.server.status_page import StatusPage

LISTEN_BACKLOG = 4096
_decode_call = msgspec.json.Decoder(AnyCall).decode


def listen(config: HttpConfig) -> socket.socket:
    """Opens the service's port."""
    try:
        family, *_, address = socket.getaddrinfo(config.host, config.port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=LISTEN_BACKLOG)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(
            f"Cannot listen on {config.host}:{config.port}: {cause}. Set http.port or http.host."
        ) from None


def url_of(listener: socket.socket, own_address: str | None = None) -> str:
    """Returns a listener's URL. One that is bound to all addresses is named by `own_address`, or else by loopback."""
    host, port = listener.getsockname()[:2]
    if host == "0.0.0.0":
        host = own_address or "127.0.0.1"
    elif host == "::":
        host = own_address or "::1"
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def application(gateway: Gateway, page: StatusPage, credentials: Credentials) -> web.Application:
    """Builds the web application. The routes that show a sample's text or change the run need the token."""
    names = PublicNames(gateway.config, only_spelled=bool(credentials.chosen))

    async def health(request: web.Request) -> web.Response:
        await gateway.refresh()
        report = health_of(gateway, authorized=credentials.admit(request))
        is_up = report["status"] in ("ok", "degraded")
        return json_answer(report, HTTPStatus.OK if is_up else HTTPStatus.SERVICE_UNAVAILABLE)

    async def metrics(request: web.Request) -> web.Response:
        await gateway.refresh()
        snapshot = gateway.latest
        if snapshot and not credentials.admit(request):
            snapshot = names.masked(snapshot)
        return web.Response(body=exposition(gateway, snapshot), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def status(_: web.Request) -> web.Response:
        return json_answer(await gateway.status())

    async def batch(request: web.Request) -> web.Response:
        query = msgspec.convert(dict(request.query), PageQuery, strict=False)
        return web.Response(body=await gateway.page(query), content_type="application/msgpack")

    async def row(request: web.Request) -> web.Response:
        prompt_id = request.query.get("prompt_id", "")
        if found := await gateway.supervisor().row(prompt_id):
            return web.Response(body=found, content_type="application/json")
        raise InvalidRequest(f"There is no prompt {shorten(prompt_id, 80)!r}.")

    async def call(request: web.Request) -> web.Response:
        if request.content_type != "application/json":
            raise InvalidRequest("A call needs the header Content-Type: application/json.")
        decoded = _decode_call(await request.read())
        return json_answer(await gateway.call(decoded))

    async def adapter(request: web.Request) -> web.Response:
        if not 0 < (request.content_length or 0) <= MAX_ADAPTER_BYTES:
            raise InvalidRequest(f"An adapter needs a Content-Length, of at most {MAX_ADAPTER_BYTES >> 30} GiB.")
        return json_answer(await gateway.supervisor().adapters.receive(request.content.iter_any()))

    async def rows(request: web.Request) -> web.Response:
        if not 0 < (request.content_length or 0) <= MAX_ROWS_BYTES:
            raise InvalidRequest(f"Rows need a Content-Length, of at most {MAX_ROWS_BYTES >> 20} MiB.")
        return json_answer(await gateway.supervisor().uploads.receive(request.content.iter_any()))

    app = web.Application(client_max_size=MAX_REQUEST_BYTES)
    app.add_routes(
        [
            web.get("/health", health),
            web.get("/metrics", metrics),
            web.get("/v1/status", guarded(status, credentials)),
            web.get("/v1/batch", guarded(batch, credentials)),
            web.get("/v1/row", guarded(row, credentials)),
            web.post("/v1/call", guarded(call, credentials)),
            web.put("/v1/adapter", guarded(adapter, credentials)),
            web.put("/v1/rows", guarded(rows, credentials)),
            *page.routes(credentials),
        ]
    )
    return app
