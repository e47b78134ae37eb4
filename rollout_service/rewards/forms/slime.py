"""slime's and Miles's forms: a reward `(args, sample)`, and a group reward or a filter `(args, samples)`."""

import enum
import inspect
import sys
from argparse import Namespace
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from rollout_service import wire
from rollout_service.config.schema import Config, FunctionConfig
from rollout_service.records import Group, Ids, Sample
from rollout_service.rewards.calls import RewardCall, RewardSample, RewardTraits
from rollout_service.rewards.forms.form import Form, scores_in
from rollout_service.usercode.loading import Function


class _StandIn(SimpleNamespace):
    """For a function that imports neither framework, so that neither need be installed."""

    class Status(enum.Enum):
        PENDING = "pending"
        COMPLETED = "completed"
        TRUNCATED = "truncated"
        ABORTED = "aborted"
        FAILED = "failed"

    def get_reward_value(self, args: Namespace) -> Any:
        return self.reward[args.reward_key] if args.reward_key else self.reward


def form_of(function: Function, entry: FunctionConfig, config: Config) -> Form | None:
    if not (subject := _subject_of(function)):
        return None
    args = _args(entry, config)
    whole_group = subject == "samples"

    def call(request: RewardCall) -> Any:
        row = wire.decode_row(request.row)
        samples = [_their_sample(_their_type(), row, a, a.completion) for a in request.attempts]
        return function(args, samples if whole_group else samples[0])

    traits = RewardTraits(whole_group=whole_group, wants_ids=True)
    return Form(call, lambda result: scores_in(result, args.reward_key or "reward", only_numbers=False), traits)


def as_our_filter(function: Function, entry: FunctionConfig, config: Config) -> Callable[[Group], Any] | None:
    if _subject_of(function) != "samples":
        return None
    args = _args(entry, config)
    return lambda group: function(args, their_samples(_their_type(), group, args.reward_key))


def their_samples(kind: Any, group: Group, reward_key: str | None) -> list[Any]:
    samples = [_their_sample(kind, group, sample, sample.text) for sample in group.samples]
    for position, (theirs, ours) in enumerate(zip(samples, group.samples, strict=True)):
        theirs.group_index = group.group_id
        theirs.index = group.group_id * len(samples) + position
        theirs.reward = {reward_key: ours.reward, **ours.scores} if reward_key else ours.reward
        theirs.loss_mask = ours.loss_mask.astype(int).tolist()
        theirs.rollout_log_probs = ours.logprobs.tolist()
    return samples


def _their_sample(kind: Any, row: Group | wire.Row, sample: Sample | RewardSample, text: str) -> Any:
    ids: list[Ids] = [
        np.empty(0, np.int32) if part is None else part for part in (sample.prompt_ids, sample.response_ids)
    ]
    return kind(
        prompt=row.prompt,
        label=row.answer,
        metadata=dict(row.metadata),
        response=text,
        tokens=np.concatenate(ids).tolist(),
        response_length=len(ids[1]),
        status=kind.Status.TRUNCATED if sample.finish_reason == "length" else kind.Status.COMPLETED,
        reward=None,
        index=None,
        group_index=None,
    )


def _their_type() -> Any:
    modules = (sys.modules.get(f"{framework}.utils.types") for framework in ("miles", "slime"))
    return next((module.Sample for module in modules if module), _StandIn)


def _subject_of(function: Function) -> str | None:
    names = list(inspect.signature(function).parameters)[:2]
    return names[1] if names in (["args", "sample"], ["args", "samples"]) else None


def _args(entry: FunctionConfig, config: Config) -> Namespace:
    """The flags that our settings decide. The entry's `args` are the rest."""
    known = {
        "hf_checkpoint": config.model,
        "rollout_batch_size": config.batch.groups,
        "n_samples_per_prompt": config.batch.group_size,
        "rollout_temperature": config.sampling.temperature,
        "rollout_max_response_len": config.sampling.max_new_tokens,
    }
    return Namespace(**dict.fromkeys(("reward_key", "custom_rm_path", "rm_type")) | known | entry.args)
