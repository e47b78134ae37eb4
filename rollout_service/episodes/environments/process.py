"""The job of an environment's processes: it calls each episode's instance and tools, and checks their results."""

import asyncio
import contextlib
import functools
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, cast

import msgspec
from msgspec import Struct

from rollout_service import wire
from rollout_service.config.functions import FunctionConfig
from rollout_service.config.schema import Config
from rollout_service.core.messages import EpisodeError
from rollout_service.episodes.environments.episode_task import CLOSE_SECONDS, STOP_SECONDS, EpisodeTask, MoveFailed
from rollout_service.episodes.environments.mcp_servers import ServerCrashed
from rollout_service.episodes.environments.tools import EpisodeTools, Toolbox
from rollout_service.errors import (
    SHOWN_TRACE_CHARACTERS,
    ConfigError,
    describe,
    encodable,
    is_infrastructure,
    shorten,
    trace_of,
)
from rollout_service.images import sources
from rollout_service.images.vision import BadImage
from rollout_service.model.messages import (
    Part,
    Tool,
    ToolCall,
    has_images,
    tool_of,
    tools_in,
    with_image_parts,
    with_parsed_arguments,
)
from rollout_service.records import Message
from rollout_service.rewards.forms.form import Scores, scores_in
from rollout_service.sandbox.workspace import Workspace, WorkspaceSpec
from rollout_service.usercode.job import JobError, PlayerTraits, outcome_of
from rollout_service.usercode.loading import check_call, declared_of, is_async, is_required, resolve, wanted_of
from rollout_service.usercode.output import OutputLog
from rollout_service.usercode.pool import ProcessPool
from rollout_service.usercode.variables import without_secrets

_OFFERED_TO_START = ("prompt", "answer", "metadata", "seed")
GRACE_SECONDS = 1  # the pool's deadline comes this much after the job's own, whose message says more
COMMAND_END_SECONDS = 5  # for a thread that waits in `workspace.run`, whose command the worker is ending
MAX_CHARACTERS = 2**24  # of one observation: more than any context holds, and slow for a worker to handle


class Move(Struct, array_like=True):
    """A worker's call of one method of an episode. `check` comes last, and asks whether it left code that hangs."""

    episode: int
    kind: Literal["start", "step", "close", "check"]
    completion: str = ""  # for `step`
    calls: list[ToolCall] = []  # for `step`
    seed: int = 0  # for `start`
    workspace: WorkspaceSpec | None = None  # for `start`


class Opening(Struct):
    """The first messages and the tools of an episode, with which its process answers `start`."""

    messages: str | list[Message]
    tools: list[Tool]
    as_the_row: bool  # whether both are the row's own, which the group has as tokens
    wants_calls: bool  # whether turns are to be parsed


class Reaction(Struct):
    """An environment's answer to a turn: the next messages, or none at the end of the episode."""

    messages: str | list[Message] | None = None
    reward: float | None = None  # given with the messages
    scores: Scores | None = None  # given at the end
    error: EpisodeError | None = None  # what ended the episode in place of those


def environment_pool(
    config: Config, index: int, log: OutputLog | None = None, **trial: bool | WorkspaceSpec
) -> ProcessPool:
    """Returns the pool of `config.environment[index]`. Its pinned calls take an encoded `Move`.

    `trial` has `EnvironmentJob`'s keywords, which say how a new process checks that the MCP servers start.
    """
    entry = config.environment[index]
    return ProcessPool(
        subject="the environment",
        job=EnvironmentJob,
        arguments={"config_json": config.model_dump_json(), "index": index, **trial},
        size=entry.processes,
        timeout=max(config.seconds_for(entry), CLOSE_SECONDS) + GRACE_SECONDS,
        log=log,
        variables=without_secrets(entry.env),
    )


class EnvironmentJob:
    """Keeps the open episodes of one process, and makes their moves. The constructor imports and checks the code."""

    is_async = True

    def __init__(self, config_json: str, index: int, *, must_reach_urls: bool = True, workspace: object = None) -> None:
        config = Config.model_validate_json(config_json)
        entry = config.environment[index]
        seconds = config.seconds_for(entry)
        try:
            toolbox = Toolbox(entry)
            user_class = UserClass(entry.code, has_tools=bool(entry.tools)) if entry.code else None
            # Without a workspace, servers that run in the sandbox are not tried.
            opened = Workspace(msgspec.convert(workspace, WorkspaceSpec)) if workspace else None
            asyncio.run(toolbox.try_servers(seconds, opened, must_reach_urls=must_reach_urls))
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


