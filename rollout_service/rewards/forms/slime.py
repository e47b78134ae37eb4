"""slime's and Miles's forms: a reward `(args, sample)`, and a group reward or a filter `(args, samples)`."""

import enum
import functools
import inspect
import sys
from argparse import Namespace
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
from msgspec.structs import replace

from rollout_service import wire
from rollout_service.config.functions import FunctionConfig
from rollout_service.config.schema import Config
from rollout_service.records import Group, Ids, Sample
from rollout_service.rewards.calls import RewardCall, RewardSample, RewardTraits
from rollout_service.rewards.forms.form import Form, Scores, scores_in
from rollout_service.usercode.loading import Function

_NO_IDS: Ids = np.empty(0, np.int32)


class _StandIn(SimpleNamespace):
    """A stand-in for slime's and Miles's `Sample`, so that a function that imports neither needs neither installed."""

    class Status(enum.Enum):
        PENDING = "pending"
        COMPLETED = "completed"
        TRUNCATED = "truncated"
        ABORTED = "aborted"
        FAILED = "failed"

    def get_reward_value(self, args: Namespace) -> object:
        return self.reward[args.reward_key] if args.reward_key else self.reward


def form_of(function: Function, entry: FunctionConfig, config: Config) -> Form | None:
    """Returns slime's form if the function's parameters begin with `args` and `sample` or `samples`, else None."""
    subject = _subject_of(function)
    if not subject:
        return None
    args_for = functools.cache(functools.partial(_args, entry, config))
    whole_group = subject == "samples"

    def call(reward_call: RewardCall) -> object:
        row = reward_call.row_for_peers()
        sample_class = _their_sample_class()
        samples = [_their_sample(sample_class, row, sample, sample.whole_completion) for sample in reward_call.samples]
        args = args_for(reward_call.source, reward_call.samples[0].max_new_tokens, reward_call.samples[0].temperature)
        return function(args, samples if whole_group else samples[0])

    def read(result: object) -> Scores:
        return scores_in(result, entry.args.get("reward_key") or "reward", strict=False)

    fields = ("prompt_ids", "response_ids", "response")
    return Form(call, read, RewardTraits(whole_group=whole_group, wants_prompt=True, sample_fields=fields))


def as_our_filter(
    function: Function, entry: FunctionConfig, config: Config
) -> Callable[[Group, wire.AnswerType], object] | None:
    """Adapts a slime or Miles dynamic filter to take one of our groups. Returns None for any other function."""
    if _subject_of(function) != "samples":
        return None
    args_for = functools.cache(functools.partial(_args, entry, config))

    def call(group: Group, answer_type: wire.AnswerType) -> object:
        args = args_for(group.source)
        labelled = replace(group, answer=answer_type.restore(group.answer))
        kind = _their_sample_class()
        numbered = enumerate(group.samples)
        return function(args, [scored_sample(kind, labelled, at, ours, args.reward_key) for at, ours in numbered])

    return call


def scored_sample(kind: Any, group: Group, position: int, ours: Sample, reward_key: str | None) -> Any:
    """Converts the last sequence of a group's sample to slime's or Miles's `Sample` class, `kind`.

    A `reward_key` makes the reward a dict.
    """
    theirs = _their_sample(kind, group, ours, ours.text)
    theirs.group_index = group.group_id
    theirs.index = group.group_id * len(group.samples) + position
    theirs.reward = {reward_key: ours.reward, **ours.scores} if reward_key else ours.reward
    theirs.loss_mask = ours.loss_mask.astype(int).tolist()
    theirs.rollout_log_probs = ours.logprobs.tolist()
    return theirs


def _their_sample(kind: Any, row: Group | wire.Row, sample: Sample | RewardSample, text: str) -> Any:
    """Builds one unscored instance of slime's or Miles's `Sample` class."""
    prompt_ids = _NO_IDS if sample.prompt_ids is None else sample.prompt_ids
    response_ids = _NO_IDS if sample.response_ids is None else sample.response_ids
    return kind(
        prompt=row.prompt,
        label=row.answer,
        metadata=dict(row.metadata),
        response=text,
        tokens=np.concatenate([prompt_ids, response_ids]).tolist(),
        response_length=len(response_ids),
        status=kind.Status.TRUNCATED if sample.finish_reason == "length" else kind.Status.COMPLETED,
        reward=None,
        index=None,
        group_index=None,
    )


def _their_sample_class() -> Any:
    """Returns Miles's or slime's `Sample` class if the user's code has imported it, or else our stand-in."""
    for framework in ("miles", "slime"):
        if module := sys.modules.get(f"{framework}.utils.types"):
            return module.Sample
    return _StandIn


def _subject_of(function: Function) -> str | None:
    """Returns "sample" or "samples" for a function that has slime's signature, and None for any other."""
    names = list(inspect.signature(function).parameters)[:2]
    return names[1] if names in (["args", "sample"], ["args", "samples"]) else None


def _args(
    entry: FunctionConfig,
    config: Config,
    source: str,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
) -> Namespace:
    """Builds slime's `args` namespace from the set's settings, overridden by the function's `args` in the config."""
    sampling = config.sampling_in(source)
    flags = {
        "reward_key": None,
        "custom_rm_path": None,
        "rm_type": None,
        "hf_checkpoint": config.model,
        "rollout_batch_size": config.batch.groups,
        "n_samples_per_prompt": config.batch.group_size,
        "rollout_temperature": sampling.temperature if temperature is None else temperature,
        "rollout_max_response_len": max_new_tokens or sampling.max_new_tokens,
    }
    return Namespace(**(flags | entry.args))
