"""Makes the service's config from its file and the trainer's flags, and refuses what the two cannot do together."""

import argparse
import json

from rollout_service import ConfigError
from rollout_service.config.functions import AdvantageConfig
from rollout_service.config.loading import load_config
from rollout_service.config.schema import Config
from rollout_service.trainers.slime.framework import row_class

OUR_ADVANTAGES = "rollout_service.trainers.slime.sample_advantages"
# The service's settings that the trainer's flags override.
_FLAGS = {
    "model": "hf_checkpoint",
    "batch.groups": "rollout_batch_size",
    "batch.group_size": "n_samples_per_prompt",
    "sampling.temperature": "rollout_temperature",
    "sampling.top_p": "rollout_top_p",
    "sampling.top_k": "rollout_top_k",
    "sampling.max_new_tokens": "rollout_max_response_len",
    "sampling.stop": "rollout_stop",
    "sampling.stop_token_ids": "rollout_stop_token_ids",
}


def config_for(args: argparse.Namespace, path: str, engine_urls: list[str]) -> tuple[Config, list[str]]:
    """Returns the config at `path` as the trainer's flags change it, and those changes as key=value settings."""
    overrides = _overrides(args, engine_urls)
    config = load_config(path, overrides)
    if takes_our_advantages(args) and not _chooses_advantage(config):
        overrides.append(f"advantage={_advantage_rule(args)}")
        config = load_config(path, overrides)
    _check_config(config, args)
    return config, overrides


def takes_our_advantages(args: argparse.Namespace) -> bool:
    """Returns whether the trainer calls `sample_advantages`, instead of normalizing the rewards itself."""
    return getattr(args, "custom_reward_post_process_path", None) == OUR_ADVANTAGES


def check_top_p(args: argparse.Namespace) -> None:
    """Refuses top-p under slime, which trains on each token's top-p set and asserts that samples have it."""
    top_p = getattr(args, "rollout_top_p", None)
    if top_p not in (None, 1) and hasattr(row_class(), "rollout_top_p_token_ids"):
        raise ConfigError(
            f"With --rollout-top-p {top_p:g} this trainer needs each token's top-p set (rollout_top_p_token_ids), "
            "which the service does not keep. Use --rollout-top-p 1."
        )


def _check_config(config: Config, args: argparse.Namespace) -> None:
    """Refuses what the trainer's samples have no field for, or what its flags would undo."""
    if _chooses_advantage(config):
        _check_advantage(config, args)
    if config.routed_experts:
        _check_pauses(config, args)
    if len(config.teachers) > 1:
        raise ConfigError("This trainer takes the log-probs of one teacher. Remove the others from teachers.")
    if any(each.temperature != config.sampling.temperature for each in config.training_samplings):
        raise ConfigError("This trainer has one temperature, --rollout-temperature. Remove the prompt sets' own.")


def _chooses_advantage(config: Config) -> bool:
    """Returns whether the config has an `advantage` other than the default, which leaves the choice to the trainer."""
    return config.advantage.function != AdvantageConfig().function


def _check_advantage(config: Config, args: argparse.Namespace) -> None:
    rule = config.advantage.function
    if not config.advantage.built_in:
        raise ConfigError(
            f"advantage: {rule} may give a value for each turn, and this trainer takes one for each sequence. "
            "Remove `advantage`, and give the trainer a function of yours as --custom-reward-post-process-path."
        )
    has_a_function = getattr(args, "custom_reward_post_process_path", None)
    if not takes_our_advantages(args) and (has_a_function or rule != _advantage_rule(args)):
        raise ConfigError(
            f"advantage: this trainer computes advantages from the rewards, and by its flags they are not {rule}. "
            f"Remove `advantage`, or add --custom-reward-post-process-path {OUR_ADVANTAGES}."
        )


def _check_pauses(config: Config, args: argparse.Namespace) -> None:
    """Refuses routing replay if a request can outlast an update, which would compute its routing again."""
    cause = "a request outlasts an update, and its routed experts need not be those that its tokens were sampled with"
    if getattr(args, "train_backend", None) == "fsdp":
        if config.batch.max_staleness != 0:
            raise ConfigError(
                "Routing replay needs batch.max_staleness: 0 with the FSDP backend, which ignores "
                f"--pause-generation-mode. Otherwise {cause}."
            )
    elif (mode := getattr(args, "pause_generation_mode", "abort")) != "abort":  # slime has no such flag, and aborts
        raise ConfigError(f"Routing replay needs --pause-generation-mode abort. With {mode}, {cause}.")


def _advantage_rule(args: argparse.Namespace) -> str:
    """Returns the built-in `advantage` that the trainer's own normalization of the rewards amounts to."""
    estimator = getattr(args, "advantage_estimator", "grpo")
    centres = estimator in ("grpo", "gspo", "cispo", "reinforce_plus_plus_baseline")
    if not centres or not getattr(args, "rewards_normalization", True):
        return "none"
    scales = estimator != "reinforce_plus_plus_baseline" and getattr(args, "grpo_std_normalization", True)
    return "normalized" if scales else "mean"


def _overrides(args: argparse.Namespace, engine_urls: list[str]) -> list[str]:
    """The trainer's flags and engines, as key=value settings."""
    settings: dict[str, object] = {}
    for key, flag in _FLAGS.items():
        value = getattr(args, flag, None)
        if value is not None:
            settings[key] = value
    settings |= {"engine.kind": "sglang", "engine.urls": engine_urls, "engine.observe_only": True}
    if getattr(args, "use_rollout_routing_replay", False):
        settings["sampling.routed_experts"] = True
    if getattr(args, "colocate", False) or getattr(args, "offload_rollout", False):
        settings["batch.max_staleness"] = 0  # the engines have no memory while the trainer trains
    return [f"{key}={json.dumps(value)}" for key, value in settings.items()]