class UserClass:
    """The environment class that the config names. The constructor imports it, and may raise `ConfigError`."""

    def __init__(self, code: FunctionConfig, *, has_tools: bool) -> None:
        self._class = cast(Any, resolve(code, built_in={}))  # any callable, until it has been checked
        check_call(self._class, code)
        self.new_instance = functools.partial(self._class, **code.args)
        if not all(is_async(getattr(self._class, name, None)) for name in ("start", "step")):
            raise ConfigError(f"{code.label} must be a class with the async methods start and step.")
        self.start_takes = wanted_of(self._class.start, _OFFERED_TO_START)
        self.start_takes += declared_of(self._class.start, ["workspace"])
        self.step_takes = declared_of(self._class.step, ["tool_calls", "workspace"])
        self.makes_calls = "tool_calls" in self.step_takes  # whether `step` answers the model's tool calls itself
        self.takes_workspace = "workspace" in self.start_takes + self.step_takes
        self.needs_answer = is_required(self._class.start, "answer")
        try:
            inspect.signature(self._class.start).bind(None, **dict.fromkeys(self.start_takes))  # None stands for self
        except TypeError as error:
            raise ConfigError(f"start may take {', '.join(_OFFERED_TO_START)}, workspace: {error}.") from None
        try:
            inspect.signature(self._class.step).bind(None, "", **dict.fromkeys(self.step_takes))
        except TypeError as error:
            raise ConfigError(f"step takes the model's text, and may take tool_calls, workspace: {error}.") from None
        if self.makes_calls and has_tools:
            raise ConfigError("the service makes the calls of `tools`, so step cannot take tool_calls too.")


class OpenEpisode:
    """Calls one episode's `start`, `step` and `close`. A `JobError` fails the group; a `Reaction`'s error does not."""

    _instance: Any = None  # stays None if there are only tools

    def __init__(
        self, user_class: UserClass | None, toolbox: Toolbox, seconds: float, *, workspace: Workspace | None
    ) -> None:
        self._class = user_class
        self._tools = EpisodeTools(toolbox, workspace)
        self._workspace = workspace
        self._seconds = seconds
        self._task = EpisodeTask(seconds, self._close_instance)

    async def start(self, row: wire.Row, seed: int) -> Opening:
        try:
            return await self._task.make(lambda: self._start(row, seed))
        except MoveFailed as failure:
            raise _failed_group(self._error_of(failure)) from None

    async def step(self, completion: str, calls: list[ToolCall]) -> Reaction:
        reaction = Reaction()  # filled in as it goes, so that a reward outlasts an unusable observation
        try:
            await self._task.make(lambda: self._step(completion, calls, reaction))
        except MoveFailed as failure:
            reaction.error = self._error_of(failure)
            if is_infrastructure(failure.error):
                raise _failed_group(reaction.error) from None
        return reaction

    async def close(self) -> None:
        """Closes the user's instance, and the connections to MCP servers."""
        await asyncio.gather(self._task.end(), self._tools.close())

    async def hangs(self) -> bool:
        """Whether the episode, which has been closed, has left code running that cannot be stopped."""
        return await self._task.hangs(COMMAND_END_SECONDS if self._workspace else STOP_SECONDS)

    async def _start(self, row: wire.Row, seed: int) -> Opening:
        await self._tools.open()
        messages = None
        own_tools = self._tools.schemas
        if self._class:
            self._instance = self._class.new_instance()
            offered = msgspec.structs.asdict(row) | {"seed": seed, "workspace": self._workspace}
            messages = await self._instance.start(**{name: offered[name] for name in self._class.start_takes})
            if self._class.makes_calls:
                own_tools = _tools_of(self._instance)
        rows_tools = []
        with contextlib.suppress(ValueError):  # that was logged when the prompt was rendered
            rows_tools = tools_in(row.metadata)
        tools = {tool["function"]["name"]: tool for tool in [*rows_tools, *_without_surrogates(own_tools)]}
        return Opening(
            messages=row.prompt if messages is None else await _observation_in(messages),
            tools=list(tools.values()),
            as_the_row=messages is None and not own_tools,
            wants_calls=bool(own_tools) or bool(self._class and self._class.makes_calls),
        )

    async def _step(self, completion: str, calls: list[ToolCall], reaction: Reaction) -> None:
        if calls and self._tools.schemas:
            reaction.messages = await _observation_in(await self._tools.run(calls))
            return
        if not self._class:
            return
        offered = {"tool_calls": list(map(with_parsed_arguments, calls)), "workspace": self._workspace}
        result = await self._instance.step(completion, **{name: offered[name] for name in self._class.step_takes})
        if isinstance(result, tuple):
            reaction.reward = _reward_in(result)
            reaction.messages = await _observation_in(result[0])
        elif _is_observation(result):
            reaction.messages = await _observation_in(result)
        else:
            reaction.scores = scores_in(result)

    async def _close_instance(self) -> None:
        if close := getattr(self._instance, "close", None):
            closing = close()
            if inspect.isawaitable(closing):
                await closing

    def _error_of(self, failure: MoveFailed) -> EpisodeError:
        if failure.timed_out:
            message = f"took more than its timeout_seconds, {self._seconds:g} s, in one episode"
            return EpisodeError("timeout", message, trace_of(failure.error))
        if isinstance(failure.error, ServerCrashed):
            return EpisodeError("crash", encodable(str(failure.error)), encodable(failure.error.output))
        outcome = outcome_of(failure.error)
        return EpisodeError(outcome.misstep or "exception", outcome.error or "", outcome.trace)


