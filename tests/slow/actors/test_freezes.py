"""Processes that neither answer nor die, as after SIGSTOP."""

import signal
import time

import psutil
import pytest

from rollout_service import RolloutStalled
from tests.support import fake_engine
from tests.support.chaos import signal_all
from tests.support.services import Service, eventually

STALL_SECONDS = 12
# A Ray that gives up a node in seconds, where it takes about a minute by default.
IMPATIENT_RAY = {"RAY_health_check_period_ms": "1000", "RAY_health_check_timeout_ms": "3000"}


def test_the_run_outlasts_each_frozen_part_but_rays_own(tmp_path, tiny_model):
    settings = {
        "engine": {"kind": "sglang", "replicas": 2, "python": fake_engine.interpreter(tmp_path)},
        "batch": {"max_staleness": None, "max_queued": 1},
        "budget": {"stall_seconds": STALL_SECONDS},
        "history": False,
    }
    service = Service(tmp_path, tiny_model, IMPATIENT_RAY, **settings)
    with service, service.connect(reconnect_seconds=8) as client:
        steps = iter(range(10_000))

        def train(count):
            for _ in range(count):
                step = next(steps)
                assert len(client.batch(step).groups) == 4
                client.ack(step)

        train(2)
        eventually(lambda: service.health()["engines"] == ["serving"] * 2)
        everything = [psutil.Process(service.process.pid), *service.processes()]
        signal_all(everything, signal.SIGSTOP)
        time.sleep(STALL_SECONDS + 1)
        signal_all(everything, signal.SIGCONT)
        train(2)
        assert not any(word in service.output for word in ("is down", "Restarting", "Failed"))

        for title in ("ray::Worker", "ray::Queue", "ray::Assembler"):
            frozen = service.processes(title)[0]
            frozen.suspend()
            if title == "ray::Assembler":
                eventually(lambda: "slow to answer" in (service.health()["cause"] or ""))
            train(4)
            eventually(lambda frozen=frozen: not frozen.is_running() and service.health()["status"] == "ok")
        assert client.status().groups["failed"] == 0

        everything = service.processes()
        signal_all([each for each in everything if each.name() == "raylet"], signal.SIGSTOP)
        with pytest.raises(RolloutStalled):
            train(9_000)
        assert service.process.wait(120) == 1
        eventually(lambda: not service.processes())
