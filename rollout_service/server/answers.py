"""What all routes share: who may ask, and errors as answers."""

import contextlib
import hmac
import ipaddress
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from urllib.parse import urlsplit

import msgspec
from aiohttp import web
from aiohttp.typedefs import Middleware

from rollout_service import errors
from rollout_service.errors import InvalidRequest, RolloutError, ServiceUnavailable
from rollout_service.protocol import TOKEN_VARIABLE, Problem
from rollout_service.server.gateway import StillRunning

MAX_REQUEST_BYTES = 4 * 2**20
_STATUSES: dict[type[RolloutError], HTTPStatus] = {
    InvalidRequest: HTTPStatus.BAD_REQUEST,
    errors.WeightsRefused: HTTPStatus.UNPROCESSABLE_ENTITY,
    errors.StepGone: HTTPStatus.GONE,
    errors.PromptsExhausted: HTTPStatus.NOT_FOUND,
    errors.ClientSuperseded: HTTPStatus.CONFLICT,
    errors.WeightsNeeded: HTTPStatus.CONFLICT,
}
Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


def is_authorized(request: web.Request, token: str | None) -> bool:
    given = request.headers.get("Authorization", "").encode(errors="replace")
    return not token or hmac.compare_digest(given, f"Bearer {token}".encode())


def local_only(own_host: str, token: str | None) -> list[Middleware]:
    """Without a token, only the loopback address guards a service, and any web page can have a browser call that."""

    @web.middleware
    async def refuse_foreign(request: web.Request, handler: Handler) -> web.StreamResponse:
        host = request.headers.get("Host", "localhost")
        origin = request.headers.get("Origin")
        if _is_local(host, own_host) and origin in (None, f"http://{host}", f"https://{host}"):
            return await handler(request)
        message = f"The request's Host or Origin is not this service's. To serve others, set {TOKEN_VARIABLE}."
        return _problem(InvalidRequest(message), HTTPStatus.FORBIDDEN)

    return [] if token else [refuse_foreign]


def _is_local(host: str, own_host: str) -> bool:
    """Any port will do, since a tunnel has its own."""
    with contextlib.suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or ""
        return name in ("localhost", own_host.lower()) or ipaddress.ip_address(name).is_loopback
    return False


def guarded(handler: Handler, token: str | None) -> Handler:
    """Asks for the token, and turns errors into answers that the client raises as the same type."""

    async def handle(request: web.Request) -> web.StreamResponse:
        if not is_authorized(request, token):
            message = f"The token is missing or wrong. Set {TOKEN_VARIABLE}, or pass token=."
            return _problem(InvalidRequest(message), HTTPStatus.UNAUTHORIZED)
        try:
            return await handler(request)
        except StillRunning:
            return json_answer(None, HTTPStatus.ACCEPTED)
        except (msgspec.DecodeError, RecursionError, UnicodeError, web.RequestPayloadError) as error:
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
    return json_answer(Problem.of(error), status)


def json_answer(body: object, status: HTTPStatus = HTTPStatus.OK) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")
