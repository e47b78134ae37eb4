"""What an agent's episode costs, with a model that answers at once. CPU is the whole machine's, so keep it quiet."""

import asyncio
import json
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from rollout_service.engines.responses import Response
from rollout_service.sandbox.workspace import Workspace
from rollout_service.sandbox.workspaces import Workspaces
from tests.support.chat_models import save_chat_model
from tests.support.stage import Stage
from tests.support.world import config_of

CODE = Path(__file__).with_name("agent_code.py")
TURN_TOKENS = 100


def busy_seconds():
    times = psutil.cpu_times()
    return times.user + times.system + times.softirq


def children_memory():
    return sum(child.memory_full_info().pss for child in psutil.Process().children(recursive=True))


async def measure(folder, agent, episodes, turns):
    stage = Stage(folder / "model", folder, lambda *_: "y" * (TURN_TOKENS - 1), agent=agent)
    stage.episodes.context = 2**16
    ids = np.array(stage.script.turn([], 0), np.int32)
    last_turns = asyncio.Barrier(episodes + 1)
    all_measured = asyncio.Event()

    async def play():
        left = iter(range(turns - 1, -1, -1))

        async def take_turn(_):
            if not next(left):
                await last_turns.wait()
                await all_measured.wait()
            return Response(ids=ids, logprobs=ids.astype(np.float32), versions=ids, oldest_version=0, text="")

        return await stage.episodes.play(wanted, 1, take_turn)

    await stage.episodes.start()
    wanted = stage.wanted(turns=turns)
    machine, worker = busy_seconds(), time.process_time()
    playing = asyncio.gather(*(play() for _ in range(episodes)))
    await last_turns.wait()
    measuring = time.process_time()
    memory = children_memory()
    measuring = time.process_time() - measuring
    all_measured.set()
    [episode, *_] = await playing
    machine, worker = busy_seconds() - machine - measuring, time.process_time() - worker - measuring
    await stage.episodes.close(1)
    print(
        f"{agent['function'].rpartition(':')[2]}: {episodes} episodes of {turns} turns and "
        f"{len(episode.last.response.ids)} tokens: {1000 * machine / episodes:.0f} ms of CPU each, "
        f"{1000 * worker / episodes / turns:.1f} ms a turn in the worker, {memory / 1e6:.0f} MB with all open"
    )


def repository(folder, files, size):
    for number in range(files):
        (folder / str(number // 20)).mkdir(parents=True, exist_ok=True)
        (folder / str(number // 20) / f"{number}.py").write_bytes(os.urandom(size))
    return folder


async def measure_workspaces(folder, repo, episodes, network=True):
    """The copy, one command under bubblewrap and the removal. Then the same with `verify`, in a second sandbox."""
    (hidden := folder / "hidden").mkdir(exist_ok=True)
    (hidden / "hidden_test.py").touch()
    verify = {"files": str(hidden), "command": ["true"]}
    config = config_of(agent={"command": ["true"], "workspace": str(repo), "verify": verify, "network": network})
    row = b'{"prompt": "", "answer": null, "metadata": {}}'
    costs = []
    for verifies in (False, True):
        workspaces = Workspaces(config, config.agent[0])
        await workspaces.start([["true"]], takes_workspace=False)
        began = busy_seconds()
        for _ in range(episodes):
            async with workspaces.open(row, config.prompts[0]) as opened:
                assert (await asyncio.to_thread(Workspace(opened.spec, port=8000).run, ["true"])).returncode == 0
                assert not verifies or (await workspaces.verify(opened)).score == 1
        await workspaces.close()
        costs.append(1000 * (busy_seconds() - began) / episodes)
    sizes = [file.stat().st_size for file in repo.rglob("*.py")]
    print(
        f"A workspace of {len(sizes)} files and {sum(sizes) / 1e6:g} MB, {'with' if network else 'without'} a network: "
        f"{costs[0]:.0f} ms of CPU with its sandbox, and {costs[1]:.0f} ms with verify too"
    )


async def measure_open_commands(folder, repo, episodes):
    """Whole episodes of a command that asks for one turn. No turn is given until all have asked."""
    ask = """curl -sf "$OPENAI_BASE_URL/chat/completions" -H "Authorization: Bearer $OPENAI_API_KEY" -d "$1\""""
    body = json.dumps({"messages": [{"role": "user", "content": "Go."}]})
    agent = {"command": ["sh", "-c", ask, "sh", body], "workspace": str(repo), "verify": {"command": ["true"]}}
    stage = Stage(folder / "model", folder, lambda *_: "y", agent=agent)
    all_open = asyncio.Barrier(episodes + 1)
    measured = asyncio.Event()

    async def before_turn():
        await all_open.wait()
        await measured.wait()

    stage.before_turn = before_turn
    await stage.episodes.start()
    began = busy_seconds()
    playing = asyncio.gather(*(stage.play() for _ in range(episodes)))
    await all_open.wait()
    began -= busy_seconds()
    memory = children_memory()
    began += busy_seconds()
    measured.set()
    assert [sample.reward for sample in await playing] == [1] * episodes
    await stage.episodes.close(1)
    print(
        f"{episodes} sandboxed commands open at once: {memory / 1e6:.0f} MB, and "
        f"{1000 * (busy_seconds() - began) / episodes:.0f} ms of CPU for each whole episode, with curl and verify"
    )


async def main(folder):
    save_chat_model(folder / "model")
    small = repository(folder / "small", files=40, size=5000)
    await measure_workspaces(folder, small, episodes=200)
    await measure_workspaces(folder, small, episodes=200, network=False)
    await measure_workspaces(folder, repository(folder / "large", files=5000, size=40_000), episodes=10)
    await measure_open_commands(folder, small, episodes=200)
    for episodes, turns in ((300, 8), (20, 100)):
        await measure(folder, {"function": f"{CODE}:forked"}, episodes, turns)
        await measure(folder, {"function": f"{CODE}:shared", "processes": 1}, episodes, turns)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(Path(scratch)))
