"""The resubmission budget, charged in order of admission.

Think of batches filled strictly first come, first served. The groups within the budget are the shortest
prefix that could still fill the present such batch, and only rejections among them are charged to it. So the
outcome depends on the verdicts and their order of admission, never on which came back first.
"""

from collections import Counter, deque

from rollout_service.core.batching.failures import ENGINE_REASONS
from rollout_service.core.open_group import Candidate, Fate


class Budget:
    def __init__(self, limit: int, batch_groups: int, step: int, placed: int, fill: bool) -> None:
        self.limit = limit
        self.step = step
        self._batch_groups = batch_groups
        self._fill = fill
        self._beyond: deque[Candidate] = deque()
        self._admitted = self._open = 0
        self.accepted = placed
        self.charges = Counter[str]()
        self.by_source = Counter[tuple[int, bool]]()  # and by whether they were accepted
        self.examples: dict[str, str] = {}
        self._charged = 0

    @property
    def remaining(self) -> int:
        return max(self.limit - self._charged, 0)

    @property
    def exceeded(self) -> bool:
        return self._charged > self.limit

    def admit(self, candidate: Candidate) -> list[Candidate]:
        candidate.position = self._admitted
        self._admitted += 1
        self._beyond.append(candidate)
        return self._advance()

    def settle(self, candidate: Candidate) -> list[Candidate]:
        """Returns the settled groups that have now been accounted for. A filler's fate has become ACCEPTED."""
        if not candidate.within_budget:
            return []
        self._open -= 1
        self._account(candidate)
        return [candidate, *self._advance()]

    def covers(self, step: int, candidate: Candidate | None = None) -> bool:
        """Whether the budgets up to `step` reach as far as this group, or as the next one to be admitted."""
        if candidate and candidate.within_budget:
            return True
        if self.exceeded:
            return False
        wanted = self._batch_groups - self._open - self.accepted
        later_batches = max(step - self.step, 0) * (self._batch_groups + self.limit)
        reach = self._admitted - len(self._beyond) + wanted + self.remaining + later_batches
        return (candidate.position if candidate else self._admitted) < reach

    def _advance(self) -> list[Candidate]:
        accounted = []
        while self._beyond and self._open + self.accepted < self._batch_groups and not self.exceeded:
            candidate = self._beyond.popleft()
            if candidate.deadline < self.step:
                continue  # surplus that no batch can take, whatever its verdict
            candidate.within_budget = True
            if candidate.fate is Fate.OPEN:
                self._open += 1
            else:
                self._account(candidate)
                accounted.append(candidate)
        return accounted

    def _account(self, candidate: Candidate) -> None:
        filling = self._fill and not self.remaining
        if filling and candidate.fate is Fate.REJECTED:
            candidate.fate = Fate.ACCEPTED
        if candidate.fate is Fate.ACCEPTED:
            self.accepted += 1
            self.by_source[candidate.source, True] += 1
        elif not filling and not (candidate.fate is Fate.FAILED and candidate.reason in ENGINE_REASONS):
            self._charged += 1
            reason = "errored" if candidate.fate is Fate.FAILED else candidate.reason
            self.charges[reason] += 1
            self.by_source[candidate.source, False] += 1
            self.examples.setdefault(reason, candidate.example)
        if self.accepted == self._batch_groups:
            self.step += 1
            self.accepted = self._charged = 0
            self.charges = Counter()
            self.by_source = Counter()
            self.examples = {}
