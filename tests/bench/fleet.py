"""How much of a simulated fleet the service turns into batches, and at what cost in CPU: make bench-fleet"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import psutil

from tests.bench import fleet_code, fleet_server
from tests.support import tiny
from tests.support.fleet_world import FleetWorld
from tests.support.services import Service, eventually, free_port
from tests.support.words import WORDS
from tests.support.workloads import PROMPT_TOKENS, WARM_UP_BATCHES, WORKLOADS


def ask(url, body=None):
    with contextlib.suppress(OSError), urllib.request.urlopen(url, body and json.dumps(body).encode()) as answer:
        return json.load(answer)
    return None


@contextlib.contextmanager
def fleet_of(name):
    ports = [str(free_port()) for _ in range(WORKLOADS[name].engines)]
    with subprocess.Popen([sys.executable, "-m", fleet_server.__name__, name, *ports]) as process:
        try:
            eventually(lambda: ask(f"http://127.0.0.1:{ports[-1]}/model_info"))
            yield [f"http://127.0.0.1:{port}" for port in ports]
        finally:
            process.kill()


def settings_of(workload, urls):
    filler = " w1004" * (PROMPT_TOKENS - 5)
    tool = {"tokens": workload.tool_tokens, "seconds": workload.tool_seconds}
    environment = {"function": f"{fleet_code.__file__}:Tool", "args": tool, "max_turns": 100}
    return {
        "engine": {"kind": "sglang", "urls": urls},
        "rows": [" ".join(WORDS[token] for token in fleet_server.as_tokens(row)) + filler for row in range(20_000)],
        "sampling": {"max_new_tokens": workload.max_new_tokens},
        "rewards": [{"function": f"{fleet_code.__file__}:score"}],
        "environment": environment if workload.turn_tokens else None,
        "batch": {name: getattr(workload, name) for name in ("groups", "group_size", "max_staleness")},
        "budget": {"stall_seconds": workload.stall_seconds},
    }


def checked_script(workload, step, group, sample):
    """What the fleet made for this sample, which must be what was delivered."""
    name = sample.seed % fleet_server.BASE**2
    script = workload.script(group.metadata["row"], name)
    made = [token for turn in range(len(script.turns)) for token in fleet_server.tokens_of(script, name, turn)]
    assert sample.response_ids[sample.loss_mask].tolist() == made
    assert step - sample.versions[sample.loss_mask].min() <= workload.max_staleness
    return script


def counters(service, urls):
    totals = [ask(f"{url}/totals") for url in urls]
    processes = {psutil.Process(), psutil.Process(service.process.pid), *service.processes()}
    cpu = sum(sum(process.cpu_times()[:4]) for process in processes)
    sums = {name: sum(each[name] for each in totals) for name in ("decoded", "prefilled", "aborted")}
    return sums | {"cpu": cpu, "seconds": time.monotonic()}


def measure(name, batches, slowdown, folder):
    workload, model = WORKLOADS[name], tiny.save_model(folder / "model", 0, context=fleet_server.CONTEXT)
    delivered, marks = [], []
    with fleet_of(name) as urls, Service(folder, model, **settings_of(workload, urls)) as service:
        ask(f"{urls[0]}/slow", {"by": slowdown})
        client = service.connect()
        for step in range(batches):
            if step:
                time.sleep(workload.train_seconds)
                client.update_weights(model, version=step)
            delivered += [(step, group) for group in client.batch(step).groups if step >= WARM_UP_BATCHES]
            marks += [counters(service, urls)] if step in (WARM_UP_BATCHES - 1, batches - 1) else []
        begun, engines = ask(f"{urls[0]}/totals")["begun"], service.health()["engines"]
    spent = {key: marks[1][key] - marks[0][key] for key in marks[0]}
    kept = [[checked_script(workload, step, group, each) for each in group.samples] for step, group in delivered]
    groups = [[workload.script(row, each) for each in samples[: workload.group_size]] for row, samples in begun]
    tokens = sum(sum(script.turns) for group in kept for script in group)
    return workload.figures(groups, kept, spent["seconds"]) | {
        "prefilled_per_decoded": round(spent["prefilled"] / spent["decoded"], 2),
        "cpu_seconds_per_million_tokens": round(spent["cpu"] / tokens * 1e6, 1),
        "aborted_requests": spent["aborted"],
        "engines": engines,
    }


def in_virtual_time(name, batches, slowdown):
    world = FleetWorld(WORKLOADS[name], shuffle=True)
    world.workers[0].engine.slowdown = slowdown
    return world.train(batches)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["reasoning", "agent", "longtail"], help=", ".join(WORKLOADS))
    parser.add_argument("--batches", type=int, default=23, help=f"the first {WARM_UP_BATCHES} are not counted")
    parser.add_argument("--slow", type=int, default=1, metavar="N", help="one engine runs N times slower")
    parser.add_argument("--virtual", action="store_true", help="the policy alone, in seconds, with no Ray or HTTP")
    flags = parser.parse_args()
    if flags.batches <= WARM_UP_BATCHES or not WORKLOADS.keys() >= set(flags.workloads):
        parser.error(f"give more than {WARM_UP_BATCHES} batches, and workloads among {', '.join(WORKLOADS)}")
    for chosen in flags.workloads:
        with tempfile.TemporaryDirectory() as scratch:
            run = chosen, flags.batches, flags.slow
            result = in_virtual_time(*run) if flags.virtual else measure(*run, Path(scratch))
        print(json.dumps({"workload": chosen, **result}), flush=True)
