"""What a sandbox runs: one reward function, or the filter chain."""

import asyncio
import inspect
import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec import Struct

from rollout_service import rewards, wire
from rollout_service.config.schema import Config, FunctionConfig
from rollout_service.core import filters
from rollout_service.errors import ConfigError, describe, shorten
from rollout_service.records import Ids
from rollout_service.rewards.functions import check_call, is_async, resolve

OFFERED = ("completion", "prompt", "answer", "metadata", "response_ids", "finish_reason")


class RewardCall(Struct, array_like=True):
    completion: str
    row: bytes
    response_ids: Ids
    finish_reason: str


class JobError(Exception):
    pass


class RewardJob:
    def __init__(self, config: Config, index: int) -> None:
        entry = config.rewards[index]
        if entry.function == "overlong_penalty":
            entry = entry.model_copy(update={"args": {"max_tokens": config.sampling.max_new_tokens, **entry.args}})
        self._args = entry.args
        try:
            self._function = resolve(entry, {name: getattr(rewards, name) for name in rewards.__all__})
            declared = inspect.signature(self._function).parameters
            takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared.values())
            self._wanted = [name for name in OFFERED if (takes_all or name in declared) and name not in entry.args]
            check_call(self._function, entry, **dict.fromkeys(self._wanted))
        except ConfigError as error:
            hint = f" A reward is given {', '.join(OFFERED)}, and its `args`." if "be called" in str(error) else ""
            raise ConfigError(f"rewards.{index}: {error}{hint}") from None
        self.is_async = is_async(self._function)
        self.needs_answer = "answer" in self._wanted and "answer" in declared
        self.needs_answer = self.needs_answer and declared["answer"].default is inspect.Parameter.empty

    def __call__(self, payload: bytes) -> Any:
        call = wire.decode(payload, RewardCall)
        values = {"completion": call.completion, "response_ids": call.response_ids, "finish_reason": call.finish_reason}
        if not values.keys() >= set(self._wanted):
            row = wire.decode_row(call.row)
            values |= {"prompt": row.prompt, "answer": row.answer, "metadata": row.metadata}
        return self._function(**{name: values[name] for name in self._wanted}, **self._args)

    @staticmethod
    def finish(result: Any) -> dict[str, float]:
        if not isinstance(result, Mapping):
            return {"reward": _number(result, "returned")}
        if "reward" not in result:
            raise JobError(f"returned a dict without the key 'reward': {shorten(repr(result), 80)}")
        return {str(name): _number(value, f"returned, as {name!r},") for name, value in result.items()}


class FilterJob:
    is_async = needs_answer = False

    def __init__(self, config: Config) -> None:
        self._chain = []
        for index, entry in enumerate(config.filters):
            try:
                function = resolve(entry, filters.BUILT_IN)
                check_call(function, entry, None)
            except ConfigError as error:
                raise ConfigError(f"filters.{index}: {error}") from None
            self._chain.append((entry, function))

    def __call__(self, payload: bytes) -> str | None:
        group = wire.open_group(wire.decode(payload, wire.StoredGroup))
        for entry, function in self._chain:
            if reason := self._apply(entry, function, group):
                return reason
        return None

    @staticmethod
    def finish(result: str | None) -> str | None:
        return result

    @staticmethod
    def _apply(entry: FunctionConfig, function: Any, group: filters.ScoredGroup) -> str | None:
        try:
            answer = function(group, **entry.args)
            return filters.reason_of(asyncio.run(answer) if inspect.iscoroutine(answer) else answer, entry, group)
        except Exception as error:
            raise JobError(f"raised in {entry.label}: {describe(error)}") from None


def _number(value: Any, context: str) -> float:
    is_number = isinstance(value, numbers.Number | np.bool_) or getattr(value, "ndim", None) == 0
    if not is_number or not math.isfinite(value) or abs(float(value)) > 1e30:
        raise JobError(f"{context} {shorten(repr(value), 80)}, where a finite number is expected")
    return float(value)
