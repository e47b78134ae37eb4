"""Translates verl's config into the settings of the service that the adapter launches."""

import collections
import math
import os
import sys
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from rollout_service.errors import ConfigError
from rollout_service.trainers.verl.options import ROLLOUT, SECTION, changed_settings, plain, validates

Settings = dict[str, Any]
_KINDS = {"sglang": "sglang", "vllm": "vllm", "hf": "transformers"}
# Each engine's name for a key of verl's `rollout`. verl gives SGLang none of those that only vLLM has here.
_FLAGS = {
    "max_model_len": {"vllm": "max_model_len", "sglang": "context_length"},
    "max_num_seqs": {"vllm": "max_num_seqs", "sglang": "max_running_requests"},
    "enforce_eager": {"vllm": "enforce_eager", "sglang": "disable_cuda_graph"},
    "gpu_memory_utilization": {"vllm": "gpu_memory_utilization", "sglang": "mem_fraction_static"},
    "max_num_batched_tokens": {"vllm": "max_num_batched_tokens"},
    "enable_chunked_prefill": {"vllm": "enable_chunked_prefill"},
    "enable_prefix_caching": {"vllm": "enable_prefix_caching"},
}
_WHOLE_REWARD = ("reward", "seq_reward", "seq_final_reward")  # verl's names for it in `filter_groups.metric`
_REWARD_SECONDS = 300  # a process's first call also imports the function, which often imports verl and torch
# The keys that are read here, by section. A running service has its own values for them.
TRANSLATED = {
    "data": (
        *("train_files", "val_files", "train_max_samples", "val_max_samples", "prompt_key", "image_key", "shuffle"),
        *("seed", "max_prompt_length", "apply_chat_template_kwargs"),
    ),
    ROLLOUT: (*_FLAGS, "name", "nnodes", "dtype", "seed", "tensor_model_parallel_size", "engine_kwargs", "val_kwargs"),
    "reward": ("num_workers", "custom_reward_function", "reward_manager.name", "reward_kwargs"),
}


def service_settings(config: DictConfig, given: Settings, gpus: int) -> Settings:
    """Returns the service's settings: verl's, with the user's own laid over them. `gpus` is all that it may use."""
    data = config.data
    rollout = config.actor_rollout_ref.rollout
    derived: Settings = {
        "model": os.path.expanduser(config.actor_rollout_ref.model.path),
        "engine": _engine(config, given, gpus),
        "sampling": {
            **_sampling(rollout),
            "max_new_tokens": rollout.response_length,
            "routed_experts": rollout.enable_rollout_routing_replay,
        },
        "batch": {"groups": data.train_batch_size, "group_size": rollout.n},
        "shuffle": data.shuffle,
        "seed": rollout.seed if data.seed is None else data.seed,
        "filters": _group_filter(config),
    }
    own = dict(given)
    for key, make in {"prompts": _prompts, "evaluations": _evaluations if validates(config) else None}.items():
        if not isinstance(own.get(key), list):  # a mapping is for each of verl's files
            changes = own.pop(key, {})
            derived[key] = [_merged(entry, changes) for entry in make(config)] if make else []
    if config.distillation.enabled and "teachers" not in own:
        derived["teachers"] = [_teacher(config, derived["engine"]["kind"], on_gpus=bool(gpus))]
    if "rewards" not in own:
        derived["rewards"] = _rewards(config, scored_otherwise=bool(own.keys() & {"agent", "environment"}))
    return _merged(derived, own)


def teachers_of(config: DictConfig) -> list[DictConfig]:
    """Returns verl's teachers. The entry `teacher_model` is only a placeholder if there are others."""
    entries = config.distillation.teacher_models
    return [entry for name, entry in entries.items() if name != "teacher_model" or len(entries) == 1]


