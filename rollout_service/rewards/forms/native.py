"""Our own form: one sample, by keyword, with only the parameters that the function declares."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollout_service import wire
from rollout_service.config.functions import FunctionConfig
from rollout_service.errors import ConfigError
from rollout_service.rewards.calls import RewardCall, RewardTraits
from rollout_service.rewards.forms.form import Form, scores_in
from rollout_service.usercode.job import JobError
from rollout_service.usercode.loading import Function, check_call, declared_of, is_required, wanted_of

_OF_THE_ROW = ("prompt", "answer", "metadata")
_OFFERED = ("completion", *_OF_THE_ROW, "response_ids", "finish_reason", "tensors")
_BY_NAME_ONLY = ("messages", "image")


def form_of(function: Function, entry: FunctionConfig) -> Form:
    """For a function of no other form. Raises `ConfigError` if it does not fit this one either."""
    wanted = wanted_of(function, _OFFERED, entry)
    # Neither is for **kwargs: most engines give no image, and an episode's messages may have megabytes.
    wanted += declared_of(function, _BY_NAME_ONLY, entry)
    try:
        check_call(function, entry, **dict.fromkeys(wanted))
    except ConfigError as error:
        raise ConfigError(f"{error} A reward is given {', '.join(_OFFERED + _BY_NAME_ONLY)}, and its `args`.") from None
    traits = RewardTraits(
        needs_answer="answer" in wanted and is_required(function, "answer"),
        wants_row=any(name in wanted for name in (*_OF_THE_ROW, "messages")),
        wants_prompt="prompt" in wanted,
        wants_ids="response_ids" in wanted,
        wants_tensors="tensors" in wanted or "image" in wanted,
        wants_messages="messages" in wanted,
    )

    def call(request: RewardCall) -> object:
        [sample] = request.samples
        row = wire.decode_row(request.row) if traits.wants_row else None
        values: dict[str, object] = {}
        for name in wanted:
            if name == "image":
                values[name] = _image_in(sample.tensors)
            else:
                values[name] = getattr(row if name in _OF_THE_ROW else sample, name)
        return function(**values, **entry.args)

    return Form(call, scores_in, traits)


def _image_in(tensors: dict[str, NDArray[Any]]) -> NDArray[np.uint8]:
    """Height, width and colour, as image libraries take it. The sample keeps the engine's own values."""
    image = tensors.get("image")
    if image is None:
        raise JobError("takes an image, but the engine gives no tensor called 'image'")
    if image.dtype == np.uint8:
        return image
    # Any other has its colours first, and values from 0 to 1.
    levels: NDArray[np.uint8] = (image.astype(np.float32).clip(0, 1) * 255).round().astype(np.uint8)
    return np.moveaxis(levels, 0, -1)
