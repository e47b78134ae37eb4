"""What an environment's processes run: one instance of the user's class for each open episode."""

import asyncio
import contextlib
import inspect
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol, Self

import msgspec
from msgspec import Struct

from rollout_service import awake, wire
from rollout_service.config.functions import FunctionConfig
from rollout_service.config.schema import Config
from rollout_service.environments.toolbox import Toolbox
from rollout_service.errors import ConfigError, shorten
from rollout_service.images import sources
from rollout_service.images.vision import BadImage
from rollout_service.model.image_parts import Part, has_images, with_image_parts
from rollout_service.model.tools import Tool, ToolCall, tool_of, tools_in, with_parsed_arguments
from rollout_service.records import Message
from rollout_service.rewards.forms.form import Scores, scores_in
from rollout_service.usercode.job import JobError, PlayerTraits
from rollout_service.usercode.loading import check_call, is_async, is_required, resolve, wanted_of
from rollout_service.usercode.output import OutputLog
from rollout_service.usercode.pool import ProcessPool

CLOSE_SECONDS = 10  # for an instance's `close`
GRACE_SECONDS = 1  # the pool's deadline comes this much after the job's own, whose message says more
_OFFERED_TO_START = ("prompt", "answer", "metadata", "seed")


class Move(Struct, array_like=True):
    """A call of one method of an episode's instance."""

    episode: int
    kind: Literal["start", "step", "close"]
    completion: str = ""  # for `step`
    calls: list[ToolCall] = []  # for `step`
    seed: int = 0  # for `start`


class Opening(Struct):
    """The answer to `start`."""

    messages: str | list[Message]
    tools: list[Tool]
    as_the_row: bool  # whether both are the row's own, which the group has as tokens
    wants_calls: bool  # whether turns are to be parsed


class Reaction(Struct):
    """The answer to `step`: the next messages, or none at the end."""

    messages: str | list[Message] | None = None
    scores: Scores | None = None


class _UserEnvironment(Protocol):
    async def start(self, **wanted: object) -> object: ...
    async def step(self, completion: str, /, **wanted: object) -> object: ...


@dataclass
class _OpenEpisode:
    instance: _UserEnvironment | None  # None if there are only tools
    seconds_used: float = 0.0  # by all its moves, which share one timeout
    running_move: asyncio.Task[object] | None = None


def environment_pool(config: Config, index: int, log: OutputLog | None = None) -> ProcessPool:
    """For `config.environment[index]`. Its pinned calls take an encoded `Move`."""
    entry = config.environment[index]
    return ProcessPool(
        label="the environment",
        job=EnvironmentJob.load,
        arguments={"config_json": config.model_dump_json(), "index": index},
        size=entry.processes,
        timeout=max(config.seconds_for(entry), CLOSE_SECONDS) + GRACE_SECONDS,
        log=log,
    )