def _failed_group(error: EpisodeError) -> JobError:
    return JobError(f"{error.message}\n{error.trace[-SHOWN_TRACE_CHARACTERS:]}".rstrip())


def _reward_in(result: tuple[object, ...]) -> float:
    if len(result) != 2 or isinstance(result[1], Mapping):
        raise JobError(f"returned {shorten(repr(result), 80)}, where a tuple must be an observation and a number")
    return float(scores_in(result[1])["reward"])


def _tools_of(instance: object) -> list[Tool]:
    try:
        return [tool_of(schema) for schema in getattr(instance, "tools", None) or ()]
    except ValueError as error:
        raise JobError(f"has `tools` of which {error}") from None


def _is_observation(result: object) -> bool:
    """Whether a result of `step` is meant as text or messages, and not as a reward."""
    return isinstance(result, str | list) or _is_message(result)


async def _observation_in(result: object) -> str | list[Message]:
    """Checks text or messages for the model, and reads their images. Raises `JobError` if they cannot be used."""
    observation = result if isinstance(result, str) else await _with_images_read(_messages_in(result))
    try:
        if (characters := _characters_in(observation)) > MAX_CHARACTERS:
            raise JobError(f"gave {characters:,} characters at once, where the most is {MAX_CHARACTERS:,}")
        sent = wire.encode(_without_surrogates(observation))
        return wire.decode(sent, str) if isinstance(result, str) else wire.decode(sent, list[Message])
    except (TypeError, NotImplementedError, OverflowError, RecursionError, msgspec.MsgspecError) as error:
        raise JobError(f"gave messages that are not plain data: {describe(error)}") from None


def _without_surrogates(value: Any) -> Any:
    """Copies plain data, with a question mark for each lone surrogate."""
    if isinstance(value, Mapping):
        return {_without_surrogates(key): _without_surrogates(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_without_surrogates, value))
    return encodable(value) if isinstance(value, str) else value


def _characters_in(value: object) -> int:
    if isinstance(value, Mapping):
        return sum(map(_characters_in, value.values()))
    if isinstance(value, list | tuple):
        return sum(map(_characters_in, value))
    return len(value) if isinstance(value, str) else 0


def _is_message(value: object) -> bool:
    return isinstance(value, Mapping) and "role" in value


def _messages_in(result: object) -> list[Message]:
    messages = [result] if isinstance(result, Mapping) else result
    if isinstance(messages, list) and messages and all(map(_is_message, messages)):
        return [dict(message) for message in messages]
    raise JobError(f"returned {shorten(repr(result), 80)}, where text or messages with a role are expected")


async def _with_images_read(messages: list[Message]) -> list[Message]:
    """Reads the images in a thread, since other episodes share this process."""

    def read(part: Part) -> Part:
        return {"type": "image", "image": sources.read(part, Path())}

    if not any(map(has_images, messages)):
        return messages
    try:
        return await asyncio.to_thread(with_image_parts, messages, read)
    except BadImage as error:
        raise JobError(f"gave an image that cannot be used: {error}") from None
