"""Finds the marks, such as <think> and </think>, that open and close a model's reasoning, in text and in tokens."""

import re
from pathlib import Path
from typing import NamedTuple

import msgspec

# Where reasoning is a channel, it ends where the channel of the answer begins.
CLOSING_OF = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<reasoning>": "</reasoning>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|channel|>analysis": "<|channel|>final<|message|>",
    "<|channel>thought": "<channel|>",
    "<|content_thinking|>": "<|content_text|>",
    "to=self<|message|>": "to=user<|message|>",
}
MARKS = (*CLOSING_OF, *CLOSING_OF.values())
# What may follow a channel's name in a header of gpt-oss, such as " json" or " <|constrain|>json".
CONTENT_TYPE = r"(?: {0,2}<\|constrain\|>| {0,2}[\w/+.-]{1,40}+(?!=)){0,4} {0,2}"
MARK = re.compile("|".join([*map(re.escape, MARKS), rf"<\|channel\|>final{CONTENT_TYPE}<\|message\|>"]))
_TURN_HEADER = re.compile(r"(?i:assistant|model|/INST)\W*\Z")
CLOSING_TAG = re.compile(r"</\w{2,}>|\[/\w{2,}\]")  # two letters, since </s> is an end of text


class Tags(NamedTuple):
    """The ids of a tokenizer's tags. Text without them need not be decoded again, so most runs load no tokenizer."""

    special: tuple[int, ...] = ()  # special tokens that come in pairs or mark reasoning, which an engine's text lacks
    opening: tuple[int, ...] = ()  # tokens with which a prompt may open reasoning


class _AddedToken(msgspec.Struct):
    id: int
    content: str
    special: bool = False


class _TokenizerFile(msgspec.Struct):
    added_tokens: list[_AddedToken] = []


def has_marks(text: str) -> bool:
    return MARK.search(text) is not None


def after_reasoning(completion: str) -> str:
    """Returns the completion's text after its reasoning, which is empty if the reasoning was never closed."""
    mark, end = _last_mark(completion)
    return "" if mark in CLOSING_OF else completion[end:]


def left_open(prompt: str, *, plain: str, assistant_prefix: str) -> str:
    """Returns the mark with which a prompt has opened the model's reasoning, or "" if it has not.

    `plain` is the prompt without its special tokens.
    """
    mark, end = _last_mark(prompt)
    if mark not in CLOSING_OF:
        return ""
    begun = prompt[end:].removeprefix("<|message|>")
    if not plain.endswith(begun):  # a turn has ended since
        return ""
    if mark in assistant_prefix or begun.strip() in ("", assistant_prefix.strip()):
        return mark
    # Anywhere else, the prompt only speaks of the mark.
    return mark if _TURN_HEADER.search(prompt[: end - len(mark)][-40:]) else ""


def _last_mark(text: str) -> tuple[str, int]:
    """Returns the text's last reasoning mark and the position after it, or ("", 0) if it has none."""
    marks = list(MARK.finditer(text))
    return (marks[-1][0], marks[-1].end()) if marks else ("", 0)


def tags_of(folder: Path) -> Tags:
    """Reads the ids of a model's tags from its tokenizer.json, without loading the tokenizer."""
    file = folder / "tokenizer.json"
    try:
        added = msgspec.json.decode(file.read_bytes(), type=_TokenizerFile).added_tokens
    except (OSError, ValueError):  # a model may have none, and a broken one is reported when it is loaded
        return Tags()
    closing = [token.content for token in added if CLOSING_TAG.fullmatch(token.content)]
    paired = {*closing, *(tag.replace("/", "") for tag in closing)}
    special = [token.id for token in added if token.special and (token.content in paired or _is_in_a_mark(token))]
    opening = [token.id for token in added if token.content in CLOSING_OF]
    if not any(token.content == "<think>" for token in added) and _template_has("<think>", folder):
        import tokenizers  # the template spells the tag with ordinary tokens

        opening += tokenizers.Tokenizer.from_file(str(file)).encode("<think>", add_special_tokens=False).ids
    return Tags(special=tuple(special), opening=tuple(dict.fromkeys(special + opening)))


def _is_in_a_mark(token: _AddedToken) -> bool:
    return not token.content.isalpha() and any(token.content in mark for mark in MARKS)


def _template_has(text: str, folder: Path) -> bool:
    files = (folder / name for name in ("chat_template.jinja", "chat_template.json", "tokenizer_config.json"))
    return any(text.encode() in file.read_bytes() for file in files if file.is_file())
