"""The resubmission budget, which is charged in order of admission.

The budget follows notional batches that are filled strictly first come, first served. A group is within the budget if
it is in the shortest prefix of admitted groups that could still fill the current notional batch, and only rejections in
that prefix are charged. So the outcome depends on the verdicts and the order of admission, never on which group
finished first.
"""

from collections import Counter, deque

from rollout_service.core.batching.failures import ENGINE_REASONS
from rollout_service.core.batching.placement import Candidate, Fate
from rollout_service.core.messages import Scored

_SHOWN_REWARDS = 16
_SHOWN_CHARACTERS = 60
_SHOWN_EXAMPLES = 4
_ALWAYS_SHOWN = ("all_wrong", "all_right", "truncated", "errored")
_ADVICE = {
    "all_wrong": "Check that the reward can read the model's answers (`rollout-service check` tries it), "
    "or use easier prompts or a larger batch.group_size.",
    "all_right": "The prompts are too easy for this model: use harder ones, or raise sampling.temperature.",
    "all_equal": "Every sample gets the same reward: check that the reward depends on the completion.",
    "truncated": "Responses are cut off before any is right: raise sampling.max_new_tokens. "
    "If they are meant to be this short, they are all wrong: check the reward and the prompts.",
    "errored": "Mend the error in the example.",
    "too_hard": "Lower the pass_rate filter's `low`, or use easier prompts.",
    "too_easy": "Raise the pass_rate filter's `high`, or use harder prompts.",
}


class Budget:
    """Counts the resubmissions of one first-come, first-served batch. Its step may differ from the ledger's."""

    def __init__(self, *, limit: int, batch_groups: int, step: int, placed: int, fill: bool) -> None:
        """Starts at batch `step`, which has `placed` groups already.

        With `fill`, rejected groups complete a batch as fillers once its `limit` is spent.
        """
        self.limit = limit
        self._step = step
        self._batch_groups = batch_groups
        self._fill = fill
        self._admitted = 0
        self._beyond: deque[Candidate] = deque()  # admitted, but not yet within the budget
        self._open = 0  # within the budget, and not yet settled
        self._begin_batch()
        self._accepted = placed

    def _begin_batch(self) -> None:
        self._accepted = 0
        self._accepted_by_source = Counter[int]()
        self._charged = 0
        self._charges = Counter[str]()  # by reason
        self._charges_by_source = Counter[int]()
        self._examples: dict[str, str] = {}  # the first of each reason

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
        room = self._batch_groups - self._open - self._accepted
        later_batches = max(step - self._step, 0) * (self._batch_groups + self.limit)
        reach = passed + room + self.remaining + later_batches
        return (candidate.position if candidate else self._admitted) < reach

    def explain(self, sets: list[str]) -> str:
        """Explains what a spent budget went on, with examples, and advice for the commonest reason."""
        reasons = dict.fromkeys([*_ALWAYS_SHOWN, *self._charges])
        counts = ", ".join(f"{_in_words(reason)}: {self._charges[reason]}" for reason in reasons)
        commonest = [reason for reason, _ in self._charges.most_common(_SHOWN_EXAMPLES)]
        advice = _ADVICE.get(commonest[0], f"Loosen the filter that rejects groups as {commonest[0]!r}.")
        lines = [
            f"Batch {self._step} needs more than budget.max_resubmissions = {self.limit} resubmissions: "
            f"{self._accepted} of {self._batch_groups} groups were accepted and {self._charged} were not.",
            f"By reason: {counts}.",
        ]
        if len(sets) > 1:
            lines.append(self._by_set(sets))
        for reason in commonest:
            lines.append(f"Example ({_in_words(reason)}): {self._examples[reason]}")
        lines.append(
            f"What to change: {advice} To go on as it is, raise budget.max_resubmissions or set "
            "budget.on_exhausted=fill. Running again on the same run_dir resumes."
        )
        return "\n".join(lines)

    def _by_set(self, sets: list[str]) -> str:
        accepted = self._accepted_by_source
        charged = self._charges_by_source
        counts = [f"{name}: {accepted[at]} accepted and {charged[at]} not" for at, name in enumerate(sets)]
        worst = max(range(len(sets)), key=lambda source: charged[source])
        return f"The set {sets[worst]!r} used most of the budget. By set: {'; '.join(counts)}."

    def _advance(self) -> list[Candidate]:
        """Brings groups within the budget until they could fill the batch. Returns the settled ones among them."""
        accounted = []
        while self._beyond and self._open + self._accepted < self._batch_groups and not self.exceeded:
            candidate = self._beyond.popleft()
            if candidate.deadline < self._step:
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
            self._accepted += 1
            self._accepted_by_source[candidate.source] += 1
        elif not takes_fillers and not failed_on_engines:
            self._charge(candidate)
        if self._accepted == self._batch_groups:
            self._step += 1
            self._begin_batch()

    def _charge(self, candidate: Candidate) -> None:
        reason = "errored" if candidate.fate is Fate.FAILED else candidate.reason
        self._charged += 1
        self._charges[reason] += 1
        self._charges_by_source[candidate.source] += 1
        self._examples.setdefault(reason, candidate.example)


def describe_rewards(results: list[Scored]) -> str:
    """Describes a rejected group's rewards and one of its responses, as an example for `Budget.explain`."""
    rewards = ", ".join(f"{result.reward:.7g}" for result in results[:_SHOWN_REWARDS])
    ending = results[0].excerpt[-_SHOWN_CHARACTERS:]
    return f"rewards [{rewards}], a response ends {ending!r}"


def _in_words(reason: str) -> str:
    """Spells a built-in reason with spaces. Users' own reasons keep their spelling."""
    return reason.replace("_", " ") if reason in _ADVICE else reason
