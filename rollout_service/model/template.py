"""Works out what a chat template puts between one turn of the model and the next: the seam.

Earlier turns are never rendered again. The template is given a short conversation in which a stand-in takes the place
of the model's turn, and what follows a marker in the stand-in is kept.
"""

import contextlib
import enum
import functools
import itertools
import json
import os
import re
from typing import TYPE_CHECKING

from rollout_service.config.prompts import PromptsConfig
from rollout_service.model.messages import (
    Tool,
    ToolCall,
    tool_call,
    with_names_in_ids,
    with_parsed_arguments,
    with_results_named,
)
from rollout_service.model.tokenizer import apply_template
from rollout_service.records import Message

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

# Words that no template has, and that none escapes.
_TURN_END = "zq7turnend7qz"
_NEXT_MESSAGE = "zq7nextmessage7qz"
_QUESTION: Message = {"role": "user", "content": "zq7question7qz"}

EXAMPLE_ARGUMENTS = {"city": "Le Havre", "days": 3}
_EXAMPLE_PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Where."},
        "days": {"type": "integer", "description": "For how long."},
    },
    "required": ["city"],
}
EXAMPLE_TOOL: Tool = {
    "type": "function",
    "function": {"name": "tide_table", "description": "Gives the tides.", "parameters": _EXAMPLE_PARAMETERS},
}
EXAMPLE_CALL = tool_call("call00001", "tide_table", json.dumps(EXAMPLE_ARGUMENTS))


class _StandIn(enum.Enum):
    """The kinds of stand-in for the model's turn, by where they carry the marker of its end."""

    CALLS = enum.auto()  # in its last call
    CONTENT_AND_CALLS = enum.auto()  # in its content, for a template that looks at calls and does not write them
    CONTENT = enum.auto()


