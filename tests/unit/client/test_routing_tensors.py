import numpy as np
import pytest
import torch

from rollout_service import Batch, Group
from tests.unit.client.test_tensors import sample_of

ANY = [[0, 1]]  # for a token that has no routing


@pytest.fixture
def batch():
    samples = [sample_of([1, 2], [8, 16], 0.5), sample_of([1, 2], [24], -0.5)]
    for sample, temperature in zip(samples, (0.5, 2), strict=True):
        inputs = [*sample.prompt_ids, *sample.response_ids[:-1]]
        sample.routed_experts = np.array([[[token, 255]] for token in inputs], np.uint8)
        sample.sequences[0].per_token["temperatures"] = np.full(len(sample.logprobs), temperature, np.float32)
    group = Group(group_id=7, prompt_id="p:1", source="p", epoch=0, prompt="", answer=0, metadata={}, samples=samples)
    return Batch(0, [group], {}, 2, _lengths_by_rank=[[4, 3], [9, 9, 9]])


def test_routing_stands_at_the_token_that_was_routed_and_no_place_has_an_expert_twice(batch):
    first, second = [[[1, 255]], [[2, 255]], [[8, 255]], ANY], [[[1, 255]], [[2, 255]], ANY]
    padded = batch.to_torch()["routed_experts"]
    assert (padded.dtype, padded.tolist()) == (torch.uint8, [first, [*second, ANY]])
    assert batch.to_torch(packed=True)["routed_experts"].tolist() == [first + second]
    filler = [[[1, 255]], ANY]
    assert [each["routed_experts"].tolist() for each in batch.micro_batches(4)] == [[first], [second], [filler]]


def test_logits_can_be_divided_by_the_temperatures_everywhere(batch):
    assert batch.to_torch()["temperatures"].tolist() == [[1, 1, 0.5, 0.5], [1, 1, 2, 1]]
