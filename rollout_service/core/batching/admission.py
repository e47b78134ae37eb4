"""Admits groups, settles them, and fills batches. It is the only writer of the ledger.

Admission is paced so that the groups likely to be accepted just fill the batches that the staleness bound and
the queue allow. No group is ever dropped for being slow: only surplus expires, and its prompt is issued again.
"""

import math
from collections.abc import Callable

from rollout_service.config.schema import Config
from rollout_service.core import seeds
from rollout_service.core.advantages import advantages
from rollout_service.core.batching import diagnosis
from rollout_service.core.batching.budget import Budget
from rollout_service.core.batching.failures import Failures
from rollout_service.core.batching.forecast import Forecast
from rollout_service.core.batching.placement import Placement
from rollout_service.core.batching.prompt_sampler import PromptSampler, Rows
from rollout_service.core.batching.queue_limit import QueueLimit
from rollout_service.core.commands import Assemble, Command, Warn
from rollout_service.core.ledger import (
    Accepted,
    AnyEntry,
    Discarded,
    DropOutcome,
    Dropped,
    Issued,
    Ledger,
    Placed,
    Sealed,
    Started,
    Summary,
    Visited,
)
from rollout_service.core.open_group import Candidate, Fate, OpenGroup
from rollout_service.core.stats import RunStats
from rollout_service.errors import ConfigError, ResubmissionBudgetExceeded, RolloutError

MAX_REASONS = 32  # reasons become metric labels
# Admission aims this many standard deviations beyond a batch that the trainer waits for, and short of a later one.
# Surplus slows the groups that count, while a shortfall in a later batch is made up on the next weights.
SURPLUS = 0.25
SHORTFALL = 2.0


