import asyncio
import textwrap

import pytest

from rollout_service import ConfigError, rewards
from rollout_service.usercode.process import CallFailed

FUNCTIONS = """
    import asyncio, os, signal, time

    def moody(completion):
        signal.signal(signal.SIGALRM, signal.SIG_IGN)  # only the main thread may
        print("noise on standard output")
        return eval(completion)

    async def moody_async(completion):
        await asyncio.sleep(0.05)
        result = eval(completion)
        return await result if asyncio.iscoroutine(result) else result

    def detailed(prompt, answer, metadata, response_ids, finish_reason, bonus):
        assert (prompt, answer, finish_reason) == ("q", "a", "stop")
        return {"reward": bonus, "level": metadata["level"], "tokens": len(response_ids)}

    def wrong_form(solution_text):
        return 0
"""


def test_the_simple_built_ins():
    assert [rewards.exact_match(text, "007") for text in (" 007\n", "7")] == [1, 0]
    assert [rewards.regex(text, r"(\d+)", "4") for text in ("4, not 5", "5, not 4", "none")] == [1, 0, 0]
    assert rewards.regex("<a></a>", "<a>.*</a>") == 1
    assert [rewards.overlong_penalty(range(n), 100, 20) for n in (10, 80, 90, 100, 200)] == [0, 0, -0.5, -1, -1]


@pytest.fixture
def scorer_of(tmp_path, group_scorer_of):
    (tmp_path / "mine.py").write_text(textwrap.dedent(FUNCTIONS))

    async def scorer_of(*entries):
        score_group = await group_scorer_of(*entries, sampling={"max_new_tokens": 3})

        async def score(completion):
            [reward_sum] = await score_group([completion], metadata={"level": 2})
            return reward_sum.reward, reward_sum.scores

        return score

    return scorer_of


async def test_several_rewards_are_weighed_and_keep_their_raw_scores(scorer_of):
    detailed = {"function": "mine.py:detailed", "args": {"bonus": 4}, "weight": 0.5}
    score = await scorer_of({"function": "exact_match"}, detailed, {"function": "overlong_penalty"})
    assert await score("a") == (2, {"exact_match": 1, "detailed": 4, "overlong_penalty": -1, "level": 2, "tokens": 3})


BAD = {
    "1 / 0": "raised ZeroDivisionError",
    "time.sleep(600)": "did not return within 1 s",
    "os._exit(3)": "crashed",
    "os.kill(os.getpid(), signal.SIGSEGV)": "crashed",
    "__import__('sys').exit()": "raised SystemExit",
    "None": "returned None",
    "float('nan')": "returned nan",
    "'1'": "returned '1'",
    "{'score': 1}": "without the key 'reward'",
}


@pytest.mark.parametrize("function", ["moody", "moody_async"])
async def test_a_bad_reward_is_an_error_and_harms_no_other_call(scorer_of, function):
    score = await scorer_of({"function": f"mine.py:{function}", "timeout_seconds": 1})
    results = await asyncio.gather(*(score(text) for bad in BAD for text in (bad, "1")), return_exceptions=True)
    assert [reward for reward, _ in results[1::2]] == [1] * len(BAD)
    for result, cause in zip(results[::2], BAD.values(), strict=True):
        assert isinstance(result, CallFailed)
        assert cause in str(result)


async def test_async_rewards_run_side_by_side(scorer_of):
    score = await scorer_of({"function": "mine.py:moody_async", "processes": 1})
    meet = "globals().setdefault('barrier', asyncio.Barrier(20)).wait()"
    assert sorted(reward for reward, _ in await asyncio.gather(*(score(meet) for _ in range(20)))) == list(range(20))


async def test_a_cancelled_call_does_not_fail_the_next(scorer_of):
    score = await scorer_of({"function": "mine.py:moody", "timeout_seconds": 1, "processes": 1})
    hanging = asyncio.ensure_future(score("time.sleep(600)"))
    await asyncio.sleep(0.2)
    hanging.cancel()
    assert (await score("1"))[0] == 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("mine.py:absent", "no function called 'absent'"),
        ("no_such_package.rewards:score", "cannot import"),
        ("mine.py:wrong_form", "'solution_text'. A reward is given completion, prompt"),
    ],
)
async def test_a_function_that_cannot_be_called_is_refused(scorer_of, function, message):
    with pytest.raises(ConfigError, match=message):
        await scorer_of({"function": function})


async def test_a_process_that_is_killed_while_it_imports_is_started_again(scorer_of, tmp_path):
    dies_once = f"if not os.path.exists(mark := '{tmp_path}/died'):\n    open(mark, 'w')\n    os.kill(os.getpid(), 9)"
    (tmp_path / "mine.py").write_text(textwrap.dedent(FUNCTIONS) + dies_once)
    score = await scorer_of({"function": "mine.py:moody"})
    assert ((await score("1"))[0], (tmp_path / "died").exists()) == (1, True)
