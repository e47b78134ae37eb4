"""Keeps verl from taking each sequence for a sample, in its advantages and in its mini-batches."""

import collections
from collections.abc import Callable, Iterable
from typing import Any

import torch
import transfer_queue as tq
from tensordict import NonTensorStack, TensorDict
from verl.trainer.ppo.padding_utils import upsample_batch_to_divisible_size
from verl.utils.seqlen_balancing import calculate_workload, get_seqlen_balanced_partitions

from rollout_service.trainers.verl.rows import scores_on

Meta = Any  # TransferQueue's `KVBatchMeta`: the keys and tags of rows, without their tensors
_JOINED = "rollout_service_samples"  # a partition of TransferQueue
_ESTIMATED_FROM = ("response_mask", "rollout_log_probs", "old_log_probs", "ref_log_prob")
_ESTIMATED = ("advantages", "returns", "token_level_rewards", "response_mask", "rollout_is_weights")


def estimate_by_sample(batch: Meta, estimate: Callable[[Meta], object]) -> None:
    """Runs verl's `estimate` on one row for each sample, with its sequences joined, and gives each row its part.

    So every estimator, and every correction for staleness, sees a sample once.
    """
    by_sample = _grouped(sorted(batch.keys, key=lambda key: int(key.rpartition("_")[2])), parts=2)
    keys = [key for rows in by_sample.values() for key in rows]
    data = tq.kv_batch_get(keys, batch.partition_id, select_fields=[*_ESTIMATED_FROM, "rm_scores"])
    row_offsets = data["response_mask"].offsets()
    first_rows = torch.tensor([0, *map(len, by_sample.values())]).cumsum(0)
    joined = _cut_anew(data, _ESTIMATED_FROM, row_offsets[first_rows])
    scores = data["rm_scores"].unbind()
    joined["rm_scores"] = scores_on([scores[row].sum().item() for row in first_rows[:-1]], joined["response_mask"])
    joined["uid"] = NonTensorStack(*(sample.partition("_")[0] for sample in by_sample))
    samples = [f"{sample}_0" for sample in by_sample]
    estimate(tq.kv_batch_put(samples, _JOINED, fields=joined))
    estimated = tq.kv_batch_get(samples, _JOINED, select_fields=list(_ESTIMATED))
    tq.kv_batch_put(keys, batch.partition_id, fields=_cut_anew(estimated, _ESTIMATED, row_offsets))
    tq.kv_clear(samples, _JOINED)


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


def _cut_anew(data: TensorDict, names: Iterable[str], offsets: torch.Tensor) -> TensorDict:
    """Returns those of the named fields that `data` has, with their tokens cut into rows at other offsets."""
    present = [name for name in names if name in data]
    fields = {name: torch.nested.nested_tensor_from_jagged(data[name].values(), offsets) for name in present}
    return TensorDict(fields, batch_size=[len(offsets) - 1])
