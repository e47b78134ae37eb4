"""Admits groups, settles them, and fills batches. It is the only writer of the ledger.

Admission is paced so that the groups likely to be accepted just fill the batches that the staleness bound and
the queue allow. No group is ever dropped for being slow: only surplus expires, and its prompt is issued again.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from rollout_service.config.schema import Config
from rollout_service.core import seeds
from rollout_service.core.batching import diagnosis
from rollout_service.core.batching.advantages import advantages
from rollout_service.core.batching.budget import Budget
from rollout_service.core.batching.candidate import Candidate, Fate
from rollout_service.core.batching.failures import Failures
from rollout_service.core.batching.pacing import Forecast, QueueLimit
from rollout_service.core.batching.placement import Placement
from rollout_service.core.batching.prompt_sampler import PromptSampler
from rollout_service.core.commands import Assemble, Command, RecordFailure, Warn
from rollout_service.core.ledger import (
    Accepted,
    AnyEntry,
    Discarded,
    DropOutcome,
    Dropped,
    Exhausted,
    Issued,
    Ledger,
    Placed,
    Reported,
    Sealed,
    Started,
    Visited,
)
from rollout_service.core.open_group import OpenGroup
from rollout_service.core.report.stats import RunStats
from rollout_service.core.report.summaries import Summarizer
from rollout_service.core.sets import Rows
from rollout_service.errors import ConfigError, ResubmissionBudgetExceeded, RolloutError

MAX_REASONS = 32  # reasons become metric labels
WARNED_FAILURES = 3  # in a row; later ones are not logged

# Admission aims this many standard deviations above the size of a batch that the trainer waits for, and below that of a
# later one. Surplus slows the groups that count, while a shortfall in a later batch is made up on the next weights.
SURPLUS = 0.25
SHORTFALL = 2.0
SHORTFALL_PARTS = 3  # the shortfall is at most a batch's size divided by this
_ROUNDING = 1e-6  # in sums of chances


class Outlook(NamedTuple):
    """What admission had left to do when it last looked ahead."""

    busy: bool  # whether any group is open, or could be admitted now
    finished: bool  # whether the last batch has been sealed


class Admission:
    """Tracks each training group from the drawing of its prompt until it is in a batch, dropped or discarded."""

    def __init__(
        self,
        *,
        config: Config,
        rows: Rows,
        ledger: Ledger,
        stats: RunStats,
        emit: Callable[[Command], None],
        cancel: Callable[[OpenGroup], None],
        last_step: float,
    ) -> None:
        """Starts from the ledger's state. `cancel` takes a group off the engines, and `last_step` is the last batch."""
        self._config = config
        self._rows = rows
        self._emit = emit
        self._cancel = cancel
        self._ledger = ledger
        self._last_step = last_step
        self._sampler = PromptSampler(
            config=config,
            rows=rows,
            ledger=ledger,
            record=self.record,
            likely_accepted=lambda source: self._placement.likely_accepted[source],
        )
        self._source_names = [source.label for source in config.prompts]
        self._forecasts = [Forecast(filtered=bool(config.filters)) for _ in self._source_names]
        self._queue_limit = QueueLimit(config, ledger)
        self._stats = stats
        self._summarizer = Summarizer(rows)
        any_succeeded = ledger.total("accepted") + ledger.total("rejected") > ledger.broken
        self._failures = Failures(config.budget.max_failures_in_a_row, len(rows), any_succeeded=any_succeeded)
        self._reasons = set(ledger.counts.get("rejected", ()))
        self.error: RolloutError | None = None  # why no further batch can be filled
        self.record(Started())
        # Each start has seeds of its own, since an id whose `Issued` never reached the disk is used again.
        self._seed_base = seeds.derive("samples", config.seed, ledger.starts)
        self._open: dict[int, Candidate] = {}  # the same groups as the ledger's `open`
        self.reset()

    def record(self, entry: AnyEntry) -> None:
        """Changes the ledger, and has the journal make the same change."""
        self._ledger.apply(entry)
        self._emit(entry)

    def reset(self) -> None:
        """Rebuilds admission's state from the ledger, with a fresh budget. It runs at a start and after a rewind."""
        self.cancel_open()
        ledger = self._ledger
        config = self._config
        self._open = {}
        self._placement = Placement()
        self._sampler.recount()
        self._budget = Budget(
            limit=config.max_resubmissions,
            batch_groups=config.batch.groups,
            step=ledger.filling,
            placed=len(ledger.placed),
            fill=config.budget.on_exhausted == "fill",
        )
        placed = {group_id for batch in ledger.batches.values() for group_id in batch.groups}
        for group_id in sorted(ledger.queued.keys() - placed):
            ticket, summary = ledger.queued[group_id]
            source = self._sampler.source_of(self._sampler.row_of(ticket))
            candidate = Candidate(
                group_id=group_id, deadline=self._deadline(summary.least_version), source=source, fate=Fate.ACCEPTED
            )
            self._placement.add(candidate)
            self._placement.accept(candidate)
            self._budget.admit(candidate)
        self.advance()

    def cancel_open(self) -> None:
        """Takes every open group off the engines. The ledger is left as it is."""
        for candidate in self._open.values():
            if candidate.group:
                self._cancel(candidate.group)

    def look_ahead(self) -> Outlook:
        """Finds out what is left to do. That looks for the next prompt, and so may record skips: it is no mere read."""
        busy = bool(self._open) or (self._wants_more() and self._sampler.peek() is not None)
        return Outlook(busy, self._finished)

    @property
    def held_up(self) -> bool:
        """Whether accepted groups cannot be placed until an earlier, open group has finished."""
        return self._placement.has_accepted and self._ledger.filling <= self._queue_limit.last_step

    @property
    def last_queued_step(self) -> int:
        """The last batch that the queue's limits allow."""
        return self._queue_limit.last_step

    @property
    def queued_bytes(self) -> int:
        """The total size of the full batches in the queue."""
        return self._queue_limit.sealed_bytes

    @property
    def budget_remaining(self) -> int:
        """The resubmissions that are left for the batch that is being charged."""
        return self._budget.remaining

    @property
    def set_aside(self) -> list[str]:
        """The names of the prompts that are no longer issued, because their groups kept failing."""
        return [self._rows.name(row) for row in self._sampler.set_aside]

    def batches_to_spare(self, group: OpenGroup) -> float:
        """Returns how many batches can be filled before one must wait for this group.

        That is 0 for an evaluation's group, since a weight update waits for it.
        """
        return 0 if group.evaluation else self._deadline(group.least_version) - self._ledger.filling

    @property
    def batches_to_spare_if_new(self) -> float:
        """How many batches can be filled before one must wait for a group that is admitted now."""
        return self._deadline(self._ledger.weights.version) - self._ledger.filling

    def admit(self) -> OpenGroup | None:
        """Issues the next prompt. Returns None if enough groups are open, or no prompt is left."""
        while self._wants_more():
            entry = self._sampler.peek()
            if entry is None:
                break
            group = self._issue(entry)
            if self._sampler.usable(group.row):
                return group
            cause = "it was to be issued again, but has since been skipped or set aside"
            self._settle(self._give_up(group, "refused", cause), Fate.FAILED)  # which says nothing of the other rows
        return None

    def current_epoch(self, set_name: str) -> int:
        """Returns the epoch that a set is in, which rows added to it now would join."""
        return self._sampler.current_epoch(set_name)

    def sample_scored(self, group: OpenGroup) -> None:
        """Updates an unfinished group's chance of being accepted, after one of its samples was scored."""
        candidate = self._open[group.group_id]
        self._placement.set_chance(candidate, self._forecasts[candidate.source].chance(group))

    def report_tokens(self) -> None:
        """Records the tokens generated for open groups, so that they count as wasted if a crash discards the groups."""
        reported = self._ledger.reported
        tokens = {group_id: each.group.generated_tokens for group_id, each in self._open.items() if each.group}
        if changed := {group_id: count for group_id, count in tokens.items() if count != reported.get(group_id, 0)}:
            self.record(Reported(changed))

    def record_exhaustion(self) -> None:
        """Records in the ledger that a run with mixing ratios has finished its epochs.

        The sets' shares are counted afresh at each start, so a resumed run would otherwise draw more prompts.
        """
        epochs = self._config.epochs
        if epochs and epochs > self._ledger.exhausted_epochs and self._sampler.has_ratios and self._exhausted:
            self.record(Exhausted(epochs))

    def assembly(self, group: OpenGroup, *, rejected_for: str | None = None, kept: bool = True) -> Assemble:
        """Returns the command that has the queue join a complete group's samples, with their advantages."""
        results = group.in_order()
        given = [result.advantage for result in results if result.advantage is not None]
        return Assemble(
            group_id=group.group_id,
            ticket=self._ledger.open[group.group_id],
            attempts=[result.attempt for result in results],
            advantages=given or advantages([result.reward for result in results], self._config.advantage.rule),
            rejected_for=rejected_for,
            kept=kept,
            revisions=group.revisions,
        )

    def expect_verdict(self, group: OpenGroup, *, accepted: bool) -> None:
        """Counts the filters' verdict towards the pace of admission, while the group still waits for its teachers."""
        self._placement.set_chance(self._open[group.group_id], float(accepted))

    def filtered(self, group: OpenGroup, reason: str | None) -> None:
        """Settles a group that the filters have rejected for `reason`, or have accepted if that is None."""
        candidate = self._open[group.group_id]
        if reason is not None:
            reason = self._bounded_reason(reason)
            candidate.reason = reason
            candidate.example = diagnosis.example_of(group.group_id, self._rows.name(group.row), group.in_order())
        candidate.summary = self._summarizer.filtered(group, self._source_names[candidate.source], reason)
        self._forecasts[candidate.source].learn(group, accepted=reason is None)
        self._queue_limit.learn(candidate.summary.stored_bytes)
        if error := group.error_of_all:
            candidate.example = diagnosis.all_errored(group.group_id, self._rows.name(group.row), error)
            self._failures.all_errored(group.row, candidate.example)
            if self._failures.in_a_row <= WARNED_FAILURES:
                self._emit(Warn(f"Scored, but broken: {candidate.example}"))
        else:
            self._failures.succeeded(group.row)
        self._sampler.restore(group.row)
        if self._config.skipping:
            self.record(Visited(group.row, informative=reason is None))
        self._stats.filtered(candidate.summary, error)
        self._settle(candidate, Fate.ACCEPTED if reason is None else Fate.REJECTED)

    def failed(self, group: OpenGroup, reason: str, cause: str) -> None:
        """Settles a group as failed. `reason` is the category that the ledger counts, and `cause` is for people."""
        candidate = self._give_up(group, reason, cause)
        row_is_bad = self._failures.failed(group.row, reason, candidate.example)
        if row_is_bad and group.row not in self._sampler.set_aside:
            self._sampler.put_aside(group.row, cause)
            self._emit(Warn(f"Prompt {self._rows.name(group.row)} is set aside for the rest of this run: {cause}"))
        elif self._failures.in_a_row <= WARNED_FAILURES:
            self._emit(Warn(f"Failed: {candidate.example}"))
        self._settle(candidate, Fate.FAILED)

    def advance(self) -> None:
        """Places every accepted group whose batch is certain, and sets `error` if the run cannot go on."""
        ledger = self._ledger
        while ledger.filling <= min(self._queue_limit.last_step, self._last_step):
            candidate = self._placement.next_to_place(self._room_until)
            if candidate is None or not self._budget.covers(ledger.filling, candidate):
                break
            self.record(Placed(self._placement.place_next().group_id))
            self._stats.placed(ledger.queued[candidate.group_id][1], ledger.filling)
            if len(ledger.placed) == self._config.batch.groups:
                self._seal()
        if ledger.placed and self._exhausted:
            self._seal()  # a short last batch
        self.error = self.error or self._fatal_error()

    @property
    def _finished(self) -> bool:
        return self._ledger.filling > self._last_step or (self._exhausted and not self._ledger.placed)

    @property
    def _exhausted(self) -> bool:
        """Whether the last epoch is over, and each of its groups has been placed or dropped."""
        return not self._placement and self._sampler.peek() is None and self._sampler.unusable_source is None

    def _deadline(self, least_version: int) -> float:
        """Returns the last step in which a group that was admitted on this version may be delivered."""
        bound = self._config.batch.max_staleness
        return min(math.inf if bound is None else least_version + bound, self._last_step)

    def _room_until(self, step: float) -> float:
        """Returns how many more groups fit in the batches up to and including `step`."""
        return (step - self._ledger.filling + 1) * self._config.batch.groups - len(self._ledger.placed)

    def _wants_more(self) -> bool:
        """Whether a batch would have room for a new group, beside the groups that are likely to be accepted."""
        deadline = self._deadline(self._ledger.weights.version)
        horizon = min(deadline, self._queue_limit.last_step)  # the last step that it could be delivered in
        if horizon < self._ledger.filling or self._failures.widespread or not self._budget.covers(int(horizon)):
            return False
        taken, deviation = self._placement.likely_placed(self._room_until, horizon)
        if horizon == self._ledger.next_step:  # the trainer waits for it
            taken -= SURPLUS * deviation
        elif horizon == deadline and horizon != self._last_step:  # newer weights can complete it
            taken += min(SHORTFALL * deviation, self._config.batch.groups / SHORTFALL_PARTS)
        return taken < self._room_until(horizon) - _ROUNDING

    def _issue(self, entry: Issued) -> OpenGroup:
        self.record(entry)
        size = self._config.batch.group_size
        weights = self._ledger.weights
        group = OpenGroup(
            group_id=entry.group_id,
            row=self._sampler.row_of(entry.ticket),
            seeds=[seeds.sample_seed(self._seed_base, entry.group_id * size + index) for index in range(size)],
            lineage=weights.lineage,
            least_version=weights.version,
        )
        source = self._sampler.source_of(group.row)
        if limit := self._ledger.steering.limits.get(self._source_names[source]):
            group.max_new_tokens = limit.tokens
        candidate = Candidate(
            group_id=group.group_id,
            deadline=self._deadline(weights.version),
            source=source,
            group=group,
            chance=self._forecasts[source].chance(group),
        )
        self._open[group.group_id] = candidate
        self._placement.add(candidate)
        self._budget.admit(candidate)
        return group

    def _give_up(self, group: OpenGroup, reason: str, cause: str) -> Candidate:
        """Cancels a failed group and records why it failed. The caller must then settle it."""
        candidate = self._open[group.group_id]
        candidate.reason = reason
        candidate.summary = self._summarizer.failed(group, self._source_names[candidate.source])
        candidate.example = f"group {group.group_id}, prompt {self._rows.name(group.row)}: {cause}"
        self._cancel(group)
        self._stats.failed(reason, cause)
        ticket = self._ledger.open[group.group_id]
        self._emit(
            RecordFailure(group_id=group.group_id, ticket=ticket, reason=reason, cause=cause, revisions=group.revisions)
        )
        return candidate

    def _bounded_reason(self, reason: str) -> str:
        if len(self._reasons) < MAX_REASONS:
            self._reasons.add(reason)
        return reason if reason in self._reasons else "other"

    def _settle(self, candidate: Candidate, fate: Fate) -> None:
        candidate.fate = fate
        # Under the fill policy, a rejected group stays open until the budget says whether it is needed.
        if fate is Fate.REJECTED and self._config.budget.on_exhausted == "fill":
            self._placement.set_chance(candidate, 0.0)
        else:
            self._close(candidate)
        for accounted in self._budget.settle(candidate):
            if accounted.group:  # a rejected group that stayed open until the budget reached it
                self._close(accounted)
        self.advance()

    def _close(self, candidate: Candidate) -> None:
        """Writes a settled group's fate into the ledger."""
        group = candidate.group
        summary = candidate.summary
        assert group
        assert summary
        if group.generated_tokens > summary.sampled_tokens:
            self.record(Reported({group.group_id: group.generated_tokens}))
        if candidate.fate is not Fate.FAILED:
            self._emit(self.assembly(group, rejected_for=summary.rejected_for, kept=candidate.fate is Fate.ACCEPTED))
        if candidate.fate is Fate.ACCEPTED:
            self.record(Accepted(group.group_id, summary))
            self._placement.accept(candidate)
        else:
            outcome: DropOutcome = "failed" if candidate.fate is Fate.FAILED else "rejected"
            self.record(Dropped(group_id=group.group_id, outcome=outcome, reason=candidate.reason, summary=summary))
            self._stats.dropped(outcome, summary.lengths)
            self._placement.remove(candidate)
        candidate.group = None
        candidate.summary = None
        del self._open[group.group_id]

    def _seal(self) -> None:
        """Ends the batch that is filling, and discards the groups that would be too stale for the next."""
        bound = self._config.batch.max_staleness
        next_batch = self._ledger.filling + 1
        self.record(Sealed(least_version=0 if bound is None else next_batch - bound, last=self._exhausted))
        self._stats.sealed(next_batch - 1, self._ledger.batches[next_batch - 1])
        for candidate in self._placement.expire(next_batch):
            self._discard_surplus(candidate)

    def _discard_surplus(self, candidate: Candidate) -> None:
        group_id = candidate.group_id
        if group := candidate.group:
            self._stats.discarded(group.lengths)
            self.record(Discarded(group_id, "surplus", open_tokens=max(sum(group.lengths), group.generated_tokens)))
            self._cancel(group)
            del self._open[group_id]
        else:
            _, summary = self._ledger.queued[group_id]
            self._stats.discarded(summary.lengths)
            self.record(Discarded(group_id, "surplus"))

    def _fatal_error(self) -> RolloutError | None:
        """The error that ends the run, if it can fill no further batch although it should."""
        failures = self._failures
        if self._budget.exceeded and self._ledger.filling <= self._last_step:
            message = diagnosis.budget_exceeded(self._budget, self._config.batch.groups, self._source_names)
            return ResubmissionBudgetExceeded(message)
        if self._finished and self._ledger.broken and not failures.any_succeeded:
            cause = failures.first_cause or self._ledger.first_error
            return ResubmissionBudgetExceeded(diagnosis.every_episode_broke(self._ledger.broken, cause))
        if self._open or (self._sampler.peek() is not None and not failures.widespread):
            return None
        unusable = self._sampler.unusable_source
        if failures.widespread or (failures.in_a_row and (unusable is not None or not failures.any_succeeded)):
            return ResubmissionBudgetExceeded(diagnosis.every_group_fails(failures.in_a_row, failures.first_cause))
        if unusable is not None:
            return self._no_prompt_left(unusable)
        return None

    def _no_prompt_left(self, source: int) -> ConfigError:
        sampler = self._sampler
        if not sampler.has_ratios or len(self._source_names) == 1:
            return ConfigError(diagnosis.no_prompt_left(None, list(sampler.set_aside.values())))
        causes = [cause for row, cause in sampler.set_aside.items() if sampler.source_of(row) == source]
        return ConfigError(diagnosis.no_prompt_left(self._source_names[source], causes))
