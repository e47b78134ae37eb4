"""The ways in which a run ends."""

import json
import re

import pyarrow.parquet as pq
import pytest

from rollout_service import BatchTimeout, PromptsExhausted, ResubmissionBudgetExceeded, RolloutStalled
from tests.support.services import PARITY, eventually

FIRST_ROWS_ONLY = """
def parity(response_ids, metadata):
    return float(response_ids[0] % 2 and metadata["row"] < 6)
"""
MOODY = """
import os, time
from rollout_service import Verdict

def parity(response_ids, metadata):
    match metadata["row"]:
        case 1: raise KeyError("no such column")
        case 2: time.sleep(600)
        case 3: os._exit(1)
    return float(response_ids[0] % 2)

def picky(group):
    assert len(group.samples[0].response_ids) == len(group.samples[0].logprobs)
    if group.metadata["row"] == 4:
        time.sleep(600)
    return Verdict(group.metadata["row"] != 5, "not_five")
"""


def test_the_budget_raises_everywhere_and_a_changed_run_resumes(service_of):
    settings = {"batch": {"group_size": 16}, "budget": {"max_resubmissions": 10}, "http": {"linger_seconds": 3}}
    with service_of(code=FIRST_ROWS_ONLY, shuffle=False, **settings) as service, service.connect() as client:
        with pytest.raises(ResubmissionBudgetExceeded, match="2 of 4 groups were accepted and 11 were not"):
            client.batch(1)
        first = client.batch(0)
        health = service.health()
        assert (health["code"], health["status"], health["error"]) == (503, "failed", "ResubmissionBudgetExceeded")
        assert service.metrics()["rollout_resubmission_budget_remaining",] == 0
        assert service.process.wait(60) == 1
        assert "What to change" in service.output
        assert "Traceback" not in service.output

        # On another port, or the client might see this run's ending and raise it from its next call.
        assert service.start("batch.groups=5", "http.port=0").process.wait(60) == 2
        assert "a change of batch.groups (4 to 5)" in service.output

        (service.folder / "mine.py").write_text(PARITY)
        service.start()
        assert [sample.seed for sample in client.batch(0).samples] == [sample.seed for sample in first.samples]
        assert {0, 1, 2, 3, 4, 5} < {g.metadata["row"] for step in (0, 1) for g in client.batch(step).groups}


def test_bad_rows_harm_only_themselves_and_epochs_end_the_run(service_of, tmp_path):
    rows = [f"w{row}" for row in range(15)]
    rows[6], rows[7] = "w666", "w1 " * 2000
    mine = [{"function": f"{tmp_path}/mine.py:{name}", "timeout_seconds": 1} for name in ("parity", "picky")]
    settings = {
        "rewards": mine[:1],
        "filters": mine[1:],
        "batch": {"groups": 3, "max_staleness": None, "max_queued": 1},
    }
    with service_of(rows=rows, code=MOODY, epochs=1, **settings) as service, service.connect() as client:
        client.batch(0)
        with pytest.raises(BatchTimeout, match=r"an acknowledgement.*ack\(0\)"):
            client.batch(1, timeout=0.2)
        batches = []
        for step in range(3):
            batches.append([group.metadata["row"] for group in client.batch(step).groups])
            client.ack(step - 1) if step == 2 else client.ack(step)
        with pytest.raises(PromptsExhausted):
            client.batch(3)
        assert [len(batch) for batch in batches] == [3, 3, 2]
        assert sorted(row for batch in batches for row in batch) == [0, *range(8, 15)]
        assert {
            key[1:]: value
            for key, value in service.metrics().items()
            if key[0] == "rollout_groups_total" and key[1] in ("failed", "rejected")
        } == {
            ("failed", "reward"): 3,
            ("failed", "filter"): 1,
            ("failed", "engine"): 1,
            ("rejected", "not_five"): 1,
        }
        assert service.health()["set_aside"] == ["train:7"]
        client.close()
        assert service.process.wait(60) == 0
        assert "Skipping the prompt train:8: too long" in service.output


def test_health_follows_progress_and_a_stall_raises(service_of, fake):
    with service_of(budget={"stall_seconds": 4}, batch={"max_staleness": None}) as service:
        assert eventually(lambda: service.health()["status"]) == "starting"
        with service.connect() as client:
            client.batch(3)
            fake.fault = "empty"
            client.ack(3)
            eventually(lambda: service.health()["status"] == "degraded")
            with pytest.raises(RolloutStalled, match=r"engine 0 .*makes no tokens"):
                client.batch(7)
        assert service.process.wait(60) == 1


def test_an_export_needs_no_trainer_and_resumes(service_of, tmp_path):
    service, out = service_of(run_dir=None, batch={"group_size": 2}), tmp_path / "out"
    for batches in (2, 5):
        assert service.start("--batches", batches, "--out", out, "--rejected").process.wait(120) == 0, service.output
    rows = pq.read_table(out).to_pylist()
    groups = {}
    for row in rows:
        groups.setdefault((row["step"], row["accepted"], row["group_id"], row["prompt_id"]), []).append(row)
    assert sorted(step for step, accepted, *_ in groups if accepted) == sorted([0, 1, 2, 3, 4] * 4)
    assert len({prompt for *_, prompt in groups}) == len(groups) > 20
    for (_, accepted, *_), samples in groups.items():
        assert len(samples) == 2
        assert len({sample["reward"] for sample in samples}) == 1 + accepted
        assert (samples[0]["rejected_for"] is None) == accepted
        assert json.loads(samples[0]["scores"]) == {"parity": samples[0]["response_ids"][0] % 2}
    assert service.start("--batches", 1, "--out", out, f"run_dir={tmp_path}/other").process.wait(60) == 2


def test_a_trainer_that_is_busy_until_the_service_has_gone_still_learns_the_cause(service_of):
    settings = {"batch": {"group_size": 16}, "budget": {"max_resubmissions": 10}, "http": {"linger_seconds": 6}}
    with service_of(code=FIRST_ROWS_ONLY, shuffle=False, **settings) as service, service.connect() as client:
        assert service.process.wait(60) == 1
        with pytest.raises(ResubmissionBudgetExceeded, match=r"^Batch 1 needs more"):
            client.batch(1)


def test_an_export_counts_names_and_keeps_the_groups_that_failed(service_of, tmp_path):
    code = "def parity(metadata):\n    return 1 / (metadata['row'] not in (0, 2, 8))"
    rows = [f"w{row}" for row in range(9)]
    rows[7] = "w666"
    settings = {"filters": [], "shuffle": False, "epochs": 1, "batch": {"groups": 5, "group_size": 2}}
    service, out = service_of(rows=rows, code=code, **settings), tmp_path / "out"
    assert service.start("--out", out, "--rejected").process.wait(120) == 0, service.output
    assert re.search(r"5 groups accepted, \d failed; acceptance rate 100% of those that were scored", service.output)
    assert "4 groups failed, of the prompts train:1, train:3, train:8, train:9." in service.output
    failed = {row["prompt_id"]: row for row in pq.read_table(out).to_pylist() if not row["accepted"]}
    assert sorted(failed) == ["train:1", "train:3", "train:8", "train:9"]
    assert re.match("failed: .*ZeroDivisionError", failed["train:9"]["rejected_for"])
    assert failed["train:9"]["text"] is not None
    assert (failed["train:8"]["prompt"], failed["train:8"]["text"]) == ("w666", None)
