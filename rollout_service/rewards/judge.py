"""The built-in reward `judge`, which fills a template, asks an OpenAI-compatible server, and reads the score."""

import contextlib
import functools
import itertools
import json
import os
import re
import unicodedata
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from pydantic import Field

from rollout_service.config.functions import FunctionConfig
from rollout_service.errors import ConfigError, shorten
from rollout_service.model.arguments import unique
from rollout_service.model.reasoning import CLOSING_OF, MARK
from rollout_service.rewards.forms.form import Form, Scores, native_form
from rollout_service.rewards.remote import QUOTED_CHARACTERS, Tries, TrySeconds, Url, post
from rollout_service.usercode.job import JobError
from rollout_service.usercode.loading import Function

CONCURRENCY = 16  # the default limit on calls at once, over the whole run
REASON_CHARACTERS = 2000  # of the judge's reason that are kept
_ROUTE = "/chat/completions"
# The example is not valid JSON, so that a model that repeats it has given no verdict.
_INSTRUCTION = (
    'Reply with one JSON object and nothing else: {{"reason": "one sentence", "score": a number from 0 to {:g}}}'
)
_OUR_KEYS = ("model", "messages", "stream", "n")  # of a request
_UNFINISHED = ("length", "content_filter", "abort")

_SCORE = r"""(?i:\bscore)["'*]*\s*[:=][\s*]*"""
_LANDMARK = re.compile(rf'(?P<object>\{{\s*")|{_SCORE}(?P<loose>-?\d+(?:\.\d+)?)|{MARK.pattern}')
# The group is an escape of JSON, and not the start of a LaTeX command.
_BACKSLASH = re.compile(r'(\\["\\/]|\\(?!t(?:imes|ext|heta)|neq|right|[bf][a-z])[bfnrt]|\\u[0-9a-fA-F]{4})|\\')
_WORD = re.compile(r"-?\d+(?:\.\d+)?|[^\W\d]+")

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
_BREAK = "\N{MIDDLE DOT}"  # breaks up a delimiter in a value, visibly, so that the judge is not fooled by it


async def judge(
    completion: str,
    prompt: Any,
    metadata: dict[str, Any],
    url: Url,
    model: Annotated[str, Field(min_length=1)],
    template: str,
    answer: Any = None,
    max_score: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 1,
    request: dict[str, Any] | None = None,
    concurrency: Annotated[int, Field(ge=1, le=4096)] = CONCURRENCY,  # the scorer keeps to it, above all processes
    tries: Tries = 3,
    seconds: TrySeconds = 60,
    token_variable: str | None = None,
) -> Scores:
    """Asks a model to score the completion. Returns its score as a share of `max_score`, and its reason."""
    values = {"completion": completion, "prompt": prompt, "answer": answer, "metadata": metadata}
    question = f"{_template(template).fill(values).rstrip()}\n\n{_INSTRUCTION.format(max_score)}"
    body = {"model": model, "messages": [{"role": "user", "content": question}], **(request or {})}
    answered = await post(_chat_route(url), body, tries=tries, seconds=seconds, token_variable=token_variable)
    score, reason = verdict_in(_reply_in(answered), _template(template).quotable(values), max_score)
    return {"reward": score / max_score, "reason": shorten(reason, REASON_CHARACTERS)}


def form_of(function: Function, entry: FunctionConfig) -> Form | None:
    """Returns the form of the built-in `judge`, or None for another function. Raises `ConfigError` for bad `args`."""
    if function is not judge:
        return None
    form = native_form(function, entry)
    form.traits.needs_answer = "answer" in _template(entry.args["template"]).fields
    form.traits.concurrency = entry.args.get("concurrency", CONCURRENCY)
    for key in _OUR_KEYS:
        if key in (entry.args.get("request") or {}):
            raise ConfigError(f"args.request: {key} is for the judge itself to set.")
    variable = entry.args.get("token_variable")
    if variable and not os.environ.get(variable):
        raise ConfigError(f"args.token_variable: the environment variable {variable} is not set.")
    return form


def _chat_route(url: str) -> str:
    parts = urllib.parse.urlsplit(url)
    return parts._replace(path=parts.path.rstrip("/").removesuffix(_ROUTE) + _ROUTE).geturl()


def _reply_in(answered: object) -> str:
    """Returns the text of a chat completion's first choice. Raises `JobError` unless the model finished it."""
    match answered:
        case {"choices": [{"message": dict(), "finish_reason": reason}, *_]} if reason in _UNFINISHED:
            advice = ". Raise args.request.max_tokens" if reason == "length" else ""
            raise JobError(f"got a reply that was cut off, with the finish_reason {reason!r}{advice}")
        case {"choices": [{"message": dict(message)}, *_]} if isinstance(message.get("content"), str | None):
            return message.get("content") or ""
    quoted = shorten(json.dumps(answered), QUOTED_CHARACTERS)
    raise JobError(f"got {quoted} from its server, where a chat completion is expected")


