"""An agent's process: what it is given, how it ends, and what it leaves behind."""

import asyncio
import subprocess
import sys

import psutil
import pytest

from rollout_service import ConfigError
from rollout_service.engines.errors import EngineFault
from rollout_service.episodes.player import AgentFailed
from rollout_service.usercode import output
from tests.support.chat_models import save_chat_model
from tests.support.scripted_engine import trained_turns
from tests.support.services import ROOT, eventually

TOYS = str(ROOT / "tests/episodes/toy_agents.py")


def toy(**settings):
    return {"function": f"{TOYS}:solve", **settings}


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def pids_in(folder):
    await asyncio.to_thread(eventually, (folder / "pids").exists)
    return list(map(int, (folder / "pids").read_text().split()))


async def assert_all_end(folder):
    pids = await pids_in(folder)
    await asyncio.to_thread(eventually, lambda: not any(map(is_alive, pids)), 30)


async def test_a_function_returns_scores_or_its_answer_or_nothing(stage_of):
    stage = await stage_of(agent=toy())
    sample = await stage.play()
    assert (sample.reward, sample.scores, sample.text) == (1, {"agent": 1, "seed": 1}, "Hello.")
    for result, completion in (("42", "42"), (None, "Hello.")):
        await stage.play(result=result)
        assert (stage.episode.completion, stage.episode.reward_sum.scores) == (completion, {})


@pytest.mark.parametrize(
    ("prompt", "metadata", "cause", "message", "trace"),
    [
        ("raise", {}, "exception", "the agent raised KeyError: 'no such tool'", 'raise KeyError("no such tool")'),
        ("crash", {}, "exit", "the agent exited with code 3: last words", "last words"),
        ("hang", {}, "timeout", "the agent took more than its timeout_seconds, 2 s", "time.sleep(600)"),
        ("Go.", {"result": [1]}, "unusable", "the agent returned [1], where a finite number is expected", ""),
    ],
)
async def test_an_error_after_a_turn_is_scored_and_leaves_no_child(
    stage_of, tmp_path, prompt, metadata, cause, message, trace
):
    timeout = 2 if prompt == "hang" else 100
    stage = await stage_of(agent=toy(args={"folder": str(tmp_path)}, timeout_seconds=timeout), rewards=[])
    sample = await stage.play(prompt, **metadata)
    assert (sample.scores, stage.episode.reward_sum.missing) == ({"agent": 0}, {"agent": 1})
    assert trained_turns(sample.sequences) == stage.sampled
    error = stage.episode.error
    assert (error.cause, error.message.startswith(message), trace in error.trace) == (cause, True, True), error
    await assert_all_end(tmp_path)
    assert (tmp_path / "cleaned").exists() == (prompt == "hang")


@pytest.mark.parametrize(
    ("prompt", "metadata", "cause"),
    [
        ("outage", {}, "the agent raised InfrastructureError: no container"),
        ("outage in a task", {}, "InfrastructureError: no container"),
        ("raise at once", {}, r"(?s)the agent raised KeyError: 'early'\nTraceback.*in solve"),
        ("refused", {}, "raised HTTPError.*Its last request was refused: logprobs is not supported"),
        ("Go.", {"result": "42"}, "the agent returned no reward, and the config has no `rewards`"),
    ],
)
async def test_what_the_policy_did_not_cause_fails_the_group(stage_of, prompt, metadata, cause):
    stage = await stage_of(agent=toy(), rewards=[])
    with pytest.raises(AgentFailed, match=cause):
        await stage.play(prompt, **metadata)
    assert stage.episodes.refusals == ({"unsupported": 1} if prompt == "refused" else {})
    logged = stage.log.read_text() if stage.log.exists() else ""
    assert ("A request was refused with 400: logprobs" in logged) == (prompt == "refused")


async def test_an_aborted_episode_leaves_no_child(stage_of, tmp_path):
    stage = await stage_of(agent=toy(args={"folder": str(tmp_path)}))
    playing = asyncio.create_task(stage.play("hang"))
    assert all(map(is_alive, await pids_in(tmp_path)))
    playing.cancel()
    await assert_all_end(tmp_path)


