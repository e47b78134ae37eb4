"""What an environment's episode is worth when it ends badly, and its rewards by turn."""

import asyncio
import os

import pytest

from rollout_service import ConfigError
from rollout_service.episodes.player import EnvironmentFailed
from tests.episodes.test_environments import TOYS, call
from tests.support.scripted_engine import trained_turns

OBEYS = {"function": f"{TOYS}:Obeys", "tools": [f"{TOYS}:evaluate", f"{TOYS}:unavailable"]}
FIRST = "('Go on.', 0.25)"


def results_of(sample):
    return [message["content"] for message in sample.messages if message["role"] == "tool"]


def logged(log):
    """The events, which must all have happened in one task."""
    events, tasks = zip(*map(str.split, log.read_text().splitlines()), strict=True)
    assert len(set(tasks)) == 1
    return list(events)


async def test_what_goes_wrong_after_a_turn_keeps_the_episode(stage_of):
    endings = [
        ("{}['key']", "exception", "the environment raised KeyError: 'key'", "in step\n"),
        ("exit(3)", "exception", "raised SystemExit: 3", "in step\n"),
        ("self.lose_a_task(OSError('no link'))", "exception", "raised ExceptionGroup", "OSError: no link"),
        ("None", "unusable", "returned None", ""),
        ("float('nan')", "unusable", "a finite number is expected", ""),
        ("('Go on.', 1, True)", "unusable", "a tuple must be an observation and a number", ""),
        ("('Go on.', None)", "unusable", "a finite number is expected", ""),
        ("{'role': 'user', 'content': object()}", "unusable", "not plain data", ""),
        ("{'role': 'user', 'content': 'Hi.', 1: 2}", "unusable", "not plain data", ""),
        ("{'role': 'assistant', 'tool_calls': 5}", "unusable", "cannot be rendered", ""),
        ("{'role': 'user', 'content': [{'type': 'image', 'image': 'no.png'}]}", "unusable", "there is no file", ""),
        ("{'role': 'user', 'content': [{'type': 'image', 'image': b'x'}]}", "unusable", "an image of", ""),
        (call("evaluate", code="'x' * 50_000_000"), "unusable", "characters at once", ""),
        ("os._exit(1)", "crash", "the environment crashed", ""),
    ]
    stage = await stage_of(turns := [FIRST, ""], environment=OBEYS)
    for turns[1], cause, message, trace in endings:
        stage.sampled.clear()
        sample = await stage.play()
        error = stage.episode.error
        assert (error.cause, message in error.message, trace in error.trace) == (cause, True, True), error
        assert (sample.scores, stage.episode.reward_sum.missing) == ({"environment": 0.25}, {"environment": 1})
        assert (sample.finish_reason, stage.episode.turn_rewards) == ("stop", [0.25, 0])
        assert [message["role"] for message in sample.messages] == ["user", "assistant"] * 2
        assert trained_turns(sample.sequences) == stage.sampled[-2:]


@pytest.mark.parametrize("turn", ["asyncio.sleep(600)", "self.ignore_cancellation()", call("evaluate", code="hang()")])
async def test_a_time_out_keeps_the_episode_and_closes_it_in_its_own_task(stage_of, tmp_path, turn):
    log = tmp_path / "log"
    stage = await stage_of([FIRST, turn], environment=OBEYS | {"timeout_seconds": 1, "args": {"log": str(log)}})
    sample = await stage.play()
    assert (sample.reward, stage.episode.turns, stage.episode.error.cause) == (0.25, 2, "timeout")
    assert logged(log)[-2:] == ["step", "closed"]


async def test_a_step_that_blocks_its_process_is_a_time_out(stage_of):
    stage = await stage_of([FIRST, "hang()"], environment=OBEYS | {"timeout_seconds": 1})
    assert ((await stage.play()).reward, stage.episode.error.cause) == (0.25, "timeout")


@pytest.mark.parametrize("turns", [[FIRST, "1"], [FIRST, "asyncio.sleep(600)"]])
async def test_an_episode_lives_in_one_task_until_its_end_or_its_abort(stage_of, tmp_path, turns):
    (log := tmp_path / "log").touch()
    stage = await stage_of(turns, environment=OBEYS | {"args": {"log": str(log)}})
    playing = asyncio.create_task(stage.play())
    while log.read_text().count("step") < 2:
        await asyncio.sleep(0.01)
    playing.cancel()
    await asyncio.wait([playing])
    await stage.episodes.close(30)
    assert logged(log) == ["__init__", "start", "step", "step", "closed"]


