"""The words of `ResubmissionBudgetExceeded`."""

from rollout_service.core.batching.budget import Budget
from rollout_service.core.messages import Scored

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


def example_of(group_id: int, prompt: str, results: list[Scored]) -> str:
    rewards = ", ".join(f"{result.reward:.3g}" for result in results[:16])
    return f"group {group_id}, prompt {prompt}, rewards [{rewards}], a response ends {results[0].excerpt[-60:]!r}"


def budget_exceeded(budget: Budget, batch_groups: int, sets: list[str]) -> str:
    reasons = dict.fromkeys([*_ALWAYS_SHOWN, *budget.charges])
    counts = ", ".join(f"{_in_words(reason)}: {budget.charges[reason]}" for reason in reasons)
    commonest = [reason for reason, _ in budget.charges.most_common(4)]
    advice = _ADVICE.get(commonest[0], f"Loosen the filter that rejects groups as {commonest[0]!r}.")
    return "\n".join(
        [
            f"Batch {budget.step} needs more than budget.max_resubmissions = {budget.limit} resubmissions: "
            f"{budget.accepted} of {batch_groups} groups were accepted and {budget.charges.total()} were not.",
            f"By reason: {counts}.",
            *([_by_set(budget, sets)] if len(sets) > 1 else []),
            *(f"Example ({_in_words(reason)}): {budget.examples[reason]}" for reason in commonest),
            f"What to change: {advice} To go on as it is, raise budget.max_resubmissions or set "
            "budget.on_exhausted=fill. Running again on the same run_dir resumes.",
        ]
    )


def _by_set(budget: Budget, sets: list[str]) -> str:
    seen = budget.by_source
    counts = [f"{name}: {seen[index, True]} accepted and {seen[index, False]} not" for index, name in enumerate(sets)]
    worst = max(range(len(sets)), key=lambda index: seen[index, False])
    return f"The set {sets[worst]!r} used most of the budget. By set: {'; '.join(counts)}."


def every_group_fails(failures: int, first_cause: str) -> str:
    return (
        f"The last {failures} groups all errored, and none is left that could succeed.\n"
        f"The first cause: {first_cause}\n"
        "What to change: mend that error. Running again on the same run_dir resumes."
    )


def _in_words(reason: str) -> str:
    return reason.replace("_", " ") if reason in _ADVICE else reason
