"""The OpenEnv example, against a server of the real package."""

import asyncio
import socket
import subprocess
from pathlib import Path

import pytest

from rollout_service.episodes.player import EnvironmentFailed


@pytest.fixture
def server(hubs):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        program = [hubs / "openenv/bin/python", Path(__file__).parent / "tasks/guessing.py", str(listener.fileno())]
        process = subprocess.Popen(program, pass_fds=[listener.fileno()])
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    process.environment = {"function": "rollout_service.examples.openenv_tasks:OpenEnv", "args": {"url": url}}
    yield process
    process.kill()
    process.wait()


async def test_each_step_is_rewarded_and_a_bad_action_is_answered(stage_of, server):
    turns = ['{"number": 1}', "Nine.", '{"number": "x"}', '<think>{"number": 2}</think>```json\n{"number": 731}\n```']
    stage = await stage_of(turns, environment=server.environment)
    sample = await stage.play("Play.", reset={"seed": 31})
    heard = [message["content"] for message in sample.messages[2::2]]
    assert heard == ['{"hint": "Higher."}', "Error: there is no JSON object in your answer.", "Error: Invalid message"]
    assert (sample.reward, stage.episode.turn_rewards, stage.episode.error) == (0.75, [-0.25, 0, 0, 1], None)
    assert "Guess my number." in stage.text(sample.prompt_ids)
    assert "731" not in stage.text(stage.requests[-1].prompt_ids)


async def test_sessions_are_apart_and_are_given_back(stage_of, server):
    stage = await stage_of(['{"number": 701}'] * 2, environment=server.environment | {"max_turns": 2})
    for _ in range(3):  # the server has room for two
        samples = await asyncio.gather(*(stage.play("Play.", reset={"seed": seed}) for seed in (1, 2)))
        assert [sample.reward for sample in samples] == [1, -0.5]
        await asyncio.gather(*stage.episodes._players[0]._endings)


async def test_a_server_that_dies_fails_the_group(stage_of, server):
    stage = await stage_of(['{"number": 1}'], environment=server.environment)
    stage.before_turn = lambda: (server.kill(), server.wait())
    with pytest.raises(EnvironmentFailed, match="InfrastructureError: the OpenEnv server has hung up"):
        await stage.play("Play.", reset={"seed": 1})
