"""`python -m tests.miles.token_weights TRAINER CASES` prints how a trainer's own code weighs each token of a batch.

For each case's flags, the adapter's rows go through the trainer's conversion, its split by ranks and micro-batches, its
advantages and its policy loss. A table of log-probs by token id stands in for the model, and the ranks take turns.
"""

import argparse
import dataclasses
import importlib
import json
import pkgutil
import sys
import types
from unittest import mock

import ray
import torch

from rollout_service.trainers.slime.images import ImageInputs
from rollout_service.trainers.slime.layout import layout_for
from rollout_service.trainers.slime.rows import rows_of
from tests.miles.weighing import VOCABULARY, branched_batch
from tests.support.world import config_of


class Flags(argparse.Namespace):
    """The trainer's flags. Those that are not named here or in a case are off."""

    train_backend = "megatron"
    actor_num_nodes = actor_num_gpus_per_node = micro_batch_size = 1
    tensor_model_parallel_size = pipeline_model_parallel_size = context_parallel_size = 1
    rollout_batch_size = 2
    n_samples_per_prompt = 3
    global_batch_size = 6
    max_tokens_per_gpu = 12
    advantage_estimator = "grpo"
    rewards_normalization = grpo_std_normalization = True
    use_dynamic_global_batch_size = False
    loss_type = "policy_loss"
    qkv_format = "thd"
    eps_clip = eps_clip_high = 0.2
    kl_coef = entropy_coef = 0
    rollout_top_p = 1.0
    rollout_data_transport = "object-store"

    def __getattr__(self, name):
        return None


def parallel_sizes(args):
    ranks = args.actor_num_gpus_per_node // args.tensor_model_parallel_size // args.pipeline_model_parallel_size
    if args.train_backend == "fsdp":
        return {"dp_size": ranks}
    virtual = {"vpp_size": args.virtual_pipeline_model_parallel_size or 1}
    return {
        "dp_size": ranks,
        "cp_size": 1,
        "microbatch_group_size_per_vp_stage": args.pipeline_model_parallel_size,
    } | virtual


def function_at(path):
    return path and pkgutil.resolve_name(path)


def manager_of(package, args, rows):
    """The trainer's rollout manager outside Ray, with no engines."""
    manager = object.__new__(importlib.import_module(f"{package}.ray.rollout").RolloutManager.__ray_actor_class__)
    vars(manager).update(
        args=args,
        data_source=None,
        use_experimental_refactor=False,
        generate_rollout=lambda *_, **__: rows,
        train_parallel_config=parallel_sizes(args),
        custom_reward_post_process_func=function_at(args.custom_reward_post_process_path),
        custom_convert_samples_to_train_data_func=None,
    )
    return manager


class Slime:
    def __init__(self):
        self.mpu = mock.Mock(**{"get_context_parallel_world_size.return_value": 1})
        sys.modules["megatron.core"] = types.SimpleNamespace(mpu=self.mpu)
        sys.modules["megatron.core.packed_seq_params"] = types.SimpleNamespace(PackedSeqParams=object)
        sys.modules["slime.backends.megatron_utils.megatron_patch"] = mock.Mock()
        self.loss = self.policy_loss = importlib.import_module("slime.backends.megatron_utils.loss")

    def shards(self, args, rows):
        self.mpu.get_data_parallel_world_size.return_value = parallel_sizes(args)["dp_size"]
        manager = manager_of("slime", args, rows)
        samples, _ = manager._get_rollout_data(0)
        return [box.inner for box in manager._split_train_data_by_dp(manager._convert_samples_to_train_data(samples))]

    def losses(self, args, shard):
        from slime.backends.megatron_utils.data import get_data_iterator

        self.mpu.get_virtual_pipeline_model_parallel_world_size.return_value = None
        [batches] = get_data_iterator(shard)
        for step, (count, samples) in enumerate(
            zip(shard["num_microbatches"], shard["global_batch_sizes"], strict=True)
        ):
            for _ in range(count):
                batch = next_batch(batches, shard)
                yield step, self.loss.loss_function(args, batch, count, samples, torch.zeros(1))[0] / count


