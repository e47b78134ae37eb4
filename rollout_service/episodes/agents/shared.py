"""Runs the episodes of an async agent as tasks in a few processes, which costs far less than a fork for each."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, cast

import msgspec
from msgspec import Struct

from rollout_service import wire
from rollout_service.config.players import AgentConfig
from rollout_service.episodes.agents.function import Access, AgentFunction, AgentResult, failure_of, result_of
from rollout_service.usercode.guards import ForkGuard
from rollout_service.usercode.output import OutputLog
from rollout_service.usercode.pool import ProcessPool
from rollout_service.usercode.process import CallFailed
from rollout_service.usercode.variables import without_secrets

WAIT_SECONDS = 10  # for an episode's end, in one call
BLOCKED_SECONDS = 2 * WAIT_SECONDS  # a process that leaves a call unanswered for this long is killed


class _Order(Struct, array_like=True):
    kind: Literal["start", "wait", "stop"]
    access: Access


class SharedAgentJob:
    """The job that runs episodes as tasks. `start` and `wait` return the `AgentResult`, or None until there is one."""

    is_async = True

    def __init__(self, entry_json: str) -> None:
        code = AgentConfig.model_validate_json(entry_json).code
        assert code
        self._function = AgentFunction(code, shares_a_process=True)
        self.traits = self._function.traits
        self._threads = ThreadPoolExecutor(sys.maxsize)  # with a limit, one episode's command would wait for another's
        self._episodes: dict[str, asyncio.Task[AgentResult]] = {}  # by key

    async def __call__(self, payload: bytes, row: bytes) -> AgentResult | None:
        order = wire.decode(payload, _Order)
        if order.kind == "start":
            asyncio.get_running_loop().set_default_executor(self._threads)
            self._episodes[order.access.key] = asyncio.create_task(self._play(order.access, row))
        episode = self._episodes[order.access.key]
        if order.kind == "stop":
            self._episodes.pop(order.access.key).cancel()
        await asyncio.wait([episode], timeout=WAIT_SECONDS)
        return episode.result() if episode.done() and not episode.cancelled() else None

    async def _play(self, access: Access, row: bytes) -> AgentResult:
        try:
            with ForkGuard():
                return result_of(await cast(Awaitable[object], self._function(access, row)))
        except asyncio.CancelledError:
            return AgentResult(error="was cancelled", cause="exception")
        except BaseException as error:  # it may call sys.exit
            return failure_of(error)


def shared_pool(entry: AgentConfig, log: OutputLog | None) -> ProcessPool:
    """Returns the pool of processes that an async agent's episodes share."""
    assert entry.processes
    return ProcessPool(
        subject="its process",
        job=SharedAgentJob,
        arguments={"entry_json": entry.model_dump_json()},
        size=entry.processes,
        timeout=BLOCKED_SECONDS,
        log=log,
        variables=without_secrets(entry.env),
    )


@contextlib.asynccontextmanager
async def run_shared(
    pool: ProcessPool, access: Access, row: bytes, log: Callable[[str], None]
) -> AsyncIterator[asyncio.Task[AgentResult]]:
    """Runs one episode in a shared process until the block ends, and yields the task that has its result."""
    result = asyncio.create_task(_play(pool, access, row))
    try:
        yield result
        if result.done():
            log(result.result().trace)
    finally:
        result.cancel()


async def _play(pool: ProcessPool, access: Access, row: bytes) -> AgentResult:
    try:
        async with pool.pin(alone=False) as process:
            try:
                result = await process.call(wire.encode(_Order("start", access)), row)
                while result is None:
                    result = await process.call(wire.encode(_Order("wait", access)))
                return msgspec.convert(result, AgentResult)
            finally:
                process.notify(wire.encode(_Order("stop", access)))
    except CallFailed as error:  # any of the process's episodes may be the cause
        return AgentResult(error=f"was lost: {error}", cause="crash", killed=True)
