"""The trainer's calls. They take effect one at a time, in order, and each ends in a `Reply`.

An acknowledgement never waits for its turn, and an evaluation does not hold up the calls behind it once it has begun.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from rollout_service.config.engine import EngineConfig
from rollout_service.core.batching.admission import Admission
from rollout_service.core.commands import Command, Reply
from rollout_service.core.evaluation import Evaluations
from rollout_service.core.events import TrainerCall
from rollout_service.core.fleet import Fleet
from rollout_service.core.ledger import Acknowledged, Ledger, Paused, Rewound, Updated
from rollout_service.core.messages import PauseMode, Weights
from rollout_service.errors import InvalidRequest, RolloutError, WeightsNeeded, WeightsRefused
from rollout_service.protocol import Acknowledge, Evaluate, Pause, Resume, SetWeights

QueuedCall = SetWeights | Pause | Resume | Evaluate


def weights_needed(fleet: Fleet) -> WeightsNeeded:
    """The error for a fleet that is up, but cannot get the current weights."""
    version = fleet.current.version
    cause = next((engine.cause for engine in fleet.engines if engine.info and engine.cause), None)
    why = "they came as tensors" if fleet.current.origin == "tensors" else cause
    return WeightsNeeded(
        f"No engine has the weights of version {version}, or can load them ({why}). "
        f"Send them again with update_weights(..., version={version})."
    )


@dataclass
class _Pending:
    """A call that has not been answered."""

    call: QueuedCall
    fingerprint: str  # of the weights, for a `SetWeights`
    begun: bool = False  # whether the fleet has been told


class Control:
    """Checks each call, has the fleet or the evaluations carry it out, and records the outcome."""

    def __init__(
        self,
        *,
        config: EngineConfig,
        ledger: Ledger,
        admission: Admission,
        fleet: Fleet,
        evaluations: Evaluations,
        emit: Callable[[Command], None],
    ) -> None:
        self._config = config
        self._admission = admission
        self._fleet = fleet
        self._evaluations = evaluations
        self._emit = emit
        self._ledger = ledger
        self._pending: deque[_Pending] = deque()
        self.failure: RolloutError | None = None  # why generation has stopped for good; `Run` sets it

    def called(self, call: TrainerCall, fingerprint: str) -> None:
        """Answers an acknowledgement. Any other call waits for `advance`."""
        if not isinstance(call, Acknowledge):
            self._pending.append(_Pending(call, fingerprint))
            return
        try:
            self._acknowledge(call)
            self._emit(Reply(call.id))
        except RolloutError as error:
            self._emit(Reply(call.id, error))

    def check_update(self, call: SetWeights) -> None:
        """Refuses what no file or tensor could mend."""
        if sum(origin is not None for origin in (call.path, call.label, call.rendezvous)) != 1:
            raise InvalidRequest("Weights come from one of a path, a label or a rendezvous.")
        if self._config.observe_only != (call.label is not None):
            raise InvalidRequest("Weights are given as a Label if engine.observe_only is set, and only then.")
        if call.rendezvous and not self._config.makes_tokens:
            raise InvalidRequest("This kind of engine takes weights from a folder, not as tensors.")
        if call.id != self._ledger.last_rewind:  # which is repeated with the lineage from before it
            self._ledger.check_lineage(call.lineage)

    def advance(self, now: float) -> None:
        """Takes the calls in order, as far as one that has to wait."""
        while self._pending:
            head = self._pending[0]
            try:
                if not self._step(head, now):
                    return
            except RolloutError as error:
                self._end(error)

    def update_ended(self, weights: Weights, refusal: str | None) -> None:
        """The fleet has made these weights current, or gives the reason why not. Their call is the first in order."""
        call = self._pending[0].call
        previous = self._ledger.weights.version
        assert isinstance(call, SetWeights)
        if refusal:
            self._end(WeightsRefused(f"Version {call.version} was not loaded, and {previous} stays current: {refusal}"))
            return
        if call.rewind:
            self._admission.record(Rewound(weights, call.id))
            self._admission.reset()
        else:
            self._admission.record(Updated(weights))
            self._admission.advance()
        if not self.failure:
            self._evaluations.start_due(weights, previous)
        self._end(weights.lineage)

    def pause_refused(self, message: str) -> None:
        """An engine cannot pause, so the pause is lifted for all of them."""
        if self._pending and self._pending[0].begun and isinstance(self._pending[0].call, Pause):
            self._end(RolloutError(message))
        self._fleet.pause = None
        self._admission.record(Paused(None))

    def _acknowledge(self, call: Acknowledge) -> None:
        self._ledger.check_lineage(call.lineage)
        if call.step >= self._ledger.filling:
            raise InvalidRequest(f"Step {call.step} cannot be acknowledged: its batch is not complete yet.")
        if call.step >= self._ledger.next_step:
            self._admission.record(Acknowledged(call.step + 1))
            self._admission.advance()

    def _end(self, result: object) -> None:
        """Answers the first call."""
        self._emit(Reply(self._pending.popleft().call.id, result))

    def _step(self, head: _Pending, now: float) -> bool:
        """Returns False while the call has to wait."""
        call = head.call
        if isinstance(call, SetWeights):
            if head.begun:
                return False  # until `update_ended`
            return self._begin_update(head, call, now)
        self._ledger.check_lineage(call.lineage)
        if isinstance(call, Evaluate):
            self._begin_evaluation(call)
            return True
        if not head.begun:
            if isinstance(call, Pause) and self._must_await_evaluation():
                return False
            head.begun = True
            self._fleet.pause = _pause_mode(call)
            self._admission.record(Paused(self._fleet.pause))
            self._fleet.tick(now)
        if not self._fleet.settled:
            return False
        self._end(None)
        return True

    def _begin_evaluation(self, call: Evaluate) -> None:
        if self.failure:
            raise self.failure
        if self._fleet.pause:
            raise InvalidRequest("Generation is paused, so nothing can be evaluated. Call resume() first.")
        self._evaluations.request(call.name, self._ledger.weights, call.id)
        self._pending.popleft()  # the evaluation replies when it ends

    def _must_await_evaluation(self) -> bool:
        """An evaluation runs on one version. During a pause it cannot end, so it is not waited for."""
        return self._evaluations.running and not self._fleet.pause

    def _begin_update(self, head: _Pending, call: SetWeights, now: float) -> bool:
        """Returns True if the call has been answered at once, as one that is repeated is."""
        ledger = self._ledger
        if call.rewind and call.id == ledger.last_rewind:
            self._end(ledger.weights.lineage)
            return True
        ledger.check_lineage(call.lineage)
        self._check_version(call)
        weights = self._weights_of(call, head.fingerprint)
        if weights == ledger.weights and not self._fleet.needs_weights:
            self._end(weights.lineage)
            return True
        if self._must_await_evaluation() and not call.rewind:
            return False
        self._evaluations.abandon(InvalidRequest("The weights were replaced before the evaluation could run."))
        head.begun = True
        self._fleet.propose(weights, now)
        return False

    def _weights_of(self, call: SetWeights, fingerprint: str) -> Weights:
        lineage = self._ledger.weights.lineage
        if call.rewind:
            lineage += 1
        weights = Weights(version=call.version, lineage=lineage, origin="tensors", fingerprint=fingerprint)
        if call.path:
            weights = replace(weights, origin="folder", path=call.path)
        if call.label is not None:
            weights = replace(weights, origin="label", fingerprint=call.label)
        return weights

    def _check_version(self, call: SetWeights) -> None:
        ledger = self._ledger
        if call.version > ledger.filling:
            raise InvalidRequest(
                f"Version {call.version} would have been trained on batch {call.version - 1}, but batch "
                f"{ledger.filling} is the first that is not complete. A version counts the batches trained on; "
                "to begin at a later one, set start_step."
            )
        if call.rewind and call.version < ledger.earliest_rewind:
            raise InvalidRequest(f"The run can be rewound to step {ledger.earliest_rewind} at the earliest.")
        if not call.rewind and call.version < ledger.weights.version:
            raise InvalidRequest(
                f"Version {call.version} is older than the current one, {ledger.weights.version}. "
                f"To go back to an older checkpoint, call rewind({call.version}, weights)."
            )


def _pause_mode(call: Pause | Resume) -> PauseMode | None:
    if isinstance(call, Resume):
        return None
    return "release" if call.release_memory else "hold"
