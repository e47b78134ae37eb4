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
    folder: str
    vocabulary: int | None
    context: int | None
    fingerprint: str


def folder_of(model: str, with_weights: bool) -> Path:
    if os.path.isdir(model):
        return Path(model)
    if model.startswith(("/", ".", "~")):
        raise ConfigError(f"model: there is no folder {model}.")
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    # A model that is in the cache needs no network.
    if isinstance(cached := _quietly(try_to_load_from_cache, model, "config.json"), str):
        folder = Path(cached).parent
        if any(folder.glob("tokenizer*")) and (not with_weights or has_weights(folder)):
            return folder
    try:
        patterns = _WITHOUT_WEIGHTS + ["*.safetensors"] * with_weights
        return Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:
        cause = describe(error).splitlines()[0]
        raise ConfigError(
            f"model: {model!r} is not a folder, and cannot be downloaded as a hub id ({cause})."
        ) from None


def inspect_model(model: str) -> ModelFiles:
    folder = folder_of(model, with_weights=False)
    try:
        config = read_config(folder)
    except (OSError, ValueError) as error:
        raise ConfigError(f"model: cannot read config.json in {folder}: {describe(error)}") from None
    context = config.get("max_position_embeddings") or config.get("n_positions")
    fingerprint = _fingerprint(folder) if os.path.isdir(model) else model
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


def _quietly(look_up: Any, *args: str) -> Any:
    try:
        return look_up(*args)
    except ValueError:  # not a well-formed hub id; the download says so
        return None


def _fingerprint(folder: Path) -> str:
    """Samples the weights, since reading them all would take minutes."""
    digest = hashlib.sha256((folder / "config.json").read_bytes())
    for path in sorted(folder.glob("*.safetensors")):
        with path.open("rb") as file:
            for sixteenth in range(16):
                file.seek(path.stat().st_size * sixteenth // 16)
                digest.update(file.read(4096))
    return digest.hexdigest()[:16]
