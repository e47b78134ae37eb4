"""The client for asyncio: each call runs the sync client's in a thread, and stops it when cancelled."""

import asyncio
import os
import threading
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Self, TypeVar

from rollout_service.client import sync
from rollout_service.client.batch import Batch
from rollout_service.client.link import calls_stop_on
from rollout_service.client.steering import RowSource
from rollout_service.client.sync import Client, WeightSource
from rollout_service.records import Evaluation, Group, Status

T = TypeVar("T")


async def connect_async(
    url: str | os.PathLike[str], timeout: float = 600, *, token: str | None = None, reconnect_seconds: float = 60
) -> "AsyncClient":
    """As `connect`."""
    return AsyncClient(
        await _in_thread(lambda: sync.connect(url, timeout, token=token, reconnect_seconds=reconnect_seconds))
    )


class AsyncClient:
    """The methods of `Client`, to be awaited. Get one from `connect_async`."""

    def __init__(self, client: Client) -> None:
        self._client = client

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def batch(self, step: int, *, rank: int = 0, world_size: int = 1, timeout: float | None = None) -> Batch:
        """As `Client.batch`."""
        return await _in_thread(lambda: self._client.batch(step, rank=rank, world_size=world_size, timeout=timeout))

    async def groups(self, step: int, *, timeout: float | None = None) -> AsyncIterator[Group]:
        """As `Client.groups`."""
        groups = self._client.groups(step, timeout=timeout)
        while group := await _in_thread(lambda: next(groups, None)):
            yield group

    async def update_weights(self, weights: WeightSource, version: int, *, address: str | None = None) -> None:
        """As `Client.update_weights`."""
        await _in_thread(lambda: self._client.update_weights(weights, version, address=address))

    async def rewind(self, step: int, weights: WeightSource, *, address: str | None = None) -> None:
        """As `Client.rewind`."""
        await _in_thread(lambda: self._client.rewind(step, weights, address=address))

    async def ack(self, step: int) -> None:
        """As `Client.ack`."""
        await _in_thread(lambda: self._client.ack(step))

    async def pause(self, release_memory: bool = False) -> None:
        """As `Client.pause`."""
        await _in_thread(lambda: self._client.pause(release_memory))

    async def resume(self) -> None:
        """As `Client.resume`."""
        await _in_thread(self._client.resume)

    async def evaluate(self, name: str | None = None) -> Evaluation:
        """As `Client.evaluate`."""
        return await _in_thread(lambda: self._client.evaluate(name))

    async def steer(
        self, *, weights: Mapping[str, float] | None = None, max_new_tokens: int | Mapping[str, int] | None = None
    ) -> None:
        """As `Client.steer`."""
        await _in_thread(lambda: self._client.steer(weights=weights, max_new_tokens=max_new_tokens))

    async def add_rows(self, rows: RowSource, name: str | None = None) -> list[str]:
        """As `Client.add_rows`."""
        return await _in_thread(lambda: self._client.add_rows(rows, name))

    async def status(self) -> Status:
        """As `Client.status`."""
        return await _in_thread(self._client.status)

    async def close(self) -> None:
        """As `Client.close`."""
        await _in_thread(self._client.close)


async def _in_thread(call: Callable[[], T]) -> T:
    """A thread for each call: in a shared pool, prefetches could crowd out the update that they wait for."""
    cancelled = threading.Event()
    thread = ThreadPoolExecutor(1, initializer=calls_stop_on, initargs=(cancelled,))
    try:
        return await asyncio.wrap_future(thread.submit(call))
    finally:
        cancelled.set()
        thread.shutdown(wait=False)
