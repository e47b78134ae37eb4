"""The forms of the built-in rewards that need more than a sample's text: its tags, its episode, or a sandbox."""

import inspect
import re

from msgspec.structs import replace

from rollout_service import wire
from rollout_service.config.functions import FunctionConfig
from rollout_service.config.schema import Config
from rollout_service.model.dialogue import READERS_OF_TAGS
from rollout_service.model.reasoning import after_reasoning
from rollout_service.rewards import built_in
from rollout_service.rewards.calls import RewardCall, RewardTraits
from rollout_service.rewards.forms.form import Form, native_form, scores_in
from rollout_service.usercode.loading import Function, check_args, check_call

_TAG = re.compile(r"<[^<>\s]+>|\[/?\w+\]")
_CODE_SETTINGS = ("field", "seconds", "megabytes", "sandbox")


def form_of(function: Function, entry: FunctionConfig, config: Config) -> Form | None:
    """Returns the form of a built-in reward that needs more than the native form offers, or None for any other."""
    if function is built_in.overlong_penalty:
        return _overlong_penalty(entry, config)
    if function is built_in.code:
        return _code(entry, config)
    if any(function is getattr(built_in, name) for name in READERS_OF_TAGS):
        return _with_tags(native_form(function, entry), or_without=function in (built_in.regex, built_in.exact_match))
    return None


def _with_tags(form: Form, *, or_without: bool) -> Form:
    """Wraps a form so that the reward sees the completion with its special-token tags.

    With `or_without`, a score of 0 is tried again without them, since a pattern or an answer may leave them out.
    """

    def call(reward_call: RewardCall) -> object:
        [sample] = reward_call.samples
        if sample.tagged is None:
            return form.call(reward_call)
        score = form.call(replace(reward_call, samples=[replace(sample, completion=sample.tagged)]))
        if score or not or_without:
            return score
        # The marks of reasoning stay, or the reasoning would pass for the reply.
        reply = after_reasoning(sample.tagged)
        untagged = _TAG.sub(lambda tag: tag[0] if tag[0] in sample.completion else "", reply)
        completion = sample.tagged.removesuffix(reply) + untagged
        return form.call(replace(reward_call, samples=[replace(sample, completion=completion)]))

    return Form(call, form.read, replace(form.traits, sample_fields=(*form.traits.sample_fields, "tagged")))


def _overlong_penalty(entry: FunctionConfig, config: Config) -> Form:
    """Returns the form of `overlong_penalty`, which in an episode counts only the tokens that the model sampled."""
    default = {} if "max_tokens" in entry.args else {"max_tokens": None}
    check_call(built_in.overlong_penalty, entry, None, **default)

    def call(reward_call: RewardCall) -> object:
        [sample] = reward_call.samples
        assert sample.response_ids is not None
        episode = sample.episode_tokens
        limit = (
            episode.limit if episode else sample.max_new_tokens or config.sampling_in(reward_call.source).max_new_tokens
        )
        args = {"max_tokens": limit, **entry.args}
        return built_in.overlong_penalty(range(episode.sampled) if episode else sample.response_ids, **args)

    return Form(call, scores_in, RewardTraits(wants_row=False, sample_fields=("response_ids",)))


def _code(entry: FunctionConfig, config: Config) -> Form:
    """Returns the form of `code`, whose sandbox hides the run's files. Raises `ConfigError` if that cannot start."""
    from rollout_service.rewards.coding.runner import CodeRunner
    from rollout_service.sandbox.workspaces import private_paths

    check_call(built_in.code, entry, completion="", metadata={}, prompt=None, answer=None)
    check_args(built_in.code, entry)
    parameters = inspect.signature(built_in.code).parameters
    settings = {name: entry.args.get(name, parameters[name].default) for name in _CODE_SETTINGS}
    runner = CodeRunner(settings.pop("sandbox"), private_paths(config))

    def call(reward_call: RewardCall) -> object:
        [sample] = reward_call.samples
        row = wire.decode_row(reward_call.row)
        completion = sample.tagged or sample.completion
        return runner.score(completion, row.metadata, prompt=row.prompt, answer=row.answer, **settings)

    return Form(call, scores_in, RewardTraits(wants_prompt=True, sample_fields=("tagged",)))
