"""The built-in rewards. Each returns a float and can be called directly.

Their annotations are what a config's `args` are checked against. The package imports this module, so each reward
imports its own libraries when it is called.
"""

import ast
import functools
import io
import re
import threading
from collections.abc import Callable, Sized
from typing import Annotated, Any

from pydantic import Field

MATH_VERIFY_SECONDS = 5  # to read or compare one expression, after which it counts as wrong
# "A: 72" at the start of a line, or "#### 72"
_MARKED_ANSWER = re.compile(r"^[ \t]*A:[ \t]*(\S.*)$|(?<!#)####[ \t]*(\S.*)$", re.MULTILINE)
_PLAIN_NUMBER = re.compile(r"\$?(-?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?)\.?")  # such as "$1,234.50."
_THINKING_END = re.compile(r"</think>|\[/THINK\]")
_LAST_TAG = re.compile(r"</\w+>\s*\Z")  # such as a stop string
_PROSE_OR_DOLLAR = re.compile(r"[A-Za-z]{2,} | [A-Za-z]{2,}|\$")

_GymScorer = Callable[[str, dict[str, Any]], float]  # of the given answer, and the task's entry


def math(completion: str, answer: Any) -> float:
    """1 if the completion's final answer equals `answer`, or one of a list of answers, as mathematics."""
    from math_verify import parse, verify

    # math-verify times itself with signals, which only the main thread gets.
    seconds = MATH_VERIFY_SECONDS if threading.current_thread() is threading.main_thread() else None
    given = parse(_final_answer(_LAST_TAG.sub("", _after_thinking(completion))), parsing_timeout=seconds)
    for text in _accepted(answer):
        # As mathematics a word is a product of letters, which any of its anagrams would equal.
        is_word = len(text) > 2 and text.isalpha()
        if is_word and not any(text.casefold() in str(form).casefold() for form in given if isinstance(form, str)):
            continue
        if verify(_expected(text, seconds), given, timeout_seconds=seconds):
            return 1.0
    return 0.0


def exact_match(completion: str, answer: Any, ignore_case: bool = False) -> float:
    """1 if the completion equals `answer`, or one of a list of answers, apart from white space at the ends."""
    given = completion.strip()
    accepted = _accepted(answer)
    if ignore_case:
        given = given.casefold()
        accepted = [text.casefold() for text in accepted]
    return float(given in accepted)


def regex(completion: str, pattern: re.Pattern[str] | str, answer: Any = None) -> float:
    """1 if the pattern is found. If it has a group, the first match's first group must also equal `answer`."""
    match = re.search(pattern, completion)
    if re.compile(pattern).groups and answer is None:
        raise ValueError("the pattern has a group, so the prompt needs an answer; write (?:...) for no group")
    if match and match.re.groups:
        return exact_match(match[1] or "", answer)
    return float(match is not None)


def overlong_penalty(response_ids: Sized, max_tokens: int, buffer_tokens: int | None = None) -> float:
    """DAPO's soft penalty: 0 until `buffer_tokens` (a fifth, by default) before `max_tokens`, falling to -1 there."""
    if buffer_tokens is None:
        buffer_tokens = max_tokens // 5
    buffer_tokens = max(buffer_tokens, 1)
    unpenalized_tokens = max_tokens - buffer_tokens
    penalty = (unpenalized_tokens - len(response_ids)) / buffer_tokens
    return max(min(penalty, 0.0), -1.0)


def reasoning_gym(completion: str, prompt: Any, metadata: dict[str, Any], answer: Any = None) -> float:
    """The task's own scorer, on what stands in the last <answer> tags, or else on the whole completion."""
    tagged = re.findall(r"<answer>(.*?)</answer>", completion, re.DOTALL)
    given = tagged[-1] if tagged else _after_thinking(completion)
    # A row is JSON, which turns tuples into lists, and some scorers compare them.
    exact = ast.literal_eval(metadata["python_literal"]) if "python_literal" in metadata else metadata
    entry = {"question": prompt, "answer": answer, "metadata": exact}
    scorer = _gym_scorer(metadata["source_dataset"])
    try:
        return float(scorer(given.strip(), entry))
    except ValueError:  # how some scorers say that they cannot read the answer
        return 0.0


def jpeg_compressibility(image: Any, quality: Annotated[int, Field(ge=1, le=100)] = 95) -> float:
    """Minus the image's size as a JPEG file, in kilobytes."""
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(image).save(file, "JPEG", quality=quality)
    return -file.tell() / 1000


@functools.cache
def _gym_scorer(task: str) -> _GymScorer:
    from reasoning_gym import get_score_answer_fn

    scorer: _GymScorer = get_score_answer_fn(task)
    return scorer


def _after_thinking(completion: str) -> str:
    return _THINKING_END.split(completion)[-1]


def _accepted(answer: object) -> list[str]:
    if answer is None:
        raise ValueError("the prompt has no answer to compare with")
    answers = answer if isinstance(answer, list | tuple) else [answer]
    return [str(each).strip() for each in answers]


def _final_answer(text: str) -> str:
    """What math-verify is to read. GSM8K marks its answer with `####`, which chat models also use for headings."""
    marks = list(_MARKED_ANSWER.finditer(text))
    if not marks:
        return text
    mark = marks[-1]
    if "\\boxed" in text[mark.start() :]:
        return text
    marked = (mark[1] or mark[2]).strip()
    if number := _PLAIN_NUMBER.fullmatch(marked):
        return number[1].replace(",", "")
    if "\\boxed" in text or text[mark.end() :].strip():  # so the mark was a heading
        return text
    if _PROSE_OR_DOLLAR.search(marked):
        return marked
    return f"${marked}$"  # a bare expression, to be read as LaTeX


@functools.lru_cache(4096)
def _expected(answer: str, seconds: int | None) -> list[object]:
    """An answer as math-verify reads it. It is cached, since each sample of a group is compared with it."""
    from math_verify import parse

    text = _final_answer(answer)
    if number := _PLAIN_NUMBER.fullmatch(text):
        text = number[1].replace(",", "")
    delimited = "\\boxed" in text or text.count("$") - text.count("\\$") >= 2
    return list(parse(text if delimited else f"\\boxed{{{text}}}", parsing_timeout=seconds))
