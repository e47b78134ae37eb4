"""Kills and freezes random parts of a training run, then audits the trainer's record: make chaos KILLS=200

The run is steered meanwhile. Its sets have no weights, since with them it would end before every row has had its turn.
"""

import argparse
import contextlib
import itertools
import json
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from rollout_service import connect, open_run
from rollout_service.client.link import Link
from rollout_service.protocol import AddEngine, DrainEngine
from tests.support import fake_engine, tiny
from tests.support.chaos_trainer import MAX_STALENESS, digest, history, read_record
from tests.support.services import ROOT, Service, eventually, title_of

ROWS = 90
AGENT_ROWS = range(60, ROWS)
TITLES = {
    "engine": "-m tests.support.fake_engine",
    "usercode": "-m rollout_service.usercode.child",
    "agent": "-m rollout_service.usercode.child",  # forked from one of those
    "worker": "ray::Worker",
    "teacher": "ray::Teacher",  # its server is among the engines
    "assembler": "ray::Assembler",
    "queue": "ray::Queue",
}
CHANGES = ["add_rows", "max_new_tokens", "add_engine", "add_rows", "drain_engine"]
KINDS = [*TITLES, "trainer", "service"]
WATCHED = ("engine", "worker", "teacher", "assembler", "queue")  # the service replaces these if they stay frozen
STALL_SECONDS = 45
LONG_STOP_SECONDS = 25  # more than any of those may be silent for
CODE = """
from tests.episodes.toy_agents import ask

def agent(prompt, seed, workspace, log):
    with open(log, "a") as file:
        print(workspace.path, file=file)
    first = ask(prompt)
    workspace.run("echo done >>steps; sleep 0.3")
    ask(prompt, first if seed % 2 else "w1", "w2")

def parity(response_ids):
    return float(response_ids[0] % 2)

def two_in_three(group):
    return group.metadata["row"] % 3 != 0
"""


