"""Which failures of a reward count against the sample, and which fail its group."""

import asyncio
import textwrap

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from rollout_service import Verdict, wire
from rollout_service.config.functions import FunctionConfig
from rollout_service.core.batching.filters import reason_of
from rollout_service.core.messages import EpisodeError
from rollout_service.rewards import gym_scoring
from rollout_service.rewards.calls import RewardCall, RewardSample
from rollout_service.rewards.scorer import RewardSum, Scorer
from rollout_service.usercode.process import CallFailed
from tests.support.world import config_of

FUNCTIONS = """
    import asyncio, os, time
    from rollout_service import InfrastructureError

    def down():
        raise InfrastructureError("no sandbox")

    def crash_then_down(mark):
        if os.path.exists(mark):
            down()
        open(mark, "w").close()
        os._exit(1)

    def each(completion):
        return eval(completion)

    async def each_async(completion):
        result = eval(completion)
        return await result if asyncio.iscoroutine(result) else result

    def centred(completions):
        values = [eval(each) for each in completions]
        return [value - sum(values) / len(values) for value in values]

    def never(completions):
        return [None] * len(completions)
"""
HANG, CRASH = "time.sleep(600)", "os._exit(3)"


@pytest.fixture(autouse=True)
def functions(tmp_path):
    (tmp_path / "mine.py").write_text(textwrap.dedent(FUNCTIONS))


def outcomes(reward_sums):
    return [(each.reward, each.error and each.error.cause, bool(each.missing)) for each in reward_sums]


@pytest.mark.parametrize(
    ("function", "hang", "rewards"),
    [("each", HANG, [1, 3]), ("each_async", "asyncio.sleep(600)", [1, 3]), ("centred", HANG, [-1, 1])],
)
async def test_a_completion_that_hangs_or_crashes_a_reward_lacks_that_score(group_scorer_of, function, hang, rewards):
    score = await group_scorer_of({"function": f"mine.py:{function}", "timeout_seconds": 1, "processes": 1})
    sums = await score(["1", hang, CRASH, "3"])
    first, last = [(reward, None, False) for reward in rewards]
    assert outcomes(sums) == [first, (0, "reward_timeout", True), (0, "crash", True), last]
    assert sums[1].notes == {"error": f"reward_timeout: the reward {function} did not return within 1 s"}


async def test_a_reward_that_raises_or_hangs_on_all_fails_the_group(group_scorer_of):
    for function in ("each", "centred"):
        score = await group_scorer_of({"function": f"mine.py:{function}", "timeout_seconds": 0.5, "processes": 1})
        with pytest.raises(CallFailed, match="raised ZeroDivisionError"):
            await score(["1", "1 / 0"])
        with pytest.raises(CallFailed, match="did not return"):
            await score([HANG, HANG])


@pytest.mark.parametrize(("function", "reward"), [("each", 2), ("centred", 0)])
async def test_on_error_zero_scores_all_but_a_fault_of_the_infrastructure(group_scorer_of, tmp_path, function, reward):
    score = await group_scorer_of({"function": f"mine.py:{function}", "on_error": "zero", "processes": 1})
    sums = await score(["2", "1 / 0", "float('nan')"])
    assert outcomes(sums) == [(reward, None, False), (0, "exception", True), (0, "unusable", True)]
    assert "mine.py" in sums[1].error.trace
    assert outcomes(await score(["1 / 0"])) == [(0, "exception", True)]
    for completion in ("down()", f"crash_then_down('{tmp_path}/mark')"):
        with pytest.raises(CallFailed, match="InfrastructureError: no sandbox"):
            await score(["2", completion])


async def test_a_server_that_does_not_answer_for_one_sample_fails_the_group(group_scorer_of):
    async def judge(request):
        if (await request.json())["completion"] == "slow":
            await asyncio.Event().wait()
        return web.json_response(1)

    app = web.Application()
    app.add_routes([web.post("/", judge)])
    async with TestServer(app) as server:
        entry = {"function": "remote", "args": {"url": str(server.make_url("/"))}, "timeout_seconds": 3}
        strict, lenient = await group_scorer_of(entry), await group_scorer_of(entry | {"on_error": "zero"})
        failure, sums = await asyncio.gather(strict(["a", "slow"]), lenient(["a", "slow"]), return_exceptions=True)
    assert (type(failure), "did not return" in str(failure)) == (CallFailed, True)
    assert outcomes(sums) == [(1, None, False), (0, "reward_timeout", True)]


async def test_a_broken_episode_that_no_reward_applies_to_lacks_their_scores(tmp_path):
    scorer = Scorer(config_of(rewards=[{"function": f"{tmp_path}/mine.py:never", "weight": 2}]))
    broken = RewardSum(notes={"error": "the agent's own note"})
    broken.add_error(EpisodeError("timeout", "it hung \ud800"))
    try:
        await scorer.start()
        call = RewardCall(b'{"prompt": "q", "answer": null, "metadata": {}}', "p", [RewardSample("", "stop")])
        await scorer.score(call, [broken])
    finally:
        scorer.close()
    assert (broken.reward, broken.scores, broken.missing) == (0, {"never": 0}, {"never": 2})
    assert broken.notes == {"error": "timeout: it hung ?", "reward.error": "the agent's own note"}


async def test_lone_surrogates_in_names_and_reasons_are_cleaned(group_scorer_of):
    [result] = await (await group_scorer_of("mine.py:each"))([r"{'reward': 1, 'a\ud800': 2, 'b\udfff': 'c\ud800'}"])
    assert (result.scores, result.notes) == ({"each": 1, "a?": 2}, {"b?": "c?"})
    reason = reason_of(Verdict(False, "odd\ud800"), FunctionConfig(function="mine.py:keep"), None)
    assert wire.decode(wire.encode(reason), str) == "odd?"


def test_a_gym_scorer_that_the_answer_breaks_gives_0_but_a_broken_row_raises(monkeypatch):
    def swallows_the_interruption():
        try:
            return eval("9**9**9**9")
        except BaseException:
            return 1

    names = {"swallows": swallows_the_interruption}
    monkeypatch.setattr(gym_scoring, "_scorer_of", lambda _: lambda given, _: eval(given, names))
    monkeypatch.setattr(gym_scoring, "CPU_SECONDS", 0.1)
    answers = ["0.5", "{}[0]", "None", "__import__('sys').exit()", "float('inf')", "9**9**9**9", "swallows()"]
    assert [gym_scoring.score("toy", given, {"answer": "1"}) for given in answers] == [0.5, 0, 0, 0, 0, 0, 0]
    with pytest.raises(NameError, match="absent"):
        gym_scoring.score("toy", "1 / 0", {"answer": "absent"})
