"""What a sandbox runs for an environment: one instance of the user's class for each open episode."""

import asyncio
import inspect
import time
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, cast

import msgspec
from msgspec import Struct

from rollout_service import wire
from rollout_service.config.schema import Config
from rollout_service.errors import ConfigError, shorten
from rollout_service.records import Message
from rollout_service.rewards.forms.form import Scores, scores_in
from rollout_service.usercode.calls import JobError, Traits
from rollout_service.usercode.loading import check_call, is_async, resolve, wanted_of

CLOSE_SECONDS = 10
_AT_THE_START = ("prompt", "answer", "metadata", "seed")


class Move(Struct, array_like=True):
    episode: int
    kind: Literal["start", "step", "close"]
    completion: str = ""
    seed: int = 0


class Reaction(Struct):
    """The next messages, or the scores that end the episode. After `start` there may be neither."""

    messages: str | list[Message] | None = None
    scores: Scores | None = None


@dataclass
class _Episode:
    instance: Any
    seconds: float = 0.0
    running: asyncio.Task[Any] | None = None


class EnvironmentJob:
    def __init__(self, config: Config) -> None:
        assert config.environment
        self._entry = config.environment
        self._seconds = config.environment_seconds
        try:
            self._class = cast(Any, resolve(self._entry, {}))
            check_call(self._class, self._entry)
            if not all(is_async(getattr(self._class, name, int)) for name in ("start", "step")):
                raise ConfigError(f"{self._entry.label} must be a class with the async methods start and step.")
            self._wanted = wanted_of(self._class.start, _AT_THE_START)
            inspect.signature(self._class.start).bind(None, **dict.fromkeys(self._wanted))
        except ConfigError as error:
            raise ConfigError(f"environment: {error}") from None
        except TypeError as error:
            raise ConfigError(f"environment: start may take {', '.join(_AT_THE_START)}: {error}.") from None
        answer = inspect.signature(self._class.start).parameters.get("answer")
        self.traits = Traits(is_async=True, needs_answer=answer is not None and answer.default is answer.empty)
        self._episodes: dict[int, _Episode] = {}

    async def __call__(self, payload: bytes, row: bytes) -> Reaction:
        move = wire.decode(payload, Move)
        if move.kind == "close":
            await self._close(move.episode)
            return Reaction()
        if move.kind == "start":
            self._episodes[move.episode] = _Episode(self._class(**self._entry.args))
        episode = self._episodes[move.episode]
        began = time.monotonic()
        episode.running = asyncio.current_task()
        try:
            async with asyncio.timeout(self._seconds - episode.seconds) as limit:
                return await self._react(episode.instance, move, row)
        except TimeoutError:
            if limit.expired():
                raise JobError(f"took more than its timeout_seconds, {self._seconds:g} s, in one episode") from None
            raise
        finally:
            episode.seconds = episode.seconds + time.monotonic() - began
            episode.running = None

    async def _react(self, instance: Any, move: Move, row: bytes) -> Reaction:
        if move.kind == "start":
            values = msgspec.structs.asdict(wire.decode_row(row)) | {"seed": move.seed}
            result = await instance.start(**{name: values[name] for name in self._wanted})
            return Reaction(None if result is None else _messages_in(result))
        result = await instance.step(move.completion)
        if isinstance(result, str | list) or (isinstance(result, Mapping) and "role" in result):
            return Reaction(_messages_in(result))
        return Reaction(scores=scores_in(result))

    async def _close(self, number: int) -> None:
        if not (episode := self._episodes.pop(number, None)):
            return
        if episode.running:
            episode.running.cancel()
            await asyncio.wait([episode.running])
        try:
            async with asyncio.timeout(CLOSE_SECONDS):
                if inspect.isawaitable(closing := getattr(episode.instance, "close", int)()):
                    await closing
        except Exception:  # the episode is over, so only the log can tell of it
            traceback.print_exc()


def _messages_in(result: Any) -> str | list[Message]:
    messages = [result] if isinstance(result, Mapping) else result
    if isinstance(messages, str):
        return messages
    if isinstance(messages, list) and messages and all(isinstance(m, Mapping) and "role" in m for m in messages):
        return [dict(message) for message in messages]
    raise JobError(f"returned {shorten(repr(result), 80)}, where text or messages with a role are expected")
