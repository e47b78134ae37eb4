"""The job of an environment's processes, which keeps an instance of the user's class for each open episode."""

import asyncio
import functools
from typing import Literal

import msgspec
from msgspec import Struct

from rollout_service import wire
from rollout_service.config.schema import Config
from rollout_service.episodes.environments.episode_task import CLOSE_SECONDS
from rollout_service.episodes.environments.instance import OpenEpisode, Opening, Reaction, UserClass
from rollout_service.episodes.environments.tools import Toolbox
from rollout_service.errors import ConfigError
from rollout_service.model.messages import ToolCall
from rollout_service.sandbox.workspace import Workspace, WorkspaceSpec
from rollout_service.usercode.job import PlayerTraits
from rollout_service.usercode.output import OutputLog
from rollout_service.usercode.pool import ProcessPool
from rollout_service.usercode.variables import without_secrets

GRACE_SECONDS = 1  # the pool's deadline comes this much after the job's own, whose message says more


class Move(Struct, array_like=True):
    """A worker's call of one method of an episode. `check` comes last, and asks whether it left code that hangs."""

    episode: int
    kind: Literal["start", "step", "close", "check"]
    completion: str = ""  # for `step`
    calls: list[ToolCall] = []  # for `step`
    seed: int = 0  # for `start`
    workspace: WorkspaceSpec | None = None  # for `start`


class ServerTrial(Struct, frozen=True):
    """The settings with which a new process checks that the environment's MCP servers start."""

    must_reach_urls: bool = True
    workspace: WorkspaceSpec | None = None  # without one, commands that run in the sandbox are not tried


def environment_pool(
    config: Config, index: int, log: OutputLog | None = None, trial: ServerTrial | None = None
) -> ProcessPool:
    """Returns the pool of `config.environment[index]`. Its pinned calls take an encoded `Move`."""
    entry = config.environment[index]
    return ProcessPool(
        subject="the environment",
        job=EnvironmentJob,
        arguments={"config_json": config.model_dump_json(), "index": index, "server_trial": trial or ServerTrial()},
        size=entry.processes,
        timeout=max(config.seconds_for(entry), CLOSE_SECONDS) + GRACE_SECONDS,
        log=log,
        variables=without_secrets(entry.env),
    )


class EnvironmentJob:
    """Keeps the open episodes of one process, and makes their moves. The constructor imports and checks the code."""

    is_async = True

    def __init__(self, config_json: str, index: int, server_trial: object) -> None:
        config = Config.model_validate_json(config_json)
        trial = msgspec.convert(server_trial, ServerTrial)
        entry = config.environment[index]
        seconds = config.seconds_for(entry)
        try:
            toolbox = Toolbox(entry)
            user_class = UserClass(entry.code, has_tools=bool(entry.tools)) if entry.code else None
            workspace = Workspace(trial.workspace) if trial.workspace else None
            asyncio.run(toolbox.try_servers(seconds, workspace, must_reach_urls=trial.must_reach_urls))
        except ConfigError as error:
            raise ConfigError(f"environment: {error}") from None
        self._new_episode = functools.partial(OpenEpisode, user_class, toolbox, seconds)
        self._episodes: dict[int, OpenEpisode] = {}
        self.traits = PlayerTraits(
            needs_answer=bool(user_class and user_class.needs_answer),
            takes_workspace=toolbox.takes_workspace or bool(user_class and user_class.takes_workspace),
        )

    async def __call__(self, payload: bytes, row: bytes) -> Opening | Reaction | bool | None:
        move = wire.decode(payload, Move)
        if move.kind == "start":
            workspace = Workspace(move.workspace) if move.workspace else None
            self._episodes[move.episode] = episode = self._new_episode(workspace=workspace)
            return await episode.start(wire.decode_row(row), move.seed)
        if move.kind == "step":
            return await self._episodes[move.episode].step(move.completion, move.calls)
        if move.episode not in self._episodes:  # it was aborted before its start
            return None
        if move.kind == "close":
            await self._episodes[move.episode].close()
            return None
        return await self._episodes.pop(move.episode).hangs()
