"""The longest stall of a worker's loop when many long responses end together: part of make bench"""

import asyncio
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import uvloop

from tests.bench.fleet import ask
from tests.bench.instant_engine import instant_engine
from tests.support.contract import running
from tests.support.services import eventually, free_port

SAMPLES, TOKENS = 256, 32_000


async def measure(url, logs):
    """Each request has a context of `TOKENS` too, as one that resumes has."""
    async with running("model", {"kind": "sglang", "urls": [url]}, logs) as rig:
        prompt, longest = np.full(TOKENS, 9, np.int32), 0.0
        samples = asyncio.gather(*(rig.sample(seed, prompt, max_new_tokens=2 * TOKENS) for seed in range(SAMPLES)))
        while not samples.done():
            began = time.monotonic()
            await asyncio.sleep(0.001)
            longest = max(longest, time.monotonic() - began)
        tokens = sum(len(response.ids) for response in samples.result())
    return {"samples": SAMPLES, "mean_tokens": tokens // SAMPLES, "longest_stall_seconds": round(longest, 2)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, instant_engine(free_port(), TOKENS, seconds=3) as engine:
        eventually(lambda: ask(f"{engine}/model_info"))
        print(json.dumps(uvloop.run(measure(engine, Path(scratch)))))
