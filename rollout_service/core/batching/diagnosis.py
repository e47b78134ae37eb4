"""The messages of the errors with which admission ends a run."""

from rollout_service.core.batching.budget import Budget
from rollout_service.core.messages import EpisodeError, Scored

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


def example_of(group_id: int, prompt: str, results: list[Scored]) -> str:
    """Describes a rejected group in one sentence."""
    rewards = ", ".join(f"{result.reward:.7g}" for result in results[:_SHOWN_REWARDS])
    ending = results[0].excerpt[-_SHOWN_CHARACTERS:]
    return f"group {group_id}, prompt {prompt}, rewards [{rewards}], a response ends {ending!r}"


def all_errored(group_id: int, prompt: str, error: EpisodeError) -> str:
    """Describes a group in which every sample has an error, with the traceback of one."""
    example = f"{error.message}\n{error.trace}".strip()
    return f"group {group_id}, prompt {prompt}: every sample has an error, such as: {example}"


def budget_exceeded(budget: Budget, batch_groups: int, sets: list[str]) -> str:
    """Explains what a spent budget went on, with examples, and advice for the commonest reason."""
    reasons = dict.fromkeys([*_ALWAYS_SHOWN, *budget.charges])
    counts = ", ".join(f"{_in_words(reason)}: {budget.charges[reason]}" for reason in reasons)
    commonest = [reason for reason, _ in budget.charges.most_common(_SHOWN_EXAMPLES)]
    advice = _ADVICE.get(commonest[0], f"Loosen the filter that rejects groups as {commonest[0]!r}.")
    lines = [
        f"Batch {budget.step} needs more than budget.max_resubmissions = {budget.limit} resubmissions: "
        f"{budget.accepted} of {batch_groups} groups were accepted and {budget.charges.total()} were not.",
        f"By reason: {counts}.",
    ]
    if len(sets) > 1:
        lines.append(_by_set(budget, sets))
    for reason in commonest:
        lines.append(f"Example ({_in_words(reason)}): {budget.examples[reason]}")
    lines.append(
        f"What to change: {advice} To go on as it is, raise budget.max_resubmissions or set "
        "budget.on_exhausted=fill. Running again on the same run_dir resumes."
    )
    return "\n".join(lines)


def _by_set(budget: Budget, sets: list[str]) -> str:
    accepted = budget.accepted_by_source
    charged = budget.charges_by_source
    counts = [f"{name}: {accepted[source]} accepted and {charged[source]} not" for source, name in enumerate(sets)]
    worst = max(range(len(sets)), key=lambda source: charged[source])
    return f"The set {sets[worst]!r} used most of the budget. By set: {'; '.join(counts)}."


def every_group_fails(failures: int, first_cause: str) -> str:
    """Explains the failure of a run that is ended early, because group after group has failed."""
    return (
        f"The last {failures} groups all errored, and none is left that could succeed.\n"
        f"The first cause: {first_cause}\n"
        "What to change: mend that error. Running again on the same run_dir resumes."
    )


def every_episode_broke(groups: int, first_cause: str) -> str:
    """Explains the failure of a finished run in which every sample had an error."""
    return (
        f"The run's {groups} groups all errored.\n"
        f"The first cause: {first_cause}\n"
        "What to change: mend that error, and use a new run_dir or --out, since this run does not make them again."
    )


def no_prompt_left(source: str | None, causes: list[str]) -> str:
    """Explains that no usable row is left in the set `source`, or in any set if that is None.

    `causes` says why rows were set aside.
    """
    where = "" if source is None else f" in the set {source!r}"
    cause = causes[0] if causes else "too long, or empty"
    return f"No prompt is left to issue{where}: all were skipped or set aside. The first cause: {cause}"


def _in_words(reason: str) -> str:
    """Spells a built-in reason with spaces. Users' own reasons keep their spelling."""
    return reason.replace("_", " ") if reason in _ADVICE else reason
