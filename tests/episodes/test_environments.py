"""Environments with tool calls, and what an episode's text and masks hold."""

import asyncio
import json
from collections import Counter

import pytest

from rollout_service import ConfigError
from rollout_service.model.template import EXAMPLE_TOOL
from rollout_service.rewards.calls import RewardCall, RewardSample
from rollout_service.rewards.scorer import RewardSum, Scorer
from tests.support.chat_models import save_chat_model
from tests.support.scripted_engine import trained_turns
from tests.support.services import ROOT

TOYS = ROOT / "tests/episodes/toy_tools.py"
ATLAS = """
from __future__ import annotations
from pydantic import BaseModel, Field

class Place(BaseModel):
    city: str

class Atlas:
    def locate(self, workspace: NotImported, place: Place, zoom: int = Field(3, description="How close.")) -> Map:
        return f"{place.city} {zoom} {workspace.path.name}"

atlas = Atlas()
"""


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


async def scores_of(stage, answer=None):
    """Of the last episode, by the config's rewards."""
    episode, scorer, scores = stage.episode, Scorer(stage.config), RewardSum()
    sample = RewardSample(episode.completion, "stop", response_ids=episode.last.response.ids)
    sample.tagged, sample.episode_tokens = episode.tagged, episode.tokens
    try:
        await scorer.start()
        await scorer.score(RewardCall(stage.wanted(answer=answer).prompt.row, "p", [sample]), [scores])
    finally:
        scorer.close()
    return scores.scores


async def test_plain_functions_serve_as_tools(stage_of):
    turns = [
        call("divide", a=1, b=4) + call("shout", text="é"),
        call("divide", a=1, b=0) + call("divide", a="x"),
        "Done.",
    ]
    stage = await stage_of(turns, environment={"tools": f"{TOYS}:TOOLS"})
    sample = await stage.play()
    results = [message["content"] for message in sample.messages if message["role"] == "tool"]
    assert results[:3] == ["0.25", "É", "Error: ZeroDivisionError: float division by zero"]
    assert results[3].startswith("Error: a: Input should be a valid number")
    schema = (
        '"description": "Divides a by b.", "parameters": {"properties": {"a": {"type": "number"}, "b": {"default": 1'
    )
    assert schema in stage.text(sample.prompt_ids)
    assert "<tool_response>\n0.25\n</tool_response>" in stage.text(sample.response_ids)
    assert trained_turns(sample.sequences) == stage.sampled
    assert (sample.finish_reason, sample.scores, stage.episode.completion) == ("stop", {}, "Done.")


async def test_a_tools_postponed_annotations_and_defaults_are_kept(stage_of, tmp_path):
    (code := tmp_path / "atlas.py").write_text(ATLAS)
    turns = [call("locate", place={"city": "Cork"}), "Done."]
    stage = await stage_of(turns, environment={"tools": f"{code}:atlas.locate", "sandbox": "none"})
    sample = await stage.play()
    assert sample.messages[2]["content"] == "Cork 3 workspace"
    assert '"description": "How close."' in stage.text(sample.prompt_ids)


async def test_a_class_beside_tools_gets_the_turns_without_a_call(stage_of):
    turns = ["One.", call("shout", text="a"), "<tool_call>{", "Three."]
    stage = await stage_of(turns, environment={"function": f"{TOYS}:Talks", "tools": f"{TOYS}:shout"})
    sample = await stage.play()
    assert [message["role"] for message in sample.messages[::2]] == ["user", "user", "tool", "user"]
    assert (sample.reward, stage.scored.malformed_calls, sample.messages[5]["content"]) == (1, 1, "<tool_call>{")


async def test_step_gets_parsed_calls_if_it_declares_them(stage_of):
    turns = [call("tide_table", city="Brest") + call("tide_table", city="Cork"), "Done."]
    stage = await stage_of(turns, environment=f"{TOYS}:ReadsCalls")
    sample = await stage.play()
    _, turn, *results, _ = sample.messages
    assert [(each["tool_call_id"], each["content"]) for each in results] == [
        (made["id"], city) for made, city in zip(turn["tool_calls"], ["Brest", "Cork"], strict=True)
    ]
    assert "Gives the tides." in stage.text(sample.prompt_ids)


async def test_a_rows_tools_stay_in_an_opening_that_the_environment_adds_to(stage_of):
    stage = await stage_of(environment={"tools": f"{TOYS}:shout"})
    prompt = stage.text((await stage.play(tools=[EXAMPLE_TOOL])).prompt_ids)
    assert ("tide_table" in prompt, "shout" in prompt) == (True, True)


