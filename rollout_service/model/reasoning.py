"""Finds the marks, such as <think> and </think>, that open and close a model's reasoning."""

import re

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
