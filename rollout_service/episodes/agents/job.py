"""What an agent's pool runs: it imports the agent once, and forks a process for each episode."""

import asyncio
import contextlib
import gc
import inspect
import os
import signal
import sys
from typing import NoReturn, Self

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from rollout_service import wire
from rollout_service.config.players import AgentConfig
from rollout_service.episodes.agents.command import AgentCommand
from rollout_service.episodes.agents.function import Access, AgentFunction, AgentResult, failure_of, result_of
from rollout_service.episodes.agents.keeper import keep
from rollout_service.prompts.values import BadRow
from rollout_service.usercode.forks import ForkGuard
from rollout_service.usercode.job import PlayerTraits
from rollout_service.usercode.output import OutputLog
from rollout_service.usercode.pool import ProcessPool
from rollout_service.usercode.variables import without_secrets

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
        variables=without_secrets(entry.env),
        spare_daemons=True,  # each episode has a keeper of its own, and outlives the process that forked it
    )


class AgentJob:
    """Making one imports the function, and checks it. Of a command, it checks that the program exists."""

    is_async = False

    def __init__(self, entry: AgentConfig) -> None:
        self._function = AgentFunction(entry.code, shares_a_process=bool(entry.processes)) if entry.code else None
        self._command = None if entry.code else AgentCommand(entry)
        self.traits = self._function.traits if self._function else PlayerTraits()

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
    """Raised in an agent by SIGTERM, so that its `finally` blocks run."""


def _stop(*_: object) -> NoReturn:
    raise _Stopped("it was stopped")


def _warm_up_sdks() -> None:
    """They import much of themselves at their first use, which would be in each episode. Nothing is sent."""
    unused = {"api_key": "unused", "base_url": "http://127.0.0.1:9"}
    with contextlib.suppress(Exception):  # it only saves time, and the agent may have any version
        if openai := sys.modules.get("openai"):
            client = openai.OpenAI(**unused)
            _ = client.chat.completions, client.responses
        if anthropic := sys.modules.get("anthropic"):
            _ = anthropic.Anthropic(**unused).messages
