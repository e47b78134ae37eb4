"""The CPU time of our HTTP client and process pool, beside the libraries that could replace them: part of make bench"""

import asyncio
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import aiohttp
import psutil
import uvloop
from rollout_service.engines.http import HttpPool

from rollout_service import rewards
from rollout_service.rewards.calls import RewardCall, RewardSample
from rollout_service.rewards.scorer import RewardSum, Scorer
from tests.bench.fleet import ask
from tests.bench.instant_engine import instant_engine
from tests.support.services import eventually, free_port
from tests.support.world import config_of

CALLS, AT_ONCE = 20_000, 64
BODY = json.dumps({"input_ids": list(range(100))}).encode()
COMPLETION = "word " * 400


async def microseconds(call, with_children):
    def cpu_seconds():
        processes = [psutil.Process(), *(psutil.Process().children(recursive=True) if with_children else [])]
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    async def repeat(times):
        for _ in range(times):
            await call()

    await asyncio.gather(*(repeat(10) for _ in range(AT_ONCE)))
    before = cpu_seconds()
    await asyncio.gather(*(repeat(CALLS // AT_ONCE) for _ in range(AT_ONCE)))
    return round((cpu_seconds() - before) / CALLS * 1e6)


async def http(url):
    pool = HttpPool(url)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

        async def theirs():
            async with session.post(f"{url}/generate", data=BODY) as response:
                await response.read()

        return {
            "ours": await microseconds(lambda: pool.request("generate", BODY, None), with_children=False),
            "aiohttp": await microseconds(theirs, with_children=False),
        }


async def processes():
    scorer, loop = Scorer(config_of(rewards=["exact_match"])), asyncio.get_running_loop()
    row = json.dumps({"prompt": "q", "answer": "a", "metadata": {}}).encode()
    call = RewardCall(row, "p", [RewardSample(COMPLETION, "stop")])
    await scorer.start()
    ours = await microseconds(lambda: scorer.score(call, [RewardSum()]), with_children=True)
    scorer.close()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        theirs = await microseconds(
            lambda: loop.run_in_executor(pool, rewards.exact_match, COMPLETION, "a"), with_children=True
        )
    return {"ours": ours, "ProcessPoolExecutor": theirs}


if __name__ == "__main__":
    with instant_engine(free_port(), mean_tokens=400) as engine:
        eventually(lambda: ask(f"{engine}/model_info"))
        print(json.dumps({"microseconds_a_request": uvloop.run(http(engine))}), flush=True)
    print(json.dumps({"microseconds_a_reward": uvloop.run(processes())}))
