"""Trees of sequences, the micro-batches that are cut from them, and ranks that get whole groups."""

import itertools
import random

import numpy as np
import pytest

from rollout_service import InvalidRequest, prefixes
from rollout_service.client.micro_batches import plan_shared
from rollout_service.prefixes import prefix_tree
from tests.support.trees import batch_of, client_of, ids_of, prefixes_of, random_groups, sequence_of, sequences_of

_fresh = itertools.count(1000)


def new(tokens):
    """Ids that no other call gives."""
    return list(itertools.islice(_fresh, tokens))


def group_of(prompt, responses):
    return [[sequence_of(prompt, new(tokens))] for tokens in responses]


def tokens_read(batch, max_tokens, **options):
    return [each["input_ids"].shape[1] for each in batch.micro_batches(max_tokens, share_prefixes=True, **options)]


def unfolded(tensors):
    """Each sequence's sample, ids, positions and loss values."""
    index = tensors["token_index"][0] if "token_index" in tensors else slice(None)
    columns = [tensors[name][0, index] for name in ("input_ids", "position_ids")]
    columns += [tensors[name][0] for name in ("loss_mask", "logprobs", "advantages", "versions")]
    bounds = itertools.pairwise(tensors["cu_seqlens"].tolist())
    return [
        (sample, *(column[start:stop].tolist() for column in columns))
        for sample, (start, stop) in zip(tensors["sample_index"].tolist(), bounds, strict=True)
    ]


@pytest.mark.parametrize("seed", range(40))
def test_ranks_get_equally_many_with_each_sequence_once_and_each_prefix_once_in_each(seed, tmp_path, monkeypatch):
    chance = random.Random(seed)
    monkeypatch.setattr(prefixes, "_BLOCK_TOKENS", chance.choice([1, 3, 4096]))
    world_size = chance.choice([1, 2, 3])
    keep_groups = chance.random() < 0.5
    max_tokens = chance.choice([1, 15, 30, 60, 10_000])
    groups = random_groups(chance, chance.randint(3, 5), 6 // chance.choice([1, world_size]) * world_size)
    client = client_of(groups, tmp_path)
    shards = [client.batch(0, rank=rank, world_size=world_size, keep_groups=keep_groups) for rank in range(world_size)]
    by_rank = [list(shard.micro_batches(max_tokens, share_prefixes=True)) for shard in shards]
    assert len(set(map(len, by_rank))) == 1
    assert any(micro_batches[-1]["sample_index"][0] >= 0 for micro_batches in by_rank)
    for shard, micro_batches in zip(shards, by_rank, strict=True):
        sequences = [each for tensors in micro_batches for each in unfolded(tensors) if each[0] >= 0]
        assert sorted(sequences) == sorted(unfolded(shard.to_torch(packed=True)))
        for tensors in micro_batches:
            unique = {tuple(ids[: end + 1]) for _, ids, *_ in unfolded(tensors) for end in range(len(ids))}
            assert tensors["input_ids"].shape[1] == len(unique)
            assert len(unique) <= max_tokens or len(tensors["sample_index"]) == 1
    everything = [each for shard in shards for each in sequences_of(shard)]
    assert sorted(map(ids_of, everything)) == sorted(map(ids_of, sequences_of(client.batch(0))))
    repeated = 1 - len(prefixes_of(everything)) / sum(len(ids_of(each)) for each in everything)
    assert [shard.metrics["repeated_tokens"] for shard in shards] == pytest.approx([repeated] * world_size)
    if keep_groups:
        assert sorted(len(group.samples) for shard in shards for group in shard.groups) == list(map(len, groups))


@pytest.mark.parametrize("seed", range(10))
def test_groups_that_fit_are_never_cut_and_a_short_system_prompt_costs_little(seed, tmp_path):
    chance = random.Random(seed)
    system = new(20)
    groups = [group_of(system + new(chance.randint(5, 200)), chance.choices(range(1, 50), k=4)) for _ in range(24)]
    client = client_of(groups, tmp_path)
    shards = [client.batch(0, rank=rank, world_size=3, keep_groups=True) for rank in range(3)]
    parts = [each for shard in shards for each in shard.micro_batches(420, share_prefixes=True)]
    assert sorted(group for each in parts for group in each["group_ids"].unique().tolist() if group >= 0) == [
        *range(24)
    ]
    assert sum(each["input_ids"].numel() for each in parts) <= 1.15 * len(prefixes_of(sequences_of(client.batch(0))))


def test_a_tree_over_the_limit_is_cut_where_that_repeats_least():
    system = new(10)
    tasks = [system + new(30) for _ in range(3)]
    batch = batch_of([group_of(task, [5] * 4) for task in tasks])
    assert tokens_read(batch, 160) == [160]
    assert tokens_read(batch, 159) == [110, 60]  # between groups, which repeats only the system prompt
    assert tokens_read(batch, 59) == [55, 55, 55, 45, 45, 45]  # within each, once
    assert tokens_read(batch, 160, pack=False) == [45] * 12


def test_small_parts_fill_up_micro_batches_that_are_not_their_neighbours():
    assert sorted(plan_shared([7, 6, 4, 3], [0] * 4, 10)) == [[0, 3], [1, 2]]


def test_a_model_that_cannot_share_gets_one_sequence_at_a_time_unless_asked(tmp_path):
    batch = client_of([group_of(new(4), [2, 3])], tmp_path, packs=False, shares=False).batch(0)
    assert tokens_read(batch, 99) == [7, 6]
    assert tokens_read(batch, 99, pack=True) == [9]


@pytest.mark.parametrize(("shares", "expected"), [(True, [[0, 1, 2], [3]]), (False, [[0], [1, 2, 3]])])
def test_ranks_are_balanced_by_what_they_will_compute(shares, expected, tmp_path):
    system = new(500)
    groups = [
        group_of(system + new(400), [1] * 8),
        *(group_of(system, [1] * 8) for _ in "ab"),
        group_of(system, [60] * 8),
    ]
    groups[0] = [[*sample, sequence_of(sample[0].prompt_ids, [7])] for sample in groups[0]]  # so that it is the longest
    client = client_of(groups, tmp_path, shares=shares)
    shards = [client.batch(0, rank=rank, world_size=2, keep_groups=True) for rank in range(2)]
    assert sorted([group.group_id for group in shard.groups] for shard in shards) == expected


def test_a_long_sequence_counts_for_more_than_its_tokens(tmp_path):
    many_short = [[[sequence_of(new(1), new(999)) for _ in range(count)]] for count in (50, 45, 10)]
    client = client_of([[[sequence_of(new(1), new(40_000))]], *many_short], tmp_path)
    assert [group.group_id for group in client.batch(0, rank=0, world_size=2, keep_groups=True).groups] == [0, 3]


def test_a_short_batch_with_fewer_groups_than_ranks_is_refused(tmp_path):
    with pytest.raises(InvalidRequest, match="2 ranks cannot share its 1 groups"):
        client_of([group_of([1], [2, 2])], tmp_path).batch(0, world_size=2, keep_groups=True)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16])
