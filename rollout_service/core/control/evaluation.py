"""Runs evaluations. Their groups are made on one version, are not filtered, and never reach the trainer's queue."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from rollout_service.config.prompts import EvaluationConfig
from rollout_service.config.schema import Config
from rollout_service.core import seeds
from rollout_service.core.batching.advantages import passes
from rollout_service.core.commands import Command, RecordEvaluation, RecordHeldOut, Reply, Warn
from rollout_service.core.messages import Scored, Weights
from rollout_service.core.open_group import OpenGroup
from rollout_service.core.sets import Rows
from rollout_service.errors import ConfigError, InvalidRequest, RolloutError, shorten
from rollout_service.records import Evaluation, unscored_reward

KEPT_RESULTS = 1024  # for `status()`, beside the latest of each set
_NO_GROUP_ID = -1  # outside the ledger's numbers, and with priority over every training group at a worker


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """Returns the unbiased estimate of the chance that one of k samples passes."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


class _Outcome(NamedTuple):
    rewards: list[float]
    passed: int  # samples


@dataclass(eq=False)
class _Round:
    """One pass over one held-out set, on one version."""

    config: EvaluationConfig
    rows: Rows
    weights: Weights
    calls: list[str] = field(default_factory=list)  # the trainer's calls that wait for it
    next_row: int = 0
    open: dict[OpenGroup, None] = field(default_factory=dict)  # a set would have another order in each process
    scored: dict[int, _Outcome] = field(default_factory=dict)  # by row
    causes: list[str] = field(default_factory=list)  # of each group that failed
    score_names: set[str] = field(default_factory=set)
    episode_errors: int = 0  # samples
    unscored: int = 0  # samples that lack the `pass_score`, and have no error to explain it

    def has_rows_left(self) -> bool:
        """Moves past unusable rows, and returns whether any row is left."""
        while self.next_row < len(self.rows) and self.rows.length(self.next_row) is None:
            self.next_row += 1
        return self.next_row < len(self.rows)

    def open_group(self, seed: int) -> OpenGroup:
        """Opens a group for the next row. `seed` is the run's."""
        size = self.config.samples
        base = seeds.derive("evaluation", seed, self.config.label, self.weights.version, self.weights.lineage)
        group = OpenGroup(
            group_id=_NO_GROUP_ID,
            row=self.next_row,
            seeds=[seeds.sample_seed(base, self.next_row * size + index) for index in range(size)],
            lineage=self.weights.lineage,
            least_version=self.weights.version,
            evaluation=self.config.label,
        )
        self.open[group] = None
        self.next_row += 1
        return group

    def add(self, row: int, results: list[Scored]) -> None:
        rewards = [result.reward for result in results]
        tested = rewards
        self.episode_errors += sum(bool(result.error) for result in results)
        if name := self.config.pass_score:
            tested = [result.scores[name] for result in results if name in result.scores]
            self.unscored += sum(name not in result.scores and not result.error for result in results)
            self.score_names.update(*(result.scores for result in results))
        self.scored[row] = _Outcome(rewards, sum(map(passes, tested)))

    @property
    def lacks_pass_score(self) -> bool:
        return bool(self.unscored) and self.config.pass_score not in self.score_names

    def missing_scores(self) -> str:
        """Returns the warning for a round in which samples lack the `pass_score`."""
        subject = f"The evaluation {self.config.label!r} has pass_score {self.config.pass_score!r}"
        if self.lacks_pass_score:
            names = shorten(", ".join(sorted(self.score_names)), 200)
            return f"{subject}, but no sample has that score, so there is no pass@k. The scores are {names}."
        samples = len(self.scored) * self.config.samples
        return f"{subject}, which {self.unscored} of its {samples} samples lack. They do not pass."

    def result(self) -> Evaluation:
        """Returns the figures of a round that has ended. If no prompt was scored, its mean reward is NaN."""
        rows = self.rows
        size = self.config.samples
        order = sorted(self.scored)
        rewards = [self.scored[row].rewards for row in order]
        passed = [self.scored[row].passed for row in order]
        ks = sorted({2**power for power in range(size.bit_length())} | {size})  # 1, 2, 4 and so on, and all
        rates = {k: math.fsum(pass_at_k(size, count, k) for count in passed) / len(rows) for k in ks}
        of_the_unscored = (len(rows) - len(order)) * size * unscored_reward(rewards)
        return Evaluation(
            name=self.config.label,
            version=self.weights.version,
            prompts=len(passed),
            failed=len(self.causes),
            skipped=len(rows) - len(order) - len(self.causes),
            episode_errors=self.episode_errors,
            mean_reward=math.fsum([*map(sum, rewards), of_the_unscored]) / (size * len(rows)) if order else math.nan,
            pass_at_k=rates if order and not self.lacks_pass_score else {},
            rewards=rewards,
            prompt_ids=[rows.name(row) for row in order],
        )


