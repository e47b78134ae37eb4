"""Images in a request to `/generate`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rollout_service.engines.errors import Refusal
from rollout_service.images.sources import data_url
from rollout_service.images.vision import Vision
from rollout_service.records import Ids


def prompt_fields(ids: Ids, images: Sequence[bytes], vision: Vision | None) -> dict[str, Any]:
    """From the ids as they are delivered. SGLang wants one token for each image, and hangs on more."""
    if not images:
        return {"input_ids": ids}
    assert vision
    return {
        "input_ids": vision.collapsed(ids),
        "image_data": [data_url(image) for image in images],
        "return_prompt_token_ids": True,
    }


def check_expansion(ids: Ids, seen: list[int] | None) -> None:
    """`seen` is the reply's `prompt_token_ids`. Where SGLang cannot expand the ids, it encodes their text again."""
    if seen is None:
        raise Refusal("it does not say which tokens it made of the images. They need SGLang 1.0")
    if not np.array_equal(ids, seen):
        raise Refusal(
            f"it made other tokens of the prompt and its images, {len(seen)} for our {len(ids)}. "
            "Its processor must have the settings in the model's folder: limit sizes by `max_pixels` instead"
        )
