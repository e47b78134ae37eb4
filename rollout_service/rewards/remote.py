"""The built-in reward that asks a server."""

from typing import Any

from rollout_service.rewards.posting import Tries, TrySeconds, Url, post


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
    """Posts the sample as JSON, and gives what the server answers: a number, or an object with `reward`."""
    body = {
        "completion": completion,
        "prompt": prompt,
        "answer": answer,
        "metadata": metadata,
        "finish_reason": finish_reason,
    }
    return await post(url, body, tries=tries, seconds=seconds, token_variable=token_variable)