@dataclass(kw_only=True)
class Evaluations:
    """Runs at most one round of each set at a time, when it is due or the trainer asks."""

    config: Config
    sets: Mapping[str, Rows]
    emit: Callable[[Command], None]
    cancel: Callable[[OpenGroup], None]  # takes a group off the engines

    def __post_init__(self) -> None:
        self._configs = {entry.label: entry for entry in self.config.evaluations}
        self._rounds: dict[str, _Round] = {}
        self.results: list[Evaluation] = []

    @property
    def running(self) -> bool:
        return bool(self._rounds)

    def request(self, name: str | None, weights: Weights, call: str) -> None:
        """Starts a round, or joins the one that is running. `call` is answered when that ends."""
        if name is None and len(self._configs) == 1:
            name = next(iter(self._configs))
        if name not in self._configs:
            known = f"Name one of {', '.join(self._configs)}." if self._configs else "The config has no `evaluations`."
            raise InvalidRequest(f"There is no evaluation called {name!r}. {known}")
        self._round_of(name, weights).calls.append(call)

    def start_due(self, weights: Weights, previous_version: int) -> None:
        """Starts a round of each set for which the new version has reached or passed a multiple of its `every`."""
        for name, config in self._configs.items():
            if config.every and weights.version // config.every > previous_version // config.every:
                self._round_of(name, weights)

    def next_group(self) -> OpenGroup | None:
        """Opens a group for the next prompt to evaluate, or returns None if none is left."""
        for current in list(self._rounds.values()):
            if current.has_rows_left():
                return current.open_group(self.config.seed)
            self._finish_if_done(current)
        return None

    def settled(self, group: OpenGroup, reason: str | None = None, cause: str | None = None) -> None:
        """Records a group that has been scored, or that has failed for `reason`, and ends its round if it was last."""
        assert group.evaluation
        current = self._rounds[group.evaluation]
        del current.open[group]
        self.emit(
            RecordHeldOut(
                evaluation=group.evaluation,
                weights=current.weights,
                row=group.row,
                attempts=[*(group.results[index].attempt for index in sorted(group.results)), *sorted(group.attempts)],
                reason=reason,
                cause=cause,
                first=not current.scored and not current.causes,
                last=not current.open and not current.has_rows_left(),
                revisions=group.revisions,
            )
        )
        if cause:
            self.cancel(group)
            current.causes.append(cause)
        else:
            current.add(group.row, group.in_order())
        self._finish_if_done(current)

    def abandon(self, error: RolloutError) -> None:
        """Gives up every round. The calls that wait for them get the error."""
        for current in self._rounds.values():
            for group in current.open:
                self.cancel(group)
            for call in current.calls:
                self.emit(Reply(call, error))
        self._rounds.clear()

    def _keep(self, result: Evaluation) -> None:
        """Keeps a result for `status()`. At the limit, it drops the oldest one whose set has a later one."""
        self.results.append(result)
        counts = Counter(each.name for each in self.results)
        if len(self.results) > KEPT_RESULTS + len(counts):
            del self.results[next(index for index, each in enumerate(self.results) if counts[each.name] > 1)]

    def _round_of(self, name: str, weights: Weights) -> _Round:
        """Returns the set's round, which is started if none is running."""
        return self._rounds.setdefault(name, _Round(self._configs[name], self.sets[name], weights))

    def _finish_if_done(self, current: _Round) -> None:
        if current.open or current.has_rows_left():
            return
        del self._rounds[current.config.label]
        evaluation = current.result()
        summary = replace(evaluation, rewards=[], prompt_ids=[])  # which goes into every snapshot
        if current.scored or current.causes:
            self.emit(RecordEvaluation(summary, current.weights.lineage))
        answer: Evaluation | RolloutError = evaluation
        if current.scored:
            self._keep(summary)
        else:
            cause = current.causes[0] if current.causes else "all were skipped"
            answer = RolloutError(f"No prompt of the evaluation {evaluation.name!r} could be scored: {cause}")
        if current.unscored:
            self.emit(Warn(current.missing_scores()))
        if current.lacks_pass_score:
            answer = ConfigError(current.missing_scores())
        for call in current.calls:
            self.emit(Reply(call, answer))