@pytest.mark.parametrize(
    "turn", [call("evaluate", code="hang()"), "asyncio.to_thread(evaluate, 'hang()')"], ids=["tool", "step"]
)
async def test_a_thread_that_hangs_is_ended_with_its_process(stage_of, turn):
    pid = call("evaluate", code="os.getpid()")
    stage = await stage_of(turns := [pid, turn], environment=OBEYS | {"timeout_seconds": 1})
    [old] = results_of(await stage.play())
    turns[1] = "1"
    sample = await stage.play()  # it needs the lock that the thread has
    assert (sample.reward, stage.episode.error) == (1, None)
    assert not os.path.exists(f"/proc/{old}")


async def test_a_time_out_that_leaves_no_thread_keeps_the_process(stage_of):
    turns = [call("evaluate", code="os.getpid()"), "asyncio.sleep(600)"]
    stage = await stage_of(turns, environment=OBEYS | {"timeout_seconds": 1})
    assert results_of(await stage.play()) == results_of(await stage.play())


async def test_only_faults_that_are_not_the_policys_fail_the_group(stage_of):
    stage = await stage_of(turns := [FIRST, ""], environment=OBEYS)
    for turns[1] in (
        "unavailable()",
        call("unavailable"),
        "self.lose_a_task(InfrastructureError('the index is down'))",
    ):
        with pytest.raises(EnvironmentFailed, match=r"(?s)toy_tools.py.*InfrastructureError: the index is down"):
            await stage.play()
    with pytest.raises(EnvironmentFailed, match=r"(?s)raised KeyError.*in start\n"):
        await stage.play("Raise.")


async def test_tools_alone_get_no_score_from_an_error(stage_of):
    stage = await stage_of([call("evaluate", code="os._exit(1)")], environment={"tools": f"{TOYS}:evaluate"})
    assert ((await stage.play()).scores, stage.episode.error.cause) == ({}, "crash")


async def test_rewards_of_steps_are_summed_and_kept_by_turn(stage_of):
    turns = [FIRST, call("evaluate", code="1"), "'Go on.'", "({'role': 'user', 'content': 'No.'}, -1)"]
    stage = await stage_of(turns, environment=OBEYS)
    turns.append("{'reward': 2, 'level': 7}")
    sample = await stage.play()
    assert (sample.scores, stage.episode.turn_rewards) == ({"environment": 1.25, "level": 7}, [0.25, 0, 0, -1, 2])
    assert stage.episode.reward_sum.missing == {}
    turns[:] = ["'Go on.'", "1"]
    assert ((await stage.play()).reward, stage.episode.turn_rewards) == (1, [])
    turns[:] = ["(None, -2)"]  # a penalty is not lost with its observation
    assert ((await stage.play()).reward, stage.episode.error.cause) == (-2, "unusable")


@pytest.mark.parametrize("limit", [{"max_turns": 2}, {"max_tokens": 300}])
async def test_what_was_done_until_a_limit_is_scored(stage_of, limit):
    stage = await stage_of([FIRST, "('word ' * 999, 0.5)"], environment=OBEYS | limit)
    sample = await stage.play()
    assert (sample.reward, sample.finish_reason, stage.episode.turn_rewards) == (0.75, "length", [0.25, 0.5])
    assert (stage.episode.error, stage.episode.reward_sum.missing) == (None, {"environment": 1})


async def test_lone_surrogates_are_cleaned(stage_of):
    turns = [
        call("evaluate", code="'a' + chr(0xD800)") + call("evaluate", code="{}[chr(0xD800)]"),
        "'c' + chr(0xDC00)",
        "{'role': 'user', 'content': 'd' + chr(0xDC00)}",
        "1",
    ]
    stage = await stage_of(turns, environment=OBEYS)
    sample = await stage.play()
    heard = [message["content"] for message in sample.messages[1:] if message["role"] != "assistant"]
    assert heard == ["a?", "Error: KeyError: '\\ud800'", "c?", "d?"]
    assert (sample.scores, stage.episode.error) == ({"environment": 1}, None)


async def test_a_tool_that_raises_stop_iteration_gives_an_error(stage_of):
    stage = await stage_of([call("evaluate", code="next(iter([]))"), "1"], environment=OBEYS)
    assert results_of(await stage.play()) == ["Error: RuntimeError: the tool raised StopIteration"]


async def test_a_step_that_cannot_be_called_is_refused(stage_of, tmp_path):
    code = tmp_path / "game.py"
    code.write_text("class Game:\n async def start(self): ...\n async def step(self, completion, answer): ...")
    with pytest.raises(ConfigError, match=r"step takes the model's text.*'answer'"):
        await stage_of(environment=f"{code}:Game")
