"""Runs a user's `advantage` function in a pool of processes, and checks what it returns."""

import inspect
import math
import numbers
from collections.abc import Awaitable
from typing import Self

from rollout_service import wire
from rollout_service.config.schema import Config
from rollout_service.errors import ConfigError, shorten
from rollout_service.records import SampleAdvantage
from rollout_service.usercode.job import JobError
from rollout_service.usercode.loading import check_call, resolve
from rollout_service.usercode.output import OutputLog
from rollout_service.usercode.pool import ProcessPool

MAX_PROCESSES = 4  # a reward's default. Advantage functions and filters have no setting for it
_LARGEST = 3e38  # about the largest float32


def advantage_pool(config: Config, log: OutputLog | None = None) -> ProcessPool:
    """Returns the pool for the advantage function. A call takes an empty payload and an encoded `StoredGroup`."""
    entry = config.advantage
    return ProcessPool(
        label=f"the advantage {entry.label}",
        job=AdvantageJob.load,
        arguments={"config_json": config.model_dump_json()},
        size=MAX_PROCESSES,
        timeout=entry.timeout_seconds or config.call_seconds,
        log=log,
    )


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

    @classmethod
    def load(cls, config_json: str) -> Self:
        """Builds the job inside a pool's process."""
        return cls(Config.model_validate_json(config_json))

    def __call__(self, _: bytes, stored: bytes) -> list[SampleAdvantage] | Awaitable[list[SampleAdvantage]]:
        group = wire.open_group(wire.decode(stored, wire.StoredGroup))
        turns = [sample.turns for sample in group.samples]
        result = self._function(group, **self._entry.args)
        return _read_later(result, turns) if inspect.isawaitable(result) else _read(result, turns)


async def _read_later(result: Awaitable[object], turns: list[int]) -> list[SampleAdvantage]:
    return _read(await result, turns)


def _read(result: object, turns: list[int]) -> list[SampleAdvantage]:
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
    return all(map(_is_number, value)) if isinstance(value, list) else _is_number(value)


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and math.fabs(value) < _LARGEST
