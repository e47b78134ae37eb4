"""Finds engines that are far slower than the rest, and moves samples off them and off those that are being drained.

A slow engine gets only what it can finish in time, and its samples move once a batch might have to wait for them.
They keep their tokens. An episode cannot leave its environment, nor a sample the group that it is scored with,
so those stay with their worker, which has another engine make their tokens.
"""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass

from rollout_service.config.schema import Config
from rollout_service.core.batching.admission import Admission
from rollout_service.core.commands import Command, Warn
from rollout_service.core.dispatch import Dispatcher
from rollout_service.core.fleet import Fleet
from rollout_service.core.open_group import OpenGroup

SLOW = 1 / 3
RECOVERED = 0.8  # shares of the fleet's speed
SLOW_SECONDS = 5  # of work, so that a hiccup does not count
LOOK_SECONDS = 0.5
# A slow engine that gets no work is lent one sample now and then, for long enough to show its speed.
TRIAL_EVERY_SECONDS = 30
TRIAL_SECONDS = 2


@dataclass(slots=True)
class _Pace:
    speed: float
    behind_for: float = 0.0
    slow: bool = False
    tried_at: float = 0.0


class Stragglers:
    def __init__(
        self,
        config: Config,
        fleet: Fleet,
        dispatcher: Dispatcher,
        admission: Admission,
        emit: Callable[[Command], None],
        whole_groups: bool,
    ) -> None:
        self._fleet = fleet
        self._dispatcher = dispatcher
        self._admission = admission
        self._emit = emit
        self._pinned = whole_groups or config.environment is not None
        self._paces: dict[int, _Pace] = {}
        self._fleet_speed = 0.0
        self._weighted_speeds = self._weights = 0.0
        self._mean_tokens = 0.0
        self._most_tokens = float(config.sampling.max_new_tokens)
        self._batch_seconds = 0.0
        self._filling = admission.ledger.filling
        self._filling_since = math.nan
        self._looked_at = -math.inf

    def measured(self, engine: int, speed: float) -> None:
        if speed:
            self._paces.setdefault(engine, _Pace(speed)).speed = speed

    def scored(self, tokens: int) -> None:
        self._mean_tokens += (tokens - self._mean_tokens) * (0.02 if self._mean_tokens else 1)
        self._most_tokens = max(self._most_tokens * 0.9995, tokens)

    def forget(self, engine: int) -> None:
        self._paces.pop(engine, None)
        self._dispatcher.set_ration(engine, None)

    def sample_seconds(self, engine: int) -> float:
        """How long the mean sample takes there, or 0 while that is unknown."""
        return self._mean_tokens / self._paces[engine].speed if engine in self._paces else 0.0

    def slowness(self, engine: int) -> str | None:
        if not (pace := self._paces.get(engine)) or not pace.slow:
            return None
        return f"it makes {pace.speed:.3g} tokens a second for each sample, and the others {self._fleet_speed:.3g}"

    def tick(self, now: float) -> None:
        if now - self._looked_at < LOOK_SECONDS:
            return
        self._looked_at = now
        self._time_the_batches(now)
        working = [e.index for e in self._fleet.engines if self._fleet.state_of(e) in ("serving", "loading", "paused")]
        self._fleet_speed = self._speed_of([index for index in working if index in self._paces])
        for engine in self._fleet.engines:
            slow = engine.index in self._paces and self._judge(engine.index, now)
            self._move(engine.index, engine.leaving, slow, now)

    def _time_the_batches(self, now: float) -> None:
        if (filled := self._admission.ledger.filling - self._filling) > 0 and not math.isnan(self._filling_since):
            self._batch_seconds = (now - self._filling_since) / filled
        if filled:
            self._filling = self._filling + filled
            self._filling_since = now

    def _speed_of(self, engines: list[int]) -> float:
        """What a healthy engine makes now, but no more than it usually does: an idle one is faster than a full one."""
        speeds = {index: self._paces[index].speed for index in engines if not self._paces[index].slow}
        if not speeds:
            return 0.0
        tokens = {index: speed * self._dispatcher.generating(index) for index, speed in speeds.items()}
        if any(tokens.values()):
            self._weights = self._weights * 0.99 + sum(tokens.values())
            self._weighted_speeds = self._weighted_speeds * 0.99 + sum(speeds[i] * tokens[i] for i in speeds)
        usual = self._weighted_speeds / self._weights if self._weights else 0.0
        return min(statistics.median_high(speeds.values()), usual)

    def _judge(self, engine: int, now: float) -> bool:
        pace = self._paces[engine]
        if pace.speed >= self._fleet_speed * (RECOVERED if pace.slow else SLOW):
            pace.slow = False
            pace.behind_for = 0.0
        elif not pace.slow and self._dispatcher.generating(engine) and not self._fleet.pause:
            pace.behind_for += LOOK_SECONDS
            if pace.behind_for >= SLOW_SECONDS:
                pace.slow = True
                pace.tried_at = now - TRIAL_SECONDS
                self._emit(Warn(f"Engine {engine} is slow: {self.slowness(engine)}."))
        return pace.slow

    def _move(self, engine: int, leaving: bool, slow: bool, now: float) -> None:
        self._dispatcher.set_ration(engine, self._ration(engine, now) if slow else None)
        yields = slow and now - self._paces[engine].tried_at >= TRIAL_SECONDS

        def chosen(work: OpenGroup) -> bool:
            return yields and self._seconds_to_spare(self._admission.batches_to_spare(work)) <= 0

        if self._pinned:
            self._dispatcher.relay(engine, chosen)
        elif leaving:
            self._dispatcher.recall(engine, lambda _: True)
        elif yields:
            self._dispatcher.recall(engine, chosen)

    def _ration(self, engine: int, now: float) -> float:
        pace = self._paces[engine]
        if self._seconds_to_spare(self._admission.batches_to_spare_if_new) >= self.sample_seconds(engine):
            return math.inf
        trial_is_due = self._dispatcher.ration(engine) == 1 or now - pace.tried_at > TRIAL_EVERY_SECONDS
        if trial_is_due and not self._dispatcher.generating(engine):  # or it would keep due samples from moving
            pace.tried_at = now  # the trial has yet to begin
            return 1
        return 0

    def _seconds_to_spare(self, batches: float) -> float:
        """How long a sample can be delayed, and still be made in time by a healthy engine if it proves long."""
        if batches == math.inf:
            return math.inf
        return batches * self._batch_seconds - self._most_tokens / self._fleet_speed
