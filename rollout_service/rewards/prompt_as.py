"""The prompt as messages or as rendered text, whichever form its row has: for `prompt_as` and `messages`."""

import re

import msgspec
from msgspec.structs import replace

from rollout_service import wire
from rollout_service.config.functions import RewardConfig
from rollout_service.model.tokenizer import messages_of
from rollout_service.rewards.calls import RewardCall

_TEXT_OR_LIST = re.compile(r"\b(str|string|list|dict)\b")


def with_prompt_as(call: RewardCall, entry: RewardConfig) -> RewardCall:
    """With the prompt in its row replaced, so that every form finds it there."""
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
    """What to set, if the error is one that text taken for messages gives, or messages taken for text."""
    if not isinstance(error, TypeError | AttributeError | IndexError) or not _TEXT_OR_LIST.search(str(error)):
        return None
    if isinstance(wire.decode_row(call.row).prompt, str):
        return "Its prompt was text. If it expects messages, set prompt_as: messages"
    return "Its prompt was a list of messages. If it expects text, set prompt_as: rendered"
