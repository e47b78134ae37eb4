"""Engine health and weight updates.

An engine does one thing at a time, and serves only while it holds the current weights or is loading them.
A failed load leaves its weights unknown. New weights become current as soon as one engine has them.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from rollout_service.config.schema import EngineConfig
from rollout_service.core.commands import BeginTransfer, Command, Connect, Load, Retire, SetPause, Warn
from rollout_service.core.messages import EngineInfo, PauseMode, Weights
from rollout_service.core.stats import SECONDS, Histogram
from rollout_service.errors import InvalidRequest

FIRST_START_TRIES = 3
CRASHES_BEFORE_REFUSAL = 3


@dataclass(slots=True)
class FleetEngine:
    index: int
    info: EngineInfo | None = None  # None while it is down
    busy: Connect | Load | BeginTransfer | SetPause | None = None
    loaded_weights: Weights | None = None
    paused: PauseMode | None = None
    out_of_reach: Weights | None = None
    was_up: bool = False
    dead: bool = False
    leaving: bool = False  # and once it is dead too, it has been drained
    failures: int = 0  # since its last finished sample
    retry_at: float = 0.0
    cause: str | None = None
    first_cause: str | None = None


@dataclass(slots=True)
class _Update:
    weights: Weights
    began: float
    strikes: Counter[int] = field(default_factory=Counter)
    refusal: str | None = None
    sent: bool = False


class Fleet:
    def __init__(
        self,
        config: EngineConfig,
        current: Weights,
        emit: Callable[[Command], None],
        capacity_changed: Callable[[int, int], None],
        update_ended: Callable[[Weights, str | None], None],
    ) -> None:
        self._config = config
        self._emit = emit
        self._capacity_changed = capacity_changed
        self._update_ended = update_ended
        self.engines = [FleetEngine(index) for index in range(config.count)]
        self.current = current
        self.pause: PauseMode | None = None
        self._update: _Update | None = None
        self.update_seconds = Histogram.of(SECONDS)

    @property
    def update_waits(self) -> bool:
        """Whether there is an update that no engine is working on."""
        return self._update is not None and not self._anyone_loads(self._update.weights)

    @property
    def settled(self) -> bool:
        """Whether every engine that is up has been paused, or resumed, as asked."""
        return all(engine.paused == self.pause and not engine.busy for engine in self.engines if engine.info)

    @property
    def starting(self) -> bool:
        """Asking an attached server again and again is no start."""
        engines = (engine for engine in self.engines if self.state_of(engine) == "starting")
        return any(not (self._config.urls and engine.failures) for engine in engines)

    @property
    def needs_weights(self) -> bool:
        up = [engine for engine in self.engines if engine.info and not engine.leaving]
        return bool(up) and not self._update and all(self.state_of(engine) == "needs_weights" for engine in up)

    def state_of(self, engine: FleetEngine) -> str:
        if engine.leaving:
            return "drained" if engine.dead else "draining"
        if not engine.info:
            starting = engine.busy and not (self._config.urls and engine.was_up)
            return "dead" if engine.dead else "starting" if starting else "down"
        if isinstance(engine.busy, Load | BeginTransfer):
            return "loading"
        if self.pause or engine.paused:
            return "paused"
        return "serving" if engine.loaded_weights == self.current else "needs_weights"

    def add(self) -> None:
        self.engines.append(FleetEngine(len(self.engines)))

    def drain(self, index: int, now: float) -> None:
        """It gets no new samples, and is retired once those that it has have moved or finished."""
        if index >= len(self.engines):
            raise InvalidRequest(f"There is no engine {index}: they are numbered from 0 to {len(self.engines) - 1}.")
        if all(engine.dead or engine.leaving for engine in self.engines if engine.index != index):
            raise InvalidRequest(f"Engine {index} is the last one. Add another first, or stop the run.")
        self.engines[index].leaving = True
        self._steer(self.engines[index], now)

    def retire(self, index: int) -> None:
        engine = self.engines[index]
        engine.info = engine.busy = engine.loaded_weights = engine.cause = None
        engine.dead = engine.leaving = True
        self._emit(Retire(index))

    def propose(self, weights: Weights, now: float) -> None:
        self._update = _Update(weights, now)
        for engine in self.engines:
            engine.out_of_reach = None
        self.tick(now)

    def withdraw(self, cause: str, now: float) -> None:
        """Give up on an update that no engine is working on."""
        if self._update and self.update_waits:
            self._end_update(self._update.refusal or cause)
            self.tick(now)

    def connected(self, index: int, info: EngineInfo, now: float) -> None:
        engine = self.engines[index]
        engine.info = info
        engine.loaded_weights = info.loaded_weights
        engine.paused = info.paused
        engine.busy = None
        engine.was_up = True
        engine.cause = None
        self._steer(engine, now)

    def worked(self, index: int) -> None:
        self.engines[index].failures = 0

    def done(self, index: int, loaded_weights: Weights | None, now: float) -> None:
        """The engine has loaded weights, paused or resumed, and now holds these weights."""
        engine = self.engines[index]
        if isinstance(engine.busy, SetPause):
            engine.paused = engine.busy.mode
        engine.busy = None
        engine.loaded_weights = loaded_weights
        engine.cause = None
        if not self._update:
            self._steer(engine, now)  # the others are unaffected, and there may be a thousand
            return
        if loaded_weights == self._update.weights:
            self.current = self._update.weights
            self.update_seconds.add((now - self._update.began,))
            self._end_update(None)
        self.tick(now)

    def refused(self, index: int, cause: str, loaded_weights: Weights | None, now: float) -> None:
        """A load failed, though the engine lives."""
        engine = self.engines[index]
        assert isinstance(engine.busy, Load | BeginTransfer)
        if self._update and engine.busy.weights == self._update.weights:
            self._strike(engine, CRASHES_BEFORE_REFUSAL, cause)
        else:
            engine.out_of_reach = engine.busy.weights
            self._emit(Warn(f"Engine {index} cannot load version {engine.busy.weights.version}: {cause}"))
        engine.busy = None
        engine.loaded_weights = loaded_weights
        engine.cause = cause
        self.tick(now)

    def down(self, index: int, cause: str, fatal: bool, now: float, counts: bool = True) -> None:
        engine = self.engines[index]
        attached = bool(self._config.urls)
        if self._update and getattr(engine.busy, "weights", None) == self._update.weights:
            self._strike(engine, 1, cause)
        if cause != engine.cause:
            self._emit(Warn(f"Engine {index} is down: {cause}"))
        engine.first_cause = engine.first_cause if engine.failures else cause
        engine.info = engine.busy = engine.loaded_weights = engine.out_of_reach = None
        engine.failures = max(engine.failures + counts, 1)
        engine.cause = cause
        restarts = self._config.max_restarts if engine.was_up else min(FIRST_START_TRIES - 1, self._config.max_restarts)
        engine.dead = fatal or (not attached and engine.failures > restarts)
        # Asking a server whether it is back costs nothing; starting one costs a lot.
        first, longest = (0.1, 1.0) if attached else (0.25, 30.0)
        engine.retry_at = now + min(first * 2 ** min(engine.failures - 1, 10), longest)
        self.tick(now)

    def tick(self, now: float) -> None:
        self._advance_update()
        for engine in self.engines:
            self._steer(engine, now)

    def _steer(self, engine: FleetEngine, now: float) -> None:
        if not engine.busy and not engine.dead and (command := self._next_command(engine, now)):
            engine.busy = command
            self._emit(command)
        self._capacity_changed(engine.index, self._capacity(engine))

    def _capacity(self, engine: FleetEngine) -> int:
        if not engine.info or self.pause or engine.paused or engine.leaving:
            return 0
        # Work may queue behind a load of the current weights, or the first engine to finish would get it all.
        weights = engine.busy.weights if isinstance(engine.busy, Load | BeginTransfer) else engine.loaded_weights
        return engine.info.capacity if weights == self.current else 0

    def _next_command(self, engine: FleetEngine, now: float) -> Connect | Load | SetPause | None:
        update = self._update
        if not engine.info:
            gpus_lent = self.pause == "release" and not update and not self._config.urls and engine.was_up
            return Connect(engine.index) if now >= engine.retry_at and not gpus_lent else None
        if engine.paused != self.pause:
            return SetPause(engine.index, self.pause)
        if update and update.weights.origin == "tensors":
            return None
        if update and update.strikes[engine.index] < CRASHES_BEFORE_REFUSAL:
            return Load(engine.index, update.weights)
        reachable = self.current.origin != "tensors" and engine.out_of_reach != self.current
        behind = engine.loaded_weights != self.current and self.pause != "release"
        return Load(engine.index, self.current) if behind and reachable else None

    def _advance_update(self) -> None:
        update = self._update
        up = [engine for engine in self.engines if engine.info]
        if not update or self._anyone_loads(update.weights):
            return
        if update.weights.origin == "tensors":
            if update.sent:
                self._end_update(update.refusal)
            elif up and self.settled:
                update.sent = True
                members = {e.index: replace(e.info, loaded_weights=e.loaded_weights) for e in up if e.info}
                transfer = BeginTransfer(members, update.weights)
                for engine in up:
                    engine.busy = transfer
                self._emit(transfer)
        elif max(update.strikes.values(), default=0) >= CRASHES_BEFORE_REFUSAL and all(
            update.strikes[engine.index] >= CRASHES_BEFORE_REFUSAL for engine in up
        ):
            self._end_update(update.refusal)

    def _anyone_loads(self, weights: Weights) -> bool:
        return any(getattr(engine.busy, "weights", None) == weights for engine in self.engines)

    def _strike(self, engine: FleetEngine, strikes: int, cause: str) -> None:
        assert self._update
        self._update.strikes[engine.index] += strikes
        self._update.refusal = self._update.refusal or f"engine {engine.index}: {cause}"

    def _end_update(self, refusal: str | None) -> None:
        assert self._update
        weights = self._update.weights
        self._update = None
        self._update_ended(weights, refusal)
