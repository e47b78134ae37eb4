"""Ray calls, with errors as the types that were raised, and background tasks that cannot fail unseen."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from ray.exceptions import RayError, RayTaskError

from rollout_service.errors import ServiceUnavailable


class ActorLost(ServiceUnavailable):
    pass


async def result_of(reference: Any) -> Any:
    try:
        return await reference
    except RayTaskError as error:
        raise error.cause from None
    except RayError as error:
        raise ActorLost(f"an actor was lost ({type(error).__name__})") from None


class Tasks:
    def __init__(self, on_error: Callable[[BaseException], None]) -> None:
        self._on_error = on_error
        self._running: set[asyncio.Task[None]] = set()

    def start(self, coroutine: Coroutine[Any, Any, None]) -> None:
        self._running.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(self._ended)

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._on_error(error)
