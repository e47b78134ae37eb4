"""Plays a scripted conversation as an episode would, and compares its tokens with the chat template's rendering."""

import difflib
import itertools
from dataclasses import dataclass

from rollout_service.config.prompts import PromptsConfig
from rollout_service.errors import describe
from rollout_service.model.dialogue import Dialogue, UnusableMessages
from rollout_service.model.messages import Tool, assistant_message
from rollout_service.model.template import EXAMPLE_ARGUMENTS, EXAMPLE_CALL, EXAMPLE_TOOL, ChatTemplate
from rollout_service.records import Message

_QUESTION: Message = {"role": "user", "content": "When is high tide?"}
_CALL = assistant_message("", "The table will tell.", [EXAMPLE_CALL])
_CALL_IN_WORDS = assistant_message("I will look it up.", "", [EXAMPLE_CALL])  # for a template that writes no calls
_RESULT: Message = {"role": "tool", "tool_call_id": EXAMPLE_CALL["id"], "content": "06:12 and 18:37"}
_ANSWER = assistant_message("At twelve past six.", "That is the first.", [])
_THANKS: Message = {"role": "user", "content": "And tomorrow?"}


@dataclass(frozen=True)
class Difference:
    """A span where an episode's tokens differ from the template's.

    Equal texts mean that they were split differently.
    """

    ours: str
    templates: str


@dataclass(frozen=True, kw_only=True)
class Rehearsed:
    """The result of comparing one scripted conversation, up to the model's next turn, with the template's rendering."""

    after: str  # what its last message is, in words
    differences: tuple[Difference, ...] = ()
    failure: str | None = None


def rehearse(dialogue: Dialogue, source: PromptsConfig) -> list[Rehearsed]:
    """Compares two scripted episodes with the template's rendering: with a tool's result, and a user's reply."""
    call = _CALL if dialogue.template(source).writes_calls else _CALL_IN_WORDS
    return [
        _play(dialogue, source, after="a tool's result", turn=call, new=_RESULT, tools=[EXAMPLE_TOOL]),
        _play(dialogue, source, after="a user's message", turn=_ANSWER, new=_THANKS, tools=[]),
    ]


def _play(
    dialogue: Dialogue, source: PromptsConfig, *, after: str, turn: Message, new: Message, tools: list[Tool]
) -> Rehearsed:
    template = dialogue.template(source)
    try:
        prompt = template.render([_QUESTION], tools)
        if not template.render([_QUESTION, turn], tools, go_on=False).startswith(prompt):
            turn = turn | {"reasoning_content": ""}  # the prompt may have closed the reasoning
        prompt_ids = _encode(template, prompt)
        made = _as_the_model_writes(template, prompt_ids, turn=turn, new=new, tools=tools)
        calls = turn.get("tool_calls", [])
        between = dialogue.continuation([new], source, last_token=made[-1], calls=calls, tools=tools)
        theirs = _encode(template, template.render([_QUESTION, turn, new], tools))
    except UnusableMessages as error:
        return Rehearsed(after=after, failure=f"it {error}")
    except Exception as error:  # chat templates are programs, and raise what they like
        return Rehearsed(after=after, failure=f"it cannot be rendered: {describe(error)}")
    ours = [*prompt_ids, *made, *between.tolist()]
    decode = template.tokenizer.decode
    differences = [
        Difference(decode(ours[our_start:our_end]), decode(theirs[start:end]))
        for kind, our_start, our_end, start, end in difflib.SequenceMatcher(None, ours, theirs, False).get_opcodes()
        if kind != "equal"
    ]
    return Rehearsed(after=after, differences=tuple(differences))


def _as_the_model_writes(
    template: ChatTemplate, prompt_ids: list[int], *, turn: Message, new: Message, tools: list[Tool]
) -> list[int]:
    """Returns the tokens that the model would sample for a turn, including the one that ends it.

    Under some templates, that last token is the header of the next message.
    """
    last_words = turn["content"] or str(EXAMPLE_ARGUMENTS["city"])
    for messages in ([_QUESTION, turn], [_QUESTION, turn, new]):
        whole = _encode(template, template.render(messages, tools, go_on=False))
        shared = sum(itertools.takewhile(bool, map(int.__eq__, prompt_ids, whole)))
        text = template.tokenizer.decode(whole[shared:])
        if end := template.first_end(text, text.rfind(last_words)):
            return _encode(template, text[: end.end()])
    return _encode(template, text[: text.rfind(last_words) + len(last_words)])


def _encode(template: ChatTemplate, text: str) -> list[int]:
    return list(template.tokenizer.encode(text, add_special_tokens=False))
