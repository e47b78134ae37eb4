"""How a model of the Qwen-VL kind cuts an image into patches, and which tokens stand for it."""

import math

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

MAX_ASPECT_RATIO = 200  # the models' processors refuse more
Size = tuple[int, int]  # width and height, as Pillow has them


class BadImage(Exception):
    """An image cannot be shown to the model. The message says why."""


class Vision(Struct, frozen=True, kw_only=True):
    """The model's settings for images. They are journalled, and clients build their tensors from them."""

    image_token: int  # repeated for each square of `merge_size` patches a side
    video_token: int
    start_token: int
    end_token: int
    patch_size: int
    merge_size: int
    temporal_patch_size: int
    min_pixels: int
    max_pixels: int
    rescale_factor: float
    mean: tuple[float, float, float]
    std: tuple[float, float, float]

    @property
    def placeholders(self) -> tuple[int, int]:
        """The tokens whose embeddings the model replaces."""
        return self.image_token, self.video_token

    def fit(self, size: Size, max_pixels: int | None = None) -> Size:
        """Returns the size to which the model's processor scales an image.

        The arithmetic must match the processor's.
        """
        if max(size) > MAX_ASPECT_RATIO * min(size):
            raise BadImage(f"it is {size[0]} by {size[1]} pixels, and the model takes a ratio of {MAX_ASPECT_RATIO}")
        unit = self.patch_size * self.merge_size
        most = min(max_pixels or self.max_pixels, self.max_pixels)
        units = [round(side / unit) for side in size]
        if math.prod(units) * unit**2 > most:
            scale = math.sqrt(math.prod(size) / most)
            units = [max(1, math.floor(side / scale / unit)) for side in size]
        elif math.prod(units) * unit**2 < self.min_pixels:
            scale = math.sqrt(self.min_pixels / math.prod(size))
            units = [math.ceil(side * scale / unit) for side in size]
        return units[0] * unit, units[1] * unit

    def size_to_send(self, size: Size, max_pixels: int | None) -> Size:
        """Returns the size at which to send an image to an engine.

        Libraries scale slightly differently, so where possible it is a size that the engine will leave alone.
        """
        fitted = self.fit(size, max_pixels)
        return fitted if max_pixels or self.fit(fitted) == fitted else size

    def tokens(self, size: Size) -> int:
        """Returns the number of tokens of an image that is sent at this size."""
        return math.prod(self.fit(size)) // (self.patch_size * self.merge_size) ** 2

    def expanded(self, ids: NDArray[np.int32], tokens: list[int]) -> NDArray[np.int32]:
        """Repeats each image's single placeholder in `ids` by that image's number of `tokens`."""
        self.check(ids, len(tokens))
        repeats = np.ones(len(ids), np.int64)
        repeats[ids == self.image_token] = tokens
        return np.repeat(ids, repeats)

    def collapsed(self, ids: NDArray[np.int32]) -> NDArray[np.int32]:
        """Reduces each image's run of placeholders in `ids` to one, which undoes `expanded`."""
        is_image = ids == self.image_token
        return np.delete(ids, np.flatnonzero(is_image[1:] & is_image[:-1]))

    def check(self, ids: NDArray[np.int32], image_tokens: int) -> None:
        """Raises `BadImage` unless `ids` has exactly `image_tokens` placeholders. One too many can hang an engine."""
        if np.count_nonzero(ids == self.image_token) < image_tokens:
            raise BadImage("the chat template leaves out an image, or the image has changed since it was measured")
        if np.count_nonzero(np.isin(ids, self.placeholders)) > image_tokens:
            raise BadImage("the text beside the images spells out the model's image or video token")