class Chaos:
    def __init__(self, folder, model, seed):
        self.folder, self.model, self.pick = folder, model, random.Random(seed)
        self.service = Service(
            folder,
            model,
            rows=AGENT_ROWS.start,
            code=f"import sys\nsys.path.insert(0, {str(ROOT)!r})\n{CODE}",
            prompts=[{"path": str(folder / name)} for name in ("train.jsonl", "agent.jsonl")],
            agent={
                "function": f"{folder}/mine.py:agent",
                "args": {"log": str(folder / "workspaces")},
                "sets": "agent",
                "timeout_seconds": 120,
                "workspace": str(folder / "repo"),
                # It passes only in a fresh copy, in which the command has run once and to its end.
                "verify": {
                    "files": str(folder / "hidden"),
                    "command": ["cmp", "steps", "expected"],
                    "timeout_seconds": 120,
                },
            },
            rewards=[{"function": f"{folder}/mine.py:parity", "timeout_seconds": 120}],
            filters=[{"function": f"{folder}/mine.py:two_in_three", "timeout_seconds": 120}],
            budget={"stall_seconds": STALL_SECONDS},
            engine={
                "kind": "sglang",
                "replicas": 2,
                "python": fake_engine.interpreter(folder),
                "args": {"step_seconds": 0.01},
            },
            teachers=[{"name": "big", "model": str(model)}],
            sampling={"max_new_tokens": 100},
            batch={"max_staleness": MAX_STALENESS},
            history={"tokens": True},
        )
        lines = (json.dumps({"prompt": f"w{row}", "row": row}) for row in AGENT_ROWS)
        (folder / "agent.jsonl").write_text("\n".join(lines))
        for name, text in (("repo/steps", "begun\n"), ("hidden/expected", "begun\ndone\n")):
            (folder / name).parent.mkdir()
            (folder / name).write_text(text)
        self.seen, self.kills, self.stops, self.wakers = set(), Counter(), Counter(), []
        self.operator, self.steered, self.added = ThreadPoolExecutor(1), [], []
        self.engines = [0, 1]
        self.world_sizes = itertools.cycle([2, 1, 4])

    def start_trainer(self):
        arguments = [self.folder, self.service.url, self.model, self.pick.randrange(2**30), next(self.world_sizes)]
        command = [sys.executable, "-m", "tests.support.chaos_trainer", *map(str, arguments)]
        self.trainer = subprocess.Popen(command, cwd=Path(__file__).parents[2])

    def alive(self):
        assert self.service.process.poll() is None, f"the service ended:\n{self.service.output[-3000:]}"
        assert self.trainer.poll() is None, "the trainer ended"
        self.seen |= set(self.service.processes())
        return True

    def await_progress(self):
        def steps():
            return sum(event["did"] == "train" for event in read_record(self.folder))

        before = steps()
        eventually(lambda: self.alive() and steps() > before, every=0.5)

    def kill(self, kind):
        self.alive()
        if kind == "trainer":
            self.trainer.kill()
            self.trainer.wait()
            self.start_trainer()
        elif kind == "service":
            self.service.process.kill()
            self.service.process.wait()
            self.service.start()
        else:
            signal_all([self.victim(kind)], signal.SIGKILL)
        self.kills[kind] += 1

    def stop(self, kind):
        """SIGSTOP, and SIGCONT later, while other blows may land."""
        self.alive()
        if kind == "trainer":
            frozen = [psutil.Process(self.trainer.pid)]
        elif kind == "service":
            frozen = [psutil.Process(self.service.process.pid), *self.service.processes()]
        else:
            frozen = [self.victim(kind)]
        is_long = kind in WATCHED and self.pick.random() < 0.4
        signal_all(frozen, signal.SIGSTOP)
        seconds = LONG_STOP_SECONDS if is_long else self.pick.uniform(0.2, 5)
        self.wakers.append(threading.Timer(seconds, signal_all, (frozen, signal.SIGCONT)))
        self.wakers[-1].start()
        if kind == "service":  # a frozen lifeline could not clean up after a kill
            self.wakers[-1].join()
        self.stops[f"{kind}, long" if is_long else kind] += 1

    def steer(self):
        """In the background, so that the next blow may land in the call."""
        if not self.steered or self.steered[-1].done():
            self.steered.append(self.operator.submit(self.change, len(self.steered)))

    def change(self, number):
        """Gives what the history should say of it."""
        kind = CHANGES[number % len(CHANGES)]
        link = Link(self.service.url, None, reconnect_seconds=300)
        if kind == "add_engine":
            self.engines.append(link.call(AddEngine(id=str(number)), int))
            return kind, self.engines[-1]
        if kind == "drain_engine":
            link.call(DrainEngine(id=str(number), engine=self.engines[0]))
            return kind, self.engines.pop(0)
        with connect(self.service.url, reconnect_seconds=300) as client:
            if kind == "max_new_tokens":
                client.steer(max_new_tokens={"train": 50 + number % 50})
                return kind, 50 + number % 50
            rows = [ROWS + 3 * number + offset for offset in (1, 2)]  # which the filter keeps
            ids = client.add_rows([{"prompt": f"w{row % 600}", "row": row} for row in rows], "train")
            assert ids == [f"train:{AGENT_ROWS.start + len(self.added) + offset}" for offset in (1, 2)]
            self.added += rows
            return kind, 2

    def victim(self, kind):
        return self.pick.choice(eventually(lambda: self.alive() and self.victims(kind), every=0.5))

    def victims(self, kind):
        found = [each for each in self.service.processes(TITLES[kind]) if "lifeline" not in title_of(each)]
        parents = {each.pid: parent_of(each) for each in found}

        def depth(pid):
            return 1 + depth(parents[pid]) if parents[pid] in parents else 0

        # A pool's process is below a shell and a keeper, and agents are below it.
        depths = {"usercode": (1, 2), "agent": (3, 4)}.get(kind, (0,))
        return [each for each in found if depth(each.pid) in depths]

    def run(self, kills, stops):
        self.service.start()
        self.start_trainer()
        try:
            self.await_progress()
            blows = [(self.kill, KINDS[number % len(KINDS)]) for number in range(kills)]
            blows += [(self.stop, KINDS[number % len(KINDS)]) for number in range(stops)]
            for blow, kind in self.pick.sample(blows, len(blows)):
                time.sleep(self.pick.uniform(0, 1.5))
                if self.pick.random() < 0.5:
                    self.steer()
                    time.sleep(self.pick.uniform(0, 0.05))
                blow(kind)
                if self.pick.random() < 0.5:  # otherwise the next blow lands in the recovery
                    self.await_progress()
            self.await_progress()
            for waker in self.wakers:
                waker.join()
            return self.finish()
        finally:
            self.trainer.kill()
            self.service.stop()

    def finish(self):
        """Runs to the end of an epoch, so that every prompt is accounted for."""
        changes = [call.result(300) for call in self.steered]
        assert self.service.stop() == 0
        epochs = 3 + max(group[1] for event in read_record(self.folder) for group in event["groups"] or [])
        self.service.start(f"epochs={epochs}", "http.linger_seconds=5")
        assert self.trainer.wait(300) == 0
        self.seen |= set(self.service.processes())
        ledger = self.service.health()["groups"]
        assert self.service.process.wait(60) == 0
        eventually(
            lambda: (
                not any(map(title_of, filter(psutil.Process.is_running, self.seen))) and not self.service.processes()
            )
        )
        return {
            "kills": dict(self.kills),
            "stops": dict(self.stops),
            "steps_by_ranks": dict(Counter(e["ranks"] for e in read_record(self.folder) if e["did"] == "train")),
            "processes_seen": len(self.seen),
            **audit(read_record(self.folder), epochs, ledger, self.added),
            "changes": audit_changes(open_run(self.folder / "run"), changes),
            "workspaces": audit_workspaces(self.folder, open_run(self.folder / "run")),
            "history": audit_history(read_record(self.folder), open_run(self.folder / "run"), epochs),
        }


