"""Finds the model's folder, and reads what the service needs to know from it without loading any weights."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rollout_service.errors import ConfigError, describe
from rollout_service.images.vision import Vision
from rollout_service.model.text import Tags, tags_of
from rollout_service.model.vision import TEXT_ONLY, vision_of

NO_LIMIT = 2**31  # in place of a vocabulary or a context that is not stated: all else is int32
_WITHOUT_WEIGHTS = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
# A fingerprint reads this many pieces of each file. Journals store it, so a change would refuse their runs.
_FINGERPRINT_PIECES = 16
_FINGERPRINT_PIECE_BYTES = 4096
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_sequence_length", "seq_length", "max_seq_len")
_ROPE_KEYS = ("rope_parameters", "rope_scaling")  # transformers 5's name, and the earlier one


@dataclass(frozen=True)
class ModelFiles:
    """What the service knows of a model. One that makes no tokens has only a fingerprint."""

    folder: str | None  # of the tokenizer
    vocabulary: int | None  # the number of token ids
    context: int | None  # in tokens
    fingerprint: str  # of a folder's content, or else the model's name
    quantization: str | None = None  # the method, if the checkpoint is quantized
    attached: bool = False  # whether others start its servers, which may then have any context
    tags: Tags = field(default_factory=Tags)
    vision: Vision | None = None
    why_no_images: str = TEXT_ONLY  # if it has no `vision`


def folder_of(model: str, with_weights: bool) -> Path:
    """`model` is a folder or a hub id. What the hub's cache lacks is downloaded."""
    if os.path.isdir(model):
        return Path(model)
    if model.startswith(("/", ".", "~")):
        raise ConfigError(f"model: there is no folder {model}.")
    from huggingface_hub import snapshot_download

    folder = cached_folder(model, "config.json")  # a model that is in the cache needs no network
    if folder and any(folder.glob("tokenizer*")) and (not with_weights or has_weights(folder)):
        return folder
    patterns = [*_WITHOUT_WEIGHTS, "*.safetensors"] if with_weights else _WITHOUT_WEIGHTS
    try:
        return Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:
        cause = describe(error).splitlines()[0]
        raise ConfigError(
            f"model: {model!r} is not a folder, and cannot be downloaded as a hub id ({cause})."
        ) from None


def cached_folder(model: str, file: str) -> Path | None:
    """The hub cache's folder for `model`, if it has `file`."""
    from huggingface_hub import try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(model, file)
    except ValueError:  # not a well-formed hub id; the download says so
        return None
    return Path(cached).parent if isinstance(cached, str) else None


def inspect_model(model: str, makes_tokens: bool = True, overrides: Mapping[str, Any] | None = None) -> ModelFiles:
    """Reads the model's limits from its config, and takes its fingerprint. `overrides` is as for `read_config`."""
    if not makes_tokens:  # only the engine knows what such a model is
        return ModelFiles(folder=None, vocabulary=None, context=None, fingerprint=_fingerprint_of_any_model(model))
    folder = folder_of(model, with_weights=False)
    try:
        config = read_config(folder, overrides)
        context = context_of(config)
    except (OSError, ValueError, TypeError) as error:
        raise ConfigError(f"model: cannot read config.json in {folder}: {describe(error)}") from None
    fingerprint = model
    if os.path.isdir(model):
        fingerprint = _fingerprint((folder / "config.json").read_bytes(), sorted(folder.glob("*.safetensors")))
    vision, why_no_images = vision_of(folder)
    return ModelFiles(
        folder=str(folder),
        vocabulary=config.get("vocab_size"),
        context=context,
        fingerprint=fingerprint,
        quantization=_quantization_of(config, folder),
        tags=tags_of(folder),
        vision=vision,
        why_no_images=why_no_images,
    )


def read_config(folder: Path, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """config.json, with the keys of a multimodal model's `text_config` lifted to the top.

    `overrides` changes it as SGLang's `json_model_override_args` does.
    """
    config = json.loads((folder / "config.json").read_bytes())
    if not isinstance(config, dict):
        raise ValueError("not a JSON object")
    return _lifted(_overridden(config, overrides or {}))


def end_ids_of(folder: Path) -> frozenset[int]:
    """The tokens at which an engine ends a response, beside the tokenizer's own EOS."""
    configs = [read_config(folder)]
    if (folder / "generation_config.json").exists():
        configs.append(json.loads((folder / "generation_config.json").read_bytes()))
    ids: set[int | None] = set()
    for config in configs:
        ends = config.get("eos_token_id")
        ids.update(ends if isinstance(ends, list) else [ends])
    return frozenset(token for token in ids if token is not None)


def context_of(config: Mapping[str, Any]) -> int | None:
    """The most tokens that a model with this config.json takes, with RoPE scaling such as YaRN. None if unstated."""
    config = _lifted(config)
    stated: int | None = next((config[key] for key in _CONTEXT_KEYS if config.get(key)), None)
    rope = _rope_of(config)
    # Other kinds of scaling state the extended context, and so does Gemma 3.
    extends = rope["rope_type"] in ("yarn", "linear", "dynamic") and "gemma3" not in config.get("model_type", "")
    if not stated or not extends:
        return stated
    original = rope.get("original_max_position_embeddings") or stated
    return max(stated, int(original * float(rope.get("factor") or 1)))


def _lifted(config: Mapping[str, Any]) -> dict[str, Any]:
    return {**config, **(config.get("text_config") or {})}


def _rope_of(config: Mapping[str, Any]) -> dict[str, Any]:
    rope = {**(config.get("rope_scaling") or config.get("rope_parameters") or {})}
    return {"rope_type": rope.get("type", "default"), **rope}


def _overridden(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    changed = dict(config)
    for key, value in overrides.items():
        if key == "text_config" and isinstance(value, dict):
            changed[key] = {**(config.get(key) or {}), **value}
            if rope := next((value[name] for name in _ROPE_KEYS if name in value), None):
                changed[key] |= dict.fromkeys(_ROPE_KEYS, rope)
        elif key in _ROPE_KEYS:
            changed |= dict.fromkeys(_ROPE_KEYS, value and {**_rope_of(changed), **value})
        else:
            changed[key] = value
    return changed


def _quantization_of(config: Mapping[str, Any], folder: Path) -> str | None:
    if section := config.get("quantization_config") or config.get("compression_config"):
        return str(section.get("quant_method", "an unnamed method"))
    return "modelopt" if (folder / "hf_quant_config.json").exists() else None


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that the folder should have. Those that its index names may be missing."""
    index = folder / "model.safetensors.index.json"
    if index.exists():
        file_by_tensor = json.loads(index.read_bytes())["weight_map"]
        return [folder / name for name in sorted(set(file_by_tensor.values()))]
    return sorted(folder.glob("*.safetensors"))


def has_weights(folder: Path) -> bool:
    """Whether the folder has all of its weights."""
    files = weight_files(folder)
    return bool(files) and all(file.exists() for file in files)


def _fingerprint_of_any_model(model: str) -> str:
    if not os.path.isdir(model):
        return model
    files = sorted(path for path in Path(model).rglob("*") if path.is_file())
    return _fingerprint(b"", files) if files else model


def _fingerprint(config: bytes, weights: list[Path]) -> str:
    """Samples the weights, since reading them all would take minutes."""
    digest = hashlib.sha256(config)
    for path in weights:
        size = path.stat().st_size
        with path.open("rb") as file:
            for piece in range(_FINGERPRINT_PIECES):
                file.seek(size * piece // _FINGERPRINT_PIECES)
                digest.update(file.read(_FINGERPRINT_PIECE_BYTES))
    return digest.hexdigest()[:16]
