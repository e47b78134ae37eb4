"""Finds a judge's own verdict in its reply, apart from its thoughts and from what it quotes."""

import contextlib
import json
import re
from typing import Any

from rollout_service.errors import shorten
from rollout_service.model.reasoning import CLOSING_OF, MARK
from rollout_service.rewards.posting import QUOTED_CHARACTERS
from rollout_service.usercode.job import JobError

_SCORE = r"""(?i:\bscore)["'*]*\s*[:=][\s*]*"""
_LANDMARK = re.compile(rf'(?P<object>\{{\s*")|{_SCORE}(?P<loose>-?\d+(?:\.\d+)?)|{MARK.pattern}')
# The group is an escape of JSON, and not the start of a LaTeX command.
_BACKSLASH = re.compile(r'(\\["\\/]|\\(?!t(?:imes|ext|heta)|neq|right|[bf][a-z])[bfnrt]|\\u[0-9a-fA-F]{4})|\\')
_WORD = re.compile(r"-?\d+(?:\.\d+)?|[^\W\d]+")


def verdict_in(reply: str, shown: list[str], max_score: float) -> tuple[float, str]:
    """The score and the reason. `shown` has the texts that the judge may quote. Raises `JobError`."""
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
    """Each with its text, and then the scores that stand in no object, as in one that is broken.

    A closing mark needs no opening one, which the judge's chat template may have written.
    """
    decoder = json.JSONDecoder(strict=False, object_pairs_hook=_without_repeats)  # models write newlines in strings
    reply = _BACKSLASH.sub(lambda match: match[1] or "\\\\", reply)  # and LaTeX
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


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A quotation that the judge has not escaped may add a second score."""
    value = dict(pairs)
    if len(value) < len(pairs):
        raise ValueError("a key is repeated")
    return value


def _words(text: str) -> str:
    """So that a quotation is known whatever its spaces, quotation marks and case."""
    return f" {' '.join(_WORD.findall(text.casefold()))} "
