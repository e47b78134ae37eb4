"""Memory and traffic with rows of 1 MB, as code tasks have, and with a long queue: part of make bench-memory"""

import contextlib
import json
import tempfile
import threading
import time
from pathlib import Path

import psutil

from tests.bench.instant_engine import instant_engine
from tests.support import tiny
from tests.support.services import Service, eventually, free_port, title_of

ROWS, ROW_BYTES, GROUPS, GROUP_SIZE, RANKS = 150, 10**6, 48, 16, 64
REWARD = "def parity(response_ids, metadata):\n    return float((response_ids[0] + len(metadata['tests'])) % 2)"


def service_with_large_rows(folder, model, url, **batch):
    batch = {"groups": GROUPS, "group_size": GROUP_SIZE} | batch
    engine = {"kind": "sglang", "urls": [url], "concurrency": 544}
    service = Service(folder, model, code=REWARD, engine=engine, batch=batch, sampling={"max_new_tokens": 800})
    rows = ({"prompt": f"w{row}", "tests": [f"{row:09}" * 111] * (ROW_BYTES // 1000)} for row in range(ROWS))
    (folder / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return service


def peaks(service):
    """The highest resident memory that each kind of process has had, in MB."""
    found = {}
    for process in service.processes():
        with contextlib.suppress(OSError, IndexError, psutil.Error):
            kilobytes = int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0])
            kinds = ("Worker", "Assembler", "Queue", "rewards", "rollout-service run")
            kind = next((kind.split()[-1].lower() for kind in kinds if kind in title_of(process)), "ray")
            found[kind] = max(found.get(kind, 0), round(kilobytes * 1024 / 1e6))
    return found


def fetched_megabytes(service, step, ranks):
    client, sizes = service.connect(), []
    exchange = client._link._exchange

    def counting(*request):
        sizes.append(len((answer := exchange(*request))[1]))
        return answer

    client._link._exchange = counting
    for rank in range(ranks):
        client.batch(step, rank=rank, world_size=ranks)
    return round(sum(sizes) / 1e6, 1)


def large_rows(service, model):
    with service, service.connect() as client:
        for step in range(8):
            client.batch(step)
            client.update_weights(model, version=step + 1)
        fetched = {"batch_mb": fetched_megabytes(service, 8, 1), "ranks_mb": fetched_megabytes(service, 8, RANKS)}
        print(json.dumps({"rows": ROWS, "peak_mb": peaks(service), **fetched}), flush=True)


def long_queue(service):
    """The trainer stays a full queue behind until the journal has been rewritten with that much in it."""
    journal, waits, stop = service.folder / "run/journal", [], threading.Event()

    def ask_for_the_status():
        while not stop.wait(0.05):
            began = time.monotonic()
            client.status()
            waits.append(time.monotonic() - began)

    with service, service.connect() as client:
        eventually(lambda: service.health()["activity"] == "waiting_for_trainer", 600)
        queued, file, step = service.metrics()["rollout_queued_bytes",], journal.stat().st_ino, 0
        (asking := threading.Thread(target=ask_for_the_status)).start()
        while journal.stat().st_ino == file or journal.stat().st_size < queued / 2:
            file = journal.stat().st_ino
            client.batch(step)
            client.ack(step)
            eventually(lambda: service.health()["activity"] == "waiting_for_trainer", 600)
            step += 1
        time.sleep(2)
        stop.set()
        asking.join()
        figures = {"queue_peak_mb": peaks(service)["queue"], "slowest_status_seconds": round(max(waits), 2)}
        print(json.dumps({"queued_mb": round(queued / 1e6), "steps": step, **figures}), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, instant_engine(free_port(), mean_tokens=100, seconds=1) as engine:
        folder = tiny.save_model(Path(scratch, "model"), 0)
        large_rows(service_with_large_rows(Path(scratch, "rows"), folder, engine, max_staleness=1), folder)
        queue = {"max_staleness": None, "max_queued": 100, "max_queued_bytes": "750MB"}
        long_queue(service_with_large_rows(Path(scratch, "queue"), folder, engine, **queue))