def test_tokens_are_shared_only_as_far_as_their_routing_is_the_same(dtype):
    def routed(response, differs_at=None):
        routing = np.ones((4 + len(response) - 1, 2, 2), dtype)
        if differs_at is not None:
            routing[differs_at, 1, 1] = 2
        return sequence_of([1, 2, 3, 4], response, routed_experts=routing)

    tree = prefix_tree([routed([5, 6, 7], differs_at=2), routed([5, 6, 8]), routed([5, 6, 9]), routed([5, 6])], None)
    assert tree.order == [3, 1, 2, 0]
    assert tree.shared == [0, 5, 6, 2]  # the shortest has no routing for its last token


def test_the_runs_temperature_comes_with_the_tensors_unless_it_is_1(tmp_path):
    groups = [group_of([1, 2], [1, 2])]
    assert "temperatures" not in client_of(groups, tmp_path).batch(0).to_torch()
    (tmp_path / "other").mkdir()
    batch = client_of(groups, tmp_path / "other", temperature=0.5).batch(0)
    assert batch.to_torch()["temperatures"].tolist() == [[1, 1, 0.5, 1], [1, 1, 0.5, 0.5]]


def test_what_cannot_be_shared_is_refused_at_the_call():
    with pytest.raises(InvalidRequest, match="share_prefixes must be True or False"):
        batch_of([group_of([1], [1])]).micro_batches(9, share_prefixes="no")
    steps = sequence_of([], [], logprobs=np.zeros(3, np.float32))
    with pytest.raises(InvalidRequest, match="this run's engine makes none"):
        batch_of([[[steps]]]).micro_batches(9, share_prefixes=True)
