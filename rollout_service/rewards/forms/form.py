"""How to call one function, and how to read what it returns."""

import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollout_service.errors import encodable, shorten
from rollout_service.rewards.calls import RewardCall, RewardTraits
from rollout_service.usercode.job import JobError

Scores = dict[str, float | str]  # the function's own value is under "reward". Text is a note
MAX_SCORE = 1e30  # in magnitude: well within what float32 holds
# Of what one function returns for one sample. All of it is stored, and the scores pass through the assembler.
MAX_NAMES = 1024
MAX_NAME_CHARACTERS = 256
MAX_NOTE_CHARACTERS = 2**20  # of all its notes


@dataclass
class Form:
    """One reward function, adapted to our calls."""

    call: Callable[[RewardCall], object]  # gives what the function returns, which may be awaitable
    read: Callable[[object], Scores | None]  # for one sample. None: the reward does not apply to it
    traits: RewardTraits


def scores_in(result: object, key: str = "reward", *, strict: bool = True) -> Scores:
    """Reads a number, or a dict with the reward under `key`. Its further values are numbers or text.

    Without `strict`, any others are passed over.
    """
    if not isinstance(result, Mapping):
        return {"reward": _number(result, "returned")}
    _refuse_oversized(result)
    if key not in result:
        raise JobError(f"returned a dict without the key {key!r}: {shorten(repr(result), 80)}")
    scores: Scores = {}
    for name, value in result.items():
        if isinstance(value, str) and name != key:
            scores[encodable(str(name))] = encodable(str(value))
        elif strict or name == key or _is_finite(value):
            scores[encodable(str(name))] = _number(value, f"returned, as {name!r},")
    reward = scores.pop(key)
    return scores | {"reward": reward}


def _refuse_oversized(result: Mapping[object, object]) -> None:
    if len(result) > MAX_NAMES:
        raise JobError(f"returned {len(result):,} scores and notes, where the limit is {MAX_NAMES:,}")
    if (longest := max((len(str(name)) for name in result), default=0)) > MAX_NAME_CHARACTERS:
        raise JobError(f"returned a name of {longest:,} characters, where the limit is {MAX_NAME_CHARACTERS}")
    if (notes := sum(len(value) for value in result.values() if isinstance(value, str))) > MAX_NOTE_CHARACTERS:
        raise JobError(f"returned notes of {notes:,} characters, where the limit is {MAX_NOTE_CHARACTERS:,}")


def _number(value: Any, context: str) -> float:
    if not _is_finite(value):
        shown = value[:80] if isinstance(value, str | bytes | list | tuple) else value  # it may be huge
        raise JobError(f"{context} {shorten(repr(shown), 80)}, where a finite number is expected")
    return float(value)


def _is_finite(value: Any) -> bool:
    """An array or a tensor with no dimensions counts as a number."""
    is_number = isinstance(value, float | numbers.Number | np.bool_) or getattr(value, "ndim", None) == 0
    return is_number and math.isfinite(value) and abs(float(value)) <= MAX_SCORE
