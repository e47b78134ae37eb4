"""Tokens a second from real SGLang whose KV memory is far too small, beside a bare client's: part of make bench-sglang

Responses take longer than a quarter of `stall_seconds`, so a service that aborted long requests would show it.
"""

import argparse
import asyncio
import contextlib
import json
import statistics
import tempfile
import time
import urllib.request
from pathlib import Path

import aiohttp

from rollout_service.config.prompts import PromptsConfig
from rollout_service.model.files import folder_of
from rollout_service.model.tokenizer import load_tokenizer, render
from rollout_service.prompts.table import load_table
from rollout_service.wire import decode_row
from tests.bench.bare_client import MODEL, flush
from tests.support.contract import start_server
from tests.support.services import Service

MEMORY, TOKENS, GROUPS, GROUP_SIZE, STALL_SECONDS = 1536, 192, 4, 4, 32
CONCURRENCIES, ROUNDS, SETTLE_SECONDS = (8, 16, 48), 3, 15


def rate(url, seconds):
    """By the server's own count of decoded tokens, from one renewal of it to another."""

    def mark():
        with urllib.request.urlopen(f"{url}/v1/loads") as answer:
            load = json.load(answer)["loads"][0]
        return load["timestamp"], load["decode_moments"][1]

    time.sleep(SETTLE_SECONDS)
    first = mark()
    time.sleep(seconds)
    last = mark()
    return round((last[1] - first[1]) / (last[0] - first[0]), 1)


def prompt_ids(source, scratch):
    """The service's prompts, in its order. A bare client that repeated a few would gain from the prefix cache."""
    config, tokenizer = PromptsConfig(**source, limit=1000), load_tokenizer(str(folder_of(MODEL, with_weights=True)))
    table = load_table([config], lambda _: False, scratch)
    return [render(tokenizer, decode_row(table.row(row)).prompt, config, [])[1] for row in range(len(table))]


async def bare(url, prompts, concurrency, seconds):
    parameters = {"return_logprob": True, "sampling_params": {"max_new_tokens": TOKENS}}
    bodies = ({"input_ids": ids} | parameters for ids in prompts for _ in range(GROUP_SIZE))

    async def keep_busy(session):
        for body in bodies:
            async with session.post(f"{url}/generate", json=body, raise_for_status=True) as answer:
                await answer.read()

    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session:
        clients = asyncio.gather(*(keep_busy(session) for _ in range(concurrency)))
        try:
            return await asyncio.to_thread(rate, url, seconds)
        finally:
            clients.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await clients


def served(folder, server, log, source, seconds):
    settings = {
        "engine": {"kind": "sglang", "urls": [server.url]},
        "prompts": [source],
        "shuffle": False,
        "rewards": ["math"],
        "filters": [],
        "batch": {"groups": GROUPS, "group_size": GROUP_SIZE, "max_staleness": None, "max_queued": 1000},
        "sampling": {"max_new_tokens": TOKENS},
        "budget": {"stall_seconds": STALL_SECONDS},
    }
    environment, aborts = {"SGLANG_ADMIN_API_KEY": server.keys.admin}, log.read_text().count("/abort_request")
    with Service(folder, MODEL, environment, **settings) as service, service.connect() as client:
        speed, metrics = rate(server.url, seconds), service.metrics()
        batches = [client.batch(step) for step in range(max(client.status().ready_batches, 1))]
        report = {
            "service": speed,
            "batches": len(batches),
            "aborts": log.read_text().count("/abort_request") - aborts,
            "longest_response_seconds": round(
                max(len(sample.response_ids) for batch in batches for sample in batch.samples)
                / metrics["rollout_engine_sample_speed", "0"]
            ),
        }
    return report, [group.samples[0].prompt_ids.tolist() for batch in batches for group in batch.groups]


def compare(server, log, source, seconds, scratch):
    """The two take turns, since a shared machine's speed drifts. The first round finds the best concurrency."""
    ratios, concurrencies = [], CONCURRENCIES
    prompts = prompt_ids(source, scratch)
    for round_ in range(ROUNDS):
        asyncio.run(flush(server.url, server.keys.admin))
        report, delivered = served(scratch / str(round_), server, log, source, seconds)
        assert all(ids in prompts for ids in delivered)
        theirs = {}
        for concurrency in concurrencies:
            asyncio.run(flush(server.url, server.keys.admin))
            theirs[concurrency] = asyncio.run(bare(server.url, prompts, concurrency, seconds))
        concurrencies = [max(theirs, key=theirs.get)]
        ratios.append(report["service"] / max(theirs.values()))
        print(json.dumps(report | {"bare_client_by_concurrency": theirs}), flush=True)
    print(json.dumps({"median_ratio": round(statistics.median(ratios), 2)}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", type=Path, help="its train.jsonl; without it, the arithmetic task")
    # The rate swings twofold as samples start and end in waves, so a measurement must span several responses.
    parser.add_argument("--seconds", type=float, default=180, help="of each measurement")
    flags = parser.parse_args()
    gsm8k = flags.gsm8k and {"path": str(flags.gsm8k.absolute()), "prompt_field": "question"}
    settings = {"kind": "sglang", "dtype": "float32", "args": {"max_total_tokens": MEMORY, "log_level_http": "info"}}
    with tempfile.TemporaryDirectory() as folder:
        engine_log = Path(folder, "engine.log")
        process = start_server(folder_of(MODEL, with_weights=True), settings, engine_log)
        try:
            compare(process, engine_log, gsm8k or {"task": "arithmetic"}, flags.seconds, Path(folder))
        finally:
            process.kill()
