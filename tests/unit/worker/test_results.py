import numpy as np
import pytest

from rollout_service import Batch, Group, wire
from rollout_service.core.messages import Generate
from rollout_service.engines.errors import EngineUnusable
from rollout_service.engines.responses import Response, joined
from rollout_service.episodes.messages import GenerateRequest, Prompt
from rollout_service.episodes.transcript import Branch, Episode
from rollout_service.worker.results import report_of


def response_of(tokens, **per_token):
    ids = np.arange(tokens, dtype=np.int32)
    return Response(
        ids=ids, logprobs=-np.ones(tokens, np.float32), versions=0 * ids, oldest_version=0, text="", per_token=per_token
    )


def delivered(response):
    prompt = np.array([1], np.int32)
    generate = Generate(group_id=0, row=0, evaluation=None, lineage=0, least_version=0, seeds={5: 1})
    wanted = GenerateRequest(generate, Prompt(prompt + 1, b"", "p"))
    episode = Episode(branches=[Branch(prompt, response)], completion="")
    _, payload = report_of(episode, wanted, 5, mask_truncated=False, reward_seconds=0)
    samples = [wire.decode_sample(payload.sample)]
    group = Group(group_id=0, prompt_id="", source="", epoch=0, prompt="", answer=None, metadata={}, samples=samples)
    return Batch(0, [group], {}, 0)


def test_a_column_follows_its_tokens_through_a_join_and_a_cut():
    response = joined([response_of(2, rank=np.array([7, 8]), other=np.zeros(2)), response_of(2, rank=np.array([9, 6]))])
    response.cut(3)
    batch = delivered(response)
    assert list(batch.samples[0].sequences[0].per_token) == ["rank"]
    assert batch.to_torch()["rank"].tolist() == [[0, 7, 8, 9]]


def test_a_column_of_another_length_is_refused():
    with pytest.raises(EngineUnusable, match="'rank' has 1 entries for 2 tokens"):
        delivered(response_of(2, rank=np.array([7])))


def test_no_column_can_take_the_name_of_a_batchs_own_tensor():
    batch = delivered(response_of(2))
    for name in batch.to_torch().keys() | batch.to_torch(packed=True).keys():
        with pytest.raises(EngineUnusable, match=f"may not be called '{name}'"):
            delivered(response_of(2, **{name: np.zeros(2)}))
