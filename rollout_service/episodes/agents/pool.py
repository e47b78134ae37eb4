"""A worker's side of one agent: its routes, and a process for each episode."""

import asyncio
import contextlib
import functools
import os
import secrets
import signal
import socket
from collections.abc import AsyncIterator, Callable

import msgspec

from rollout_service import clock, wire
from rollout_service.config.players import AgentConfig
from rollout_service.config.schema import Config
from rollout_service.episodes.agents.command import commands_of
from rollout_service.episodes.agents.exchange import ApiError
from rollout_service.episodes.agents.function import Access, AgentResult
from rollout_service.episodes.agents.job import Launch, agent_pool
from rollout_service.episodes.agents.keeper import STOP_SECONDS, TICKET_BYTES, Ending
from rollout_service.episodes.agents.routes import Answer, Routes
from rollout_service.episodes.agents.shared import run_shared, shared_pool
from rollout_service.errors import TRACE_CHARACTERS, describe, printable
from rollout_service.sandbox.workspace import WorkspaceSpec
from rollout_service.sandbox.workspaces import Workspaces
from rollout_service.usercode.job import PlayerTraits
from rollout_service.usercode.lifeline import how_it_ended
from rollout_service.usercode.output import OutputLog
from rollout_service.usercode.process import CallFailed

CALL_BACK_SECONDS = 60  # for a keeper that has been forked
LAST_OUTPUT_CHARACTERS = 300  # in a failure's cause
_Link = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class AgentFailed(Exception):
    """The episode gave no sample, through no fault of the policy. Its group fails."""


class _Forked:
    """`result` is done when the agent and all that it started have ended."""

    def __init__(self, link: _Link, keeper: int, log: Callable[[str], None]) -> None:
        self._reader, self._writer = link
        self._keeper = keeper
        self._log = log
        self._writer.write(b"!")
        self.result = asyncio.create_task(self._wait())

    def stop(self) -> None:
        """It does not wait."""
        if not self._writer.is_closing():
            with contextlib.suppress(OSError):
                self._writer.write_eof()

    async def _wait(self) -> AgentResult:
        try:
            ending = wire.decode(await self._reader.read(), Ending)
        except (ConnectionError, msgspec.DecodeError):
            with contextlib.suppress(OSError):
                os.killpg(self._keeper, signal.SIGKILL)
            return AgentResult(error="lost its process, which was killed from outside", cause="crash", killed=True)
        finally:
            self._writer.close()
        output = ending.log.decode(errors="replace").strip()
        try:
            result = wire.decode(ending.result, AgentResult)
        except msgspec.DecodeError:  # there is none, or it was killed while it wrote
            result = AgentResult(code=ending.code, killed=ending.code == -signal.SIGKILL)
        self._log(f"{output}\n{result.trace}")
        last_words = f": {printable(output[-LAST_OUTPUT_CHARACTERS:])}" if output else ""
        if result.error and not result.cause:  # such as bubblewrap's, which only its output explains
            result.error += last_words
        if result.code:
            result.error = how_it_ended(result.code) + last_words
            result.cause = "exit" if result.code > 0 else "crash"
            result.trace = printable(output[-TRACE_CHARACTERS:])
        return result


class Agents:
    """The routes, processes and workspaces of one agent. `address` is where other machines reach this one."""

    def __init__(
        self, config: Config, entry: AgentConfig, *, log: OutputLog | None, address: str, takes_images: bool
    ) -> None:
        self._entry = entry
        self._pool = agent_pool(entry, log)
        self._shared = shared_pool(entry, log) if entry.processes else None
        self.workspaces = Workspaces(config, entry)
        self._routes = Routes(config.model, takes_images=takes_images)
        self._log = log
        self._host = entry.host
        if entry.host == "0.0.0.0":  # the service's own Ray knows only loopback
            self._host = socket.gethostname() if address.startswith("127.") else address
        self._door: asyncio.Server | None = None  # for keepers
        self._expected: dict[bytes, asyncio.Future[_Link]] = {}  # by ticket
        self._running: set[asyncio.Task[AgentResult]] = set()

    async def start(self) -> None:
        """Imports the agent, and opens the routes. Raises `ConfigError`. It may be called again."""
        pool = self._shared or self._pool
        await pool.start()
        traits = msgspec.convert(pool.traits, PlayerTraits)
        await self.workspaces.start(commands_of(self._entry), takes_workspace=traits.takes_workspace)
        if not self._door:
            port = await self._routes.start(self._entry.host)
            self._url = f"http://[{self._host}]:{port}" if ":" in self._host else f"http://{self._host}:{port}"
            self._door = await asyncio.start_server(self._admit, "127.0.0.1", 0, backlog=4096)

    @contextlib.asynccontextmanager
    async def open(
        self,
        answer: Answer,
        on_refusal: Callable[[ApiError], None],
        *,
        row: bytes,
        seed: int,
        context: int,
        workspace: WorkspaceSpec | None,
        name: str,
        alone: bool,
    ) -> AsyncIterator[asyncio.Task[AgentResult]]:
        """Runs the agent until the block ends. `name` is the episode's, in the log. Raises `AgentFailed`.

        `alone` gives it a process of its own, though the config lets episodes share one.
        """

        def refused(error: ApiError) -> None:
            self._write_log(name, f"A request was refused with {error.status}: {error}")
            on_refusal(error)

        with self._routes.open(answer, refused) as key:
            access = Access(url=self._url, key=key, seed=seed, context=context, workspace=workspace)
            if self._shared and not alone:
                async with run_shared(self._shared, access, row) as result:
                    yield result
                    if result.done():
                        self._write_log(name, result.result().trace)
                return
            link, keeper = await self._fork(access, row)
            process = _Forked(link, keeper, functools.partial(self._write_log, name))
            self._running.add(process.result)
            process.result.add_done_callback(self._running.discard)
            try:
                yield process.result
            finally:
                process.stop()
            await asyncio.wait(
                [process.result], timeout=CALL_BACK_SECONDS
            )  # so that nothing of it runs during `verify`

    async def close(self) -> None:
        """Waits for the agents that have been stopped."""
        self._pool.close()
        if self._door:
            self._door.close()
        if self._running:
            await asyncio.wait(self._running, timeout=STOP_SECONDS + 1)
        if self._shared:
            await self._shared.settle(STOP_SECONDS)
            self._shared.close()
        await self._routes.close()
        await self.workspaces.close()

    def _write_log(self, name: str, text: str) -> None:
        if self._log and (text := text.strip()):
            self._log.write(f"--- {name}\n{printable(text)}\n")

    async def _fork(self, access: Access, row: bytes) -> tuple[_Link, int]:
        assert self._door
        ticket = secrets.token_bytes(TICKET_BYTES)
        launch = Launch(self._door.sockets[0].getsockname()[1], ticket, access)
        self._expected[ticket] = called = asyncio.get_running_loop().create_future()
        try:
            keeper = await self._pool.call(wire.encode(launch), row)
            async with clock.timeout(CALL_BACK_SECONDS):
                return await called, keeper
        except BaseException as error:
            if called.done() and not called.cancelled():
                called.result()[1].close()
            if isinstance(error, CallFailed | TimeoutError):
                raise AgentFailed(f"the agent's process did not start: {describe(error)}") from None
            raise
        finally:
            del self._expected[ticket]

    async def _admit(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """A keeper that is no longer expected ends when it is hung up on."""
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            called = self._expected.get(await reader.readexactly(TICKET_BYTES))
            if called and not called.done():
                called.set_result((reader, writer))
                return
        writer.close()
