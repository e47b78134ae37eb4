"""Refuses, before any model is loaded, what the adapter cannot honour and what does not fit the service."""

import math
from collections.abc import Iterable, Iterator, Mapping

from omegaconf import DictConfig, OmegaConf

from rollout_service.errors import ConfigError
from rollout_service.records import Status
from rollout_service.trainers.verl.options import ROLLOUT, SECTION, changed_settings, is_under, validates
from rollout_service.trainers.verl.settings import TRANSLATED, teachers_of

_ACTOR = "actor_rollout_ref.actor"
_MODEL = "actor_rollout_ref.model"
# The sections of verl's config that describe the work which the service takes over.
_TAKEN_OVER = ("data", ROLLOUT, "reward", "trainer.v1.sampler", "skip")
# Keys that are compared with the service's own, or that are for the trainer.
_KEPT = {
    "data": ("train_batch_size", "max_response_length"),
    ROLLOUT: (
        *("n", "temperature", "top_p", "top_k", "enable_rollout_routing_replay", "moe_load_balance_metrics_interval"),
        *("log_prob_micro_batch_size", "log_prob_micro_batch_size_per_gpu", "calculate_log_probs", "layered_summon"),
    ),
}
# Keys that only tune verl's own data loader, engine processes and weight transfer, and change no sample.
# verl 0.9.1 does not read `truncation`, and the service always skips a prompt that is too long.
_WITHOUT_EFFECT = {
    "data": (
        *("use_shm", "gen_batch_size", "val_batch_size", "validation_shuffle", "dataloader_num_workers"),
        *("filter_overlong_prompts_workers", "return_raw_chat", "return_raw_input_ids", "return_full_prompt"),
        *("trust_remote_code", "image_patch_size", "truncation", "filter_overlong_prompts"),
    ),
    ROLLOUT: (
        *("mode", "free_cache_engine", "load_format", "multi_stage_wake_up", "disable_log_stats", "layer_name_map"),
        *("checkpoint_engine", "agent.num_workers", "skip_tokenizer_init"),
    ),
}
_OWN_SETTINGS = f"{SECTION}.settings"
# What to use in place of a feature that the service does in its own way.
_INSTEAD = {
    f"{ROLLOUT}.multi_turn": f"Give the tools as {_OWN_SETTINGS}.environment.",
    f"{ROLLOUT}.agent": f"Give the agent as {_OWN_SETTINGS}.agent.",
    ROLLOUT: f"Give an engine's own flags as {_OWN_SETTINGS}.engine.args.",
    "reward": f"Give such a reward as {_OWN_SETTINGS}.rewards.",
    "trainer.v1.sampler": f"Bound staleness with {_OWN_SETTINGS}.batch.max_staleness.",
    "trainer": "The service's status page and history have the samples of every evaluation.",
    # verl accepts these old names, and its present trainer ignores them.
    "custom_reward_function": "Write reward.custom_reward_function.",
    "reward_model": "Write it under `reward`.",
}
_ALSO_REFUSED = (
    *("trainer.log_val_generations", "trainer.validation_data_dir", "custom_reward_function", "reward_model"),
    *(f"{_MODEL}.tokenizer_path", f"{_MODEL}.mtp.enable_rollout", f"{_ACTOR}.qat.enable"),
    *(f"{_ACTOR}.fsdp_config.qat.enable", f"{_ACTOR}.megatron.qat.enable"),
)
_SAMPLED_TOKEN_LOSSES = ("kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3")  # they need no top-k of the teacher
_LOSSES_BY_ROW = ("gspo", "sapo", "geo_mean")  # each takes a mean over a row's tokens


def refuse_unsupported(config: DictConfig) -> None:
    """Raises one `ConfigError` that names each of verl's settings which no service could honour."""
    known = [*_dotted(TRANSLATED), *_dotted(_KEPT), *_dotted(_WITHOUT_EFFECT)]
    problems = []
    for key in changed_settings(config, [*_TAKEN_OVER, *_ALSO_REFUSED]):
        if not is_under(key, known):
            instead = next((advice for section, advice in _INSTEAD.items() if is_under(key, [section])), "")
            problems.append(f"Remove {key}. {instead}".strip())
    if config.distillation.enabled:
        if config.distillation.distillation_loss.loss_mode not in _SAMPLED_TOKEN_LOSSES:
            modes = ", ".join(_SAMPLED_TOKEN_LOSSES)
            problems.append(
                f"A teacher gives no top-k. Set distillation.distillation_loss.loss_mode to one of {modes}."
            )
        if len(teachers_of(config)) > 1:
            problems.append("Leave one teacher in distillation.teacher_models, since every sample goes to it.")
    if config.algorithm.adv_estimator in ("remax", "gdpo"):
        problems.append(f"algorithm.adv_estimator={config.algorithm.adv_estimator} needs fields that batches lack.")
    _raise("The rollout service cannot honour these settings of verl.", problems)


