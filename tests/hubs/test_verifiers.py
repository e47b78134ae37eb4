"""The verifiers example, with a task set of the real package."""

import json
import subprocess
from pathlib import Path

import pytest

from rollout_service.episodes.player import AgentFailed
from rollout_service.examples import verifiers_tasks
from tests.episodes.test_environments import call
from tests.support.scripted_engine import trained_turns

LOOK = call("catalogue_find", title="ledger")


@pytest.fixture
def play(hubs, stage_of, monkeypatch, tmp_path):
    python = str(hubs / "verifiers/bin/python")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent / "tasks"), prepend=":")
    monkeypatch.setenv("HOME", str(tmp_path))  # for its cache, and so that it finds no account
    written = subprocess.check_output([python, verifiers_tasks.__file__, "rows", "catalogue", '{"books": 2}'])
    rows = list(map(json.loads, written.splitlines()))
    assert [row["prompt"] for row in rows] == ["Where is the atlas?", "Where is the ledger?"]

    async def play(turns, **args):
        agent = {"function": f"{verifiers_tasks.__file__}:agent", "args": {"python": python, **args}}
        stage = await stage_of(turns, agent=agent)
        return stage, await stage.play(**rows[1])

    return play


async def test_a_task_is_played_with_its_tools_and_scored_by_its_rewards(play):
    stage, sample = await play([LOOK, "shelf-42"])
    assert (sample.scores, stage.episode.error) == ({"agent": 1.25, "right": 1, "looked": 1}, None)
    assert (len(sample.sequences), trained_turns(sample.sequences)) == (1, stage.sampled)
    assert "shelf-42" in sample.messages[2]["content"]
    prompt = stage.text(sample.prompt_ids)
    assert (prompt.count('"type": "function"'), "shelf-42" in prompt) == (1, False)  # no shell, and no answer


async def test_what_was_done_is_scored_at_max_turns(play):
    stage, sample = await play([LOOK] * 3, max_turns=2)
    assert (stage.episode.turns, sample.scores) == (2, {"agent": 0.25, "right": 0, "looked": 1})


async def test_a_reply_that_breaks_a_reward_stays_in_its_group(play):
    stage, sample = await play(["Break the reward."])
    assert (sample.reward, stage.episode.error.cause) == (0, "exception")
    assert "an unreadable answer" in stage.episode.error.message


async def test_a_shell_on_this_machine_is_refused(play):
    with pytest.raises(AgentFailed, match="The harness bash could read the answers"):
        await play(["Hello."], settings={"harness": {"id": "bash"}})
