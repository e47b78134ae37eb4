"""Teachers, routed experts and a set's own settings, through one service on fake engines."""

import json

import numpy as np
import pytest

from rollout_service import RolloutStalled
from tests.support.environments import three_turns
from tests.support.fake_engine import FakeEngine, marked_checkpoint
from tests.support.routing_engine import RoutingEngine, as_moe, expected_routing
from tests.support.services import PARITY, attached

CODE = (
    PARITY
    + """
def length(response_ids):
    return len(response_ids)
def ranks(group, scale):
    return [scale * index + sample.reward for index, sample in enumerate(group.samples)]
def sees_them(group):
    return all(sample.advantage == 10 * index + sample.reward for index, sample in enumerate(group.samples))
"""
)


def check(batch):
    for group in batch.groups:
        for index, sample in enumerate(group.samples):
            assert sample.advantage == 10 * index + sample.reward
            assert sample.routed_experts.tolist() == expected_routing(sample).tolist()
            columns = sample.sequences[0].per_token
            positions = len(sample.prompt_ids) + np.arange(len(sample.response_ids))
            taught = -(sample.response_ids + positions / 2**12) * sample.loss_mask
            assert columns["big_logprobs"].tolist() == taught.tolist()
            assert sample.scores.pop("big_kl") == pytest.approx((sample.logprobs - taught)[sample.loss_mask].mean())
            if group.source == "train":
                assert (sample.scores, len(sample.response_ids)) == ({}, 40)
                assert columns["renormalized_logprobs"].tolist() == sample.logprobs.tolist()
            else:
                assert (sample.scores["length"], sample.loss_mask.sum()) == (len(sample.response_ids), 3 * 5)
                assert (columns["temperatures"] == 0.5).all()
    assert {"big_logprobs", "routed_experts", "temperatures"} < batch.to_torch().keys()
    return {group.source for group in batch.groups}


def test_all_of_it_reaches_the_trainer_and_a_dead_teacher_ends_the_run(service_of, tiny_model, tmp_path):
    model = as_moe(tiny_model, tmp_path / "moe")
    (tmp_path / "turns.jsonl").write_text("\n".join(json.dumps({"prompt": f"w{row} w2"}) for row in range(200)))
    own = {"sampling": {"max_new_tokens": 5, "temperature": 0.5, "top_k": 9}, "rewards": f"{tmp_path}/mine.py:length"}
    with RoutingEngine(model) as engine, FakeEngine(tiny_model) as teacher:
        engine.model.stops = False
        service = service_of(
            model=model,
            code=CODE,
            engine=attached(engine),
            budget={"stall_seconds": 20},
            prompts=[{"path": str(tmp_path / "train.jsonl")}, {"path": str(tmp_path / "turns.jsonl"), **own}],
            environment=three_turns(tmp_path, sets="turns"),
            sampling={"max_new_tokens": 40, "routed_experts": True},
            teachers=[{"name": "big", "model": str(tiny_model), "urls": [teacher.url]}],
            rewards=[],
            advantage={"function": f"{tmp_path}/mine.py:ranks", "args": {"scale": 10}},
            filters=[f"{tmp_path}/mine.py:sees_them", "zero_advantage"],
        )
        with service, service.connect() as client:

            def train(steps):
                sources = set()
                for step in steps:
                    sources |= check(client.batch(step))
                    client.update_weights(marked_checkpoint(model, tmp_path / f"v{step}", step + 1), step + 1)
                return sources

            assert train(range(4)) == {"train", "turns"}
            assert client.status().groups["rejected"] == 0
            assert service.metrics()["rollout_teacher_servers_up", "big"] == 1
            assert teacher.controls == []
            later_turns = [each for each in engine.requests if len(each["input_ids"]) > 12]
            assert min(each["routed_experts_start_len"] for each in later_turns) > 5  # no row is sent twice

            teacher.fault = "error"
            with pytest.raises(RolloutStalled, match=r"teacher big.*/generate answered 500"):
                train(range(4, 8))
            assert client.status().groups["failed"] == 0
