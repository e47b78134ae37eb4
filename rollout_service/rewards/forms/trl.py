"""TRL's form, `(prompts, completions, **columns)`, which scores a whole group and returns a list."""

import inspect
from types import SimpleNamespace

from rollout_service import wire
from rollout_service.config.functions import FunctionConfig
from rollout_service.config.schema import Config
from rollout_service.model.messages import with_parsed_arguments
from rollout_service.records import Message
from rollout_service.rewards.calls import RewardCall, RewardSample, RewardTraits
from rollout_service.rewards.forms.form import Form, Scores, scores_in
from rollout_service.usercode.loading import Function, wanted_of


def form_of(function: Function, entry: FunctionConfig, config: Config) -> Form | None:
    """Returns TRL's form if the function takes `completions`, and else None."""
    declared = inspect.signature(function).parameters
    if "completions" not in declared:
        return None
    answer_fields = {source.label: source.answer_field for source in [*config.evaluations, *config.prompts]}

    def call(reward_call: RewardCall) -> object:
        row = reward_call.row_for_peers()
        offered = _keywords(row, reward_call.samples, answer_fields[reward_call.source] or "answer")
        if "messages" in declared:  # a column of that name stands, as in TRL
            offered.setdefault("messages", [sample.messages for sample in reward_call.samples])
        return function(**{name: offered[name] for name in wanted_of(function, offered, entry)}, **entry.args)

    fields = ("response_ids", "replies", "response", *declared.keys() & {"tensors", "messages"})
    return Form(call, _read, RewardTraits(whole_group=True, wants_prompt=True, sample_fields=fields))


def _keywords(row: wire.Row, samples: list[RewardSample], answer_field: str) -> dict[str, object]:
    """Returns the keywords that TRL's trainer would pass: the samples, and each column repeated for each sample."""
    columns = {"answer": row.answer, "label": row.answer, **row.metadata, "prompts": row.prompt}
    columns[answer_field] = row.answer
    return {
        **{name: [value] * len(samples) for name, value in columns.items()},
        "completions": [_completion(sample, row) for sample in samples],
        "completion_ids": [[] if sample.response_ids is None else sample.response_ids.tolist() for sample in samples],
        "tensors": [sample.tensors for sample in samples],
        "trainer_state": SimpleNamespace(global_step=samples[0].version),
        "log_extra": _ignore,
        "log_metric": _ignore,
    }


def _completion(sample: RewardSample, row: wire.Row) -> str | list[Message]:
    """Returns a completion as TRL does: text for a text prompt, and messages for a prompt of messages."""
    if isinstance(row.prompt, str):
        return sample.whole_completion
    if sample.replies is None:
        return [{"role": "assistant", "content": sample.completion}]
    return [_as_in_trl(message) for message in sample.replies]


def _as_in_trl(message: Message) -> Message:
    """Converts a message's tool calls to TRL's form, whose arguments are a dict and not JSON text."""
    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(with_parsed_arguments, calls))} if calls else message


def _read(result: object) -> Scores | None:
    return None if result is None else scores_in(result)


def _ignore(*_: object, **__: object) -> None:
    """Stands in for TRL's logging callbacks, and does nothing: the trainer's logs are in another process."""
