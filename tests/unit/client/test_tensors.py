import pickle

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from msgspec.structs import fields, replace

from rollout_service import Batch, Group, Sample, TokenSequence, wire
from rollout_service.cli import export
from tests.support.histories import group_of
from tests.support.samples import sample_with


def sample_of(prompt, response, advantage, trained_on=True):
    sequence = TokenSequence(
        prompt_ids=np.array(prompt, np.int32),
        response_ids=np.array(response, np.int32),
        logprobs=-np.array(response, np.float32) / 8,
        versions=np.arange(len(response), dtype=np.int32),
        loss_mask=np.full(len(response), trained_on),
    )
    return sample_with([sequence], group_id=7, reward=advantage + 1, advantage=advantage)


@pytest.fixture
def batch():
    samples = [sample_of([1, 2], [8, 16], 0.5), sample_of([1, 2], [24], -0.5, trained_on=False)]
    group = Group(
        group_id=7, prompt_id="p:1", source="p", epoch=0, prompt="", answer=None, metadata={}, samples=samples
    )
    return Batch(0, [group], {}, 2)


def test_padded_tensors_are_aligned_to_their_tokens(batch):
    assert {name: tensor.tolist() for name, tensor in batch.to_torch(pad_id=9).items()} == {
        "input_ids": [[1, 2, 8, 16], [1, 2, 24, 9]],
        "attention_mask": [[1, 1, 1, 1], [1, 1, 1, 0]],
        "position_ids": [[0, 1, 2, 3], [0, 1, 2, 0]],
        "loss_mask": [[False, False, True, True], [False] * 4],
        "logprobs": [[0, 0, -1, -2], [0, 0, -3, 0]],
        "advantages": [[0, 0, 0.5, 0.5], [0, 0, -0.5, 0]],
        "versions": [[-1, -1, 0, 1], [-1, -1, 0, -1]],
        "sample_index": [0, 1],
        "rewards": [1.5, 0.5],
        "group_ids": [7, 7],
    }


def test_packed_tensors(batch):
    tensors = batch.to_torch(packed=True)
    assert tensors["input_ids"].tolist() == [[1, 2, 8, 16, 1, 2, 24]]
    assert tensors["position_ids"].tolist() == [[0, 1, 2, 3, 0, 1, 2]]
    assert tensors["logprobs"].tolist() == [[0, 0, -1, -2, 0, 0, -3]]
    assert tensors["cu_seqlens"].tolist() == [0, 4, 7]


def test_log_probs_cross_the_wire_bit_for_bit():
    sample = sample_of([1], [2], 0)
    sample.logprobs = np.random.default_rng(0).integers(0, 2**32, 1000, np.uint32).view(np.float32)
    arrived = wire.decode_sample(wire.encode_sample(sample)).logprobs
    assert (arrived.dtype, arrived.tobytes(), arrived.flags.writeable) == (np.float32, sample.logprobs.tobytes(), True)


def test_every_field_of_a_sample_crosses_the_wire():
    sequence = sequence_of([1], [8], experts=([[1, 2]], np.uint8))
    sequence = replace(sequence, routed_experts=np.ones((1, 1, 2), np.uint8), images=[b"key"])
    sample = replace(
        sample_with([replace(sequence, prompt_ids=np.array([5], np.int32)), sequence], group_id=7, reward=0.5),
        scores={"a": 2.0},
        advantage=0.25,
        tensors={"latents": np.ones(2, np.float32)},
        messages=[{"role": "user", "content": "hi"}],
        notes={"a": "why"},
        turn_spans=[(0, 0, 1), (1, 0, 1)],
        turn_rewards=[1.0, 2.0],
        turn_advantages=[3.0, 4.0],
    )
    for record in (sample, sequence):
        optional = [each.name for each in fields(record) if not each.required]
        assert [name for name in optional if repr(getattr(record, name)) in ("None", "0.0", "[]", "{}")] == []
    assert repr(wire.decode_sample(wire.encode_sample(sample))) == repr(sample)


def sequence_of(prompt, response, **per_token):
    plain = sample_of(prompt, response, 0).sequences[0]
    return replace(plain, per_token={name: np.array(*column) for name, column in per_token.items()})


def arrived(*sequences, reward=1.0):
    sample = sample_with(sequences, group_id=7, reward=reward)
    return wire.decode_sample(wire.encode_sample(sample))