class Admission:
    def __init__(
        self,
        config: Config,
        rows: Rows,
        ledger: Ledger,
        emit: Callable[[Command], None],
        cancel: Callable[[OpenGroup], None],
        last_step: float = math.inf,
    ) -> None:
        self._config = config
        self._rows = rows
        self._emit = emit
        self._cancel = cancel
        self.ledger = ledger
        self.last_step = last_step
        self.prompt_sampler = PromptSampler(
            config, rows, ledger, self.record, lambda source: self._placement.likely_accepted[source]
        )
        self._sets = [source.label for source in config.prompts]
        self._forecasts = [Forecast(bool(config.filters)) for _ in self._sets]
        self.queue_limit = QueueLimit(config, ledger)
        self.stats = RunStats(self._sets)
        self._failures = Failures(config.budget.max_failures_in_a_row, len(rows))
        self._reasons = set(ledger.counts.get("rejected", ()))
        self.error: RolloutError | None = None
        self.record(Started())
        self._seed_base = seeds.derive("samples", config.seed, ledger.starts)
        self._open: dict[int, Candidate] = {}
        self.reset()

    def record(self, entry: AnyEntry) -> None:
        self.ledger.apply(entry)
        self._emit(entry)

    def reset(self) -> None:
        """Take up the ledger as it stands, with a fresh budget: at a start, and after a rewind."""
        self.cancel_open()
        ledger = self.ledger
        config = self._config
        self._open = {}
        self._placement = Placement()
        fill = config.budget.on_exhausted == "fill"
        self.budget = Budget(config.max_resubmissions, config.batch.groups, ledger.filling, len(ledger.placed), fill)
        placed = {group_id for batch in ledger.batches.values() for group_id in batch.groups}
        for group_id in sorted(ledger.queued.keys() - placed):
            ticket, summary = ledger.queued[group_id]
            source = self.prompt_sampler.source_of(self.prompt_sampler.row_of(ticket))
            candidate = Candidate(group_id, self._deadline(summary.least_version), source, fate=Fate.ACCEPTED)
            self._placement.add(candidate)
            self._placement.accept(candidate)
            self.budget.admit(candidate)
        self.advance()

    def cancel_open(self) -> None:
        for candidate in self._open.values():
            if candidate.work:
                self._cancel(candidate.work)

    @property
    def horizon(self) -> float:
        """The last step that a group admitted now could be delivered in."""
        return min(self._deadline(self.ledger.weights.version), self.queue_limit.last_step)

    @property
    def finished(self) -> bool:
        return self.ledger.filling > self.last_step or (self._drained and not self.ledger.placed)

    @property
    def busy(self) -> bool:
        """Whether there is anything to do before the trainer's next move."""
        return bool(self._open) or (self._wants_more() and self.prompt_sampler.peek() is not None)

    @property
    def holding(self) -> bool:
        """Whether accepted groups wait for an earlier one that is due."""
        return self._placement.has_accepted and self.ledger.filling <= self.queue_limit.last_step

    def batches_to_spare(self, work: OpenGroup) -> float:
        """How many batches can be filled before one waits for this group. An update waits for an evaluation."""
        return 0 if work.evaluation else self._deadline(work.least_version) - self.ledger.filling

    @property
    def batches_to_spare_if_new(self) -> float:
        return self._deadline(self.ledger.weights.version) - self.ledger.filling

    def admit(self) -> OpenGroup | None:
        while self._wants_more() and (entry := self.prompt_sampler.peek()):
            work = self._issue(entry)
            if self.prompt_sampler.usable(work.row):
                return work
            self.failed(work, "refused", "it was to be issued again, but has since been skipped or set aside")
        return None

    def _issue(self, entry: Issued) -> OpenGroup:
        self.record(entry)
        size = self._config.batch.group_size
        weights = self.ledger.weights
        sample_seeds = [seeds.sample_seed(self._seed_base, entry.group_id * size + index) for index in range(size)]
        work = OpenGroup(
            entry.group_id, self.prompt_sampler.row_of(entry.ticket), sample_seeds, weights.lineage, weights.version
        )
        source = self.prompt_sampler.source_of(work.row)
        chance = self._forecasts[source].chance(work)
        candidate = Candidate(work.group_id, self._deadline(weights.version), source, work, chance=chance)
        self._open[work.group_id] = candidate
        self._placement.add(candidate)
        self.budget.admit(candidate)
        return work

    def sample_scored(self, work: OpenGroup) -> None:
        candidate = self._open[work.group_id]
        self._placement.set_chance(candidate, self._forecasts[candidate.source].chance(work))

    def assembly(self, work: OpenGroup, rejected_for: str | None = None, kept: bool = True) -> Assemble:
        results = work.in_order()
        values = advantages([result.reward for result in results], self._config.advantage)
        requests = [result.request for result in results]
        return Assemble(work.group_id, self.ledger.open[work.group_id], requests, values, rejected_for, kept)

    def judged(self, work: OpenGroup, reason: str | None) -> None:
        candidate = self._open[work.group_id]
        results = work.in_order()
        if reason is not None:
            candidate.reason = reason = self._bounded(reason)
            candidate.example = diagnosis.example_of(work.group_id, self._rows.name(work.row), results)
        candidate.summary = Summary(
            work.least_version,
            reason,
            math.fsum(result.reward for result in results) / len(results),
            min(result.oldest_version for result in results),
            [result.tokens for result in results],
            self._rows.length(work.row) or 0,
            sum(result.loss_tokens for result in results),
            sum(result.stored_bytes for result in results) + self._rows.stored_bytes(work.row),
        )
        self._forecasts[candidate.source].learn(work, reason is None)
        self.queue_limit.learn(candidate.summary.stored_bytes)
        self._failures.succeeded(work.row)
        self.prompt_sampler.restore(work.row)
        if self._config.skipping:
            self.record(Visited(work.row, reason is None))
        self.stats.judged(work, candidate.source, candidate.summary)
        self._settle(candidate, Fate.ACCEPTED if reason is None else Fate.REJECTED)

    def failed(self, work: OpenGroup, reason: str, cause: str) -> None:
        candidate = self._open[work.group_id]
        prompt = self._rows.name(work.row)
        candidate.reason = reason
        candidate.summary = Summary(work.least_version, lengths=work.lengths)
        candidate.example = f"group {work.group_id}, prompt {prompt}: {cause}"
        self._cancel(work)
        self.stats.failed(work, cause)
        if self._failures.failed(work.row, reason, candidate.example) and work.row not in self.prompt_sampler.set_aside:
            self.prompt_sampler.set_aside[work.row] = cause
            self._emit(Warn(f"Prompt {prompt} is set aside for the rest of this run: {cause}"))
        elif self._failures.in_a_row <= 3:
            self._emit(Warn(f"Failed: {candidate.example}"))
        self._settle(candidate, Fate.FAILED)

    def advance(self) -> None:
        """Place every group whose place is certain, and see whether the run can go on."""
        ledger = self.ledger
        while ledger.filling <= min(self.queue_limit.last_step, self.last_step):
            candidate = self._placement.next_in_line(self._room)
            if candidate is None or not self.budget.covers(ledger.filling, candidate):
                break
            self.record(Placed(self._placement.place_next().group_id))
            self.stats.placed(ledger.queued[candidate.group_id][1], ledger.filling)
            if len(ledger.placed) == self._config.batch.groups:
                self._seal()
        if ledger.placed and self._drained:
            self._seal()
        self.error = self.error or self._dead_end()

    @property
    def _drained(self) -> bool:
        return not self._placement and self.prompt_sampler.peek() is None and not self.prompt_sampler.barren

    def _deadline(self, least_version: int) -> float:
        bound = self._config.batch.max_staleness
        return min(math.inf if bound is None else least_version + bound, self.last_step)

    def _room(self, step: float) -> float:
        return (step - self.ledger.filling + 1) * self._config.batch.groups - len(self.ledger.placed)

    def _wants_more(self) -> bool:
        horizon = self.horizon
        if horizon < self.ledger.filling or self._failures.widespread or not self.budget.covers(int(horizon)):
            return False
        places, deviation = self._placement.likely_places(self._room, horizon)
        if horizon == self.ledger.next_step:
            places -= SURPLUS * deviation
        elif horizon == self._deadline(self.ledger.weights.version) != self.last_step:
            places += min(SHORTFALL * deviation, self._config.batch.groups / 3)
        return places < self._room(horizon) - 1e-6

    def _bounded(self, reason: str) -> str:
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
        for accounted in self.budget.settle(candidate):
            if accounted.work:
                self._close(accounted)
        self.advance()

    def _close(self, candidate: Candidate) -> None:
        work = candidate.work
        summary = candidate.summary
        assert work
        assert summary
        if candidate.fate is not Fate.FAILED:
            self._emit(self.assembly(work, summary.rejected_for, candidate.fate is Fate.ACCEPTED))
        if candidate.fate is Fate.ACCEPTED:
            self.record(Accepted(work.group_id, summary))
            self._placement.accept(candidate)
        else:
            outcome: DropOutcome = "failed" if candidate.fate is Fate.FAILED else "rejected"
            self.record(Dropped(work.group_id, outcome, candidate.reason, summary))
            self.stats.distributions.lengths["wasted" if outcome == "failed" else "filtered"].add(summary.lengths)
            self._placement.remove(candidate)
        candidate.work = candidate.summary = None
        del self._open[work.group_id]

    def _seal(self) -> None:
        bound = self._config.batch.max_staleness
        step = self.ledger.filling
        self.record(Sealed(0 if bound is None else step + 1 - bound, self._drained))
        for candidate in self._placement.expire(step + 1):
            lengths = candidate.work.lengths if candidate.work else self.ledger.queued[candidate.group_id][1].lengths
            self.stats.distributions.lengths["wasted"].add(lengths)
            self.record(Discarded(candidate.group_id, "surplus", sum(lengths) if candidate.work else 0))
            if candidate.work:
                self._cancel(candidate.work)
                del self._open[candidate.group_id]

    def _dead_end(self) -> RolloutError | None:
        if self.budget.exceeded and self.ledger.filling <= self.last_step:
            groups = self._config.batch.groups
            return ResubmissionBudgetExceeded(diagnosis.budget_exceeded(self.budget, groups, self._sets))
        if self._open or (self.prompt_sampler.peek() is not None and not self._failures.widespread):
            return None
        failures = self._failures
        never_scored = not self.stats.any_scored and not self.ledger.total("accepted")
        if failures.widespread or (failures.in_a_row and (self.prompt_sampler.barren or never_scored)):
            return ResubmissionBudgetExceeded(diagnosis.every_group_fails(failures.in_a_row, failures.first_cause))
        if rows := self.prompt_sampler.barren:
            causes = (cause for row, cause in self.prompt_sampler.set_aside.items() if row in rows)
            where = (
                f" in the set {self._sets[self.prompt_sampler.source_of(rows[0])]!r}"
                if len(rows) < len(self._rows)
                else ""
            )
            return ConfigError(
                f"No prompt is left to issue{where}: all were skipped or set aside. "
                f"The first cause: {next(causes, 'too long, or empty')}"
            )
        return None
