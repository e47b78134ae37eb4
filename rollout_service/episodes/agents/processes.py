"""Runs an agent's episodes, each in a process of its own, or as tasks in a few processes that they share.

An episode's own process is forked from one that has imported the agent once. The fork becomes the episode's keeper. It
connects to the worker, and that connection is its lifeline. Sharing costs far less, but suits only an async function.
"""

import asyncio
import contextlib
import gc
import inspect
import os
import secrets
import signal
import socket
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, NoReturn, cast

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from rollout_service import clock, wire
from rollout_service.config.players import AgentConfig
from rollout_service.episodes.agents.command import AgentCommand
from rollout_service.episodes.agents.function import Access, AgentFunction, AgentResult, failure_of, result_of
from rollout_service.errors import TRACE_CHARACTERS, InfrastructureError, describe, printable
from rollout_service.prompts.values import BadRow
from rollout_service.usercode.guards import ForkGuard
from rollout_service.usercode.job import PlayerTraits
from rollout_service.usercode.lifeline import Ending, fork_under_keeper, how_it_ended
from rollout_service.usercode.output import OutputLog
from rollout_service.usercode.pool import ProcessPool
from rollout_service.usercode.process import CallFailed
from rollout_service.usercode.variables import without_secrets

START_SECONDS = 60  # for the fork, and again for its keeper to connect
STOP_SECONDS = 2  # between SIGTERM and SIGKILL, for an agent to clean up, such as to remove a container
LAST_OUTPUT_CHARACTERS = 300  # in a failure's cause
WAIT_SECONDS = 10  # for a shared episode's end, in one call
BLOCKED_SECONDS = 2 * WAIT_SECONDS  # a process that leaves a call unanswered for this long is killed
_PASSWORD_BYTES = 16
_Lifeline = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class _Launch(Struct):
    """The worker's order to fork one episode, whose keeper is to connect to `port` and send the password."""

    port: int
    password: bytes
    access: Access


class ForkedEpisodes:
    """The worker's handle on an agent's forked episodes, which holds the lifeline of each one's keeper."""

    def __init__(self, entry: AgentConfig, log: OutputLog | None) -> None:
        self.pool = agent_pool(entry, log)
        self._expected: dict[bytes, asyncio.Future[_Lifeline]] = {}  # by password
        self._running: set[asyncio.Task[AgentResult]] = set()
        self._listener: asyncio.Server | None = None

    async def listen(self) -> None:
        """Opens the port that keepers connect to."""
        self._listener = await asyncio.start_server(self._accept, "127.0.0.1", 0, backlog=4096)

    @contextlib.asynccontextmanager
    async def run(
        self, access: Access, row: bytes, log: Callable[[str], None]
    ) -> AsyncIterator[asyncio.Task[AgentResult]]:
        """Runs one episode until the block ends. Raises `InfrastructureError` if its process does not start."""
        (reader, writer), keeper = await self._fork(access, row)
        writer.write(b"!")
        self._running.add(result := asyncio.create_task(_result_from((reader, writer), keeper, log)))
        result.add_done_callback(self._running.discard)
        try:
            yield result
        finally:
            if not writer.is_closing():
                with contextlib.suppress(OSError):
                    writer.write_eof()
        await asyncio.wait([result], timeout=START_SECONDS)  # so that nothing of the agent runs during `verify`

    async def close(self) -> None:
        """Stops forking, and waits for the agents that have been stopped."""
        self.pool.close()
        if self._listener:
            self._listener.close()
        if self._running:
            await asyncio.wait(self._running, timeout=STOP_SECONDS + 1)

    async def _fork(self, access: Access, row: bytes) -> tuple[_Lifeline, int]:
        assert self._listener
        password = secrets.token_bytes(_PASSWORD_BYTES)
        launch = _Launch(self._listener.sockets[0].getsockname()[1], password, access)
        self._expected[password] = connected = asyncio.get_running_loop().create_future()
        try:
            keeper = await self.pool.call(wire.encode(launch), row)
            async with clock.timeout(START_SECONDS):
                return await connected, keeper
        except BaseException as error:
            if connected.done() and not connected.cancelled():
                connected.result()[1].close()
            if isinstance(error, CallFailed | TimeoutError):
                raise InfrastructureError(f"the agent's process did not start: {describe(error)}") from None
            raise
        finally:
            del self._expected[password]

    async def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            connected = self._expected.get(await reader.readexactly(_PASSWORD_BYTES))
            if connected and not connected.done():
                connected.set_result((reader, writer))
                return
        writer.close()  # which ends a keeper that is no longer expected


