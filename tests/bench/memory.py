"""Memory and disk over a long run and with a stopped trainer, and the start on a million prompts: make bench-memory"""

import argparse
import contextlib
import json
import tempfile
import time
from pathlib import Path

import psutil

from tests.bench.instant_engine import instant_engine
from tests.support import tiny
from tests.support.services import Service, free_port

GROUPS, GROUP_SIZE = 128, 8


def megabytes(service):
    """Proportional set size falls when anything else maps the same libraries. Anonymous memory does not."""
    memory = heap = 0
    for process in service.processes():
        with contextlib.suppress(psutil.Error):
            sizes = process.memory_full_info()
            memory, heap = memory + sizes.pss, heap + sizes.rss - sizes.shared
    disk = sum(path.stat().st_size for path in (service.folder / "run").rglob("*") if path.is_file())
    return {"memory_mb": round(memory / 1e6), "heap_mb": round(heap / 1e6), "disk_mb": round(disk / 1e6, 1)}


def long_run(folder, model, engine, samples):
    batch = {"groups": GROUPS, "group_size": GROUP_SIZE, "max_staleness": 2}
    marks, settings = [samples // 10, samples], {"batch": batch, "sampling": {"max_new_tokens": 128}}
    with Service(folder, model, rows=20_000, engine=engine, **settings) as service, service.connect() as client:
        for step in range(-(-samples // (GROUPS * GROUP_SIZE))):
            client.batch(step)
            client.update_weights(model, version=step + 1)
            if (delivered := (step + 1) * GROUPS * GROUP_SIZE) >= marks[0]:
                print(json.dumps({"samples": delivered, **megabytes(service)}), flush=True)
                marks.pop(0)
        for _ in range(2):
            time.sleep(30)
            print(json.dumps({"trainer": "stopped", **service.health()["groups"], **megabytes(service)}), flush=True)


def large_set(folder, model, engine):
    rows = [f"w{row % 600} w{row // 600 % 600} w{row // 360_000} " + "w700 " * 45 for row in range(10**6)]
    service, peak = Service(folder, model, rows=rows, engine=engine), 0
    began = time.monotonic()
    with service:
        while service.health()["status"] != "ok":
            peak = max(peak, megabytes(service)["memory_mb"])
            time.sleep(0.5)
        service.connect().batch(0)
        seconds, peak = round(time.monotonic() - began, 1), max(peak, megabytes(service)["memory_mb"])
    size = round((folder / "train.jsonl").stat().st_size / 1e6)
    print(
        json.dumps({"prompts": len(rows), "file_mb": size, "seconds_to_first_batch": seconds, "peak_memory_mb": peak})
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--only", choices=["large-set", "long-run"])
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, instant_engine(free_port(), mean_tokens=32) as url:
        model, engine = tiny.save_model(Path(scratch, "model"), 0), {"kind": "sglang", "urls": [url]}
        if flags.only != "long-run":
            large_set(Path(scratch, "large"), model, engine)
        if flags.only != "large-set":
            long_run(Path(scratch, "long"), model, engine, 10**6)
