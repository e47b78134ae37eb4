"""Builds a transformers model's inputs for sequences with images, so that a client needs no image processor."""

import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollout_service.images.files import opened
from rollout_service.images.vision import Vision

IMAGE_KEYS = frozenset(("pixel_values", "image_grid_thw", "mm_token_type_ids"))
Grid = tuple[int, int, int]  # patches in time, height and width


def pixel_inputs(images: Sequence[bytes], vision: Vision) -> dict[str, NDArray[Any]]:
    """Returns `pixel_values` and `image_grid_thw` for all of a forward pass's images, in token order."""
    if not images:
        return {}
    patches = {image: _patches(image, vision) for image in set(images)}
    return {
        "pixel_values": np.concatenate([patches[image] for image in images]),
        "image_grid_thw": np.array([_grid(image, vision) for image in images], np.int64),
    }


def token_inputs(ids: NDArray[np.integer], images: Sequence[bytes], vision: Vision) -> dict[str, NDArray[np.int64]]:
    """Returns one sequence's `position_ids` and `mm_token_type_ids`.

    Each token has four positions: its index, and then M-RoPE's time, height and width.
    """
    is_image = np.zeros(len(ids), np.int64)
    positions = np.repeat(np.arange(len(ids), dtype=np.int64)[:, None], 4, axis=1)
    end = 0
    for image in images:
        _, height, width = _grid(image, vision)
        shape = (1, height // vision.merge_size, width // vision.merge_size)
        start = end + int(np.argmax(ids[end:] == vision.image_token))
        end = start + math.prod(shape)
        is_image[start:end] = 1
        positions[start:end, 1:] = positions[start, 1] + np.indices(shape).reshape(3, -1).T
        positions[end:, 1:] -= math.prod(shape) - max(shape)  # the text goes on after the image's longer side
    return {"position_ids": positions, "mm_token_type_ids": is_image}


def image_starts(ids: NDArray[np.integer], images: Sequence[bytes], vision: Vision) -> NDArray[np.intp]:
    """Returns the index in `ids` of each image's first token."""
    tokens = [math.prod(_grid(image, vision)) // vision.merge_size**2 for image in images]
    return np.flatnonzero(ids == vision.image_token).take(np.cumsum([0, *tokens[:-1]]))


def blank_image(vision: Vision) -> tuple[bytes, list[int]]:
    """Returns the smallest image that the model takes, as a PNG file, and the tokens that stand for it."""
    import PIL.Image

    size = (1, 1)
    file = io.BytesIO()
    PIL.Image.new("RGB", size).save(file, "PNG")
    return file.getvalue(), [vision.start_token, *[vision.image_token] * vision.tokens(size), vision.end_token]


def _grid(image: bytes, vision: Vision) -> Grid:
    with opened(image) as file:
        width, height = vision.fit(file.size)
    return 1, height // vision.patch_size, width // vision.patch_size


def _patches(image: bytes, vision: Vision) -> NDArray[np.float32]:
    """Cuts an image into normalized patches, a row for each. Patches that merge into one token are adjacent."""
    with opened(image) as file:
        levels = np.asarray(file.resize(vision.fit(file.size)))
    pixels = (levels * vision.rescale_factor).astype(np.float32)
    pixels = (pixels - np.array(vision.mean, np.float32)) / np.array(vision.std, np.float32)
    side = (vision.merge_size, vision.patch_size)
    squares = pixels.reshape(len(pixels) // math.prod(side), *side, -1, *side, 3)
    patches = squares.transpose(0, 3, 1, 4, 6, 2, 5).reshape(-1, 3, 1, vision.patch_size**2)
    frames: NDArray[np.float32] = patches.repeat(vision.temporal_patch_size, axis=2)  # a still, as a film
    return frames.reshape(len(frames), -1)
