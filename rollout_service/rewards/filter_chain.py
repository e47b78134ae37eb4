"""The filter chain, where it has users' code in it. A chain of built-ins alone is applied by the core."""

import asyncio
import functools
import inspect
from collections.abc import Callable
from typing import Self

from rollout_service import wire
from rollout_service.config.schema import Config, FunctionConfig
from rollout_service.core import filters
from rollout_service.errors import ConfigError, describe
from rollout_service.records import Group
from rollout_service.rewards.forms import slime
from rollout_service.usercode.job import JobError
from rollout_service.usercode.loading import check_call, resolve
from rollout_service.usercode.pool import ProcessPool

MAX_PROCESSES = 4  # as for a reward by default; filters have no such setting


def filter_pool(config: Config) -> ProcessPool:
    """Its calls take an encoded `StoredGroup`, and give the reason for its rejection or None."""
    timeouts = [entry.timeout_seconds or config.call_seconds for entry in config.filters]
    return ProcessPool(
        label="the filter chain",
        job=FilterJob.load,
        arguments={"config_json": config.model_dump_json()},
        size=MAX_PROCESSES,
        timeout=max(timeouts, default=config.call_seconds),  # one call runs the whole chain
    )


class FilterJob:
    """Applies the filters in order, until one rejects the group. Making one imports them, and checks them."""

    is_async = False  # an async filter is run to its end within the call
    traits = None

    def __init__(self, config: Config) -> None:
        self._chain: list[tuple[FunctionConfig, Callable[[Group], object]]] = []
        for index, entry in enumerate(config.filters):
            try:
                self._chain.append((entry, _load_filter(entry, config)))
            except ConfigError as error:
                raise ConfigError(f"filters.{index}: {error}") from None

    @classmethod
    def load(cls, config_json: str) -> Self:
        """The job of one process."""
        return cls(Config.model_validate_json(config_json))

    def __call__(self, payload: bytes, _row: bytes) -> str | None:
        group = wire.open_group(wire.decode(payload, wire.StoredGroup))
        for entry, function in self._chain:
            try:
                answer = function(group)
                if inspect.iscoroutine(answer):
                    answer = asyncio.run(answer)
                reason = filters.reason_of(answer, entry, group)
            except Exception as error:
                raise JobError(f"raised in {entry.label}: {describe(error)}") from None
            if reason:
                return reason
        return None


def _load_filter(entry: FunctionConfig, config: Config) -> Callable[[Group], object]:
    function = resolve(entry, filters.BUILT_IN)
    if adapted := slime.as_our_filter(function, entry, config):
        return adapted
    check_call(function, entry, None)  # None stands for the group
    return functools.partial(function, **entry.args)
