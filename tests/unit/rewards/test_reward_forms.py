"""Rewards written for other frameworks, rewards for a whole group, and the remote reward."""

import asyncio
import textwrap

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from rollout_service.usercode.process import CallFailed

FUNCTIONS = """
    def trl_text(prompts, completions, level, answer, **kwargs):
        assert (prompts, answer, kwargs["trainer_state"].global_step) == (["q", "q"], ["a", "a"], 7)
        return [len(text) * each for text, each in zip(completions, level)]

    async def trl_chat(completions, completion_ids):
        return [None if c[0]["content"] == "skip" else len(ids) for c, ids in zip(completions, completion_ids)]

    def too_few(completions):
        return [1]

    def verl(data_source, solution_str, ground_truth, extra_info=None):
        return {"score": float(solution_str == ground_truth), "pred": solution_str, data_source: extra_info["index"]}

    async def slime(args, sample, **kwargs):
        assert (sample.tokens, sample.response_length, sample.status.name) == ([8, 9, 0, 1, 2], 3, "COMPLETED")
        return args.bonus * args.n_samples_per_prompt * (sample.response == sample.label)

    async def slime_group(args, samples):
        return [sorted(s.response for s in samples).index(sample.response) for sample in samples]
"""


@pytest.fixture(autouse=True)
def functions(tmp_path):
    (tmp_path / "mine.py").write_text(textwrap.dedent(FUNCTIONS))


async def test_each_form_is_recognised_by_its_parameters(group_scorer_of):
    slime = {"function": "mine.py:slime", "args": {"bonus": 5}}
    score = await group_scorer_of("mine.py:trl_text", "mine.py:verl", slime, "mine.py:slime_group")
    reward_sums = await score(["bb", "a"], metadata={"level": 3, "data_source": "gsm", "extra_info": {"index": 4}})
    assert [reward_sum.scores for reward_sum in reward_sums] == [
        {"trl_text": 6, "verl": 0, "gsm": 4, "slime": 0, "slime_group": 1},
        {"trl_text": 3, "verl": 1, "gsm": 4, "slime": 10, "slime_group": 0},
    ]


async def test_none_means_that_a_trl_reward_does_not_apply(group_scorer_of):
    chat = [{"role": "user", "content": "q"}]
    both = await group_scorer_of("mine.py:trl_chat", "exact_match")
    assert [reward_sum.scores for reward_sum in await both(["skip", "a"], prompt=chat)] == [
        {"exact_match": 0},
        {"trl_chat": 3, "exact_match": 1},
    ]
    with pytest.raises(CallFailed, match="every reward returned None"):
        await (await group_scorer_of("mine.py:trl_chat"))(["skip", "a"], prompt=chat)


async def test_a_list_of_the_wrong_length_is_an_error(group_scorer_of):
    with pytest.raises(CallFailed, match="a list of 2 is expected"):
        await (await group_scorer_of("mine.py:too_few"))(["a", "b"])


async def test_a_reward_may_be_for_some_sets_only(group_scorer_of):
    entries = {"function": "exact_match", "sets": "easy"}, {"function": "regex", "args": {"pattern": "a"}}
    score = await group_scorer_of(*entries, prompts=["easy.txt", "hard.txt"])
    assert [(await score(["a"], source))[0].reward for source in ("easy", "hard")] == [2, 1]


async def test_the_remote_reward_tries_again_and_then_gives_up(group_scorer_of, monkeypatch):
    scripts = {"flaky": [503, "hang", 200], "down": [500] * 3, "refused": [404], "nonsense": ["text"]}

    async def judge(request):
        body = await request.json()
        assert (request.headers["Authorization"], body["prompt"], body["answer"]) == ("Bearer secret", "q", "a")
        if (move := scripts[body["completion"]].pop(0)) == "hang":
            await asyncio.Event().wait()
        return web.Response(text="fine") if move == "text" else web.json_response({"reward": 0.5}, status=move)

    monkeypatch.setenv("JUDGE_TOKEN", "secret")
    app = web.Application()
    app.add_routes([web.post("/score", judge)])
    async with TestServer(app) as server:
        args = {"url": str(server.make_url("/score")), "seconds": 2, "token_variable": "JUDGE_TOKEN"}
        score = await group_scorer_of({"function": "remote", "args": args})
        flaky, down, refused, nonsense = await asyncio.gather(*(score([s]) for s in scripts), return_exceptions=True)
    assert flaky[0].reward == 0.5
    assert "3 times, and last got the status 500" in str(down)
    assert "1 times, and last got the status 404" in str(refused)
    assert isinstance(nonsense, CallFailed)
    assert not any(scripts.values())
