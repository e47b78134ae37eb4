"""What an environment's processes run: one instance of the user's class for each open episode."""

import asyncio
import inspect
import time
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol, Self

import msgspec
from msgspec import Struct

from rollout_service import wire
from rollout_service.config.schema import Config
from rollout_service.errors import ConfigError, shorten
from rollout_service.records import Message
from rollout_service.rewards.forms.form import Scores, scores_in
from rollout_service.usercode.job import JobError
from rollout_service.usercode.loading import check_call, is_async, is_required, resolve, wanted_of
from rollout_service.usercode.pool import ProcessPool

CLOSE_SECONDS = 10  # for an instance's `close`
GRACE_SECONDS = 1  # the pool's deadline comes this much after the job's own, whose message says more
_OFFERED_TO_START = ("prompt", "answer", "metadata", "seed")


class Move(Struct, array_like=True):
    """A call of one method of an episode's instance."""

    episode: int
    kind: Literal["start", "step", "close"]
    completion: str = ""  # for `step`
    seed: int = 0  # for `start`


class Reaction(Struct):
    """The next messages, or the scores that end the episode. After `start` there may be neither."""

    messages: str | list[Message] | None = None
    scores: Scores | None = None


class EnvironmentTraits(Struct):
    """What the parameters of an environment's `start` say of it."""

    needs_answer: bool = False  # so a prompt without one is refused at the start


class _UserEnvironment(Protocol):
    async def start(self, **wanted: object) -> object: ...
    async def step(self, completion: str, /) -> object: ...


@dataclass
class _OpenEpisode:
    instance: _UserEnvironment
    seconds_used: float = 0.0  # by all its moves, which share one timeout
    running_move: asyncio.Task[object] | None = None


def environment_pool(config: Config) -> ProcessPool:
    """Its pinned calls take an encoded `Move`, and give a `Reaction`."""
    assert config.environment
    return ProcessPool(
        label="the environment",
        job=EnvironmentJob.load,
        arguments={"config_json": config.model_dump_json()},
        size=config.environment.processes,
        timeout=max(config.environment_seconds, CLOSE_SECONDS) + GRACE_SECONDS,
    )


class EnvironmentJob:
    """Keeps the instances of one process, and makes their moves. Making one imports the class, and checks it."""

    is_async = True
    _class: Any  # the user's, which may be any callable until it has been checked

    def __init__(self, config: Config) -> None:
        assert config.environment
        self._entry = config.environment
        self._episode_seconds = config.environment_seconds
        self._episodes: dict[int, _OpenEpisode] = {}
        try:
            self._class = resolve(self._entry, built_in={})
            check_call(self._class, self._entry)
            if not all(_has_async_method(self._class, name) for name in ("start", "step")):
                raise ConfigError(f"{self._entry.label} must be a class with the async methods start and step.")
            self._wanted = wanted_of(self._class.start, _OFFERED_TO_START)
            inspect.signature(self._class.start).bind(None, **dict.fromkeys(self._wanted))  # None stands for self
        except ConfigError as error:
            raise ConfigError(f"environment: {error}") from None
        except TypeError as error:
            raise ConfigError(f"environment: start may take {', '.join(_OFFERED_TO_START)}: {error}.") from None
        self.traits = EnvironmentTraits(needs_answer=is_required(self._class.start, "answer"))

    @classmethod
    def load(cls, config_json: str) -> Self:
        """The job of one process."""
        return cls(Config.model_validate_json(config_json))

    async def __call__(self, payload: bytes, row: bytes) -> Reaction:
        move = wire.decode(payload, Move)
        if move.kind == "close":
            await self._close(move.episode)
            return Reaction()
        if move.kind == "start":
            self._episodes[move.episode] = _OpenEpisode(self._class(**self._entry.args))
        episode = self._episodes[move.episode]
        began = time.monotonic()
        episode.running_move = asyncio.current_task()
        try:
            async with asyncio.timeout(self._episode_seconds - episode.seconds_used) as deadline:
                if move.kind == "start":
                    return await self._start(episode.instance, row, move.seed)
                return await _step(episode.instance, move.completion)
        except TimeoutError:
            if not deadline.expired():  # the environment's own error
                raise
            raise JobError(f"took more than its timeout_seconds, {self._episode_seconds:g} s, in one episode") from None
        finally:
            episode.seconds_used += time.monotonic() - began
            episode.running_move = None

    async def _start(self, instance: _UserEnvironment, row: bytes, seed: int) -> Reaction:
        offered = msgspec.structs.asdict(wire.decode_row(row)) | {"seed": seed}
        opening = await instance.start(**{name: offered[name] for name in self._wanted})
        if opening is None:
            return Reaction()
        return Reaction(messages=_messages_in(opening))

    async def _close(self, number: int) -> None:
        episode = self._episodes.pop(number, None)
        if not episode:  # it was never started, or its constructor raised
            return
        if episode.running_move:
            episode.running_move.cancel()
            await asyncio.wait([episode.running_move])
        try:
            if hasattr(episode.instance, "close"):
                async with asyncio.timeout(CLOSE_SECONDS):
                    closing = episode.instance.close()
                    if inspect.isawaitable(closing):
                        await closing
        except Exception:  # the episode is over, so only the log can tell of it
            traceback.print_exc()


def _has_async_method(owner: object, name: str) -> bool:
    return hasattr(owner, name) and is_async(getattr(owner, name))


async def _step(instance: _UserEnvironment, completion: str) -> Reaction:
    result = await instance.step(completion)
    if isinstance(result, str | list) or _is_message(result):
        return Reaction(messages=_messages_in(result))
    return Reaction(scores=scores_in(result))


def _messages_in(result: object) -> str | list[Message]:
    if isinstance(result, str):
        return result
    messages = [result] if isinstance(result, Mapping) else result
    if isinstance(messages, list) and messages and all(map(_is_message, messages)):
        return [dict(message) for message in messages]
    raise JobError(f"returned {shorten(repr(result), 80)}, where text or messages with a role are expected")


def _is_message(value: object) -> bool:
    return isinstance(value, Mapping) and "role" in value
