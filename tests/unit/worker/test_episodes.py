"""Episodes with a real environment process and a scripted model."""

import asyncio
import json

import numpy as np
import pytest

from rollout_service import ConfigError
from rollout_service.core.messages import Generate
from rollout_service.engines.responses import Response
from rollout_service.episodes.messages import GenerateRequest, Prompt
from rollout_service.episodes.play import Episodes
from rollout_service.model.dialogue import Dialogue
from rollout_service.model.files import inspect_model
from tests.support.environments import three_turns
from tests.support.words import WORDS
from tests.support.world import config_of


@pytest.fixture
async def player_of(tiny_model, tmp_path):
    started = []

    async def player_of(environment, say=("w5 w6",) * 9):
        config = config_of(model=str(tiny_model), environment=environment, sampling={"max_new_tokens": 50})
        dialogue = Dialogue(config, inspect_model(str(tiny_model)))
        started.append(episodes := Episodes(config, dialogue, agent_log=tmp_path / "log", address=""))
        await episodes.start()

        async def play(prompt, answer=None):
            requests = []

            async def turn(request):
                text, version = say[len(requests)], len(requests)
                requests.append(request)
                ids = np.array([20, 0], np.int32)  # encoding the text again would give other ids
                return Response(
                    ids=ids,
                    logprobs=np.full(2, -1, np.float32),
                    versions=np.full(2, version, np.int32),
                    oldest_version=version,
                    text=text,
                    per_token={"experts": np.full((2, 2), 7, np.uint8)},
                )

            row = json.dumps({"prompt": prompt, "answer": answer, "metadata": {}}).encode()
            work = Generate(group_id=0, row=0, evaluation=None, seeds={0: 1}, lineage=0, least_version=0)
            return await episodes.play(
                GenerateRequest(work, Prompt(np.array([1], np.int32), row, "p")), 1, turn
            ), requests

        play.settle = episodes.close
        return play

    yield player_of
    for episodes in started:
        await episodes.close(0)


def words(ids):
    return " ".join(WORDS[each] for each in ids)


async def test_each_turn_continues_the_very_ids_of_the_last(player_of, tmp_path):
    episode, requests = await (await player_of(three_turns(tmp_path)))("w1")
    response = episode.last.response
    assert words(episode.last.prompt_ids) == "<s> system w900 user w1 assistant"
    assert words(response.ids) == "w13 <unk> user w901 assistant w13 <unk> user w902 assistant w13 <unk>"
    assert response.versions.tolist() == [0, 0, -1, -1, -1, 1, 1, -1, -1, -1, 2, 2]
    assert response.logprobs.tolist() == [-1, -1, 0, 0, 0, -1, -1, 0, 0, 0, -1, -1]
    experts = response.per_token["experts"]
    assert (experts.dtype, experts.tolist()) == (np.uint8, [[0, 0] if v < 0 else [7, 7] for v in response.versions])
    assert [words(r.prompt_ids) for r in requests] == [
        words([*episode.last.prompt_ids, *response.ids[:end]]) for end in (0, 5, 10)
    ]
    assert len({request.seed for request in requests}) == 3
    assert (response.oldest_version, episode.reward_sum.scores) == (0, {"environment": 1, "turns": 3})


@pytest.mark.parametrize(("limit", "asked"), [({"max_turns": 4}, [50] * 4), ({"max_tokens": 12}, [12, 7, 2])])
async def test_a_limit_cuts_an_episode_off_after_a_turn_of_the_model(player_of, tmp_path, limit, asked):
    episode, requests = await (await player_of(three_turns(tmp_path, **limit)))("w806")
    assert [request.sampling.max_new_tokens for request in requests] == asked
    assert (episode.last.response.finish_reason, episode.reward_sum.reward, words(episode.last.response.ids[-1:])) == (
        "length",
        0,
        "<unk>",
    )


async def test_a_failing_episode_harms_no_other_and_is_closed(player_of, tmp_path):
    causes = {"w801": "KeyError", "w802": "timeout_seconds", "w804": "returned None", "w805": "the model lacks"}
    play = await player_of(three_turns(tmp_path, timeout_seconds=2))
    good, *bad = await asyncio.gather(*map(play, ["w1", *causes]))
    assert good[0].reward_sum.scores["turns"] == 3
    for (episode, _), cause in zip(bad, causes.values(), strict=True):
        assert (episode.turns, episode.reward_sum.reward, cause in episode.error.message) == (1, 0, True), episode.error
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(play("w802 abandoned"), 0.5)
    await play.settle(30)
    assert sorted((tmp_path / "closed").read_text().splitlines()) == sorted(["w1", "w802 abandoned", *causes])


async def test_an_episode_that_kills_its_process_fails_alone(player_of, tmp_path):
    play = await player_of(three_turns(tmp_path))
    first, killer, last = await asyncio.gather(*map(play, ["w1", "w803", "w2"]))
    assert (first[0].reward_sum.scores["turns"], last[0].reward_sum.scores["turns"]) == (3, 3)
    assert (killer[0].error.cause, killer[0].reward_sum.missing) == ("crash", {"environment": 1})


async def test_the_calculator_example(player_of):
    turns = ["<calc>__import__('os')</calc>", "<calc>12 * -7</calc>", "It is -84."]
    play = await player_of("rollout_service.examples.calculator:Calculator", turns)
    episode, _ = await play("w1", "-84")
    assert (episode.reward_sum.reward, episode.reward_sum.scores["tool_calls"]) == (1, 2)
    assert (await play("w1", "84"))[0].reward_sum.reward == 0


async def test_a_class_without_async_methods_is_refused(player_of):
    with pytest.raises(ConfigError, match="async methods start and step"):
        await player_of("collections:Counter")