class ChatTemplate:
    """A model's chat template with one prompt set's options. `end_ids` are the tokens that may end a turn.

    A template is a program, so these methods may raise any exception.
    """

    def __init__(self, tokenizer: "Tokenizer", source: PromptsConfig, end_ids: frozenset[int]) -> None:
        self.tokenizer = tokenizer
        self.added_tokens = {token: str(text) for token, text in tokenizer.added_tokens_decoder.items()}
        self._source = source
        self._end_ids = end_ids
        self._ends = any_of([tokenizer.decode([token]) for token in end_ids])
        self._already_written = functools.cache(self._written_by_the_model)
        self._keeps_later = functools.cache(self._keeps_later_messages)

    def render(self, messages: list[Message], tools: list[Tool] | None, *, go_on: bool = True) -> str:
        """Renders messages up to where the model continues, or without `go_on`, to the end of the last message."""
        return apply_template(self.tokenizer, self.prepared(messages), self._source, tools=tools, go_on=go_on)

    def prepared(self, messages: list[Message]) -> list[Message]:
        """Converts messages from the form of OpenAI's API to the form that this template reads."""
        placed = self.with_system_messages_placed(messages)
        prepared = [self._prepared(message) for message in with_results_named(placed, [])]
        has_calls = any(message.get("tool_calls") for message in prepared)
        return with_names_in_ids(prepared) if has_calls and self._writes_ids_for_names else prepared

    def with_system_messages_placed(self, messages: list[Message]) -> list[Message]:
        """Moves later system messages into other messages, if the template cannot take them where they are."""
        if not any(map(is_system, messages[1:])):
            return messages
        if not self._keeps_later("system"):
            messages = with_one_system_message(messages)
        start = int(is_system(messages[0]))
        return messages[:start] + self._with_later_system_messages_placed(messages[start:])

    def between(self, calls: list[ToolCall], last_token: int, new: list[Message], tools: list[Tool] | None) -> str:
        """Renders the `new` messages as they follow a turn that made `calls` and ended with `last_token`."""
        new = self._with_later_system_messages_placed(new)
        results = [message for message in new if message["role"] == "tool"]
        if not calls and new[0]["role"] == "tool":  # an environment may have read the calls itself
            calls = [
                tool_call(result.get("tool_call_id", f"call{number:05}"), result.get("name", "tool"), "{}")
                for number, result in enumerate(results)
            ]
        if calls:
            with contextlib.suppress(Exception):  # such as from a template that takes one call at a time
                return self._after(self._stand_in_for_calls, calls, last_token=last_token, new=new, tools=tools)
        return self._after(_StandIn.CONTENT, [], last_token=last_token, new=new, tools=tools)

    @functools.cached_property
    def shows_tools(self) -> bool:
        """Whether tools' schemas reach the model."""
        with contextlib.suppress(Exception):
            return EXAMPLE_TOOL["function"]["name"] in self.render([_QUESTION], [EXAMPLE_TOOL])
        return False

    @property
    def writes_calls(self) -> bool:
        """Whether the template renders a message's `tool_calls`."""
        return self._stand_in_for_calls is _StandIn.CALLS

    @functools.cached_property
    def escapes_strings(self) -> bool:
        """Whether the template doubles a backslash in a call's arguments."""
        call = tool_call(EXAMPLE_CALL["id"], EXAMPLE_CALL["function"]["name"], json.dumps({"city": f"\\{_TURN_END}"}))
        turn = {"role": "assistant", "content": "", "tool_calls": [call]}
        return f"\\\\{_TURN_END}" in self.render([_QUESTION, turn], [EXAMPLE_TOOL], go_on=False)

    def check_results(self) -> None:
        """Raises if the template refuses tool results, or leaves them out."""
        self.between([EXAMPLE_CALL], -1, [{"role": "tool", "content": _NEXT_MESSAGE}], [EXAMPLE_TOOL])

    def example_call(self) -> str | None:
        """Returns the text that the model would write to make `EXAMPLE_CALL`, or None if calls are not shown."""
        if not self.writes_calls:
            return None
        prompt = self.render([_QUESTION], [EXAMPLE_TOOL])
        turn = {"role": "assistant", "content": "", "tool_calls": [EXAMPLE_CALL]}
        whole = self.render([_QUESTION, turn], [EXAMPLE_TOOL], go_on=False)
        text = whole.removeprefix(prompt).rpartition(_QUESTION["content"])[2]
        end = self.first_end(text, text.rfind("Havre"))
        return text[: end.start()] if end else text

    def first_end(self, text: str, start: int = 0) -> re.Match[str] | None:
        """Finds the first token in the text that ends a turn."""
        return self._ends.search(text, start) or self._closer.search(text, start)

    def _with_later_system_messages_placed(self, later: list[Message]) -> list[Message]:
        if all(self._keeps_later(message["role"]) for message in filter(is_system, later)):
            return later
        if not self._keeps_later("system"):
            return _folded_into_user_messages(later)
        return [message | {"role": "system"} if is_system(message) else message for message in later]

    def _keeps_later_messages(self, role: str) -> bool:
        """Whether the template leaves later messages of this role in place. Some refuse, drop or move them."""
        turn = {"role": "assistant", "content": _TURN_END}
        later = {"role": role, "content": _NEXT_MESSAGE}
        for messages in ([_QUESTION, later], [_QUESTION, turn, later], [_QUESTION, turn, later, _QUESTION]):
            try:
                text = apply_template(self.tokenizer, messages, self._source, tools=None)
            except Exception:
                return False
            if not re.search(".*".join(message["content"] for message in messages), text, re.DOTALL):
                return False
        return True

    def _prepared(self, message: Message) -> Message:
        calls = message.get("tool_calls")
        if calls and not self._takes_arguments_as_text:
            message = message | {"tool_calls": list(map(with_parsed_arguments, calls))}
        if message.get("reasoning_content") and not (calls and message.get("content")):  # gpt-oss refuses all three
            message = {"thinking": message["reasoning_content"], **message}
        return message

    def _after(
        self, kind: _StandIn, calls: list[ToolCall], *, last_token: int, new: list[Message], tools: list[Tool] | None
    ) -> str:
        for role in {"tool", "system"}.intersection(message["role"] for message in new):
            self._already_written(kind, role, None)  # it raises if such a message would be lost, or moved to the top
        added = last_token if last_token in self.added_tokens or last_token in self._end_ids else None
        written = self._already_written(kind, new[0]["role"], added)
        text = self.render([_QUESTION, _stand_in(kind, calls), *new], tools).partition(_TURN_END)[2]
        if not text.startswith(written):
            raise ValueError("the chat template ends a turn in a way that depends on the later messages")
        return text[len(written) :]

    def _written_by_the_model(self, kind: _StandIn, role: str, last_token: int | None) -> str:
        """Returns the start of the seam that the model's last tokens already cover, so a turn is closed once."""
        seam = self._seam(kind, role)
        closer = self.first_end(seam)
        if last_token is not None:
            ending = self.tokenizer.decode([last_token])
            if ending in seam[: closer.end() if closer else None]:
                return seam[: seam.index(ending) + len(ending)]
        if closer and last_token in self._end_ids and self._closes_turns and not self._opens_a_result(closer[0]):
            return seam[: closer.end()]
        if kind is not _StandIn.CALLS:
            return ""
        if closer:
            return seam[: closer.start()]
        return os.path.commonprefix([seam, self._alone(kind)])  # noqa: RUF071 (these are not paths)

    def _opens_a_result(self, end: str) -> bool:
        """Whether a token that ends a turn also opens a tool's result, as Gemma 4's <|tool_response> does.

        Such a token is recognised by having a twin that closes the result.
        """
        letters = re.sub(r"\W", "", end)
        twins = [token for token in self.added_tokens.values() if re.sub(r"\W", "", token) == letters]
        return len(twins) > 1 and not self._closer.fullmatch(end)

    def _seam(self, kind: _StandIn, role: str) -> str:
        """Returns the text between the end of the model's turn and the content of a next message with this role."""
        messages = [_QUESTION, _stand_in(kind, [EXAMPLE_CALL]), {"role": role, "content": _NEXT_MESSAGE}]
        tools = None if kind is _StandIn.CONTENT else [EXAMPLE_TOOL]
        _, found, text = self.render(messages, tools).partition(_TURN_END)
        if not found:
            raise ValueError("the chat template leaves out the assistant's earlier turns")
        seam, found, _ = text.partition(_NEXT_MESSAGE)
        if not found:
            raise ValueError(f"the chat template leaves out a message with the role {role!r}")
        return seam

    def _alone(self, kind: _StandIn) -> str:
        """Returns the text that closes the model's turn when no message follows it."""
        messages = [_QUESTION, _stand_in(kind, [EXAMPLE_CALL])]
        return self.render(messages, [EXAMPLE_TOOL], go_on=False).partition(_TURN_END)[2]

    @functools.cached_property
    def _closes_turns(self) -> bool:
        """Whether the template closes a turn. GLM's does not: a turn ends with the header of the next message."""
        return bool(self._alone(_StandIn.CONTENT).strip())

    @functools.cached_property
    def _closer(self) -> re.Pattern[str]:
        """A regex for the added token with which the template closes an assistant's turn that has no tool calls.

        It need not be a token that the model stops with: gpt-oss's is <|end|>.
        """
        first = any_of(list(self.added_tokens.values())).search(self._seam(_StandIn.CONTENT, "user"))
        return any_of([first[0]] if first else [])

    @functools.cached_property
    def _stand_in_for_calls(self) -> _StandIn:
        with contextlib.suppress(Exception):
            if self._alone(_StandIn.CALLS):
                return _StandIn.CALLS
        return _StandIn.CONTENT_AND_CALLS

    @functools.cached_property
    def _writes_ids_for_names(self) -> bool:
        """Whether a call's id is all that names its tool, as in Kimi's template."""
        call = tool_call(_NEXT_MESSAGE, _TURN_END, "{}")
        turn = self._prepared({"role": "assistant", "content": "", "tool_calls": [call]})
        with contextlib.suppress(Exception):
            text = apply_template(self.tokenizer, [_QUESTION, turn], self._source, tools=[EXAMPLE_TOOL], go_on=False)
            return _NEXT_MESSAGE in text and _TURN_END not in text
        return False

    @functools.cached_property
    def _takes_arguments_as_text(self) -> bool:
        """Whether the template needs a call's arguments as JSON text. DeepSeek V3's adds them to a string."""
        turn = {"role": "assistant", "content": "", "tool_calls": [with_parsed_arguments(EXAMPLE_CALL)]}
        try:
            apply_template(self.tokenizer, [_QUESTION, turn], self._source, tools=[EXAMPLE_TOOL], go_on=False)
        except Exception as error:
            return isinstance(error, TypeError)
        return False


