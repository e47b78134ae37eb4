"""Checks the calls that change a live run, and records what they change."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from rollout_service.config.schema import Config
from rollout_service.core import sets
from rollout_service.core.batching.admission import Admission
from rollout_service.core.changes import Addition, Block, FleetChange, LiveChange, Mix, ResponseLimit
from rollout_service.core.commands import Command, Reply, Warn
from rollout_service.core.events import SteerRequested
from rollout_service.core.fleet.engines import Fleet
from rollout_service.core.ledger import Ledger, Steered
from rollout_service.errors import InvalidRequest, RolloutError
from rollout_service.protocol import AddRows, Steer


@dataclass(kw_only=True)
class Steerer:
    """Applies the calls that steer a run. Each takes effect at once, whatever other calls wait."""

    config: Config
    rows: sets.Rows
    ledger: Ledger
    admission: Admission
    fleet: Fleet
    emit: Callable[[Command], None]
    _advance_due: bool = False
    _fleet_changed: bool = True  # whether the engines in use may differ from the ledger's

    def fleet_changed(self) -> None:
        """Has the next `advance` record which engines are in use."""
        self._fleet_changed = True

    def called(self, event: SteerRequested) -> None:
        """Records the call's changes, or refuses them, and replies. A repeated call gets its first answer again."""
        call = event.call
        answers = self.ledger.steering.answers
        try:
            if call.id not in answers:
                self.ledger.check_lineage(call.lineage)
                self.admission.record(Steered(self._changes_of(event), call.id))
                self._advance_due = True
            self.emit(Reply(call.id, answers[call.id]))
        except RolloutError as error:
            self.emit(Reply(call.id, error))

    def advance(self) -> None:
        """Does what follows from the changes. It is left until now, when the rows have followed the ledger."""
        if self._advance_due:
            self._advance_due = False
            self.admission.advance()
        if self._fleet_changed:
            self._fleet_changed = False
            before = self.ledger.steering.engines or list(range(self.config.engine.count))
            after = [engine.index for engine in self.fleet.engines if not engine.leaving]
            if after != before:
                self.admission.record(Steered([FleetChange(before=before, after=after)]))

    def yield_to_edits(self) -> None:
        """Drops the steered values whose setting has since been edited in the config."""
        # That is recorded, so that the history shows it, and undoing the edit revives none.
        steering = self.ledger.steering
        ratios = sets.configured_ratios(self.config)
        limits = sets.configured_limits(self.config)
        changes: list[LiveChange] = []
        if steering.mix and steering.mix.configured != ratios:
            changes.append(Mix(weights=ratios, configured=ratios))
            self.emit(Warn("The sets' weights were edited in the config, so they replace those that were steered."))
        for name, limit in steering.limits.items():
            if limits.get(name) != limit.configured:
                tokens = limits.get(name, limit.configured)  # the set may have been renamed
                changes.append(ResponseLimit(set_name=name, tokens=tokens, configured=tokens))
                self.emit(Warn(f"The config was edited, so {name} loses its steered max_new_tokens, {limit.tokens}."))
        if changes:
            self.admission.record(Steered(changes))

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
        name = sets.set_named(call.name, self.config)
        if not block:
            raise InvalidRequest(f"There is no upload {call.upload}. Send the rows again.")
        added = self.ledger.steering.added
        starts = [*self.rows.starts, len(self.rows) - sum(added.values())]
        index = [entry.label for entry in self.config.prompts].index(name)
        return Addition(
            set_name=name,
            first_row=len(self.rows),
            first_number=starts[index + 1] - starts[index] + added.get(name, 0) + 1,
            epoch=self.admission.sampler.current_epoch(name),
            block=block,
        )

    def _mix(self, given: Mapping[str, float]) -> Mix:
        configured = sets.configured_ratios(self.config)
        if not configured:
            raise InvalidRequest(
                "This run's sets have no weights, so their rows are shuffled as one set. "
                "To steer the mix, give every set a weight in the config, and use a new run_dir."
            )
        named = {sets.set_named(name, self.config): ratio for name, ratio in given.items()}
        ratios = sets.current_ratios(self.config, self.ledger.steering) | named
        if not any(ratios.values()):
            raise InvalidRequest("Every set's weight would be 0. To stop generating, call pause().")
        return Mix(weights=ratios, configured=configured)

    def _limits(self, call: Steer) -> list[ResponseLimit]:
        if call.max_new_tokens and not self.config.engine.makes_tokens:
            raise InvalidRequest("This kind of engine makes no tokens, so it has no max_new_tokens.")
        configured = sets.configured_limits(self.config)
        return [
            ResponseLimit(set_name=name, tokens=tokens, configured=configured[name])
            for name, tokens in sets.asked_limits(call, self.config).items()
        ]
