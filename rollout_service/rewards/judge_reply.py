"""Finds a judge's own verdict in its reply, apart from its thoughts and from what it quotes."""

import json
import re
from collections.abc import Iterator
from typing import Any

from rollout_service.errors import shorten
from rollout_service.rewards.posting import QUOTED_CHARACTERS
from rollout_service.usercode.job import JobError

_LANDMARK = re.compile(r'\{\s*"|</?think(?:ing)?>')
_BACKSLASH = re.compile(r'(\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})|\\')  # the group is an escape of JSON
_WORD = re.compile(r"-?\d+(?:\.\d+)?|[^\W\d]+")


def verdict_in(reply: str, shown: list[str], max_score: float) -> tuple[float, str]:
    """The score and the reason. `shown` has the texts that the judge may quote. Raises `JobError`."""
    candidates = _verdicts_after_thinking(reply)
    quotable = [_words(text) for text in shown]
    own = [verdict for text, verdict in candidates if not any(_words(text) in each for each in quotable)]
    quoted = repr(shorten(reply.strip(), QUOTED_CHARACTERS))
    if not own:
        fault = "only a verdict that the sample itself has" if candidates else "no verdict"
        raise JobError(f"got {fault} from its model: {quoted}")
    score = own[-1]["score"]
    if any(verdict["score"] != score for verdict in own[:-1]):
        raise JobError(f"got verdicts that differ from its model: {quoted}")
    if isinstance(score, bool) or not isinstance(score, int | float) or not 0 <= score <= max_score:
        raise JobError(f"got the score {shorten(repr(score), 40)}, where a number from 0 to {max_score:g} is expected")
    return score, str(own[-1].get("reason") or "")


def _verdicts_after_thinking(reply: str) -> list[tuple[str, dict[str, Any]]]:
    """A closing tag needs no opening one, which the judge's chat template may have written."""
    verdicts: list[tuple[str, dict[str, Any]]] = []
    thinking = False
    for text, value in _landmarks(reply):
        if value is None:
            thinking = not text.startswith("</")
            verdicts.clear()
        elif "score" in value and not thinking:
            verdicts.append((text, value))
    return verdicts


def _landmarks(reply: str) -> Iterator[tuple[str, dict[str, Any] | None]]:
    """Each JSON object with its value, and each tag of thought with None. What is inside an object is neither."""
    decoder = json.JSONDecoder(strict=False, object_pairs_hook=_without_repeats)  # models write newlines in strings
    reply = _BACKSLASH.sub(lambda match: match[1] or "\\\\", reply)  # and LaTeX
    position = 0
    while match := _LANDMARK.search(reply, position):
        position = match.end()
        if match[0].startswith("<"):
            yield match[0], None
            continue
        try:
            value, position = decoder.raw_decode(reply, match.start())
        except (ValueError, RecursionError):
            continue
        yield reply[match.start() : position], value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A quotation that the judge has not escaped may add a second score."""
    value = dict(pairs)
    if len(value) < len(pairs):
        raise ValueError("a key is repeated")
    return value


def _words(text: str) -> str:
    """So that a quotation is known whatever its spaces, quotation marks and case."""
    return f" {' '.join(_WORD.findall(text.casefold()))} "
