"""Whether an attached server holds the run's model. Paths differ between machines, so files count before names."""

import json
import os
from pathlib import Path

from rollout_service.engines.tokens.backend import ServedModel
from rollout_service.model.files import folder_of, has_changed, has_weights, read_config, watched_in

_SHAPE_KEYS = (
    *("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "num_experts", "num_local_experts", "n_routed_experts"),
)


def other_architecture(served: ServedModel, model: str) -> str | None:
    """Returns the first difference between the server's architecture and that of `model`, or None."""
    path = served.path
    if path is None or path == model:
        return None
    folder = folder_of(model, with_weights=False)
    ours = read_config(folder)
    if _is_visible(path):
        theirs = read_config(Path(path))
        differing = (key for key in _SHAPE_KEYS if ours.get(key) and theirs.get(key) and ours[key] != theirs[key])
        return next((f"its {key} is {theirs[key]}, not {ours[key]}" for key in differing), None)
    whole = json.loads((folder / "config.json").read_bytes())  # a vision model has a type of its own there
    # A server renames the type of some models and the class of others, so either may match.
    same_class = served.architectures == whole.get("architectures")
    if served.model_type in (None, whole.get("model_type"), ours.get("model_type")) or same_class:
        return None
    return f"its model_type is {served.model_type}, not {whole.get('model_type')}"


def started_with(served: ServedModel, model: str) -> bool:
    """Whether the weights that the server read are those of `model`: by their files if both are here, else by name."""
    path = served.path
    if path is None or path == model:
        return True
    folder = folder_of(model, with_weights=False)
    if _is_visible(path) and has_weights(Path(path)) and has_weights(folder):
        return not has_changed(path, watched_in(folder))
    return _name_of(model) in (_name_of(path), _name_of(served.name or path))


def _is_visible(path: str) -> bool:
    return os.access(os.path.join(path, "config.json"), os.R_OK)


def _name_of(model: str) -> str:
    """Returns the last part of a folder or a hub id. The hub's cache has `models--ORG--NAME/snapshots/COMMIT`."""
    path = Path(model.lower())
    return path.parent.parent.name.rpartition("--")[2] if path.parent.name == "snapshots" else path.name
