"""The trainer's calls. They take effect one at a time, in order, and each ends in a `Reply`.

An acknowledgement never waits in line, and an evaluation does not hold up the calls behind it once it has begun.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from rollout_service.config.engines.base import EngineConfig
from rollout_service.core.batching.admission import Admission
from rollout_service.core.commands import Command, Reply
from rollout_service.core.control.evaluation import Evaluations
from rollout_service.core.events import TrainerCall, WeightsIdentity
from rollout_service.core.fleet.engines import Fleet
from rollout_service.core.ledger import Acknowledged, Ledger, Paused, Rewound, Updated
from rollout_service.core.messages import NO_CHANGE, Adapter, PauseMode, Weights, digests_differ
from rollout_service.errors import InvalidRequest, RolloutError, WeightsRefused
from rollout_service.protocol import FOLDERS_ONLY, Acknowledge, Evaluate, Pause, Resume, SetWeights

QueuedCall = SetWeights | Pause | Resume | Evaluate


@dataclass
class _Pending:
    """A call that has not been answered."""

    call: QueuedCall
    contents: WeightsIdentity  # of the weights, for a `SetWeights`
    begun: bool = False  # whether the fleet has been told


@dataclass(kw_only=True)
class Control:
    """Checks each call, has the fleet or the evaluations carry it out, and records the outcome."""

    config: EngineConfig
    ledger: Ledger
    admission: Admission
    fleet: Fleet
    evaluations: Evaluations
    emit: Callable[[Command], None]
    failure: RolloutError | None = None  # why generation has stopped for good
    _pending: deque[_Pending] = field(default_factory=deque)

    def fail(self, error: RolloutError) -> None:
        """Stops generation for good. The trainer can still fetch full batches, acknowledge them and send weights."""
        if not self.failure:
            self.failure = error
            self.admission.cancel_open()
            self.evaluations.abandon(error)

    def called(self, call: TrainerCall, contents: WeightsIdentity) -> None:
        """Answers an acknowledgement. Any other call waits for `advance`."""
        if not isinstance(call, Acknowledge):
            self._pending.append(_Pending(call, contents))
            return
        try:
            self._acknowledge(call)
            self.emit(Reply(call.id))
        except RolloutError as error:
            self.emit(Reply(call.id, error))

    def check_update(self, call: SetWeights) -> None:
        """Refuses an update that is wrong whatever its files or tensors hold."""
        if sum(origin is not None for origin in (call.path, call.upload, call.label, call.rendezvous)) != 1:
            raise InvalidRequest("Weights come from one of a path, a label or a rendezvous.")
        if self.config.observe_only != (call.label is not None):
            raise InvalidRequest("Weights are given as a Label if engine.observe_only is set, and only then.")
        if (call.rendezvous or call.upload) and not self.config.makes_tokens:
            raise InvalidRequest(FOLDERS_ONLY)
        if call.id != self.ledger.last_rewind:  # which is repeated with the lineage from before it
            self.ledger.check_lineage(call.lineage)

    def tensors_sent(self, call_id: str, digest: str) -> None:
        """Checks and keeps the digest of a transfer's tensors, which is known only once all have been sent."""
        head = self._pending[0] if self._pending else None
        if head and head.call.id == call_id and isinstance(head.call, SetWeights):
            self._check_same_weights(head.call, replace(head.contents, digest=digest))
            head.contents.digest = digest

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
        """Makes the weights current, or passes on the fleet's refusal, and answers their call: the first in line."""
        call = self._pending[0].call
        digest = self._pending[0].contents.digest
        previous = self.ledger.weights.version
        assert isinstance(call, SetWeights)
        if refusal:
            self._end(WeightsRefused(f"Version {call.version} was not loaded, and {previous} stays current: {refusal}"))
            return
        if call.rewind:
            self.admission.record(Rewound(weights, call.id, digest))
            self.admission.reset()
        else:
            self.admission.record(Updated(weights, digest))
            self.admission.advance()
        if not self.failure:
            self.evaluations.start_due(weights, previous)
        self._end(weights.lineage)

    def pause_refused(self, message: str) -> None:
        """Lifts the pause for all engines, since one of them cannot pause."""
        if self._pending and self._pending[0].begun and isinstance(self._pending[0].call, Pause):
            self._end(RolloutError(message))
        self.admission.record(Paused(None))

    def _acknowledge(self, call: Acknowledge) -> None:
        self.ledger.check_lineage(call.lineage)
        if call.step >= self.ledger.filling:
            raise InvalidRequest(f"Step {call.step} cannot be acknowledged: its batch is not complete yet.")
        if call.step >= self.ledger.next_step:
            self.admission.record(Acknowledged(call.step + 1))
            self.admission.advance()

    def _end(self, result: object) -> None:
        """Answers the first call."""
        self.emit(Reply(self._pending.popleft().call.id, result))

    def _step(self, head: _Pending, now: float) -> bool:
        """Takes the first call as far as it can go. Returns False while it has to wait."""
        call = head.call
        if isinstance(call, SetWeights):
            if head.begun:
                return False  # until `update_ended`
            return self._begin_update(head, call, now)
        self.ledger.check_lineage(call.lineage)
        if isinstance(call, Evaluate):
            self._begin_evaluation(call)
            return True
        if not head.begun:
            if isinstance(call, Pause) and self._must_await_evaluation():
                return False
            head.begun = True
            self.admission.record(Paused(_pause_mode(call)))
            self.fleet.tick(now)
        if not self.fleet.settled:
            return False
        self._end(None)
        return True

    def _begin_evaluation(self, call: Evaluate) -> None:
        if self.failure:
            raise self.failure
        if self.ledger.paused:
            raise InvalidRequest("Generation is paused, so nothing can be evaluated. Call resume() first.")
        self.evaluations.request(call.name, self.ledger.weights, call.id)
        self._pending.popleft()  # the evaluation replies when it ends

    def _must_await_evaluation(self) -> bool:
        """Returns whether an evaluation still needs the current weights. A paused one cannot end, so it does not."""
        return self.evaluations.running and not self.ledger.paused

    def _begin_update(self, head: _Pending, call: SetWeights, now: float) -> bool:
        """Checks an update and proposes it. Returns True if it was answered at once, as a repeated one is."""
        ledger = self.ledger
        if call.rewind and call.id == ledger.last_rewind:
            self._end(ledger.weights.lineage)
            return True
        ledger.check_lineage(call.lineage)
        self._check_version(call)
        self._check_same_weights(call, head.contents)
        weights = self._weights_of(call, head.contents)
        if self._is_loaded_already(weights, head.contents):
            self._end(weights.lineage)
            return True
        if self._must_await_evaluation() and not call.rewind:
            return False
        self.evaluations.abandon(InvalidRequest("The weights were replaced before the evaluation could run."))
        head.begun = True
        self.fleet.propose(weights, now)
        return False

    def _is_loaded_already(self, weights: Weights, contents: WeightsIdentity) -> bool:
        current = self.ledger.weights
        repeated = (weights.version, weights.lineage) == (current.version, current.lineage)
        if weights == current or (repeated and contents.digest == NO_CHANGE and not current.adapter):
            return not self.fleet.needs_weights
        # The same weights in another folder are still loaded, since the trainer may then delete the first.
        compared = bool(contents.digest and self._digest(contents))
        return repeated and compared and weights.origin == "tensors" and self.fleet.all_current

    def _weights_of(self, call: SetWeights, contents: WeightsIdentity) -> Weights:
        current = self.ledger.weights
        lineage = current.lineage + 1 if call.rewind else current.lineage
        if contents.adapter:
            adapter = Adapter(contents.adapter, self._base_for_an_adapter(call).version)
            return replace(current, version=call.version, lineage=lineage, adapter=adapter)
        weights = Weights(
            version=call.version,
            lineage=lineage,
            origin="tensors",
            fingerprint=contents.fingerprint,
            partial=contents.partial,
        )
        if call.path:
            weights = replace(weights, origin="folder", path=call.path)
        if call.label is not None:
            weights = replace(weights, origin="label", fingerprint=call.label)
        return weights

    def _base_for_an_adapter(self, call: SetWeights) -> Weights:
        base = self.ledger.weights.base
        if base.origin == "tensors":
            raise WeightsRefused(
                f"An adapter goes on top of the last full weights, and those of version {base.version} came as "
                "tensors, which an engine that restarts could not get. Send them as a folder first."
            )
        if base.origin == "folder" and call.version < base.version:
            raise WeightsRefused(
                f"An adapter goes on top of the last full weights, and those are of the later version {base.version}. "
                f"Call rewind({call.version}, ...) with the full weights that it was trained on, then with the adapter."
            )
        return base

    def _check_same_weights(self, call: SetWeights, contents: WeightsIdentity) -> None:
        """Refuses other weights under the current version, since a version names one set of weights."""
        if call.rewind or call.version != self.ledger.weights.version:
            return
        if contents.digest == NO_CHANGE and not self.ledger.weights.adapter:
            return
        if digests_differ(contents.digest, self._digest(contents)):
            raise WeightsRefused(
                f"Version {call.version} is the current one, and these weights are not its own. After training on "
                f"batch N, send version N + 1. Is another trainer running? To replace the version's weights, call "
                f"rewind({call.version}, weights)."
            )

    def _digest(self, contents: WeightsIdentity) -> str:
        """Returns the digest of the current weights, or an empty string if it is unknown."""
        ledger = self.ledger
        return ledger.digest or (contents.starting_digest if ledger.weights.origin == "model" else "")

    def _check_version(self, call: SetWeights) -> None:
        ledger = self.ledger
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