def _stand_in(kind: _StandIn, calls: list[ToolCall]) -> Message:
    """Builds a stand-in for the model's turn. It keeps the turn's calls, emptied, since results refer to them."""
    if kind is _StandIn.CONTENT:
        return {"role": "assistant", "content": _TURN_END}
    emptied = [tool_call(call["id"], call["function"]["name"], "{}") for call in calls]
    if kind is _StandIn.CONTENT_AND_CALLS:
        return {"role": "assistant", "content": _TURN_END, "tool_calls": emptied}
    emptied[-1]["function"]["arguments"] = json.dumps({"last": _TURN_END})
    return {"role": "assistant", "content": "", "tool_calls": emptied}


def any_of(texts: list[str]) -> re.Pattern[str]:
    """Returns a regex that matches any of these texts, longest first. Those of only white space are left out."""
    longest_first = sorted(filter(str.strip, texts), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def with_one_system_message(messages: list[Message]) -> list[Message]:
    """Joins the system messages that a conversation begins with. Agents send several, and many templates take one."""
    first = list(itertools.takewhile(is_system, messages))
    return [_joined(first, "system"), *messages[len(first) :]] if len(first) > 1 else messages


def _folded_into_user_messages(messages: list[Message]) -> list[Message]:
    """Folds each system message into the next user message, or else the previous one, or else makes it a user message.

    None crosses a turn of the model, so a longer history begins as the shorter one did.
    """
    result: list[Message] = []
    waiting: list[Message] = []

    def settle() -> None:
        if waiting:
            before = [result.pop()] if result and result[-1]["role"] == "user" else []
            result.append(_joined(before + waiting, "user"))
            waiting.clear()

    for message in messages:
        if is_system(message):
            waiting.append(message)
        elif message["role"] == "user" and waiting:
            result.append(_joined([*waiting, message], "user"))
            waiting.clear()
        else:
            if message["role"] == "assistant":  # tools' results stay next to their calls
                settle()
            result.append(message)
    settle()
    return result


def is_system(message: Message) -> bool:
    return message["role"] in ("system", "developer")


def _joined(messages: list[Message], role: str) -> Message:
    contents = [message["content"] for message in messages]
    if all(isinstance(content, str) for content in contents):
        return {"role": role, "content": "\n\n".join(filter(None, contents))}
    parts = []
    for content in contents:
        parts.append({"type": "text", "text": "\n\n"})
        parts += [{"type": "text", "text": content}] if isinstance(content, str) else content
    return {"role": role, "content": parts[1:]}
