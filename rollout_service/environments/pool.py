"""A worker's side of the user's environment: each episode lives in one process of a small pool."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator
from typing import Literal

import msgspec

from rollout_service import wire
from rollout_service.config.schema import Config
from rollout_service.environments.job import CLOSE_SECONDS, Move, Reaction
from rollout_service.usercode.calls import Traits
from rollout_service.usercode.process import CallFailed, Process, ProcessLost, assignment_of, import_failure


class EnvironmentFailed(Exception):
    pass


class EpisodeLost(EnvironmentFailed):
    """Its process died. `suspected` if it had a call running then."""

    def __init__(self, message: str, suspected: bool) -> None:
        super().__init__(message)
        self.suspected = suspected


class Instance:
    def __init__(self, process: Process, number: int) -> None:
        self._process = process
        self._life = process.starts
        self._number = number

    async def move(
        self, kind: Literal["start", "step"], completion: str = "", row: bytes = b"", seed: int = 0
    ) -> Reaction:
        if not self._alive:
            raise EpisodeLost("the environment's process was lost", suspected=False)
        try:
            answer = await self._process.ask(wire.encode(Move(self._number, kind, completion, seed)), row)
        except ProcessLost as error:
            raise EpisodeLost(f"the environment {error}", suspected=True) from None
        except CallFailed as error:
            raise EnvironmentFailed(f"the environment {error}") from None
        return msgspec.convert(answer, Reaction)

    def close(self) -> None:
        if self._alive:
            self._process.ask(wire.encode(Move(self._number, "close"))).cancel()  # nobody waits for the answer

    @property
    def _alive(self) -> bool:
        return self._process.ready and self._process.starts == self._life


class Environments:
    def __init__(self, config: Config) -> None:
        assert config.environment
        assignment = assignment_of(config, "environment", max(config.environment_seconds + 1, CLOSE_SECONDS + 1))
        self._pool = [Process(assignment) for _ in range(config.environment.processes)]
        self._solitary = Process(assignment)
        self._solitary_free = asyncio.Lock()
        self._numbers = itertools.count()

    @property
    def traits(self) -> Traits:
        return self._pool[0].traits

    async def start(self) -> None:
        try:
            await self._pool[0].start()
        except CallFailed as error:
            raise import_failure("the environment", error) from None

    @contextlib.asynccontextmanager
    async def open(self, alone: bool) -> AsyncIterator[Instance]:
        """`alone` gives it a process to itself, where a crash has only one cause."""
        number = next(self._numbers)
        async with self._solitary_free if alone else contextlib.nullcontext():
            process = self._solitary if alone else self._pool[number % len(self._pool)]
            try:
                await asyncio.shield(process.start())
            except CallFailed as error:
                raise EnvironmentFailed(f"the environment {error}") from None
            instance = Instance(process, number)
            try:
                yield instance
            finally:
                instance.close()

    async def settle(self, seconds: float) -> None:
        """Gives the episodes' `close` methods this long to finish."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and any(process.load for process in [*self._pool, self._solitary]):
            await asyncio.sleep(0.02)

    def close(self) -> None:
        for process in [*self._pool, self._solitary]:
            process.stop()
