"""Runs a group's advantage function and filters in processes, if any is the user's. The core runs built-ins itself."""

import asyncio
import inspect
import math
import numbers
from collections.abc import Callable
from typing import Any

from rollout_service import wire
from rollout_service.config.functions import FunctionConfig
from rollout_service.config.schema import Config
from rollout_service.core.batching import filters
from rollout_service.errors import ConfigError, shorten
from rollout_service.records import Group, SampleAdvantage, split_advantage
from rollout_service.rewards.forms import slime
from rollout_service.usercode.job import Job, JobError
from rollout_service.usercode.loading import check_call, resolve
from rollout_service.usercode.output import OutputLog
from rollout_service.usercode.pool import ProcessPool

MAX_PROCESSES = 4  # a reward's default. Advantage functions and filters have no setting for it
_LARGEST = 3e38  # about the largest float32


class FilterChain:
    """The process pools of a run's filters and advantage function.

    Each has a pool of its own, so that its timeouts and crashes are blamed on it alone.
    """

    def __init__(self, config: Config, log: OutputLog | None = None) -> None:
        self._pools = [group_pool(config, index, log) for index in range(len(config.filters))]
        self._advantage = None if config.advantage.built_in else group_pool(config, None, log)
        self._all_pools = [*self._pools, *filter(None, [self._advantage])]

    async def start(self) -> None:
        """Imports the functions. Raises `ConfigError` for one that cannot be used."""
        await asyncio.gather(*(pool.start() for pool in self._all_pools))

    async def advantages_of(self, group: bytes) -> list[SampleAdvantage] | None:
        """Runs the user's advantage function on an encoded `StoredGroup`, if there is one. Raises `CallFailed`."""
        advantages: list[SampleAdvantage] | None = await self._advantage.call(b"", group) if self._advantage else None
        return advantages

    async def reason_against(
        self, group: bytes, answer_type: wire.AnswerType, advantages: list[SampleAdvantage] | None = None
    ) -> str | None:
        """Returns the reason of the first filter to reject an encoded `StoredGroup`, or None. Raises `CallFailed`."""
        payload = wire.encode((answer_type, advantages))
        for pool in self._pools:
            reason: str | None = await pool.call(payload, group)
            if reason:
                return reason
        return None

    def close(self) -> None:
        for pool in self._all_pools:
            pool.close()


def group_pool(config: Config, index: int | None, log: OutputLog | None = None) -> ProcessPool:
    """Returns the pool of processes that runs `config.filters[index]`, or with None the advantage function."""
    entry = config.advantage if index is None else config.filters[index]
    return ProcessPool(
        subject=f"the {'advantage' if index is None else 'filter'} {entry.label}",
        job=_load_job,
        arguments={"config_json": config.model_dump_json(), "index": index},
        size=MAX_PROCESSES,
        timeout=entry.timeout_seconds or config.call_seconds,
        log=log,
    )


def _load_job(config_json: str, index: int | None) -> Job:
    """Builds, inside a pool's process, the job of the filter at `index`, or with None of the advantage function."""
    config = Config.model_validate_json(config_json)
    return AdvantageJob(config) if index is None else FilterJob(config, index)


class FilterJob:
    """Applies `config.filters[index]` to a group. The constructor imports the function and checks its signature."""

    is_async = False  # an async filter is run to its end within the call
    traits = None

    def __init__(self, config: Config, index: int) -> None:
        self._entry = config.filters[index]
        try:
            self._function = _load_filter(self._entry, config)
        except ConfigError as error:
            raise ConfigError(f"filters.{index}: {error}") from None

    def __call__(self, payload: bytes, stored: bytes) -> object:
        answer_type, advantages = wire.decode(payload, tuple[wire.AnswerType, list[SampleAdvantage] | None])
        group = wire.open_group(wire.decode(stored, wire.StoredGroup))
        for sample, advantage in zip(group.samples, advantages or (), strict=False):
            sample.advantage, sample.turn_advantages = split_advantage(advantage)
        return _when_ready(self._function(group, answer_type), lambda verdict: self._read(verdict, group))

    def _read(self, verdict: object, group: Group) -> str | None:
        try:
            return filters.reason_of(verdict, self._entry, group)
        except TypeError as error:  # it says what was returned
            raise JobError(str(error)) from None


def _load_filter(entry: FunctionConfig, config: Config) -> Callable[[Group, wire.AnswerType], object]:
    function = resolve(entry, filters.BUILT_IN)
    if adapted := slime.as_our_filter(function, entry, config):
        return adapted
    check_call(function, entry, None)  # None stands for the group
    return lambda group, _: function(group, **entry.args)


class AdvantageJob:
    """Calls the user's advantage function on a group. The constructor imports the function and checks its signature."""

    is_async = False  # an async function is run to its end within the call
    traits = None

    def __init__(self, config: Config) -> None:
        self._entry = config.advantage
        try:
            self._function = resolve(self._entry, {})
            check_call(self._function, self._entry, None)  # None stands for the group
        except ConfigError as error:
            raise ConfigError(f"advantage: {error}") from None

    def __call__(self, _: bytes, stored: bytes) -> object:
        group = wire.open_group(wire.decode(stored, wire.StoredGroup))
        turns = [sample.turns for sample in group.samples]
        return _when_ready(self._function(group, **self._entry.args), lambda result: _advantages_in(result, turns))


def _when_ready(result: Any, read: Callable[[object], object]) -> object:
    """Returns `read` of a function's result, or a coroutine that gives it if the result must be awaited."""

    async def later() -> object:
        return read(await result)

    return later() if inspect.isawaitable(result) else read(result)


def _advantages_in(result: object, turns: list[int]) -> list[SampleAdvantage]:
    """Returns the function's result as floats, or raises `JobError`. `turns` has each sample's number of turns."""
    values = _plain(result)
    if not isinstance(values, list) or len(values) != len(turns) or not all(map(_is_advantage, values)):
        raise JobError(
            f"returned {shorten(repr(result), 80)}, where {len(turns)} finite numbers are expected, "
            "or for any sample a sequence of them, with one for each of its turns"
        )
    for index, (value, count) in enumerate(zip(values, turns, strict=True)):
        if isinstance(value, list) and len(value) != count:
            raise JobError(f"returned {len(value)} values for sample {index}, whose `turns` is {count}")
    return [list(map(float, value)) if isinstance(value, list) else float(value) for value in values]


def _plain(value: object) -> object:
    """Turns arrays, tensors and other sequences into lists, at any depth."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    return list(map(_plain, value)) if isinstance(value, list | tuple | range) else value


def _is_advantage(value: object) -> bool:
    values = value if isinstance(value, list) else [value]
    return all(isinstance(each, numbers.Real) and math.fabs(each) < _LARGEST for each in values)
