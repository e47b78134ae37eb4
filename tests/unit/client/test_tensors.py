import numpy as np
import pytest

from rollout_service import Batch, Group, Sample, wire


def sample_of(prompt, response, advantage, trained_on=True):
    return Sample(
        group_id=7,
        prompt_ids=np.array(prompt, np.int32),
        response_ids=np.array(response, np.int32),
        logprobs=-np.array(response, np.float32) / 8,
        versions=np.arange(len(response), dtype=np.int32),
        loss_mask=np.full(len(response), trained_on),
        text="",
        finish_reason="stop",
        seed=0,
        reward=advantage + 1,
        scores={},
        advantage=advantage,
    )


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
    arrived = wire.decode(wire.encode(sample), Sample).logprobs
    assert (arrived.dtype, arrived.tobytes(), arrived.flags.writeable) == (np.float32, sample.logprobs.tobytes(), True)
