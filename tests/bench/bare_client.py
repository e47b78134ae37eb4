"""Tokens a second from real SGLang, for the service and for a client that only keeps it full: make bench-sglang"""

import asyncio
import contextlib
import json
import random
import tempfile
import time
from pathlib import Path

import aiohttp

from rollout_service.model.files import folder_of
from tests.support.contract import start_server
from tests.support.services import Service

MODEL, SLOTS, TOKENS, GROUP_SIZE, WAVES, ROUNDS = "HuggingFaceTB/SmolLM2-135M-Instruct", 16, 32, 8, 10, 2


def rate(finished):
    """From pairs of time and tokens so far."""
    return (finished[-1][1] - finished[0][1]) / (finished[-1][0] - finished[0][0])


async def bare(url, prompts):
    finished, tokens = [], 0
    bodies = (
        {"input_ids": ids, "return_logprob": True, "sampling_params": {"max_new_tokens": TOKENS}}
        for ids in prompts
        for _ in range(GROUP_SIZE)
    )

    async def keep_busy(session):
        nonlocal tokens
        for body in bodies:
            async with session.post(f"{url}/generate", json=body) as answer:
                length = len((await answer.json())["output_ids"])
            finished.append((time.monotonic(), tokens := tokens + length))

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(keep_busy(session) for _ in range(2 * SLOTS)))
    return rate(finished[2 * SLOTS - 1 : -2 * SLOTS])


def served(folder, url, key, seed):
    pick, groups = random.Random(seed), SLOTS // GROUP_SIZE
    settings = {
        "engine": {"kind": "sglang", "urls": [url]},
        "rows": [f"Tell a long story about the number {pick.randrange(1000, 9999)}." for _ in range(1000)],
        "batch": {"groups": groups, "group_size": GROUP_SIZE, "max_staleness": None},
        "sampling": {"max_new_tokens": TOKENS},
        "filters": [],
    }
    finished, tokens, prompts = [], 0, []
    with Service(folder, MODEL, {"SGLANG_ADMIN_API_KEY": key}, **settings) as service, service.connect() as client:
        for step in range(WAVES + 4):
            batch = client.batch(step)
            tokens += sum(len(sample.response_ids) for sample in batch.samples)
            finished.append((time.monotonic(), tokens))
            prompts += [group.samples[0].prompt_ids.tolist() for group in batch.groups]
            client.ack(step)
    return rate(finished[1:-2]), prompts


async def flush(url, key):
    """Waits until the server is up and idle, and empties its prefix cache."""
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {key}"}) as session, asyncio.timeout(600):
        while True:
            with contextlib.suppress(aiohttp.ClientError):
                if (await session.get(f"{url}/health")).ok and (await session.post(f"{url}/flush_cache")).ok:
                    return
            await asyncio.sleep(1)


if __name__ == "__main__":
    settings = {"kind": "sglang", "dtype": "float32", "args": {"max_running_requests": SLOTS}}
    with tempfile.TemporaryDirectory() as scratch:
        server = start_server(folder_of(MODEL, with_weights=True), settings, Path(scratch, "engine.log"))
        try:
            for round_ in range(ROUNDS):
                asyncio.run(flush(server.url, server.keys.admin))
                ours, prompts = served(Path(scratch, str(round_)), server.url, server.keys.admin, round_)
                asyncio.run(flush(server.url, server.keys.admin))
                theirs = asyncio.run(bare(server.url, prompts))
                print(json.dumps({"service": round(ours, 1), "bare_client": round(theirs, 1)}), flush=True)
        finally:
            server.kill()
