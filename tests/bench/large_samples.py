"""The rate and the memory of a run whose samples have 20 MB: part of make bench-memory"""

import json
import tempfile
import time
from pathlib import Path

from tests.bench.memory import megabytes
from tests.support import bit_patterns
from tests.support.services import Service, eventually

MEGABYTES, GROUPS, GROUP_SIZE, STEPS = 20, 2, 4, 60

if __name__ == "__main__":
    settings = {
        "engine": {"kind": f"{bit_patterns.__file__}:BitPatterns", "args": {"megabytes": MEGABYTES}},
        "rewards": [{"function": "regex", "args": {"pattern": ""}}],
        "filters": [],
        "batch": {"groups": GROUPS, "group_size": GROUP_SIZE, "max_staleness": None, "max_queued_bytes": "400MB"},
    }
    with tempfile.TemporaryDirectory() as folder, Service(Path(folder), "none", **settings) as service:
        client = service.connect()
        client.batch(0)
        for first in range(0, STEPS, STEPS // 3):
            began = time.monotonic()
            for step in range(first, first + STEPS // 3):
                assert all(s.tensors["ballast"][-1] == s.seed % 256 for s in client.batch(step).samples)
                client.ack(step)
            rate = STEPS // 3 * GROUPS * GROUP_SIZE * MEGABYTES / (time.monotonic() - began)
            delivered = {"delivered_mb": (step + 1) * GROUPS * GROUP_SIZE * MEGABYTES, "mb_a_second": round(rate)}
            print(json.dumps(delivered | megabytes(service)), flush=True)
        eventually(lambda: service.health()["activity"] == "waiting_for_trainer")
        time.sleep(20)
        print(json.dumps({"trainer": "stopped", "batches": client.status().ready_batches, **megabytes(service)}))
