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
from tests.support.services import Service, free_port, title_of

GROUPS, GROUP_SIZE, MEAN_TOKENS, ENGINES, STEPS = 128, 8, 400, 4, 30
PARTS = {"ray::Assembler": "assembler", "ray::Queue": "queue", "ray::Worker": "workers", "rewards.child": "rewards"}


def cpu_seconds(service):
    seconds = collections.Counter()
    for process in service.processes():
        part = next((name for title, name in PARTS.items() if title in title_of(process)), "ray")
        with contextlib.suppress(psutil.Error):
            seconds["http" if process.pid == service.process.pid else part] += sum(process.cpu_times()[:2])
    return seconds


def measure(service, client, model):
    def train(steps):
        for step in steps:
            yield sum(len(sample.response_ids) for sample in client.batch(step).samples)
            client.update_weights(model, version=step + 1)

    sum(train(range(3)))
    before, issued, began = cpu_seconds(service), client.status().groups["issued"], time.monotonic()
    tokens = sum(train(range(3, 3 + STEPS)))
    seconds, used = time.monotonic() - began, cpu_seconds(service) - before
    samples = (client.status().groups["issued"] - issued) * GROUP_SIZE
    yield {
        "samples_a_second": round(samples / seconds),
        "cpu_seconds_per_million_delivered_tokens": round(used.total() / tokens * 1e6, 2),
        "microseconds_a_sample": {part: round(spent / samples * 1e6) for part, spent in used.most_common()},
    }
    client.batch(3 + STEPS + 2)  # the queue is full, so nothing else runs
    began = time.monotonic()
    tokens = sum(len(sample.response_ids) for _ in range(100) for sample in client.batch(3 + STEPS).samples)
    yield {"million_tokens_a_second_to_one_trainer": round(tokens / (time.monotonic() - began) / 1e6, 1)}


if __name__ == "__main__":
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        urls = [stack.enter_context(instant_engine(free_port(), MEAN_TOKENS)) for _ in range(ENGINES)]
        settings = {
            "engine": {"kind": "sglang", "urls": urls},
            "batch": {"groups": GROUPS, "group_size": GROUP_SIZE, "max_staleness": 2},
            "sampling": {"max_new_tokens": 2 * MEAN_TOKENS},
        }
        model = tiny.save_model(folder / "model", 0)
        service = stack.enter_context(Service(folder, model, rows=20_000, **settings))
        for figures in measure(service, service.connect(), model):
            print(json.dumps(figures), flush=True)
