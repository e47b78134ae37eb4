"""Keeps verl from taking each sequence for a sample, in its advantages and in its mini-batches."""

import collections
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
import transfer_queue as tq
from omegaconf import DictConfig
from tensordict import TensorDict
from verl import DataProto
from verl.trainer.ppo.padding_utils import upsample_batch_to_divisible_size
from verl.trainer.ppo.ray_trainer import apply_kl_penalty, compute_advantage
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_add_to_batch
from verl.utils.seqlen_balancing import calculate_workload, get_seqlen_balanced_partitions
from verl.workers.utils.padding import response_to_nested

from rollout_service.records import Metrics
from rollout_service.trainers.verl.rows import nested, scores_on

Meta = Any  # TransferQueue's `KVBatchMeta`: the keys and tags of rows, without their tensors
_ESTIMATED_FROM = ("response_mask", "rollout_log_probs", "old_log_probs", "ref_log_prob")


def estimate_by_sample(batch: Meta, algorithm: DictConfig, kl_control: object | None) -> Metrics:
    """Does the work of verl's `_compute_advantage` on whole samples, each with its sequences joined into one row.

    So every estimator, and every correction for staleness, sees a sample once. `kl_control` is verl's, if the reward
    has a KL penalty.
    """
    by_sample = _grouped(sorted(batch.keys, key=lambda key: int(key.rpartition("_")[2])), parts=2)
    keys = [key for rows in by_sample.values() for key in rows]
    rows = tq.kv_batch_get(keys, batch.partition_id, select_fields=[*_ESTIMATED_FROM, "rm_scores"])
    row_offsets = rows["response_mask"].offsets()
    first_rows = torch.tensor([0, *map(len, by_sample.values())]).cumsum(0)
    samples = _cut_anew({name: rows[name] for name in _ESTIMATED_FROM if name in rows}, row_offsets[first_rows])
    mask = samples["response_mask"]
    rewards = np.add.reduceat(rows["rm_scores"].values().numpy(), row_offsets[:-1].numpy())[first_rows[:-1].numpy()]
    samples["token_level_scores"] = scores_on(rewards.tolist(), mask)
    groups = np.array([sample.partition("_")[0] for sample in by_sample], object)
    data, changed, metrics = _estimated(DataProto(samples.to_padded_tensor(), {"uid": groups}), algorithm, kl_control)
    fields = {name: response_to_nested(data.batch[name], mask) for name in changed}
    tq.kv_batch_put(keys, batch.partition_id, fields=_cut_anew(fields, row_offsets))
    return metrics


def _estimated(data: Any, algorithm: DictConfig, kl_control: object | None) -> tuple[Any, list[str], Metrics]:
    """Applies verl's penalty, correction and estimator. Returns the data, the fields that changed, and metrics."""
    changed = ["advantages", "returns"]
    metrics: Metrics = {}
    data.batch["token_level_rewards"] = data.batch["token_level_scores"]
    if kl_control:
        data, metrics = apply_kl_penalty(data, kl_control, algorithm.kl_penalty)
        changed.append("token_level_rewards")
    correction = algorithm.rollout_correction
    if not correction.bypass_mode:
        data, of_the_correction = compute_rollout_correction_and_add_to_batch(data, correction)
        metrics |= of_the_correction
        changed += ["response_mask"] if correction.rollout_rs else []
        changed += ["rollout_is_weights"] if correction.rollout_is else []
    options = {name: algorithm[name] for name in ("gamma", "lam", "norm_adv_by_std_in_grpo")}
    return compute_advantage(data, algorithm.adv_estimator, config=algorithm, **options), changed, metrics


def in_mini_batches(batch: Meta, *, groups: int, ranks: int, unit: int, filler_token: int) -> tuple[Meta, int]:
    """Orders the rows so that each mini-batch has that many whole groups, however many sequences those have.

    verl gives each rank an equal run of the rows, which the rank cuts into equal mini-batches. So every mini-batch is
    padded to one size, of which a rank's share is a multiple of `unit`. Returns the rows, and that size.
    """
    by_group = list(_grouped(batch.keys, parts=1).values())
    parts = [[key for keys in by_group[at : at + groups] for key in keys] for at in range(0, len(by_group), groups)]
    share = -(-max(map(len, parts)) // (ranks * unit)) * unit
    by_rank: list[list[tuple[str, Any]]] = [[] for _ in range(ranks)]
    for keys in parts:
        part = upsample_batch_to_divisible_size(batch.select_keys(keys), share * ranks, filler_token)
        work = calculate_workload(torch.tensor([tag["seq_len"] for tag in part.tags]))
        for rows, chosen in zip(by_rank, get_seqlen_balanced_partitions(work, ranks, equal_size=True), strict=True):
            rows += [(part.keys[index], part.tags[index]) for index in chosen]
    ordered = dict(row for rows in by_rank for row in rows)
    meta = tq.KVBatchMeta(list(ordered), list(ordered.values()), batch.partition_id, extra_info=batch.extra_info)
    return meta, share * ranks


def _grouped(keys: Iterable[str], *, parts: int) -> dict[str, list[str]]:
    """Collects keys by their beginning: one part names the group, and two name the sample."""
    grouped = collections.defaultdict(list)
    for key in keys:
        grouped["_".join(key.split("_")[:parts])].append(key)
    return grouped


def _cut_anew(fields: Mapping[str, Any], offsets: torch.Tensor) -> TensorDict:
    """Cuts the tokens of nested tensors into rows at other offsets, without a copy."""
    cut = {name: nested(each.values(), offsets) for name, each in fields.items()}
    return TensorDict(cut, batch_size=[len(offsets) - 1])
