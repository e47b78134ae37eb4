"""The built-in rewards that need no server. Each can also be called directly.

Their annotations are what a config's `args` are checked against. The package imports this module, so each reward
imports its own libraries when it is called.
"""

import ast
import functools
import io
import re
from collections.abc import Sized
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from rollout_service.config.players import Sandbox
from rollout_service.model.reasoning import after_reasoning, has_marks
from rollout_service.prompts.values import accepted_answers
from rollout_service.rewards import gym_scoring

if TYPE_CHECKING:
    from rollout_service.rewards.coding.runner import CodeRunner


def math(completion: str, answer: Any, finish_reason: str = "stop") -> float:
    """Scores 1 if the completion's final answer mathematically equals `answer`, or one of a list of answers."""
    from rollout_service.rewards.answers.grading import is_correct

    reply = after_reasoning(completion)
    return float(any(is_correct(reply, text, is_cut_off=finish_reason == "length") for text in _accepted(answer)))


def exact_match(completion: str, answer: Any, ignore_case: bool = False) -> float:
    """Scores 1 if the text after the reasoning equals `answer`, or one of a list. Outer white space is ignored."""
    given = after_reasoning(completion).strip()
    accepted = _accepted(answer)
    if isinstance(answer, str):
        accepted.append(answer.strip())  # the task may be to write that very list
    if ignore_case:
        given = given.casefold()
        accepted = [text.casefold() for text in accepted]
    return float(given in accepted)


def regex(completion: str, pattern: re.Pattern[str] | str, answer: Any = None) -> float:
    """Scores 1 if the pattern is found. If it has a group, the first match's first group must also equal `answer`.

    Only what follows the reasoning is searched, unless the pattern names a mark of reasoning, such as </think>.
    """
    pattern = re.compile(pattern)
    if pattern.groups and answer is None:
        raise ValueError("the pattern has a group, so the prompt needs an answer; write (?:...) for no group")
    if has_marks(completion) and not has_marks(re.sub(r"[\\?]", "", pattern.pattern)):
        completion = after_reasoning(completion).lstrip()
    match = pattern.search(completion)
    if match and pattern.groups:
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
    """Scores with the reasoning-gym task's own scorer, on the last <answer> tags or all text after the reasoning."""
    reply = after_reasoning(completion)
    if completion and not reply:  # some scorers give a little for any answer
        return 0.0
    tagged = re.findall(r"<answer>((?:(?!<answer>).)*?)</answer>", reply, re.DOTALL)
    given = tagged[-1] if tagged else reply
    # A row is JSON, which turns tuples into lists, and some scorers compare them.
    exact = ast.literal_eval(metadata["python_literal"]) if "python_literal" in metadata else metadata
    entry = {"question": prompt, "answer": answer, "metadata": exact}
    return gym_scoring.score(metadata["source_dataset"], given.strip(), entry)


def jpeg_compressibility(image: Any, quality: Annotated[int, Field(ge=1, le=100)] = 95) -> float:
    """Scores an image by the negative of its size as a JPEG file, in kilobytes."""
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(image).save(file, "JPEG", quality=quality)
    return -file.tell() / 1000


def _accepted(answer: object) -> list[str]:
    if answer is None:
        raise ValueError("the prompt has no answer to compare with")
    return accepted_answers(answer)


def code(
    completion: str,
    metadata: dict[str, Any],
    field: str | None = None,
    seconds: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 10,
    megabytes: Annotated[int, Field(ge=64)] = 1024,
    sandbox: Sandbox = "bubblewrap",
    *,
    prompt: Any = None,
    answer: Any = None,
) -> dict[str, float | str]:
    """Scores 1 if the completion's Python passes the row's tests in a sandbox. The note `failure` says why not.

    Raises `ValueError` for tests that are absent or broken, and `ConfigError` if the sandbox cannot run.
    """
    runner = _runner(sandbox if isinstance(sandbox, str) else tuple(sandbox))
    return runner.score(
        completion, metadata, prompt=prompt, answer=answer, field=field, seconds=seconds, megabytes=megabytes
    )


@functools.cache
def _runner(sandbox: Any) -> "CodeRunner":
    """Returns the cached runner for direct calls of `code`. A run makes its own, which also hides the run's files."""
    from rollout_service.rewards.coding.runner import CodeRunner

    return CodeRunner(list(sandbox) if isinstance(sandbox, tuple) else sandbox)
