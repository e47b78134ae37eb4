"""Micro-batches, of shards that went through a real store and its pages."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from rollout_service import Batch, Client, InvalidRequest, TokenSequence, wire
from rollout_service.client.micro_batches import plan
from rollout_service.core import ledger
from rollout_service.journal.pages import Pages
from rollout_service.journal.store import Commit, Store
from rollout_service.protocol import Page
from tests.support.samples import sample_with
from tests.support.trees import ROW

GROUP_PROMPT = np.arange(1, 6, dtype=np.int32)


def sequence_of(prompt, response):
    return TokenSequence(
        prompt_ids=np.arange(prompt, dtype=np.int32) + 100,
        response_ids=np.arange(response, dtype=np.int32) + 200,
        logprobs=np.full(response, -0.5, np.float32),
        versions=np.zeros(response, np.int32),
        loss_mask=np.ones(response, bool),
        per_token={"experts": np.ones((response, 2), np.uint8)},
    )


def stored_sample(shapes):
    """A last prompt of 0 tokens stands for the group's."""
    sequences = [sequence_of(*shape) for shape in shapes]
    return wire.encode_sample(sample_with(sequences, reward=1.0))


@pytest.fixture
def shards_of(tmp_path):
    def shards_of(samples, world_size, packs=True):
        """`samples` has the lengths of prompt and response, for each sequence of each sample."""
        store = Store(tmp_path, {}, 0)
        encoded = [stored_sample(shapes) for shapes in samples]
        group = wire.StoredGroup(0, "p:1", "p", 0, ROW, encoded, [0.5] * len(samples), prompt_ids=GROUP_PROMPT)
        summary = ledger.Summary(0, lengths=[shapes[-1][1] for shapes in samples], prompt_tokens=len(GROUP_PROMPT))
        entries = [ledger.Issued(0, 0, 1), ledger.Accepted(0, summary), ledger.Placed(0), ledger.Sealed(0, False)]
        store.apply(Commit(entries, [group]))
        store.close()
        pages = Pages(store, packs=packs)

        def page(query, _deadline):
            return wire.decode(wire.encode(pages.page(query)), Page)

        client = Client(SimpleNamespace(page=page, row=None))
        return [client.batch(0, rank=rank, world_size=world_size) for rank in range(world_size)]

    return shards_of


def sequences_in(tensors):
    """Each sequence of packed tensors, with all of its values."""
    bounds = tensors["cu_seqlens"].tolist()
    per_sequence = ("sample_index", "rewards", "group_ids")
    per_token = sorted(tensors.keys() - {"cu_seqlens", *per_sequence})
    return [
        [tensors[name][index].item() for name in per_sequence]
        + [tensors[name][0, bounds[index] : bounds[index + 1]].tolist() for name in per_token]
        for index in range(len(bounds) - 1)
    ]


@pytest.mark.parametrize("seed", range(60))
def test_ranks_get_equally_many_within_the_limit_and_every_sequence_once(shards_of, seed):
    chance = random.Random(seed)
    world_size = chance.choice([1, 2, 3, 8])
    max_tokens = chance.choice([1, 10, 40, 70, 200, 10_000])

    def sample():
        earlier = [(chance.randint(1, 20), chance.randint(1, 40)) for _ in range(chance.choice([0, 0, 1, 5]))]
        return [*earlier, (chance.choice([0, 0, 30]), chance.randint(0, 60))]

    shards = shards_of([sample() for _ in range(world_size * chance.randint(1, 6))], world_size)
    by_rank = [list(shard.micro_batches(max_tokens)) for shard in shards]
    assert len({len(micro_batches) for micro_batches in by_rank}) == 1
    for shard, micro_batches in zip(shards, by_rank, strict=True):
        whole = shard.to_torch(packed=True)
        real = [tensors for tensors in micro_batches if tensors["sample_index"][0] >= 0]
        assert sorted(each for tensors in real for each in sequences_in(tensors)) == sorted(sequences_in(whole))
        assert len(real) == min(len(micro_batches), len(whole["sample_index"]))
        for tensors in micro_batches:
            assert {name: each.dtype for name, each in tensors.items()} == {n: t.dtype for n, t in whole.items()}
            assert tensors["input_ids"].shape[1] <= max_tokens or len(tensors["sample_index"]) == 1


