"""A worker's side of the user's environment: each episode is pinned to one process of a pool."""

import contextlib
import itertools
from collections.abc import AsyncIterator
from typing import Literal

import msgspec

from rollout_service import wire
from rollout_service.config.schema import Config
from rollout_service.environments.job import Move, Reaction, environment_pool
from rollout_service.usercode.pool import AlreadyLost, PinnedProcess
from rollout_service.usercode.process import CallFailed, ProcessLost


class EnvironmentFailed(Exception):
    """The episode cannot go on: its environment raised, timed out or gave something unusable."""


class EpisodeLost(EnvironmentFailed):
    """Its process died. `suspected` if it had a call running then."""

    def __init__(self, message: str, suspected: bool) -> None:
        super().__init__(message)
        self.suspected = suspected


class Instance:
    """Stands for one episode's instance of the user's class, which lives in another process."""

    def __init__(self, process: PinnedProcess, episode: int) -> None:
        self._process = process
        self._episode = episode

    async def move(
        self, kind: Literal["start", "step"], completion: str = "", row: bytes = b"", seed: int = 0
    ) -> Reaction:
        """Calls its `start` with a row and a seed, or its `step` with a completion. Raises `EnvironmentFailed`."""
        move = Move(episode=self._episode, kind=kind, completion=completion, seed=seed)
        try:
            answer = await self._process.call(wire.encode(move), row)
        except AlreadyLost as error:
            raise EpisodeLost(str(error), suspected=False) from None
        except ProcessLost as error:
            raise EpisodeLost(str(error), suspected=True) from None
        except CallFailed as error:
            raise EnvironmentFailed(str(error)) from None
        return msgspec.convert(answer, Reaction)

    def close(self) -> None:
        """Has its `close` called, and does not wait for that."""
        self._process.notify(wire.encode(Move(self._episode, "close")))


class Environments:
    """Gives each of a worker's episodes an instance of the environment."""

    def __init__(self, config: Config) -> None:
        self._pool = environment_pool(config)
        self._episode_numbers = itertools.count()

    async def start(self) -> None:
        """Imports the class. Raises `ConfigError` if it cannot be used."""
        await self._pool.start()

    @contextlib.asynccontextmanager
    async def open(self, alone: bool) -> AsyncIterator[Instance]:
        """An instance for one episode. `alone` gives it a process to itself, where a crash has only one cause."""
        async with contextlib.AsyncExitStack() as stack:
            try:
                process = await stack.enter_async_context(self._pool.pin(alone=alone))
            except CallFailed as error:
                raise EnvironmentFailed(str(error)) from None
            instance = Instance(process, next(self._episode_numbers))
            stack.callback(instance.close)
            yield instance

    async def settle(self, seconds: float) -> None:
        """Gives the episodes' `close` methods this long to finish."""
        await self._pool.settle(seconds)

    def close(self) -> None:
        self._pool.close()
