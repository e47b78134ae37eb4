"""The short form of tests/bench/full_memory.py, without its timing."""

import re
import statistics

import pytest

from tests.support import tiny
from tests.support.services import Service

MEMORY, TOKENS, SAMPLES = 1536, 600, 16


def test_long_responses_on_a_full_engine_are_never_aborted(engine, checkpoints, tmp_path):
    settings = {
        "engine": engine | {"args": {"max_total_tokens": MEMORY, "log_level_http": "info"}},
        "sampling": {"max_new_tokens": TOKENS},
        "batch": {"groups": SAMPLES // 4, "group_size": 4, "max_staleness": 1},
        "budget": {"stall_seconds": 10},
        "filters": [],
    }
    with Service(tmp_path, checkpoints[0], **settings) as service, service.connect() as client:
        first = client.batch(0).samples
        client.update_weights(checkpoints[1], version=1)
        second, metrics = client.batch(1).samples, service.metrics()
        log = (tmp_path / "run/logs/engine-0.log").read_text()
    assert sum(len(sample.response_ids) for sample in first) > 3 * MEMORY
    assert ("/v1/loads" in log, "/abort_request" in log, "is down" in service.output) == (True, False, False)
    assert statistics.median(map(int, re.findall(r"#queue-req: (\d+)", log))) < SAMPLES / 3  # most waited on our side
    assert metrics["rollout_engine_sample_speed", "0"] > 0
    assert any(set(sample.versions) == {0, 1} for sample in second)
    for sample in first:
        assert sample.logprobs == pytest.approx(tiny.recomputed(0, sample.prompt_ids, sample.response_ids), abs=5e-3)
