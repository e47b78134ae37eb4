"""Tokens a second from a real engine, for the service and for a client that only keeps it full.

Run it with `make bench-sglang` or `make bench-vllm`.
"""

import asyncio
import contextlib
import json
import random
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from rollout_service.model.files import folder_of
from tests.support.contract import start_server
from tests.support.services import Service

MODEL, SLOTS, TOKENS, GROUP_SIZE, WAVES, ROUNDS = "HuggingFaceTB/SmolLM2-135M-Instruct", 16, 32, 8, 10, 2


@dataclass(frozen=True, kw_only=True)
class Kind:
    """What the bare client must know of an engine. It asks for ids and log-probs, and for nothing else."""

    slots_flag: str
    key_variable: str
    flush_route: str
    generate_route: str
    body_of: Callable[[list[int]], dict]
    ids_in: Callable[[dict], list[int]]


KINDS = {
    "sglang": Kind(
        slots_flag="max_running_requests",
        key_variable="SGLANG_ADMIN_API_KEY",
        flush_route="flush_cache",
        generate_route="generate",
        body_of=lambda ids: {"input_ids": ids, "return_logprob": True, "sampling_params": {"max_new_tokens": TOKENS}},
        ids_in=lambda reply: reply["output_ids"],
    ),
    "vllm": Kind(
        slots_flag="max_num_seqs",
        key_variable="VLLM_API_KEY",
        flush_route="reset_prefix_cache?reset_running_requests=true",
        generate_route="inference/v1/generate",
        body_of=lambda ids: {
            "token_ids": ids,
            "sampling_params": {"max_tokens": TOKENS, "logprobs": 0, "detokenize": False},
        },
        ids_in=lambda reply: reply["choices"][0]["token_ids"],
    ),
}


def rate(finished):
    """Tokens a second, from pairs of time and tokens so far."""
    return (finished[-1][1] - finished[0][1]) / (finished[-1][0] - finished[0][0])


def session_with(server):
    return aiohttp.ClientSession(headers={"Authorization": f"Bearer {server.keys.admin}"})


async def bare(kind, server, prompts):
    finished, tokens = [], 0
    bodies = (kind.body_of(ids) for ids in prompts for _ in range(GROUP_SIZE))

    async def keep_busy(session):
        nonlocal tokens
        for body in bodies:
            async with session.post(f"{server.url}/{kind.generate_route}", json=body) as answer:
                length = len(kind.ids_in(await answer.json()))
            finished.append((time.monotonic(), tokens := tokens + length))

    async with session_with(server) as session:
        await asyncio.gather(*(keep_busy(session) for _ in range(2 * SLOTS)))
    return rate(finished[2 * SLOTS - 1 : -2 * SLOTS])


def served(name, server, folder, seed):
    pick, groups = random.Random(seed), SLOTS // GROUP_SIZE
    settings = {
        "engine": {"kind": name, "urls": [server.url]},
        "rows": [f"Tell a long story about the number {pick.randrange(1000, 9999)}." for _ in range(1000)],
        "batch": {"groups": groups, "group_size": GROUP_SIZE, "max_staleness": None},
        "sampling": {"max_new_tokens": TOKENS},
        "filters": [],
    }
    finished, tokens, prompts = [], 0, []
    key = {KINDS[name].key_variable: server.keys.admin}
    with Service(folder, MODEL, key, **settings) as service, service.connect() as client:
        for step in range(WAVES + 4):
            batch = client.batch(step)
            tokens += sum(len(sample.response_ids) for sample in batch.samples)
            finished.append((time.monotonic(), tokens))
            prompts += [group.samples[0].prompt_ids.tolist() for group in batch.groups]
            client.ack(step)
    return rate(finished[1:-2]), prompts


async def flush(kind, server):
    """Waits until the server is up, and empties its prefix cache."""
    async with session_with(server) as session, asyncio.timeout(600):
        while True:
            with contextlib.suppress(aiohttp.ClientError):
                is_up = (await session.get(f"{server.url}/health")).ok
                if is_up and (await session.post(f"{server.url}/{kind.flush_route}")).ok:
                    return
            await asyncio.sleep(1)


def main(name):
    kind = KINDS[name]
    settings = {"kind": name, "dtype": "float32", "args": {kind.slots_flag: SLOTS}}
    with tempfile.TemporaryDirectory() as scratch:
        server = start_server(folder_of(MODEL, with_weights=True), settings, Path(scratch, "engine.log"))
        try:
            for round_ in range(ROUNDS):
                asyncio.run(flush(kind, server))
                ours, prompts = served(name, server, Path(scratch, str(round_)), round_)
                asyncio.run(flush(kind, server))
                theirs = asyncio.run(bare(kind, server, prompts))
                print(json.dumps({"service": round(ours, 1), "bare_client": round(theirs, 1)}), flush=True)
        finally:
            server.kill()


if __name__ == "__main__":
    main(sys.argv[1])
