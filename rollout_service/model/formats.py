"""How each family of models writes reasoning and tool calls. A call is JSON, Python, or has tags around each value.

A call is read from left to right, so a tag inside a value does not end it. A syntax's `read` raises `ValueError`,
`LookupError`, `TypeError` or `RecursionError` for a broken call. No pattern may scan the same text more than a few
times, since the policy writes that text.
"""

import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from rollout_service.model.arguments import (
    BareText,
    Reader,
    literal_in,
    read_gemma_arguments,
    read_items,
    read_json,
    read_python,
    read_unescaped_python,
    take,
    unique,
)
from rollout_service.model.reasoning import CONTENT_TYPE

_FUNCTION = re.compile(r"([^\s()\[\]<>,='\"]++)\s*\(")
_KEYWORD = re.compile(r"([^\s()\[\],='\"][^\n(),='\"]*+)=")
_NAME = r"(?P<name>[^\s<>{}\[\]\"]++)"


class WrittenCall(NamedTuple):
    """A tool call as it was parsed, before the tool's schema has given the arguments their types."""

    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class JsonSyntax:
    """A call written as one JSON object: the arguments alone, or `name` with the arguments under `arguments_key`."""

    opening: str
    closing: str  # the end of the turn closes a call too
    arguments_key: str | None = None
    read_object: Reader[Any] = read_json

    def read(self, opening: re.Match[str]) -> tuple[list[WrittenCall], int]:
        found, at = self.read_object(opening.string, opening.end())
        if self.arguments_key and set(found) - {"name", self.arguments_key, "id", "type"}:
            raise ValueError("an argument stands outside the arguments")
        name, arguments = (found["name"], found[self.arguments_key]) if self.arguments_key else (opening["name"], found)
        return [WrittenCall(name, arguments)], take(rf"{self.closing}|\Z", opening.string, at).end()


@dataclass(frozen=True, kw_only=True)
class PythonSyntax:
    """Calls written as in Python, with keyword arguments, and separated by commas or line breaks."""

    opening: str
    closing: str
    read_value: Reader[Any] = read_python

    def read(self, opening: re.Match[str]) -> tuple[list[WrittenCall], int]:
        text = opening.string
        calls = []
        at = opening.end()
        while True:
            function = take(_FUNCTION, text, at)
            pairs, at = read_items(self._read_argument, ")", text, function.end())
            calls.append(WrittenCall(function[1], unique(pairs)))
            after = take(rf"(?P<end>{self.closing})|,?", text, at)
            at = after.end()
            if after["end"] is not None:
                return calls, at

    def _read_argument(self, text: str, at: int) -> tuple[tuple[str, Any], int]:
        keyword = take(_KEYWORD, text, at)
        value, at = self.read_value(text, keyword.end())
        return (keyword[1].strip(), value), at


@dataclass(frozen=True, kw_only=True)
class TagSyntax:
    """A call whose values stand unescaped between two tags.

    A value ends at the first `after_value` that the next argument or the call's end follows. With `nests`, one that
    closes a `before_value` inside the value does not count, so a value may hold a whole call.
    """

    opening: str
    before_value: str  # with the group `key`, and for DeepSeek `string`, which says whether the value is one
    after_value: str
    closing: str
    nests: bool = False

    def read(self, opening: re.Match[str]) -> tuple[list[WrittenCall], int]:
        text = opening.string
        pairs = []
        tag = take(self._argument_or_end, text, opening.end())
        while tag["key"] is not None:
            end, following = self._end_of_value(text, tag.end())
            if self._leaves_a_call_open(value := text[tag.end() : end]):
                raise ValueError("a value holds the start of a call")
            pairs.append((tag["key"], _value_of(value, tag.groupdict().get("string"))))
            tag = following
        return [WrittenCall(opening["name"], unique(pairs))], tag.end()

    def is_doubtful(self, call: WrittenCall, takes: Callable[[str], bool]) -> bool:
        """Whether a value may have swallowed an argument, or lost its end to one that the tool never `takes`."""
        texts = [value for value in call.arguments.values() if isinstance(value, str)]
        keys = {tag["key"] for text in texts for tag in re.finditer(self.before_value, text)}
        return bool(keys) and (any(map(takes, keys - call.arguments.keys())) or not all(map(takes, call.arguments)))

    def _end_of_value(self, text: str, start: int) -> tuple[int, re.Match[str]]:
        """Returns the position at which a value ends, and the tag that follows it."""
        depth = 0
        for tag in self._value_tags.finditer(text, start):
            if tag["after"] is None:
                depth += 1
            elif depth and self.nests:
                depth -= 1
            else:
                with contextlib.suppress(ValueError):
                    following = take(self._argument_or_end, text, tag.end())
                    if following["key"] is not None or self._is_the_last_end(text, following.end()):
                        return tag.start(), following
        raise ValueError("a value is not closed")

    def _is_the_last_end(self, text: str, at: int) -> bool:
        """Whether no value is closed between here and the next call. If one is, this end was part of that value."""
        tag = self._value_end_or_call.search(text, at)
        return not tag or tag["after"] is None

    def _leaves_a_call_open(self, value: str) -> bool:
        """Whether a call begins inside the value and does not end there, as when the model has started over."""
        depth = 0
        for tag in self._call_tags.finditer(value):
            depth = depth + 1 if tag["end"] is None else max(depth - 1, 0)
        return depth > 0

    @cached_property
    def _argument_or_end(self) -> re.Pattern[str]:
        return re.compile(f"{self.before_value}|{self.closing}")

    @cached_property
    def _value_tags(self) -> re.Pattern[str]:
        return re.compile(f"(?P<after>{self.after_value})|(?={self.before_value})")

    @cached_property
    def _value_end_or_call(self) -> re.Pattern[str]:
        return re.compile(rf"(?P<after>{self.after_value})|{self.opening}\s*+(?:{self._argument_or_end.pattern})")

    @cached_property
    def _call_tags(self) -> re.Pattern[str]:
        return re.compile(rf"(?P<end>{self.closing})|{self.opening}(?=\s*+{self.before_value})")