@pytest.mark.parametrize(
    ("environment", "cause"),
    [
        ({"tools": f"{TOYS}:Talks"}, "is not a function, or a list of functions"),
        ({"tools": [f"{TOYS}:TOOLS", f"{TOYS}:shout"]}, "two are called shout"),
        ({"tools": f"{TOYS}:shout", "function": f"{TOYS}:ReadsCalls"}, "step cannot take tool_calls too"),
    ],
)
async def test_tools_that_cannot_be_used_are_refused(stage_of, environment, cause):
    with pytest.raises(ConfigError, match=cause):
        await stage_of(environment=environment)


async def test_tools_that_hang_hold_up_no_other(stage_of):
    def say(context, _):
        return call("hang") if "Hang." in context else call("divide", a=1)

    stage = await stage_of(
        say, environment={"tools": [f"{TOYS}:hang", f"{TOYS}:divide"], "timeout_seconds": 1, "max_turns": 2}
    )
    hung = await asyncio.gather(*(stage.episodes.play(stage.wanted("Hang."), 1, stage.take_turn) for _ in range(40)))
    assert {episode.error.cause for episode in hung} == {"timeout"}
    assert (await stage.play()).messages[2]["content"] == "1.0"


@pytest.mark.parametrize(
    ("in_a_thread", "last_is_busy", "innocent_per_process"),
    [(False, False, [20, 20]), (True, False, [20, 20]), (True, True, [1, 19, 20])],
)
async def test_only_episodes_that_were_running_at_a_crash_end_up_alone(
    stage_of, tmp_path, in_a_thread, last_is_busy, innocent_per_process
):
    log = tmp_path / "log"

    def say(context, _):
        return call("crash", log=str(log)) if in_a_thread and "culprit" in context else "Hello."

    environment = {"function": f"{TOYS}:Crashes", "tools": f"{TOYS}:crash", "timeout_seconds": 30}
    stage = await stage_of(say, environment=environment, sampling={"max_new_tokens": 500})
    plays = [stage.play(prompt, log=str(log), last_is_busy=last_is_busy) for prompt in ["culprit", *["innocent"] * 20]]
    culprit, *innocent = await asyncio.gather(*plays)
    assert culprit.scores == {"environment": 0}
    assert [sample.reward for sample in innocent] == [1] * 20
    starts = Counter(log.read_text().splitlines())
    assert [count for line, count in starts.items() if "culprit" in line] == [1, 1]
    assert sorted(count for line, count in starts.items() if "innocent" in line) == innocent_per_process


async def test_a_middle_turn_that_is_cut_off_is_masked_alone(stage_of):
    settings = {"environment": f"{TOYS}:Talks", "sampling": {"max_new_tokens": 10}, "mask_truncated": True}
    stage = await stage_of(["One.", "x" * 50, "Three."], **settings)
    sample = await stage.play()
    assert stage.text(sample.response_ids[sample.loss_mask]) == "One.<|im_end|>Three.<|im_end|>"
    assert sample.finish_reason == "stop"


@pytest.mark.parametrize(("limits", "penalty"), [({}, 0), ({"max_turns": 3}, -0.5)])
async def test_overlong_penalty_holds_the_models_tokens_against_the_episodes_limit(stage_of, limits, penalty):
    environment = {"function": f"{TOYS}:Talks", **limits}
    settings = {"rewards": ["overlong_penalty"], "sampling": {"max_new_tokens": 10}}
    stage = await stage_of(["x" * 8] * 3, environment=environment, **settings)
    await stage.play()
    assert await scores_of(stage) == {"overlong_penalty": penalty}  # 27 tokens of 80, or of 30


@pytest.mark.parametrize("keep", [False, True])
async def test_built_in_rewards_see_a_closing_tag_that_stopped_the_turn(stage_of, keep):
    rewards = [{"function": "regex", "args": {"pattern": "<answer>(.*)</answer>"}}]
    sampling = {"stop": "</answer>", "keep_stop_text": keep}
    stage = await stage_of(["<answer>3</answer> more"], rewards=rewards, sampling=sampling)
    assert (await stage.play()).text == "<answer>3" + "</answer>" * keep
    assert await scores_of(stage, "3") == {"regex": 1}


@pytest.mark.parametrize("keep", [False, True])
async def test_math_passes_over_reasoning_in_tags_that_are_special_tokens(stage_of, tmp_path, keep):
    model = save_chat_model(tmp_path / "model")
    tokens = json.loads((model / "tokenizer.json").read_text())
    for token in tokens["added_tokens"]:
        token["special"] |= "think" in token["content"]
    (model / "tokenizer.json").write_text(json.dumps(tokens))
    said = "<think>maybe \\boxed{3}</think> I give up."
    stage = await stage_of([said], model, rewards=["math"], sampling={"keep_special_tokens": keep})
    assert (await stage.play()).text == (said if keep else "maybe \\boxed{3} I give up.")
    assert await scores_of(stage, "3") == {"math": 0}
