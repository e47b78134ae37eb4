"""Engine health and weight updates.

An engine does one thing at a time, and serves only while it has the current weights or is loading them.
A failed load leaves its weights unknown. New weights become current as soon as one engine has them.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from msgspec.structs import replace

from rollout_service.config.engines.base import EngineConfig
from rollout_service.core.commands import BeginTransfer, Command, Connect, Load, Retire, SetPause, Warn
from rollout_service.core.messages import EngineInfo, Gauges, PauseMode, Weights
from rollout_service.core.report.stats import SECONDS, Histogram
from rollout_service.errors import InvalidRequest

FIRST_START_TRIES = 3  # for an engine that has never been up
# An engine is asked to load an update until it has this many strikes. A crash is one, and a refusal is all of them.
MAX_STRIKES = 3

# The first and the longest back-off, in seconds. Asking a server whether it is back costs nothing; a start costs a lot.
RECONNECT_SECONDS = (0.1, 1.0)
RESTART_SECONDS = (0.25, 30.0)
_MAX_DOUBLINGS = 10  # past either limit, and keeps the power from overflowing

EngineStatus = Literal[
    "starting", "down", "dead", "loading", "paused", "serving", "needs_weights", "draining", "drained"
]


@dataclass(slots=True)
class FleetEngine:
    """What is known of one engine. Only `Fleet` changes it."""

    index: int
    info: EngineInfo | None = None  # None while it is down
    gauges: Gauges | None = None  # the latest since it was last down
    busy_with: Connect | Load | BeginTransfer | SetPause | None = None  # the command that it has yet to answer
    loaded_weights: Weights | None = None  # None while they are unknown
    paused: PauseMode | None = None
    unloadable: Weights | None = None  # weights that it failed to catch up with, and is not asked for again
    was_up: bool = False
    dead: bool = False  # it is not started again
    leaving: bool = False  # it is being drained; once it is dead too, it has been
    failures: int = 0  # since its last finished sample
    retry_at: float = 0.0  # the earliest time for its next `Connect`
    cause: str | None = None  # why it is down, or lacks the weights
    first_cause: str | None = None  # that of the first of those failures

    @property
    def loading(self) -> Weights | None:
        """The weights that it is loading or receiving."""
        return self.busy_with.weights if isinstance(self.busy_with, Load | BeginTransfer) else None


@dataclass(slots=True)
class _Update:
    """Weights that have been proposed, and that no engine has yet."""

    weights: Weights
    began: float
    strikes: Counter[int] = field(default_factory=Counter)  # by engine
    refusal: str | None = None  # the cause of the first strike
    sent: bool = False  # whether its tensors have been asked for, which happens only once


class Fleet:
    """Steers every engine towards being up, paused as `pause` says, and on the newest weights."""

    def __init__(
        self,
        *,
        config: EngineConfig,
        current: Weights,
        emit: Callable[[Command], None],
        capacity_changed: Callable[[int, int], None],
        update_ended: Callable[[Weights, str | None], None],
    ) -> None:
        """`capacity_changed` is given an engine and its usable slots, and `update_ended` weights and any refusal."""
        self._config = config
        self._attached = bool(config.urls)  # the servers are someone else's, so they are reached but never started
        self._emit = emit
        self._capacity_changed = capacity_changed
        self._update_ended = update_ended
        self.engines = [FleetEngine(index) for index in range(config.count)]
        self.current = current
        self.pause: PauseMode | None = None  # what the trainer has asked for
        self._update: _Update | None = None
        self.update_seconds = Histogram.of(SECONDS)

    @property
    def was_up(self) -> bool:
        """Whether any engine has been ready."""
        return any(engine.was_up for engine in self.engines)

    @property
    def update_waits(self) -> bool:
        """Whether there is an update that no engine is working on."""
        return self._update is not None and not self._anyone_loads(self._update.weights)

    @property
    def settled(self) -> bool:
        """Whether every engine that is up has been paused, or resumed, as asked."""
        return all(engine.paused == self.pause and not engine.busy_with for engine in self.engines if engine.info)

    @property
    def starting(self) -> bool:
        """Whether any engine is starting. Asking an attached server again and again is no start."""
        engines = (engine for engine in self.engines if self.state_of(engine) == "starting")
        return any(not (self._attached and engine.failures) for engine in engines)

    @property
    def needs_weights(self) -> bool:
        """Whether nothing can be generated until the trainer sends the current weights again."""
        up = [engine for engine in self.engines if engine.info and not engine.leaving]
        return bool(up) and not self._update and all(self.state_of(engine) == "needs_weights" for engine in up)

    @property
    def all_current(self) -> bool:
        """Whether every engine that is still in use has the current weights."""
        return all(engine.loaded_weights == self.current for engine in self.engines if not engine.dead)

    def state_of(self, engine: FleetEngine) -> EngineStatus:
        if engine.leaving:
            return "drained" if engine.dead else "draining"
        if not engine.info:
            if engine.dead:
                return "dead"
            reconnecting = self._attached and engine.was_up
            return "starting" if engine.busy_with and not reconnecting else "down"
        if engine.loading:
            return "loading"
        if self.pause or engine.paused:
            return "paused"
        return "serving" if engine.loaded_weights == self.current else "needs_weights"

    def add(self) -> None:
        """The new engine takes the next number, and is started at the next tick."""
        self.engines.append(FleetEngine(len(self.engines)))

    def drain(self, index: int, now: float) -> None:
        """It gets no new samples, and is retired once those that it has have moved or finished."""
        if index >= len(self.engines):
            raise InvalidRequest(f"There is no engine {index}: they are numbered from 0 to {len(self.engines) - 1}.")
        others = [each for each in self.engines if each.index != index and not each.dead and not each.leaving]
        if not others:
            raise InvalidRequest(f"Engine {index} is the last one. Add another first, or stop the run.")
        if self._alone_has_tensors(self.engines[index], others):
            raise InvalidRequest(
                f"Engine {index} alone has the newest weights, which came as tensors and are kept nowhere else. "
                "Drain it after the trainer's next update."
            )
        self.engines[index].leaving = True
        self._steer(self.engines[index], now)

    def retire(self, index: int) -> None:
        """Takes a drained engine out for good. It keeps its number."""
        engine = self.engines[index]
        engine.info = None
        engine.busy_with = None
        engine.loaded_weights = None
        engine.cause = None
        engine.dead = True
        engine.leaving = True
        self._emit(Retire(index))

    def propose(self, weights: Weights, now: float) -> None:
        """Begins an update, which ends in one call of `update_ended`."""
        self._update = _Update(weights, now)
        for engine in self.engines:
            engine.unloadable = None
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
        engine.busy_with = None
        engine.was_up = True
        engine.cause = None
        self._steer(engine, now)

    def generated(self, index: int) -> None:
        """The engine has finished a sample, so its restarts are counted afresh."""
        self.engines[index].failures = 0

    def gauged(self, index: int, gauges: Gauges) -> None:
        """Keeps the engine's latest gauges, for snapshots."""
        self.engines[index].gauges = gauges

    def answered(self, index: int, loaded_weights: Weights | None, now: float) -> None:
        """The engine has loaded weights, paused or resumed, and has these weights."""
        engine = self.engines[index]
        if isinstance(engine.busy_with, SetPause):
            engine.paused = engine.busy_with.mode
        engine.busy_with = None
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

    def load_failed(self, index: int, *, cause: str, loaded_weights: Weights | None, now: float) -> None:
        """A load failed, though the engine lives."""
        engine = self.engines[index]
        weights = engine.loading
        assert weights
        if self._update and weights == self._update.weights:
            self._strike(engine, MAX_STRIKES, cause)
        else:
            engine.unloadable = weights
            self._emit(Warn(f"Engine {index} cannot load version {weights.version}: {cause}"))
        engine.busy_with = None
        engine.loaded_weights = loaded_weights
        engine.cause = cause
        self.tick(now)

    def down(self, index: int, *, cause: str, fatal: bool, uses_a_restart: bool, now: float) -> None:
        """The engine is lost. It is tried again after a back-off, unless that is hopeless or its restarts are spent."""
        engine = self.engines[index]
        if self._update and engine.loading == self._update.weights:
            self._strike(engine, 1, cause)
        if cause != engine.cause:
            self._emit(Warn(f"Engine {index} is down: {cause}"))
        if not engine.failures:
            engine.first_cause = cause
        if uses_a_restart or not engine.failures:
            engine.failures += 1
        engine.info = None
        engine.gauges = None
        engine.busy_with = None
        engine.loaded_weights = None
        engine.unloadable = None
        engine.cause = cause
        engine.dead = fatal or self._out_of_restarts(engine)
        engine.retry_at = now + self._back_off_seconds(engine)
        self.tick(now)

    def tick(self, now: float) -> None:
        """Gives each engine that is free its next command. It may be called at any time."""
        self._advance_update()
        for engine in self.engines:
            self._steer(engine, now)

    def _alone_has_tensors(self, engine: FleetEngine, others: list[FleetEngine]) -> bool:
        weights = engine.loading or engine.loaded_weights
        if not weights or weights.origin != "tensors" or engine.leaving:
            return False
        needed = weights == self.current or engine.loading is not None
        return needed and all((each.loading or each.loaded_weights) != weights for each in others)

    def _out_of_restarts(self, engine: FleetEngine) -> bool:
        if self._attached:
            return False
        restarts = self._config.max_restarts
        if not engine.was_up:
            restarts = min(restarts, FIRST_START_TRIES - 1)
        return engine.failures > restarts

    def _back_off_seconds(self, engine: FleetEngine) -> float:
        first, longest = RECONNECT_SECONDS if self._attached else RESTART_SECONDS
        return min(first * 2.0 ** min(engine.failures - 1, _MAX_DOUBLINGS), longest)

    def _steer(self, engine: FleetEngine, now: float) -> None:
        if not engine.busy_with and not engine.dead:
            engine.busy_with = self._next_command(engine, now)
            if engine.busy_with:
                self._emit(engine.busy_with)
        self._capacity_changed(engine.index, self._capacity(engine))

    def _capacity(self, engine: FleetEngine) -> int:
        if not engine.info or self.pause or engine.paused or engine.leaving:
            return 0
        # Samples may queue behind a load of the current weights, or the first engine to finish would get them all.
        weights = engine.loading or engine.loaded_weights
        return engine.info.capacity if weights == self.current else 0

    def _next_command(self, engine: FleetEngine, now: float) -> Connect | Load | SetPause | None:
        update = self._update
        if not engine.info:
            # The trainer has the GPUs of a released engine, so a restart waits unless an update needs it.
            gpus_lent = self.pause == "release" and not update and not self._attached and engine.was_up
            return Connect(engine.index) if now >= engine.retry_at and not gpus_lent else None
        if engine.paused != self.pause:
            return SetPause(engine.index, self.pause)
        if update and update.weights.origin == "tensors":
            return None  # it stays free for the transfer, which all engines begin together
        if update and update.strikes[engine.index] < MAX_STRIKES:
            return Load(engine.index, update.weights)
        # Tensors are kept nowhere, so only the trainer can send them again.
        loadable = self.current.origin != "tensors" and engine.unloadable != self.current
        behind = engine.loaded_weights != self.current and self.pause != "release"
        return Load(engine.index, self.current) if behind and loadable else None

    def _advance_update(self) -> None:
        """Begins a transfer once the engines are free, and ends an update that has failed on all of them."""
        update = self._update
        if not update or self._anyone_loads(update.weights):
            return
        up = [engine for engine in self.engines if engine.info]
        if update.weights.origin != "tensors":
            struck_out = {index for index, strikes in update.strikes.items() if strikes >= MAX_STRIKES}
            if struck_out and all(engine.index in struck_out for engine in up):
                self._end_update(update.refusal)
        elif update.sent:
            self._end_update(update.refusal)
        elif up and self.settled:
            update.sent = True
            self._begin_transfer(update.weights)

    def _begin_transfer(self, weights: Weights) -> None:
        transfer = BeginTransfer({}, weights)
        for engine in self.engines:
            if engine.info:
                transfer.engines[engine.index] = replace(engine.info, loaded_weights=engine.loaded_weights)
                engine.busy_with = transfer
        self._emit(transfer)

    def _anyone_loads(self, weights: Weights) -> bool:
        return any(engine.loading == weights for engine in self.engines)

    def _strike(self, engine: FleetEngine, strikes: int, cause: str) -> None:
        assert self._update
        self._update.strikes[engine.index] += strikes
        self._update.refusal = self._update.refusal or f"engine {engine.index}: {cause}"

    def _end_update(self, refusal: str | None) -> None:
        assert self._update
        weights = self._update.weights
        self._update = None
        self._update_ended(weights, refusal)