class EnvironmentJob:
    """Keeps the instances of one process, and makes their moves. Making one imports the code, and checks it."""

    is_async = True
    _class: Any = None  # the user's, which may be any callable until it has been checked

    def __init__(self, config: Config, index: int) -> None:
        self._entry = config.environment[index]
        self._episode_seconds = config.seconds_for(self._entry)
        self._episodes: dict[int, _OpenEpisode] = {}
        self._step_takes_calls = False
        self.traits = PlayerTraits()
        try:
            self._toolbox = Toolbox(self._entry.tools)
            if code := self._entry.code:
                self._load_class(code)
        except ConfigError as error:
            raise ConfigError(f"environment: {error}") from None

    @classmethod
    def load(cls, config_json: str, index: int) -> Self:
        """The job of one process."""
        return cls(Config.model_validate_json(config_json), index)

    async def __call__(self, payload: bytes, row: bytes) -> Opening | Reaction | None:
        move = wire.decode(payload, Move)
        if move.kind == "close":
            await self._close(move.episode)
            return None
        if move.kind == "start":
            self._episodes[move.episode] = _OpenEpisode(self._class(**self._entry.args) if self._class else None)
        episode = self._episodes[move.episode]
        began = awake.now()
        episode.running_move = asyncio.current_task()
        try:
            async with awake.timeout(self._episode_seconds - episode.seconds_used) as deadline:
                if move.kind == "start":
                    return await self._start(episode.instance, wire.decode_row(row), move.seed)
                return await self._step(episode.instance, move)
        except TimeoutError:
            if not deadline.expired():  # the environment's own error
                raise
            raise JobError(f"took more than its timeout_seconds, {self._episode_seconds:g} s, in one episode") from None
        finally:
            episode.seconds_used += awake.now() - began
            episode.running_move = None

    def _load_class(self, code: FunctionConfig) -> None:
        self._class = resolve(code, built_in={})
        check_call(self._class, code)
        if not all(_has_async_method(self._class, name) for name in ("start", "step")):
            raise ConfigError(f"{code.label} must be a class with the async methods start and step.")
        self._wanted = wanted_of(self._class.start, _OFFERED_TO_START)
        try:
            inspect.signature(self._class.start).bind(None, **dict.fromkeys(self._wanted))  # None stands for self
        except TypeError as error:
            raise ConfigError(f"start may take {', '.join(_OFFERED_TO_START)}: {error}.") from None
        self._step_takes_calls = "tool_calls" in inspect.signature(self._class.step).parameters
        if self._step_takes_calls and self._entry.tools:
            raise ConfigError("the service makes the calls of `tools`, so step cannot take tool_calls too.")
        self.traits = PlayerTraits(needs_answer=is_required(self._class.start, "answer"))

    async def _start(self, instance: _UserEnvironment | None, row: wire.Row, seed: int) -> Opening:
        messages = None
        if instance is not None:
            offered = msgspec.structs.asdict(row) | {"seed": seed}
            messages = await instance.start(**{name: offered[name] for name in self._wanted})
        own_tools = _tools_of(instance) if self._step_takes_calls else self._toolbox.schemas
        rows_tools = []
        with contextlib.suppress(ValueError):  # that was logged when the prompt was rendered
            rows_tools = tools_in(row.metadata)
        return Opening(
            messages=row.prompt if messages is None else await _with_images_read(_messages_in(messages)),
            tools=list({tool["function"]["name"]: tool for tool in [*rows_tools, *own_tools]}.values()),
            as_the_row=messages is None and not own_tools,
            wants_calls=self._step_takes_calls or bool(self._entry.tools),
        )

    async def _step(self, instance: _UserEnvironment | None, move: Move) -> Reaction:
        if move.calls and self._entry.tools:
            return Reaction(messages=await _with_images_read(await self._toolbox.run(move.calls)))
        if instance is None:
            return Reaction()
        wanted = {"tool_calls": list(map(with_parsed_arguments, move.calls))} if self._step_takes_calls else {}
        result = await instance.step(move.completion, **wanted)
        if isinstance(result, str | list) or _is_message(result):
            return Reaction(messages=await _with_images_read(_messages_in(result)))
        return Reaction(scores=scores_in(result))

    async def _close(self, number: int) -> None:
        episode = self._episodes.pop(number, None)
        if not episode:  # it was never started, or its constructor raised
            return
        if episode.running_move:
            episode.running_move.cancel()
            await asyncio.wait([episode.running_move])
        try:
            if close := getattr(episode.instance, "close", None):
                async with awake.timeout(CLOSE_SECONDS):
                    closing = close()
                    if inspect.isawaitable(closing):
                        await closing
        except Exception:  # the episode is over, so only the log can tell of it
            traceback.print_exc()


def _has_async_method(owner: object, name: str) -> bool:
    return hasattr(owner, name) and is_async(getattr(owner, name))


def _tools_of(instance: object) -> list[Tool]:
    try:
        return [tool_of(schema) for schema in getattr(instance, "tools", None) or ()]
    except ValueError as error:
        raise JobError(f"has `tools` of which {error}") from None


def _messages_in(result: object) -> str | list[Message]:
    if isinstance(result, str):
        return result
    messages = [result] if isinstance(result, Mapping) else result
    if isinstance(messages, list) and messages and all(map(_is_message, messages)):
        return [dict(message) for message in messages]
    raise JobError(f"returned {shorten(repr(result), 80)}, where text or messages with a role are expected")


async def _with_images_read(messages: str | list[Message]) -> str | list[Message]:
    """The worker gets their bytes. Other episodes share this process, so they are read in a thread."""

    def read(part: Part) -> Part:
        return {"type": "image", "image": sources.read(part, Path())}

    if isinstance(messages, str) or not any(map(has_images, messages)):
        return messages
    try:
        return await asyncio.to_thread(with_image_parts, messages, read)
    except BadImage as error:
        raise JobError(f"gave an image that cannot be used: {error}") from None


def _is_message(value: object) -> bool:
    return isinstance(value, Mapping) and "role" in value