def left_to_the_service(config: DictConfig) -> list[str]:
    """Returns the settings that the user has given verl, and for which a running service has its own."""
    return [key for key in changed_settings(config, _TAKEN_OVER) if is_under(key, _dotted(TRANSLATED))]


def refuse_misfit(config: DictConfig, status: Status, *, has_critic: bool) -> None:
    """Raises one `ConfigError` that names each setting in which verl and the service differ, and what would fit."""
    problems = [*_disagreements(config, status), *_lacks(config, status)]
    if status.has_agent:
        problems += _against_several_sequences(config, has_critic=has_critic)
    _raise("verl's config does not fit the rollout service.", problems)


def takes_our_advantages(status: Status) -> bool:
    """Whether the service's config chooses the advantages. By default verl's estimator does."""
    return status.advantage != "normalized"


def _disagreements(config: DictConfig, status: Status) -> Iterator[str]:
    rollout = config.actor_rollout_ref.rollout
    top_k = rollout.top_k if rollout.top_k > 0 else -1
    # verl's key and value, and the service's.
    pairs = [
        ("data.train_batch_size", config.data.train_batch_size, "batch.groups", status.batch_groups),
        (f"{ROLLOUT}.n", rollout.n, "batch.group_size", status.group_size),
        (f"{ROLLOUT}.temperature", rollout.temperature, "sampling.temperature", status.temperature),
    ]
    # The trainer does not use these, so verl's default is no wish of the user's.
    if_given = [
        (f"{ROLLOUT}.top_p", rollout.top_p, "sampling.top_p", status.top_p),
        (f"{ROLLOUT}.top_k", top_k, "sampling.top_k", status.top_k or -1),
        ("data.max_response_length", rollout.response_length, "sampling.max_new_tokens", status.max_new_tokens),
    ]
    changed = changed_settings(config, ["data", ROLLOUT])
    for their_key, theirs, our_key, ours in pairs + [pair for pair in if_given if pair[0] in changed]:
        if not math.isclose(theirs, ours):
            yield f"Set {their_key}={ours:g}, or the service's {our_key}={theirs:g}."
    if status.mixes_temperatures or not status.temperature:
        yield "verl divides the logits by one temperature. Give all the service's prompt sets the same, above 0."
    algorithm = config.algorithm
    is_plain_grpo = algorithm.adv_estimator == "grpo" and not algorithm.use_kl_in_reward
    only_centres = not algorithm.norm_adv_by_std_in_grpo
    if takes_our_advantages(status) and (not is_plain_grpo or (only_centres and status.advantage != "mean")):
        yield (
            f"The service's `advantage` is {status.advantage}, and verl's `algorithm` chooses other advantages. Remove "
            "`advantage`, or set algorithm.adv_estimator=grpo without use_kl_in_reward or norm_adv_by_std_in_grpo."
        )


def _lacks(config: DictConfig, status: Status) -> Iterator[str]:
    """Yields what one side has turned on, and the other has not."""
    strategy = config.actor_rollout_ref.actor.strategy
    replays = OmegaConf.select(config, f"{_ACTOR}.{strategy}.router_replay.mode") == "R3"
    wants_routing = bool(config.actor_rollout_ref.rollout.enable_rollout_routing_replay or replays)
    if wants_routing != status.routed_experts:
        yield (
            f"Turn on both {ROLLOUT}.enable_rollout_routing_replay and the service's sampling.routed_experts, "
            "or neither."
        )
    if len(status.teachers) != (1 if config.distillation.enabled else 0):
        yield (
            f"The service has {len(status.teachers)} teachers. verl takes one with distillation.enabled=true, "
            "and none without."
        )
    if config.algorithm.filter_groups.enable and not status.filters:
        yield "algorithm.filter_groups is on. Turn it off, or give the service `filters: [nonzero_std]`."
    if validates(config) and not status.evaluation_sets:
        yield "Give the service `evaluations`, or set trainer.val_before_train=false and trainer.test_freq=-1."


def _against_several_sequences(config: DictConfig, *, has_critic: bool) -> Iterator[str]:
    """Yields the settings under which a sample of several sequences would not count as one."""
    actor = config.actor_rollout_ref.actor
    cause = "An agent's sample may have several sequences"
    if actor.loss_agg_mode == "seq-mean-token-mean":
        yield f"{cause}, and each would weigh as much as a sample. Set {_ACTOR}.loss_agg_mode=token-mean."
    if actor.policy_loss.loss_mode in _LOSSES_BY_ROW:
        yield f"{cause}, and this loss would take each for a sample. Set {_ACTOR}.policy_loss.loss_mode=vanilla."
    if has_critic:
        yield f"{cause}, whose values a critic cannot join. Set algorithm.adv_estimator=grpo."


def _dotted(keys: Mapping[str, Iterable[str]]) -> list[str]:
    return [f"{section}.{key}" for section, each in keys.items() for key in each]


def _raise(headline: str, problems: list[str]) -> None:
    if problems:
        raise ConfigError("\n".join([headline, *problems]))
