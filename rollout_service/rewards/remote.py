"""The built-in reward that asks a server."""

import asyncio
import functools
import os
from http import HTTPStatus
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from rollout_service.errors import describe
from rollout_service.usercode.job import JobError

if TYPE_CHECKING:
    import aiohttp

BACKOFF_SECONDS = 0.25  # before the second try. The waits then grow exponentially
MAX_BACKOFF_SECONDS = 5
KEEPALIVE_SECONDS = 2  # short, so that we drop an idle connection before its server does
_WORTH_ANOTHER_TRY = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)  # as is any server error


async def remote(
    completion: str,
    prompt: Any,
    metadata: dict[str, Any],
    finish_reason: str,
    url: Annotated[str, Field(pattern=r"^https?://[^/@]+(/.*)?$")],
    answer: Any = None,
    tries: Annotated[int, Field(ge=1)] = 3,
    seconds: Annotated[float, Field(gt=0)] = 15,
    token_variable: str | None = None,
) -> Any:
    """Posts the sample as JSON, and gives what the server answers: a number, or an object with `reward`."""
    import aiohttp  # here, so that the processes of other rewards need not load it

    headers = _authorization(token_variable)
    body = {
        "completion": completion,
        "prompt": prompt,
        "answer": answer,
        "metadata": metadata,
        "finish_reason": finish_reason,
    }
    for tried in range(tries):
        await asyncio.sleep(min(BACKOFF_SECONDS * (2**tried - 1), MAX_BACKOFF_SECONDS))
        try:
            session = _session(asyncio.get_running_loop())
            async with asyncio.timeout(seconds), session.post(url, json=body, headers=headers) as response:
                if response.status == HTTPStatus.OK:
                    return await response.json(content_type=None)
                cause = f"the status {response.status}"
                if response.status < HTTPStatus.INTERNAL_SERVER_ERROR and response.status not in _WORTH_ANOTHER_TRY:
                    break
        except TimeoutError:
            cause = f"no answer within {seconds:g} s"
        except aiohttp.ClientError as error:
            cause = describe(error)
    raise JobError(f"asked its server {tried + 1} times, and last got {cause}")


def _authorization(token_variable: str | None) -> dict[str, str]:
    if not token_variable:
        return {}
    token = os.environ.get(token_variable)
    if not token:
        raise JobError(f"needs the environment variable {token_variable}, which is not set")
    return {"Authorization": f"Bearer {token.strip()}"}


@functools.cache
def _session(_: asyncio.AbstractEventLoop) -> "aiohttp.ClientSession":
    """One for each event loop. It does not limit its connections, since the pool limits the calls."""
    import aiohttp

    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEPALIVE_SECONDS))
