"""The resubmission budget, which is charged in order of admission.

The budget follows notional batches that are filled strictly first come, first served. A group is within the budget if
it is in the shortest prefix of admitted groups that could still fill the current notional batch, and only rejections in
that prefix are charged. So the outcome depends on the verdicts and the order of admission, never on which group
finished first.
"""

from collections import Counter, deque

from rollout_service.core.batching.failures import ENGINE_REASONS
from rollout_service.core.batching.placement import Candidate, Fate


class Budget:
    """Counts the resubmissions of one first-come, first-served batch. Its `step` may differ from the ledger's."""

    def __init__(self, *, limit: int, batch_groups: int, step: int, placed: int, fill: bool) -> None:
        """Starts at batch `step`, which has `placed` groups already.

        With `fill`, rejected groups complete a batch as fillers once its `limit` is spent.
        """
        self.limit = limit
        self.step = step
        self._batch_groups = batch_groups
        self._fill = fill
        self._admitted = 0
        self._beyond: deque[Candidate] = deque()  # admitted, but not yet within the budget
        self._open = 0  # within the budget, and not yet settled
        self._begin_batch()
        self.accepted = placed

    def _begin_batch(self) -> None:
        self.accepted = 0
        self.accepted_by_source = Counter[int]()
        self._charged = 0
        self.charges = Counter[str]()  # by reason
        self.charges_by_source = Counter[int]()
        self.examples: dict[str, str] = {}  # the first of each reason

    @property
    def remaining(self) -> int:
        return max(self.limit - self._charged, 0)

    @property
    def exceeded(self) -> bool:
        return self._charged > self.limit

    def admit(self, candidate: Candidate) -> None:
        """Registers a newly admitted group. Every group must be registered, in the order of their ids."""
        candidate.position = self._admitted
        self._admitted += 1
        self._beyond.append(candidate)
        self._advance()

    def settle(self, candidate: Candidate) -> list[Candidate]:
        """Accounts for a settled group, and for any later ones that this brings within the budget, and returns them.

        A rejected group that is taken as a filler has its fate changed to ACCEPTED.
        """
        if not candidate.within_budget:
            return []
        self._open -= 1
        self._account(candidate)
        return [candidate, *self._advance()]

    def covers(self, step: int, candidate: Candidate | None = None) -> bool:
        """Whether the budgets of the batches up to `step` cover this group, or by default the next to be admitted."""
        if candidate and candidate.within_budget:
            return True
        if self.exceeded:
            return False
        # Each batch can use up as many groups as it has room and resubmissions for.
        passed = self._admitted - len(self._beyond)
        room = self._batch_groups - self._open - self.accepted
        later_batches = max(step - self.step, 0) * (self._batch_groups + self.limit)
        reach = passed + room + self.remaining + later_batches
        return (candidate.position if candidate else self._admitted) < reach

    def _advance(self) -> list[Candidate]:
        """Brings groups within the budget until they could fill the batch. Returns the settled ones among them."""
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
        takes_fillers = self._fill and not self.remaining
        if takes_fillers and candidate.fate is Fate.REJECTED:
            candidate.fate = Fate.ACCEPTED
        failed_on_engines = candidate.fate is Fate.FAILED and candidate.reason in ENGINE_REASONS
        if candidate.fate is Fate.ACCEPTED:
            self.accepted += 1
            self.accepted_by_source[candidate.source] += 1
        elif not takes_fillers and not failed_on_engines:
            self._charge(candidate)
        if self.accepted == self._batch_groups:
            self.step += 1
            self._begin_batch()

    def _charge(self, candidate: Candidate) -> None:
        reason = "errored" if candidate.fate is Fate.FAILED else candidate.reason
        self._charged += 1
        self.charges[reason] += 1
        self.charges_by_source[candidate.source] += 1
        self.examples.setdefault(reason, candidate.example)
