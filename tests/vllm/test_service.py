"""Whole runs on started servers: an agent with a teacher, and a KV cache that is too small for the batch."""

import re
import statistics

import pytest

import rollout_service
from tests.support import tiny
from tests.support.services import ROOT, Service, eventually, settings_in

TOLERANCE = 1e-4
AGENT = """
import pathlib, sys, time
sys.path.insert(0, {root!r})
from tests.episodes.toy_agents import ask

def solve(prompt):
    if prompt == "w1":  # for the batch that the update follows
        return float(bool(ask(prompt, max_tokens=2)))
    history = [prompt, ask(prompt, max_tokens=40), "w900 w901"]
    pathlib.Path({folder!r}, "asked").touch()
    while not pathlib.Path({folder!r}, "updated").exists():
        time.sleep(0.05)
    for _ in range(2):
        history += [ask(*history, max_tokens=40), "w900 w901"]
    return 1.0
"""


def test_an_agent_spans_an_update_by_tensors_and_a_teacher_scores_it(engine, on_cluster, checkpoints, tmp_path):
    settings = settings_in(
        tmp_path,
        checkpoints[0],
        rows=["w1", "w2 w3 w4"],
        code=AGENT.format(root=str(ROOT), folder=str(tmp_path)),
        engine=engine,
        agent={"function": f"{tmp_path}/mine.py:solve"},
        teachers=[{"name": "big", "model": str(checkpoints[2]), "dtype": "float32", "gpus_per_replica": 0}],
        rewards=[],
        filters=[],
        shuffle=False,
        epochs=1,
        sampling={"max_new_tokens": 40, "temperature": 0.7, "top_p": 0.9},
        batch={"groups": 1, "group_size": 1, "max_staleness": 1},
    )
    with rollout_service.launch(settings) as client:
        client.batch(0)
        eventually((tmp_path / "asked").exists)
        client.update_weights(tiny.make_model(1), version=1)
        (tmp_path / "updated").touch()
        [sample] = client.batch(1).samples
    assert len(sample.sequences) == 1
    assert sample.versions[sample.loss_mask].tolist() == [0] * 40 + [1] * 80
    for version in (0, 1):
        expected = tiny.recomputed(version, sample.prompt_ids, sample.response_ids, 0.7)
        made = sample.versions == version
        assert sample.logprobs[made] == pytest.approx(expected[made], abs=TOLERANCE)
    taught = tiny.recomputed(2, sample.prompt_ids, sample.response_ids)[sample.loss_mask]
    assert sample.sequences[0].per_token["big_logprobs"][sample.loss_mask] == pytest.approx(taught, abs=TOLERANCE)


def test_long_responses_on_a_full_cache_are_exact_and_never_aborted(engine, cluster, checkpoints, tmp_path):
    memory, samples = 1536, 16
    settings = {
        "engine": engine | {"args": {"num_gpu_blocks_override": memory // 32, "disable_uvicorn_access_log": None}},
        "sampling": {"max_new_tokens": 600},
        "batch": {"groups": samples // 4, "group_size": 4, "max_staleness": 1},
        "budget": {"stall_seconds": 40},
        "filters": [],
    }
    variables = cluster | {"VLLM_LOG_STATS_INTERVAL": "0.5"}
    with Service(tmp_path, checkpoints[0], variables, **settings) as service, service.connect() as client:
        first = client.batch(0).samples
        client.update_weights(checkpoints[1], version=1)
        second, metrics = client.batch(1).samples, service.metrics()
        log = (tmp_path / "run/logs/engine-0.log").read_text()
    assert sum(len(sample.response_ids) for sample in first) > 3 * memory
    assert ("GET /metrics" in log, "POST /abort" in log, "is down" in service.output) == (True, False, False)
    assert statistics.median(map(int, re.findall(r"Waiting: (\d+)", log))) < samples / 3  # most waited on our side
    assert metrics["rollout_engine_sample_speed", "0"] > 0
    assert any(set(sample.versions) == {0, 1} for sample in second)
    for sample in [*first, *second]:
        for version in set(sample.versions.tolist()):
            made = sample.versions == version
            expected = tiny.recomputed(version, sample.prompt_ids, sample.response_ids)
            assert sample.logprobs[made] == pytest.approx(expected[made], abs=TOLERANCE)
