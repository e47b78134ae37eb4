"""Helpers for awaiting Ray calls, killing actors, and running background tasks that cannot fail unseen."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError, RayTaskError

from rollout_service import clock
from rollout_service.errors import ServiceUnavailable

T = TypeVar("T")

if TYPE_CHECKING:

    class Actor(ActorHandle[Any]):
        """Ray's actor handle, typed so that mypy accepts any call of the form `actor.name.remote(...)`."""

        def __getattr__(self, name: str) -> Any: ...

else:
    Actor = ActorHandle


class ActorLost(ServiceUnavailable):
    """The error of a call to an actor that has died or been replaced. The call may be repeated on its successor."""


async def result_of(reference: Awaitable[T]) -> T:
    """Awaits a Ray call. Raises the actor's own error unwrapped, or `ActorLost` if the actor is gone."""
    try:
        return await reference
    except RayTaskError as error:
        raise error.cause from None
    except RayError as error:
        raise ActorLost(f"an actor was lost ({type(error).__name__})") from None


async def result_while_alive(reference: Awaitable[T], actors: Sequence[Actor], silence_seconds: float) -> T:
    """Awaits a call that may take long. Raises `TimeoutError` once one of these actors leaves a ping unanswered."""
    call = asyncio.ensure_future(result_of(reference))
    try:
        while not (await asyncio.wait([call], timeout=silence_seconds / 3))[0]:
            async with clock.timeout(silence_seconds):
                for actor in actors:
                    await result_of(actor.ping.remote())
        return call.result()
    finally:
        if not call.cancel():
            call.exception()  # a ping may have met the same loss, and asyncio would log this one as unseen


def kill(actor: Actor, *, restart: bool = False) -> None:
    """Kills an actor without waiting, since `ray.kill` blocks for as long as the actor's node is frozen."""
    threading.Thread(target=ray.kill, args=(actor,), kwargs={"no_restart": not restart}, daemon=True).start()


class Tasks:
    """A set of background tasks whose errors go to `on_error`. Unlike a `TaskGroup`, it outlives them."""

    def __init__(self, on_error: Callable[[BaseException], None]) -> None:
        self._on_error = on_error
        self._running: set[asyncio.Task[Any]] = set()

    def start(self, coroutine: Coroutine[None, None, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(coroutine)
        self._running.add(task)
        task.add_done_callback(self._ended)
        return task

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._on_error(error)
