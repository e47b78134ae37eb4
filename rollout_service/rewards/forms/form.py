"""The adapter through which any reward function is called and its result read, and the project's own form."""

import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollout_service import wire
from rollout_service.config.functions import FunctionConfig
from rollout_service.errors import ConfigError, encodable, shorten
from rollout_service.rewards.calls import RewardCall, RewardTraits
from rollout_service.usercode.job import JobError
from rollout_service.usercode.loading import Function, check_call, declared_of, is_required, wanted_of

Scores = dict[str, float | str]  # the function's own value is under "reward". Text is a note
MAX_SCORE = 1e30  # in magnitude: well within what float32 holds
# Limits on what one function returns for one sample. All of it is stored, and the scores pass through the assembler.
MAX_NAMES = 1024
MAX_NAME_CHARACTERS = 256
MAX_NOTE_CHARACTERS = 2**20  # of all its notes
_OF_THE_ROW = ("prompt", "answer", "metadata")
_OFFERED = ("completion", *_OF_THE_ROW, "response_ids", "finish_reason", "tensors")
_BY_NAME_ONLY = ("messages", "image")


@dataclass
class Form:
    """A reward function, with how to call it on a `RewardCall` and how to read what it returns."""

    call: Callable[[RewardCall], object]  # gives what the function returns, which may be awaitable
    read: Callable[[object], Scores | None]  # for one sample. None: the reward does not apply to it
    traits: RewardTraits


def scores_in(result: object, key: str = "reward", *, strict: bool = True) -> Scores:
    """Reads a reward's result: a number, or a dict with the reward under `key` and further numbers or text.

    A further value of any other type raises `JobError`, or is ignored without `strict`.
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
    """Whether the value is a number within `MAX_SCORE`. An array or a tensor with no dimensions counts as one."""
    is_number = isinstance(value, float | numbers.Number | np.bool_) or getattr(value, "ndim", None) == 0
    return is_number and math.isfinite(value) and abs(float(value)) <= MAX_SCORE


def native_form(function: Function, entry: FunctionConfig) -> Form:
    """Returns our own form, which passes one sample by keyword, with only the parameters that the function declares.

    Raises `ConfigError` if the function does not fit it.
    """
    wanted = wanted_of(function, _OFFERED, entry)
    # `**kwargs` gets neither of these: most engines give no image, and an episode's messages may have megabytes.
    wanted += declared_of(function, _BY_NAME_ONLY, entry)
    try:
        check_call(function, entry, **dict.fromkeys(wanted))
    except ConfigError as error:
        raise ConfigError(f"{error} A reward is given {', '.join(_OFFERED + _BY_NAME_ONLY)}, and its `args`.") from None
    traits = RewardTraits(
        needs_answer="answer" in wanted and is_required(function, "answer"),
        wants_row=any(name in wanted for name in (*_OF_THE_ROW, "messages")),
        wants_prompt="prompt" in wanted,
        sample_fields=(*wanted, "tensors") if "image" in wanted else tuple(wanted),
    )

    def call(reward_call: RewardCall) -> object:
        [sample] = reward_call.samples
        row = wire.decode_row(reward_call.row) if traits.wants_row else None
        values: dict[str, object] = {}
        for name in wanted:
            if name == "image":
                values[name] = _image_in(sample.tensors)
            else:
                values[name] = getattr(row if name in _OF_THE_ROW else sample, name)
        return function(**values, **entry.args)

    return Form(call, scores_in, traits)


def _image_in(tensors: dict[str, NDArray[Any]]) -> NDArray[np.uint8]:
    """Returns the sample's image as bytes by height, width and colour, the layout that image libraries take."""
    image = tensors.get("image")
    if image is None:
        raise JobError("takes an image, but the engine gives no tensor called 'image'")
    if image.dtype == np.uint8:
        return image
    # Any other has its colours first, and values from 0 to 1.
    levels: NDArray[np.uint8] = (image.astype(np.float32).clip(0, 1) * 255).round().astype(np.uint8)
    return np.moveaxis(levels, 0, -1)
