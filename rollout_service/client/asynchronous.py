"""The client for asyncio: each call runs the sync client's in a thread, and stops it when cancelled."""

import asyncio
import functools
import os
import threading
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from rollout_service.client import sync
from rollout_service.client.link import cancellation
from rollout_service.client.sync import Client
from rollout_service.records import Group

P = ParamSpec("P")
T = TypeVar("T")


async def connect_async(
    url: str | os.PathLike[str], timeout: float = 600, *, token: str | None = None, reconnect_seconds: float = 60
) -> "AsyncClient":
    """Returns an `AsyncClient` of a running service. The arguments are those of `connect`."""
    return AsyncClient(
        await _in_thread(lambda: sync.connect(url, timeout, token=token, reconnect_seconds=reconnect_seconds))
    )


def _awaitable(
    method: Callable[Concatenate[Client, P], T],
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    """Turns a method of `Client` into one of `AsyncClient`, with the same signature and docstring."""

    @functools.wraps(method)
    async def call(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await _in_thread(lambda: method(self._client, *args, **kwargs))

    return call


class AsyncClient:
    """The methods of `Client`, to be awaited. Get one from `connect_async`."""

    def __init__(self, client: Client) -> None:
        self._client = client

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def groups(self, step: int, *, timeout: float | None = None) -> AsyncIterator[Group]:
        """Yields the groups of a step's batch, each as soon as it is certain to be in it."""
        groups = self._client.groups(step, timeout=timeout)
        while group := await _in_thread(lambda: next(groups, None)):
            yield group

    batch = _awaitable(Client.batch)
    update_weights = _awaitable(Client.update_weights)
    rewind = _awaitable(Client.rewind)
    ack = _awaitable(Client.ack)
    pause = _awaitable(Client.pause)
    resume = _awaitable(Client.resume)
    evaluate = _awaitable(Client.evaluate)
    steer = _awaitable(Client.steer)
    add_rows = _awaitable(Client.add_rows)
    status = _awaitable(Client.status)
    close = _awaitable(Client.close)


async def _in_thread(call: Callable[[], T]) -> T:
    """Runs a blocking call in a new thread, and makes its requests give up if this task is cancelled."""
    # In a shared pool, prefetches could crowd out the update that they wait for.
    cancelled = threading.Event()
    thread = ThreadPoolExecutor(1, initializer=cancellation.set, initargs=(cancelled,))
    try:
        return await asyncio.wrap_future(thread.submit(call))
    finally:
        cancelled.set()
        thread.shutdown(wait=False)
