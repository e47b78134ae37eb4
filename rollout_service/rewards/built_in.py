"""The built-in rewards. Each returns a float and can be called directly."""

import ast
import functools
import io
import re
import threading
from collections.abc import Callable, Sized
from typing import Annotated, Any

from pydantic import Field

_MARKED_ANSWER = re.compile(r"^[ \t]*A:[ \t]*(\S.*)$|(?<!#)####[ \t]*(\S.*)$", re.MULTILINE)
_PLAIN_NUMBER = re.compile(r"\$?(-?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?)\.?")


def math(completion: str, answer: Any) -> float:
    """1 if the completion's final answer equals `answer`, or one of a list of answers, as mathematics."""
    from math_verify import parse, verify

    # math-verify times itself with signals, which only the main thread gets.
    seconds = 5 if threading.current_thread() is threading.main_thread() else None
    given = parse(_final_answer(completion.rpartition("</think>")[2]), parsing_timeout=seconds)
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
    fold = str.casefold if ignore_case else str
    return float(fold(completion.strip()) in map(fold, _accepted(answer)))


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
    buffer = max(max_tokens // 5 if buffer_tokens is None else buffer_tokens, 1)
    return max(min((max_tokens - buffer - len(response_ids)) / buffer, 0.0), -1.0)


def reasoning_gym(completion: str, prompt: Any, metadata: dict[str, Any], answer: Any = None) -> float:
    """The task's own scorer, on what stands in the last <answer> tags, or else on the whole completion."""
    from reasoning_gym import get_score_answer_fn

    tagged = re.findall(r"<answer>(.*?)</answer>", completion, re.DOTALL)
    exact = ast.literal_eval(metadata["python_literal"]) if "python_literal" in metadata else metadata
    entry = {"question": prompt, "answer": answer, "metadata": exact}
    scorer = _once(get_score_answer_fn, metadata["source_dataset"])
    try:
        return float(scorer((tagged[-1] if tagged else completion.rpartition("</think>")[2]).strip(), entry))
    except ValueError:  # how some scorers say that they cannot read the answer
        return 0.0


def jpeg_compressibility(image: Any, quality: Annotated[int, Field(ge=1, le=100)] = 95) -> float:
    """Minus the image's size as a JPEG file, in kilobytes."""
    from PIL import Image

    Image.fromarray(image).save(file := io.BytesIO(), "JPEG", quality=quality)
    return -file.tell() / 1000


@functools.cache
def _once(function: Callable[[str], Any], argument: str) -> Any:
    return function(argument)


def _accepted(answer: Any) -> list[str]:
    if answer is None:
        raise ValueError("the prompt has no answer to compare with")
    return [str(item).strip() for item in (answer if isinstance(answer, list | tuple) else [answer])]


def _final_answer(text: str) -> str:
    """GSM8K marks its answer with `####`, which chat models also use for headings."""
    marks = list(_MARKED_ANSWER.finditer(text))
    if not marks or "\\boxed" in text[marks[-1].start() :]:
        return text
    marked = (marks[-1][1] or marks[-1][2]).strip()
    if number := _PLAIN_NUMBER.fullmatch(marked):
        return number[1].replace(",", "")
    if "\\boxed" in text or text[marks[-1].end() :].strip():
        return text
    return marked if re.search(r"[A-Za-z]{2,} | [A-Za-z]{2,}|\$", marked) else f"${marked}$"


@functools.lru_cache(4096)
def _expected(answer: str, seconds: int | None) -> list[Any]:
    from math_verify import parse

    text = _final_answer(answer)
    if number := _PLAIN_NUMBER.fullmatch(text):
        text = number[1].replace(",", "")
    delimited = "\\boxed" in text or text.count("$") - text.count("\\$") >= 2
    return list(parse(text if delimited else f"\\boxed{{{text}}}", parsing_timeout=seconds))
