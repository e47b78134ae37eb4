"""What an agent's episode costs, with a model that answers at once. CPU is the whole machine's, so keep it quiet."""

import asyncio
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from rollout_service.engines.responses import Response
from tests.support.chat_models import save_chat_model
from tests.support.stage import Stage

CODE = Path(__file__).with_name("agent_code.py")
TURN_TOKENS = 100


def busy_seconds():
    times = psutil.cpu_times()
    return times.user + times.system + times.softirq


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
    memory = sum(child.memory_full_info().pss for child in psutil.Process().children(recursive=True))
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


async def main(folder):
    save_chat_model(folder / "model")
    for episodes, turns in ((300, 8), (20, 100)):
        await measure(folder, {"function": f"{CODE}:forked"}, episodes, turns)
        await measure(folder, {"function": f"{CODE}:shared", "processes": 1}, episodes, turns)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(Path(scratch)))