async def test_a_worker_that_is_killed_leaves_no_child(chat_model, tmp_path):
    program = f"""
import asyncio, pathlib
from tests.support.stage import Stage
async def main():
    agent = {toy(args={"folder": str(tmp_path)})}
    stage = Stage(pathlib.Path("{chat_model}"), pathlib.Path("{tmp_path}"), ["Hello."], agent=agent)
    await stage.episodes.start()
    await stage.play("hang")
asyncio.run(main())
"""
    with subprocess.Popen([sys.executable, "-c", program], cwd=ROOT) as worker:
        try:
            await pids_in(tmp_path)
        finally:
            worker.kill()
    await assert_all_end(tmp_path)


async def test_episodes_outlive_the_process_that_they_were_forked_from(stage_of, tmp_path):
    (meeting := tmp_path / "meeting").mkdir()
    stage = await stage_of(agent=toy(args={"folder": str(tmp_path)}))
    first = asyncio.create_task(stage.play("wait", 2, meeting=str(meeting)))
    psutil.Process((await pids_in(tmp_path))[0]).parent().parent().kill()
    second = await stage.play("wait", 2, meeting=str(meeting))
    assert ((await first).reward, second.reward) == (1, 1)


async def test_an_episode_that_is_killed_from_outside_begins_again_twice(stage_of, tmp_path):
    stage = await stage_of(agent=toy(args={"folder": str(tmp_path)}))
    playing = asyncio.create_task(stage.play("hang"))
    started = []
    for victim in ("agent", "keeper", "agent"):
        started += (pids := await pids_in(tmp_path))
        (tmp_path / "pids").unlink()
        agent, _, daemon = map(psutil.Process, pids)
        if victim == "keeper":
            daemon.kill()  # only the keeper could have found it
        (agent.parent() if victim == "keeper" else agent).kill()
    assert (await playing).reward == 0
    assert (stage.episode.error.cause, "was killed by signal 9" in stage.episode.error.message) == ("crash", True)
    await asyncio.to_thread(eventually, lambda: not any(map(is_alive, started)), 30)


async def test_waiting_for_the_model_does_not_count_against_the_timeout(stage_of):
    stage = await stage_of(agent=toy(timeout_seconds=2))
    stage.before_turn = lambda: asyncio.sleep(2.5)
    assert (await stage.play()).reward == 1


async def test_an_engines_fault_is_not_the_agents(stage_of):
    async def fail():
        raise EngineFault("down")

    stage = await stage_of(agent=toy())
    stage.before_turn = fail
    with pytest.raises(EngineFault):
        await stage.play()


@pytest.mark.parametrize(
    ("prompt", "limit", "turns"),
    [("forever", {"max_turns": 4}, 4), ("forever", {"max_tokens": 50}, 2), ("grow", {}, 3)],
)
async def test_a_limit_or_a_full_context_cuts_the_episode_off(stage_of, prompt, limit, turns):
    stage = await stage_of(agent=toy(**limit))
    sample = await stage.play(prompt)
    assert (sample.finish_reason, sample.scores, len(sample.messages)) == ("length", {"agent": 0}, 2 * turns)


@pytest.mark.parametrize(("limit", "tokens"), [({"max_turns": 3}, 3 * 7), ({"max_tokens": 24}, 24)])
async def test_parallel_requests_keep_to_the_limits_and_lose_no_turn(stage_of, limit, tokens):
    stage = await stage_of(agent=toy(**limit))
    stage.before_turn = lambda: asyncio.sleep(0.3)
    sample = await stage.play("parallel")
    assert (sample.finish_reason, stage.scored.loss_tokens) == ("length", tokens)
    assert sorted(trained_turns(sample.sequences)) == sorted(stage.sampled)


async def test_an_agent_may_fork(stage_of):
    assert (await (await stage_of(agent=toy())).play("fork")).reward == 1


async def test_refused_requests_do_not_keep_an_agent_from_its_timeout(stage_of):
    stage = await stage_of(agent=toy(timeout_seconds=0.5, max_turns=10**6))
    assert (await stage.play("insist")).finish_reason == "length"


