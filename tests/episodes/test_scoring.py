"""Episodes through a worker's runner and real rewards, and their turns in a batch's tensors."""

import json
from unittest.mock import Mock

import pytest

from rollout_service import Batch, Group, wire
from rollout_service.core.batching.filters import zero_advantage
from rollout_service.core.messages import EngineInfo, Gauges, RequestsRefused, RowFailed, Scored
from rollout_service.rewards.scorer import Scorer
from rollout_service.worker.runner import Runner, WorkerParts
from tests.episodes.test_exact_tokens import QUESTION, Client

CODE = """
import json, time

def tide(port: str):
    return "High at six."

def ours(messages):
    return {"reward": 0, "ours": json.dumps(messages)}

def takes_all(**offered):
    return float("messages" in offered)

def of_trl(completions, messages):
    return [{"reward": 0, "trl": json.dumps(each), "length": len(messages[0])} for each in completions]

def of_verl(solution_str, extra_info):
    return {"score": 0, "verl": solution_str, **extra_info}

def of_slime(args, sample):
    return {"reward": 0, "slime": sample.response}

def hangs():
    time.sleep(600)

def raises():
    raise KeyError

def answers(base_url, api_key):
    import urllib.request
    body = json.dumps({"messages": [{"role": "user", "content": "Go."}]}).encode()
    urllib.request.urlopen(urllib.request.Request(f"{base_url}/chat/completions", body, {"x-api-key": api_key}))
    return "its own"

def breaks(base_url, api_key):
    answers(base_url, api_key)
    raise ValueError("no JSON")
"""
CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Hull"}}\n</tool_call>'
EXAMPLE = [{"role": "user", "content": "Low?"}, {"role": "assistant", "content": "At noon."}]


@pytest.fixture
def code(tmp_path):
    (tmp_path / "mine.py").write_text(CODE)
    return f"{tmp_path}/mine.py"


async def run(stage, prompt):
    """Gives one sample's events, and the sample as the queue gets it."""
    scorer = Scorer(stage.config)
    parts = WorkerParts(
        config=stage.config,
        engine=Mock(config=stage.config),
        episodes=stage.episodes,
        scorer=scorer,
        whole_groups=False,
    )
    faults, events, payloads = [], [], []
    runner = Runner(parts, EngineInfo(1, None), faults.append)
    runner._gate = Mock(gauges=lambda: Gauges(1), sample=lambda _, request: stage.take_turn(request))
    wanted = stage.wanted(prompt)
    wanted.prompt.system_prompt = stage.config.prompts[0].system_prompt
    try:
        await scorer.start()
        runner.handle([wanted.prompt, wanted.generate])
        while not any(isinstance(event, Scored | RowFailed) for event in events):
            bundle = await runner.take_bundle(1, 0)
            assert not faults
            events += [event for event in bundle.events if not isinstance(event, Gauges)]
            payloads += bundle.payloads
    finally:
        scorer.close()
    return events, wire.decode_sample(payloads[0].sample)


async def test_each_form_of_reward_gets_an_episode_as_its_framework_gives_it(stage_of, code):
    rewards = [f"{code}:{name}" for name in ("ours", "takes_all", "of_trl", "of_verl", "of_slime")]
    stage = await stage_of(
        lambda context, _: "At six." if "High at" in context else CALL,
        environment={"tools": [f"{code}:tide"]},
        rewards=rewards,
    )
    _, sample = await run(stage, [*EXAMPLE, QUESTION])
    assert json.loads(sample.notes["ours"]) == sample.messages
    call, result, reply = json.loads(sample.notes["trl"])
    assert call["tool_calls"][0]["function"] == {"name": "tide", "arguments": {"port": "Hull"}}
    assert (result["role"], result["name"], result["content"]) == ("tool", "tide", "High at six.")
    assert reply == {"role": "assistant", "content": "At six."}
    decoded = stage.script.tokenizer.decode(sample.response_ids.tolist(), skip_special_tokens=True)
    assert sample.notes["verl"] == sample.notes["slime"] == decoded
    assert all(part in decoded for part in ("Hull", "High at six.", "At six."))
    assert [sample.scores[name] for name in ("takes_all", "length", "num_turns")] == [0, 6, 4]


