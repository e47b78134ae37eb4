"""Reads from a model's folder whether it can be shown images, and how."""

import json
from pathlib import Path
from typing import Any

import msgspec

from rollout_service.errors import describe
from rollout_service.images.vision import Vision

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