# `opening` is the regex that begins a call, and its group `name`, if it has one, is the tool's name. `read` takes a
# match of it, and returns the calls that begin there and the position after them.
Syntax = JsonSyntax | PythonSyntax | TagSyntax


def _value_of(text: str, is_a_string: str | None) -> object:
    if is_a_string == "true":
        return text
    if is_a_string == "false":
        with contextlib.suppress(ValueError):
            return literal_in(text)
    return BareText(text)


@dataclass(frozen=True, kw_only=True)
class Format:
    """How one model family marks its reasoning and writes its tool calls."""

    marker: str  # text that still has this after parsing holds a malformed call
    syntaxes: tuple[Syntax, ...]  # a turn is read in each, and is malformed if they find different calls
    reasoning: tuple[str, str] = (r"\A\s*<think>", "</think>")  # the pattern before it, and the text after
    framing: str = r"(?!)"  # what stands around the content, and is no part of it


def _flat_and_nested(syntax: TagSyntax) -> tuple[Syntax, ...]:
    return syntax, replace(syntax, nests=True)


def _invoke(prefix: str, wrapper: str) -> tuple[Syntax, ...]:
    """Returns the syntaxes of `<invoke>` calls: as templates write them, with a line break after each value, and
    without.
    """
    loose = TagSyntax(
        opening=rf'(?:<{wrapper}>\s*+)?<{prefix}invoke name="{_NAME}">',
        before_value=rf'<{prefix}parameter name="(?P<key>[^"<]++)"(?:\s++string="(?P<string>true|false)")?[^<>]*+>',
        after_value=f"</{prefix}parameter>",
        closing=rf"</{prefix}invoke>(?:\s*+</{wrapper}>)?",
    )
    return *_flat_and_nested(replace(loose, after_value=rf"{loose.after_value}(?=\n)")), loose


def _glm() -> tuple[Syntax, ...]:
    """Returns GLM's syntaxes: with a line break between tags, with nothing between them, and with any mix."""

    def spaced(gap: str) -> TagSyntax:
        return TagSyntax(
            opening=f"<tool_call>{_NAME}(?={gap}<)",
            before_value=f"<arg_key>(?P<key>[^<]++)</arg_key>{gap}<arg_value>",
            after_value=f"</arg_value>(?={gap}<)",
            closing="</tool_call>",
        )

    return *_flat_and_nested(spaced(r"\n")), *_flat_and_nested(spaced("")), spaced(r"\s*+")


_ASSISTANT = r"(?:<\|start\|>assistant)?"  # the first message's header is in the prompt
_DEEPSEEK_CALL = r"(?:<｜tool▁calls▁begin｜>\s*+)?<｜tool▁call▁begin｜>(?:function<｜tool▁sep｜>(?!\s*+\{))?"  # noqa: RUF001
_DEEPSEEK_END = r"(?:```\s*+)?<｜tool▁call▁end｜>(?:\s*+<｜tool▁calls▁end｜>)?"  # noqa: RUF001
_DSML = "｜DSML｜ ?"  # noqa: RUF001
_QWEN = TagSyntax(  # as the templates write it, with each tag on a line of its own
    opening=rf"<tool_call>\s*+<function={_NAME}>",
    before_value=r"<parameter=(?P<key>[^<\n]+)>\n",
    after_value=r"(?:\n|(?<=\n))</parameter>(?=\n)",
    closing=r"</function>\s*+</tool_call>",
)
_LFM2 = PythonSyntax(opening=r"<\|tool_call_start\|>\s*+\[", closing=r"\]\s*+(?:<\|tool_call_end\|>|\Z)")