async def _result_from(lifeline: _Lifeline, keeper: int, log: Callable[[str], None]) -> AgentResult:
    """Waits until the agent and all that it started have ended, and reads its keeper's report."""
    reader, writer = lifeline
    try:
        ending = wire.decode(await reader.read(), Ending)
    except (ConnectionError, msgspec.DecodeError):
        with contextlib.suppress(OSError):
            os.killpg(keeper, signal.SIGKILL)
        return AgentResult(error="lost its process, which was killed from outside", cause="crash", killed=True)
    finally:
        writer.close()
    output = ending.output.decode(errors="replace").strip()
    try:
        result = wire.decode(ending.result, AgentResult)
    except msgspec.DecodeError:  # there is none, or it was killed while it wrote
        result = AgentResult(code=ending.code, killed=ending.code == -signal.SIGKILL)
    log(f"{output}\n{result.trace}")
    last_words = f": {printable(output[-LAST_OUTPUT_CHARACTERS:])}" if output else ""
    if result.error and not result.cause:  # such as bubblewrap's, which only its output explains
        result.error += last_words
    if result.code:
        result.error = how_it_ended(result.code) + last_words
        result.cause = "exit" if result.code > 0 else "crash"
        result.trace = printable(output[-TRACE_CHARACTERS:])
    return result


def agent_pool(entry: AgentConfig, log: OutputLog | None = None) -> ProcessPool:
    """Returns the one-process pool that forks an agent's episodes. A call returns the pid of the episode's keeper."""
    return ProcessPool(
        subject="the agent",
        job=AgentJob,
        arguments={"entry_json": entry.model_dump_json()},
        size=1,
        timeout=START_SECONDS,
        log=log,
        variables=without_secrets(entry.env),
        spare_daemons=True,  # each episode has a keeper of its own, and outlives the process that forked it
    )


class AgentJob:
    """The job that forks episodes. The constructor imports and checks a function, or finds a command's program."""

    is_async = False

    def __init__(self, entry_json: str) -> None:
        entry = AgentConfig.model_validate_json(entry_json)
        self._function = AgentFunction(entry.code, shares_a_process=bool(entry.processes)) if entry.code else None
        self._command = None if entry.code else AgentCommand(entry)
        self.traits = self._function.traits if self._function else PlayerTraits()
        _warm_up_sdks()
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # nobody waits for a keeper
        gc.freeze()  # or each episode's first collection would copy all the memory that it shares

    def __call__(self, payload: bytes, row: bytes) -> int:
        launch = wire.decode(payload, _Launch)
        if keeper := os.fork():
            return keeper
        try:
            os.setsid()
            lifeline = socket.create_connection(("127.0.0.1", launch.port))
            lifeline.sendall(launch.password)
            if lifeline.recv(1):  # the worker still wants the episode
                with fork_under_keeper(lifeline, grace_seconds=STOP_SECONDS, keeps_output=True) as result:
                    result.write(wire.encode(self._play(launch.access, row)))
                sys.stdout.flush()
                os._exit(0)
        finally:
            os._exit(1)

    def _play(self, access: Access, row: bytes) -> AgentResult:
        signal.signal(signal.SIGTERM, _stop)
        try:
            return self._command(access, row) if self._command else self._call(access, row)
        except _Stopped as stop:  # the worker knows if it was its own doing
            return replace(failure_of(stop), error="was stopped by SIGTERM", cause="crash", killed=True)
        except BadRow as error:
            return AgentResult(error=f"cannot be given the row: {error}")
        except BaseException as error:  # it may call sys.exit
            return failure_of(error)

    def _call(self, access: Access, row: bytes) -> AgentResult:
        assert self._function
        os.environ.update(access.variables())
        np.random.seed()  # unlike Python's own, it is the same in every fork
        with ForkGuard():
            returned = self._function(access, row)
            return result_of(asyncio.run(returned) if inspect.iscoroutine(returned) else returned)


class _Stopped(SystemExit):
    """The exception that SIGTERM raises in an agent, so that its `finally` blocks run."""


def _stop(*_: object) -> NoReturn:
    raise _Stopped("it was stopped")


def _warm_up_sdks() -> None:
    """Triggers the lazy imports of the SDKs that the agent uses, which each episode would repeat. Nothing is sent."""
    unused = {"api_key": "unused", "base_url": "http://127.0.0.1:9"}
    with contextlib.suppress(Exception):  # it only saves time, and the agent may have any version
        if openai := sys.modules.get("openai"):
            client = openai.OpenAI(**unused)
            _ = client.chat.completions, client.responses
        if anthropic := sys.modules.get("anthropic"):
            _ = anthropic.Anthropic(**unused).messages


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
    result = asyncio.create_task(_play_shared(pool, access, row))
    try:
        yield result
        if result.done():
            log(result.result().trace)
    finally:
        result.cancel()


async def _play_shared(pool: ProcessPool, access: Access, row: bytes) -> AgentResult:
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
