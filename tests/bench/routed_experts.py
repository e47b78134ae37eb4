"""Memory with routed experts for 48 layers, top 8 and 16,000 tokens a sample: part of make bench-memory

The engine ends all its requests at the same moment, as an update does.
"""

import asyncio
import base64
import contextlib
import functools
import json
import multiprocessing
import random
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from aiohttp import web

from tests.bench.memory import megabytes
from tests.support import tiny
from tests.support.routing_engine import as_moe
from tests.support.services import Service, eventually, free_port
from tests.support.words import FIRST_WORD, WORDS

LAYERS, TOP_K, EXPERTS, TOKENS = 48, 8, 128, 16_000
GROUPS, GROUP_SIZE, STEPS, QUEUED_MB = 8, 8, 10, 1000
ROUND_SECONDS = 2
PIECE_BYTES = 2**18


def routing_of(rows):
    first = np.random.default_rng(0).integers(EXPERTS, size=(rows, LAYERS, 1), dtype="<i4")
    return (first + np.arange(TOP_K, dtype="<i4")) % EXPERTS  # a token's experts are distinct


@functools.cache
def reply_to(prompt_tokens, tokens):
    ids = random.choices(range(FIRST_WORD, len(WORDS)), k=tokens)
    meta = {
        "finish_reason": {"type": "length"},
        "output_token_logprobs": [[-random.random(), token, None] for token in ids],
        "weight_versions": [{"version": "default", "start": 0, "end": tokens}],
        "routed_experts": base64.b64encode(routing_of(prompt_tokens + tokens - 1)).decode(),
    }
    return json.dumps({"text": " ".join(WORDS[token] for token in ids), "output_ids": ids, "meta_info": meta}).encode()


def serve(port):
    async def answer(request):
        if request.path != "/generate":
            return web.json_response({"max_running_requests": 64, "enable_return_routed_experts": True})
        body = await request.json()
        await asyncio.sleep(-time.time() % ROUND_SECONDS)
        reply = reply_to(len(body["input_ids"]), body["sampling_params"]["max_new_tokens"])
        response = web.StreamResponse(headers={"Content-Length": str(len(reply))})
        await response.prepare(request)
        for start in range(0, len(reply), PIECE_BYTES):
            await response.write(reply[start : start + PIECE_BYTES])
        return response

    app = web.Application()
    app.add_routes([web.route("*", "/{route}", answer)])
    web.run_app(app, host="127.0.0.1", port=port, access_log=None, print=None)


def measure(folder, port):
    dense = tiny.save_model(folder / "dense", 0, context=2 * TOKENS)
    model = as_moe(dense, folder / "moe", num_hidden_layers=LAYERS, num_experts_per_tok=TOP_K, num_experts=EXPERTS)
    settings = {
        "engine": {"kind": "sglang", "urls": [f"http://127.0.0.1:{port}"]},
        "sampling": {"max_new_tokens": TOKENS, "routed_experts": True},
        "filters": [],
        "batch": {
            "groups": GROUPS,
            "group_size": GROUP_SIZE,
            "max_staleness": None,
            "max_queued_bytes": f"{QUEUED_MB}MB",
        },
    }
    with Service(folder, model, **settings) as service:
        client = service.connect()
        readings = [megabytes(service)]

        done = threading.Event()

        def watch():
            while not done.is_set():
                with contextlib.suppress(FileNotFoundError):  # a draft has been renamed
                    readings.append(megabytes(service))

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        sample = client.batch(0).samples[0]
        expected = routing_of(len(sample.routed_experts)).astype(np.uint8)
        began = time.monotonic()
        for step in range(STEPS):
            assert all(np.array_equal(each.routed_experts, expected) for each in client.batch(step).samples)
            client.ack(step)
        rate = STEPS * GROUPS * GROUP_SIZE / (time.monotonic() - began)
        eventually(lambda: service.health()["activity"] == "waiting_for_trainer", seconds=300)
        time.sleep(10)
        done.set()
        watcher.join()
        figures = {
            "sample_mb": round(expected.nbytes / 1e6, 1),
            "samples_a_second": round(rate, 1),
            "max_queued_mb": QUEUED_MB,
            "queued_mb": round(service.metrics()["rollout_queued_bytes",] / 1e6),
            "memory_at_the_start_mb": readings[0]["memory_mb"],
            "peak_memory_mb": max(each["memory_mb"] for each in readings),
            "memory_with_the_trainer_stopped_mb": readings[-1]["memory_mb"],
            "peak_disk_mb": max(each["disk_mb"] for each in readings),
        }
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    port = free_port()
    multiprocessing.Process(target=serve, args=(port,), daemon=True).start()
    with tempfile.TemporaryDirectory() as folder:
        measure(Path(folder), port)
