"""The CPU time of each part of a service, and the speed of the trainer's link: part of make bench"""

import collections
import contextlib
import json
import tempfile
import time
from pathlib import Path

import psutil

from tests.bench.instant_engine import instant_engine
from tests.support import tiny
from tests.support.services import Service, eventually, free_port, title_of

GROUP_SIZE, MEAN_TOKENS, WARM_UP, STEPS = 8, 400, 7, 30
PARTS = {"ray::Assembler": "assembler", "ray::Queue": "queue", "ray::Worker": "workers", "usercode.child": "rewards"}


def cpu_seconds(service):
    seconds = collections.Counter()
    for process in service.processes():
        part = next((name for title, name in PARTS.items() if title in title_of(process)), "ray")
        with contextlib.suppress(psutil.Error):
            seconds["http" if process.pid == service.process.pid else part] += sum(process.cpu_times()[:2])
    return seconds


@contextlib.contextmanager
def running(engines, groups, seconds=0, concurrency=None, history=True):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        urls = [stack.enter_context(instant_engine(free_port(), MEAN_TOKENS, seconds)) for _ in range(engines)]
        settings = {
            "engine": {"kind": "sglang", "urls": urls, "concurrency": concurrency},
            "batch": {"groups": groups, "group_size": GROUP_SIZE, "max_staleness": None},
            "sampling": {"max_new_tokens": 2 * MEAN_TOKENS},
            "history": history,
        }
        yield stack.enter_context(Service(folder, tiny.save_model(folder / "model", 0), rows=20_000, **settings))


def tokens_in(batch):
    return sum(len(sample.response_ids) for sample in batch.samples)


def cost(service):
    def consume(steps):
        for step in steps:
            yield tokens_in(client.batch(step))
            client.ack(step)

    client = service.connect()
    eventually(lambda: set(service.health()["engines"]) == {"serving"})
    sum(consume(range(WARM_UP)))
    before, issued, began = cpu_seconds(service), client.status().groups["issued"], time.monotonic()
    tokens = sum(consume(range(WARM_UP, WARM_UP + STEPS)))
    seconds, used = time.monotonic() - began, cpu_seconds(service) - before
    samples = (client.status().groups["issued"] - issued) * GROUP_SIZE
    return {
        "samples_a_second": round(samples / seconds),
        "cpu_seconds_per_million_delivered_tokens": round(used.total() / tokens * 1e6, 2),
        "microseconds_a_sample": {part: round(spent / samples * 1e6) for part, spent in used.most_common()},
    }


def link_speed(service):
    client = service.connect()
    eventually(lambda: service.health()["activity"] == "waiting_for_trainer")
    step, began = client.status().next_step, time.monotonic()
    tokens = sum(tokens_in(client.batch(step)) for _ in range(100))
    return {"million_tokens_a_second_to_one_trainer": round(tokens / (time.monotonic() - began) / 1e6, 1)}


if __name__ == "__main__":
    for history in (True, False):
        with running(engines=4, groups=128, history=history) as busy:
            print(json.dumps({"engines": "instant", "history": history} | cost(busy) | link_speed(busy)), flush=True)
        # Slow engines leave nothing to bundle, so each sample has Ray calls of its own.
        with running(engines=12, groups=4, seconds=0.35, concurrency=1, history=history) as slow:
            print(json.dumps({"engines": "slow", "history": history} | cost(slow)), flush=True)
