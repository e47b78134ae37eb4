"""The built-in reward `code` in a run, whose sandbox is tried at the start and hides the run's files."""

import inspect

from rollout_service import wire
from rollout_service.config.functions import FunctionConfig
from rollout_service.config.schema import Config
from rollout_service.rewards.calls import RewardCall, RewardTraits
from rollout_service.rewards.coding.reward import code
from rollout_service.rewards.forms.form import Form, scores_in
from rollout_service.usercode.loading import Function, check_args, check_call

_SETTINGS = ("field", "seconds", "megabytes", "sandbox")


def form_of(function: Function, entry: FunctionConfig, config: Config) -> Form | None:
    """None for any other function. Raises `ConfigError` for settings or a sandbox that cannot be used."""
    if function is not code:
        return None
    from rollout_service.rewards.coding.runner import CodeRunner
    from rollout_service.sandbox.setup import private_paths

    check_call(code, entry, completion="", metadata={}, prompt=None, answer=None)
    check_args(code, entry)
    settings = {name: entry.args.get(name, inspect.signature(code).parameters[name].default) for name in _SETTINGS}
    runner = CodeRunner(settings.pop("sandbox"), private_paths(config))

    def call(request: RewardCall) -> object:
        [sample] = request.samples
        row = wire.decode_row(request.row)
        completion = sample.tagged or sample.completion
        return runner.score(completion, row.metadata, prompt=row.prompt, answer=row.answer, **settings)

    return Form(call, scores_in, RewardTraits(wants_prompt=True, wants_tagged=True))