def teacher_gpus(config: DictConfig, given: Settings) -> int:
    """Returns the GPUs that the teacher takes: the user's own one, or else verl's."""
    if own := given.get("teachers"):
        entries = [each for each in ([own] if isinstance(own, dict) else own) if not each.get("urls")]
        return math.ceil(sum(each.get("replicas", 1) * each.get("gpus_per_replica", 1) for each in entries))
    distillation = config.distillation
    return int(distillation.n_gpus_per_node * distillation.nnodes) if distillation.enabled else 0


def _engine(config: DictConfig, settings: Settings, gpus: int) -> Settings:
    given = settings.get("engine", {})
    if "gpus" in given:
        raise ConfigError(
            f"Remove {SECTION}.settings.engine.gpus, since verl's Ray chooses the GPUs. "
            f"For their number, set {ROLLOUT}.nnodes=1 and {ROLLOUT}.n_gpus_per_node."
        )
    rollout = config.actor_rollout_ref.rollout
    name = OmegaConf.select(rollout, "name")
    kind = given.get("kind") or _KINDS.get(name)
    if not kind:
        raise ConfigError(f"Set {ROLLOUT}.name to one of {', '.join(_KINDS)}, which chooses the service's engine.")
    engine: Settings = {"kind": kind, **_lora(config)}
    if given.get("urls"):  # their owner has chosen the rest
        return engine
    engine["dtype"] = rollout.dtype
    if args := _engine_args(config, kind):
        engine["args"] = args
    if gpus:
        each = given.get("gpus_per_replica") or rollout.tensor_model_parallel_size
        left = gpus - teacher_gpus(config, settings)
        if left <= 0 or left % each:
            raise ConfigError(
                f"The engines have {max(left, 0)} GPUs, and each takes {each}. Set "
                f"{ROLLOUT}.tensor_model_parallel_size to a number that divides those, or leave them more GPUs."
            )
        engine |= {"gpus_per_replica": each, "replicas": int(left // each)}
    return engine


def _engine_args(config: DictConfig, kind: str) -> Settings:
    rollout = config.actor_rollout_ref.rollout
    changed = changed_settings(config, [ROLLOUT])
    if not rollout.nnodes:  # it is the share that a trainer on the same GPUs leaves, and ours have no trainer
        changed.pop(f"{ROLLOUT}.gpu_memory_utilization", None)
    args = {
        names[kind]: rollout[key] for key, names in _FLAGS.items() if kind in names and f"{ROLLOUT}.{key}" in changed
    }
    if config.actor_rollout_ref.model.trust_remote_code and kind != "transformers":
        args["trust_remote_code"] = True
    own = plain(rollout.engine_kwargs.get(kind) or {})
    return args | {key: value for key, value in own.items() if value is not None}


def _lora(config: DictConfig) -> Settings:
    model = config.actor_rollout_ref.model
    rank = model.lora.rank or model.lora_rank
    if model.lora.merge or not (rank or model.lora_adapter_path):
        return {}
    if not rank:
        raise ConfigError("Set actor_rollout_ref.model.lora_rank to the rank of the adapter in lora_adapter_path.")
    targets = plain(model.target_modules)  # by default "all-linear", as the service's
    return {"lora": {"max_rank": rank} | ({"target_modules": targets} if isinstance(targets, list) else {})}


def _sampling(section: DictConfig) -> Settings:
    return {"temperature": section.temperature, "top_p": section.top_p, "top_k": section.top_k}


def _prompts(config: DictConfig) -> list[Settings]:
    return _sets(config, "train")


def _evaluations(config: DictConfig) -> list[Settings]:
    chosen = config.actor_rollout_ref.rollout.val_kwargs
    return [entry | {"samples": chosen.n, "sampling": _sampling(chosen)} for entry in _sets(config, "val")]


def _sets(config: DictConfig, split: str) -> list[Settings]:
    """Returns a prompt set for each of verl's files of a split."""
    data = config.data
    files = plain(data[f"{split}_files"])
    paths = [Path(file).expanduser().absolute() for file in ([files] if isinstance(files, str) else files)]
    shared: Settings = {"prompt_field": data.prompt_key, "max_tokens": config.actor_rollout_ref.rollout.prompt_length}
    if data.image_key != "images":  # which is found unaided, and may be absent
        shared["image_field"] = data.image_key
    template_args = plain(data.apply_chat_template_kwargs)
    if template := config.actor_rollout_ref.model.custom_chat_template:
        template_args["chat_template"] = template
    if template_args:
        shared["chat_template_args"] = template_args
    if (limit := data[f"{split}_max_samples"]) > 0:
        if len(paths) > 1:
            raise ConfigError(f"data.{split}_max_samples works with one file, and data.{split}_files has {len(paths)}.")
        shared["limit"] = limit
    # verl's files are commonly gsm8k/test.parquet and math/test.parquet.
    stems = collections.Counter(path.stem for path in paths)
    names = [path.stem if stems[path.stem] == 1 else f"{path.parent.name}_{path.stem}" for path in paths]
    return [{"path": str(path), "name": name, **shared} for path, name in zip(paths, names, strict=True)]


def _rewards(config: DictConfig, *, scored_otherwise: bool) -> list[Settings]:
    """Returns verl's reward function, run in verl's own environment, and DAPO's penalty for length."""
    reward = config.reward
    custom = reward.custom_reward_function
    if reward.reward_manager.name not in ("naive", "dapo"):
        raise ConfigError(
            f"reward.reward_manager.name={reward.reward_manager.name}: the service scores as `naive` and `dapo` do. "
            f"Choose one of those, or give {SECTION}.settings.rewards."
        )
    rewards = []
    if custom.path or not scored_otherwise:
        module = custom.path or "pkg://verl.utils.reward_score"
        if not module.startswith("pkg://"):
            module = os.path.abspath(module.removeprefix("file://"))
        target = {
            "python": sys.executable,
            "import_path": [os.path.abspath(entry) for entry in sys.path],
            "module": module,
            "name": custom.name if custom.path else "default_compute_score",
            "kwargs": plain(custom.get("reward_kwargs") or {}),
        }
        rewards.append(
            {
                "function": "rollout_service.trainers.verl.reward:score",
                "args": {"target": target},
                "processes": max(reward.num_workers, 1),
                "timeout_seconds": _REWARD_SECONDS,
            }
        )
    overlong = OmegaConf.select(reward, "reward_kwargs.overlong_buffer_cfg")
    if reward.reward_manager.name == "dapo" and overlong and overlong.enable:
        args = {"max_tokens": reward.reward_kwargs.max_resp_len, "buffer_tokens": overlong.len}
        rewards.append({"function": "overlong_penalty", "args": args, "weight": overlong.penalty_factor})
    return rewards


def _group_filter(config: DictConfig) -> list[Settings]:
    chosen = config.algorithm.filter_groups
    args = {} if chosen.metric in _WHOLE_REWARD else {"score": chosen.metric}
    return [{"function": "nonzero_std", "args": args}] if chosen.enable else []


def _teacher(config: DictConfig, kind: str, *, on_gpus: bool) -> Settings:
    [theirs] = teachers_of(config)
    inference = theirs.get("inference", {})
    teacher = {"name": "teacher", "model": theirs.model_path, "kind": kind, "dtype": inference.get("dtype", "auto")}
    if on_gpus:  # verl's other settings for a teacher only tune its engine, which has its GPUs to itself here
        each = inference.get("tensor_model_parallel_size", 1)
        gpus = teacher_gpus(config, {})
        if not gpus or gpus % each:
            raise ConfigError(f"Set distillation.nnodes=1, and distillation.n_gpus_per_node to a multiple of {each}.")
        teacher |= {"gpus_per_replica": each, "replicas": gpus // each}
    return teacher


def _merged(base: Settings, changes: Settings) -> Settings:
    merged = dict(base)
    for key, value in changes.items():
        both_sections = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if both_sections else value
    return merged