async def test_a_single_turns_messages_are_the_prompts_and_the_reply(stage_of, code):
    rewards = [{"function": f"{code}:ours", "prompt_as": "messages"}, f"{code}:of_trl"]
    stage = await stage_of(prompts=[{"path": "p.txt", "system_prompt": "Be brief."}], rewards=rewards)
    _, sample = await run(stage, "Go.")
    reply = sample.text
    said = [(message["role"], message["content"]) for message in json.loads(sample.notes["ours"])]
    assert said == [("system", "Be brief."), ("user", "Go."), ("assistant", reply)]
    assert (json.loads(sample.notes["trl"]), sample.turns, sample.turn_spans) == (reply, 1, [])


async def test_an_agents_own_answer_ends_what_other_frameworks_rewards_get(stage_of, code):
    stage = await stage_of(agent=f"{code}:answers", rewards=[f"{code}:of_trl", f"{code}:of_verl"])
    _, sample = await run(stage, [QUESTION])
    assert [message["content"] for message in json.loads(sample.notes["trl"])] == ["Hello.", "its own"]
    assert sample.notes["verl"] == "Hello.\nits own"


async def test_an_episodes_error_reaches_the_core_and_the_sample_before_its_rewards(stage_of, code):
    stage = await stage_of(agent=f"{code}:breaks", rewards=[{"function": f"{code}:hangs", "timeout_seconds": 0.5}])
    [*_, scored], sample = await run(stage, "Go.")
    assert (scored.error.cause, "in breaks" in scored.error.trace) == ("exception", True)
    assert (scored.missing, list(scored.unanswered)) == ({"agent": 1, "hangs": 1}, ["hangs"])
    assert sample.notes == {
        "error": "exception: the agent raised ValueError: no JSON",
        "hangs.error": "reward_timeout: the reward hangs did not return within 0.5 s",
    }


async def test_refusals_are_reported_once_also_if_the_group_fails(stage_of, code):
    stage = await stage_of(rewards=[f"{code}:raises"])
    stage.episodes.refusals["tool"] += 2
    events, _ = await run(stage, "Go.")
    assert [event for event in events if isinstance(event, RequestsRefused)] == [RequestsRefused({"tool": 2})]
    assert not stage.episodes.refusals


@pytest.mark.parametrize("mask_truncated", [False, True])
async def test_each_token_has_its_turns_advantage_in_every_sequence(stage_of, mask_truncated):
    said = iter(["one", "x" * 300, "three", "four"])
    stage = await stage_of(lambda *_: next(said), mask_truncated=mask_truncated)
    client = Client(stage)
    first = await client.ask([QUESTION])
    second = await client.ask([QUESTION, first, {"role": "user", "content": "More."}], max_tokens=5)
    await client.ask([QUESTION, first, {"role": "user", "content": "Otherwise."}])
    await client.ask([QUESTION, first, {"role": "user", "content": "More."}, second, QUESTION])
    sample = await client.sample()
    assert (sample.turns, len(sample.sequences)) == (4, 2)
    sample.turn_advantages = [1.0, -1.0, 2.0, -2.0]
    group = Group(
        group_id=0, prompt_id="p:1", source="", epoch=0, prompt="", answer=None, metadata={}, samples=[sample]
    )
    batch = Batch(0, [group], {}, 0)
    turns = {value: list(ids) for value, (_, ids) in zip(sample.turn_advantages, stage.sampled, strict=True)}
    for parts in ([batch.to_torch()], [batch.to_torch(packed=True)], list(batch.micro_batches(1))):
        ids = {value: [] for value in turns}
        for tensors in parts:
            advantages = tensors["advantages"]
            assert ((advantages != 0) == (tensors["versions"] >= 0)).all()
            assert (tensors["loss_mask"] == (advantages != 0) & ((advantages != -1) | (not mask_truncated))).all()
            for value in turns:
                ids[value] += tensors["input_ids"][advantages == value].tolist()
        assert ids == turns
    assert (sample.advantage, zero_advantage(group)) == (0, True)
