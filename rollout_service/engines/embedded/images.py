"""Images in the `transformers` engine. Requests have them as SGLang takes them."""

from typing import Any

import numpy as np
import torch

from rollout_service.images.files import prepare
from rollout_service.images.sources import embedded_bytes
from rollout_service.images.tensors import pixel_inputs, token_inputs
from rollout_service.images.vision import Vision

Context = tuple[tuple[int, ...], tuple[bytes, ...]]  # a sequence's ids, and its images


def expand_images(ids: list[int], image_data: list[str], vision: Vision) -> tuple[list[int], tuple[bytes, ...]]:
    """The ids with all their image tokens, and the images. Raises `BadImage`."""
    images = [prepare(embedded_bytes(url), vision, None) for url in image_data]
    expanded = vision.expanded(np.array(ids, np.int32), [image.tokens for image in images])
    return expanded.tolist(), tuple(image.png for image in images)


def prefill_inputs(contexts: list[Context], vision: Vision, device: str) -> dict[str, Any]:
    """For rows that are padded on the left."""
    positions = np.zeros((4, len(contexts), max(len(ids) for ids, _ in contexts)), np.int64)
    for row, (ids, images) in enumerate(contexts):
        positions[:, row, -len(ids) :] = token_inputs(np.array(ids), images, vision)["position_ids"].T
    pixels = pixel_inputs([image for _, images in contexts for image in images], vision)
    return {name: torch.from_numpy(array).to(device) for name, array in (pixels | {"position_ids": positions}).items()}
