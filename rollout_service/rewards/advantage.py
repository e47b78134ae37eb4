"""What the processes of a user's `advantage` run."""

import inspect
import math
import numbers
from collections.abc import Awaitable
from typing import Self

from rollout_service import wire
from rollout_service.config.schema import Config
from rollout_service.errors import ConfigError, shorten
from rollout_service.usercode.job import JobError
from rollout_service.usercode.loading import check_call, resolve
from rollout_service.usercode.output import OutputLog
from rollout_service.usercode.pool import ProcessPool

MAX_PROCESSES = 4  # as for a reward by default. Neither this nor a filter has such a setting
_LARGEST = 3e38  # that float32 holds


def advantage_pool(config: Config, log: OutputLog | None = None) -> ProcessPool:
    """Its calls take an encoded `StoredGroup` beside an empty payload, and give a number for each sample."""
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
    """Making one imports the function, and checks it."""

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
        """The job of one process."""
        return cls(Config.model_validate_json(config_json))

    def __call__(self, _: bytes, stored: bytes) -> list[float] | Awaitable[list[float]]:
        group = wire.open_group(wire.decode(stored, wire.StoredGroup))
        size = len(group.samples)
        result = self._function(group, **self._entry.args)
        return _read_later(result, size) if inspect.isawaitable(result) else _read(result, size)


async def _read_later(result: Awaitable[object], size: int) -> list[float]:
    return _read(await result, size)


def _read(result: object, size: int) -> list[float]:
    values = result.tolist() if hasattr(result, "tolist") else result  # an array or a tensor
    if not isinstance(values, list | tuple) or len(values) != size or not all(map(_is_number, values)):
        raise JobError(f"returned {shorten(repr(result), 80)}, where {size} finite numbers are expected")
    return [float(value) for value in values]


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and math.fabs(value) < _LARGEST
