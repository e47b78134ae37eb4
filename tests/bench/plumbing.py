"""The CPU time of our process pool, beside the library that could replace it: part of make bench"""

import asyncio
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import psutil
import uvloop

from rollout_service import rewards
from rollout_service.rewards.calls import RewardCall, RewardSample
from rollout_service.rewards.scorer import RewardSum, Scorer
from tests.support.world import config_of

CALLS, AT_ONCE = 20_000, 64
COMPLETION = "word " * 400


async def microseconds(call):
    def cpu_seconds():
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    async def repeat(times):
        for _ in range(times):
            await call()

    await asyncio.gather(*(repeat(10) for _ in range(AT_ONCE)))
    before = cpu_seconds()
    await asyncio.gather(*(repeat(CALLS // AT_ONCE) for _ in range(AT_ONCE)))
    return round((cpu_seconds() - before) / CALLS * 1e6)


async def processes():
    scorer, loop = Scorer(config_of(rewards=["exact_match"])), asyncio.get_running_loop()
    row = json.dumps({"prompt": "q", "answer": "a", "metadata": {}}).encode()
    call = RewardCall(row, "p", [RewardSample(COMPLETION, "stop")])
    await scorer.start()
    ours = await microseconds(lambda: scorer.score(call, [RewardSum()]))
    scorer.close()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        theirs = await microseconds(lambda: loop.run_in_executor(pool, rewards.exact_match, COMPLETION, "a"))
    return {"ours": ours, "ProcessPoolExecutor": theirs}


if __name__ == "__main__":
    print(json.dumps({"microseconds_a_reward": uvloop.run(processes())}))
