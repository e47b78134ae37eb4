"""What a whole group decides about its samples reaches every reader, also after a resume."""

import json

import pyarrow.parquet as pq

from rollout_service import open_run

CODE = """
import os, time

class Steps:
    async def start(self, prompt):
        self.turns = 0

    async def step(self, completion):
        self.turns += 1
        return ("w900", 0.25) if self.turns == 1 else 0.5

def penalty(prompt):
    try:
        os.mkdir(f"{os.path.dirname(__file__)}/seen {prompt}")
    except FileExistsError:
        return -2
    time.sleep(600)

def by_turn(group):
    return [[sample.reward, -sample.reward] for sample in group.samples]

def sees_both(group):
    return all(sample.turn_advantages == [-1.25, 1.25] for sample in group.samples)
"""


def settings_for(folder):
    (folder / "held.txt").write_text("w700")
    code = folder / "mine.py"
    return {
        "code": CODE,
        "environment": f"{code}:Steps",
        "rewards": [{"function": f"{code}:penalty", "timeout_seconds": 2}],
        "advantage": f"{code}:by_turn",
        "filters": ["zero_advantage", f"{code}:sees_both"],
        "evaluations": [{"path": str(folder / "held.txt"), "samples": 2}],
        "batch": {"groups": 1, "group_size": 2, "max_staleness": 0},
    }


def check_table(table):
    rows = table.to_pylist()
    assert [(row["reward"], row["turn_rewards"]) for row in rows] == [(-1.25, [0.25, 0.5])] * 2
    assert [json.loads(row["scores"])["penalty"] for row in rows] == [-2, -2]
    assert sum("reward_timeout: " in (row["notes"] or "") for row in rows) == 1
    assert [len(row["turn_spans"]) for row in rows] == [2, 2]
    return [row["turn_advantages"] for row in rows]


def test_a_lowered_score_and_advantages_by_turn_are_delivered_and_kept(service_of, tmp_path):
    service = service_of(**settings_for(tmp_path))
    with service, service.connect() as client:
        client.batch(0)
        assert client.evaluate().rewards == [[-1.25, -1.25]]
    with service.start(), service.connect() as client:
        batch = client.batch(0)
    assert (batch.metrics["episode_errors"], batch.metrics["episode_errors/reward_timeout"]) == (0.5, 0.5)
    tensors = batch.to_torch()
    for sample, advantages, mask in zip(batch.samples, tensors["advantages"], tensors["loss_mask"], strict=True):
        assert (sample.reward, sample.scores["penalty"], sample.turn_rewards) == (-1.25, -2, [0.25, 0.5])
        first, second = (stop - start for _, start, stop in sample.turn_spans)
        assert advantages[mask].tolist() == [-1.25] * first + [1.25] * second
    history = open_run(tmp_path / "run")
    assert check_table(history.samples(0)) == [[-1.25, 1.25]] * 2
    assert check_table(history.samples(evaluation="held")) == [None, None]


def test_an_export_has_them(service_of, tmp_path):
    service = service_of(**settings_for(tmp_path))
    assert service.start("--batches", 1, "--out", tmp_path / "out").process.wait(200) == 0, service.output
    assert check_table(pq.read_table(tmp_path / "out/batch-000000.parquet")) == [[-1.25, 1.25]] * 2
