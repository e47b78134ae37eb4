"""Refuses, at the start of a run, the settings of TRL and of the service that cannot work together."""

import math
from collections.abc import Iterator

import trl

from rollout_service import ConfigError, Status

# The trainer's arguments whose work the service does.
_REFUSED_OPTIONS = ("reward_funcs", "train_dataset", "tools", "environment_factory", "rollout_func")


def check_fit(args: trl.GRPOConfig, status: Status, options: dict[str, object]) -> None:
    """Raises one `ConfigError` that names every setting to change."""
    if problems := [*_problems_of_trl(args, status, options), *_problems_of_the_service(args, status)]:
        raise ConfigError("\n".join(["This GRPOConfig does not fit the service.", *problems]))


def has_its_own_advantage(args: trl.GRPOConfig) -> bool:
    """Whether the `GRPOConfig` asks for other advantages than TRL's default, which is the service's too."""
    return (args.scale_rewards, args.multi_objective_aggregation) != ("group", "sum_then_normalize")


def _problems_of_trl(args: trl.GRPOConfig, status: Status, options: dict[str, object]) -> Iterator[str]:
    groups = status.batch_groups
    size = status.group_size
    if args.num_generations != size:
        yield f"Set num_generations={size}, or the service's batch.group_size={args.num_generations}."
    if args.generation_batch_size != groups * size:
        fits = _fitting_sizes(args, groups * size)
        yield (
            f"TRL generates {args.generation_batch_size} samples at a time, and the service {groups} groups of {size}. "
            f"Use {fits}, or the service's batch.groups={args.generation_batch_size // args.num_generations}."
        )
    temperature = status.temperature or 1  # greedy tokens have the log-probs of temperature 1
    if not status.mixes_temperatures and not math.isclose(args.temperature, temperature):
        yield f"Set temperature={temperature:g}, as the service samples, or log-probs would differ."
    length = status.max_new_tokens
    if args.loss_type == "dr_grpo" and args.max_completion_length != length:
        yield f"Set max_completion_length={length}, the service's sampling.max_new_tokens: dr_grpo divides by it."
    if args.max_steps < 1:
        yield "Set max_steps, since TRL has no dataset to count."
    given = {"use_vllm": args.use_vllm, "eval_strategy": args.eval_strategy != "no"}
    given |= {name: name in options for name in _REFUSED_OPTIONS}
    if names := [name for name, is_given in given.items() if is_given]:
        yield f"Leave out {', '.join(names)}: the service makes, scores and evaluates the samples."


def _problems_of_the_service(args: trl.GRPOConfig, status: Status) -> Iterator[str]:
    if status.mixes_temperatures:
        yield "The prompt sets differ in their sampling.temperature, and TRL has one for all. Give them the same."
    if status.routed_experts:
        yield "Remove the service's sampling.routed_experts, since TRL does not replay the routing."
    if status.teachers:
        yield f"Remove the service's teachers ({', '.join(status.teachers)}), since TRL's loss does not read them."
    only_centres = (args.scale_rewards, args.multi_objective_aggregation) == ("none", "sum_then_normalize")
    agrees = status.advantage == "normalized" or (only_centres and status.advantage == "mean")
    if has_its_own_advantage(args) and not agrees:
        yield (
            f"The service's `advantage: {status.advantage}` and TRL's scale_rewards or multi_objective_aggregation "
            "both choose the advantages. Leave one of them at its default."
        )


def _fitting_sizes(args: trl.GRPOConfig, samples: int) -> str:
    """Names the settings under which TRL would generate this many samples at a time."""
    if samples % args.world_size:
        return f"a number of processes that divides {samples}"
    share = samples // args.world_size
    per_device = math.gcd(share, args.per_device_train_batch_size)
    return f"per_device_train_batch_size={per_device}, gradient_accumulation_steps={share // per_device}"
