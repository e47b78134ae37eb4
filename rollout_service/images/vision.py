"""A Qwen-VL model's settings for images: how it cuts one into patches, and which tokens stand for it."""

import json
import math
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from rollout_service.errors import describe

MAX_ASPECT_RATIO = 200  # the models' processors refuse more
Size = tuple[int, int]  # width and height, as Pillow has them
FAMILIES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")  # by `model_type`
TEXT_ONLY = "the model takes only text"
# The defaults of transformers' Qwen2VLImageProcessor, which all of these families use.
_DEFAULTS: dict[str, Any] = {
    "patch_size": 14,
    "merge_size": 2,
    "temporal_patch_size": 2,
    "rescale_factor": 1 / 255,
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
    "size": {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280},
}
_ASSUMED = {"do_resize": True, "do_rescale": True, "do_normalize": True, "resample": 3}  # 3 is bicubic


class BadImage(Exception):
    """An image cannot be shown to the model. The message says why."""


class Vision(msgspec.Struct, frozen=True, kw_only=True):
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


def vision_of(folder: Path) -> tuple[Vision | None, str]:
    """Returns the model's image settings, or None and the reason why it is shown no images.

    Unusable settings are not an error here, since a run with only text must not fail on them.
    """
    config = json.loads((folder / "config.json").read_bytes())
    family = config.get("model_type")
    if family not in FAMILIES:
        unsupported = f"images are not supported for {family} models, only for {', '.join(FAMILIES)}"
        return None, unsupported if "vision_config" in config else TEXT_ONLY
    try:
        return _read(config, _processor_settings(folder)), ""
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        return None, f"the model's settings for images cannot be used ({describe(error)})"


def _processor_settings(folder: Path) -> dict[str, Any]:
    whole = folder / "processor_config.json"  # where transformers 5 saves them
    nested = json.loads(whole.read_bytes()).get("image_processor") if whole.exists() else None
    given = nested or json.loads((folder / "preprocessor_config.json").read_bytes())
    return _DEFAULTS | {key: value for key, value in given.items() if value is not None}


def _read(config: dict[str, Any], settings: dict[str, Any]) -> Vision:
    for key, assumed in _ASSUMED.items():
        if settings.get(key, assumed) != assumed:
            raise ValueError(f"its processor's {key} is {settings[key]}")
    fields = {
        "image_token": config["image_token_id"],
        "video_token": config["video_token_id"],
        "start_token": config["vision_start_token_id"],
        "end_token": config["vision_end_token_id"],
        "min_pixels": settings.get("min_pixels") or settings["size"]["shortest_edge"],
        "max_pixels": settings.get("max_pixels") or settings["size"]["longest_edge"],
        "mean": settings["image_mean"],
        "std": settings["image_std"],
    }
    return msgspec.convert(settings | fields, Vision)
