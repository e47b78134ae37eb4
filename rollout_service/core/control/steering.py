"""Checks the calls that change a live run, and records what they change."""

from collections.abc import Callable, Mapping

from rollout_service.config.schema import Config
from rollout_service.core import sets
from rollout_service.core.batching.admission import Admission
from rollout_service.core.changes import Addition, Block, FleetChange, LiveChange, Mix, ResponseLimit
from rollout_service.core.commands import Command, Reply, Warn
from rollout_service.core.events import SteerRequested
from rollout_service.core.fleet.engines import Fleet
from rollout_service.core.ledger import Ledger, Steered
from rollout_service.core.sets import Rows
from rollout_service.errors import InvalidRequest, RolloutError
from rollout_service.protocol import AddRows, Steer


class Steerer:
    """A call takes effect at once, whatever other calls wait."""

    def __init__(
        self,
        *,
        config: Config,
        rows: Rows,
        ledger: Ledger,
        admission: Admission,
        fleet: Fleet,
        emit: Callable[[Command], None],
    ) -> None:
        self._config = config
        self._rows = rows
        self._ledger = ledger
        self._admission = admission
        self._fleet = fleet
        self._emit = emit
        self._advance_due = False
        self.fleet_changed = True  # whether it may differ from the ledger's
        self._yield_to_edits()

    def called(self, event: SteerRequested) -> None:
        """Ends in a `Reply`."""
        call = event.call
        answers = self._ledger.steering.answers
        try:
            if call.id not in answers:
                self._ledger.check_lineage(call.lineage)
                self._admission.record(Steered(self._changes_of(event), call.id))
                self._advance_due = True
            self._emit(Reply(call.id, answers[call.id]))
        except RolloutError as error:
            self._emit(Reply(call.id, error))

    def advance(self) -> None:
        """Does what follows from the changes. It is left until now, when the rows have followed the ledger."""
        if self._advance_due:
            self._advance_due = False
            self._admission.advance()
        if self.fleet_changed:
            self.fleet_changed = False
            before = self._ledger.steering.engines or list(range(self._config.engine.count))
            after = [engine.index for engine in self._fleet.engines if not engine.leaving]
            if after != before:
                self._admission.record(Steered([FleetChange(before=before, after=after)]))

    def _yield_to_edits(self) -> None:
        """Drops the changes that no longer hold, so that the history shows it, and undoing the edit revives none."""
        steering = self._ledger.steering
        weights = sets.configured_ratios(self._config)
        limits = sets.configured_limits(self._config)
        changes: list[LiveChange] = []
        if steering.mix and steering.mix.configured != weights:
            changes.append(Mix(weights=weights, configured=weights))
            self._emit(Warn("The sets' weights were edited in the config, so they replace those that were steered."))
        for name, limit in steering.limits.items():
            if limits.get(name) != limit.configured:
                tokens = limits.get(name, limit.configured)  # the set may have been renamed
                changes.append(ResponseLimit(set_name=name, tokens=tokens, configured=tokens))
                self._emit(Warn(f"The config was edited, so {name} loses its steered max_new_tokens, {limit.tokens}."))
        if changes:
            self._admission.record(Steered(changes))

    def _changes_of(self, event: SteerRequested) -> list[LiveChange]:
        call = event.call
        if isinstance(call, AddRows):
            return [self._addition(call, event.block)]
        changes: list[LiveChange] = [self._mix(call.weights)] if call.weights else []
        changes += self._limits(call)
        if not changes:
            raise InvalidRequest("There is nothing to change: give weights or max_new_tokens.")
        if event.unusable:
            raise InvalidRequest(f"Nothing was changed, since a set would have no prompt to use: {event.unusable}.")
        return changes

    def _addition(self, call: AddRows, block: Block | None) -> Addition:
        name = sets.set_named(call.name, self._config)
        if not block:
            raise InvalidRequest(f"There is no upload {call.upload}. Send the rows again.")
        added = self._ledger.steering.added
        starts = [*self._rows.starts, len(self._rows) - sum(added.values())]
        index = [entry.label for entry in self._config.prompts].index(name)
        return Addition(
            set_name=name,
            first_row=len(self._rows),
            first_number=starts[index + 1] - starts[index] + added.get(name, 0) + 1,
            epoch=self._admission.current_epoch(name),
            block=block,
        )

    def _mix(self, given: Mapping[str, float]) -> Mix:
        configured = sets.configured_ratios(self._config)
        if not configured:
            raise InvalidRequest(
                "This run's sets have no weights, so their rows are shuffled as one set. "
                "To steer the mix, give every set a weight in the config, and use a new run_dir."
            )
        named = {sets.set_named(name, self._config): weight for name, weight in given.items()}
        weights = sets.current_ratios(self._config, self._ledger.steering) | named
        if not any(weights.values()):
            raise InvalidRequest("Every set's weight would be 0. To stop generating, call pause().")
        return Mix(weights=weights, configured=configured)

    def _limits(self, call: Steer) -> list[ResponseLimit]:
        if call.max_new_tokens and not self._config.engine.makes_tokens:
            raise InvalidRequest("This kind of engine makes no tokens, so it has no max_new_tokens.")
        configured = sets.configured_limits(self._config)
        return [
            ResponseLimit(set_name=name, tokens=tokens, configured=configured[name])
            for name, tokens in sets.asked_limits(call, self._config).items()
        ]
