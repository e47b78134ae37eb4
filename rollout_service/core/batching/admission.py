"""Admits groups, settles them, and fills batches. It is the only writer of the ledger.

Admission is paced so that the groups likely to be accepted just fill the batches that the staleness bound and
the queue allow. No group is ever dropped for being slow: only surplus expires, and its prompt is issued again.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from rollout_service.config.schema import Config
from rollout_service.core import seeds
from rollout_service.core.batching.budget import Budget, describe_rewards
from rollout_service.core.batching.failures import Failures
from rollout_service.core.batching.pacing import Forecast, QueueLimit
from rollout_service.core.batching.placement import Candidate, Fate, Placement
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


@dataclass(kw_only=True)
class Admission:
    """Tracks each training group from the drawing of its prompt until it is in a batch, dropped or discarded.

    Other parts may read its `sampler`, `budget` and `queue_limit`.
    """

    config: Config
    rows: Rows
    ledger: Ledger
    stats: RunStats
    emit: Callable[[Command], None]
    cancel: Callable[[OpenGroup], None]  # takes a group off the engines
    last_step: float  # the last batch to fill

    def __post_init__(self) -> None:
        config = self.config
        ledger = self.ledger
        self.sampler = PromptSampler(
            config=config,
            rows=self.rows,
            ledger=ledger,
            record=self.record,
            likely_accepted=lambda source: self._placement.likely_accepted[source],
        )
        self._source_names = [source.label for source in config.prompts]
        self._forecasts = [Forecast(filtered=bool(config.filters)) for _ in self._source_names]
        self.queue_limit = QueueLimit(config, ledger)
        self._summarizer = Summarizer(self.rows)
        any_succeeded = ledger.total("accepted") + ledger.total("rejected") > ledger.broken
        self._failures = Failures(config.budget.max_failures_in_a_row, len(self.rows), any_succeeded=any_succeeded)
        self._reasons = set(ledger.counts.get("rejected", ()))
        self.error: RolloutError | None = None  # why no further batch can be filled
        self.busy = False  # whether any group was open, or could be admitted, at the last `look_ahead`
        self.finished = False  # whether the last batch had been sealed by then
        self.record(Started())
        # Each start has seeds of its own, since an id whose `Issued` never reached the disk is used again.
        self._seed_base = seeds.derive("samples", config.seed, ledger.starts)
        self._open: dict[int, Candidate] = {}  # the same groups as the ledger's `open`
        self.reset()

    def record(self, entry: AnyEntry) -> None:
        """Changes the ledger, and has the journal make the same change."""
        self.ledger.apply(entry)
        self.emit(entry)

    def reset(self) -> None:
        """Rebuilds admission's state from the ledger, with a fresh budget. It runs at a start and after a rewind."""
        self.cancel_open()
        ledger = self.ledger
        config = self.config
        self._open = {}
        self._placement = Placement()
        self.sampler.recount()
        self.budget = Budget(
            limit=config.max_resubmissions,
            batch_groups=config.batch.groups,
            step=ledger.filling,
            placed=len(ledger.placed),
            fill=config.budget.on_exhausted == "fill",
        )
        placed = {group_id for batch in ledger.batches.values() for group_id in batch.groups}
        for group_id in sorted(ledger.queued.keys() - placed):
            ticket, summary = ledger.queued[group_id]
            source = self.sampler.source_of(self.sampler.row_of(ticket))
            candidate = Candidate(
                group_id=group_id, deadline=self._deadline(summary.least_version), source=source, fate=Fate.ACCEPTED
            )
            self._placement.add(candidate)
            self._placement.accept(candidate)
            self.budget.admit(candidate)
        self.advance()

    def cancel_open(self) -> None:
        """Takes every open group off the engines. The ledger is left as it is."""
        for candidate in self._open.values():
            if candidate.group:
                self.cancel(candidate.group)

    def look_ahead(self) -> None:
        """Updates `busy` and `finished`. It looks for the next prompt, and so may record skipped ones."""
        self.busy = bool(self._open) or (self._wants_more() and self.sampler.peek() is not None)
        self.finished = self._has_finished

    @property
    def held_up(self) -> bool:
        """Whether accepted groups cannot be placed until an earlier, open group has finished."""
        return self._placement.has_accepted and self.ledger.filling <= self.queue_limit.last_step

    def batches_to_spare(self, least_version: int) -> float:
        """Returns how many batches can be filled before one must wait for a group that is admitted on this version."""
        return self._deadline(least_version) - self.ledger.filling

    def admit(self) -> OpenGroup | None:
        """Issues the next prompt. Returns None if enough groups are open, or no prompt is left."""
        while self._wants_more():
            entry = self.sampler.peek()
            if entry is None:
                break
            group = self._issue(entry)
            if self.sampler.usable(group.row):
                return group
            cause = "it was to be issued again, but has since been skipped or set aside"
            self._settle(self._give_up(group, "refused", cause), Fate.FAILED)  # which says nothing of the other rows
        return None

    def sample_scored(self, group: OpenGroup) -> None:
        """Updates an unfinished group's chance of being accepted, after one of its samples was scored."""
        candidate = self._open[group.group_id]
        self._placement.set_chance(candidate, self._forecasts[candidate.source].chance(group))

    def report_tokens(self) -> None:
        """Records the tokens generated for open groups, so that they count as wasted if a crash discards the groups."""
        reported = self.ledger.reported
        tokens = {group_id: each.group.generated_tokens for group_id, each in self._open.items() if each.group}
        if changed := {group_id: count for group_id, count in tokens.items() if count != reported.get(group_id, 0)}:
            self.record(Reported(changed))

    def record_exhaustion(self) -> None:
        """Records in the ledger that a run with mixing ratios has finished its epochs.

        The sets' shares are counted afresh at each start, so a resumed run would otherwise draw more prompts.
        """
        epochs = self.config.epochs
        if epochs and epochs > self.ledger.exhausted_epochs and self.sampler.has_ratios and self._exhausted:
            self.record(Exhausted(epochs))

    def assembly(self, group: OpenGroup, *, rejected_for: str | None = None, kept: bool = True) -> Assemble:
        """Returns the command that has the queue join a complete group's samples, with their advantages."""
        results = group.in_order()
        return Assemble(
            group_id=group.group_id,
            ticket=self.ledger.open[group.group_id],
            attempts=[result.attempt for result in results],
            advantages=[result.advantage for result in results],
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
            candidate.example = f"{self._name(group)}, {describe_rewards(group.in_order())}"
        candidate.summary = self._summarizer.filtered(group, self._source_names[candidate.source], reason)
        self._forecasts[candidate.source].learn(group, accepted=reason is None)
        self.queue_limit.learn(candidate.summary.stored_bytes)
        if error := group.error_of_all:
            example = f"{error.message}\n{error.trace}".strip()
            candidate.example = f"{self._name(group)}: every sample has an error, such as: {example}"
            self._failures.all_errored(group.row, candidate.example)
            if self._failures.in_a_row <= WARNED_FAILURES:
                self.emit(Warn(f"Scored, but broken: {candidate.example}"))
        else:
            self._failures.succeeded(group.row)
        self.sampler.restore(group.row)
        if self.config.skipping:
            self.record(Visited(group.row, informative=reason is None))
        self.stats.filtered(candidate.summary, error)
        self._settle(candidate, Fate.ACCEPTED if reason is None else Fate.REJECTED)

    def failed(self, group: OpenGroup, reason: str, cause: str) -> None:
        """Settles a group as failed. `reason` is the category that the ledger counts, and `cause` is for people."""
        candidate = self._give_up(group, reason, cause)
        row_is_bad = self._failures.failed(group.row, reason, candidate.example)
        if row_is_bad and group.row not in self.sampler.set_aside:
            self.sampler.put_aside(group.row, cause)
            self.emit(Warn(f"Prompt {self.rows.name(group.row)} is set aside for the rest of this run: {cause}"))
        elif self._failures.in_a_row <= WARNED_FAILURES:
            self.emit(Warn(f"Failed: {candidate.example}"))
        self._settle(candidate, Fate.FAILED)

    def advance(self) -> None:
        """Places every accepted group whose batch is certain, and sets `error` if the run cannot go on."""
        ledger = self.ledger
        while ledger.filling <= min(self.queue_limit.last_step, self.last_step):
            candidate = self._placement.next_to_place(self._room_until)
            if candidate is None or not self.budget.covers(ledger.filling, candidate):
                break
            self.record(Placed(self._placement.place_next().group_id))
            self.stats.placed(ledger.queued[candidate.group_id][1], ledger.filling)
            if len(ledger.placed) == self.config.batch.groups:
                self._seal()
        if ledger.placed and self._exhausted:
            self._seal()  # a short last batch
        self.error = self.error or self._fatal_error()

    @property
    def _has_finished(self) -> bool:
        return self.ledger.filling > self.last_step or (self._exhausted and not self.ledger.placed)

    @property
    def _exhausted(self) -> bool:
        """Whether the last epoch is over, and each of its groups has been placed or dropped."""
        return not self._placement and self.sampler.peek() is None and self.sampler.unusable_source is None

    def _deadline(self, least_version: int) -> float:
        """Returns the last step in which a group that was admitted on this version may be delivered."""
        bound = self.config.batch.max_staleness
        return min(math.inf if bound is None else least_version + bound, self.last_step)

    def _room_until(self, step: float) -> float:
        """Returns how many more groups fit in the batches up to and including `step`."""
        return (step - self.ledger.filling + 1) * self.config.batch.groups - len(self.ledger.placed)

    def _wants_more(self) -> bool:
        """Whether a batch would have room for a new group, beside the groups that are likely to be accepted."""
        deadline = self._deadline(self.ledger.weights.version)
        horizon = min(deadline, self.queue_limit.last_step)  # the last step that it could be delivered in
        if horizon < self.ledger.filling or self._failures.widespread or not self.budget.covers(int(horizon)):
            return False
        taken, deviation = self._placement.likely_placed(self._room_until, horizon)
        if horizon == self.ledger.next_step:  # the trainer waits for it
            taken -= SURPLUS * deviation
        elif horizon == deadline and horizon != self.last_step:  # newer weights can complete it
            taken += min(SHORTFALL * deviation, self.config.batch.groups / SHORTFALL_PARTS)
        return taken < self._room_until(horizon) - _ROUNDING

    def _issue(self, entry: Issued) -> OpenGroup:
        self.record(entry)
        size = self.config.batch.group_size
        weights = self.ledger.weights
        group = OpenGroup(
            group_id=entry.group_id,
            row=self.sampler.row_of(entry.ticket),
            seeds=[seeds.sample_seed(self._seed_base, entry.group_id * size + index) for index in range(size)],
            lineage=weights.lineage,
            least_version=weights.version,
        )
        source = self.sampler.source_of(group.row)
        if limit := self.ledger.steering.limits.get(self._source_names[source]):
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
        self.budget.admit(candidate)
        return group

    def _give_up(self, group: OpenGroup, reason: str, cause: str) -> Candidate:
        """Cancels a failed group and records why it failed. The caller must then settle it."""
        candidate = self._open[group.group_id]
        candidate.reason = reason
        candidate.summary = self._summarizer.failed(group, self._source_names[candidate.source])
        candidate.example = f"{self._name(group)}: {cause}"
        self.cancel(group)
        self.stats.streaks.failed(reason, cause)
        ticket = self.ledger.open[group.group_id]
        self.emit(
            RecordFailure(group_id=group.group_id, ticket=ticket, reason=reason, cause=cause, revisions=group.revisions)
        )
        return candidate

    def _name(self, group: OpenGroup) -> str:
        return f"group {group.group_id}, prompt {self.rows.name(group.row)}"

    def _bounded_reason(self, reason: str) -> str:
        if len(self._reasons) < MAX_REASONS:
            self._reasons.add(reason)
        return reason if reason in self._reasons else "other"

    def _settle(self, candidate: Candidate, fate: Fate) -> None:
        candidate.fate = fate
        # Under the fill policy, a rejected group stays open until the budget says whether it is needed.
        if fate is Fate.REJECTED and self.config.budget.on_exhausted == "fill":
            self._placement.set_chance(candidate, 0.0)
        else:
            self._close(candidate)
        for accounted in self.budget.settle(candidate):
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
            self.emit(self.assembly(group, rejected_for=summary.rejected_for, kept=candidate.fate is Fate.ACCEPTED))
        if candidate.fate is Fate.ACCEPTED:
            self.record(Accepted(group.group_id, summary))
            self._placement.accept(candidate)
        else:
            outcome: DropOutcome = "failed" if candidate.fate is Fate.FAILED else "rejected"
            self.record(Dropped(group_id=group.group_id, outcome=outcome, reason=candidate.reason, summary=summary))
            self.stats.ended("wasted" if outcome == "failed" else "filtered", summary.lengths)
            self._placement.remove(candidate)
        candidate.group = None
        candidate.summary = None
        del self._open[group.group_id]

    def _seal(self) -> None:
        """Ends the batch that is filling, and discards the groups that would be too stale for the next."""
        bound = self.config.batch.max_staleness
        next_batch = self.ledger.filling + 1
        self.record(Sealed(least_version=0 if bound is None else next_batch - bound, last=self._exhausted))
        self.stats.sealed(next_batch - 1, self.ledger.batches[next_batch - 1])
        for candidate in self._placement.expire(next_batch):
            self._discard_surplus(candidate)

    def _discard_surplus(self, candidate: Candidate) -> None:
        group_id = candidate.group_id
        if group := candidate.group:
            self.stats.ended("wasted", group.lengths)
            self.record(Discarded(group_id, "surplus", open_tokens=max(sum(group.lengths), group.generated_tokens)))
            self.cancel(group)
            del self._open[group_id]
        else:
            _, summary = self.ledger.queued[group_id]
            self.stats.ended("wasted", summary.lengths)
            self.record(Discarded(group_id, "surplus"))

    def _fatal_error(self) -> RolloutError | None:
        """The error that ends the run, if it can fill no further batch although it should."""
        failures = self._failures
        if self.budget.exceeded and self.ledger.filling <= self.last_step:
            return ResubmissionBudgetExceeded(self.budget.explain(self._source_names))
        if self._has_finished and self.ledger.broken and not failures.any_succeeded:
            return ResubmissionBudgetExceeded(
                f"The run's {self.ledger.broken} groups all errored.\n"
                f"The first cause: {failures.first_cause or self.ledger.first_error}\n"
                "What to change: mend that error, and use a new run_dir or --out, since this run does not make them "
                "again."
            )
        if self._open or (self.sampler.peek() is not None and not failures.widespread):
            return None
        unusable = self.sampler.unusable_source
        if failures.widespread or (failures.in_a_row and (unusable is not None or not failures.any_succeeded)):
            return ResubmissionBudgetExceeded(failures.explain())
        if unusable is not None:
            return self._no_prompt_left(unusable)
        return None

    def _no_prompt_left(self, source: int) -> ConfigError:
        """Explains that no usable row is left: in this set if the sets are drawn apart, and otherwise in any."""
        sampler = self.sampler
        apart = sampler.has_ratios and len(self._source_names) > 1
        where = f" in the set {self._source_names[source]!r}" if apart else ""
        causes = (cause for row, cause in sampler.set_aside.items() if not apart or sampler.source_of(row) == source)
        cause = next(causes, "too long, or empty")
        return ConfigError(
            f"No prompt is left to issue{where}: all were skipped or set aside. The first cause: {cause}"
        )