class Miles:
    """Miles 0.1.0."""

    def __init__(self):
        self.loss = importlib.import_module("miles.backends.training_utils.loss")
        self.policy_loss = importlib.import_module("miles.backends.training_utils.loss_hub.losses")

    def shards(self, args, rows):
        from miles.ray.rollout import train_data_conversion as conversion
        from miles.ray.rollout.rollout_data_conversion import postprocess_rollout_data

        samples, metadata = postprocess_rollout_data(args, rows, parallel_sizes(args))
        advantages = function_at(args.custom_reward_post_process_path)
        data = conversion.convert_samples_to_train_data(args, samples, metadata, None, advantages)
        store = types.SimpleNamespace(put=lambda value, value_spec: value)
        with mock.patch.object(conversion.object_store, "get_instance", return_value=store):
            return conversion.split_train_data_by_dp(args, data, parallel_sizes(args))

    def set_rank(self, args):
        from miles.backends.training_utils import parallel

        sizes = parallel_sizes(args)
        alone = types.SimpleNamespace(rank=0, size=1, group=torch.distributed.group.WORLD)
        state = {
            field.name: alone
            for field in dataclasses.fields(parallel.ParallelState)
            if field.type is parallel.GroupInfo
        }
        state["intra_dp"] = state["intra_dp_cp"] = types.SimpleNamespace(**vars(alone) | {"size": sizes["dp_size"]})
        parallel.set_parallel_state(parallel.ParallelState(**state))

    def losses(self, args, shard):
        from miles.backends.training_utils.data import get_data_iterator

        megatron = args.train_backend == "megatron"
        [batches], counts = get_data_iterator(args, None, shard)
        for step, count in enumerate(counts):
            options = {"num_rollouts": shard["num_rollouts"][step]} if "num_rollouts" in shard else {}
            for _ in range(count):
                batch = next_batch(batches, shard)
                loss, *_ = self.loss.loss_function(args, batch, count, torch.zeros(1), megatron, **options)
                yield step, loss / count if megatron else loss


class MilesFromPyPI(Miles):
    """miles-rl 0.0.2, which has its conversion in the rollout manager."""

    def __init__(self):
        for name in ("sglang.srt.constants", "miles.backends.sglang_utils.sglang_engine", "miles.utils.dumper_utils"):
            sys.modules[name] = mock.Mock()  # they need SGLang's dependencies
        self.loss = self.policy_loss = importlib.import_module("miles.backends.training_utils.loss")

    def shards(self, args, rows):
        manager = manager_of("miles", args, rows)
        samples, _ = manager._get_rollout_data(0)
        data = manager._convert_samples_to_train_data(samples)
        return [box.inner for box in manager._split_train_data_by_dp(data, parallel_sizes(args)["dp_size"])]


def next_batch(batches, shard):
    """The next micro-batch, with every column that has an entry for each row."""
    columns = [
        "tokens",
        "total_lengths",
        "response_lengths",
        "loss_masks",
        "rollout_mask_sums",
        "log_probs",
        "advantages",
    ]
    batch = batches.get_next(columns)
    whole = {name: shard[name] for name in ["dynamic_global_batch_size"] if name in shard}
    return batch | whole | {"unconcat_tokens": batch["tokens"]}


def weights_of(trainer, args):
    """Returns for each optimizer step the derivative of the loss by each token's log-prob, averaged over the ranks."""
    batch = {"groups": args.rollout_batch_size, "group_size": args.n_samples_per_prompt}
    config = config_of(model=args.hf_checkpoint, agent={"function": "mine.py:solve"}, **batch)
    no_images = ImageInputs(args, None)
    rows = rows_of(branched_batch(), layout_for(args, config), no_images, reward_key=None, teacher_column=None)
    shards = trainer.shards(args, rows)
    table = torch.zeros(VOCABULARY, requires_grad=True)

    def look_up(*_, unconcat_tokens, response_lengths, **__):
        found = [table[ids[-length:]] for ids, length in zip(unconcat_tokens, response_lengths, strict=True)]
        result = {"log_probs": found, "entropy": [torch.zeros_like(each) for each in found]}
        return (None, result) if isinstance(trainer, Slime) else result

    trainer.policy_loss.get_log_probs_and_entropy = look_up
    if isinstance(trainer, Miles):
        trainer.set_rank(args)
    steps = {}
    for shard in shards:
        for name in ("tokens", "loss_masks", "rollout_mask_sums"):
            if name in shard:
                shard[name] = [torch.as_tensor(each).long() for each in shard[name]]
        shard["total_lengths"] = [len(ids) for ids in shard["tokens"]]
        shard["log_probs"] = shard["rollout_log_probs"] = list(map(torch.as_tensor, shard["rollout_log_probs"]))
        trainer.loss.compute_advantages_and_returns(args, shard)
        for step, loss in trainer.losses(args, shard):
            steps[step] = steps.get(step, 0) + torch.autograd.grad(loss, table)[0] / len(shards)
    return [{token: weight for token, weight in enumerate(step.tolist()) if weight} for step in steps.values()]


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    torch.cuda.current_device = lambda: "cpu"
    ray.put = lambda value: value
    trainer = {"slime": Slime, "miles": Miles, "miles-rl": MilesFromPyPI}[sys.argv[1]]()
    print(json.dumps([weights_of(trainer, Flags(**flags)) for flags in json.loads(sys.argv[2])]))
