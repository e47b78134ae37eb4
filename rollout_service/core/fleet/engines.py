"""The engines' weights, pauses and draining, on top of the lifecycle in `servers.py`.

An engine does one thing at a time, and serves only while it has the current weights or is loading them.
A failed load leaves its weights unknown. New weights become current as soon as one engine has them.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from rollout_service.config.schema import Config
from rollout_service.core.commands import BeginTransfer, Command, Connect, Load, Retire, SetPause, Warn
from rollout_service.core.fleet.dispatch import Dispatcher, Workload
from rollout_service.core.fleet.servers import FleetServer, State
from rollout_service.core.ledger import Ledger
from rollout_service.core.messages import EngineInfo, Gauges, PauseMode, Weights
from rollout_service.core.report.stats import SECONDS, Histogram
from rollout_service.errors import InvalidRequest, WeightsNeeded

# An engine is asked to load an update until it has this many strikes. A crash is one, and a refusal is all of them.
MAX_STRIKES = 3
_SHOWN_AS: dict[State, str] = {"reconnecting": "down", "pausing": "paused"}


@dataclass(slots=True, eq=False, kw_only=True)
class FleetEngine(FleetServer):
    """The core's record of one engine. Only `Fleet` changes it."""

    load: Workload
    info: EngineInfo | None = None  # None unless it is up
    gauges: Gauges | None = None  # the latest since it was last down
    busy_with: Load | BeginTransfer | SetPause | None = None  # the command that it has yet to answer
    loaded_weights: Weights | None = None  # None while they are unknown
    paused: PauseMode | None = None
    unloadable: Weights | None = None  # weights that it failed to catch up with, and is not asked for again
    leaving: bool = False  # whether it is to be drained. Until then, it goes through its states like any other

    @property
    def status(self) -> str:
        """The engine's state as `/health` and the status page name it."""
        if self.leaving:
            return "drained" if self.gone else "draining"
        return _SHOWN_AS.get(self.state, self.state)

    @property
    def loading(self) -> Weights | None:
        """The weights that the engine is loading or receiving."""
        return self.busy_with.weights if isinstance(self.busy_with, Load | BeginTransfer) else None

    def begin(self, command: Load | BeginTransfer | SetPause) -> None:
        """Marks the free engine as busy with a command."""
        self.move("set_pause" if isinstance(command, SetPause) else "load")
        self.busy_with = command

    def forget_session(self) -> None:
        """Forgets all that held only while the engine was up."""
        self.info = self.gauges = self.busy_with = self.loaded_weights = self.unloadable = None


@dataclass(slots=True)
class _Update:
    """Weights that have been proposed, and that no engine has yet."""

    weights: Weights
    began: float
    strikes: Counter[int] = field(default_factory=Counter)  # by engine
    refusal: str | None = None  # the cause of the first strike
    sent: bool = False  # whether its tensors have been asked for, which happens only once

    def strike(self, engine: int, strikes: int, cause: str) -> None:
        self.strikes[engine] += strikes
        self.refusal = self.refusal or f"engine {engine}: {cause}"