async def test_an_agent_that_asks_again_and_again_after_a_refusal_meets_its_limit(stage_of):
    stage = await stage_of(agent=toy(max_turns=5))
    sample = await stage.play("insist")
    assert (sample.finish_reason, sample.reward, stage.episodes.refusals) == ("length", 0, {"context_full": 5})


async def test_a_function_may_score_what_was_done_before_the_limit(stage_of):
    stage = await stage_of(agent=toy(max_turns=3))
    sample = await stage.play("until refused")
    assert (sample.finish_reason, sample.scores, stage.episode.error) == ("length", {"agent": 3}, None)


async def test_an_agent_that_never_asks_the_model_fails(stage_of):
    with pytest.raises(AgentFailed, match="got no turn of the model"):
        await (await stage_of(agent=toy())).play("silent")


async def test_logs_are_bounded_and_keep_the_end(stage_of, monkeypatch):
    monkeypatch.setattr(output, "FILE_BYTES", 100_000)
    stage = await stage_of(agent=toy())
    for _ in range(3):
        await stage.play("flood")
    assert stage.log.read_text().startswith("--- group 0, seed 1\n")
    assert stage.log.read_text().endswith("line 199999 of a flood\n")
    assert [file.stat().st_size < 100_000 for file in stage.log.parent.glob("agents.log*")] == [True, True]


async def test_episodes_do_not_share_random_numbers(stage_of):
    stage = await stage_of(agent=toy())
    assert (await stage.play("random")).reward != (await stage.play("random")).reward


async def test_hundreds_are_open_at_once(stage_of, tmp_path):
    (meeting := tmp_path / "meeting").mkdir()
    stage = await stage_of(agent=toy())
    samples = await asyncio.gather(*(stage.play("wait", 200, meeting=str(meeting)) for _ in range(200)))
    assert [sample.reward for sample in samples] == [1] * 200


async def test_async_episodes_may_share_a_process_and_one_that_fails_harms_no_other(stage_of, tmp_path):
    stage = await stage_of(agent={"function": f"{TOYS}:solve_async", "processes": 1, "timeout_seconds": 3})
    plays = (stage.play(prompt, log=str(tmp_path / "log")) for prompt in ("Go.", "raise", "hang", "Go."))
    first, raised, hung, last = await asyncio.gather(*plays)
    assert first.reward == last.reward > 0  # their process's id
    assert ("raised KeyError" in raised.notes["error"], "timeout_seconds" in hung.notes["error"]) == (True, True)
    await asyncio.to_thread(eventually, (tmp_path / "cleaned").exists)


async def test_after_a_crash_of_a_shared_process_each_episode_has_its_own(stage_of, tmp_path):
    stage = await stage_of(agent={"function": f"{TOYS}:solve_async", "processes": 1})
    plays = (stage.play(prompt, log=str(tmp_path / "log")) for prompt in ("crash", "bystander"))
    crashed, bystander = await asyncio.gather(*plays)
    assert "exited with code 3" in crashed.notes["error"]
    assert len(trained_turns(bystander.sequences)) == 1


@pytest.mark.parametrize(
    ("agent", "cause"),
    [
        ({"command": ["no-such-program"]}, "there is no program 'no-such-program'"),
        ({"function": f"{TOYS}:start_children"}, "missing a required argument: 'folder'.*An agent is given base_url"),
        ({"function": f"{TOYS}:nothing"}, "has no function called 'nothing'"),
        (toy(processes=1), "is for an async function that takes base_url and api_key"),
        (toy(host="192.0.2.1"), "cannot listen on 192.0.2.1"),
    ],
)
async def test_an_agent_that_cannot_run_is_refused_at_the_start(stage_of, agent, cause):
    with pytest.raises(ConfigError, match=cause):
        await stage_of(agent=agent)


async def test_a_model_without_a_chat_template_is_refused_at_the_start(stage_of, tmp_path):
    model = save_chat_model(tmp_path / "model")
    (model / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    with pytest.raises(ConfigError, match="the model has no chat template"):
        await stage_of(model=model, agent=toy())
