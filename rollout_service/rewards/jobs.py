"""What a sandbox runs for scores and verdicts: one reward function, or the filter chain."""

import asyncio
import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec.structs import replace

from rollout_service import rewards, wire
from rollout_service.config.schema import Config, FunctionConfig
from rollout_service.core import filters
from rollout_service.errors import ConfigError, describe, shorten
from rollout_service.records import Group
from rollout_service.rewards.calls import RewardCall
from rollout_service.rewards.forms import native, slime, trl, verl
from rollout_service.rewards.forms.form import Scores
from rollout_service.rewards.remote import remote
from rollout_service.usercode.calls import JobError, Traits
from rollout_service.usercode.loading import check_call, is_async, resolve

_BUILT_IN = {name: getattr(rewards, name) for name in rewards.__all__} | {"remote": remote}


class RewardJob:
    def __init__(self, config: Config, index: int) -> None:
        entry = config.rewards[index]
        if entry.function == "overlong_penalty":
            entry = entry.model_copy(update={"args": {"max_tokens": config.sampling.max_new_tokens, **entry.args}})
        try:
            self._function = function = resolve(entry, _BUILT_IN)
            theirs = slime.form_of(function, entry, config) or trl.form_of(function, entry, config)
            self._form = theirs or verl.form_of(function, entry) or native.form_of(function, entry)
        except ConfigError as error:
            raise ConfigError(f"rewards.{index}: {error}") from None
        self.traits = replace(self._form.traits, is_async=is_async(function))

    def warm_up(self) -> None:
        """These import for seconds, which must not count against the first sample."""
        if self._function is rewards.math:
            rewards.math("1", "1")
        elif self._function is rewards.reasoning_gym:
            import reasoning_gym  # noqa: F401

    def __call__(self, payload: bytes, row: bytes) -> Any:
        call = replace(wire.decode(payload, RewardCall), row=row)
        result = self._form.call(call)
        return self._read_later(result, call) if inspect.isawaitable(result) else self._read(result, call)

    async def _read_later(self, result: Awaitable[Any], call: RewardCall) -> list[Scores | None]:
        return self._read(await result, call)

    def _read(self, result: Any, call: RewardCall) -> list[Scores | None]:
        if not self.traits.whole_group:
            return [self._form.read(result)]
        results = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(results, list | tuple) or len(results) != len(call.attempts):
            raise JobError(f"returned {shorten(repr(result), 80)}, where a list of {len(call.attempts)} is expected")
        return [self._form.read(each) for each in results]


class FilterJob:
    def __init__(self, config: Config) -> None:
        self.traits = Traits()
        self._chain: list[tuple[FunctionConfig, Callable[[Group], Any]]] = []
        for index, entry in enumerate(config.filters):
            try:
                function = resolve(entry, filters.BUILT_IN)
                if not (theirs := slime.as_our_filter(function, entry, config)):
                    check_call(function, entry, None)
            except ConfigError as error:
                raise ConfigError(f"filters.{index}: {error}") from None
            self._chain.append((entry, theirs or functools.partial(function, **entry.args)))

    def __call__(self, payload: bytes, _row: bytes) -> str | None:
        group = wire.open_group(wire.decode(payload, wire.StoredGroup))
        for entry, function in self._chain:
            try:
                answer = function(group)
                reason = filters.reason_of(asyncio.run(answer) if inspect.iscoroutine(answer) else answer, entry, group)
            except Exception as error:
                raise JobError(f"raised in {entry.label}: {describe(error)}") from None
            if reason:
                return reason
        return None
