"""What an agent's pool runs: it imports the agent once, and forks a process for each episode."""

import asyncio
import gc
import inspect
import os
import shutil
import signal
import sys
import tempfile
import traceback
from typing import Any, NoReturn, Self

import msgspec
import numpy as np
from msgspec import Struct

from rollout_service import wire
from rollout_service.agents.keeper import keep
from rollout_service.config.schema import AgentConfig, Config
from rollout_service.errors import ConfigError, describe
from rollout_service.rewards.forms.form import Scores, scores_in
from rollout_service.usercode.job import JobError, PlayerTraits
from rollout_service.usercode.loading import Function, check_call, is_required, resolve, wanted_of
from rollout_service.usercode.pool import ProcessPool

FORK_SECONDS = 60
_OFFERED = ("base_url", "api_key", "prompt", "answer", "metadata", "seed")


class Launch(Struct):
    """One episode to begin. Its keeper is to call at `port`, with the ticket."""

    port: int
    ticket: bytes
    url: str  # of the routes, without /v1
    host: str  # that URL's
    key: str
    seed: int


class AgentResult(Struct):
    """What a function gave. At most one is set."""

    scores: Scores | None = None
    answer: str | None = None
    error: str | None = None  # in words that follow "the agent"


def agent_pool(config: Config, index: int) -> ProcessPool:
    """For `config.agent[index]`. Its calls take an encoded `Launch` and a row, and give the keeper's pid."""
    arguments: dict[str, object] = {"entry_json": config.agent[index].model_dump_json()}
    return ProcessPool(label="the agent", job=AgentJob.load, arguments=arguments, size=1, timeout=FORK_SECONDS)


class AgentJob:
    """Making one imports the function, and checks it. Of a command, it checks that the program exists."""

    is_async = False
    _function: Function

    def __init__(self, entry: AgentConfig) -> None:
        self._entry = entry
        self.traits = PlayerTraits()
        if not (code := entry.code):
            if not shutil.which(entry.command[0]):
                raise ConfigError(f"agent.command: there is no program {entry.command[0]!r}.")
            return
        try:
            self._function = resolve(code, built_in={})
            self._wanted = wanted_of(self._function, _OFFERED, code)
            check_call(self._function, code, **dict.fromkeys(self._wanted))
        except ConfigError as error:
            raise ConfigError(f"agent: {error} An agent is given {', '.join(_OFFERED)}, and its `args`.") from None
        self.traits = PlayerTraits(needs_answer="answer" in self._wanted and is_required(self._function, "answer"))

    @classmethod
    def load(cls, entry_json: str) -> Self:
        """The job of the process that all episodes are forked from."""
        job = cls(AgentConfig.model_validate_json(entry_json))
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # nobody waits for a keeper
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        gc.freeze()  # or each episode's first collection would copy all the memory that it shares
        return job

    def __call__(self, payload: bytes, row: bytes) -> int:
        launch = wire.decode(payload, Launch)
        pid = os.fork()
        if not pid:
            keep(launch.port, launch.ticket, lambda: wire.encode(self._play(launch, row)))
        return pid

    def _play(self, launch: Launch, row: bytes) -> AgentResult:
        os.environ.update(_variables(launch))
        try:
            if self._entry.command:
                _become(self._entry.command, row, launch.seed)
            result = self._call(launch, row)
            if result is None or isinstance(result, str):
                return AgentResult(answer=result and result.encode(errors="replace").decode())
            return AgentResult(scores=scores_in(result))
        except JobError as error:
            return AgentResult(error=str(error))
        except BaseException as error:  # it may call sys.exit
            traceback.print_exc()
            return AgentResult(error=f"raised {describe(error)}".encode(errors="replace").decode())

    def _call(self, launch: Launch, row: bytes) -> object:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit("it was stopped"))  # so that its `finally` blocks run
        np.random.seed()  # unlike Python's own, it is the same in every fork
        offered: dict[str, Any] = {"base_url": f"{launch.url}/v1", "api_key": launch.key, "seed": launch.seed}
        offered |= msgspec.structs.asdict(wire.decode_row(row))
        result = self._function(**{name: offered[name] for name in self._wanted}, **self._entry.args)
        return asyncio.run(result) if inspect.iscoroutine(result) else result


def _variables(launch: Launch) -> dict[str, str]:
    not_proxied = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), launch.host]))
    return {
        "OPENAI_BASE_URL": f"{launch.url}/v1",
        "OPENAI_API_KEY": launch.key,
        "ANTHROPIC_BASE_URL": launch.url,
        "ANTHROPIC_API_KEY": launch.key,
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
