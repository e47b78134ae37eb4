"""How the families of models write reasoning and tool calls, as fields of transformers' response templates.

The patterns are for the `regex` package, where a dot matches a line break too.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_Field = dict[str, Any]
_NAME = r"(?P<name>[^\s<>{}\[\]\"]+)"


@dataclass(frozen=True, kw_only=True)
class Format:
    marker: str  # text that still has this after parsing holds a malformed call
    calls: _Field
    reasoning: tuple[str, str] = (r"\A\s*<think>", "</think>")  # the pattern before it, and the text after
    framing: str = r"(?!)"  # what stands around the content, and is no part of it
    rewrite: Callable[[str], str] = str  # into what `calls` can read


def _call(name: str = "{name}", arguments: str = "{content}") -> _Field:
    return {"transform": {"type": "function", "function": {"name": name, "arguments": arguments}}}


def _json(opening: str, closing: str, **options: object) -> _Field:
    return {"open_pattern": opening, "close_pattern": closing, "content": "json", "content_args": options} | _call()


def _tags(opening: str, parameter: tuple[str, str], closing: str) -> _Field:
    """A call opens only if all of it is well-formed, since the library passes over what it cannot read."""
    before, after = parameter
    unnamed = re.sub(r"\(\?P<\w+>", "(?:", before)
    whole = rf"(?=(?:\s*{unnamed}(?:(?!{after}|{unnamed}).)*+{after})*+\s*{closing})"
    return {
        "open_pattern": opening + whole,
        "close_pattern": closing,
        "content": "xml-inline",
        "content_args": {"tag_pattern": f"{before}(?P<value>.*?){after}"},
    } | _call()


def _invoke(prefix: str, wrapper: str) -> _Field:
    return _tags(
        rf'(?:<{wrapper}>\s*)?<{prefix}invoke name="{_NAME}">',
        (rf'<{prefix}parameter name="(?P<key>[^"]+)"[^<>]*>', f"</{prefix}parameter>"),
        rf"</{prefix}invoke>(?:\s*</{wrapper}>)?",
    )


def _python(opening: str, closing: str) -> _Field:
    field = {"open": opening, "close": closing, "content": "python-call-list", "transform_each": True}
    return field | _call(arguments="{arguments}")


def _lines_as_a_list(text: str) -> str:
    def listed(match: re.Match[str]) -> str:
        return "[" + match[0].strip().replace(")\n", "),") + "]"

    return re.sub(r"(?s)(?<=<function_calls>)(?:(?!<function_calls>).)*?(?=</function_calls>)", listed, text)


_ASSISTANT = r"(?:<\|start\|>assistant)?"  # the first message's header is in the prompt
_DEEPSEEK_CALL = r"(?:<｜tool▁calls▁begin｜>)?<｜tool▁call▁begin｜>(?:function<｜tool▁sep｜>)?"  # noqa: RUF001
_DEEPSEEK_END = r"(?:```)?<｜tool▁call▁end｜>(?:<｜tool▁calls▁end｜>)?"  # noqa: RUF001
_DSML = "(?:｜DSML｜ ?)?"  # noqa: RUF001

FORMATS = {
    "hermes": Format(
        marker="<tool_call>",
        calls=_json("<tool_call>", "</tool_call>") | _call("{content.name}", "{content.arguments}"),
    ),
    "qwen3_coder": Format(
        marker="<tool_call>|<function=",
        calls=_tags(
            rf"<tool_call>\s*<function={_NAME}>",
            (r"<parameter=(?P<key>[^>\n]+)>\n?", r"\n?</parameter>"),
            r"</function>\s*</tool_call>",
        ),
    ),
    "glm": Format(
        marker="<tool_call>",
        calls=_tags(
            f"<tool_call>{_NAME}", (r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>", "</arg_value>"), "</tool_call>"
        ),
    ),
    "invoke": Format(  # DeepSeek from V3.2 on, and MiniMax
        marker=f"<{_DSML}invoke |<minimax:tool_call>",
        calls=_invoke(_DSML, rf"(?:minimax:tool_call|{_DSML}(?:function_|tool_)?calls)"),
    ),
    "deepseek_v3": Format(
        marker="tool▁calls?▁begin",
        calls=_json(rf"{_DEEPSEEK_CALL}{_NAME}(?:<｜tool▁sep｜>|\n```json)", _DEEPSEEK_END),  # noqa: RUF001
    ),
    "gpt_oss": Format(
        marker=r" to=functions\b|<\|channel\|>\w+ to=",
        calls=_json(
            rf"{_ASSISTANT}(?:<\|channel\|>\w+)? to=functions\.{_NAME}.{{0,60}}?<\|message\|>", r"<\|(?:call|end)\|>"
        ),
        reasoning=(rf"{_ASSISTANT}<\|channel\|>analysis<\|message\|>", "<|end|>"),
        framing=rf"{_ASSISTANT}<\|channel\|>(?:final|commentary)<\|message\|>|<\|end\|>",
    ),
    "gemma4": Format(
        marker=r"<\|tool_call>",
        calls=_json(
            rf"<\|tool_call>call:{_NAME}", r"<tool_call\|>", unquoted_keys=True, string_delims=[['<|"|>', '<|"|>']]
        ),
        reasoning=(r"<\|channel>thought\n", "<channel|>"),
    ),
    "mistral": Format(
        marker=r"\[TOOL_CALLS\]",
        calls=_json(rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]", r"(?=\[TOOL_CALLS\])"),
        reasoning=(r"\A\s*\[THINK\]", "[/THINK]"),
    ),
    "llama3": Format(
        marker=r'<\|python_tag\|>|\A\s*\{\s*"name"',
        calls=_json(r'\A\s*(?:<\|python_tag\|>)?(?=\{\s*"(?:name|type)")', r"<\|eo[tm]_id\|>")
        | _call("{content.name}", "{content.parameters}"),
    ),
    "lfm2": Format(marker=r"<\|tool_call_start\|>", calls=_python("<|tool_call_start|>", "<|tool_call_end|>")),
    "olmo3": Format(
        marker="<function_calls>", calls=_python("<function_calls>", "</function_calls>"), rewrite=_lines_as_a_list
    ),
    "muse": Format(
        marker="<atem:",
        calls=_invoke("atem:", "atem:function_calls"),
        reasoning=(rf"{_ASSISTANT} to=self<\|message\|>", "<|eom|>"),
        framing=rf"{_ASSISTANT} to=[^<\s]+<\|message\|>|<\|eom\|>",
    ),
    "inkling": Format(
        marker=r"<\|content_invoke_tool_json\|>",
        calls=_json(r"(?:\A|<\|message_model\|>)[^<]*<\|content_invoke_tool_json\|>", r"<\|end_message\|>")
        | _call("{content.name}", "{content.args}"),
        reasoning=(r"<\|content_thinking\|>", "<|end_message|>"),
        framing=r"<\|(?:message_model|content_text|end_message)\|>",
    ),
}


def response_template(form: Format) -> dict[str, Any]:
    """Of the prompt, it reads only a last tag that has opened the reasoning."""
    opening, closing = form.reasoning
    verbatim = {"repeats": True, "join": "", "content_args": {"strip": False}}
    return {
        "start_anchor_pattern": r"\A.*?(?=(?:<think>|\[THINK\]|<\|channel>thought)\s*\Z|\Z)",
        "fields": {
            "reasoning_content": {"open_pattern": opening, "close": closing, **verbatim},
            "tool_calls": {"repeats": True, **form.calls},
            "content": verbatim,
        },
    }
