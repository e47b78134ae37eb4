"""The code in a reward's processes, which calls one reward function in the form that it expects."""

import contextlib
import inspect
import os
import re
from collections.abc import Awaitable, Iterator
from typing import Self

import msgspec
from msgspec.structs import replace

from rollout_service import rewards, wire
from rollout_service.config.functions import FunctionConfig, RewardConfig
from rollout_service.config.schema import Config
from rollout_service.errors import ConfigError, describe, shorten
from rollout_service.model.tokenizer import messages_of
from rollout_service.rewards import gym_scoring, judge
from rollout_service.rewards.calls import RewardCall
from rollout_service.rewards.forms import built_in, slime, trl, verl
from rollout_service.rewards.forms.form import Form, Scores, native_form
from rollout_service.rewards.remote import remote
from rollout_service.usercode.job import JobError
from rollout_service.usercode.loading import Function, is_async, resolve
from rollout_service.usercode.output import OutputLog
from rollout_service.usercode.pool import ProcessPool

ASK_A_SERVER: dict[str, Function] = {"remote": remote, "judge": judge.judge}
_BUILT_IN = {name: getattr(rewards, name) for name in rewards.__all__} | ASK_A_SERVER

SampleResults = list[Scores | None]  # one for each sample of a call. None: the reward does not apply to it
_TEXT_OR_LIST = re.compile(r"\b(str|string|list|dict)\b")


def reward_pool(config: Config, index: int, log: OutputLog | None = None) -> ProcessPool:
    """Returns the pool for `config.rewards[index]`. A call takes an encoded `RewardCall`, and gives `SampleResults`."""
    entry = config.rewards[index]
    # A judge may be slow, and be told to wait, so it has all the time that will not stall the run.
    default_seconds = config.budget.stall_seconds / 2 if entry.function == "judge" else config.call_seconds
    return ProcessPool(
        subject=f"the reward {entry.label}",
        job=RewardJob.load,
        arguments={"config_json": config.model_dump_json(), "index": index},
        size=entry.processes,
        timeout=entry.timeout_seconds or default_seconds,
        log=log,
        # `remote` and `judge` run only our code, and may be told to use an engine's key.
        variables=dict(os.environ) if entry.function in ASK_A_SERVER else None,
    )


class RewardJob:
    """Scores samples with `config.rewards[index]`. The constructor imports the function and checks its parameters."""

    def __init__(self, config: Config, index: int) -> None:
        self._entry = entry = config.rewards[index]
        try:
            self._function = resolve(entry, _BUILT_IN)
            self._form = _form_of(self._function, entry, config)
        except ConfigError as error:
            # A set's own rewards have no index in the list that the user wrote.
            where = f"The rewards of {', '.join(entry.sets)}" if entry.sets else f"rewards.{index}"
            raise ConfigError(f"{where}: {error}") from None
        self.is_async = is_async(self._function)
        self.traits = self._form.traits

    @classmethod
    def load(cls, config_json: str, index: int) -> Self:
        """Builds the job inside a pool's process. Slow libraries are loaded now, and not in the first call's time."""
        job = cls(Config.model_validate_json(config_json), index)
        if job._function is rewards.math:
            rewards.math("1", "1")
        elif job._function is rewards.reasoning_gym:
            import reasoning_gym  # noqa: F401

            gym_scoring.limit_memory()
        return job

    def __call__(self, payload: bytes, row: bytes) -> SampleResults | Awaitable[SampleResults]:
        call = replace(wire.decode(payload, RewardCall), row=row)
        if "messages" in self.traits.sample_fields:
            call = with_messages(call)
        if self._entry.prompt_as and self.traits.wants_prompt:
            call = with_prompt_as(call, self._entry)
        with self._advising(call):
            result = self._form.call(call)
        if inspect.isawaitable(result):
            return self._read_later(result, call)
        return self._read(result, call)

    async def _read_later(self, result: Awaitable[object], call: RewardCall) -> SampleResults:
        with self._advising(call):
            returned = await result
        return self._read(returned, call)

    @contextlib.contextmanager
    def _advising(self, call: RewardCall) -> Iterator[None]:
        """Adds advice on `prompt_as` to an error that suggests the function expects the prompt in another form."""
        try:
            yield
        except Exception as error:
            if self.traits.wants_prompt and not self._entry.built_in and (advice := advice_on(error, call)):
                raise JobError(f"raised {describe(error)}. {advice}") from None
            raise

    def _read(self, result: object, call: RewardCall) -> SampleResults:
        if not self.traits.whole_group:
            return [self._form.read(result)]
        results = result.tolist() if hasattr(result, "tolist") else result  # an array or a tensor
        if not isinstance(results, list | tuple) or len(results) != len(call.samples):
            raise JobError(f"returned {shorten(repr(result), 80)}, where a list of {len(call.samples)} is expected")
        return [self._form.read(each) for each in results]


def _form_of(function: Function, entry: FunctionConfig, config: Config) -> Form:
    return (
        built_in.form_of(function, entry, config)
        or judge.form_of(function, entry)
        or slime.form_of(function, entry, config)
        or trl.form_of(function, entry, config)
        or verl.form_of(function, entry)
        or native_form(function, entry)
    )


def with_prompt_as(call: RewardCall, entry: RewardConfig) -> RewardCall:
    """Returns the call with its row's prompt converted as the reward's `prompt_as` asks."""
    row = wire.decode_row(call.row)
    if entry.prompt_as == "rendered":
        assert call.rendered is not None
        row.prompt = call.rendered
    else:
        row.prompt = messages_of(row.prompt, call.system_prompt)
    return replace(call, row=msgspec.json.encode(row))


def with_messages(call: RewardCall) -> RewardCall:
    """Gives each sample of a single turn its conversation: the prompt's messages, and the reply."""
    if all(sample.messages is not None for sample in call.samples):
        return call
    opening = messages_of(wire.decode_row(call.row).prompt, call.system_prompt)
    samples = [
        replace(sample, messages=[*opening, {"role": "assistant", "content": sample.completion}])
        for sample in call.samples
    ]
    return replace(call, samples=samples)


def advice_on(error: Exception, call: RewardCall) -> str | None:
    """Returns advice on `prompt_as` if the error looks like text mistaken for messages, or the reverse."""
    if not isinstance(error, TypeError | AttributeError | IndexError) or not _TEXT_OR_LIST.search(str(error)):
        return None
    if isinstance(wire.decode_row(call.row).prompt, str):
        return "Its prompt was text. If it expects messages, set prompt_as: messages"
    return "Its prompt was a list of messages. If it expects text, set prompt_as: rendered"
