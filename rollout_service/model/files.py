"""Finds the model's folder, and reads what the service needs to know from it without loading any weights."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollout_service.errors import ConfigError, describe

_WITHOUT_WEIGHTS = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]


@dataclass(frozen=True)
class ModelFiles:
    folder: str | None  # of the tokenizer
    vocabulary: int | None
    context: int | None
    fingerprint: str


def folder_of(model: str, with_weights: bool) -> Path:
    if os.path.isdir(model):
        return Path(model)
    if model.startswith(("/", ".", "~")):
        raise ConfigError(f"model: there is no folder {model}.")
    from huggingface_hub import snapshot_download

    folder = cached_folder(model, "config.json")  # a model that is in the cache needs no network
    if folder and any(folder.glob("tokenizer*")) and (not with_weights or has_weights(folder)):
        return folder
    try:
        patterns = _WITHOUT_WEIGHTS + ["*.safetensors"] * with_weights
        return Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:
        cause = describe(error).splitlines()[0]
        raise ConfigError(
            f"model: {model!r} is not a folder, and cannot be downloaded as a hub id ({cause})."
        ) from None


def cached_folder(model: str, file: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(model, file)
    except ValueError:  # not a well-formed hub id; the download says so
        return None
    return Path(cached).parent if isinstance(cached, str) else None


def inspect_model(model: str, makes_tokens: bool = True) -> ModelFiles:
    if not makes_tokens:  # only the engine knows what such a model is
        files = sorted(filter(Path.is_file, Path(model).rglob("*"))) if os.path.isdir(model) else None
        return ModelFiles(None, None, None, _fingerprint(b"", files) if files else model)
    folder = folder_of(model, with_weights=False)
    try:
        config = read_config(folder)
    except (OSError, ValueError) as error:
        raise ConfigError(f"model: cannot read config.json in {folder}: {describe(error)}") from None
    context = config.get("max_position_embeddings") or config.get("n_positions")
    fingerprint = model
    if os.path.isdir(model):
        fingerprint = _fingerprint((folder / "config.json").read_bytes(), sorted(folder.glob("*.safetensors")))
    return ModelFiles(str(folder), config.get("vocab_size"), context, fingerprint)


def read_config(folder: Path) -> dict[str, Any]:
    config = json.loads((folder / "config.json").read_bytes())
    if not isinstance(config, dict):
        raise ValueError("not a JSON object")
    return {**config, **(config.get("text_config") or {})}


def weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if index.exists():
        return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    return sorted(folder.glob("*.safetensors"))


def has_weights(folder: Path) -> bool:
    files = weight_files(folder)
    return bool(files) and all(file.exists() for file in files)


def _fingerprint(config: bytes, weights: list[Path]) -> str:
    """Samples the weights, since reading them all would take minutes."""
    digest = hashlib.sha256(config)
    for path in weights:
        with path.open("rb") as file:
            for sixteenth in range(16):
                file.seek(path.stat().st_size * sixteenth // 16)
                digest.update(file.read(4096))
    return digest.hexdigest()[:16]
