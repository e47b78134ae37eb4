"""The settings that a stored run depends on. Any other may change when it resumes."""

import math
from pathlib import Path

from rollout_service.config.schema import Config
from rollout_service.errors import ConfigError
from rollout_service.model.files import ModelFiles
from rollout_service.model.fingerprints import fingerprint_of_json

Identity = dict[str, str | int | float | bool | None]  # the keys are journalled, and shown to users
_STALENESS = "batch.max_staleness"
_WEIGHTS = "the model's weights"  # read more closely than for "model", and also for a hub id
_BEFORE_THESE_EXISTED: Identity = {"sampling.routed_experts": False, "teachers": None}
_FINGERPRINT_CHANGES = {
    "model": "its content differs",
    _WEIGHTS: "their files differ",
    "the tokenizer": "its files differ",
    "the chat template": "that of the model or of chat_template_args differs",
    "prompts": "its content differs, or an earlier release read other rows from it",
}


def identity_of(config: Config, model: ModelFiles, prompts: str, *, exporting: bool) -> Identity:
    """Describes the run by fingerprints, such as `prompts`, so that its files may move."""
    templates = [source.chat_template_args.get("chat_template") for source in config.prompts]
    return {
        "model": model.fingerprint,
        **({_WEIGHTS: fingerprint_of_json(model.watched)} if model.watched and model.folder else {}),
        "the tokenizer": model.tokenizer,
        "the chat template": fingerprint_of_json(sorted({str(each or model.template) for each in templates})),
        "prompts": prompts,
        "whether prompts have weights": config.prompts[0].weight is not None,
        "seed": config.seed,
        "shuffle": config.shuffle,
        "start_step": config.start_step,
        "batch.groups": config.batch.groups,
        "batch.group_size": config.batch.group_size,
        _STALENESS: config.batch.max_staleness,
        "sampling.temperature": _temperatures(config),
        "sampling.routed_experts": config.routed_experts,
        "teachers": ", ".join(sorted(teacher.name for teacher in config.teachers)) or None,
        "advantage": config.advantage.label + ("" if config.advantage.built_in else "()"),
        "--batches or --out": exporting,
    }


def check_same_run(stored: Identity, given: Identity, folder: Path) -> None:
    """Raises `ConfigError`, naming each setting that has changed and may not."""
    stored = _BEFORE_THESE_EXISTED | stored
    changed = [key for key in stored if key in given and stored[key] != given[key]]
    if _STALENESS in changed and _staleness_bound(given) > _staleness_bound(stored):
        changed.remove(_STALENESS)  # what met the old bound meets a looser one
    if "model" in changed and _WEIGHTS in changed:
        changed.remove(_WEIGHTS)  # it would say the same again
    if changed:
        changes = ", ".join(_describe_change(key, stored, given) for key in changed)
        raise ConfigError(
            f"The run stored in {folder} cannot go on with a change of {changes}. "
            "Restore the setting, or use a new run_dir."
        )


def _temperatures(config: Config) -> float | str:
    """Returns the training sets' temperatures, which queued batches must share with what the trainer is told."""
    if not config.mixes_temperatures:
        return config.temperature
    return ", ".join(f"{sampling.temperature:g}" for sampling in config.training_samplings)


def _describe_change(key: str, stored: Identity, given: Identity) -> str:
    if key in _FINGERPRINT_CHANGES:
        return f"{key} ({_FINGERPRINT_CHANGES[key]})"
    return f"{key} ({stored[key]} to {given[key]})"


def _staleness_bound(identity: Identity) -> float:
    bound = identity[_STALENESS]
    return math.inf if bound is None else float(bound)
