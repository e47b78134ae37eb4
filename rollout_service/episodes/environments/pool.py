"""A worker's side of the user's environment: each episode is pinned to one process of a pool."""

import asyncio
import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import AsyncIterator
from typing import Literal

import msgspec

from rollout_service import wire
from rollout_service.config.prompts import PromptsConfig
from rollout_service.config.schema import Config
from rollout_service.core.messages import ErrorCause
from rollout_service.episodes.environments.confined_servers import confined_commands
from rollout_service.episodes.environments.job import ServerTrial, environment_pool
from rollout_service.episodes.environments.moves import Move, Opening, Reaction
from rollout_service.model.tools import ToolCall
from rollout_service.sandbox.workspaces import OpenWorkspace, Workspaces
from rollout_service.usercode.job import PlayerTraits
from rollout_service.usercode.output import OutputLog
from rollout_service.usercode.pool import PinnedProcess, ProcessPool
from rollout_service.usercode.process import STOPPED, CallFailed, Culprit, ProcessLost

_Held = contextlib.AsyncExitStack[bool | None]


class EnvironmentFailed(Exception):
    """The episode's group fails, for a cause that is not the policy's."""


class EpisodeLost(Exception):
    """The episode's process died, or was killed as it hung. `suspected` if its own code was running then."""

    def __init__(self, message: str, cause: ErrorCause, suspected: bool) -> None:
        super().__init__(message)
        self.cause = cause
        self.suspected = suspected


class Instance:
    """Stands for one episode in another process. Its moves raise `EnvironmentFailed` or `EpisodeLost`."""

    def __init__(self, process: PinnedProcess, episode: int, workspace: OpenWorkspace | None) -> None:
        self._process = process
        self._episode = episode
        self.workspace = workspace
        self._closing: asyncio.Task[object] | None = None
        self.has_timed_out = False

    async def start(self, row: bytes, seed: int) -> Opening:
        spec = self.workspace.spec if self.workspace else None
        move = Move(episode=self._episode, kind="start", seed=seed, workspace=spec)
        return msgspec.convert(await self._move(move, row), Opening)

    async def step(self, completion: str, calls: list[ToolCall]) -> Reaction:
        move = Move(episode=self._episode, kind="step", completion=completion, calls=calls)
        reaction = msgspec.convert(await self._move(move), Reaction)
        if error := reaction.error:
            reaction.error = msgspec.structs.replace(error, message=f"the environment {error.message}")
            self.has_timed_out = error.cause == "timeout"
        return reaction

    async def close(self) -> None:
        """Has its `close` called, once, and waits for that. The episode is over, so a failure changes nothing."""
        self._closing = self._closing or asyncio.create_task(self._after_the_end("close"))
        await asyncio.shield(self._closing)

    async def hangs(self) -> bool:
        """Whether the episode, which has been closed, has left code running in its process."""
        return bool(await self._after_the_end("check"))

    async def _after_the_end(self, kind: Literal["close", "check"]) -> object:
        with contextlib.suppress(CallFailed):
            return await self._process.call(wire.encode(Move(self._episode, kind)))
        return None

    async def _move(self, move: Move, row: bytes = b"") -> object:
        try:
            return await self._process.call(wire.encode(move), row)
        except CallFailed as error:
            if not isinstance(error, ProcessLost) or str(error).endswith(STOPPED):
                raise EnvironmentFailed(str(error)) from None
            cause: ErrorCause = "timeout" if error.misstep == "timeout" else "crash"
            raise EpisodeLost(str(error), cause, suspected=isinstance(error, Culprit)) from None


class Environments:
    """Gives each of a worker's episodes an instance of the environment.

    A thread cannot be stopped, and one that hangs may hold a lock or a core. So once an episode leaves such code
    behind, new episodes get a new pool, and the old one is closed with the last of its own.
    """

    def __init__(self, config: Config, index: int, log: OutputLog | None) -> None:
        # A run that is under way outlasts a server's outage: only the groups that meet it fail.
        self._new_pool = functools.partial(environment_pool, config, index, log, ServerTrial(must_reach_urls=False))
        self._pool = self._new_pool()
        self._episodes_in = Counter[ProcessPool]()
        self._entry = config.environment[index]
        self._episode_numbers = itertools.count()
        self._endings: set[asyncio.Task[None]] = set()
        self._closed = False
        self.workspaces = Workspaces(config, self._entry)

    async def start(self) -> None:
        """Imports the class, and tries the sandbox if it needs one. Raises `ConfigError` if either cannot be used."""
        await self._pool.start()
        traits = msgspec.convert(self._pool.traits, PlayerTraits)
        await self.workspaces.start(confined_commands(self._entry), takes_workspace=traits.takes_workspace)

    @contextlib.asynccontextmanager
    async def open(self, row: bytes, source: PromptsConfig, *, alone: bool) -> AsyncIterator[Instance]:
        """An instance for one episode, with a fresh workspace. Raises `EnvironmentFailed` or `InfrastructureError`.

        `alone` gives it a process to itself, where a crash has only one cause. The end of the block has it closed.
        """
        async with contextlib.AsyncExitStack() as process_held, contextlib.AsyncExitStack() as workspace_held:
            workspace = await workspace_held.enter_async_context(self.workspaces.open(row, source))
            pool = self._pool
            self._episodes_in[pool] += 1
            process_held.callback(self._leave, pool)
            try:
                process = await process_held.enter_async_context(pool.pin(alone=alone))
            except CallFailed as error:
                raise EnvironmentFailed(str(error)) from None
            instance = Instance(process, next(self._episode_numbers), workspace)
            try:
                yield instance
            finally:
                end = self._end(instance, pool, process_held.pop_all(), workspace_held.pop_all())
                self._endings.add(ending := asyncio.create_task(end))
                ending.add_done_callback(self._endings.discard)
        if instance.has_timed_out:  # the next episode must not meet what this one has left hanging
            await asyncio.shield(ending)

    async def close(self, seconds: float) -> None:
        """Gives the episodes' `close` methods this long to finish. Then ends the processes, and removes workspaces."""
        if self._endings:
            await asyncio.wait(self._endings, timeout=seconds)
        self._closed = True
        for pool in {self._pool, *self._episodes_in}:
            pool.close()
        await asyncio.gather(*self._endings)
        await self.workspaces.close()

    async def _end(self, instance: Instance, pool: ProcessPool, process_held: _Held, workspace_held: _Held) -> None:
        async with process_held:
            async with workspace_held:  # its end stops the commands that threads may still be waiting for
                await instance.close()
            if await instance.hangs() and pool is self._pool and not self._closed:
                self._pool = self._new_pool()

    def _leave(self, pool: ProcessPool) -> None:
        self._episodes_in[pool] -= 1
        if not self._episodes_in[pool]:
            del self._episodes_in[pool]
            if pool is not self._pool:
                pool.close()
