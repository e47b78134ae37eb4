"""A worker's side of the user's environment: each episode is pinned to one process of a pool."""

import contextlib
import itertools
from collections.abc import AsyncIterator

import msgspec

from rollout_service import wire
from rollout_service.config.schema import Config
from rollout_service.environments.job import Move, Opening, Reaction, environment_pool
from rollout_service.model.tools import ToolCall
from rollout_service.usercode.output import OutputLog
from rollout_service.usercode.pool import PinnedProcess
from rollout_service.usercode.process import CallFailed, Culprit, ProcessLost


class EnvironmentFailed(Exception):
    """The episode cannot go on: its environment raised, timed out or gave something unusable."""


class EpisodeLost(EnvironmentFailed):
    """Its process died. `suspected` if its own code was running then."""

    def __init__(self, message: str, suspected: bool) -> None:
        super().__init__(message)
        self.suspected = suspected


class Instance:
    """Stands for one episode's instance of the user's class, in another process. It raises `EnvironmentFailed`."""

    def __init__(self, process: PinnedProcess, episode: int) -> None:
        self._process = process
        self._episode = episode

    async def start(self, row: bytes, seed: int) -> Opening:
        return msgspec.convert(await self._move(Move(episode=self._episode, kind="start", seed=seed), row), Opening)

    async def step(self, completion: str, calls: list[ToolCall]) -> Reaction:
        move = Move(episode=self._episode, kind="step", completion=completion, calls=calls)
        return msgspec.convert(await self._move(move), Reaction)

    def close(self) -> None:
        """Has its `close` called, and does not wait for that."""
        self._process.notify(wire.encode(Move(self._episode, "close")))

    async def _move(self, move: Move, row: bytes = b"") -> object:
        try:
            return await self._process.call(wire.encode(move), row)
        except ProcessLost as error:
            raise EpisodeLost(str(error), suspected=isinstance(error, Culprit)) from None
        except CallFailed as error:
            raise EnvironmentFailed(str(error)) from None


class Environments:
    """Gives each of a worker's episodes an instance of the environment."""

    def __init__(self, config: Config, index: int, log: OutputLog | None) -> None:
        self._pool = environment_pool(config, index, log)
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