def signal_all(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def parent_of(process):
    with contextlib.suppress(psutil.Error):
        return process.ppid()


def audit(record, epochs, ledger, added):
    fetched, steps_of = {}, {}
    for event in record:
        if event["did"] == "rewind":
            fetched = {step: groups for step, groups in fetched.items() if step < event["step"]}
        else:
            assert fetched.setdefault(event["step"], event["groups"]) == event["groups"], "a batch changed"
            for group in event["groups"]:
                assert steps_of.setdefault(group[0], (event["step"], group)) == (event["step"], group), (
                    "a group repeated"
                )
    trained = Counter((epoch, row) for batch in history(record) for _, epoch, row, _ in batch)
    joined = {row: min(epoch for epoch, each in trained if each == row) for row in added}
    of_added = [(epoch, row) for row in added for epoch in range(joined[row], epochs)]
    assert trained == Counter([(epoch, row) for epoch in range(epochs) for row in range(ROWS) if row % 3] + of_added)
    assert (ledger["delivered"], ledger["rejected"], ledger["failed"]) == (trained.total(), epochs * ROWS // 3, 0)
    assert ledger["issued"] == epochs * ROWS + len(of_added) + ledger["discarded"]
    return {"steps": len(history(record)), "rewinds": sum(e["did"] == "rewind" for e in record), "ledger": ledger}


def audit_changes(run, changes):
    """Each is listed once. A drain that a crash cut short is listed as undone, and then again."""
    listed = [(row["kind"], row["value"]) for row in run.changes().to_pylist()]
    of_sets = [change for change in changes if "engine" not in change[0]]
    assert [change for change in listed if "engine" not in change[0]] == of_sets
    last_of_engines = [{value: kind for kind, value in each if "engine" in kind} for each in (listed, changes)]
    assert last_of_engines[0] == last_of_engines[1]
    return dict(Counter(kind for kind, _ in changes))


def audit_workspaces(folder, run):
    """No blow is blamed on the policy, each episode was verified in a copy of its own, and no folder is left."""
    episodes = [row for row in run.samples().to_pylist() if row["source"] == "agent"]
    assert episodes
    assert [
        row["notes"]
        for row in episodes
        if json.loads(row["scores"])["verify"] != 1 or "error" in json.loads(row["notes"])
    ] == []
    made = list(map(Path, (folder / "workspaces").read_text().split()))
    eventually(lambda: not any(path.parents[1].exists() for path in made), 30)
    assert (folder / "repo/steps").read_text() == "begun\n"
    return {"made": len(made), "verified": len(episodes)}


def audit_history(record, run, epochs):
    """What was trained on is there exactly once, token for token. Whatever else the trainer saw is marked rewound."""
    groups = {}
    for row in run.samples().to_pylist():
        groups.setdefault(row["group_id"], []).append(row)
    assert all([row["sample"] for row in rows] == [0, 1, 2, 3] for rows in groups.values()), "a sample repeated"
    stored = {False: [], True: []}
    for group_id, rows in groups.items():
        if (first := rows[0])["fate"] == "delivered":
            ids = [each["response_ids"] for row in rows for each in [*row["earlier_sequences"], row]]
            group = [group_id, first["epoch"], json.loads(first["metadata"])["row"], digest(ids)]
            stored[first["rewound"]].append((first["step"], group))
    trained = [(step, group) for step, batch in enumerate(history(record)) for group in batch]
    assert stored[False] == trained
    seen = [(event["step"], group) for event in record for group in event["groups"] or []]
    assert all(each in stored[True] for each in seen if each not in trained), "a rewound group is missing"
    steps = run.steps().to_pylist()
    assert [row["step"] for row in steps if not row["rewound"]] == list(range(len(history(record))))
    assert {row["step"] for row in steps if row["rewound"]} == {step for step, _ in stored[True]}
    visits = {row["prompt_id"]: row["visits"] for row in run.prompts().to_pylist() if row["source"] == "train"}
    assert {visits[f"train:{row + 1}"] for row in range(AGENT_ROWS.start) if row % 3} == {epochs}
    rejected = sum(rows[0]["fate"] == "rejected" for rows in groups.values())
    return {"delivered": len(trained), "rewound": len(stored[True]), "rejected": rejected}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--stops", type=int, help="by default, one for every three kills")
    parser.add_argument("--seed", type=int, default=0)
    flags, scratch = parser.parse_args(), Path(tempfile.mkdtemp(prefix="chaos-"))
    print(f"Logs and the record are in {scratch}")
    chaos = Chaos(scratch, tiny.save_model(scratch / "model", 0), flags.seed)
    print(json.dumps(chaos.run(flags.kills, flags.kills // 3 if flags.stops is None else flags.stops)))