@dataclass(kw_only=True)
class Fleet:
    """Drives every engine towards being up, paused as the ledger says, and on the newest weights."""

    config: Config
    ledger: Ledger
    dispatcher: Dispatcher  # is told how many samples each engine can take
    emit: Callable[[Command], None]
    update_ended: Callable[[Weights, str | None], None]  # is given any refusal. Without one, it records the weights

    def __post_init__(self) -> None:
        self._update: _Update | None = None
        self.update_seconds = Histogram.of(SECONDS)
        self.engines: list[FleetEngine] = []
        for _ in range(self.config.engine.count):
            self.add()

    @property
    def was_up(self) -> bool:
        """Whether any engine has been ready."""
        return any(engine.was_up for engine in self.engines)

    @property
    def update_waits(self) -> bool:
        """Whether there is an update that no engine is working on."""
        return self._update is not None and all(engine.loading != self._update.weights for engine in self.engines)

    @property
    def settled(self) -> bool:
        """Whether every engine that is up has been paused, or resumed, as asked."""
        return all(engine.paused == self.ledger.paused and engine.free for engine in self.engines if engine.info)

    @property
    def starting(self) -> bool:
        """Whether any engine that is to stay is starting."""
        return any(engine.starting and not engine.leaving for engine in self.engines)

    @property
    def needs_weights(self) -> bool:
        """Whether nothing can be generated until the trainer sends the current weights again."""
        states = {engine.state for engine in self.engines if engine.info and not engine.leaving}
        return states == {"needs_weights"} and not self._update

    @property
    def all_current(self) -> bool:
        """Whether every engine that is still in use has the current weights."""
        return all(engine.loaded_weights == self.ledger.weights for engine in self.engines if not engine.gone)

    def weights_needed(self) -> WeightsNeeded:
        """Returns the error for a fleet that `needs_weights`."""
        current = self.ledger.weights
        cause = next((engine.cause for engine in self.engines if engine.info and engine.cause), None)
        why = "they came as tensors" if current.origin == "tensors" else cause
        return WeightsNeeded(
            f"No engine has the weights of version {current.version}, or can load them ({why}). "
            f"Send them again with update_weights(..., version={current.version})."
        )

    def add(self) -> None:
        """Adds an engine with the next number. It is started at the next tick."""
        index = len(self.engines)
        config = self.config.engine
        engine = FleetEngine(
            index=index,
            name=f"Engine {index}",
            attached=bool(config.urls),
            max_restarts=config.max_restarts,
            emit=self.emit,
            load=self.dispatcher.add_engine(),
        )
        self.engines.append(engine)

    def drain(self, index: int, now: float) -> None:
        """Stops new samples from going to an engine, so that it can be retired once its own have moved or finished."""
        if index >= len(self.engines):
            raise InvalidRequest(f"There is no engine {index}: they are numbered from 0 to {len(self.engines) - 1}.")
        others = [each for each in self.engines if each.index != index and not each.gone and not each.leaving]
        if not others:
            raise InvalidRequest(f"Engine {index} is the last one. Add another first, or stop the run.")
        if self._alone_has_tensors(self.engines[index], others):
            raise InvalidRequest(
                f"Engine {index} alone has the newest weights, which came as tensors and are kept nowhere else. "
                "Drain it after the trainer's next update."
            )
        self.engines[index].leaving = True
        self._drive(self.engines[index], now)

    def retire(self, index: int) -> None:
        """Takes a drained engine out for good. It keeps its number."""
        engine = self.engines[index]
        engine.move("retire")
        engine.forget_session()
        engine.cause = None
        engine.leaving = True
        self.emit(Retire(index))

    def retire_the_drained(self) -> None:
        """Retires each draining engine that has no sample left, and owes no answer."""
        for engine in self.engines:
            if engine.status == "draining" and not engine.busy_with and engine.load.empty:
                self.retire(engine.index)

    def propose(self, weights: Weights, now: float) -> None:
        """Begins an update, which ends in one call of `update_ended`."""
        self._update = _Update(weights, now)
        for engine in self.engines:
            engine.unloadable = None
        self.tick(now)

    def withdraw(self, cause: str, now: float) -> None:
        """Gives up an update that no engine is working on."""
        if self._update and self.update_waits:
            self._end_update(self._update.refusal or cause)
            self.tick(now)

    def connected(self, index: int, info: EngineInfo, now: float) -> None:
        """Takes in an engine that has come up, with the weights and the pause that it has."""
        engine = self.engines[index]
        if engine.connected():
            engine.info = info
            engine.loaded_weights = info.loaded_weights
            engine.paused = info.paused
            # Until its worker has seen some samples, it gets only as many as would fit at their longest.
            fitting = info.memory // self.config.max_new_tokens if info.memory else info.capacity
            self.dispatcher.set_room(index, min(max(fitting, 1), info.capacity))
            self._drive(engine, now)

    def generated(self, index: int) -> None:
        """Notes that an engine has finished a turn, which shows that it works."""
        self.engines[index].worked()

    def gauged(self, index: int, gauges: Gauges) -> None:
        """Keeps an engine's latest gauges, for snapshots."""
        self.engines[index].gauges = gauges

    def answered(self, index: int, loaded_weights: Weights | None, now: float, failure: str | None = None) -> None:
        """Frees an engine that has ended a load or a change of pause. `failure` says why a load failed."""
        engine = self.engines[index]
        if not engine.move("answer"):
            return
        update = self._update
        if isinstance(engine.busy_with, SetPause):
            engine.paused = engine.busy_with.mode
        elif failure and update and engine.loading == update.weights:
            update.strike(index, MAX_STRIKES, failure)
        elif failure and engine.loading:
            engine.unloadable = engine.loading
            self.emit(Warn(f"Engine {index} cannot load version {engine.loading.version}: {failure}"))
        engine.busy_with = None
        engine.loaded_weights = loaded_weights
        engine.cause = failure
        if not update and not failure:
            self._drive(engine, now)  # the others are unaffected, and there may be a thousand
            return
        if update and not failure and loaded_weights == update.weights:
            self.update_seconds.add((now - update.began,))
            self._end_update(None)
        self.tick(now)

    def down(self, index: int, *, cause: str, fatal: bool, uses_a_restart: bool, now: float) -> None:
        """Takes out an engine that was lost. That is a strike against any update that it was loading."""
        engine = self.engines[index]
        if self._update and engine.loading == self._update.weights:
            self._update.strike(index, 1, cause)
        engine.failed(cause, fatal=fatal, uses_a_restart=uses_a_restart, now=now)
        engine.forget_session()
        self.tick(now)

    def tick(self, now: float) -> None:
        """Gives each engine that is down or free its next command. It may be called at any time."""
        self._advance_update()
        for engine in self.engines:
            self._drive(engine, now)

    def _alone_has_tensors(self, engine: FleetEngine, others: list[FleetEngine]) -> bool:
        weights = engine.loading or engine.loaded_weights
        if not weights or weights.origin != "tensors" or engine.leaving:
            return False
        needed = weights == self.ledger.weights or engine.loading is not None
        return needed and all((each.loading or each.loaded_weights) != weights for each in others)

    def _drive(self, engine: FleetEngine, now: float) -> None:
        pause = self.ledger.paused
        if not engine.free:
            # The trainer has the GPUs of a released engine, so a restart waits unless an update needs it.
            gpus_lent = pause == "release" and not self._update and not engine.attached and engine.was_up
            if not gpus_lent and engine.start_if_due(now):
                self.emit(Connect(engine.index))
        elif command := self._next_command(engine):
            engine.begin(command)
            self.emit(command)
        elif pause:
            engine.move("hold")
        else:
            engine.move("serve" if engine.loaded_weights == self.ledger.weights else "fall_behind")
        self.dispatcher.set_capacity(engine.index, self._capacity(engine))

    def _capacity(self, engine: FleetEngine) -> int:
        if not engine.info or self.ledger.paused or engine.paused or engine.leaving:
            return 0
        # Samples may queue behind a load of the current weights, or the first engine to finish would get them all.
        weights = engine.loading or engine.loaded_weights
        return engine.info.capacity if weights == self.ledger.weights else 0

    def _next_command(self, engine: FleetEngine) -> Load | SetPause | None:
        update = self._update
        pause = self.ledger.paused
        current = self.ledger.weights
        if engine.paused != pause:
            return SetPause(engine.index, pause)
        if update and update.weights.origin == "tensors":
            return None  # it stays free for the transfer, which all engines begin together
        if update and update.strikes[engine.index] < MAX_STRIKES:
            return Load(engine.index, update.weights)
        # Tensors are kept nowhere, so only the trainer can send them again.
        loadable = current.origin != "tensors" and engine.unloadable != current
        behind = engine.loaded_weights != current and pause != "release"
        return Load(engine.index, current) if behind and loadable else None

    def _advance_update(self) -> None:
        """Begins a transfer once the engines are free, and ends an update that has failed on all of them."""
        update = self._update
        if not update or not self.update_waits:
            return
        up = {engine: engine.info for engine in self.engines if engine.info}
        if update.weights.origin != "tensors":
            struck_out = {index for index, strikes in update.strikes.items() if strikes >= MAX_STRIKES}
            if struck_out and all(engine.index in struck_out for engine in up):
                self._end_update(update.refusal)
        elif update.sent:
            self._end_update(update.refusal)
        elif up and self.settled:
            update.sent = True
            members = {each.index: replace(info, loaded_weights=each.loaded_weights) for each, info in up.items()}
            transfer = BeginTransfer(members, update.weights)
            for engine in up:
                engine.begin(transfer)
            self.emit(transfer)

    def _end_update(self, refusal: str | None) -> None:
        assert self._update
        weights = self._update.weights
        self._update = None
        self.update_ended(weights, refusal)
