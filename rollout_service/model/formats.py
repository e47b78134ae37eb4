"""How the families of models write reasoning and tool calls."""

from dataclasses import dataclass, replace

from rollout_service.model import literals
from rollout_service.model.call_syntax import JsonSyntax, PythonSyntax, Syntax, TagSyntax
from rollout_service.model.reasoning import CONTENT_TYPE

_NAME = r"(?P<name>[^\s<>{}\[\]\"]++)"


@dataclass(frozen=True, kw_only=True)
class Format:
    """One family's patterns."""

    marker: str  # text that still has this after parsing holds a malformed call
    syntaxes: tuple[Syntax, ...]  # a turn is read in each, and is malformed if they find different calls
    reasoning: tuple[str, str] = (r"\A\s*<think>", "</think>")  # the pattern before it, and the text after
    framing: str = r"(?!)"  # what stands around the content, and is no part of it


def _flat_and_nested(syntax: TagSyntax) -> tuple[Syntax, ...]:
    return syntax, replace(syntax, nests=True)


def _invoke(prefix: str, wrapper: str) -> tuple[Syntax, ...]:
    """The syntax as templates write it, with a line break after each value, and as a model may, without."""
    loose = TagSyntax(
        opening=rf'(?:<{wrapper}>\s*+)?<{prefix}invoke name="{_NAME}">',
        before_value=rf'<{prefix}parameter name="(?P<key>[^"<]++)"(?:\s++string="(?P<string>true|false)")?[^<>]*+>',
        after_value=f"</{prefix}parameter>",
        closing=rf"</{prefix}invoke>(?:\s*+</{wrapper}>)?",
    )
    return *_flat_and_nested(replace(loose, after_value=rf"{loose.after_value}(?=\n)")), loose


def _glm() -> tuple[Syntax, ...]:
    """The syntax as templates write it, with a line break between two tags or nothing, and as a model may mix those."""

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
                read_object=literals.read_gemma_arguments,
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
        marker=r"<\|tool_call_(?:start|end)\|>", syntaxes=(replace(_LFM2, read_value=literals.read_unescaped_python),)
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
