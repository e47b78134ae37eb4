"""Finds the model's folder, and reads what the service needs to know from it without loading any weights."""

import json
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rollout_service.errors import ConfigError, describe
from rollout_service.images.vision import TEXT_ONLY, Vision, vision_of
from rollout_service.model.architecture import keeps_packed_apart, shares_prefixes
from rollout_service.model.fingerprints import (
    FileFingerprints,
    file_fingerprints,
    sampled_fingerprint,
    template_fingerprint,
    tokenizer_fingerprint,
)
from rollout_service.model.reasoning import Tags, tags_of

NO_LIMIT = 2**31  # in place of a vocabulary or a context that is not stated: all else is int32
_WITHOUT_WEIGHTS = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_OF_A_TOKENIZER = [*_WITHOUT_WEIGHTS, "tokenizer*", "vocab*", "*.spm", "*.codes", "additional_chat_templates/*"]
_MAX_TOKENIZER_FILE_BYTES = 2**27  # a larger one is data that only lies in the model's folder
_LOADED_BY_ENGINES = ["*.safetensors", "*.py"]  # the code runs only under `trust_remote_code`
ADAPTER_CONFIG = "adapter_config.json"
WEIGHTS_INDEX = "model.safetensors.index.json"
_FULL_WEIGHTS = ("model*.safetensors", "pytorch_model.bin", "pytorch_model-*.bin")
_DECIDE_WHAT_LOADS = {"config.json", "model.safetensors", WEIGHTS_INDEX, ADAPTER_CONFIG}  # also by being absent
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".npy", ".npz", ".msgpack", ".onnx")
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_sequence_length", "seq_length", "max_seq_len")
_MALFORMED = (OSError, ValueError, TypeError, LookupError, AttributeError)
_ROPE_KEYS = ("rope_parameters", "rope_scaling")  # transformers 5's name, and the earlier one


@dataclass(frozen=True)
class ModelFiles:
    """What the service knows of a model. One that makes no tokens has only fingerprints."""

    folder: str | None  # of the tokenizer
    vocabulary: int | None  # the number of token ids
    context: int | None  # in tokens
    fingerprint: str  # of a folder's content, or else the model's name
    watched: FileFingerprints = ()  # of the files that decide its weights, if this machine has them
    tokenizer: str = ""  # its fingerprint
    template: str = ""  # the fingerprint of its chat template
    packs: bool = False  # whether it keeps the sequences of a packed row apart
    shares: bool = False  # whether `token_logprobs` reads its shared prefixes once
    quantization: str | None = None  # the method, if the checkpoint is quantized or the engines quantize it
    attached: bool = False  # whether others start its servers, which may then have any context
    tags: Tags = field(default_factory=Tags)
    vision: Vision | None = None
    why_no_images: str = TEXT_ONLY  # if it has no `vision`


def folder_of(model: str, with_weights: bool) -> Path:
    """Returns the folder of `model`, which is a folder or a hub id. It downloads what the hub's cache lacks."""
    if os.path.isdir(model):
        return Path(model)
    if model.startswith(("/", ".", "~")):
        raise ConfigError(f"model: there is no folder {model}.")
    from huggingface_hub import snapshot_download

    folder = cached_folder(model, "config.json")  # a model that is in the cache needs no network
    if folder and not (any(folder.glob("tokenizer*")) and (not with_weights or has_weights(folder))):
        folder = None
    if folder and not (with_weights and _lacks_its_code(folder)):
        return folder
    patterns = [*_WITHOUT_WEIGHTS, *_LOADED_BY_ENGINES] if with_weights else _WITHOUT_WEIGHTS
    try:
        return Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:
        if folder:  # only its code is missing, which most engines do not need
            return folder
        cause = describe(error).splitlines()[0]
        raise ConfigError(
            f"model: {model!r} is not a folder, and cannot be downloaded as a hub id ({cause})."
        ) from None


def cached_folder(model: str, file: str) -> Path | None:
    """Returns the hub cache's folder for `model`, if it has `file`."""
    from huggingface_hub import try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(model, file)
    except ValueError:  # not a well-formed hub id; the download says so
        return None
    return Path(cached).parent if isinstance(cached, str) else None


def inspect_model(model: str, makes_tokens: bool = True, overrides: Mapping[str, Any] | None = None) -> ModelFiles:
    """Reads the model's limits from its config, and takes its fingerprint. `overrides` is as for `read_config`."""
    if not makes_tokens:
        return _inspect_any_model(model)
    folder = folder_of(model, with_weights=False)
    try:
        ambiguity = why_ambiguous(folder)
        is_whole = os.path.isdir(model) or has_weights(folder)  # an engine may yet add to the hub's cache
        watched = watched_in(folder) if is_whole else ()
    except _MALFORMED as error:
        raise ConfigError(f"model: cannot read the weights or {WEIGHTS_INDEX} in {folder}: {describe(error)}") from None
    if ambiguity:
        raise ConfigError(f"model: {ambiguity}")
    try:
        config = read_config(folder, overrides)
        context = context_of(config)
    except (OSError, ValueError, TypeError) as error:
        raise ConfigError(f"model: cannot read config.json in {folder}: {describe(error)}") from None
    tokenizer, template = _text_fingerprints(folder)
    stated = (folder / "config.json").read_bytes()
    fingerprint = model
    if os.path.isdir(model):
        fingerprint = sampled_fingerprint(stated, sorted(folder.glob("*.safetensors")))
    vision, why_no_images = vision_of(folder)
    return ModelFiles(
        folder=str(folder),
        vocabulary=config.get("vocab_size"),
        context=context,
        fingerprint=fingerprint,
        watched=watched,
        tokenizer=tokenizer,
        template=template,
        packs=keeps_packed_apart(json.loads(stated), _rope_of(config)),
        shares=shares_prefixes(json.loads(stated), _rope_of(config)),
        quantization=_quantization_of(config, folder),
        tags=tags_of(folder),
        vision=vision,
        why_no_images=why_no_images,
    )


