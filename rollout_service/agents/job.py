"""What an agent's pool runs: it imports the agent once, and forks a process for each episode."""

import asyncio
import contextlib
import gc
import inspect
import os
import shutil
import signal
import sys
import tempfile
import urllib.parse
from typing import NoReturn, Self

import msgspec
import numpy as np
from msgspec import Struct

from rollout_service import wire
from rollout_service.agents.function import Access, AgentFunction, AgentResult, failure_of, result_of
from rollout_service.agents.keeper import keep
from rollout_service.config.players import AgentConfig
from rollout_service.errors import ConfigError
from rollout_service.usercode.forks import ForkGuard
from rollout_service.usercode.job import PlayerTraits
from rollout_service.usercode.output import OutputLog
from rollout_service.usercode.pool import ProcessPool

FORK_SECONDS = 60


class Launch(Struct):
    """One episode to begin. Its keeper is to call at `port`, with the ticket."""

    port: int
    ticket: bytes
    access: Access


def agent_pool(entry: AgentConfig, log: OutputLog | None = None) -> ProcessPool:
    """Its calls take an encoded `Launch` and a row, and give the keeper's pid."""
    return ProcessPool(
        label="the agent",
        job=AgentJob.load,
        arguments={"entry_json": entry.model_dump_json()},
        size=1,
        timeout=FORK_SECONDS,
        log=log,
        spare_daemons=True,  # each episode has a keeper of its own, and outlives the process that forked it
    )


class AgentJob:
    """Making one imports the function, and checks it. Of a command, it checks that the program exists."""

    is_async = False

    def __init__(self, entry: AgentConfig) -> None:
        self._command = entry.command
        self._function = AgentFunction(entry.code, shares_a_process=bool(entry.processes)) if entry.code else None
        self.traits = self._function.traits if self._function else PlayerTraits()
        if entry.command and not shutil.which(entry.command[0]):
            raise ConfigError(f"agent.command: there is no program {entry.command[0]!r}.")

    @classmethod
    def load(cls, entry_json: str) -> Self:
        """The job of the process that all episodes are forked from."""
        job = cls(AgentConfig.model_validate_json(entry_json))
        _warm_up_sdks()
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # nobody waits for a keeper
        gc.freeze()  # or each episode's first collection would copy all the memory that it shares
        return job

    def __call__(self, payload: bytes, row: bytes) -> int:
        launch = wire.decode(payload, Launch)
        pid = os.fork()
        if not pid:
            keep(launch.port, launch.ticket, lambda: wire.encode(self._play(launch.access, row)))
        return pid

    def _play(self, access: Access, row: bytes) -> AgentResult:
        os.environ.update(_variables(access))
        try:
            if not self._function:
                _become(self._command, row, access.seed)
            signal.signal(signal.SIGTERM, lambda *_: sys.exit("it was stopped"))  # so that its `finally` blocks run
            np.random.seed()  # unlike Python's own, it is the same in every fork
            with ForkGuard():
                returned = self._function(access, row)
                return result_of(asyncio.run(returned) if inspect.iscoroutine(returned) else returned)
        except BaseException as error:  # it may call sys.exit
            return failure_of(error)


def _warm_up_sdks() -> None:
    """They import much of themselves at their first use, which would be in each episode. Nothing is sent."""
    unused = {"api_key": "unused", "base_url": "http://127.0.0.1:9"}
    with contextlib.suppress(Exception):  # it only saves time, and the agent may have any version
        if openai := sys.modules.get("openai"):
            client = openai.OpenAI(**unused)
            _ = client.chat.completions, client.responses
        if anthropic := sys.modules.get("anthropic"):
            _ = anthropic.Anthropic(**unused).messages


def _variables(access: Access) -> dict[str, str]:
    host = urllib.parse.urlsplit(access.url).hostname
    not_proxied = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), host]))
    return {
        "OPENAI_BASE_URL": f"{access.url}/v1",
        "OPENAI_API_KEY": access.key,
        "ANTHROPIC_BASE_URL": access.url,
        "ANTHROPIC_API_KEY": access.key,
        "NO_PROXY": not_proxied,
        "no_proxy": not_proxied,
    }


def _become(command: list[str], row: bytes, seed: int) -> NoReturn:
    """The row is in a file, so a command need not read it."""
    with tempfile.TemporaryFile() as file:
        file.write(msgspec.json.encode(msgspec.structs.asdict(wire.decode_row(row)) | {"seed": seed}) + b"\n")
        file.seek(0)
        os.dup2(file.fileno(), 0)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and programs inherit that
    os.execvp(command[0], command)