FORMATS = {
    "hermes": Format(
        marker="<tool_call>",
        syntaxes=(JsonSyntax(opening="<tool_call>", closing="</tool_call>", arguments_key="arguments"),),
    ),
    "qwen3_coder": Format(
        marker="<tool_call>|<function=",
        syntaxes=(
            *_flat_and_nested(_QWEN),
            replace(_QWEN, before_value=r"<parameter=(?P<key>[^<>\n]++)>\n?", after_value=r"\n?</parameter>"),
        ),
    ),
    "glm": Format(marker="<tool_call>", syntaxes=_glm()),
    "invoke": Format(  # DeepSeek from V3.2 on, and MiniMax. The tags of one are text in a call of the other
        marker=f"<(?:{_DSML})?invoke |<minimax:tool_call>",
        syntaxes=(
            *_invoke(_DSML, f"{_DSML}(?:function_|tool_)?calls"),
            *_invoke("", "(?:minimax:tool_call|(?:function_|tool_)?calls)"),
        ),
    ),
    "deepseek_v3": Format(
        marker="tool▁calls?▁begin",
        syntaxes=(
            JsonSyntax(opening=rf"{_DEEPSEEK_CALL}{_NAME}(?:<｜tool▁sep｜>|\n```json)", closing=_DEEPSEEK_END),  # noqa: RUF001
        ),
    ),
    "kimi_k2": Format(
        marker=r"<\|tool_call(?:s_section)?_begin\|>",
        syntaxes=(
            JsonSyntax(
                opening=r"(?:<\|tool_calls_section_begin\|>\s*+)?<\|tool_call_begin\|>\s*+(?:functions\.)?"
                r"(?P<name>[^\s<>]+):(?P<number>[0-9]{1,9})\s*+<\|tool_call_argument_begin\|>",
                closing=r"<\|tool_call_end\|>(?:\s*+<\|tool_calls_section_end\|>)?",
            ),
        ),
    ),
    "gpt_oss": Format(
        marker=r" to=functions\b|<\|channel\|>\w++ to=",
        syntaxes=(
            JsonSyntax(
                opening=rf"{_ASSISTANT}(?:<\|channel\|>\w++{CONTENT_TYPE})? to=functions\.{_NAME}"
                r"(?s:.{0,60}?)<\|message\|>",
                closing=r"<\|(?:call|end)\|>",
            ),
        ),
        reasoning=(rf"{_ASSISTANT}<\|channel\|>analysis{CONTENT_TYPE}<\|message\|>", "<|end|>"),
        framing=rf"{_ASSISTANT}<\|channel\|>(?:final|commentary){CONTENT_TYPE}<\|message\|>|<\|end\|>",
    ),
    "gemma4": Format(
        marker=r'<\|tool_call>|<\|"\|>',
        syntaxes=(
            JsonSyntax(
                opening=rf"<\|tool_call>call:{_NAME}",
                closing=r"<tool_call\|>",
                read_object=read_gemma_arguments,
            ),
        ),
        reasoning=(r"<\|channel>thought\n", "<channel|>"),
    ),
    "mistral": Format(
        marker=r"\[TOOL_CALLS\]",
        syntaxes=(
            JsonSyntax(opening=rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w++)?\[ARGS\]", closing=r"(?=\[TOOL_CALLS\])"),
        ),
        reasoning=(r"\A\s*\[THINK\]", "[/THINK]"),
    ),
    "llama3": Format(
        marker=r'<\|python_tag\|>|\A\s*\{\s*"name"',
        syntaxes=(
            JsonSyntax(
                opening=r'\A\s*(?:<\|python_tag\|>)?(?=\{\s*"(?:name|type)")',
                closing=r"<\|eo[tm]_id\|>",
                arguments_key="parameters",
            ),
        ),
    ),
    "lfm2": Format(marker=r"<\|tool_call_start\|>", syntaxes=(_LFM2,)),
    "lfm2_unescaped": Format(  # for the templates that write a string between quotes as it is
        marker=r"<\|tool_call_(?:start|end)\|>", syntaxes=(replace(_LFM2, read_value=read_unescaped_python),)
    ),
    "olmo3": Format(
        marker="<function_calls>", syntaxes=(PythonSyntax(opening="<function_calls>", closing="</function_calls>"),)
    ),
    "muse": Format(
        marker="<atem:",
        syntaxes=_invoke("atem:", "atem:function_calls"),
        reasoning=(rf"{_ASSISTANT} to=self<\|message\|>", "<|eom|>"),
        framing=rf"{_ASSISTANT} to=[^<\s]++<\|message\|>|<\|eom\|>",
    ),
    "inkling": Format(
        marker=r"<\|content_invoke_tool_json\|>",
        syntaxes=(
            JsonSyntax(
                opening=r"(?:\A|<\|message_model\|>)[^<]*+<\|content_invoke_tool_json\|>",
                closing=r"<\|end_message\|>",
                arguments_key="args",
            ),
        ),
        reasoning=(r"<\|content_thinking\|>", "<|end_message|>"),
        framing=r"<\|(?:message_model|content_text|end_message)\|>",
    ),
}
