"""A judge's template, filled so that nothing put into it can pass for a part of the template."""

import itertools
import json
import re
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any

from rollout_service.errors import ConfigError
from rollout_service.usercode.job import JobError

_FIELDS = ("prompt", "completion", "answer")
_METADATA = "metadata."
_PLACEHOLDER = re.compile(
    r"\\[A-Za-z]+\{"  # text, after a LaTeX command, as in \boxed{answer}
    r"|\{\{"
    r"|\{(metadata\.[^{}\n]+|[A-Za-z_][\w.]*)\}"  # a field, which is the only group
)
_MARK = re.compile(r"<[^<>\n]+>|\[/?[A-Z][^\[\]\n]*\]|([^\w\s.])\1{2,}")  # a tag, a label in brackets, or a rule
_ELEMENT = re.compile(r"<(\w+)[^<>]*>(?=[\s.]*[^\s.<].*?</\1>)", re.DOTALL)  # a tag that encloses something
# With these, a completion could end the turn in the judge's own chat template.
_CHAT_TOKEN = r"<[|\uff5c][^<>\s]+[|\uff5c]>|</s>|<(?:start|end)_of_turn>|\[/?INST\]"
_PUNCTUATION = ".,;:?!"
_SIGN = rf"[^\w\s{_PUNCTUATION}]"
_CLOSING_SIGN = re.compile(
    rf"[ \t]*{_SIGN}(?=[\s{_PUNCTUATION}]|$)"  # on the placeholder's line
    rf"|\s*{_SIGN}(?=\n|$)"  # on a line of its own, unlike a list's bullet
    r"""|(["'`])(?!\1)"""
)
_BREAK = "\N{MIDDLE DOT}"  # it can be seen, so that the judge too reads a broken delimiter as another text


class JudgeTemplate:
    """Making one raises `ConfigError` for a template that cannot be used."""

    def __init__(self, template: str) -> None:
        placeholders = [match for match in _PLACEHOLDER.finditer(template) if match[1]]
        self.fields = [match[1] for match in placeholders]
        for field in self.fields:
            if field not in _FIELDS and not field.startswith(_METADATA):
                known = "{prompt}, {completion}, {answer} and {metadata.NAME}"
                raise ConfigError(f"args.template: there is no placeholder {{{field}}}, only {known}.")
        if "completion" not in self.fields:
            raise ConfigError("args.template: write {completion} where the completion goes.")
        starts = [0, *(match.end() for match in placeholders)]
        ends = [*(match.start() for match in placeholders), len(template)]
        self._literals = [template[start:end] for start, end in zip(starts, ends, strict=True)]
        patterns = [
            _pattern(each) for each in set(_delimiters(self._literals)) if len(each) > 1 and not _is_prose(each)
        ]
        self._delimiter_start = re.compile(f"(?={'|'.join([*patterns, _CHAT_TOKEN])}).")

    def fill(self, values: Mapping[str, Any]) -> str:
        """In one pass, so that a placeholder in a value stays as it is. Raises `JobError` if a field has no value."""
        pairs = zip(self._shown(values), self._literals[1:], strict=True)
        return self._literals[0] + "".join(text + literal for text, literal in pairs)

    def quotable(self, values: Mapping[str, Any]) -> list[str]:
        """What `fill` puts in, as it is and as the judge sees it."""
        return [*(_text_of(field, values) for field in self.fields), *self._shown(values)]

    def _shown(self, values: Mapping[str, Any]) -> Iterator[str]:
        """Each delimiter gets a dot after its first character. One that has only one character is spelled out."""
        for field, (before, after) in zip(self.fields, itertools.pairwise(self._literals), strict=True):
            text = _text_of(field, values)
            if sign := _enclosing_sign(before, after):  # a sign is too common to be taken from other fields
                text = text.replace(sign, f"\\u{ord(sign):04x}")
            yield self._delimiter_start.sub(rf"\g<0>{_BREAK}", text)


def _enclosing_sign(before: str, after: str) -> str | None:
    """The sign after a placeholder, if it closes one before it. The `=` of `{completion} = {answer}` does not."""
    closing = _CLOSING_SIGN.match(after)
    opening = before.rstrip()[-1:]
    if (
        closing
        and opening
        and (opening == closing[0].strip() or unicodedata.category(opening) in ("Ps", "Pi") or opening == "<")
    ):
        return closing[0].strip()
    return None


def _delimiters(literals: list[str]) -> Iterator[str]:
    """Whatever stands next to a placeholder, and any mark elsewhere, but for a tag that is only spoken of."""
    enclosing = {match[1].lower() for match in _ELEMENT.finditer("x".join(literals))}
    for literal in literals:
        for match in _MARK.finditer(literal):
            tag = re.match(r"</?(\w+)", match[0])
            is_at_an_end = not literal[: match.start()].strip() or not literal[match.end() :].strip()
            if not tag or tag[1].lower() in enclosing or is_at_an_end:
                yield match[0]
    for before in literals[:-1]:
        yield before.strip().rpartition("\n")[2].strip()
    for after in literals[1:]:
        yield after.strip().partition("\n")[0].strip()
        if words := after.partition("\n")[0].split():  # a sentence may go on after the delimiter
            closing = words[0].rstrip(_PUNCTUATION)
            if closing.isupper() or not closing.isalpha():
                yield closing


def _is_prose(delimiter: str) -> bool:
    """As the `in` of `Is {completion} in {answer}?`."""
    return delimiter.isalpha() and delimiter.islower()


def _pattern(delimiter: str) -> str:
    """A reader takes `</ Answer >` for `</answer>`. Plain words must match exactly, or prose would be broken up."""
    parts = re.findall(r"\w+|\S", delimiter)
    pattern = r"[ \t]*".join(map(re.escape, parts))
    if not all(part.isalnum() for part in parts):
        return f"(?i:{pattern})"
    return pattern if delimiter == delimiter.upper() else rf"\b{pattern}\b"


def _text_of(field: str, values: Mapping[str, Any]) -> str:
    value = values["metadata"].get(field.removeprefix(_METADATA)) if field.startswith(_METADATA) else values[field]
    if value is None:
        raise JobError(f"has {{{field}}} in its template, which the row lacks")
    if isinstance(value, str):
        return value
    if field != "prompt":
        return json.dumps(value, ensure_ascii=False)
    if len(value) == 1:
        return str(value[0]["content"])
    return "\n\n".join(f"{message['role']}: {message['content']}" for message in value)