def read_config(folder: Path, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Reads config.json, with the keys of a multimodal model's `text_config` lifted to the top.

    `overrides` has the changes that the engine's flags make to it.
    """
    config = json.loads((folder / "config.json").read_bytes())
    if not isinstance(config, dict):
        raise ValueError("not a JSON object")
    return _lifted(_overridden(config, overrides or {}))


def context_of(config: Mapping[str, Any]) -> int | None:
    """Returns a config.json's context in tokens, with RoPE scaling such as YaRN, or None if it states none."""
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
    """Lists the safetensors files that the folder should have. A file that its index names may be missing."""
    index = folder / WEIGHTS_INDEX
    if index.exists():
        file_by_tensor = json.loads(index.read_bytes())["weight_map"]
        return [folder / name for name in sorted(set(file_by_tensor.values()))]
    return sorted(folder.glob("*.safetensors"))


def why_ambiguous(folder: Path) -> str | None:
    """Says why engines and trainers would not all load the same model from this folder, if that is so."""
    if (folder / ADAPTER_CONFIG).exists():
        return (
            f"{folder} has a LoRA adapter ({ADAPTER_CONFIG}) where full weights are expected. transformers would add "
            "it to them, and an engine would not. Keep merged weights and an adapter in separate folders."
        )
    single = folder / "model.safetensors"
    if single.exists() and (folder / WEIGHTS_INDEX).exists() and weight_files(folder) != [single]:
        return (
            f"{folder} has both model.safetensors and an index of shards, as after two saves. transformers would "
            "load the first, and an engine the second. Remove the older one."
        )
    return None


def has_weights(folder: Path) -> bool:
    """Whether the folder has all of its weights."""
    files = weight_files(folder)
    return bool(files) and all(file.exists() for file in files)


def has_changed(model: str, watched: FileFingerprints) -> bool:
    """Whether an engine that loaded `model` now would get other weights than the run began with. It may block.

    A missing file does not count: it is not on this node, or the engine will fail to load it.
    """
    folder = Path(model) if os.path.exists(model) else cached_folder(model, "config.json")
    if not folder:
        return False
    now = file_fingerprints(folder, [name for name, _ in watched])
    return any(fingerprint and (name, fingerprint) not in watched for name, fingerprint in now)


def copy_tokenizer(folder: Path, copy: Path) -> None:
    """Copies the files that the tokenizer, its templates and the model's end tokens are read from."""
    for path in {path for pattern in _OF_A_TOKENIZER for path in folder.glob(pattern)}:
        if path.is_file() and os.access(path, os.R_OK) and path.stat().st_size <= _MAX_TOKENIZER_FILE_BYTES:
            target = copy / path.relative_to(folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)


def check_tokenizer(model: str, files: ModelFiles) -> None:
    """Raises `ConfigError` unless this node's `model` has the tokenizer and the template that the run began with."""
    folder = folder_of(model, with_weights=False)
    if _text_fingerprints(folder) != (files.tokenizer, files.template):
        raise ConfigError(f"model: the tokenizer or the chat template in {folder} is not the one the run began with.")


def _text_fingerprints(folder: Path) -> tuple[str, str]:
    try:
        return tokenizer_fingerprint(folder), template_fingerprint(folder)
    except _MALFORMED as error:
        raise ConfigError(f"model: cannot load a tokenizer from {folder}: {describe(error)}") from None


def full_weights_in(folder: Path) -> list[Path]:
    """Lists the files in which transformers would look for a whole model."""
    return sorted(path for pattern in _FULL_WEIGHTS for path in folder.glob(pattern))


def watched_in(folder: Path) -> FileFingerprints:
    """Takes a fingerprint of each file that decides which weights an engine loads from the folder."""
    weights = {path.name for path in (weight_files(folder) if has_weights(folder) else full_weights_in(folder))}
    return file_fingerprints(folder, sorted(weights | _DECIDE_WHAT_LOADS)) if weights else ()


def _inspect_any_model(model: str) -> ModelFiles:
    """Describes a model that makes no tokens. Only its engine knows what it is."""
    path = Path(model)
    files = sorted(each for each in path.rglob("*") if each.is_file()) if os.path.isdir(model) else []
    weights = [str(each.relative_to(path)) for each in files if each.suffix in _WEIGHT_SUFFIXES]
    return ModelFiles(
        folder=None,
        vocabulary=None,
        context=None,
        fingerprint=sampled_fingerprint(b"", files) if files else model,
        watched=file_fingerprints(path, [""] if os.path.isfile(model) else weights),
        packs=True,  # its samples are no rows of tokens
    )


def _lacks_its_code(folder: Path) -> bool:
    """Whether config.json names a module of the model's own that the folder does not have."""
    classes = [name for name in (read_config(folder).get("auto_map") or {}).values() if isinstance(name, str)]
    return any("--" not in name and not (folder / f"{name.partition('.')[0]}.py").exists() for name in classes)
