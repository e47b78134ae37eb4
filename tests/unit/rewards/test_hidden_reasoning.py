"""`regex` and `exact_match` in a run, where the engine's text may lack the marks of reasoning and other tags."""

import pytest

from rollout_service import wire
from rollout_service.rewards.calls import RewardCall, RewardSample
from rollout_service.rewards.job import RewardJob
from tests.support.stage import Stage
from tests.unit.rewards.test_math import save_model


@pytest.mark.parametrize("reward", ["exact_match", {"function": "regex", "args": {"pattern": r"(\d+)$"}}])
@pytest.mark.parametrize("tags", ["added", "special"])
@pytest.mark.parametrize(
    ("header", "said", "score"),
    [
        ("", "<think>5</think>8", 1),
        ("", "<think>5</think>8</answer>", 1),
        ("", "8</answer>", 1),
        ("", "<think>8</think>", 0),
        ("<think>\n", "5</think>8", 1),
        ("<think>\n", "8", 0),
    ],
)
async def test_only_the_reply_is_compared(tmp_path, reward, tags, header, said, score):
    model = save_model(tmp_path, header, **{tags: ["<think>", "</think>"]})
    stage = Stage(model, model, lambda *_: said, rewards=[reward], sampling={"stop": "</answer>"})
    await stage.play("Go.")
    sample = RewardSample(stage.episode.completion, "stop", tagged=stage.episode.tagged)
    row = b'{"prompt": "Go.", "answer": "8", "metadata": {}}'
    assert RewardJob(stage.config, 0)(wire.encode(RewardCall(b"", "p", [sample])), row) == [{"reward": score}]
