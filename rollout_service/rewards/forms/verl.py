"""verl's form: `(data_source, solution_str, ground_truth, extra_info)`, giving a number or a dict with `score`."""

import functools
import inspect

from rollout_service.config.functions import FunctionConfig
from rollout_service.rewards.calls import RewardCall, RewardTraits
from rollout_service.rewards.forms.form import Form, scores_in
from rollout_service.usercode.loading import Function, check_call, wanted_of


def form_of(function: Function, entry: FunctionConfig) -> Form | None:
    """Returns verl's form if the function takes `solution_str`, and else None."""
    if "solution_str" not in inspect.signature(function).parameters:
        return None
    wanted = wanted_of(function, ("data_source", "solution_str", "ground_truth", "extra_info"), entry)
    check_call(function, entry, **dict.fromkeys(wanted))

    def call(reward_call: RewardCall) -> object:
        row = reward_call.row_for_peers()
        [sample] = reward_call.samples
        extra_info = row.metadata.get("extra_info") or {}
        if sample.turns and isinstance(extra_info, dict):
            extra_info["num_turns"] = 2 * sample.turns  # verl counts the prompt, and what is said between the turns
        values = {
            "data_source": row.metadata.get("data_source", reward_call.source),
            "solution_str": sample.whole_completion,
            "ground_truth": row.answer,
            "extra_info": extra_info,
        }
        return function(**{name: values[name] for name in wanted}, **entry.args)

    read = functools.partial(scores_in, key="score", strict=False)
    return Form(call, read, RewardTraits(sample_fields=("response",)))