def test_a_rank_with_too_few_sequences_gets_fillers_without_a_loss(shards_of):
    branched, plain = shards_of([[(4, 4)] * 3, [(0, 3)]], world_size=2)
    assert [tensors["sample_index"].tolist() for tensors in branched.micro_batches(8)] == [[0]] * 3
    real, filler, _ = plain.micro_batches(8)
    assert real["input_ids"].shape == (1, 8)
    assert {name: tensor.tolist() for name, tensor in filler.items()} == {
        "input_ids": [[1, 2]],
        "position_ids": [[0, 1]],
        "loss_mask": [[False, False]],
        "logprobs": [[0, 0]],
        "advantages": [[0, 0]],
        "versions": [[-1, -1]],
        "experts": [[[0, 0], [0, 0]]],
        "cu_seqlens": [0, 2],
        "sample_index": [-1],
        "rewards": [0],
        "group_ids": [-1],
    }


@pytest.mark.parametrize(("packs", "pack"), [(False, None), (True, False), (False, True), (True, None)])
def test_sequences_share_a_row_only_if_the_model_keeps_them_apart_or_on_request(shards_of, packs, pack):
    shards = shards_of([[(1, 0)] * 3, [(0, 3)]], world_size=2, packs=packs)
    rows = sorted([each["sample_index"].tolist() for each in shard.micro_batches(99, pack=pack)] for shard in shards)
    packed = packs if pack is None else pack
    assert rows == ([[[0]], [[0, 0, 0]]] if packed else [[[0], [-1], [-1]], [[0], [0], [0]]])


def test_shards_are_balanced_by_all_of_a_samples_sequences(shards_of):
    shards = shards_of([[(50, 50), (0, 1)], [(0, 9)], [(50, 50), (0, 2)], [(0, 3)]], world_size=2)
    assert [shard.to_torch(packed=True)["input_ids"].shape[1] for shard in shards] == [115, 120]


@pytest.mark.parametrize("world_size", [1, 64])
def test_thousands_of_long_samples_make_few_and_even_micro_batches(world_size):
    max_tokens = 65_536
    lengths = np.random.default_rng(0).lognormal(9, 0.8, (world_size, 8192 // world_size)).clip(max=32_000)
    by_rank = lengths.astype(int).tolist()
    sizes = [sum(by_rank[0][place] for place in part) for part in plan(by_rank[0], by_rank, max_tokens)]
    assert 0.9 * max(sizes) < min(sizes) <= max(sizes) <= max_tokens
    assert len(sizes) <= 1.05 * max(map(sum, by_rank)) / max_tokens + 1


def test_a_batch_that_was_made_by_hand_has_micro_batches_on_any_device(shards_of):
    [fetched] = shards_of([[(0, 3)]] * 4, world_size=1)
    batch = Batch(0, fetched.groups, fetched.stats, 12)
    micro_batches = list(batch.micro_batches(np.int64(16), pack=True, device="meta"))
    assert [(each["input_ids"].shape, each["input_ids"].device) for each in micro_batches] == [
        ((1, 16), torch.device("meta"))
    ] * 2


@pytest.mark.parametrize("max_tokens", [0, -1, 1.5, 8.0, "8", None, True])
def test_a_bad_limit_is_refused_at_the_call(shards_of, max_tokens):
    [batch] = shards_of([[(0, 3)]], world_size=1)
    with pytest.raises(InvalidRequest, match="max_tokens must be a whole number"):
        batch.micro_batches(max_tokens)