def test_each_sequence_is_a_row_and_any_column_keeps_its_dtype_and_dimensions(batch):
    branched = arrived(
        sequence_of([1], [8, 16], experts=([[1, 2], [3, 4]], np.uint8)),
        sequence_of([1, 2], [24], experts=([[5, 6]], np.uint8)),
    )
    batch.groups[0].samples = [branched, arrived(sequence_of([1], [32], experts=([[7, 8]], np.uint8)), reward=0.0)]
    padded, packed = batch.to_torch(), batch.to_torch(packed=True)
    assert branched.response_ids.tolist() == [24]
    assert padded["input_ids"].tolist() == [[1, 8, 16], [1, 2, 24], [1, 32, 0]]
    assert (padded["sample_index"].tolist(), padded["rewards"].tolist()) == ([0, 0, 1], [1, 1, 0])
    assert padded["experts"].tolist() == [[[0, 0], [1, 2], [3, 4]], [[0, 0], [0, 0], [5, 6]], [[0, 0], [7, 8], [0, 0]]]
    assert (packed["experts"].dtype, packed["experts"].shape) == (torch.uint8, (1, 8, 2))
    assert packed["experts"][0, :, 0].tolist() == [0, 1, 3, 0, 0, 5, 0, 7]


def test_renormalized_log_probs_are_a_column_and_stay_where_the_first_release_reads_them(batch):
    sample = arrived(sequence_of([1], [8], renormalized_logprobs=([-0.5], np.float32)))
    stored = wire.decode(wire.encode_sample(sample), dict)
    assert (stored["renormalized_logprobs"].tolist(), stored["per_token"]) == ([-0.5], {})
    assert sample.sequences[0].per_token["renormalized_logprobs"].tolist() == [-0.5]
    batch.groups[0].samples[0] = sample
    assert "renormalized_logprobs" not in batch.to_torch()  # the other sample has none
    del batch.groups[0].samples[1]
    assert batch.to_torch()["renormalized_logprobs"].tolist() == [[0, -0.5]]


def test_any_column_reaches_the_export(tmp_path):
    columns = {"experts": ([[1, 2]], np.uint8), "renormalized_logprobs": ([-0.5], np.float32)}
    group, _ = group_of(0, version=0, rewards=[1.0])
    sequence = replace(sequence_of([1], [8], **columns), routed_experts=np.array([[[3, 4]]], np.uint8))
    group.samples = [wire.encode_sample(arrived(sequence, sequence))]
    export._write(tmp_path, 0, [group], [])
    [row] = pq.read_table(tmp_path / "batch-000000.parquet").to_pylist()
    [earlier] = row["earlier_sequences"]
    assert earlier == {name: row[name] for name in earlier}
    assert row["renormalized_logprobs"] == [-0.5]
    assert row["per_token"] == [
        {"name": "experts", "dtype": "|u1", "shape": [1, 2], "data": bytes([1, 2])},
        {"name": "routed_experts", "dtype": "|u1", "shape": [1, 1, 2], "data": bytes([3, 4])},
    ]


def test_a_samples_arrays_are_those_of_its_last_sequence_and_can_be_set(batch):
    sample = arrived(sequence_of([1], [8, 16]), sequence_of([1, 2], [24]))
    batch.groups[0].samples = [sample]
    assert sample.renormalized_logprobs is None
    sample.loss_mask = np.array([False])
    assert batch.to_torch()["loss_mask"].tolist() == [[False, True, True], [False, False, False]]
    sample.renormalized_logprobs = np.float32([-0.5])
    assert [list(each.per_token) for each in sample.sequences] == [[], ["renormalized_logprobs"]]
    sample.renormalized_logprobs = None
    assert pickle.loads(pickle.dumps(sample)).sequences[-1].per_token == {}


def test_every_field_of_a_sample_is_stored_under_its_documented_name():
    one = np.ones(1, np.float32)
    sequence = replace(sequence_of([1], [8], rank=([3],)), routed_experts=np.ones((1, 1, 2), np.uint8), images=[b"k"])
    fields = {"group_id": 7, "text": "t", "finish_reason": "length", "seed": 3, "reward": 0.5, "scores": {"s": 1.0}}
    fields |= {"advantage": 2.0, "tensors": {"image": one}, "messages": [{"role": "user"}], "notes": {"n": "x"}}
    fields |= {"turn_spans": [(0, 0, 1)], "turn_rewards": [0.25], "turn_advantages": [4.0]}
    assert {*fields, "sequences"} == set(Sample.__struct_fields__)
    sample = Sample(sequences=[sequence_of([2], [16]), sequence], **fields)
    encoded = wire.encode_sample(sample)
    assert wire.encode(wire.decode_sample(encoded)) == wire.encode(sample)
    further = {"renormalized_logprobs", "earlier_sequences"}
    assert set(wire.decode(encoded, dict)) == {*fields, *TokenSequence.__struct_fields__, *further}
