"""TRL's form, `(prompts, completions, **columns)`, which scores a whole group and returns a list."""

import inspect
from types import SimpleNamespace
from typing import Any

from rollout_service import wire
from rollout_service.config.schema import Config, FunctionConfig
from rollout_service.rewards.calls import RewardCall, RewardTraits
from rollout_service.rewards.forms.form import Form, scores_in
from rollout_service.usercode.loading import Function, wanted_of


def form_of(function: Function, entry: FunctionConfig, config: Config) -> Form | None:
    if "completions" not in (declared := inspect.signature(function).parameters):
        return None
    answer_fields = {source.label: source.answer_field for source in [*config.evaluations, *config.prompts]}

    def call(request: RewardCall) -> Any:
        row = wire.decode_row(request.row)
        attempts = request.attempts
        columns = {"answer": row.answer, "label": row.answer, **row.metadata, "prompts": row.prompt}
        columns[answer_fields[request.source] or "answer"] = row.answer
        values: dict[str, Any] = {name: [value] * len(attempts) for name, value in columns.items()}
        chat = not isinstance(row.prompt, str)
        values |= {
            "completions": [
                [{"role": "assistant", "content": a.completion}] if chat else a.completion for a in attempts
            ],
            "completion_ids": [[] if a.response_ids is None else a.response_ids.tolist() for a in attempts],
            "tensors": [attempt.tensors for attempt in attempts],
            "trainer_state": SimpleNamespace(global_step=attempts[0].version),
            "log_extra": _ignore,
            "log_metric": _ignore,
        }
        return function(**{name: values[name] for name in wanted_of(function, values, entry)}, **entry.args)

    traits = RewardTraits(whole_group=True, wants_ids=True, wants_tensors="tensors" in declared)
    return Form(call, lambda result: None if result is None else scores_in(result), traits)


def _ignore(*_: object, **__: object) -> None:
    """The trainer's logs are in another process."""
