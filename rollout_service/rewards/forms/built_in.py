"""The built-in rewards that know more of a sample than our own form offers: its hidden tags, or its episode."""

import re

from msgspec.structs import replace

from rollout_service.config.functions import FunctionConfig
from rollout_service.config.schema import Config
from rollout_service.model.dialogue import READERS_OF_TAGS
from rollout_service.model.reasoning import after_reasoning
from rollout_service.rewards import built_in
from rollout_service.rewards.calls import RewardCall, RewardTraits
from rollout_service.rewards.forms import native
from rollout_service.rewards.forms.form import Form, scores_in
from rollout_service.usercode.loading import Function, check_call

_TAG = re.compile(r"<[^<>\s]+>|\[/?\w+\]")


def form_of(function: Function, entry: FunctionConfig, config: Config) -> Form | None:
    """None for any other function."""
    if function is built_in.overlong_penalty:
        return _overlong_penalty(entry, config)
    if any(function is getattr(built_in, name) for name in READERS_OF_TAGS):
        return _with_tags(
            native.form_of(function, entry), or_without=function in (built_in.regex, built_in.exact_match)
        )
    return None


def _with_tags(form: Form, *, or_without: bool) -> Form:
    """Shows the reward the tags that the completion lacks. A pattern or an answer may leave them out."""

    def call(request: RewardCall) -> object:
        [sample] = request.samples
        if sample.tagged is None:
            return form.call(request)
        score = form.call(replace(request, samples=[replace(sample, completion=sample.tagged)]))
        if score or not or_without:
            return score
        # The marks of reasoning stay, or the reasoning would pass for the reply.
        reply = after_reasoning(sample.tagged)
        untagged = _TAG.sub(lambda tag: tag[0] if tag[0] in sample.completion else "", reply)
        completion = sample.tagged.removesuffix(reply) + untagged
        return form.call(replace(request, samples=[replace(sample, completion=completion)]))

    return Form(call, form.read, replace(form.traits, wants_tagged=True))


def _overlong_penalty(entry: FunctionConfig, config: Config) -> Form:
    """What an environment or a tool has said is not the model's length."""
    default = {} if "max_tokens" in entry.args else {"max_tokens": None}
    check_call(built_in.overlong_penalty, entry, None, **default)

    def call(request: RewardCall) -> object:
        [sample] = request.samples
        assert sample.response_ids is not None
        episode = sample.episode_tokens
        limit = episode.limit if episode else sample.max_new_tokens or config.sampling_in(request.source).max_new_tokens
        args = {"max_tokens": limit, **entry.args}
        return built_in.overlong_penalty(range(episode.sampled) if episode else sample.response_ids, **args)

    return Form(call, scores_in, RewardTraits(wants_row=False, wants_ids=True))
