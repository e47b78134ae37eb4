"""What the routes share: checking the token, and turning results and errors into HTTP answers."""

from collections.abc import Awaitable, Callable
from http import HTTPStatus

import msgspec
from aiohttp import web

from rollout_service import errors
from rollout_service.errors import InvalidRequest, RolloutError, ServiceUnavailable
from rollout_service.protocol import PROTOCOL, PROTOCOL_HEADER, TOKEN_VARIABLE, Problem
from rollout_service.server.credentials import Credentials
from rollout_service.server.gateway import StillRunning

MAX_REQUEST_BYTES = 4 * 2**20
_NO_TOKEN = (
    "The token is missing or wrong. It is found unaided only by the service's own user, on its machine. From "
    f"elsewhere, set {TOKEN_VARIABLE} to one secret for the service and its clients, or pass token=."
)
_STATUSES: dict[type[RolloutError], HTTPStatus] = {
    InvalidRequest: HTTPStatus.BAD_REQUEST,
    errors.WeightsRefused: HTTPStatus.UNPROCESSABLE_ENTITY,
    errors.StepGone: HTTPStatus.GONE,
    errors.PromptsExhausted: HTTPStatus.NOT_FOUND,
    errors.ClientSuperseded: HTTPStatus.CONFLICT,
    errors.WeightsNeeded: HTTPStatus.CONFLICT,
}
Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


def guarded(handler: Handler, credentials: Credentials | None) -> Handler:
    """Wraps a handler, and turns its errors into answers that the client raises as the same type.

    With `credentials`, a request that has no token is refused.
    """

    async def handle(request: web.Request) -> web.StreamResponse:
        if credentials and not credentials.admit(request):
            return _problem(InvalidRequest(_NO_TOKEN), HTTPStatus.UNAUTHORIZED)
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
    headers = {"Content-Type": "application/json", PROTOCOL_HEADER: PROTOCOL}
    return web.Response(body=msgspec.json.encode(body), status=status, headers=headers)
