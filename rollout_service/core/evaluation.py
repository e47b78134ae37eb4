"""Held-out sets: unfiltered, on one version, and never in the trainer's queue."""

import math
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from rollout_service.config.schema import Config, EvaluationConfig
from rollout_service.core import seeds
from rollout_service.core.advantages import TOLERANCE
from rollout_service.core.commands import Command, RecordEvaluation, RecordHeldOut, Reply
from rollout_service.core.messages import Weights
from rollout_service.core.open_group import OpenGroup
from rollout_service.core.rows import Rows
from rollout_service.errors import InvalidRequest, RolloutError
from rollout_service.records import Evaluation

KEPT_RESULTS = 256  # for `status()`
_NO_GROUP_ID = -1  # outside the ledger's numbers, and due before every training group at a worker


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The unbiased estimate of the chance that one of k samples passes."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


@dataclass(eq=False)
class _Round:
    """One pass over one held-out set, on one version."""

    config: EvaluationConfig
    weights: Weights
    calls: list[str] = field(default_factory=list)  # the trainer's calls that wait for it
    next_row: int = 0
    open: dict[OpenGroup, None] = field(default_factory=dict)  # a set would have another order in each process
    rewards: list[list[float]] = field(default_factory=list)  # of each group that was scored
    causes: list[str] = field(default_factory=list)  # of each group that failed

    def result(self) -> Evaluation | RolloutError:
        if not self.rewards:
            cause = self.causes[0] if self.causes else "all were skipped"
            return RolloutError(f"No prompt of the evaluation {self.config.label!r} could be scored: {cause}")
        size = self.config.samples
        passed = [sum(reward >= 1 - TOLERANCE for reward in group) for group in self.rewards]
        ks = sorted({2**power for power in range(size.bit_length())} | {size})  # 1, 2, 4 and so on, and all
        return Evaluation(
            name=self.config.label,
            version=self.weights.version,
            prompts=len(passed),
            failed=len(self.causes),
            mean_reward=math.fsum(map(sum, self.rewards)) / (size * len(passed)),
            pass_at_k={k: math.fsum(pass_at_k(size, count, k) for count in passed) / len(passed) for k in ks},
            rewards=self.rewards,
        )


class Evaluations:
    """Runs at most one round of each set at a time, when it is due or the trainer asks."""

    def __init__(
        self,
        *,
        config: Config,
        sets: Mapping[str, Rows],
        emit: Callable[[Command], None],
        cancel: Callable[[OpenGroup], None],
    ) -> None:
        self._configs = {entry.label: entry for entry in config.evaluations}
        self._seed = config.seed
        self._sets = sets
        self._emit = emit
        self._cancel = cancel
        self._rounds: dict[str, _Round] = {}
        self.results: deque[Evaluation] = deque(maxlen=KEPT_RESULTS)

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
        self._rounds.setdefault(name, _Round(self._configs[name], weights)).calls.append(call)

    def start_due(self, weights: Weights, previous_version: int) -> None:
        """Versions may skip, so a set is due whenever a multiple of its `every` has been reached or passed."""
        for name, config in self._configs.items():
            if config.every and weights.version // config.every > previous_version // config.every:
                self._rounds.setdefault(name, _Round(config, weights))

    def next_group(self) -> OpenGroup | None:
        """The next prompt to evaluate, if any is left."""
        for name, current in list(self._rounds.items()):
            if self._has_rows_left(name):
                current.next_row += 1
                return self._open_group(name, current.next_row - 1)
            self._finish_if_done(name)
        return None

    def settled(self, group: OpenGroup, reason: str | None = None, cause: str | None = None) -> None:
        """The group has been scored, or has failed for this reason."""
        assert group.evaluation
        current = self._rounds[group.evaluation]
        del current.open[group]
        self._emit(
            RecordHeldOut(
                evaluation=group.evaluation,
                weights=current.weights,
                row=group.row,
                requests=[*(group.results[index].request for index in sorted(group.results)), *sorted(group.requests)],
                reason=reason,
                cause=cause,
                first=not current.rewards and not current.causes,
                last=not current.open and not self._has_rows_left(group.evaluation),
            )
        )
        if cause:
            self._cancel(group)
            current.causes.append(cause)
        else:
            current.rewards.append([result.reward for result in group.in_order()])
        self._finish_if_done(group.evaluation)

    def abandon(self, error: RolloutError) -> None:
        """Gives up every round. The calls that wait for them get the error."""
        for current in self._rounds.values():
            for group in current.open:
                self._cancel(group)
            for call in current.calls:
                self._emit(Reply(call, error))
        self._rounds.clear()

    def _has_rows_left(self, name: str) -> bool:
        """Passes over those that cannot be used."""
        current = self._rounds[name]
        rows = self._sets[name]
        while current.next_row < len(rows) and rows.length(current.next_row) is None:
            current.next_row += 1
        return current.next_row < len(rows)

    def _open_group(self, name: str, row: int) -> OpenGroup:
        current = self._rounds[name]
        weights = current.weights
        size = current.config.samples
        base = seeds.derive("evaluation", self._seed, name, weights.version, weights.lineage)
        group = OpenGroup(
            group_id=_NO_GROUP_ID,
            row=row,
            seeds=[seeds.sample_seed(base, row * size + index) for index in range(size)],
            lineage=weights.lineage,
            least_version=weights.version,
            evaluation=name,
        )
        current.open[group] = None
        return group

    def _finish_if_done(self, name: str) -> None:
        current = self._rounds[name]
        if current.open or self._has_rows_left(name):
            return
        result = self._rounds.pop(name).result()
        if isinstance(result, Evaluation):
            self.results.append(replace(result, rewards=[]))  # these go into every snapshot
            self._emit(RecordEvaluation(self.results[-1], current.weights.lineage))
        elif current.causes:
            version = current.weights.version
            failed = len(current.causes)
            nothing = Evaluation(name, version, prompts=0, failed=failed, mean_reward=math.nan, pass_at_k={})
            self._emit(RecordEvaluation(nothing, current.weights.lineage))
        for call in current.calls:
            self._emit(Reply(call, result))