def verdict_in(reply: str, shown: list[str], max_score: float) -> tuple[float, str]:
    """Returns the score and the reason in a judge's reply, or raises `JobError`.

    The judge's reasoning is ignored, and so is any verdict that it quotes from the texts that it was `shown`.
    """
    candidates, loose_scores = _verdicts_after_thinking(reply)
    quotable = [_words(text) for text in shown if re.search(_SCORE, text)]
    own = [verdict for text, verdict in candidates if not any(_words(text) in each for each in quotable)]
    quoted = repr(shorten(reply.strip(), QUOTED_CHARACTERS))
    if not own:
        fault = "only a verdict that the sample itself has" if candidates else "no verdict"
        raise JobError(f"got {fault} from its model: {quoted}")
    score = own[-1]["score"]
    if any(other != score for other in [*loose_scores, *(verdict["score"] for verdict in own[:-1])]):
        raise JobError(f"got verdicts that differ from its model: {quoted}")
    if isinstance(score, bool) or not isinstance(score, int | float) or not 0 <= score <= max_score:
        raise JobError(f"got the score {shorten(repr(score), 40)}, where a number from 0 to {max_score:g} is expected")
    return score, str(own[-1].get("reason") or "")


def _verdicts_after_thinking(reply: str) -> tuple[list[tuple[str, dict[str, Any]]], list[float]]:
    """Finds the JSON verdicts after the reasoning, each with its text, and any scores outside a valid object.

    The reasoning's closing mark needs no opening one, which the judge's chat template may have written.
    """
    # Models write line breaks in strings. A repeated key is refused, since an unescaped quotation could add a score.
    decoder = json.JSONDecoder(strict=False, object_pairs_hook=unique)
    reply = _BACKSLASH.sub(lambda match: match[1] or "\\\\", reply)  # LaTeX's backslashes are text
    verdicts: list[tuple[str, dict[str, Any]]] = []
    loose_scores: list[float] = []
    thinking = False
    position = 0
    while match := _LANDMARK.search(reply, position):
        position = match.end()
        if match["loose"]:
            loose_scores.append(float(match["loose"]))
        elif match["object"]:
            with contextlib.suppress(ValueError, RecursionError):
                value, position = decoder.raw_decode(reply, match.start())
                if "score" in value and not thinking:
                    verdicts.append((reply[match.start() : position], value))
        else:
            thinking = match[0] in CLOSING_OF
            verdicts.clear()
            loose_scores.clear()
    return verdicts, loose_scores


def _words(text: str) -> str:
    """Reduces text to lower-case words and numbers, so that a quotation matches whatever its spacing and marks."""
    return f" {' '.join(_WORD.findall(text.casefold()))} "


class JudgeTemplate:
    """A judge's prompt template, which is filled so that no inserted text can pass for a part of the template.

    The constructor raises `ConfigError` for a template that cannot be used.
    """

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
        """Fills the placeholders in one pass, so one inside a value stays. Raises `JobError` if a value is missing."""
        pairs = zip(self._shown(values), self._literals[1:], strict=True)
        return self._literals[0] + "".join(text + literal for text, literal in pairs)

    def quotable(self, values: Mapping[str, Any]) -> list[str]:
        """Returns the texts that the judge might quote: each inserted value, both raw and escaped."""
        return [*(_field_text(field, values) for field in self.fields), *self._shown(values)]

    def _shown(self, values: Mapping[str, Any]) -> Iterator[str]:
        """Yields each field's value, with the template's delimiters escaped in it.

        A delimiter gets a dot after its first character. One that has only one character is written as its code.
        """
        for field, (before, after) in zip(self.fields, itertools.pairwise(self._literals), strict=True):
            text = _field_text(field, values)
            if sign := _enclosing_sign(before, after):  # a sign is too common to be taken from other fields
                text = text.replace(sign, f"\\u{ord(sign):04x}")
            yield self._delimiter_start.sub(rf"\g<0>{_BREAK}", text)


_template = functools.cache(JudgeTemplate)


def _enclosing_sign(before: str, after: str) -> str | None:
    """Returns the quote or bracket that closes around a placeholder, if any. The `=` of `{a} = {b}` is none."""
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
    """Yields the template's delimiters: the text next to each placeholder, and its tags, labels and rules.

    A tag that the template only mentions in a sentence is left out.
    """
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
    """Whether a delimiter is an ordinary word, such as the `in` of `Is {completion} in {answer}?`."""
    return delimiter.isalpha() and delimiter.islower()


def _pattern(delimiter: str) -> str:
    """Returns a regex for a delimiter and its look-alikes, such as `</ Answer >` for `</answer>`.

    Plain words must match exactly, or prose would be broken up.
    """
    parts = re.findall(r"\w+|\S", delimiter)
    pattern = r"[ \t]*".join(map(re.escape, parts))
    if not all(part.isalnum() for part in parts):
        return f"(?i:{pattern})"
    return pattern if delimiter == delimiter.upper() else rf"\b{pattern}\b"


def _field_text(field: str, values: Mapping[str, Any]) -> str:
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
