"""The built-in reward `remote`, which asks a server, and the retried JSON request that it shares with `judge`."""

import asyncio
import contextlib
import datetime
import email.utils
import functools
import json
import os
import re
import time
from http import HTTPStatus
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from rollout_service import clock
from rollout_service.config.variables import proxy_for
from rollout_service.errors import describe, shorten
from rollout_service.usercode.job import JobError

if TYPE_CHECKING:
    import aiohttp

BACKOFF_SECONDS = 0.25  # before the second try. The waits then grow exponentially
MAX_BACKOFF_SECONDS = 5
KEEPALIVE_SECONDS = 2  # short, so that we drop an idle connection before its server does
MAX_REPLY_BYTES = 4 * 2**20
QUOTED_CHARACTERS = 200  # of an answer that cannot be used
_WORTH_ANOTHER_TRY = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)  # as is any server error
_USER_IN_A_URL = re.compile(r"://[^/\s]*@")

Url = Annotated[str, Field(pattern=r"^https?://[^/@]+(/.*)?$")]
Tries = Annotated[int, Field(ge=1)]
TrySeconds = Annotated[float, Field(gt=0)]


async def remote(
    completion: str,
    prompt: Any,
    metadata: dict[str, Any],
    finish_reason: str,
    url: Url,
    answer: Any = None,
    tries: Tries = 3,
    seconds: TrySeconds = 15,
    token_variable: str | None = None,
) -> Any:
    """Posts the sample as JSON, and returns what the server answers: a number, or an object with `reward`."""
    body = {
        "completion": completion,
        "prompt": prompt,
        "answer": answer,
        "metadata": metadata,
        "finish_reason": finish_reason,
    }
    return await post(url, body, tries=tries, seconds=seconds, token_variable=token_variable)


async def post(url: str, body: object, *, tries: int, seconds: float, token_variable: str | None) -> Any:
    """Posts JSON with retries, and returns the server's JSON. `seconds` limits each try. Raises `JobError`."""
    import aiohttp  # here, so that the processes of other rewards need not load it

    token = _token_in(token_variable)
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    session = _session(asyncio.get_running_loop())
    proxy = proxy_for(url)
    for tried in range(1, tries + 1):
        wait = min(BACKOFF_SECONDS * (2**tried - 1), MAX_BACKOFF_SECONDS)
        try:
            async with clock.timeout(seconds), session.post(url, json=body, headers=headers, proxy=proxy) as response:
                text = await _text_of(response)
        except TimeoutError:
            cause = f"no answer within {seconds:g} s"
        except aiohttp.ClientError as error:
            cause = _USER_IN_A_URL.sub("://", describe(error))  # a proxy's address may have its password
        else:
            if response.status == HTTPStatus.OK:
                with contextlib.suppress(ValueError):
                    return json.loads(text)
                raise JobError(f"got {_quoted(text, token)} from its server, where JSON is expected")
            cause = f"the status {response.status}" + (f" with {_quoted(text, token)}" if text else "")
            if response.status < HTTPStatus.INTERNAL_SERVER_ERROR and response.status not in _WORTH_ANOTHER_TRY:
                break
            wait = max(wait, _seconds_in(response.headers.get("Retry-After", "")))
        if tried < tries:
            await _wait(wait, cause)
    raise JobError(f"asked its server {tried} times, and last got {cause}")


async def _text_of(response: "aiohttp.ClientResponse") -> str:
    """Reads a response's body as text. Raises `JobError` as soon as it exceeds `MAX_REPLY_BYTES`, decompressed."""
    body = bytearray()
    async for piece in response.content.iter_any():
        body += piece
        if len(body) > MAX_REPLY_BYTES:
            raise JobError(f"got more than {MAX_REPLY_BYTES >> 20} MiB from its server, which is the limit for a reply")
    try:
        return body.decode(response.charset or "utf-8", errors="replace")
    except LookupError:
        return body.decode(errors="replace")


def _seconds_in(retry_after: str) -> float:
    """Returns the wait that a Retry-After header asks for, by seconds or by date, or 0 if it cannot be read."""
    with contextlib.suppress(ValueError):
        return float(retry_after)
    with contextlib.suppress(ValueError, OverflowError):
        date = email.utils.parsedate_to_datetime(retry_after)
        return date.replace(tzinfo=date.tzinfo or datetime.UTC).timestamp() - time.time()
    return 0


async def _wait(seconds: float, cause: str) -> None:
    try:
        await asyncio.sleep(seconds)
    except asyncio.CancelledError as overdue:  # the reward's timeout_seconds have passed
        overdue.add_note(f"as it waited {seconds:.3g} s to try again after {cause}")
        raise


def _quoted(text: str, token: str | None) -> str:
    """Quotes a server's answer for an error message, with the token masked in case the server repeats it."""
    return repr(shorten(text.replace(token, "***") if token else text, QUOTED_CHARACTERS))


def _token_in(variable: str | None) -> str | None:
    if not variable:
        return None
    token = os.environ.get(variable, "").strip()
    if not token:
        raise JobError(f"needs the environment variable {variable}, which is not set")
    return token


@functools.cache
def _session(_: asyncio.AbstractEventLoop) -> "aiohttp.ClientSession":
    """Returns the event loop's HTTP session. It limits neither connections nor time, since its callers do."""
    import aiohttp

    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEPALIVE_SECONDS)
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())
