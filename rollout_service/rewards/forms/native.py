"""Our own form: one sample, by keyword, with only the parameters that the function declares."""

import inspect
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollout_service import wire
from rollout_service.config.schema import FunctionConfig
from rollout_service.errors import ConfigError
from rollout_service.rewards.calls import RewardCall, RewardTraits
from rollout_service.rewards.forms.form import Form, scores_in
from rollout_service.usercode.job import JobError
from rollout_service.usercode.loading import Function, check_call, wanted_of

_OF_THE_ROW = ("prompt", "answer", "metadata")
OFFERED = ("completion", *_OF_THE_ROW, "response_ids", "finish_reason", "tensors")


def form_of(function: Function, entry: FunctionConfig) -> Form:
    declared = inspect.signature(function).parameters
    wanted = wanted_of(function, OFFERED, entry) + ["image"] * ("image" in declared)
    try:
        check_call(function, entry, **dict.fromkeys(wanted))
    except ConfigError as error:
        raise ConfigError(f"{error} A reward is given {', '.join(OFFERED)}, image, and its `args`.") from None
    reads_row = any(name in wanted for name in _OF_THE_ROW)

    def call(request: RewardCall) -> Any:
        [attempt] = request.attempts
        row = wire.decode_row(request.row) if reads_row else None
        values = {name: getattr(row if name in _OF_THE_ROW else attempt, name, None) for name in wanted}
        if "image" in values:
            values["image"] = _image_in(attempt.tensors)
        return function(**values, **entry.args)

    needs_answer = "answer" in wanted and "answer" in declared and declared["answer"].default is inspect.Parameter.empty
    wants_tensors = "tensors" in wanted or "image" in wanted
    wants_ids = "response_ids" in wanted
    traits = RewardTraits(
        needs_answer=needs_answer, wants_row=reads_row, wants_ids=wants_ids, wants_tensors=wants_tensors
    )
    return Form(call, scores_in, traits)


def _image_in(tensors: dict[str, NDArray[Any]]) -> NDArray[np.uint8]:
    """Height, width and colour, as image libraries take it. The sample keeps the engine's own values."""
    if (image := tensors.get("image")) is None:
        raise JobError("takes an image, but the engine gives no tensor called 'image'")
    if image.dtype == np.uint8:
        return image
    levels: NDArray[np.uint8] = (image.astype(np.float32).clip(0, 1) * 255).round().astype(np.uint8)
    return np.moveaxis(levels, 0, -1)
