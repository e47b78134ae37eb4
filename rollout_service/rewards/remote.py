"""The built-in reward that asks a server."""

import asyncio
import functools
import os
from typing import Annotated, Any

from pydantic import Field

from rollout_service.errors import describe
from rollout_service.usercode.job import JobError

_WORTH_ANOTHER_TRY = (408, 429)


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
    import aiohttp

    if token_variable and not os.environ.get(token_variable):
        raise JobError(f"needs the environment variable {token_variable}, which is not set")
    headers = {"Authorization": f"Bearer {os.environ[token_variable].strip()}"} if token_variable else {}
    body = dict(completion=completion, prompt=prompt, answer=answer, metadata=metadata, finish_reason=finish_reason)  # noqa: C408
    for tried in range(tries):
        await asyncio.sleep(min(0.25 * (2**tried - 1), 5))
        try:
            session = _session(asyncio.get_running_loop())
            async with asyncio.timeout(seconds), session.post(url, json=body, headers=headers) as response:
                if response.status == 200:
                    return await response.json(content_type=None)
                cause = f"the status {response.status}"
                if response.status < 500 and response.status not in _WORTH_ANOTHER_TRY:
                    break
        except TimeoutError:
            cause = f"no answer within {seconds:g} s"
        except aiohttp.ClientError as error:
            cause = describe(error)
    raise JobError(f"asked its server {tried + 1} times, and last got {cause}")


@functools.cache
def _session(_: asyncio.AbstractEventLoop) -> Any:
    import aiohttp

    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2))
