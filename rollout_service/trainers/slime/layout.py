"""Chooses how a sample of several sequences is given to the trainer, or refuses flags that would weigh it wrongly.

The trainer takes one row for each sequence. There are two ways to make a sample's rows count once:

- They share a `rollout_id`. The trainer keeps them in one optimizer step, and averages the loss over their tokens.
  slime does this, and Miles does on Megatron for a batch without images.
- Miles otherwise counts rows. It is then made to take one step on all the rows of a batch, and each row's advantage is
  scaled by its share of its sample's tokens.
"""

import argparse
import math
from dataclasses import dataclass

from rollout_service import ConfigError
from rollout_service.config.schema import Config
from rollout_service.images.vision import vision_of
from rollout_service.model.files import folder_of
from rollout_service.trainers.slime.flags import OUR_ADVANTAGES, takes_our_advantages
from rollout_service.trainers.slime.framework import is_miles, row_class

_CAUSE = "An agent's sample can have several sequences, which must count as one sample"
_ADD_OUR_ADVANTAGES = f"add --custom-reward-post-process-path {OUR_ADVANTAGES}"
# Parts of the loss that are not proportional to the advantage, so that scaling it cannot weigh them.
_UNSCALED = (
    "use_kl_loss",
    "kl_coef",
    "entropy_coef",
    "use_opd",
    "normalize_advantages",
    "custom_pg_loss_reducer_function_path",
)


@dataclass(frozen=True, kw_only=True)
class RowLayout:
    """How a batch's sequences become the trainer's rows. The defaults are for samples of one sequence."""

    step_samples: int  # in one optimizer step
    row_multiple: int = 1  # a step's rows are filled up to a multiple of this
    shares_ids: bool = False
    scales_advantages: bool = False


def layout_for(args: argparse.Namespace, config: Config) -> RowLayout:
    """Returns the layout for this trainer and its flags. Raises `ConfigError` with the flags that would give one."""
    samples = config.batch.groups * config.batch.group_size
    if not config.has_agent:
        return RowLayout(step_samples=samples)
    if _groups_by_id(args, config):
        layout = RowLayout(step_samples=args.global_batch_size, row_multiple=_row_multiple(args), shares_ids=True)
        changes = _changes_to_share_ids(args, samples)
    else:
        by_sample = not args.calculate_per_token_loss
        layout = RowLayout(step_samples=samples, row_multiple=_row_multiple(args), scales_advantages=by_sample)
        changes = _changes_to_count_rows(args)
    if getattr(args, "delay_split_train_data_by_dp", False):  # its ranks then cut the batch by rows
        changes.append("remove --delay-split-train-data-by-dp, and train from --ft-components")
    if args.log_passrate:  # it expects a row for each sample
        changes.append("remove --log-passrate")
    if changes:
        raise ConfigError(f"{_CAUSE}. For that, {'; '.join(changes)}.")
    return layout


def _groups_by_id(args: argparse.Namespace, config: Config) -> bool:
    """Returns whether the trainer honours `rollout_id` in every batch that this run can make."""
    has_ids = "rollout_id" in row_class().__dataclass_fields__
    if not is_miles():
        if not has_ids:
            raise ConfigError(f"{_CAUSE}. For that, use slime 0.3.1 or later.")
        return True
    if not has_ids or args.train_backend != "megatron" or args.use_dynamic_global_batch_size:
        return False
    vision, _ = vision_of(folder_of(config.model, with_weights=False))
    return vision is None


def _changes_to_share_ids(args: argparse.Namespace, samples: int) -> list[str]:
    changes = []
    if samples % args.global_batch_size:  # the rest would not be trained
        changes.append(f"set --global-batch-size to {samples}, or to a divisor of it")
    # Given more rows than samples, slime's own normalization takes the whole batch for one group.
    if not is_miles() and not args.custom_reward_post_process_path:
        changes.append(_ADD_OUR_ADVANTAGES)
    return changes


def _changes_to_count_rows(args: argparse.Namespace) -> list[str]:
    changes = []
    if not args.use_dynamic_global_batch_size:
        changes.append("add --use-dynamic-global-batch-size, with --use-dynamic-batch-size and --max-tokens-per-gpu")
    if not takes_our_advantages(args):
        changes.append(_ADD_OUR_ADVANTAGES)
    if args.custom_convert_samples_to_train_data_path:  # Miles then calls no function for the advantages
        changes.append("remove --custom-convert-samples-to-train-data-path")
    unscaled = [f"--{name.replace('_', '-')}" for name in _UNSCALED if getattr(args, name, None)]
    if args.advantage_estimator not in ("grpo", "gspo"):
        unscaled.append(f"--advantage-estimator {args.advantage_estimator}")
    if args.loss_type != "policy_loss":
        unscaled.append(f"--loss-type {args.loss_type}")
    if unscaled and not args.calculate_per_token_loss:
        changes.append(f"add --calculate-per-token-loss, or remove {' and '.join(unscaled)}")
    return changes


def _row_multiple(args: argparse.Namespace) -> int:
    """Returns the number of rows that gives every rank equally many whole micro-batches."""
    sizes = [getattr(args, f"{kind}_parallel_size", 1) for kind in ("tensor_model", "pipeline_model", "context")]
    rows: int = args.actor_num_nodes * args.actor_num_gpus_per_node // math.prod(sizes)
    if (getattr(args, "virtual_pipeline_model_parallel_size", None) or 1) > 1:
        rows *= getattr(args, "microbatch_group_size_per_vp_stage", None) or args.pipeline_model_parallel_size
    if not args.use_dynamic_batch_size:
        rows *= args.micro_batch_size
    return rows
