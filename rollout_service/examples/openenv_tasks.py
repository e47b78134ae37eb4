"""An environment that plays the tasks of an OpenEnv server, with a session for each episode.

It speaks the server's WebSocket protocol itself, so the package `openenv` is needed only where the server runs.
"""

import json
from typing import Any

import aiohttp

from rollout_service import InfrastructureError

INSTRUCTION = "Answer with one action, as a JSON object of this schema:"
_CAUSED_BY_THE_ACTION = ("INVALID_JSON", "VALIDATION_ERROR", "EXECUTION_ERROR")


class OpenEnv:
    """The environment of one episode, in which each turn is one action. A row's field `reset` chooses the task."""

    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/")
        self._http = aiohttp.ClientSession(raise_for_status=True)
        self._socket: aiohttp.ClientWebSocketResponse | None = None

    async def start(self, prompt: str, metadata: dict[str, Any]) -> str:
        async with self._http.get(f"{self._url}/schema") as response:
            schema = (await response.json())["action"]
        self._socket = await self._http.ws_connect(f"{self._url}/ws", max_msg_size=0)
        # Not the sample's own seed: the episodes of a group are compared, so they must get the same task.
        reply = await self._ask("reset", metadata.get("reset") or {})
        if "observation" not in reply:
            raise InfrastructureError(f"the OpenEnv server refused the reset: {reply['message']}")
        return f"{prompt}\n\n{INSTRUCTION} {json.dumps(schema)}\n\n{_shown(reply)}"

    async def step(self, completion: str) -> float | tuple[str, float]:
        answer = completion.rpartition("</think>")[2]
        try:
            action, _ = json.JSONDecoder().raw_decode(answer, answer.index("{"))
        except ValueError:
            return "Error: there is no JSON object in your answer.", 0.0
        reply = await self._ask("step", action)
        if "observation" not in reply:
            return f"Error: {reply['message']}", 0.0
        reward = float(reply["reward"] or 0)
        return reward if reply["done"] else (_shown(reply), reward)

    async def close(self) -> None:
        async with self._http:
            if self._socket:
                await self._socket.close()

    async def _ask(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        """Sends a message, and returns the server's observation, or its complaint about an action."""
        assert self._socket
        try:
            await self._socket.send_json({"type": kind, "data": data})
            reply = await self._socket.receive_json()
        except (aiohttp.ClientError, ConnectionError, TypeError) as error:  # the last for a frame that closes it
            raise InfrastructureError(f"the OpenEnv server has hung up: {error}") from None
        if reply["type"] == "error" and reply["data"]["code"] not in _CAUSED_BY_THE_ACTION:
            raise InfrastructureError(f"the OpenEnv server failed: {reply['data']['message']}")
        return dict(reply["data"])


def _shown(reply: dict[str, Any]) -> str:
    """The observation without its `metadata`, which is for debugging and may give the answer away."""
    fields = {name: value for name, value in reply["observation"].items() if name != "metadata"}
    return json.dumps(fields, ensure_ascii=False)
